"""The baseline, and stale exemptions."""

import json
from pathlib import Path

import pytest
from harness import XDIST

FORMAT_1 = (Path(__file__).parent.parent / "data" / "baseline-format-1.json").read_text()
"""As the first release wrote it. Every later release must read it, so never regenerate it."""

COUNTED = FORMAT_1.replace('"}', '", "count": 1}')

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
    assert "threadguard_ignore = kind=thread" in grown.text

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
        (FORMAT_1[:60], "is corrupt: not valid JSON at line 4"),
        ("", "is empty"),
        ("[]", 'has no "format" number'),
        (FORMAT_1.replace('"kind"', '"knid"'), "entry 1 has no text for 'kind'"),
        (FORMAT_1.replace('"fixture"', '"Fixture"'), "entry 1 has an unknown owner_type 'Fixture'. Did you mean"),
        (FORMAT_1.replace("  ]", "<<<<<<< HEAD\n=======\n>>>>>>> other\n  ]"), "merge conflict at line 7"),
        (FORMAT_1.replace('"format": 1', '"format": 2'), "has format 2, newer than this release reads"),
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
