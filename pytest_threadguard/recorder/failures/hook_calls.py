"""See what the user's `threading.excepthook` does with an error."""

from __future__ import annotations

import dis
import sys
import threading
from collections.abc import Callable
from types import FrameType

from ...runtime.known_code import PYTESTS_THREAD_HOOK

_STORES = frozenset(dis.opmap[f"STORE_{place}"] for place in ("ATTR", "SUBSCR", "GLOBAL", "DEREF"))


class HookCall:
    """A profile function follows the call, since the hook holds its own reference to whatever it forwards to."""

    reaches_pytest = reaches_default = False
    does_more = False
    """It has stored something or called a built-in, which is how a test may learn of the error."""
    _skipped: FrameType | None = None
    """This frame runs pytest's hook or is calling the default one. What those do is not the user's doing."""

    def follow(self, report: Callable[[threading.Thread], object], thread: threading.Thread) -> None:
        if sys.getprofile() is not None:  # The user's profiler must keep its place.
            report(thread)
            return
        sys.setprofile(self._on_event)
        try:
            report(thread)
        finally:
            sys.setprofile(None)

    def _on_event(self, frame: FrameType, event: str, function: object) -> None:
        module = f"{frame.f_globals.get('__name__')}."
        is_default = function is threading.__excepthook__
        if self._skipped is not None:
            if frame is self._skipped and (event == "return" or is_default):
                self._skipped = None
        elif module == PYTESTS_THREAD_HOOK:
            self.reaches_pytest, self._skipped = True, frame
        elif is_default and event == "c_call":
            self.reaches_default, self._skipped = True, frame
        elif frame.f_back is not None and __name__ not in (module[:-1], frame.f_back.f_globals.get("__name__")):
            stores = event == "call" and not _STORES.isdisjoint(frame.f_code.co_code[::2])
            self.does_more = self.does_more or stores or event == "c_call"
