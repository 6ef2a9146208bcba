"""Recognise `while time.monotonic() < deadline:`.

Such a loop lasts as long on an idle machine as on a busy one, so its wall time is its own even
when it got little CPU time.
"""

import ast
import linecache
from collections.abc import Sequence
from itertools import groupby

from ...introspection.stacks import RawFrame, RawStack, Stacks

_CLOCKS = frozenset({"monotonic", "perf_counter", "time", "monotonic_ns", "perf_counter_ns", "time_ns", "now"})
_LOOPS = (ast.While, ast.For, ast.AsyncFor, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_WAYS_OUT = (ast.Break, ast.Return, ast.Raise, ast.Await, ast.Yield)


class Spins:
    def __init__(self, stacks: Stacks) -> None:
        self._stacks = stacks
        self._loops_by_file: dict[str, list[ast.stmt | ast.expr]] = {}

    def longest(self, trail: Sequence[tuple[float, RawStack]]) -> float:
        """The seconds that these samples of one callback show it to have spent in one such loop."""
        longest = 0.0
        for spin, samples in groupby(trail, key=lambda sample: self._spin_in(sample[1])):
            times = [at for at, _ in samples]
            # By the last sample the deadline may be long past.
            if spin is not None and len(times) > 2:
                longest = max(longest, times[-2] - times[0])
        return longest

    def _spin_in(self, stack: RawStack) -> object:
        """Only an outermost loop counts: many short spins do stretch on a busy machine."""
        callers: list[RawFrame] = []
        for raw in reversed(stack):
            if not raw[0].user:
                continue
            if (loop := self._outermost_loop(raw)) is not None:
                return (*callers, loop) if _ends_by_the_clock(loop) else None
            callers.append(raw)
        return None

    def _outermost_loop(self, raw: RawFrame) -> ast.stmt | ast.expr | None:
        code, line = raw[0].code, self._stacks.resolve([raw])[0].line
        if code.co_filename not in self._loops_by_file:
            try:
                nodes = list(ast.walk(ast.parse("".join(linecache.getlines(code.co_filename)))))
            except (SyntaxError, ValueError):
                nodes = []
            self._loops_by_file[code.co_filename] = [node for node in nodes if isinstance(node, _LOOPS)]
        loops = self._loops_by_file[code.co_filename]
        return next(
            (loop for loop in loops if code.co_firstlineno <= loop.lineno <= line <= (loop.end_lineno or 0)), None
        )


def _ends_by_the_clock(loop: ast.AST) -> bool:
    if not isinstance(loop, ast.While) or not isinstance(loop.test, ast.Compare):
        return False
    called = [node.func for node in ast.walk(loop.test) if isinstance(node, ast.Call)]
    reads_clock = any(getattr(each, "attr", getattr(each, "id", None)) in _CLOCKS for each in called)
    return reads_clock and not any(isinstance(node, _WAYS_OUT) for node in ast.walk(loop))
