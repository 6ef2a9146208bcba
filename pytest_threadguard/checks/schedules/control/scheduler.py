"""Run one thread at a time, in the order that a plan gives, on a virtual clock."""

from collections import deque
from os.path import basename
from traceback import walk_tb
from types import FrameType, TracebackType

from ....model.findings import Note
from ....runtime import cpython, cpython_sync
from ....runtime.cpython import get_frame
from ....runtime.real import Real
from ....runtime.thread_clocks import is_asleep
from ...sync.hooks import Attempt
from .explanation import Action, ScheduleLog
from .other_threads import OtherThreads
from .own_threads import OwnThread, StuckThreads, TaskNames, Wait
from .plans import PARK, YIELD, Chooser, Control, Start, Step, Visit
from .stalls import SHORT, StallRecord, Timer
from .supervisor import Setting, Supervisor
from .switch_points import PointType, SwitchPoint
from .touches import TouchRecorder
from .virtual_clock import VirtualClock
from .wait_graph import lock_cycle

_QUANTUM = 200
"""After this many steps in a row another thread gets a turn, so that a spin loop lets what it waits for happen."""
_FIRST_USE_QUANTUM = 5000
"""This is long enough for set-up to run undisturbed, which shows that it can be repeated."""
_LONG_STRETCH = 3000
"""After this many steps a parked thread is let go, or else time moves on."""
_PATIENCE_WITH_OTHERS = 0.25
_GRACE = 1.0
_CHANGES_TOLD = 3
_MOST_VISITS = 50_000
_VISITS_TOUCHING = 8
"""Later visits of a thread to one place seldom show a new conflict, and to follow their data is slow."""
_PATIENCE_WITH_IO = 0.004
"""What the test's own threads send each other has arrived by then, so a short wait need not take its real time."""
_PATIENCE_WITH_BUSY = 0.05
_CYCLE_PATIENCE, _REAL_CYCLE_PATIENCE = 10.0, 0.25
_REAL_TIME_TO_END = 2.0
_TOO_LONG = "a schedule took far more steps than the others"
_CANCELLATIONS = ("CancelledError", "Cancelled")
SLEEP = "a sleep to end"
FOR_EVER = 365 * 86400.0


