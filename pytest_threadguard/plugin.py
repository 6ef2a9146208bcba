"""Options, markers and the fixture.

PYTEST_DONT_REWRITE: the package imports this before pytest registers it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

from . import hookspecs
from .model.parsing import is_stall_token
from .settings import markers, settings

if TYPE_CHECKING:
    from .fixture import ThreadGuard


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    settings.add_options(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    def after_failed_start() -> None:
        if not early_config.pluginmanager.has_plugin("threadguard-reporting"):
            from .session.failed_start import replace_earlier_reports

            replace_earlier_reports(early_config)

    if early_config.known_args_namespace.threadguard_json or early_config.known_args_namespace.threadguard_html:
        early_config.add_cleanup(after_failed_start)
    given = early_config.known_args_namespace
    if given.threadguard_timing is not None or is_stall_token(given.threadguard_replay):
        from .checks.timing.plugin import probes_of

        probes_of(early_config)


# Last, so that other plugins have registered their detectors and kinds.
@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    for line in markers.DESCRIPTIONS:
        config.addinivalue_line("markers", line)
    if not (config.getoption("help", False) or config.getoption("markers", False)):
        markers.guard_must_stop(config)
        from . import wiring

        wiring.configure(config)


@pytest.fixture(scope="session")
def threadguard(pytestconfig: pytest.Config) -> ThreadGuard:
    """Check for leaks, lifecycles and races from inside a test, or a fixture of any scope."""
    from . import wiring
    from .fixture import ThreadGuard

    pytestconfig.stash[wiring.RECORDER].load_judge().loader.start()
    return ThreadGuard(pytestconfig)
