from harness import ASYNCIO

SERVICE = """
        from pytest_threadguard import LeakError

        class Service:
            def __init__(self):
                self.stopping = threading.Event()
                self.thread = leak("worker", self.stopping)

            def stop(self):
                self.stopping.set()
                self.thread.join()
"""


def test_each_broken_clause_has_its_own_message(suite):
    outcome = suite(f"""{SERVICE}
        class Hangs(Service):
            def stop(self):
                NEVER.wait()

        class Forgets(Service):
            def stop(self):
                pass

        class OnlyOnce(Service):
            def stop(self):
                super().stop()
                del self.thread

        class ChecksThenActs(Service):
            def stop(self):
                if self.thread is not None:
                    self.stopping.set()
                    thread = self.thread
                    thread.join()
                    self.thread = None
                    KEPT.remove(self)

            def start(self):
                KEPT.append(self)

        class Locks(ChecksThenActs):
            lock = threading.Lock()

            def stop(self):
                with self.lock:
                    super().stop()

        def test_keeps_the_contract(threadguard):
            threadguard.check_lifecycle(Service)
            threadguard.check_lifecycle(Locks, start="start")

        def test_hangs(threadguard):
            threadguard.check_lifecycle(Hangs, timeout=0.2)

        def test_forgets(threadguard):
            threadguard.check_lifecycle(Forgets)

        def test_only_once(threadguard):
            threadguard.check_lifecycle(OnlyOnce)

        def test_checks_then_acts(threadguard):
            threadguard.check_lifecycle(ChecksThenActs, start="start")
    """)
    outcome.result.assert_outcomes(passed=1, failed=4)
    outcome.result.stdout.fnmatch_lines(
        [
            "E *LeakError: Hangs.stop() did not return within 0.2 s",
            "E * in stop    NEVER.wait()",
            "E *LeakError: Forgets.stop() left something running",
            "E *LeakError: OnlyOnce.stop() is not safe to call twice: the second call raised AttributeError*",
            "E *LeakError: ChecksThenActs.stop() is not safe from two threads at once: one call raised*",
        ]
    )


def test_the_async_form_and_the_sync_forms_refusal(suite):
    suite(
        f"""{SERVICE}
        class Feed:
            async def start(self):
                self.task = asyncio.create_task(asyncio.sleep(600))

            async def aclose(self):
                self.task.cancel()
                await asyncio.wait([self.task])

        class Hangs(Feed):
            async def aclose(self):
                await super().aclose()
                await asyncio.Event().wait()

        class ChecksThenActs(Feed):
            async def aclose(self):
                if hasattr(self, "task"):
                    await super().aclose()
                    del self.task

        class Disguised:
            def close(self):
                return asyncio.sleep(0)

        async def test_keeps_the_contract(threadguard):
            await threadguard.acheck_lifecycle(Feed, start="start")
            await threadguard.acheck_lifecycle(Service)

        async def test_hangs(threadguard):
            with pytest.raises(LeakError, match="did not return within 0.2 s"):
                await threadguard.acheck_lifecycle(Hangs, start="start", timeout=0.2)

        async def test_checks_then_acts(threadguard):
            with pytest.raises(LeakError, match="not safe from two tasks at once"):
                await threadguard.acheck_lifecycle(ChecksThenActs, start="start")

        @pytest.mark.parametrize("factory", [Feed, Disguised])
        def test_refuses(threadguard, factory):
            with pytest.raises(TypeError, match="is async. Use `await threadguard.acheck_lifecycle"):
                threadguard.check_lifecycle(factory)
        """,
        *ASYNCIO,
    ).assert_clean()
