"""Read `must_stop`, as a marker and as a setting, and start the detector of resources."""

import pytest

from ...model.parsing import BadValue, parse_severity
from ...model.policy import Policy
from ...model.severity import Severity
from ...run import RUN
from ...settings import markers
from ...settings.settings import Source, blaming
from . import arguments
from .resources import Resources


def pytest_configure(config: pytest.Config) -> None:
    run = config.stash[RUN]
    policies = run.policies
    policies.add_reader("must_stop", _read_marker)
    run.loader.built_in(Resources)
    requirements = []
    for line in run.settings.must_stop:
        with blaming(f"{Source(config).where_in_ini('threadguard_must_stop')}, in {line!r}"):
            requirements.append(arguments.requirement_from_line(line))
    if requirements:
        session = run.ownership.session.lifetime
        policies.base = session.policy = policies.base._replace(must_stop=tuple(requirements))
        run.inventory.notify("begin", session)


def _read_marker(mark: pytest.Mark, policy: Policy) -> Policy:
    if len(mark.args) != 1 and "classes" not in mark.kwargs:
        shown = ", ".join(getattr(each, "__name__", "Class") for each in mark.args) or "Class"
        raise BadValue(f"give the classes as one list: @pytest.mark.must_stop([{shown}])")
    parsers = {
        "classes": arguments.classes,
        "stop": markers.optional(arguments.method_names),
        "start": markers.optional(markers.text),
        "severity": parse_severity,
    }
    given = markers.arguments(mark, parsers, positional=1)
    severity = given.get("severity", Severity.ERROR)
    added = [arguments.requirement(cls, given.get("stop"), given.get("start"), severity) for cls in given["classes"]]
    return policy._replace(must_stop=(*added, *policy.must_stop))
