"""A job fails, nobody asks for its result, and the test passes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

STOCK = {"tea": 3}


def reserve(item):
    STOCK[item] -= 1


def test_broken():
    with ThreadPoolExecutor() as pool:
        pool.submit(reserve, "coffee")


def test_fixed():
    with ThreadPoolExecutor() as pool:
        job = pool.submit(reserve, "coffee")
    with pytest.raises(KeyError):
        job.result()
