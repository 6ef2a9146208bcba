"""A service makes thumbnails on a pool of its own, whose idle workers stay until it is shut down."""

import atexit
import contextlib
from concurrent.futures import ThreadPoolExecutor


def shrink(image):
    return f"small-{image}"


class BrokenThumbnails:
    def __init__(self):
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="thumbnails")
        atexit.register(self._pool.shutdown)

    def make(self, images):
        return list(self._pool.map(shrink, images))


class FixedThumbnails(BrokenThumbnails):
    def close(self):
        self._pool.shutdown()


def test_broken():
    thumbnails = BrokenThumbnails()
    assert thumbnails.make(["cat.png"]) == ["small-cat.png"]


def test_fixed():
    with contextlib.closing(FixedThumbnails()) as thumbnails:
        assert thumbnails.make(["cat.png"]) == ["small-cat.png"]
