"""asyncio tasks and loop timers."""

import sys

import pytest
from harness import ASYNCIO, HAS_LOOP_SCOPE, needs

HELPERS = """
        def forget(coroutine=None):
            KEPT.append(asyncio.create_task(coroutine or asyncio.sleep(600)))  # origin
            return KEPT[-1]

        async def leaks():
            forget()

        async def tidy():
            await asyncio.gather(asyncio.sleep(0), asyncio.to_thread(abs, -1), asyncio.wait_for(asyncio.sleep(0), 60))
"""
needs_loop_scope = pytest.mark.skipif(not HAS_LOOP_SCOPE, reason="fixtures choose their loop from pytest-asyncio 0.24")


def test_a_task_is_shown_with_its_whole_await_chain(suite):
    outcome = suite(
        f"""{HELPERS}
        async def frames():
            yield await asyncio.sleep(600)

        async def record():
            async for _ in frames():
                pass

        async def test_leaks():
            forget(record())
            await asyncio.sleep(0)
        """,
        *ASYNCIO,
    )
    outcome.assert_blames(("task", "test_leaks"))
    assert [frame["function"] for frame in outcome.errors[0]["stack"]] == ["sleep", "frames", "record"]
    outcome.result.stdout.fnmatch_lines(["error: task 'record' was left pending by test_it.py::test_leaks"])


@pytest.mark.parametrize("scope", ["function", "class", "module", "session"])
def test_every_loop_scope(suite, scope):
    suite(
        f"""{HELPERS}
        @pytest.mark.asyncio(loop_scope="{scope}")
        class TestIt:
            async def test_leaks(self):
                forget()

            async def test_cancels_without_awaiting(self):
                task = forget(asyncio.wait_for(asyncio.sleep(600), 600))
                await asyncio.sleep(0)
                task.cancel()

            @pytest.mark.threadguard(grace=30)
            async def test_tidy(self):
                await tidy()
        """,
        *ASYNCIO,
    ).assert_blames(("task", "test_leaks"))


RUNNERS = {
    "asyncio": "run = asyncio.run",
    "uvloop": "from uvloop import run",
    "anyio": "import anyio; run = lambda coroutine: anyio.run(lambda: coroutine)",
}


@pytest.mark.parametrize("library", RUNNERS)
def test_runners_in_a_sync_test(suite, library):
    needs(library)
    suite(f"""{HELPERS}
        {RUNNERS[library]}

        def test_leaks():
            run(leaks())

        @pytest.mark.threadguard(grace=30)
        def test_tidy():
            run(tidy())
    """).assert_blames(("task", "test_leaks"))


def test_anyios_plugin_with_a_shared_runner_and_trio(suite):
    needs("trio")
    suite(
        f"""{HELPERS}
        import anyio

        pytestmark = pytest.mark.anyio

        @pytest.fixture(scope="class")
        async def group(anyio_backend):
            async with anyio.create_task_group() as group:
                group.start_soon(anyio.sleep_forever)
                yield group
                group.cancel_scope.cancel()

        class TestShared:
            async def test_uses_the_fixtures_group(self, group):
                group.start_soon(anyio.sleep_forever)
                await anyio.to_thread.run_sync(int)

            async def test_leaks(self, group, anyio_backend_name):
                if anyio_backend_name == "asyncio":
                    forget()

            async def test_last(self, group):
                await anyio.sleep(0)
        """,
        "-p",
        "anyio",
        "--override-ini=anyio_mode=strict",
    ).assert_blames(("task", "test_leaks[asyncio]"))


def test_isolated_asyncio_test_case(suite):
    suite(f"""{HELPERS}
        import unittest

        class Tasks(unittest.IsolatedAsyncioTestCase):
            async def test_leaks(self):
                forget()

            async def test_cleans_up(self):
                self.addCleanup(forget().cancel)

            async def test_debug_mode_names_the_right_line(self):
                task = asyncio.get_running_loop().create_task(asyncio.sleep(0))
                handle = asyncio.get_running_loop().call_soon(int)
                assert __file__ in repr(task).partition("created at")[2]
                assert __file__ in repr(handle).partition("created at")[2]
                await task
    """).assert_blames(("task", "test_leaks"))


