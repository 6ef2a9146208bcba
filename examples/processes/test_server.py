"""A test starts a server process. This one ends when its input closes, so the leak ends with pytest."""

import subprocess
import sys

import pytest

SERVER = [sys.executable, "-c", "import sys; print('ready', flush=True); sys.stdin.read()"]
SERVERS = []


def start_server():
    SERVERS.append(subprocess.Popen(SERVER, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
    return SERVERS[-1]


def test_broken():
    assert start_server().stdout.readline() == "ready\n"


@pytest.fixture
def server():
    with start_server() as process:
        yield process
        process.terminate()


def test_fixed(server):
    assert server.stdout.readline() == "ready\n"
