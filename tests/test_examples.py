"""In each folder of examples/, tests named test_broken* are caught and all the others pass."""

import shutil
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"
FOLDERS = sorted({path.parent.name for path in EXAMPLES.glob("*/test_*.py")})


@pytest.mark.parametrize("folder", FOLDERS)
def test_example(suite, folder):
    shutil.copytree(EXAMPLES / folder, suite.path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    outcome = suite.run("-p", "asyncio", "-o", "asyncio_default_fixture_loop_scope=function", grace="0.5")
    names = {case.get("name") for case in outcome.junit}
    broken = {name for name in names if name.startswith("test_broken")}
    assert broken
    assert names > broken
    assert outcome.failed == broken
    assert {finding["test"].split("::")[-1] for finding in outcome.errors} == broken
