"""The baseline, and stale exemptions."""

import json
import sys
from pathlib import Path

import pytest
from harness import XDIST

from pytest_threadguard.model import baseline

DATA = Path(__file__).parent.parent / "data"
FORMAT_1 = (DATA / "baseline-format-1.json").read_text()
"""As the first release wrote it. Every later release must read it, so never regenerate it."""

COUNTED = FORMAT_1.replace('"}', '", "count": 1}').replace('"count"', '"defined_as": "broker", "count"', 1)

LEAKY = """
        @pytest.fixture(scope="module")
        def broker():
            leak()

        @pytest.mark.parametrize("number", [1, 2])
        def test_old(broker, number):
            if number == 2:
                leak(f"worker-{time.time()}")

        def test_fixed_later():
            leak()
"""
FIXED = LEAKY.replace("later():\n            leak()", "later():\n            pass")
USE = "--threadguard-baseline=known.json"
WRITE = (USE, "--threadguard-write-baseline")


def owners(suite):
    return [entry["owner"].split("::")[-1] for entry in json.loads((suite.path / "known.json").read_text())["entries"]]


@pytest.mark.parametrize("args", [(), XDIST], ids=["alone", "xdist"])
def test_the_whole_walk(suite, args):
    assert suite(LEAKY, *args).status == 1
    assert suite.run(*WRITE, *args).status == 0
    assert (suite.path / "known.json").read_text() == COUNTED

    shifted = suite("\n\n\n" + LEAKY, USE, *args)
    assert (shifted.status, shifted.report["stale"]) == (0, [])
    assert [(each["severity"], each["baselined"]) for each in shifted.findings] == [("info", True)] * 3

    grown = suite(LEAKY + "\n        def test_new():\n            leak()\n", USE, *args)
    grown.assert_blames(("thread", "test_new"))
    assert "the baseline knows this cause under another owner" in grown.text
    assert "allow     kind=thread" in grown.text

    fixed = suite(FIXED, USE, *args)
    assert fixed.status == 0
    fixed.result.stdout.fnmatch_lines(["stale: baseline entry test_it.py::test_fixed_later: thread *"])

    assert suite.run(*WRITE, *args).status == 0
    assert owners(suite) == ["broker", "test_old"]


@pytest.mark.parametrize(
    "data",
    [FORMAT_1.encode(), FORMAT_1.replace("\n", "\r\n").encode("utf-8-sig"), FORMAT_1.encode("utf-16")],
    ids=["as written", "CRLF and BOM", "UTF-16"],
)
def test_format_1_opens_whole(suite, data):
    (suite.path / "known.json").write_bytes(data)
    outcome = suite(LEAKY, USE)
    assert (outcome.status, [each["baselined"] for each in outcome.findings]) == (0, [True] * 3)


def owner_names(findings):
    return sorted(each["owner"]["name"].split("::")[-1] for each in findings)


@pytest.mark.parametrize("args", [(), XDIST], ids=["alone", "xdist"])
def test_an_entry_follows_one_renamed_owner(suite, args):
    suite.file("known.json", COUNTED)
    renamed = LEAKY.replace("broker", "bus").replace("test_fixed_later", "test_fixed_much_later")
    outcome = suite(renamed, USE, "--threadguard-fail-stale", *args)
    assert (outcome.status, outcome.report["stale"]) == (0, [])
    assert "renamed: test_it.py::broker is now test_it.py::bus" in outcome.text

    suite.file("conftest.py", "def pytest_threadguard_finding(finding): print('told', finding.severity)")
    with_rival = suite("\n        def test_new():\n            leak()\n" + renamed, USE, *args)
    assert (with_rival.status, owner_names(with_rival.errors)) == (1, ["test_new"])
    assert (with_rival.text.count("told error"), with_rival.text.count("told info")) == (1, 3)


