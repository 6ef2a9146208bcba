import itertools
import json

import pytest
from sample_findings import finding

from pytest_threadguard import Severity
from pytest_threadguard.baseline import matching as baseline_matching
from pytest_threadguard.baseline.updating import update_baseline
from pytest_threadguard.model import baseline
from pytest_threadguard.model.baseline import Entry, Update
from pytest_threadguard.model.parsing import BadValue


def entry(owner="test_a.py::test_a", file="app.py", function="start", target="app.poll", kind="thread"):
    return Entry(owner, "test", kind, file, function, target)


def known(test="test_a.py::test_a"):
    return finding(test, severity=Severity.INFO, baselined=True, severity_if_new=Severity.ERROR)


@pytest.mark.parametrize(
    ("count", "found", "level"),
    [(1, 4, "info"), (1, 5, "error"), (10, 22, "info"), (10, 50, "error"), (None, 500, "info")],
)
def test_a_leak_may_wobble_but_not_grow(count, found, level):
    settled = baseline_matching.settle([known()] * found, {Entry.of_finding(known()): count}, {})
    assert {(each.severity, each.baselined) for each in settled} == {(level, level == "info")}


def test_the_count_is_of_one_run_of_the_owner():
    findings = [known(f"test_a.py::test_a[{number}]") for number in (*range(50), 7)]
    assert list(baseline_matching.counts(map(baseline_matching.leak_of, findings)).values()) == [2]
    assert baseline_matching.settle(findings, {Entry.of_finding(known()): 1}, {}) == findings


IN_ITS_BODY = entry("a/test_a.py::test_a", "a/test_a.py", "test_a", "test_a.test_a.<locals>.work")


@pytest.mark.parametrize(
    ("old", "new", "in_part", "in_whole"),
    [
        (entry(), entry("test_a.py::test_b"), True, True),
        (entry(), entry("test_b.py::TestB::test_a"), True, True),
        (entry(), entry("test_b.py::test_b"), False, True),
        (entry(), entry("test_a.py::test_b", target="app.flush"), False, False),
        (entry(), entry("test_a.py::test_b", function="begin"), False, False),
        (entry(), entry("test_a.py::test_b", kind="task"), False, False),
        (IN_ITS_BODY, entry("a/test_a.py::test_b", "a/test_a.py", "test_b", "test_a.test_b.<locals>.work"), True, True),
        (IN_ITS_BODY, entry("b.py::T::test_a", "b.py", "test_a", "pkg.b.T.test_a.<locals>.work"), True, True),
        (IN_ITS_BODY, entry("a/test_a.py::test_b", "a/test_a.py", "test_b", "test_a.test_b.<locals>.x"), False, False),
    ],
)
def test_who_could_take_over_an_entry(old, new, in_part, in_whole):
    taken = [baseline_matching.successors({old: 1}, [old], {new: 1}, whole) for whole in (False, True)]
    assert list(map(bool, taken)) == [in_part, in_whole]


def test_the_most_alike_takes_over_in_any_order():
    old = entry("test_a.py::test_login_twice")
    rivals = [entry("test_a.py::test_login_two_times"), entry("test_a.py::test_upload"), entry("test_b.py::test_login")]
    for order in itertools.permutations(rivals):
        assert baseline_matching.successors({old: 1}, [old], dict.fromkeys(order, 1), True) == {rivals[0]: old}


@pytest.mark.parametrize("name", ["new/test_a.py::test_{}", "old/test_a.py::test_case_{}", "new/test_{}.py::test_x"])
def test_among_many_each_entry_finds_its_own_successor(name):
    pairs = {entry(name.format(number)): entry(f"old/test_a.py::test_{number}") for number in range(300)}
    before, unknown = dict.fromkeys(pairs.values(), 1), dict.fromkeys([*pairs, entry(name.format("rival"))], 1)
    assert baseline_matching.successors(before, before, unknown, True) == pairs


def test_among_many_with_unlike_names_the_counts_decide():
    before = {entry(f"test_a.py::test_a{number}"): 10 * number for number in range(1, 30)}
    unknown = {entry(f"test_a.py::test_b{30 - number}"): 10 * number for number in range(1, 30)}
    taken = baseline_matching.successors(before, before, unknown, True)
    assert {new: before[old] for new, old in taken.items()} == unknown


