"""Imports go one way, as docs/architecture.md draws them."""

import ast
import importlib.util
from pathlib import Path

import pytest

import pytest_threadguard

PACKAGE = Path(pytest_threadguard.__file__).parent
MAY_IMPORT = {
    "core": set(),
    "detectors": {"core"},
    "checks": {"core"},
    "reports": {"core"},
    "adapters": {"core", "detectors", "checks", "reports", "pytest"},
}


def imports_of(layer):
    for file in (PACKAGE / layer).rglob("*.py"):
        package = ".".join(file.parent.relative_to(PACKAGE.parent).parts)
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_those_below_it(layer):
    names = [name.split(".") for name in imports_of(layer)]
    layers = {parts[1] for parts in names if parts[0] == "pytest_threadguard"}
    frameworks = {parts[0] for parts in names} & {"pytest", "_pytest", "pluggy"}
    assert layers | frameworks <= MAY_IMPORT[layer] | {layer}


def test_reports_see_only_findings():
    from_core = {name.split(".")[2] for name in imports_of("reports") if name.startswith("pytest_threadguard.core")}
    assert from_core == {"findings", "files"}


def test_every_folder_is_a_known_layer():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(MAY_IMPORT)