def test_task_factories_and_direct_tasks(suite):
    eager = "asyncio.eager_task_factory" if sys.version_info >= (3, 12) else "None"
    suite(
        f"""{HELPERS}
        def test_a_factorys_own_class():
            class Proxy:
                def __init__(self, loop, coroutine, **options):
                    task = asyncio.Task(coroutine, loop=loop)
                    self.done, self.get_name, self.set_name = task.done, task.get_name, task.set_name

            with asyncio.Runner() as runner:
                runner.get_loop().set_task_factory(Proxy)
                runner.get_loop().create_task(asyncio.sleep(0))
                runner.get_loop().set_task_factory(None)
                runner.run(asyncio.sleep(0.01))

        async def test_custom_factory():
            made = []

            def factory(loop, coroutine, **options):
                made.append(coroutine)
                return asyncio.Task(coroutine, loop=loop, **options)

            asyncio.get_running_loop().set_task_factory(factory)
            KEPT.append(asyncio.create_task(asyncio.sleep(600)))  # origin
            assert len(made) == 1

        async def test_eager():
            asyncio.get_running_loop().set_task_factory({eager})
            await asyncio.create_task(leaks())

        async def test_direct():
            KEPT.append(asyncio.Task(asyncio.sleep(600)))  # origin
        """,
        *ASYNCIO,
    ).assert_blames(("task", "test_eager"), ("task", "test_direct"), ("task", "test_custom_factory"))


def test_loops_that_a_test_closes_or_abandons(suite):
    suite(f"""{HELPERS}
        import gc

        def cancelled_on_own_loop():
            loop = asyncio.new_event_loop()
            task = loop.create_task(asyncio.sleep(600))  # origin
            loop.run_until_complete(asyncio.sleep(0))
            task.cancel()
            return loop, task

        def test_closes():
            cancelled_on_own_loop()[0].close()

        def test_abandons():
            KEPT.append(cancelled_on_own_loop())

        def test_drains():
            loop, task = cancelled_on_own_loop()
            loop.run_until_complete(asyncio.wait([task]))
            loop.close()

        def test_bystander_collects():
            KEPT.clear()
            gc.collect()
    """).assert_blames(("task", "test_closes"), ("task", "test_abandons"))


def test_a_task_collected_while_pending_is_its_makers(suite):
    outcome = suite(
        """
        import gc

        async def test_drops_it():
            asyncio.create_task(asyncio.Event().wait())  # origin
            await asyncio.sleep(0)
            gc.collect()
        """,
        *ASYNCIO,
    )
    outcome.assert_blames(("task", "test_drops_it"))
    assert "garbage-collected while pending" in outcome.text


def test_what_a_fixtures_teardown_stops_is_clean(suite):
    suite(
        f"""{HELPERS}
        @pytest.fixture
        async def awaits():
            tasks = []
            yield tasks
            tasks[0].cancel()
            await asyncio.wait(tasks)

        @pytest.fixture
        def cancels():
            handles = []
            yield handles
            for handle in handles:
                # Before 1.1, pytest-asyncio has closed the loop without cancelling the task.
                with __import__("contextlib").suppress(RuntimeError):
                    handle.cancel()

        async def test_async_fixture(awaits):
            awaits.append(forget())

        async def test_sync_fixture(cancels):
            cancels += [forget(), asyncio.get_running_loop().call_later(600, int)]

        async def test_fixture_misses_one(cancels):
            cancels.append(forget())
            forget()

        def test_no_profiler_is_left():
            assert sys.getprofile() is None
        """,
        *ASYNCIO,
    ).assert_blames(("task", "test_fixture_misses_one"))


