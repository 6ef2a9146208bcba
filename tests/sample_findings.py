"""Findings made by hand, for the tests of reports and of the baseline."""

from pytest_threadguard.model.findings import Finding, Frame, OwnerName
from pytest_threadguard.model.severity import Severity

START = Frame("app/poller.py", 6, "start", "thread.start()")


def finding(test="tests/test_a.py::test_a", name="poller", fixture=None, through=(), origin=START, **fields):
    """`through` are the frames between the origin and the test or fixture."""
    file, *_, function = test.partition("[")[0].split("::")
    owner = OwnerName("fixture", fixture, "function", "tests/conftest.py") if fixture else OwnerName("test", test)
    outermost = Frame("tests/conftest.py", 12, fixture) if fixture else Frame(file, 3, function)
    defaults = {"kind": "thread", "severity": Severity.ERROR, "target": f"app.{name}", "fix": "join it"}
    defaults |= {"message": f"thread '{name}' outlived {test}", "allow": f"kind=thread target=app.{name}"}
    created = (origin, *through, outermost)
    return Finding(name=name, owner=owner, test=test, during=test, origin=origin, created=created, **defaults | fields)
