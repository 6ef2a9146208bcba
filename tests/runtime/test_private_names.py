"""Each private name that the plugin relies on. A failure here says which one a new release changed."""

import asyncio
import concurrent.futures.process
import concurrent.futures.thread
import dataclasses
import doctest
import functools
import importlib
import inspect
import multiprocessing
import multiprocessing.managers
import multiprocessing.pool
import multiprocessing.queues
import pkgutil
import socket
import sqlite3
import subprocess
import sys
import threading
import traceback
import warnings
import weakref
from unittest import mock

import pytest

from pytest_threadguard.detectors.lost_errors import warning_filters
from pytest_threadguard.runtime import cpython, pytest_private


@pytest.mark.parametrize(
    ("holder", "name"),
    [
        (concurrent.futures.thread, cpython.WORK_ITEM),
        (concurrent.futures.process, cpython.WORK_ITEM),
        (concurrent.futures.ThreadPoolExecutor, cpython.ADD_POOL_WORKER),
        (multiprocessing.pool.Pool, cpython.MAP_ASYNC),
        (multiprocessing.managers.BaseManager, cpython.MANAGER_SERVER.lstrip(".")),
        (multiprocessing.queues.Queue, cpython.QUEUE_FEEDER.rpartition(".")[2]),
        (asyncio.Handle, cpython.RUN_HANDLE),
        (asyncio.runners, cpython.CANCEL_ALL_TASKS),
        (subprocess.Popen, cpython.EXECUTE_CHILD),
        (dataclasses, cpython.MAKE_DATACLASS),
        (doctest.DocTestRunner, "_DocTestRunner__run"),
        (threading, "_register_atexit"),
        (threading.Thread, cpython.THREAD_BODY),
        (threading, cpython.MAKE_THREAD_HOOK),
        (multiprocessing.pool.MapResult, cpython.SET_POOL_RESULT),
        (concurrent.futures.Future, cpython.FUTURE_READERS[0]),
        (concurrent.futures.ThreadPoolExecutor, cpython.BREAK_POOL),
        (warnings, cpython.WARN_UNAWAITED),
        (mock.CallableMixin, cpython.COUNT_MOCK_CALL),
    ],
)
def test_what_we_wrap_or_call_exists(holder, name):
    assert callable(getattr(holder, name))


@pytest.mark.parametrize(
    "name", [*sorted(cpython.RUNNING_FRAMES - {"doctest.DocTestRunner.__run"}), cpython.WAIT_FOR_FUTURES]
)
def test_the_frames_that_end_a_stack_exist(name):
    assert callable(pkgutil.resolve_name(name))


@pytest.mark.parametrize(
    ("name", "variable"),
    [
        (cpython.COPY_TO_ASYNCIO_FUTURE, "dest"),
        (cpython.COPY_TO_CONCURRENT_FUTURE, "source"),
        *cpython.CALLS_DONE_CALLBACK.items(),
    ],
)
def test_the_frames_that_copy_or_catch_an_exception(name, variable):
    assert variable in inspect.unwrap(pkgutil.resolve_name(name)).__code__.co_varnames


def test_the_filters_and_the_recorder_of_warnings():
    outer = cpython.warning_recorder()
    with warnings.catch_warnings(action="ignore", category=BytesWarning):
        assert cpython.warning_filters()[0] == ("ignore", None, BytesWarning, None, 0)
        assert cpython.warning_recorder() == outer
        with warnings.catch_warnings(record=True):
            assert cpython.warning_recorder() != outer


@pytest.mark.parametrize("names", [warning_filters.THREAD_WARNING, warning_filters.UNRAISABLE_WARNING])
def test_the_bases_of_pytests_warnings(names):
    assert names == tuple(cls.__name__ for cls in getattr(pytest, names[0]).__mro__ if issubclass(cls, Warning))


def test_a_futures_exception_can_be_seen_without_retrieving_it():
    async def main():
        future = asyncio.get_running_loop().create_future()
        future.add_done_callback(id)
        future.set_exception(error := KeyError())
        assert cpython.future_exception(future) is error
        assert cpython.exception_is_unread(future)
        assert cpython.has_queued_callback(future)
        future.exception()
        assert not cpython.exception_is_unread(future)

    asyncio.run(main())
    job = concurrent.futures.Future()
    assert not cpython.future_is_running(job)
    job.set_running_or_notify_cancel()
    assert cpython.future_is_running(job)


def test_a_connections_cache_lives_until_it_is_closed():
    connection = sqlite3.connect(":memory:")
    cache = weakref.ref(cpython.statement_cache(connection))
    assert cache().__wrapped__ is connection
    connection.close()
    assert cache() is None


def test_a_transport_that_is_closing():
    async def main():
        loop = asyncio.get_running_loop()
        assert callable(getattr(loop, cpython.MAKE_LOOP_SOCKETS))
        ours, theirs = socket.socketpair()
        with theirs:
            transport, _ = await loop.create_connection(asyncio.Protocol, sock=ours)
            assert not cpython.transport_is_closing(loop, ours.fileno())
            transport.close()
            assert cpython.transport_is_closing(loop, ours.fileno())
            assert not cpython.transport_is_closing(loop, theirs.fileno())

    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        runner.run(main())
    asyncio.run(main())  # On Windows this is another kind of loop.


def test_a_mocks_fields():
    parent = mock.Mock(name="parent")
    assert cpython.mock_parent(parent) is None
    assert cpython.mock_parent(parent.child) is cpython.mock_parent(parent()) is parent
    assert cpython.mock_name(parent.child) == "child"


