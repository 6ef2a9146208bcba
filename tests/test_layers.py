"""Imports go one way, as docs/architecture.md lists them. Those under TYPE_CHECKING and inside functions count too."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest_threadguard

PACKAGE = Path(pytest_threadguard.__file__).parent
FOLDERS = ["model", "runtime", "recorder", "introspection", "ownership", "baseline", "judging", "detectors", "reports"]
WITH_PYTEST = ["settings", "session", "shutdown", "run", "checks", "fixture", "judge", "wiring", "hookspecs", "plugin"]
LAYERS = [*FOLDERS, *WITH_PYTEST, "_entry", "__init__", "command", "__main__"]
PYTEST_IN_A_CHECK = {"plugin", "repeating", "around_tests", "marker_arguments", "options", "progress"}
FILES = {".".join(file.relative_to(PACKAGE).with_suffix("").parts): file for file in PACKAGE.rglob("*.py")}


def imported_by(module):
    package = ".".join([PACKAGE.name, *module.split(".")[:-1]])
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield base
            yield from (f"{base}.{alias.name}" for alias in node.names)


IMPORTS = {module: set(imported_by(module)) for module in FILES}
OWN = {module: {each for each in FILES if f"{PACKAGE.name}.{each}" in names} for module, names in IMPORTS.items()}
EDGES = [(module.split("."), other.split(".")) for module, others in OWN.items() for other in others]


def test_a_module_imports_only_its_own_layer_and_those_before_it():
    assert [(a, b) for a, b in EDGES if LAYERS.index(b[0]) > LAYERS.index(a[0])] == []


def test_no_module_is_in_a_cycle():
    assert len(list(graphlib.TopologicalSorter(OWN).static_order())) == len(FILES)


def test_reports_see_only_plain_data():
    outside = {tuple(b) for a, b in EDGES if a[0] == "reports" and b[0] not in ("reports", "model")}
    assert outside == {("runtime", "files")}


def test_a_check_imports_no_other_check_but_those_that_are_shared():
    shared = {"sync", *(file.stem for file in (PACKAGE / "checks").glob("*.py"))}
    assert {b[1] for a, b in EDGES if a[0] == b[0] == "checks" and a[1] != b[1]} <= shared


def test_only_the_last_layers_and_the_plugins_of_checks_import_pytest():
    users = [module.split(".") for module, names in IMPORTS.items() if names & {"pytest", "_pytest", "pluggy"}]
    assert [parts for parts in users if parts[0] in FOLDERS] == [["runtime", "pytest_private"]]
    assert {parts[-1] for parts in users if parts[0] == "checks"} <= PYTEST_IN_A_CHECK


def test_only_the_plugin_imports_the_wiring():
    assert [module for module, others in OWN.items() if "wiring" in others] == ["plugin"]


def test_only_three_modules_use_ctypes():
    users = {module for module, names in IMPORTS.items() if "ctypes" in names}
    assert users == {"runtime.countdown", "runtime.cpython_sync", "runtime.thread_clocks"}


def test_a_folder_imports_nothing_by_itself():
    assert [module for module, names in IMPORTS.items() if module.endswith(".__init__") and names] == []
