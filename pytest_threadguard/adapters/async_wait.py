"""Wait out a grace period inside a coroutine, letting its event loop run."""

import sys

from ..core.findings import Finding
from ..core.judge import Suspect
from ..core.real import Real
from ..core.snapshots import Probe
from ..detectors.loops import Loops

_TURN = 0.001


async def next_turn(loops: Loops) -> None:
    """Yield to the loop without its clock, which the test may have frozen."""
    if loops.running_loop() is not None:
        await sys.modules["asyncio"].sleep(0)
    elif (trio := sys.modules.get("trio")) is not None:
        await trio.lowlevel.checkpoint()
    Real.sleep(_TURN)


async def wait_out(probe: Probe, loops: Loops) -> list[tuple[Suspect, Finding]]:
    loop = loops.running_loop()
    if loop is not None:
        loop.awaited += 1
    try:
        for seconds in probe.pauses():
            until = Real.monotonic() + seconds
            await next_turn(loops)
            while Real.monotonic() < until:
                await next_turn(loops)
        return probe.leaks()
    finally:
        if loop is not None:
            loop.awaited -= 1