@pytest.mark.parametrize(
    ("old", "new", "is_covered"),
    [
        (entry(file="", function=""), entry(), True),
        (entry(function="begin"), entry(), True),
        (entry(target="app.flush"), entry(), True),
        (entry(target="app.flush"), entry()._replace(defined_as="T.a"), True),
        (entry(target="app.flush")._replace(defined_as="U.a"), entry()._replace(defined_as="T.a"), False),
        (entry(function="begin", target="app.flush"), entry(), False),
        (entry(function="begin", kind="task"), entry(), False),
        (entry("test_a.py::test_b", function="begin"), entry(), False),
        (entry(function="begin", target=""), entry(target=""), False),
        (entry(file="", function="", target="app.flush"), entry(file="", function=""), False),
    ],
)
def test_an_unused_entry_covers_a_cause_that_kept_its_target_or_origin(old, new, is_covered):
    assert baseline_matching.changed_causes({old: 1}, [old], {new: 1}) == ({new: old} if is_covered else {})


def test_an_unused_entry_covers_one_cause_and_prefers_its_target():
    moved, other = entry(function="begin"), entry(target="app.flush")
    assert baseline_matching.changed_causes({entry(): 1}, [entry()], {other: 1, moved: 1}) == {moved: entry()}


def test_an_update_lowers_a_count_only_for_an_owner_that_ran_in_full():
    whole, part, countless, other, stale = (entry(name) for name in "abcde")
    update = Update({whole: 1, part: 1, countless: 1}, [whole], [stale])
    before = {whole: 9, part: 9, countless: None, other: 3, stale: 1}
    assert update.applied_to(before) == {whole: 1, part: 9, countless: None, other: 3}


def text_of(*changes):
    return json.dumps({"format": 1, "entries": [entry()._asdict() | change for change in changes]})


@pytest.mark.parametrize(("typed", "kind"), [(" Thread ", "thread"), ("thread.", "thread"), ("Socket", "Socket")])
def test_a_kind_as_people_type_it(typed, kind):
    assert list(baseline.parse(text_of({"kind": typed}).encode())) == [entry(kind=kind)]


def test_both_sides_of_a_merge_give_the_larger_count():
    assert baseline.parse(text_of({"count": 7}, {"count": 2}).encode()) == {entry(): 7}
    assert baseline.parse(text_of({}, {"count": 2}).encode()) == {entry(): None}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        *((lambda c=count: text_of({"count": c}), "has the count") for count in (0, -1, 1.5, "2", True, 10**7)),
        (lambda: text_of({"owner": "a" * 10_001}), "over 10,000 characters"),
        (lambda: '{"format": ' + "9" * 5000 + "}", "thousands of digits"),
        (lambda: text_of({"kind": " "}), "an empty kind"),
        (lambda: "[" * 100_000, "nesting"),
        (lambda: text_of({}) + " " * 32_000_000, "over 32 MB"),
    ],
)
def test_absurd_values_are_refused(tmp_path, make, cause):
    (tmp_path / "known.json").write_text(make())
    with pytest.raises(BadValue, match=f"known.json .*{cause}"):
        baseline.load(tmp_path / "known.json")


def test_a_file_that_cannot_be_read_or_written_is_named(tmp_path):
    with pytest.raises(BadValue, match="cannot read"):
        baseline.load(tmp_path)
    (tmp_path / "known.json").write_bytes(b'{"format": "caf\xe9"}')
    with pytest.raises(BadValue, match=r"not UTF-8 text \(byte 15\)"):
        baseline.load(tmp_path / "known.json")
    with pytest.raises(BadValue, match=r"cannot write .*below"):
        update_baseline(tmp_path / "known.json" / "below.json", lambda before: Update({}, (), ()))


def test_an_entry_that_only_gains_its_fixtures_function_is_neither_added_nor_removed(tmp_path):
    old, path = entry("conftest.py::db")._replace(owner_type="fixture"), tmp_path / "known.json"
    path.write_text(baseline.render({old: 1}))
    update = Update({old._replace(defined_as="db"): 1, entry(): 1}, (), [old])
    assert update_baseline(path, lambda before: update).endswith("2 in all, 1 added, 0 removed")