def test_type_facts():
    assert type(functools.lru_cache(abs)) is cpython.CACHE_WRAPPER
    assert sqlite3.Connection.__flags__ & cpython.IMMUTABLE_TYPE
    assert not threading.Thread.__flags__ & cpython.IMMUTABLE_TYPE
    assert importlib._bootstrap._call_with_frames_removed.__globals__["__name__"] in cpython.IMPORT_MODULES


def test_a_threads_fields():
    stop = threading.Event()
    thread = threading.Thread(target=stop.wait, args=(60,), name="named", daemon=True)
    assert cpython.target_and_arguments(thread) == (stop.wait, (60,))
    assert not cpython.is_running(thread)
    thread.start()
    assert cpython.is_running(thread)
    assert (cpython.thread_name(thread), cpython.is_daemon(thread)) == ("named", True)
    assert cpython.thread_ident(thread) == thread.ident
    assert not cpython.is_foreign(thread)
    assert "_invoke_excepthook" in vars(thread)
    stop.set()
    thread.join()
    assert not cpython.is_running(thread)
    assert cpython.running_threads()[threading.get_ident()] is threading.current_thread()
    assert cpython.target_and_arguments(multiprocessing.Process(target=abs, args=(1,))) == (abs, (1,))


def test_reading_self_keeps_no_other_local_alive():
    class Thing:
        def method(self):
            other = Thing()
            ref = weakref.ref(other)
            assert cpython.first_argument(cpython.get_frame()) is self
            del other
            return ref()

    assert Thing().method() is None


def test_a_pools_result():
    release = threading.Event()
    with multiprocessing.pool.ThreadPool(1) as pool:
        result = pool.apply_async(release.wait)
        assert cpython.pool_result_is_pending(result)
        release.set()
        pool.close()
        pool.join()
    assert not cpython.pool_result_is_pending(result)


def test_a_tasks_fields():
    async def examine():
        loop = cpython.running_loop(asyncio)
        assert cpython.lists_its_timers(type(loop))
        sleeper = asyncio.create_task(asyncio.sleep(600))
        assert cpython.TASK_STEP in [type(handle._callback).__name__ for handle in loop._ready]
        await asyncio.sleep(0)
        assert 0 < cpython.seconds_until_woken(loop, cpython.awaited_future(sleeper)) <= 600
        unstarted = asyncio.create_task(asyncio.sleep(0))
        assert cpython.debug_trace_of(unstarted)
        unstarted.cancel(), sleeper.cancel()
        assert cpython.cancellation_is_queued(unstarted)
        both = asyncio.gather(sleeper, unstarted, return_exceptions=True)
        assert cpython.gathered_futures(both) == [sleeper, unstarted]
        await both

    asyncio.run(examine(), debug=True)


@pytest.mark.parametrize("argument", [1])
def test_pytests_names(request, argument):
    assert request._fixture_defs["argument"].func.__name__ == pytest_private.DIRECT_PARAMETER
    assert "testpaths" in pytest_private.ini_names(request.config)
    assert callable(request.config.pluginmanager.get_plugin("capturemanager").item_capture)


def test_the_junit_writer_and_the_command_line(suite):
    suite.file(
        "conftest.py",
        """
        import pytest
        from pytest_threadguard.runtime import pytest_private

        @pytest.hookimpl(trylast=True)
        def pytest_configure(config):
            assert pytest_private.junit_writer(config) is not None
            assert pytest_private.command_line_frame() is not None
        """,
    )
    suite("def test_it(): pass").assert_clean()


def test_a_test_item_and_its_fixtures(request, tmp_path):
    [definition] = request.node._fixtureinfo.name2fixturedefs["tmp_path"]
    assert definition.func in pytest_private.fixture_functions(request.node)
    assert not pytest_private.is_torn_down(definition)


@pytest.fixture(scope="module")
def frame_of_wide_fixture(request):
    return cpython.first_argument(pytest_private.fixture_frame(cpython.get_frame()))


def test_the_frame_of_a_wide_fixture(frame_of_wide_fixture):
    assert frame_of_wide_fixture.argname == "frame_of_wide_fixture"


def test_the_running_phase():
    name, seconds = pytest_private.running_phase(frame for frame, _ in traceback.walk_stack(cpython.get_frame()))
    assert name == "call" and seconds >= 0


def test_the_arguments_of_a_launch():
    names = list(inspect.signature(inspect.unwrap(getattr(subprocess.Popen, cpython.EXECUTE_CHILD))).parameters)[1:]
    assert cpython.given_environment(names) == "env"
    assert cpython.uses_shell([name == "shell" for name in names])


def test_which_functions_locals_can_be_read():
    def asserts(value):
        assert value

    def keeps_them(value):
        assert value
        return locals()

    assert cpython.can_read_locals(asserts.__code__)
    assert cpython.can_read_locals(keeps_them.__code__) == (sys.version_info >= (3, 13))


def test_a_pools_job_shows_its_call_and_its_future_shows_its_state():
    go, pool = threading.Event(), concurrent.futures.ThreadPoolExecutor(1)
    with pool:
        busy = threading.Event()
        pool.submit(lambda: (busy.set(), go.wait()))
        busy.wait()
        future = pool.submit(int, "7", base=8)
        item = pool._work_queue.get()
        call, was_pending = cpython.call_of_work_item(item), cpython.future_is_pending(future)
        go.set()
    future.cancel()
    assert (call, was_pending, cpython.future_is_pending(future)) == ((int, ["7", 8]), True, False)
