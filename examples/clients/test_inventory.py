"""A client holds a connection and runs nothing, so it is checked only because the marker names its class."""

import sqlite3

import pytest


class Client:
    def __init__(self):
        self._connection = sqlite3.connect(":memory:")

    def ping(self):
        return self._connection.execute("select 1").fetchone() == (1,)

    def close(self):
        self._connection.close()


@pytest.mark.must_stop([Client])
def test_broken():
    client = Client()
    assert client.ping()


@pytest.fixture
def client():
    client = Client()
    yield client
    client.close()


@pytest.mark.must_stop([Client])
def test_fixed(client):
    assert client.ping()
