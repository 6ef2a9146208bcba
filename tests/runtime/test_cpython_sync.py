"""Each private name that the race and schedule checks rely on. A failure says which one a new release changed."""

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
import operator
import pkgutil
import subprocess
import sys
import threading
from unittest import mock

import pytest

from pytest_threadguard.checks.sync import callers
from pytest_threadguard.runtime import cpython_sync as cpython
from pytest_threadguard.runtime import cpython_waits, pytest_private
from pytest_threadguard.runtime.patching import Patcher


@pytest.mark.parametrize(
    ("holder", "name"),
    [
        (threading.Thread, cpython.RUN_THREAD),
        (asyncio.BaseEventLoop, cpython.RUN_LOOP_TURN),
        (cpython.RLock, cpython.RELEASE_FULLY),
        (cpython.RLock, cpython.ACQUIRE_AGAIN),
        (threading.Barrier, cpython.BARRIER_SLEEP.partition(".")[2]),
        (concurrent.futures._base, cpython.LOCK_FUTURES),
        (inspect.getmodule(concurrent.futures.ThreadPoolExecutor), cpython_waits.POOL_WORKER.rpartition(".")[2]),
        (mock.AsyncMock, cpython.AWAIT_MOCK),
    ],
)
def test_wrapped_names_exist(holder, name):
    assert callable(getattr(holder, name))


def test_the_functions_whose_locks_we_interpret_exist():
    for module, uses in callers._USES.items():
        for name in uses:
            assert callable(pkgutil.resolve_name(f"{module}:{name}"))


def test_a_method_of_a_c_type_can_be_patched_even_in_warm_code():
    lock, calls, patcher = threading.Lock(), [], Patcher()

    def use():
        for _ in range(2000):
            with lock:
                pass

    def counting(real):
        return lambda self: (calls.append(self), real(self))

    use()
    patcher.wrap(cpython.BuiltinMethods(cpython.Lock), "__enter__", counting)
    try:
        use()
    finally:
        patcher.undo()
    use()
    assert calls.count(lock) == 2000


def test_the_fields_of_threading_objects():
    rlock, event = threading.RLock(), threading.Event()
    condition = threading.Condition(rlock)
    bound = {name for name, value in vars(condition).items() if getattr(value, "__self__", None) is rlock}
    assert bound - {"_is_owned", "locked"} == set(cpython.BOUND_BY_CONDITION)
    assert not cpython.owns(rlock)
    with rlock:
        assert cpython.owns(rlock)
    assert type(cpython.lock_of_event(event)) is cpython.Lock
    assert [cpython.has_room(threading.Semaphore(room)) for room in (0, 1)] == [False, True]


def test_the_fields_of_an_executor():
    assert type(cpython.lock_of_future(concurrent.futures.Future())) is cpython.RLock
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(cpython.count_threads).result() > 0
    assert cpython.has_one_worker(pool)


def test_open_with_statements_are_found():
    def look():
        return cpython.open_with_statements(inspect.currentframe().f_back)

    first = inspect.currentframe().f_lineno
    with threading.Lock():
        with contextlib.suppress(KeyError):
            try:
                inside = look()
            finally:
                between = look()
        outer = look()
    assert set(inside) == set(between) == {first + 1, first + 2}
    assert set(outer) == {first + 1}
    assert look() == []


def test_the_fields_of_a_loop():
    async def look():
        loop = asyncio.get_running_loop()
        task, timer = loop.create_task(asyncio.sleep(0)), loop.call_later(60, int)
        assert [cpython.stepped_by(handle) for handle in cpython.ready_handles(loop)] == [task]
        assert cpython.timer_deadlines(loop) == [timer.when()]
        assert list(cpython.selector_of(loop).get_map()) == [cpython.wake_up_file(loop)]
        assert not cpython.is_stopping(loop)
        timer.cancel()
        await task

    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        runner.run(look())


def test_create_task_first_checks_that_its_loop_is_open():
    assert cpython.CHECK_LOOP_OPEN in inspect.unwrap(asyncio.BaseEventLoop.create_task).__code__.co_names


def test_the_fields_of_pytest(request):
    item, key = request.node, pytest.StashKey()
    item.stash[key] = 1
    assert pytest_private.stash_contents(item)[key] == 1
    assert item in pytest_private.setup_state(item).stack
    assert callable(pytest_private.setup_state(item).teardown_exact)
    assert callable(item._initrequest)
    assert callable(getattr(request.config.pluginmanager, pytest_private.HOOK_EXECUTOR))
    assert [callable(handler.clear) for handler in pytest_private.log_handlers(request.config)] == [True, True]


def test_on_an_untested_python_what_needs_ctypes_is_unchecked(suite):
    suite.file(
        "conftest.py", "from pytest_threadguard.runtime import cpython_sync\ncpython_sync._NEWEST_TESTED = (3, 0)"
    )
    outcome = suite("""
        @pytest.mark.explore_schedules
        def test_explored():
            together(int, int)

        def test_watched(threadguard):
            threadguard.watch({})
            assert isinstance(type(threading.Lock()).acquire, type(str.join))
    """)
    outcome.assert_clean()
    assert ["is not tested on cpython" in each["reason"] for each in outcome.report["unchecked"]] == [True, True]


def test_a_traced_thread_goes_on_while_a_blocked_one_has_yet_to_raise():
    def wait():
        try:
            list(map(operator.call, [inside.release, functools.partial(lock.acquire, timeout=20)]))
            while True:
                pass
        except KeyError:
            raised.set()

    lock, inside, raised, before = threading.Lock(), threading.Lock(), threading.Event(), sys.gettrace()
    with lock:
        inside.acquire()
        (thread := threading.Thread(target=wait, daemon=True)).start()
        inside.acquire()  # It runs no Python code between this release and its wait.
        sys.settrace(before or (lambda *args: None))
        try:
            cpython.raise_in_thread(thread.ident, KeyError)
            assert not raised.is_set()
        finally:
            sys.settrace(before)
    thread.join()
    assert raised.is_set()


def test_the_known_callers_do_not_grow_without_limit(monkeypatch):
    monkeypatch.setattr(callers, "_MAX_CODES", 2)
    for _ in range(9):
        assert callers.use_in(eval("sys._getframe()")) is callers.Use.EXCLUDES
    assert len(callers._known) <= 3


OPCODES_BESIDE_A_TRACED_THREAD = """
import sys, threading
from pytest_threadguard.runtime import cpython_sync

def trace(frame, event, argument):
    return trace

def stay_traced():
    cpython_sync.allow_opcode_tracing()
    sys.settrace(trace)
    is_traced.set()
    threading.Event().wait()

def lose_the_trace_function():
    cpython_sync.stop_opcode_events(sys._getframe())
    sys.settrace(None)

def want_opcodes():
    sys._getframe().f_trace_opcodes = True
    lose_the_trace_function()

is_traced = threading.Event()
threading.Thread(target=stay_traced, daemon=True).start()
is_traced.wait()
cpython_sync.allow_opcode_tracing()
sys.settrace(trace)
want_opcodes()
"""


def test_a_thread_survives_without_its_trace_function_while_another_has_one():
    """Python 3.12 would call the missing function."""
    assert subprocess.run([sys.executable, "-c", OPCODES_BESIDE_A_TRACED_THREAD], check=False).returncode == 0