def test_a_cancelled_task_may_wind_down_but_not_refuse(suite):
    suite(
        f"""{HELPERS}
        async def cancel(coroutine):
            task = forget(coroutine)
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.sleep(0)

        async def test_winds_down():
            async def graceful():
                try:
                    await asyncio.sleep(600)
                finally:
                    await asyncio.Event().wait()
            await cancel(graceful())

        async def test_refuses():
            async def stubborn():
                try:
                    await asyncio.sleep(600)
                except asyncio.CancelledError:
                    pass
                await asyncio.sleep(600)
            await cancel(stubborn())
        """,
        *ASYNCIO,
    ).assert_blames(("task", "test_refuses"))


@pytest.mark.parametrize("pause", [0.001, 0])
def test_a_task_that_keeps_going_on_a_shared_loop_is_found_later(suite, pause):
    outcome = suite(
        f"""{HELPERS}
        pytestmark = pytest.mark.asyncio(loop_scope="module")

        async def stubborn():
            while not NEVER.is_set():
                try:
                    await asyncio.sleep({pause})
                except asyncio.CancelledError:
                    pass

        async def test_cancels():
            task = forget(stubborn())
            await asyncio.sleep(0)
            task.cancel()

        async def test_runs_the_loop():
            await asyncio.sleep(0.15)

        async def test_releases():
            NEVER.set()
        """,
        *ASYNCIO,
    )
    assert (outcome.status, outcome.blamed()) == (1, [("task", "test_cancels")])
    assert outcome.failed <= {"test_cancels"}


def test_what_a_leaked_task_awaits_is_part_of_its_finding(suite):
    suite(
        f"""{HELPERS}
        async def parent():
            async with asyncio.timeout(600), asyncio.TaskGroup() as group:
                group.create_task(asyncio.sleep(600))
                await asyncio.gather(asyncio.sleep(600), asyncio.wait_for(asyncio.sleep(600), 600))

        async def test_leaks():
            forget(parent())
            for _ in range(5):
                await asyncio.sleep(0)
        """,
        *ASYNCIO,
    ).assert_blames(("task", "test_leaks"))


@needs_loop_scope
def test_a_shared_servers_handlers_are_its_fixtures(suite):
    suite(
        f"""{HELPERS}
        import pytest_asyncio

        pytestmark = pytest.mark.asyncio(loop_scope="module")

        @pytest_asyncio.fixture(scope="module", loop_scope="module")
        async def server():
            handlers, writers = [], []

            async def echo(reader, writer):
                handlers.append(asyncio.current_task())
                async for line in reader:
                    writer.write(line)
                writer.close()

            async with await asyncio.start_server(echo, "127.0.0.1", 0) as listening:
                yield listening.sockets[0].getsockname(), writers
                for writer in writers:
                    writer.close()
                await asyncio.gather(*handlers)

        async def test_keeps_a_connection(server):
            reader, writer = await asyncio.open_connection(*server[0])
            server[1].append(writer)
            writer.write(b"hi\\n")
            assert await reader.readline() == b"hi\\n"

        async def test_own_callback(server):
            asyncio.get_running_loop().call_soon(forget)
            await asyncio.sleep(0)

        async def test_last(server):
            pass
        """,
        *ASYNCIO,
    ).assert_blames(("task", "test_own_callback"))


@pytest.mark.parametrize("library", ["asyncio", "uvloop"])
def test_work_handed_to_another_threads_loop_is_the_senders(suite, library):
    needs(library)
    suite(f"""{HELPERS}
        import {library}

        @pytest.fixture(scope="module")
        def loop():
            loop = {library}.new_event_loop()
            thread = threading.Thread(target=loop.run_forever)
            thread.start()
            yield loop
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()

        def test_never_waits(loop):
            asyncio.run_coroutine_threadsafe(asyncio.sleep(600), loop)  # origin
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()

        @pytest.mark.threadguard(grace=30)
        def test_tidy(loop):
            asyncio.run_coroutine_threadsafe(tidy(), loop).result()

        @pytest.mark.threadguard(grace=30)
        def test_last(loop):
            pass
    """).assert_blames(("task", "test_never_waits"))


