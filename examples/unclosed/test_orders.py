"""A with block on a sqlite3 connection commits, and leaves the connection open."""

import contextlib
import sqlite3


def test_broken(tmp_path):
    with sqlite3.connect(tmp_path / "shop.db") as database:
        database.execute("create table orders (id)")


def test_fixed(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "shop.db")) as database, database:
        database.execute("create table orders (id)")
