"""Generated suites, rules and baselines. Derandomized, so every run tries the same examples."""

import textwrap

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pytest_threadguard.model import baseline
from pytest_threadguard.model.kinds import KINDS
from pytest_threadguard.model.parsing import BadValue
from pytest_threadguard.model.rules import Rule

SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
SCOPES = ["function", "class", "module", "session"]
TOOLS = """
@pytest.fixture(scope="session")
def runner():
    with asyncio.Runner() as runner:
        yield runner

async def make_task():
    KEPT.append(asyncio.create_task(asyncio.sleep(600)))  # origin

async def end_task(task):
    task.cancel()
    await asyncio.wait([task])

def start(kind, runner):
    if kind == "task":
        runner.run(make_task())
        task = KEPT[-1]
        return lambda: runner.run(end_task(task))
    stop = threading.Event()
    thread = leak(until=stop)
    return lambda: (stop.set(), thread.join())

class Client:
    def __init__(self, runner):
        self.runner, self.stops = runner, []

    def connect(self, kind):
        self.stops.append(start(kind, self.runner))
"""

kinds = st.sampled_from(["thread", "task"])
actions = st.lists(st.tuples(kinds, st.booleans()), max_size=2)
"""What to start, each with whether it is stopped again."""
fixtures = st.lists(
    st.fixed_dictionaries({"scope": st.sampled_from(SCOPES), "actions": actions}), min_size=2, max_size=5
)
uses = st.tuples(st.integers(0, 4), st.sampled_from(["argument", "getfixturevalue"]), st.none() | kinds)
"""A fixture, how it is requested, and what the test starts through its client, which the fixture stops."""
tests = st.fixed_dictionaries({"uses": st.lists(uses, max_size=3), "actions": actions})
classes = st.lists(st.lists(tests, min_size=1, max_size=3), min_size=2, max_size=4)


def starts(actions):
    return [f"{'stops.append' if stopped else 'id'}(start({kind!r}, runner))" for kind, stopped in actions]


def generate(fixtures, classes):
    """The suite's source, and the (kind, owner) of each leak planted in it."""
    lines, planted, instances = [TOOLS], [], set()
    for number, fixture in enumerate(fixtures):
        body = ["client = Client(runner)", "stops = client.stops", *starts(fixture["actions"])]
        body += ["yield client", "[stop() for stop in stops]"]
        lines += [f"@pytest.fixture(scope={fixture['scope']!r})", f"def fixture_{number}(runner):"]
        lines += [textwrap.indent(line, "    ") for line in body]
    for group, members in enumerate(classes):
        lines.append(f"class Test{group}:")
        for member, test in enumerate(members):
            name, arguments, body = f"test_{group}_{member}", {}, ["stops = []"]
            for index, way, lazily in test["uses"]:
                number = index % len(fixtures)
                arguments |= {f"fixture_{number}": None} if way == "argument" else {}
                body.append(f"client = request.getfixturevalue('fixture_{number}')")
                body += [f"client.connect({lazily!r})"] if lazily else []
                instances.add((number, {"function": name, "class": group}.get(fixtures[number]["scope"])))
            body += [*starts(test["actions"]), "[stop() for stop in stops]"]
            lines.append(f"    def {name}(self, request, runner, {', '.join(arguments)}):")
            lines += [textwrap.indent(line, "        ") for line in body]
            planted += [(kind, name) for kind, stopped in test["actions"] if not stopped]
    for number, _ in instances:
        planted += [(kind, f"fixture_{number}") for kind, stopped in fixtures[number]["actions"] if not stopped]
    return "\n".join(lines) + "\n", planted


@settings(SEEDED, max_examples=15)
@given(fixtures=fixtures, classes=classes)
def test_exactly_the_planted_leaks_are_blamed_on_their_owners(suite, fixtures, classes):
    source, planted = generate(fixtures, classes)
    suite(source, "--cache-clear", grace="0").assert_blames(*planted)


patterns = st.text(min_size=1).filter(lambda text: text.splitlines() == [text] and not {'"', "'"} <= set(text))
pairs = st.tuples(st.sampled_from(["name", "target", "fixture"]), patterns) | st.tuples(
    st.just("kind"), st.sampled_from(KINDS)
)


@SEEDED
@given(st.lists(pairs, min_size=1, max_size=4))
def test_a_rule_reads_back_as_written_and_matches_its_own_patterns(pairs):
    rule = Rule.of(pairs, KINDS)
    assert Rule.parse(str(rule), KINDS) == rule
    assert rule.matches({field: [pattern for named, pattern in pairs if named == field] for field, _ in pairs})


@SEEDED
@given(st.text(alphabet="namekind=\"' *,#\\x"))
def test_any_line_is_a_rule_or_a_clear_error(line):
    try:
        outcome = Rule.parse(line, KINDS).pairs
    except BadValue as error:
        outcome = str(error)
    assert outcome


any_text = st.text(st.characters())  # lone surrogates too
paths = any_text.filter(lambda text: "\\" not in text)
kinds = st.sampled_from(["thread", "socket"])
entries = st.builds(baseline.Entry, paths, st.sampled_from(["test", "fixture"]), kinds, paths, any_text, any_text)


@SEEDED
@given(st.lists(entries, max_size=5))
def test_a_baseline_reads_back_whole_in_any_order(entries):
    entries = {entry: number or None for number, entry in enumerate(entries)}
    text = baseline.render(entries)
    assert baseline.parse(text.encode()) == entries
    assert baseline.render(dict(reversed(entries.items()))) == text
    assert len(text.splitlines()) == len(set(entries)) + 5
