"""One clear message that names the setting, where it came from and what is allowed."""

import pytest

TOUCHES = "def test_it(): open('ran', 'w').close()"


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--threadguard=eror", "--threadguard (on the command line): unknown level 'eror'. Did you mean 'error'? All*"),
        ("--threadguard-grace=-1", "--threadguard-grace (on*: '-1' is not a duration. Allowed: *"),
        ("--threadguard-grace=nan", "--threadguard-grace (on*: 'nan' is not a duration*"),
        ("--threadguard-ignore=nme=x", "--threadguard-ignore (on*'nme=x': unknown field 'nme'. Did you mean 'name'?*"),
        ("--threadguard-ignore=kind=thred", "--threadguard-ignore (on*unknown kind 'thred'. Did you mean 'thread'?*"),
        ("--threadguard-json=test_it.py/x.json", "--threadguard-json (on*cannot write *x.json*"),
        ("--threadguard-json=.", "--threadguard-json (on*is a folder*"),
        ("--threadguard-write-baseline", "--threadguard-write-baseline: name the file with*"),
        ("--override-ini=threadguard_loop_grace=soon", "threadguard_loop_grace (given with -o): 'soon' is not a dur*"),
    ],
)
def test_a_bad_option_stops_the_run_before_any_test(suite, argument, message):
    outcome = suite(TOUCHES, argument)
    assert outcome.status == pytest.ExitCode.USAGE_ERROR
    outcome.result.stderr.fnmatch_lines([f"ERROR: {message}"])
    assert not (suite.path / "ran").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("threadguard = loud", "threadguard in *pytest.ini: unknown level 'loud'. Allowed: off, info, warn, error."),
        (
            "threadguard_kind_severity = task",
            "threadguard_kind_severity in *pytest.ini, in 'task': write one kind=level*",
        ),
        ("threadguard_kind_severity = tsk=warn", "*unknown kind 'tsk'. Did you mean 'task'?*"),
        ("threadguard =", "threadguard in *pytest.ini: the value is empty. Allowed: off, info, warn, error."),
        ("[threadguard]\nlevel = error", "?threadguard? in *pytest.ini is not read. Move its settings to ?pytest?*"),
        ("threadguard_github = maybe", "threadguard_github in *: unknown value 'maybe'. Allowed: true, false."),
        ("threadguard_grce = 2", "threadguard_grce in *: unknown setting*Did you mean 'threadguard_grace'?*"),
    ],
)
def test_a_bad_ini_value_names_its_file(suite, line, message):
    suite.file("pytest.ini", f"[pytest]\n{line}")
    outcome = suite(TOUCHES)
    assert outcome.status == pytest.ExitCode.USAGE_ERROR
    outcome.result.stderr.fnmatch_lines([f"ERROR: {message}"])


def test_a_table_of_our_own_is_pointed_out(suite):
    suite.file("pytest.ini", "[pytest]")
    suite.file("pyproject.toml", "[tool.threadguard]\nlevel = 'error'")
    outcome = suite(TOUCHES)
    assert outcome.status == pytest.ExitCode.USAGE_ERROR
    assert "[tool.threadguard] in" in outcome.text


def test_a_bad_marker_is_an_error_of_its_test(suite):
    outcome = suite("""
        @pytest.mark.threadguard(severty="warn")
        def test_argument(): pass

        @pytest.mark.threadguard(severity="loud")
        def test_level(): pass

        @pytest.mark.threadguard(grace=True)
        def test_duration(): pass

        @pytest.mark.allow_leak("cache")
        def test_positional(): pass

        @pytest.mark.allow_leak(name=3)
        def test_type(): pass

        def test_bystander(): pass
    """)
    outcome.result.assert_outcomes(passed=1, errors=5)
    outcome.result.stdout.fnmatch_lines(
        [
            "@pytest.mark.threadguard on test_it.py::test_argument: unknown argument 'severty'. Did you mean*",
            "@pytest.mark.threadguard on *: severity: unknown level 'loud'. Allowed: off, info, warn, error.",
            "@pytest.mark.threadguard on *: grace: True is not a duration*",
            "@pytest.mark.allow_leak on *: give 'cache' by keyword. Allowed: kind, name*",
            "@pytest.mark.allow_leak on *: name: 3 is not text*",
        ]
    )