def test_a_fixture_that_only_runs_the_tests_coroutine_adopts_nothing(suite):
    suite(f"""{HELPERS}
        class Client:
            def __init__(self, runner):
                self.runner = runner
            def connect(self):
                self.runner.run(leaks())

        @pytest.fixture(scope="module")
        def runner():
            with asyncio.Runner() as runner:
                yield runner
                for task in KEPT:
                    task.cancel()

        @pytest.fixture(scope="module")
        def run(runner):
            return lambda coroutine: runner.run(coroutine)

        @pytest.fixture(scope="module")
        def client(runner):
            return Client(runner)

        def test_runner(runner):
            runner.run(leaks())

        def test_helper(run):
            run(leaks())

        def test_lazy_client(client):
            client.connect()

        def test_last():
            pass
    """).assert_blames(("task", "test_runner"), ("task", "test_helper"))


@pytest.mark.parametrize("scope", ["function", "module"])
def test_a_stopped_loop_runs_only_with_loop_grace(suite, scope):
    source = f"""{HELPERS}
        RAN = []

        async def later():
            await asyncio.sleep(0.05)
            RAN.append(True)

        @pytest.mark.asyncio(loop_scope="{scope}")
        async def test_leaves_a_short_task():
            forget(later())

        def test_whether_it_ran(pytestconfig):
            assert bool(RAN) == bool(pytestconfig.getini("threadguard_loop_grace"))
    """
    suite(source, *ASYNCIO).assert_blames(("task", "test_leaves_a_short_task"))
    suite.run(*ASYNCIO, "-o", "threadguard_loop_grace=30").assert_clean()


def test_async_no_leaks(suite):
    outcome = suite(
        f"""{HELPERS}
        async def test_leaks(threadguard):
            async with threadguard.no_leaks():
                forget()

        @pytest.mark.threadguard(grace=30)
        async def test_ends_within_grace(threadguard):
            async with threadguard.no_leaks():
                task = forget(asyncio.sleep(0.01))
                assert task in threadguard.snapshot().tasks
                await asyncio.to_thread(int)  # The runner shuts down this executor with its loop.
                await tidy()
        """,
        *ASYNCIO,
    )
    outcome.assert_blames(("task", "test_leaks"))
    outcome.result.assert_outcomes(passed=1, failed=1)


def test_loop_timers(suite):
    suite(
        """
        async def test_call_later():
            asyncio.get_running_loop().call_later(600, int)  # origin

        async def test_call_at():
            loop = asyncio.get_running_loop()
            loop.call_at(loop.time() + 600, int)  # origin

        async def test_cancelled():
            asyncio.get_running_loop().call_later(600, int).cancel()

        async def test_fired():
            fired = asyncio.Event()
            asyncio.get_running_loop().call_later(0, fired.set)
            await fired.wait()

        def test_spent_deadlines():
            loop = asyncio.new_event_loop()
            task = loop.create_task(asyncio.sleep(0))
            loop.call_later(600, loop.stop), loop.call_later(600, task.cancel)
            loop.run_until_complete(task)
            loop.close()
        """,
        *ASYNCIO,
    ).assert_blames(("loop-timer", "test_call_later"), ("loop-timer", "test_call_at"))


def test_a_test_sees_nothing_of_ours(suite):
    suite(
        """
        import contextvars, gc, weakref

        async def test_it():
            gc.disable()
            assert len(asyncio.all_tasks()) == threading.active_count() == 1
            assert not asyncio.get_running_loop().get_debug()
            assert not [variable for variable in contextvars.copy_context() if "guard" in variable.name]
            task = asyncio.create_task(asyncio.sleep(0))
            assert "cb=" not in repr(task)
            await task
            await asyncio.sleep(0)
            ref = weakref.ref(task)
            del task
            assert ref() is None
        """,
        *ASYNCIO,
    ).assert_clean()


@pytest.mark.parametrize("scope", ["function", "module"])
def test_what_an_unwinding_task_or_generator_will_cancel_is_fine(suite, scope):
    suite(
        f"""{HELPERS}
        pytestmark = pytest.mark.asyncio(loop_scope="{scope}")

        async def test_cancelled_parent():
            async def parent():
                child, timer = forget(), asyncio.get_running_loop().call_later(600, int)
                try:
                    await asyncio.gather(asyncio.wait_for(asyncio.sleep(600), 600))
                finally:
                    child.cancel(), timer.cancel()

            task = forget(parent())
            for _ in range(5):
                await asyncio.sleep(0)
            task.cancel()

        async def test_abandoned_generator():
            async def ticks():
                child = forget()
                try:
                    yield
                finally:
                    child.cancel()

            async for _ in ticks():
                break

        async def test_runs_the_loop():
            for _ in range(20):
                await asyncio.sleep(0)
        """,
        *ASYNCIO,
    ).assert_clean()


@pytest.mark.parametrize("library", ["asyncio", "uvloop"])
def test_work_still_queued_for_a_busy_loop_is_waited_for(suite, library):
    needs(library)
    suite(f"""
        import {library}

        LOOP = {library}.new_event_loop()
        threading.Thread(target=LOOP.run_forever, daemon=True).start()

        @pytest.mark.threadguard(grace=1)
        def test_leaks():
            busy, released = threading.Event(), threading.Event()
            LOOP.call_soon_threadsafe(lambda: (busy.set(), released.wait()))
            busy.wait()
            asyncio.run_coroutine_threadsafe(asyncio.sleep(600), LOOP)  # origin
            threading.Timer(0.05, released.set).start()
    """).assert_blames(("task", "test_leaks"))


@needs_loop_scope
def test_a_fixtures_done_callback_is_not_the_finishers(suite):
    suite(
        f"""{HELPERS}
        import pytest_asyncio

        pytestmark = pytest.mark.asyncio(loop_scope="module")

        @pytest_asyncio.fixture(scope="module", loop_scope="module")
        async def trigger():
            future = asyncio.get_running_loop().create_future()
            future.add_done_callback(lambda _: forget())
            yield future
            KEPT[0].cancel()

        async def test_finishes_it(trigger):
            trigger.set_result(None)
            await asyncio.sleep(0)

        async def test_last(trigger):
            pass
        """,
        *ASYNCIO,
    ).assert_clean()


def test_the_users_mocks_are_never_called(suite):
    suite(
        """
        from unittest import mock

        @pytest.mark.parametrize(
            "name",
            ["asyncio.Task", "asyncio.TimerHandle", "asyncio.current_task", "asyncio.all_tasks", "threading.get_ident"],
        )
        def test_it(name):
            async def main():
                await asyncio.create_task(asyncio.sleep(0.001))

            loop = asyncio.new_event_loop()
            with mock.patch(name) as mocked:
                loop.run_until_complete(main())
                loop.close()
                subprocess.run([sys.executable, "-c", ""])
            loops_own_calls = 3 if sys.platform == "win32" else 1
            assert mocked.call_count == (loops_own_calls if name == "threading.get_ident" else 0)
        """
    ).assert_clean()


def test_the_main_task_of_an_interrupted_run_is_the_runners(suite):
    suite("""
        def test_it():
            async def exits():
                raise SystemExit

            async def main():
                KEPT.append(asyncio.create_task(exits()))
                await asyncio.sleep(600)

            with pytest.raises(SystemExit):
                asyncio.run(main())
    """).assert_clean()


@pytest.mark.parametrize("scope", ["function", "module"])
def test_a_task_that_a_sync_fixture_signals_is_clean(suite, scope):
    suite(
        f"""
        pytestmark = pytest.mark.asyncio(loop_scope="{scope}")

        class Service:
            async def start(self):
                self.done, self.jobs = asyncio.Event(), asyncio.Queue()
                KEPT.append(asyncio.create_task(self.done.wait()))
                KEPT.append(asyncio.create_task(self.jobs.get()))  # origin
                await asyncio.sleep(0)

        @pytest.fixture
        def service(request):
            service = Service()
            yield service
            # Before 1.1, pytest-asyncio has closed the loop without cancelling the tasks.
            with __import__("contextlib").suppress(RuntimeError):
                service.done.set()
            with __import__("contextlib").suppress(RuntimeError):
                if request.node.name == "test_signals_both":
                    service.jobs.put_nowait(None)

        async def test_signals_both(service):
            await service.start()

        async def test_forgets_the_queue(service):
            await service.start()
        """,
        *ASYNCIO,
    ).assert_blames(("task", "test_forgets_the_queue"))


def test_loops_and_executors_in_less_usual_hands(suite):
    outcome = suite(
        """
        SHARED = asyncio.new_event_loop()
        OF_THE_SESSION = SHARED.create_task(asyncio.sleep(600)), SHARED.call_later(600, int)
        BUSY = asyncio.new_event_loop()
        threading.Thread(target=BUSY.run_forever, daemon=True).start()

        def test_closes_a_loop_that_the_session_uses():
            SHARED.run_until_complete(asyncio.sleep(0))
            SHARED.close()

        def test_queued_for_good():
            busy = threading.Event()
            BUSY.call_soon_threadsafe(lambda: (busy.set(), NEVER.wait()))  # origin
            busy.wait()

        def test_timer_of_a_leaked_thread():
            loop, armed = asyncio.new_event_loop(), threading.Event()
            def serve():
                loop.call_later(600, int)
                loop.call_soon(armed.set)
                loop.run_forever()
            threading.Thread(target=serve, daemon=True).start()  # origin
            armed.wait()

        async def test_awaits_many():
            async def parent():
                await asyncio.gather(*(asyncio.sleep(600) for _ in range(5)))
            KEPT.append(asyncio.create_task(parent()))  # origin
            await asyncio.sleep(0)

        @pytest.mark.asyncio(loop_scope="module")
        async def test_executor_of_a_wider_loop():
            asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor())
            await asyncio.to_thread(int)

        def test_runs_a_running_loop():
            async def again():
                with pytest.raises(RuntimeError, match="already running"):
                    asyncio.get_running_loop().run_forever()
            asyncio.run(again())
        """,
        *ASYNCIO,
    )
    outcome.assert_blames(
        ("task", "test_queued_for_good"),
        ("thread", "test_timer_of_a_leaked_thread"),
        ("task", "test_awaits_many"),
    )
    assert "was left queued on a busy loop by" in outcome.text
    assert "2 more tasks" in outcome.text


def test_a_task_whose_start_was_not_seen_is_its_loops_owners(suite):
    outcome = suite("""
        from pytest_threadguard.recorder.aio.tasks import TaskWatcher

        TaskWatcher.on_first_step = lambda *args: None  # as on a loop in C that we do not know

        def with_a_task(loop):
            KEPT.append(asyncio.Task(asyncio.sleep(600), loop=loop))
            loop.run_until_complete(asyncio.sleep(0))
            return loop

        @pytest.fixture
        def loop():
            return asyncio.new_event_loop()

        def test_leaks(loop):
            with_a_task(loop).close()

        def test_leaves_a_loop(loop):
            KEPT.append(loop)

        def test_uses_that_loop():
            with_a_task(KEPT[-1]).close()
    """)
    assert outcome.blamed() == [("task", "test_leaks")]