def test_a_test_that_runs_alone_takes_over_no_entry_that_is_in_use(suite):
    suite.file("known.json", COUNTED)
    suite.write(LEAKY)
    suite.file("test_new.py", "import test_it\ndef test_fixed_later(): test_it.leak()")
    assert suite.run(USE, "test_new.py").failed == {"test_fixed_later"}
    suite.write(LEAKY.partition("        def test_fixed_later")[0])
    assert suite.run(USE, "test_new.py").status == 0
    suite.run(*WRITE, "test_new.py")
    assert (suite.path / "known.json").read_text().count("test_new.py::test_fixed_later") == 1
    assert owners(suite) == ["broker", "test_old", "test_fixed_later"]


def test_growth_and_stale_entries_fail(suite):
    suite.file("known.json", COUNTED)
    grown = suite(FIXED.replace("pass", "[leak() for _ in range(9)]"), USE)
    assert (grown.status, owner_names(grown.errors)) == (1, ["test_fixed_later"] * 9)
    assert "a count of 1 for this leak, and it has grown to 9" in grown.text
    stale = suite(FIXED, USE, "--threadguard-fail-stale")
    assert (stale.status, stale.errors) == (1, [])
    assert "threadguard failed this run: 1 stale exemption" in stale.text
    assert any("stale: baseline entry" in "".join(case.itertext()) for case in stale.junit)


def test_writing_waits_no_grace_and_still_records_what_a_later_test_ends(suite):
    source = """
        def test_leaks(): KEPT.append(leak())
        def test_ends_it(): NEVER.set(), KEPT[0].join()
    """
    assert suite(source, *WRITE, grace="1000").status == 0
    assert owners(suite) == ["test_leaks"]
    assert suite.run(USE, "--threadguard-fail-stale", grace="1000").status == 0


def test_a_worker_that_crashes_before_its_leaks_are_judged_loses_no_entry(suite):
    suite.file("known.json", COUNTED)
    suite(
        LEAKY + "\n        def test_crashes(): __import__('os')._exit(1)", *WRITE, "-p", "xdist", "-n", "1", grace="60"
    )
    assert (suite.path / "known.json").read_text() == COUNTED


def test_writing_keeps_what_another_run_wrote_meanwhile(suite):
    suite(f"def test_mine(): leak(), open('known.json', 'w').write({COUNTED!r})", *WRITE)
    assert owners(suite) == ["broker", "test_fixed_later", "test_mine", "test_old"]


@pytest.mark.skipif(sys.platform == "win32", reason="the suite runs shell scripts")
def test_the_first_release_s_entries_cover_what_has_kept_its_origin_or_target(suite):
    tests, tracing = (DATA / "released_suite.txt").read_text().split("# tracing.py\n")
    suite.file("test_it.py", tests)
    suite.file("tracing.py", tracing)
    suite.file("known.json", (DATA / "baseline-of-released-suite.json").read_text())
    outcome = suite.run(USE, "--threadguard-fail-stale")
    assert owner_names(outcome.errors) == ["test_wrapped_job", "test_wrapped_thread"]
    assert outcome.text.count("is covered by the entry with the same origin") == 2
    assert "n0t-a-real-one" not in outcome.text
    suite.run(*WRITE)
    assert (suite.path / "known.json").read_text().count('"count": 1') == len(owners(suite)) == 5


def test_an_entry_in_use_covers_no_second_cause_in_any_order(suite):
    suite.file("known.json", COUNTED)
    other = "threading.Thread(target=NEVER.wait, name='new', daemon=True).start()"
    outcome = suite(FIXED.replace("pass", f"{other}, leak()"), USE)
    assert (outcome.status, [each["name"] for each in outcome.errors]) == (1, ["new"])


SAME_NAME = """
    import os

    @pytest.fixture
    def db(): "a" in os.environ["LEAKING"] and leak()
    def test_it(db): pass

    class TestB:
        @pytest.fixture
        def db(self): "b" in os.environ["LEAKING"] and leak()
        def test_it(self, db): pass

    class TestC:
        @pytest.fixture
        def db(self): "c" in os.environ["LEAKING"] and leak()
        def test_it(self, db): pass
"""


