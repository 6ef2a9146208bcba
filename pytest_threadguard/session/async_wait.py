"""Wait out a grace period inside a coroutine, letting its event loop run."""

import sys

from ..detectors.aio.loops import Loops
from ..judging.snapshots import Leaks, LeaksSince
from ..runtime.real import Real

_TURN = 0.001


async def next_turn(loops: Loops) -> None:
    """Yield to the loop without its clock, which the test may have frozen."""
    if loops.running_loop() is not None:
        await sys.modules["asyncio"].sleep(0)
    elif (trio := sys.modules.get("trio")) is not None:
        await trio.lowlevel.checkpoint()
    Real.sleep(_TURN)


async def wait_out(leaks_since: LeaksSince, loops: Loops) -> Leaks:
    loop = loops.running_loop()
    if loop is not None:
        loop.awaited += 1
    try:
        for seconds in leaks_since.pauses():
            until = Real.monotonic() + seconds
            await next_turn(loops)
            while Real.monotonic() < until:
                await next_turn(loops)
        return leaks_since.leaks()
    finally:
        if loop is not None:
            loop.awaited -= 1
