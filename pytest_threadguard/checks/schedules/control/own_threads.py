"""The threads of one run of a test."""

import sys
import threading
from collections.abc import Callable

from ....introspection.stacks import Stacks
from ....runtime import cpython
from ....runtime.raw_locks import Gate
from .switch_points import SwitchPoint, checksum
from .wait_graph import Wait


class Unwind(SystemExit):
    """Ends a thread of a run that was given up. threading lets a SystemExit pass in silence."""


class OwnThread:
    """A thread that the test started, or the one that runs the test."""

    def __init__(self, name: str, parent: "OwnThread | None") -> None:
        self.name = name
        self.parent = parent
        self.path: str = "" if parent is None else f"{parent.path}.{parent.children}"
        self.key = checksum(self.path) & 0xFFFF
        self.actor = self.key
        """Differs for each job of a pool, whichever worker runs it."""
        self.has_new_job = False
        self.locks = 0
        self.children: int = 0
        self.objects_made = 0
        self.ident = self.native_id = 0
        self.gate = Gate()
        self.wait: Wait | None = None
        self.ended = False
        self.inside = False
        """In our own code, where a finalizer or signal handler must not come back in."""
        self.is_starting = False
        """Within Thread.start, as the parent or the child."""
        self.is_new = parent is not None
        self.is_waking = False
        """Has its turn, and is waiting for the operating system."""
        self.is_doomed = False
        self.was_unwound = False
        self.visits: dict[int, int] = {}
        self.point: SwitchPoint | None = None
        self.changes: dict[SwitchPoint, str] = {}
        """The lines that changed something in this turn, and who ran them."""
        self.task_name: Callable[[], str | None] | None = None

    def is_blocked(self) -> bool:
        """With no timeout, and nothing yet that ends its wait."""
        return (wait := self.wait) is not None and wait.deadline is None and not wait.is_over()

    def is_idle(self) -> bool:
        return (wait := self.wait) is not None and wait.what == "a job"

    def bind(self) -> None:
        self.ident, self.native_id = threading.get_ident(), threading.get_native_id()


def is_librarys_daemon(own_thread: OwnThread, stacks: Stacks) -> bool:
    thread = cpython.running_threads().get(own_thread.ident)
    stack = [info for info, _ in stacks.capture(cpython.current_frames().get(own_thread.ident)) if not info.hidden]
    is_installed = any(info.module.partition(".")[0] not in sys.stdlib_module_names for info in stack)
    return bool(thread and cpython.is_daemon(thread)) and is_installed and not any(info.user for info in stack)
