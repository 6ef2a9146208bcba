"""Read the frames of a traceback or of a running thread. Every list has the innermost first."""

from types import FrameType
from typing import NamedTuple

from ..recorder.code_info import RawFrame
from .stacks import Stacks


class LiveFrame(NamedTuple):
    """A frame, and the instruction at which it was when we looked. It keeps the user's locals alive."""

    frame: FrameType
    offset: int


def frames_of(error: BaseException) -> list[LiveFrame]:
    frames, trace = [], error.__traceback__
    while trace is not None:
        frames.append(LiveFrame(trace.tb_frame, max(trace.tb_lasti, 0)))
        trace = trace.tb_next
    return frames[::-1]


def stack_of(error: BaseException, stacks: Stacks) -> list[RawFrame]:
    """Return a stack that is safe to keep, since it holds no frame."""
    return [(stacks.of(frame), offset) for frame, offset in frames_of(error)]


def position_of(frame: FrameType) -> LiveFrame:
    return LiveFrame(frame, max(frame.f_lasti, 0))


def outwards_from(frame: FrameType | None) -> list[FrameType]:
    """Return `frame` and its callers. Unlike `traceback.walk_stack`, this gives nothing for None."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames
