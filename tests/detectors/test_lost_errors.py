import sys

from harness import ASYNCIO, XDIST, needs

HELPERS = """
    import concurrent.futures as futures, gc, multiprocessing.pool, weakref

    def fail():
        raise KeyError("gone")

    async def fail_soon():
        fail()

    async def turns():
        for _ in range(5):
            await asyncio.sleep(0)

    @pytest.fixture(scope="module")
    def background_loop():
        loop = asyncio.new_event_loop()
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        yield loop
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
"""


def assert_only_lost_tests_are_blamed(outcome):
    lost = [case.get("name") for case in outcome.junit if case.get("name").startswith("test_lost")]
    assert lost
    outcome.assert_blames(*(("lost-error", name) for name in lost))
    return {each["test"].split("::")[-1]: each for each in outcome.errors}


def test_jobs(suite):
    source = """
    def test_lost_when_dropped():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(fail)  # origin

    def test_lost_when_only_waited_for():
        with ThreadPoolExecutor(1) as pool:
            KEPT.append(pool.submit(fail))  # origin
        futures.wait(KEPT[-1:], return_when=futures.FIRST_EXCEPTION)

    def test_lost_in_a_map_that_nobody_reads():
        with ThreadPoolExecutor(1) as pool:
            pool.map(int, "1x")  # origin

    def test_lost_failure_of_pytests():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(pytest.fail, "in a job")  # origin

    def test_lost_in_a_process():
        with futures.ProcessPoolExecutor(1) as pool:
            pool.submit(fail)  # origin

    def test_lost_in_multiprocessings_pool():
        with multiprocessing.pool.ThreadPool(1) as pool:
            pool.apply_async(fail).wait()  # origin
        pool.join()

    async def test_lost_in_an_executor_of_a_loop():
        job = asyncio.get_running_loop().run_in_executor(None, fail)  # origin
        await asyncio.wait([job])

    async def test_lost_in_an_executor_of_a_loop_and_kept():
        KEPT.append(asyncio.get_running_loop().run_in_executor(None, fail))  # origin
        await asyncio.wait(KEPT[-1:])

    def test_read():
        with ThreadPoolExecutor(2) as pool:
            pytest.raises(KeyError, pool.submit(fail).result)
            assert pool.submit(fail).exception()
            pool.submit(fail).add_done_callback(lambda job: job.exception())
            pytest.raises(ValueError, list, pool.map(int, "xyz"))
            pool.submit(sys.exit)

    def test_the_first_of_its_like_is_read():
        with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError):
            for job in [pool.submit(int, text) for text in "xyz"]:
                job.result()

    def test_lost_unlike_the_one_that_is_read():
        with ThreadPoolExecutor(1) as pool:
            jobs = [pool.submit(int, value) for value in ("x", None)]  # origin
            jobs[0].exception()

    @pytest.mark.explore_schedules(count=3)
    def test_lost_once_in_all_schedules():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(fail)  # origin

    def test_read_in_multiprocessings_pool():
        with multiprocessing.pool.ThreadPool(1) as pool:
            pytest.raises(KeyError, pool.apply, fail)
            pytest.raises(ValueError, pool.map, int, "xyz", 1)
            pool.apply_async(fail, error_callback=str).wait()
        pool.join()

    @pytest.fixture
    def checked():
        yield (jobs := [])
        assert jobs[0].exception()

    def test_read_in_teardown(checked):
        with ThreadPoolExecutor(1) as pool:
            checked.append(pool.submit(fail))

    async def test_given_up_before_it_fails():
        began, go = threading.Event(), threading.Event()
        job = asyncio.get_running_loop().run_in_executor(None, lambda: (began.set(), go.wait(), fail()))
        began.wait()
        job.cancel()
        await turns()
        go.set()

    async def test_awaited():
        with pytest.raises(KeyError):
            await asyncio.to_thread(fail)

    def test_a_future_that_is_no_job():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(futures.Future().set_exception, KeyError())

    class Local:
        pass

    def test_lost_and_nothing_is_kept():
        def job(local):
            fail()
        gc.disable()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(job, local := Local())  # origin
        ref = weakref.ref(local)
        del local
        gc.enable()
        assert ref() is None
    """
    found = assert_only_lost_tests_are_blamed(suite(HELPERS + source, *ASYNCIO, grace="30"))
    (raised,) = found["test_lost_when_dropped"]["notes"]
    assert (raised["lines"], raised["frames"][0]["source"]) == (["KeyError: 'gone'"], 'raise KeyError("gone")')
    assert found["test_lost_when_dropped"]["target"] == "test_it.fail"
    assert 'raise KeyError("gone")' in "".join(found["test_lost_in_a_process"]["notes"][1]["lines"])


def test_a_job_that_fails_before_the_pool_has_returned_its_handle(suite):
    source = """
    @pytest.fixture(autouse=True)
    def the_worker_comes_first():
        def wait_for_the_job(frame, event, handle):
            if event == "return" and frame.f_code.co_name in ("submit", "apply_async", "_map_async"):
                futures.wait([handle]) if isinstance(handle, futures.Future) else handle.wait()
        sys.setprofile(wait_for_the_job)
        yield
        sys.setprofile(None)

    @pytest.fixture(params=[ThreadPoolExecutor, futures.ProcessPoolExecutor])
    def executor(request):
        with request.param(1) as executor:
            yield executor

    @pytest.fixture(params=[multiprocessing.pool.ThreadPool, multiprocessing.Pool])
    def pool(request):
        with request.param(1) as pool:
            yield pool
        pool.join()

    def test_lost_submit(executor):
        executor.submit(fail)  # origin

    def test_lost_apply(pool):
        pool.apply_async(fail)  # origin

    def test_lost_map(pool):
        pool.map_async(int, "1x")  # origin

    def test_lost_map_whose_input_uses_the_pool(pool):
        pool.map_async(int, (pool.apply(str, [each]) for each in "1x"))  # origin

    def test_read_submit(executor):
        pytest.raises(KeyError, executor.submit(fail).result)

    def test_read_apply_and_map(pool):
        pytest.raises(KeyError, pool.apply, fail)
        pytest.raises(ValueError, pool.map, int, "1x")
        pool.apply_async(fail, error_callback=str)
    """
    assert len(assert_only_lost_tests_are_blamed(suite(HELPERS + source, grace="30"))) == 8


def test_tasks_and_callbacks(suite):
    source = """
    async def test_lost_when_dropped():
        asyncio.create_task(fail_soon())  # origin
        await turns()

    async def test_lost_when_kept():
        KEPT.append(asyncio.create_task(fail_soon()))  # origin
        await turns()

    def test_lets_go_of_it(caplog):
        KEPT.clear()
        gc.collect()
        assert "never retrieved" in caplog.text  # our look did not count as retrieving it

    async def test_lost_when_collected_in_a_cycle():
        cycle = [asyncio.create_task(fail_soon())]  # origin
        cycle.append(cycle)
        await turns()
        del cycle
        gc.collect()

    async def test_lost_in_a_gather_that_nobody_awaits():
        asyncio.gather(fail_soon(), asyncio.sleep(0))  # origin
        await turns()

    async def test_lost_in_a_callback():
        asyncio.get_running_loop().call_soon(fail)  # origin
        await turns()

    def test_lost_in_a_callback_of_another_thread(background_loop):
        background_loop.call_soon_threadsafe(fail)  # origin
        asyncio.run_coroutine_threadsafe(turns(), background_loop).result()

    def test_lost_on_another_threads_loop(background_loop):
        futures.wait([asyncio.run_coroutine_threadsafe(fail_soon(), background_loop)])  # origin

    def test_read_from_another_threads_loop(background_loop):
        pytest.raises(KeyError, asyncio.run_coroutine_threadsafe(fail_soon(), background_loop).result)

    async def test_read_by_gather_and_by_a_callback():
        await asyncio.gather(fail_soon(), fail_soon(), return_exceptions=True)
        with pytest.raises(KeyError):
            await asyncio.gather(fail_soon(), fail_soon())
        KEPT.append(asyncio.create_task(fail_soon()))
        KEPT[-1].add_done_callback(asyncio.Task.exception)
        await turns()

    async def test_received_by_the_users_handler():
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda loop, context: loop.default_exception_handler(context))
        loop.call_soon(fail)
        asyncio.create_task(fail_soon())
        KEPT.append(asyncio.create_task(fail_soon()))
        await asyncio.wait([loop.run_in_executor(None, fail)])
        await turns()

    @pytest.fixture(scope="module")
    def stopped_loop():
        loop = asyncio.new_event_loop()
        yield loop
        loop.close()

    def test_its_reader_is_queued(stopped_loop):
        KEPT.append(stopped_loop.create_task(fail_soon()))
        KEPT[-1].add_done_callback(asyncio.Task.exception)
        stopped_loop.stop()
        stopped_loop.run_forever()
        assert KEPT[-1].done()

    def test_runs_that_reader(stopped_loop):
        stopped_loop.run_until_complete(turns())
    """
    assert_only_lost_tests_are_blamed(suite(HELPERS + source, *ASYNCIO, grace="30"))


def test_uvloop_and_anyio(suite):
    needs("uvloop")
    needs("anyio")
    source = """
    import uvloop

    def test_lost_callback():
        async def main():
            asyncio.get_running_loop().call_soon(fail)  # origin
            await turns()
        uvloop.run(main())

    def test_lost_task():
        async def main():
            asyncio.create_task(fail_soon())  # origin
            await turns()
        uvloop.run(main())

    @pytest.fixture
    def cancelled_in_teardown():
        yield (tasks := [])
        tasks[0].cancel()

    def test_lost_to_a_late_cancel(cancelled_in_teardown):
        async def main():
            cancelled_in_teardown.append(asyncio.create_task(fail_soon()))  # origin
            await turns()
        uvloop.run(main())

    @pytest.fixture
    def anyio_backend():
        return "asyncio"

    @pytest.mark.anyio
    async def test_lost_past_anyios_handler():
        KEPT.append(asyncio.create_task(fail_soon()))  # origin
        await turns()
    """
    assert_only_lost_tests_are_blamed(suite(HELPERS + source, "-p", "anyio"))


LATE = """
    def start(go):
        KEPT.append(threading.Thread(target=lambda: (go.wait(), fail()), daemon=True))
        KEPT[-1].start()  # origin
        return KEPT[-1]

    @pytest.fixture(scope="module")
    def wide():
        return start(go := threading.Event()), go

    def test_in_which_the_fixtures_thread_fails(wide):
        wide[1].set()
        wide[0].join()

    def test_leaks_a_thread():
        start(NEVER)

    @pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
    def test_expects_its_leak_to_fail():
        start(NEVER)

    @pytest.mark.allow_leak(kind="thread")
    def test_starts_a_worker_for_all():
        start(NEVER)

    def test_leaks_a_task(background_loop):
        async def work():
            await asyncio.to_thread(NEVER.wait)
            fail()
        async def spawn():
            TASKS.append(asyncio.create_task(work()))  # origin
        asyncio.run_coroutine_threadsafe(spawn(), background_loop).result()

    TASKS = []

    def test_in_which_they_fail(background_loop):
        NEVER.set()
        for thread in KEPT:
            thread.join()
        asyncio.run_coroutine_threadsafe(asyncio.wait(TASKS), background_loop).result()
"""


def lost(outcome):
    return sorted(
        (each["severity"], each["owner"]["name"].split("::")[-1])
        for each in outcome.findings
        if each["kind"] == "lost-error"
    )


def test_an_error_in_another_test_is_its_owners(suite):
    outcome = suite(HELPERS + LATE)
    assert lost(outcome) == [
        ("error", "test_leaks_a_task"),
        ("error", "test_leaks_a_thread"),
        ("error", "wide"),
        ("info", "session"),
    ]
    assert "raised KeyError after the end of test_it.py::test_leaks_a_task" in outcome.text


THREADS = """
    WARNING = "pytest.PytestUnhandledThreadExceptionWarning"

    def run(function, cls=threading.Thread):
        thread = cls(target=function, name="worker")
        thread.start()  # origin
        thread.join()
        return thread

    def test_lost():
        run(fail)

    def test_the_users_hook(monkeypatch):
        monkeypatch.setattr(threading, "excepthook", lambda arguments: None)
        run(fail)

    def test_kept_for_the_joiner():
        class Keeping(threading.Thread):
            def run(self):
                try:
                    super().run()
                except KeyError:
                    self.failure = sys.exc_info()
                    raise
        assert run(fail, Keeping).failure

    @pytest.mark.filterwarnings(f"ignore::{WARNING}")
    def test_filtered():
        run(fail)

    @pytest.mark.filterwarnings("ignore:(?s)Exception in thread worker.*KeyError")
    def test_filtered_by_its_text():
        run(fail)

    @pytest.mark.filterwarnings(f"ignore:Exception in thread other:{WARNING}", "ignore::DeprecationWarning")
    def test_lost_past_other_filters():
        run(fail)

    @pytest.mark.filterwarnings("ignore::UserWarning")
    def test_in_doubt():
        run(fail)

    @pytest.mark.filterwarnings("error")
    def test_fails_by_itself():
        run(fail)
"""


def test_threads(suite):
    outcome = suite(HELPERS + THREADS)
    blamed = ["test_lost", "test_lost_past_other_filters"]
    outcome.assert_blames(*(("lost-error", name) for name in blamed), failed=[*blamed, "test_fails_by_itself"])
    assert outcome.blamed("warn") == [("lost-error", "test_in_doubt")]


def test_without_pytests_hook_an_error_filter_fails_nothing(suite):
    outcome = suite(HELPERS + THREADS, "-pno:threadexception", "-k", "by_itself or users_hook or filtered")
    assert lost(outcome) == [("error", "test_fails_by_itself")]


def test_done_callbacks_and_initializers(suite):
    source = """
    def test_lost_in_a_callback_that_runs_in_the_worker():
        with ThreadPoolExecutor(1) as pool:
            job = pool.submit((go := threading.Event()).wait)
            job.add_done_callback(lambda job: fail())  # origin
            go.set()

    def test_lost_in_a_callback_that_runs_at_once_with_logging_off(request):
        request.addfinalizer(lambda: logging.disable(logging.NOTSET))
        logging.disable()
        (done := futures.Future()).set_result(1)
        done.add_done_callback(fn=lambda job: fail())  # origin

    def test_lost_again_by_the_callback_that_read_it():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(fail).add_done_callback(lambda job: job.result())  # origin

    def test_read_by_the_test_as_well():
        with ThreadPoolExecutor(1) as pool:
            (job := pool.submit(fail)).add_done_callback(lambda job: job.result())
            pytest.raises(KeyError, job.result)

    def test_callback_of_a_cancelled_future():
        (job := futures.Future()).add_done_callback(lambda job: job.result())
        job.cancel()

    def test_in_doubt_since_it_reads_the_log(caplog):
        (job := futures.Future()).add_done_callback(lambda job: fail())
        job.set_result(1)
        assert caplog.records[0].funcName == "_invoke_callbacks"

    async def test_lost_in_a_callback_of_a_task():
        asyncio.create_task(turns()).add_done_callback(lambda task: fail())  # origin
        await turns(), await turns()

    async def test_lost_in_a_callback_of_a_future():
        future = asyncio.get_running_loop().create_future()
        future.add_done_callback(lambda future: 1 / 0)  # origin
        future.set_result(1)
        await turns()

    async def test_in_doubt_since_it_is_awaited_too():
        (task := asyncio.create_task(fail_soon())).add_done_callback(lambda task: task.result())
        with pytest.raises(KeyError):
            await task

    def test_lost_in_an_initializer():
        with ThreadPoolExecutor(1, initializer=fail) as pool:  # origin
            pool.submit(int)

    def test_meets_the_broken_pool_in_a_result():
        with ThreadPoolExecutor(1, initializer=fail) as pool:
            pytest.raises(futures.BrokenExecutor, pool.submit(int).result)

    def test_meets_the_broken_pool_in_submit():
        with ThreadPoolExecutor(1, initializer=fail) as pool:
            futures.wait([pool.submit(int)])
            pytest.raises(futures.BrokenExecutor, pool.submit, int)

    def test_lost_in_the_initializer_of_a_process():
        with futures.ProcessPoolExecutor(1, initializer=fail) as pool:
            futures.wait([pool.submit(int)])  # origin
    """
    outcome = suite(HELPERS + source, *ASYNCIO, grace="30")
    found = assert_only_lost_tests_are_blamed(outcome)
    assert found["test_lost_in_an_initializer"]["target"] == "test_it.fail"
    assert [name for _, name in outcome.blamed("warn")] == [
        "test_in_doubt_since_it_is_awaited_too",
        "test_in_doubt_since_it_reads_the_log",
    ]


def test_a_cancel_that_comes_after_the_crash(suite):
    suite.file("site-packages/library.py", "async def fail():\n    1 / 0\ndef stop(task):\n    task.cancel()\n")
    source = """
    sys.path.insert(0, "site-packages")
    import library

    async def crashed():
        task = asyncio.create_task(fail_soon())  # origin
        await turns()
        return task

    async def test_lost_and_as_quiet_as_ever(caplog):
        assert (await crashed()).cancel("stop") is False
        gc.collect()
        assert not caplog.records

    async def test_lost_and_kept():
        KEPT.append(await crashed())
        KEPT[-1].cancel()

    async def test_lost_to_a_finalizer(request):
        task = asyncio.create_task(fail_soon())  # origin
        request.addfinalizer(task.cancel)
        await turns()

    async def test_lost_to_an_early_cancel_and_kept():
        KEPT.append(asyncio.create_task(fail_soon()))  # origin
        cancel = KEPT[-1].cancel
        await turns()
        cancel()

    async def test_lost_once_when_it_is_collected():
        task = asyncio.create_task(fail_soon())  # origin
        task.cycle = task
        await turns()
        del task
        gc.collect()

    async def test_read_around_an_early_cancel():
        tasks = [asyncio.create_task(fail_soon()) for _ in range(4)]
        cancels = [task.cancel for task in tasks]
        await turns()
        pytest.raises(KeyError, tasks[0].result)
        assert [cancel() for cancel in cancels] == [False] * 4
        with pytest.raises(KeyError):
            await tasks[1]
        await asyncio.gather(tasks[2], return_exceptions=True)
        assert tasks[3].exception()

    async def test_lost_in_a_servers_handler():
        async def handle(reader, writer):
            writer.close()
            raise KeyError("gone")  # origin

        async with await asyncio.start_server(handle, "127.0.0.1", 0) as server:  # origin
            reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
            await reader.read()
            writer.close()
            await turns()

    async def test_lost_when_a_library_cancels_the_users_task():
        library.stop(await crashed())

    async def test_a_library_drops_its_own():
        task = asyncio.create_task(library.fail())
        await turns()
        library.stop(task)

    async def test_awaited_afterwards():
        tasks = [await crashed() for _ in range(3)]
        for task in tasks:
            task.cancel()
        with pytest.raises(KeyError):
            await tasks[0]
        await asyncio.gather(tasks[1], return_exceptions=True)
        assert tasks[2].exception()

    async def test_read_before():
        task = await crashed()
        task.exception(), task.cancel()

    async def test_lost_in_an_executor():
        job = asyncio.get_running_loop().run_in_executor(None, fail)  # origin
        await asyncio.wait([job])
        job.cancel()

    def test_lost_job():
        with ThreadPoolExecutor(1) as pool:
            job = pool.submit(fail)  # origin
        job.cancel()

    def test_lost_on_another_threads_loop(background_loop):
        futures.wait([job := asyncio.run_coroutine_threadsafe(fail_soon(), background_loop)])  # origin
        job.cancel()

    def test_a_map_that_has_raised_cancels_the_rest():
        with ThreadPoolExecutor(1) as pool:
            results = pool.map(int, ["x", None])
        pytest.raises(ValueError, list, results)
    """
    if sys.version_info >= (3, 12):
        source += """
    async def test_lost_eager_task():
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        asyncio.create_task(fail_soon()).cancel()  # origin
    """
    found = assert_only_lost_tests_are_blamed(suite(HELPERS + source, *ASYNCIO, grace="30"))
    assert "before cancel()" in found["test_lost_and_kept"]["notes"][-1]["lines"][0]
    if sys.platform != "win32":  # Windows' loop does not show who began to listen, so the line that raised stands in.
        assert "start_server" in found["test_lost_in_a_servers_handler"]["origin"]["source"]


def test_whatever_is_handed_to_the_loops_handler(suite):
    source = """
    from unittest import mock

    async def test_odd_contexts():
        loop = asyncio.get_running_loop()
        try:
            await (task := asyncio.create_task(fail_soon()))
        except KeyError as caught:
            for error in caught, ValueError("never raised"), "text", None:
                for key in "handle", "transport", "task", "future":
                    for value in None, mock.Mock(), task:
                        loop.call_exception_handler({"message": "logged", "exception": error, key: value})
        loop.call_exception_handler({})
        loop.call_exception_handler({"message": "Task was destroyed but it is pending!"})
        never_retrieved = {"message": "Task exception was never retrieved", "exception": KeyError()}
        loop.call_exception_handler({**never_retrieved, "future": mock.Mock()})

    async def test_lost_afterwards():
        asyncio.create_task(fail_soon())  # origin
        await turns()

    def test_lost_while_the_runner_cancels_it():
        async def stop_badly():
            try:
                await asyncio.sleep(600)
            finally:
                try:
                    await turns(), await turns()
                finally:
                    fail()
        async def main():
            task = asyncio.create_task(stop_badly())  # origin
            await turns()
            task.cancel()
        asyncio.run(main())

    async def test_lost_in_a_protocol():
        class Protocol(asyncio.Protocol):
            def data_received(self, data):
                self.transport.close()  # Windows' loop would keep it open.
                1 / 0  # origin
            def connection_made(self, transport):
                self.transport = transport
            def connection_lost(self, error):
                closed.set()
        closed, (ours, theirs) = asyncio.Event(), __import__("socket").socketpair()
        with theirs:
            await asyncio.get_running_loop().create_connection(Protocol, sock=ours)  # origin
            theirs.send(b"x")
            await closed.wait()
    """
    assert_only_lost_tests_are_blamed(suite(HELPERS + source, *ASYNCIO))


def test_an_error_is_rendered_only_once_it_is_lost(suite):
    source = """
    class Refused(Exception):
        def __init__(self, status):
            self.status = status
        def __str__(self):
            KEPT.append(self.status)
            return f"status {self.status}"

    def refuse(status):
        raise Refused(status=status)

    def test_read():
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(refuse, 401).exception()

    @pytest.mark.allow_leak(kind="lost-error")
    def test_allowed():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(refuse, 402)

    def test_lost():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(refuse, 403)  # origin
        assert KEPT == []

    def test_afterwards():
        assert KEPT == [403]
    """
    found = assert_only_lost_tests_are_blamed(suite(HELPERS + source))
    assert found["test_lost"]["notes"][0]["lines"] == ["Refused: status 403"]


def test_markers_rules_the_baseline_and_xdist(suite):
    source = """
    def lose(function):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(function)  # origin

    def known():
        fail()

    @pytest.mark.allow_leak(kind="lost-error")
    def test_allowed():
        lose(fail)

    def test_ignored():
        lose(known)

    def test_lost():
        lose(fail)
    """
    options = ["-o", "threadguard_ignore=kind=lost-error target=test_it.known"]
    assert_only_lost_tests_are_blamed(suite(HELPERS + source, *options, *XDIST))
    options.append("--threadguard-baseline=known.json")
    suite.run(*options, "--threadguard-write-baseline")
    outcome = suite.run(*options)
    outcome.assert_clean()
    assert [each["test"] for each in outcome.findings if each["baselined"]] == ["test_it.py::test_lost"]
