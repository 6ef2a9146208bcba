"""Threads that were inside `with lock:` when the patches came. That block's release will not be seen."""

import linecache
from types import CodeType, FrameType

from ...runtime import cpython_sync
from ...runtime.cpython import current_frames
from ..sync.callers import Use, use_in

Block = tuple[CodeType, int]
"""The code and line of a `with` statement."""


def open_lock_blocks() -> dict[int, Block]:
    """By thread ident: the outermost block that may be a lock's."""
    blocks = {}
    frame: FrameType | None
    for ident, frame in current_frames().items():
        while frame is not None:
            if use_in(frame) is Use.EXCLUDES and frame.f_globals.get("__name__") not in ("threading", "queue"):
                for line in cpython_sync.open_with_statements(frame):
                    if _may_be_a_lock(linecache.getline(frame.f_code.co_filename, line)):
                        blocks[ident] = (frame.f_code, line)
            frame = frame.f_back
    return blocks


def _may_be_a_lock(source: str) -> bool:
    """A lock is shared, so it is named; most other context managers are made on the spot."""
    return "(" not in source or "lock" in source.lower()