def test_fixtures_of_one_name_have_entries_of_their_own(suite, monkeypatch):
    suite.file("known.json", FORMAT_1.replace("broker", "db"))
    monkeypatch.setenv("LEAKING", "ab")
    assert suite(SAME_NAME, USE).status == 0, "an entry without defined_as covers them all"
    suite.run(*WRITE)
    assert owners(suite) == ["db", "db"]
    monkeypatch.setenv("LEAKING", "abc")
    outcome = suite(SAME_NAME.replace("TestB", "TestB_renamed"), USE)
    assert [each["owner"]["defined_as"] for each in outcome.errors] == ["TestC.db"]
    assert "renamed: test_it.py::db (TestB.db) is now test_it.py::db (TestB_renamed.db)" in outcome.text


def test_a_test_that_only_other_machines_define_keeps_its_entry(suite, monkeypatch):
    head = "import os\nHAS = 'HAS_BROKER' in os.environ\n"
    suite.write(f"{head}class Base:\n    if HAS:\n        def test_inherited(self): leak()", "base.py")
    source = f"""{head}from base import Base
def test_renamed(monkeypatch): monkeypatch.setattr(os, "sep", os.sep), leak()
class TestHeir(Base):
    def test_clean(self): pass
if HAS:
    def test_function(): leak()
    class TestClass:
        def test_method(self): leak()
"""
    monkeypatch.setenv("HAS_BROKER", "1")
    suite(source, *WRITE)
    monkeypatch.delenv("HAS_BROKER")
    source = source.replace("test_renamed", "test_was_renamed")
    outcome = suite(source + "def test_new(): leak()", USE)
    assert (owner_names(outcome.errors), outcome.report["stale"]) == (["test_new"], [])
    suite(source, *WRITE)
    assert owners(suite) == ["test_method", "test_inherited", "test_function", "test_was_renamed"]


def test_known_leaks_cost_no_grace(suite):
    suite.file("known.json", FORMAT_1)
    suite.write("import test_it\ndef test_releases(): test_it.NEVER.set()", "test_last.py")
    assert suite(LEAKY, USE, grace="1000").status == 0


@pytest.mark.parametrize(
    "args",
    [
        ("-k", "not fixed_later and not 2"),
        ("test_it.py::test_old[1]",),
        ("--collect-only",),
        ("--setup-plan",),
        ("--threadguard=off",),
    ],
    ids=" ".join,
)
def test_a_partial_run_keeps_the_entries_of_what_did_not_run(suite, args):
    suite.file("known.json", COUNTED)
    assert suite(FIXED, *WRITE, *args).status == 0
    assert (suite.path / "known.json").read_text() == COUNTED


@pytest.mark.parametrize("stop", ["raise KeyboardInterrupt", "pytest.skip()", "assert False"])
def test_a_test_that_stops_short_keeps_its_entry(suite, stop):
    suite.file("known.json", COUNTED)
    suite(FIXED.replace("pass", stop), *WRITE)
    assert (suite.path / "known.json").read_text() == COUNTED


def test_a_whole_run_drops_the_entry_of_a_removed_test(suite):
    suite.file("known.json", FORMAT_1)
    suite(FIXED.replace("test_fixed_later", "test_renamed"), *WRITE)
    assert owners(suite) == ["broker", "test_old"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (FORMAT_1[:60], "is not valid JSON at line 4"),
        ("", "is empty"),
        ("[]", 'has no "format" number'),
        (FORMAT_1.replace('"kind"', '"knid"'), "entry 1 has no text for 'kind'"),
        (FORMAT_1.replace('"fixture"', '"Fixture"'), "entry 1 has an unknown owner_type 'Fixture'. Did you mean"),
        (FORMAT_1.replace("  ]", "<<<<<<< HEAD\n=======\n>>>>>>> other\n  ]"), "merge conflict at line 7"),
        (FORMAT_1.replace('"format": 1', '"format": 2'), "has a newer format than this release reads"),
    ],
    ids=["cut", "empty", "other JSON", "bad entry", "bad owner", "conflict", "newer"],
)
def test_an_unreadable_file_is_a_usage_error_and_is_never_overwritten(suite, text, cause):
    suite.file("known.json", text)
    outcome = suite(LEAKY, *WRITE)
    assert outcome.status == pytest.ExitCode.USAGE_ERROR
    assert cause in outcome.text
    assert (suite.path / "known.json").read_text() == text


