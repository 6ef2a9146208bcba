"""Options, markers and the fixture.

PYTEST_DONT_REWRITE: the package imports this before pytest registers it.
"""

import pytest

from . import hookspecs, wiring
from .adapters import markers, settings, stash
from .fixture import ThreadGuard
from .runtime import known_code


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
        wiring.configure(config)
        if config.getoption("threadguard_explore") is not None:
            config.stash[stash.LOADER].load("schedules")


def pytest_threadguard_ignore_rules() -> list[str]:
    return list(known_code.BY_DESIGN)


@pytest.fixture(scope="session")
def threadguard(pytestconfig: pytest.Config) -> ThreadGuard:
    """Check for leaks, lifecycles and races from inside a test, or a fixture of any scope."""
    pytestconfig.stash[stash.LOADER].start()
    return ThreadGuard(pytestconfig)