class Scheduler(Supervisor):
    """Any of the run's threads and the ticker may change whose turn it is, but only under the mutex."""

    tick_seconds = 0.002

    def __init__(
        self,
        setting: Setting,
        chooser: Chooser,
        other_threads: OtherThreads,
        most_steps: float,
        is_confirming: bool,
    ) -> None:
        """A run that confirms a failure also names the tasks, and gives an endless test real time in which to end."""
        super().__init__(setting)
        self.other_threads = other_threads
        self.points = setting.points
        self.chooser = chooser
        self.clock = VirtualClock(
            chooser.plan.paced,
            others_can_run=lambda: bool(self._ready or self._away),
            is_one_held=lambda: bool(self._parked or self._stalled),
        )
        self.log = ScheduleLog(lambda: len(self.recorder.touches))
        self.task_names = TaskNames()
        self.visited: set[int] = set()
        self.visits: list[Visit] = []
        """These steps were taken beside other threads or tasks."""
        self.recorder = TouchRecorder(self.points.is_explored_function, chooser.plan.keeps_containers)
        self.test_resumed_at = self.test_slept_at = 0
        """These are lines of an async test function. If they end up equal, its last await was a sleep."""
        self.test_raised = (0, 0, 0)
        """This is the id of the latest error in the test function, and the counts of steps and touches before it."""
        self.holds: list[int] = []
        """At these visits the plan held a thread."""
        self.preemptions: deque[int] = deque(maxlen=4)
        """At these last few visits a thread had used up its turn."""
        self.after_wake_ups: set[Step] = set()
        """These steps came straight after their thread had ended another's wait."""
        self.stall = chooser.plan.stall and StallRecord(chooser.plan.stall)
        self.is_endless = False
        self.in_control = True
        self.doubt: str | None = None
        """This says why this run proves nothing."""
        self.running = self.main
        self._ready: deque[OwnThread] = deque()
        self._parked: deque[OwnThread] = deque()
        self._blocked: list[OwnThread] = []
        self._away: list[OwnThread] = []
        """These threads are blocked or busy where we cannot see, so they run beside whoever has the turn."""
        self._stalled: OwnThread | None = None
        self._timers: dict[OwnThread, Timer] = {}
        """Each thread that is in a short timed wait has its timer here."""
        self._last_parked: tuple[OwnThread, Step, SwitchPoint] | None = None
        self._quantum = _FIRST_USE_QUANTUM if chooser.plan.first_use else _QUANTUM
        self._most_steps = most_steps
        self.is_confirming = is_confirming
        self._looks_at_all = is_confirming or self.stall is not None or not chooser.plan.deviations
        self._changed = self._thread_ended = False
        self._streak = self._stretch = 0
        self._stuck_threads = StuckThreads()
        self._stuck_since: float | None = None

    def before_operation(self, me: OwnThread, frame: FrameType, is_join: bool = False) -> None:
        __tracebackhide__ = True
        if self.in_control:
            point = self.points.call(PointType.SYNC, frame)
            point.runs_threads |= is_join
            self.point(me, point)

    def after_change(self) -> None:
        self._changed = True

    def point(self, me: OwnThread, point: SwitchPoint, yields: bool = False, frame: FrameType | None = None) -> None:
        """The thread is about to do what is at `point`, unless the plan says that another goes first."""
        __tracebackhide__ = True
        if me.is_starting:
            if not me.is_new or me.ident not in cpython.running_threads():
                return
            me.is_starting = False
        me.inside = True
        try:
            with self._mutex:
                must_wait = self.in_control and (self._come_back(me) or self._step(me, point, yields))
            if must_wait:
                self._await_turn(me)
                if must_wait is Action.DEVIATES:
                    self.log.add(me.doer(), Action.RESUMES, point.frame, "goes on")
            is_worth_a_look = point.accesses and (point.looks_left > 0 or self._looks_at_all)
            if frame is not None and is_worth_a_look and self._begin_touches(me):
                point.looks_left -= 1
                with self.setting.guard:
                    point.really_sleeps |= self.recorder.note_line(frame, point.accesses)
            if point.frame is not None:
                me.point = point
                if point.changes_state:
                    me.changes.pop(point, None)
                    me.changes[point] = me.doer()
            if point.really_sleeps:  # no thread may stay held meanwhile, or it would lose that time
                with self._mutex:
                    if self.in_control and self.running is me:
                        self._go_on_without(me)
        finally:
            me.inside = False
        if me.is_doomed and not me.was_unwound:
            self.unwind(me)

    def _begin_touches(self, me: OwnThread) -> bool:
        if me.last_visit is None or self.running is not me or not self.in_control:
            return False
        self.recorder.step = (me.last_visit, len(self.visits), me.actor, me.doer(), bool(me.held))
        return True

    def touch_file(self, me: OwnThread, path: str, writes: bool) -> None:
        if self._begin_touches(me):
            self.recorder.note_file(path, writes, basename(path))

    def note_error(self, frame: FrameType, error: BaseException, trace: TracebackType | None) -> None:
        if frame.f_code is self.points.test and not (self.test_raised[0] == id(error) and _comes_again(frame, trace)):
            self.test_raised = (id(error), self.steps, len(self.recorder.touches))
        if (me := self.me()) is None or not self.in_control:
            return
        if self.is_confirming and me.last_visit is not None:
            self.errors_at[id(error), frame.f_code] = me.last_visit
        stall = self.stall
        if stall and stall.timer and not stall.cancellation and type(error).__name__ in _CANCELLATIONS:
            stall.cancellation = error
            if stall.timer.cancels:
                who, point = stall.cancelled = (me.doer(), self.points.call(PointType.TASK, frame))
                self.tell(me, who, Action.RESUMES, point, "is cancelled here")

    def vary(self, me: OwnThread, point: SwitchPoint, options: int) -> int:
        """Make a choice within one thread, such as an event loop's."""
        with self._mutex:
            return self.chooser.choose(self._visit(me, point), point, options) if self.in_control else 0

    def stall_loop(self, me: OwnThread, point: SwitchPoint, timer: Timer, deadline: float) -> bool:
        """Return whether the plan has this turn of an event loop begin only at `deadline`."""
        with self._mutex:
            step, stall = self._visit(me, point), self.stall
            if self.in_control and stall is not None and self.chooser.stalls_loop_too(step):
                stall.has_lost_time = stall.loop_stalled_too = True
                self.clock.stall_until(deadline)
                self._changed = True
                return True
            self.chooser.offer_stall(step, point, timer.key)
            if not self.in_control or stall is None or stall.plan.timer != timer.key:
                return False
            self.visits.append((me.actor, step, point, me.name, 0))
            if step != stall.plan.step:
                return False
            self._begin_stall(stall, point)
            stall.timer = timer
            self.clock.stall_until(deadline)
            self._changed = True
            return True

    def _begin_stall(self, stall: StallRecord, point: SwitchPoint) -> None:
        self.chooser.take_stall(point)
        stall.stalled_at, stall.since = len(self.visits) - 1, self.clock.now

    def now(self) -> float:
        return self.clock.now

    def tell(self, me: OwnThread, actor: str, action: Action, point: SwitchPoint | None, remark: str) -> None:
        for changed, who in list(me.changes.items())[-_CHANGES_TOLD:]:
            self.log.add(who, Action.RUNS, changed.frame, "")
        me.changes.clear()
        self.log.add(actor, action, point.frame if point else None, remark)

    def _visit(self, me: OwnThread, point: SwitchPoint) -> tuple[int, int, int]:
        visit = me.visits[point.key] = me.visits.get(point.key, 0) + 1
        if visit == 1:
            self.visited.add(point.key)
        return me.key, point.key, visit

    def _go_on_without(self, own_thread: OwnThread) -> None:
        self._away.append(own_thread)
        self.clock.is_doubtful = True
        self._dispatch(awaits_io=False)

    def _come_back(self, me: OwnThread) -> bool:
        if self.running is me:
            return False
        self._away.remove(me)
        self._ready.append(me)
        if self.running is None:
            self._dispatch()
        return True

    def _step(self, me: OwnThread, point: SwitchPoint, yields: bool) -> bool | Action:
        """Return True if the thread gave up its turn, or DEVIATES if the plan made it."""
        self.steps += 1
        self._streak += 1
        self._stretch += _QUANTUM if yields else 1
        step = self._visit(me, point)
        me.last_visit = None
        if (len(self.living) > 1 or me.task_name) and len(self.visits) < _MOST_VISITS:
            # Up to its first deviation, a run is one that has been recorded before.
            is_new = (
                bool(self.chooser.taken) or not self.chooser.plan.deviations or step in self.chooser.plan.deviations
            )
            may_conflict = (len(self.living) > 1 and is_new) or self.stall is not None
            if self.is_confirming or (may_conflict and step[2] <= _VISITS_TOUCHING):
                me.last_visit = len(self.visits)
            name = me.doer() if self.is_confirming else me.name
            self.visits.append((me.actor, step, point, name, len(me.held)))
        if self._stretch >= _LONG_STRETCH:
            self._end_stretch()
            if self._ends_here():
                return False
        if self._changed or self._streak >= self._quantum:
            blocked = len(self._blocked)
            self._wake_those_ready()
            if len(self._blocked) < blocked:
                self.after_wake_ups.add(step)
        if me.is_new:
            me.is_new = False
            if self.chooser.plan.start is not Start.CHILD_FIRST and me.parent in self._ready:
                return self._let_parent_go_on(me)
        if me.has_new_job:
            me.has_new_job = False
            if self.chooser.plan.start is Start.LAST_JOB_FIRST and self._ready:
                self._parked.appendleft(me)
                self._dispatch()
                return True
        if self.stall is not None and step == self.stall.plan.step:
            self._begin_stall(self.stall, point)
            self._last_parked = (me, step, point)
            self.holds.append(len(self.visits) - 1)
            self.tell(me, me.doer(), Action.DEVIATES, point, "is held here while time passes")
            self._stalled, self._stretch = me, 0
            self._dispatch()
            return Action.DEVIATES
        if self._timers:
            self._offer_stalls(step, point)
        choice = self.chooser.choose(step, point, YIELD) if self._ready or self._parked or self._stalled else 0
        if choice:
            self.holds.append(len(self.visits) - 1)
            self._last_parked = (me, step, point)
            inside = point.kind in (PointType.LOAD, PointType.STORE) or (
                point.kind is PointType.SYNC and point.frame is not None
            )
            self.tell(me, me.doer(), Action.DEVIATES, point, f"is held {'within' if inside else 'before'} this line")
            (self._parked if choice == PARK or not self._ready else self._ready).append(me)
            self._stretch = 0
        elif not yields and self._streak < self._quantum:
            return False
        elif self._ready:
            self.preemptions.append(len(self.visits) - 1)
            self._ready.append(me)
        else:
            self._streak = 0
            return False
        self._dispatch()
        return Action.DEVIATES if choice else True

    def _offer_stalls(self, step: Step, point: SwitchPoint) -> None:
        for own_thread, timer in self._timers.items():
            if own_thread in self._blocked:
                self.chooser.offer_stall(step, point, timer.key)

    def _pass_time_for_stall(self, stall: StallRecord) -> None:
        """All the others are blocked. Their waits end in order, up to the one that the stall is for."""
        is_prolonged = stall.plan.control is Control.PROLONGED
        while not self._ready:
            timed = [each for each in self._blocked if each in self._timers]
            if not (is_prolonged and stall.timer):
                timed = [each for each in timed if self._timers[each].key in (stall.plan.timer, stall.plan.after)]
            wait, first = timed[0].wait if timed else None, min(self._deadlines(), default=0.0)
            if wait is None or wait.deadline is None or wait.deadline - stall.since > SHORT:
                self._end_stall()
                return
            self.clock.stall_until(first)
            stall.has_lost_time = True
            if wait.deadline <= self.clock.now and self._timers[timed[0]].key != stall.plan.after:
                stall.timer, stall.timer_ended_at = self._timers[timed[0]], len(self.visits)
                if stall.plan.control is Control.POSTPONED:
                    wait.deadline += SHORT
                if not is_prolonged:
                    self._end_stall()
                    self._wake_those_ready()
                    return
            self._wake_those_ready()

    def _end_stall(self) -> None:
        if self._stalled is not None:
            self._parked.appendleft(self._stalled)
            self._stalled = None

    def _ends_here(self) -> bool:
        """Give up a run that still moves, but is deadlocked in part or has gone on for far too long."""
        patience = _REAL_CYCLE_PATIENCE if self._away or self.clock.is_paced else _CYCLE_PATIENCE
        if self.age_of_cycle(self._blocked) > patience:
            self.declare_deadlock(lock_cycle(self._blocked, self.holdings))
        elif self.steps > self._most_steps:
            self.is_endless = True
            self.last_seen = self.describe_running()
            if self.is_confirming:
                self.let_go(_TOO_LONG)
                self.limit_to(_REAL_TIME_TO_END)
            else:
                self.stop(_TOO_LONG)
        return not self.in_control

    def describe_running(self) -> list[Note]:
        running = self.running
        place = running and running.point and running.point.frame
        return [*super().describe_running(), *([Note("repeats", (), (place,))] if place and not place.user else [])]

    def _let_parent_go_on(self, me: OwnThread) -> bool:
        assert me.parent is not None
        self._ready.remove(me.parent)
        (self._ready.append if self.chooser.plan.start is Start.OLDEST_FIRST else self._ready.appendleft)(me)
        self._ready.appendleft(me.parent)
        self._dispatch()
        return True

    def _end_stretch(self) -> None:
        self._stretch = 0
        if not self._parked:
            self._end_stall()
        if self._parked:
            self._ready.append(self._parked.popleft())
        else:
            self.clock.hurry(self._deadlines())
            self._changed = True

    def _deadlines(self) -> list[float]:
        return [each.wait.deadline for each in self._blocked if each.wait and each.wait.deadline is not None]

    def _wake_those_ready(self) -> None:
        self._changed = False
        if self._blocked:
            now = self.clock.now
            due: list[tuple[float, int, OwnThread]] = []
            for own_thread in self._blocked:
                assert own_thread.wait is not None
                if own_thread.wait.is_over():
                    due.append((0.0, len(due), own_thread))
                elif own_thread.wait.deadline is not None and own_thread.wait.deadline <= now:
                    due.append((own_thread.wait.deadline, len(due), own_thread))
            for _, _, own_thread in sorted(due):
                self._blocked.remove(own_thread)
                self._ready.append(own_thread)

    def _dispatch(self, awaits_io: bool = True) -> None:
        """Give the turn to the next thread. If none can run yet, the ticker comes back here."""
        if (leaving := self.running) is not None and leaving.changes and leaving not in self._away:
            self.tell(leaving, leaving.name, Action.WAITS, None, "")
        self.running, self._streak = None, 0
        self._wake_those_ready()
        if not self._ready and not self._parked:
            if self.stall is not None and self._stalled is not None:
                self._pass_time_for_stall(self.stall)
            elif not self._ends_here():
                self._pass_time()
        elif not self._ready and self._timers and self._last_parked and self._last_parked[0] is self._parked[0]:
            self._offer_stalls(*self._last_parked[1:])  # these waits began only once it was held
        queue = self._ready or self._parked
        if self.in_control and queue and (self._ready or not awaits_io or self._has_io_settled()):
            self.steps += 1
            self.clock.end_idling()
            self._stuck_since = None
            self.running = own_thread = queue.popleft()
            own_thread.is_waking = True
            own_thread.gate.open()

    def _has_io_settled(self) -> bool:
        """A thread that was just sent its data is about to come back, so a held one must not go on yet."""
        if all(each.point and each.point.really_sleeps for each in self._away):
            return True
        self._stuck_since = self._stuck_since or Real.monotonic()
        is_coming = any(is_asleep(each.native_id) is False for each in self._away)
        return Real.monotonic() - self._stuck_since > (_PATIENCE_WITH_BUSY if is_coming else _PATIENCE_WITH_IO)

    def _pass_time(self) -> None:
        """Outside a stall, only now may a timeout expire."""
        clock, deadlines = self.clock, self._deadlines()
        is_external = any(own_thread.wait and own_thread.wait.is_external for own_thread in self._blocked)
        has_other_threads = any(self.other_threads.alive(self.idents()))
        clock.is_doubtful |= is_external or has_other_threads
        clock.idle(deadlines, really=bool(self._away) and not self._is_io_at_rest(deadlines))
        self._stretch = 0
        self._wake_those_ready()
        if self._ready or deadlines or self._away:
            return
        now = Real.monotonic()
        self._stuck_since = self._stuck_since or now
        if lock_cycle(self._blocked, self.holdings):
            self.declare_deadlock(self._blocked)
        elif not is_external and not clock.has_children:
            patience = _PATIENCE_WITH_OTHERS if has_other_threads or clock.is_paced else 0
            if now - self._stuck_since >= patience and not self.other_threads.restless(self.idents()):
                self.declare_deadlock(self._blocked)

    def _is_io_at_rest(self, deadlines: list[float]) -> bool:
        """A long wait is a guard, and may be for the very I/O. A run that fails for this is repeated in real time."""
        is_short = min(deadlines, default=FOR_EVER) - self.clock.now < SHORT
        has_settled = self.clock.idle_seconds() > _PATIENCE_WITH_IO
        return is_short and has_settled and all(is_asleep(each.native_id) for each in self._away)

    def _await_turn(self, me: OwnThread) -> None:
        __tracebackhide__ = True
        try:
            me.gate.wait()
        except BaseException:  # from a signal handler
            self.let_go("a signal interrupted a schedule")
            raise
        me.is_waking = False

    def wait(self, me: OwnThread, wait: Wait, attempt: Attempt, timeout: float, timer: Timer | None = None) -> bool:
        __tracebackhide__ = True
        wait.deadline = self.clock.now + timeout if 0 <= timeout < FOR_EVER else None
        while self.in_control:
            if self.running is me:
                if attempt(0):
                    return True
                if wait.deadline is not None and self.clock.now >= wait.deadline:
                    self._see_exits_through(me)
                    return False
            if timer is None and 0 < timeout < SHORT and wait.details is tuple:
                self.note_timer(timer := self._timer_of(me, wait, get_frame(1)))
            self._block(me, wait, timer)
        if me.is_doomed and not me.was_unwound and not me.is_starting:
            self.unwind(me)
        left = -1 if wait.deadline is None else max(wait.deadline - self.clock.now, 0)
        return super().wait(me, wait, attempt, left)

    def _timer_of(self, me: OwnThread, wait: Wait, frame: FrameType) -> Timer:
        while self.stacks.of(frame).hidden and frame.f_back is not None:
            frame = frame.f_back
        point = self.points.call(PointType.TIMER, frame)
        is_pause = me is self.main and (wait.what == SLEEP or self.points.is_called_by_test(frame))
        return Timer(point.key ^ me.key, point, may_be_a_pause=is_pause)

    def note_timer(self, timer: Timer) -> None:
        if (stall := self.stall) is None or stall.plan.timer != timer.key:
            return
        if stall.timer is None:
            stall.timer_set_at = len(self.visits)
        elif stall.woke_for_nothing is None and (me := self.me()) is not None:
            stall.woke_for_nothing = all(visit[1][0] != me.key for visit in self.visits[stall.timer_ended_at :])

    def _block(self, me: OwnThread, wait: Wait, timer: Timer | None) -> None:
        __tracebackhide__ = True
        me.inside = True
        try:
            with self._mutex:
                if not self.in_control:
                    return
                if not self._come_back(me):
                    me.wait = wait
                    if not me.is_starting:
                        self.tell(me, me.name, Action.WAITS, me.point, f"waits for {wait.what}")
                    if timer is not None:
                        self._timers[me] = timer
                    self._blocked.append(me)
                    self._dispatch()
            self._await_turn(me)
        finally:
            if timer is not None:
                with self._mutex:
                    self._timers.pop(me, None)
            me.wait, me.inside = None, False

    def _see_exits_through(self, me: OwnThread) -> None:
        """A thread that ended before a sleep must be gone after it, though the sleep took no time."""
        if self._thread_ended:
            self._thread_ended, me.is_waking = False, True
            deadline = Real.monotonic() + _PATIENCE_WITH_OTHERS
            while (
                cpython_sync.count_threads() >= self._threads_before + len(self.living) and Real.monotonic() < deadline
            ):
                Real.sleep(0.0001)
            me.is_waking = False

    def admit(self, parent: OwnThread, name: str) -> OwnThread:
        with self._mutex:
            child = super().admit(parent, name)
            if self.in_control:
                self.tell(parent, parent.name, Action.WAITS, None, "")
                self._ready.appendleft(child)
            else:
                child.gate.open()
        return child

    def begin(self, me: OwnThread) -> None:
        self._await_turn(me)

    def dismiss(self, own_thread: OwnThread) -> None:
        own_thread.inside = True
        with self._mutex:
            super().dismiss(own_thread)
            if not self.in_control:
                return
            self._thread_ended = self._changed = True
            self.tell(own_thread, own_thread.name, Action.WAITS, own_thread.point, "ends")
            for queue in (self._ready, self._away):
                if own_thread in queue:
                    queue.remove(own_thread)
            if self.running is own_thread or self.running is None:
                self._dispatch()

    def finish(self) -> None:
        """Give the remaining threads their grace after teardown, and then unwind them."""
        self.tell(self.main, self.main.name, Action.WAITS, None, "")
        if self.in_control and len(self.living) > 1:
            alone = Wait("the other threads to end", lambda: len(self.living) == 1)
            self.wait(self.main, alone, lambda seconds: Real.sleep(seconds) or alone.is_over(), _GRACE)
        with self._mutex:
            if self.in_control and (cycle := lock_cycle(self._blocked, self.holdings)):
                self.declare_deadlock(cycle, main_too=False)
            elif len(self.living) > 1:
                self.stop_what_is_left()
            self.let_go(None)

    def let_go(self, doubt: str | None) -> None:
        """From here on the threads run as they would without us."""
        with self._mutex:
            if self.in_control:
                self.in_control, self.doubt = False, doubt
                self.clock.resume_real_time()
                for own_thread in self.living:
                    own_thread.gate.open()

    def stop(self, reason: str, main_too: bool = True) -> None:
        with self._mutex:
            super().stop(reason, main_too)
            self.let_go(None)

    def out_of_time(self, seconds: float) -> None:
        if self.in_control:
            # A correct test then ends by itself, which is cleaner than being unwound.
            other = self.other_threads.restless(self.idents()) if self.running is None else None
            waits = f", waiting perhaps for thread '{other}', which it did not start" if other else ""
            # What waits on something outside may only be slow.
            waits_outside = any(each.wait and each.wait.is_external for each in self._blocked)
            is_in_io = any(is_asleep(each.native_id) is not False for each in self._away)
            self.is_endless = not (other or waits_outside or is_in_io or self.clock.has_children)
            self.let_go(f"a schedule reached its time limit of {seconds:.3g} s{waits}")
            self.limit_to(seconds / 2)
        else:
            super().out_of_time(seconds)

    def check_progress(self, idle: float) -> None:
        if self.other_threads.involved is not None:
            self.let_go("the test works with a thread that it did not start")
        running, steps = self.running, self.steps
        is_stuck = running is not None and self.in_control and self._stuck_threads.is_stuck(running, idle)
        with self._mutex:
            if not self.in_control:
                return
            if running is not None and is_stuck and self.steps == steps and self.running is running:
                self._go_on_without(running)
            elif self.running is None:
                self._dispatch()


def _comes_again(frame: FrameType, trace: TracebackType | None) -> bool:
    """Tell an error that has been in this frame before from a new one that has got the id of a freed one."""
    return trace is not None and any(each is frame for each, _ in walk_tb(trace.tb_next))