def test_a_missing_file_is_a_usage_error(suite):
    outcome = suite(LEAKY, USE)
    assert outcome.status == pytest.ExitCode.USAGE_ERROR
    assert "known.json does not exist. Create it with --threadguard-write-baseline" in outcome.text


@pytest.mark.parametrize("args", [(), XDIST], ids=["alone", "xdist"])
def test_stale_markers_and_unused_rules(suite, args):
    source = """
        @pytest.mark.allow_leak(name="cache")
        def test_fixed():
            pass

        @pytest.mark.allow_leak
        @pytest.mark.parametrize("leaks", [False, True])
        def test_sometimes(leaks):
            leaks and leak()

        @pytest.mark.allow_leak
        def test_skipped():
            pytest.skip()

        def test_ignored():
            leak("used")
    """
    args = (*args, "--threadguard-ignore=used", "--threadguard-ignore=idle")
    outcome = suite(source, *args, "-v")
    assert outcome.status == 0
    assert outcome.report["stale"] == ["allow_leak(name=cache) on test_it.py::test_fixed allowed nothing"]
    assert [line for line in outcome.result.outlines if "matched nothing" in line] == [
        "ignore rule matched nothing: name=idle"
    ]
    partial = suite.run(*args, "-k", "False")
    assert partial.report["stale"] == []
    assert "matched nothing" not in partial.text


def test_entries_hold_no_temporary_path_and_name_the_file_of_a_set_up_class(suite):
    source = """
        import runpy, unittest

        def test_script(tmp_path):
            script = tmp_path / "script.py"
            script.write_text("import threading; threading.Thread(target=never.wait, daemon=True).start()")
            runpy.run_path(str(script), {"never": NEVER})

        class Old(unittest.TestCase):
            setUpClass = classmethod(lambda cls: leak())
            def test_it(self):
                pass
    """
    suite(source, *WRITE, f"--basetemp={suite.path}-first")
    entries = json.loads((suite.path / "known.json").read_text())["entries"]
    assert (
        {entry["owner"].partition("::")[0] for entry in entries}
        == {entry["file"] for entry in entries}
        == {"test_it.py"}
    )
    assert suite.run(USE, f"--basetemp={suite.path}-second").status == 0


def test_a_known_leak_that_is_folded_into_another_finding_is_not_stale(suite):
    source = """
        class Service:
            def start(self):
                leak()
            def stop(self):
                pass

        def test_it():
            Service().start()
    """
    suite(source, *WRITE)
    outcome = suite.run(USE, "-o", "threadguard_must_stop=test_it.Service")
    assert (outcome.blamed(), outcome.report["stale"]) == ([("resource", "test_it")], [])


def test_a_lost_error_is_baselined_like_a_leak(suite):
    source = "def test_old():\n    with ThreadPoolExecutor() as pool: pool.submit(int, 'x')\n"
    suite(source, *WRITE)
    outcome = suite(source + source.replace("old", "new"), USE)
    assert (outcome.blamed(), outcome.blamed("info")) == ([("lost-error", "test_new")], [("lost-error", "test_old")])


def test_an_exemption_is_stale_only_in_a_run_that_looks_for_its_kind(suite):
    source = """
        def test_timing(): ...
        def test_interleaving(): ...

        @pytest.mark.explore_schedules(count=1)
        def test_deadlock(): ...

        @pytest.mark.allow_leak(kind="timing")
        @pytest.mark.allow_leak(kind="unclosed")
        def test_marked(): ...
    """
    kinds = "timing", "interleaving", "deadlock"
    entries = {baseline.Entry(f"test_it.py::test_{kind}", "test", kind, "", "", ""): 1 for kind in kinds}
    suite.file("known.json", baseline.render(entries))
    plain = suite(source, USE).report
    assert plain["stale"] == ["baseline entry test_it.py::test_deadlock: deadlock"]
    assert set(kinds).isdisjoint(plain["checked"]["kinds"])
    assert suite.run(*WRITE, "--threadguard-timing").report["stale"] == [
        "allow_leak(kind=timing) on test_it.py::test_marked allowed nothing"
    ]
    assert owners(suite) == ["test_interleaving"]
