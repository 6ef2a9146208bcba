"""Other plugins bring items, collectors and import hooks of their own, and may run tests in their own way."""

from harness import PATIENT, needs


def unchecked(outcome):
    return sorted((each["test"].split("::")[-1], each["reason"]) for each in outcome.report["unchecked"])


def test_what_a_packages_or_a_collectors_setup_starts_is_its_own(suite):
    suite.write(
        """
        DONE = threading.Event()

        def setup_module():
            KEPT.append(leak(until=DONE))

        def teardown_module():
            DONE.set()
            KEPT[0].join()
        """,
        "shop/__init__.py",
    )
    suite.write("def test_first(): pass\ndef test_leaks(): leak()", "shop/test_shop.py")
    suite.file("a.steps", "")
    suite.write(
        """
        class Step(pytest.Item):
            dtest = object()

            def runtest(self):
                pass

        class Steps(pytest.File):
            def collect(self):
                return [Step.from_parent(self, name=name) for name in ("test_one", "test_two")]

            def setup(self):
                leak()

        def pytest_collect_file(file_path, parent):
            return Steps.from_parent(parent, path=file_path) if file_path.suffix == ".steps" else None

        def pytest_collection_modifyitems(config):
            config.hook.pytest_deselected(items=[object()])
        """,
        "conftest.py",
    )
    outcome = suite.run()
    outcome.assert_blames(("thread", "Steps.setup"), ("thread", "test_leaks"))
    assert outcome.errors[0]["owner"]["defined_in"] == "a.steps"


def test_tests_that_overlap_are_unchecked_and_later_ones_are_checked_again(suite):
    suite.file(
        "conftest.py",
        """
        def pytest_runtestloop(session):
            plugins = session.config.pluginmanager
            runner = [plugins.get_plugin("runner")]
            first, second, third = session.items
            for item in first, second:
                plugins.subset_hook_caller("pytest_runtest_setup", runner)(item=item)
            first.obj()
            for item in first, second:
                plugins.subset_hook_caller("pytest_runtest_teardown", runner)(item=item, nextitem=None)
            session.items[:] = [third]
        """,
    )
    outcome = suite("def test_first(): leak()\ndef test_second(): pass\ndef test_third(): leak()")
    outcome.assert_blames(("thread", "test_third"))
    assert unchecked(outcome) == [
        (name, "it ran at the same time as another test") for name in ("test_first", "test_second")
    ]


def test_a_body_that_runs_outside_the_phases_is_unchecked(suite):
    suite.file(
        "conftest.py",
        "def pytest_runtestloop(session):\n    session.items[0].obj()\n    session.items[0].runtest = int",
    )
    outcome = suite("def test_early(): leak()\ndef test_clean(): pass")
    outcome.assert_clean()
    assert unchecked(outcome) == [("test_early", "its body ran outside pytest's phases")]


def test_the_projects_import_hooks_and_modules_do_not_reach_ours(suite):
    suite.file("resource.py", "OURS = True")
    suite.file(
        "conftest.py",
        """
        import builtins, sys

        class Finder:
            def find_spec(name, path=None, target=None):
                assert not name.startswith("pytest_threadguard."), name

        sys.meta_path.insert(0, Finder)
        """,
    )
    suite("""
        def test_leaks(threadguard, monkeypatch):
            subprocess.run([sys.executable, "-c", ""])
            import resource
            assert resource.OURS
            monkeypatch.setattr(sys, "path", [])
            threadguard.snapshot()
            leak()
    """).assert_blames(("thread", "test_leaks"))


def test_a_block_waits_out_its_grace_under_trio(suite):
    needs("trio")
    suite(
        """
        import trio

        def test_block(threadguard):
            async def main():
                done = threading.Event()
                async with trio.open_nursery() as nursery:
                    async with threadguard.no_leaks():
                        leak(until=done)
                        nursery.start_soon(trio.to_thread.run_sync, done.set)
            trio.run(main)
        """,
        PATIENT,
    ).assert_clean()


def test_tests_that_a_plugin_takes_out_of_the_session_and_runs_itself_are_unchecked(suite):
    suite.file(
        "conftest.py",
        """
        def pytest_runtestloop(session):
            first, second, *session.items = session.items
            first.obj()
            second.module.helper.__wrapped__()
        """,
    )
    outcome = suite("""
        @pytest.fixture
        def helper(): leak()

        def test_body(): leak()
        def test_fixture(helper): pass
        def test_plain(): pass
    """)
    assert [name for name, _ in unchecked(outcome)] == ["test_body", "test_fixture"]


def test_an_item_of_a_document_may_stop_what_an_earlier_one_started(suite):
    suite.write(
        """
        class Line(pytest.Item):
            def runtest(self):
                exec(self.source, self.parent.names)

        class Document(pytest.File):
            def collect(self):
                for line in self.path.read_text().splitlines():
                    name, _, source = line.partition(": ")
                    item = Line.from_parent(self, name=name)
                    item.source = source
                    yield item

            def setup(self):
                self.names = dict(globals())

        def pytest_collect_file(file_path, parent):
            return Document.from_parent(parent, path=file_path) if file_path.suffix == ".doc" else None
        """,
        "conftest.py",
    )
    suite.file(
        "a.doc",
        """\
        starts: done = threading.Event(); thread = leak(until=done)
        submits: pool = ThreadPoolExecutor(); job = pool.submit(int, "x"); pool.shutdown()
        leaks: leak()
        waits: time.sleep(0.3)
        stops: done.set(); thread.join(); job.exception()
        """,
    )
    outcome = suite("def test_after(): pass")
    assert (outcome.blamed(), outcome.status) == ([("thread", "leaks")], 1)
    assert outcome.failed <= {"leaks"}
