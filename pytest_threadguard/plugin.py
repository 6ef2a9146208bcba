"""Options, markers and the fixture.

PYTEST_DONT_REWRITE: the package imports this before pytest registers it.
"""

import pytest

from . import hookspecs
from .adapters import markers, settings
from .adapters.fixture import ThreadGuard
from .adapters.run import RUN, Run
from .core.detector import Detector
from .detectors import built_in_detectors, by_design


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    settings.add_options(parser)


# Last, so that other plugins have registered their detectors and kinds.
@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    for line in markers.DESCRIPTIONS:
        config.addinivalue_line("markers", line)
    if not (config.getoption("help", False) or config.getoption("markers", False)):
        config.stash[RUN] = Run(config)


def pytest_threadguard_detectors() -> list[Detector]:
    return built_in_detectors()


def pytest_threadguard_ignore_rules() -> list[str]:
    return list(by_design.RULES)


@pytest.fixture(scope="session")
def threadguard(pytestconfig: pytest.Config) -> ThreadGuard:
    """Check for leaks, lifecycles and races from inside a test, or a fixture of any scope."""
    return pytestconfig.stash[RUN].make_fixture()
