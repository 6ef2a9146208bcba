"""In each folder of examples/, tests named test_broken* are caught, test_victim fails, and all the others pass.

The docs quote these files, and must quote them as they are.
"""

import re
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"
DOCS = EXAMPLES.parent / "docs"
FOLDERS = sorted({path.parent.name for path in EXAMPLES.glob("*/test_*.py")})


@pytest.mark.parametrize("folder", FOLDERS)
def test_example(suite, folder):
    if folder == "hangs" and sys.platform == "win32":
        pytest.skip("a stuck join cannot be interrupted there, so the run ends at the first test")
    for file in (EXAMPLES / folder).glob("*.*"):
        shutil.copyfile(file, suite.path / file.name)
    options = [
        "-p",
        "asyncio",
        "-o",
        "asyncio_default_fixture_loop_scope=function",
        "--threadguard-enable=lost-error,interference,unclosed" + ",lock-order" * (folder == "lock_order"),
    ]
    options += ["--threadguard-timing"] * (folder == "timing")
    outcome = suite.run(*options, grace="0.5")
    names = {case.get("name") for case in outcome.junit}
    broken = {name for name in names if name.startswith("test_broken")}
    assert broken
    assert names > broken
    assert outcome.failed == broken | (names & {"test_victim"})
    assert {finding["test"].split("::")[-1] for finding in outcome.errors} == broken


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("name", ["fixing", "lost-errors", "flaky-tests", "unclosed"])
def test_the_code_in_the_docs_stands_in_an_example(name):
    page = DOCS / f"{name}.md"
    sources = ["\n" + path.read_text(encoding="utf-8") for path in EXAMPLES.glob("*/*.py")]
    blocks = code_blocks(page, "python")
    assert blocks
    # Any other fence would escape both this test and the next.
    assert page.read_text(encoding="utf-8").count("```") == 2 * len(blocks + code_blocks(page, "(?:text|sh)"))
    for block in blocks:
        spellings = ["\n" + textwrap.indent(block, margin) for margin in ("", "    ")]  # a method may be shown alone
        assert any(spelling in source for spelling in spellings for source in sources), block


def test_the_findings_in_the_docs_show_the_lines_of_the_examples():
    pages = [EXAMPLES.parent / "README.md", *DOCS.glob("*.md")]
    findings = "".join(block for page in pages for block in code_blocks(page, "text"))
    frames = re.findall(rf"\b((?:{'|'.join(FOLDERS)})/\w+\.py):(\d+) in \w+ {{4,}}(.+)", findings)
    assert frames
    for file, line, source in frames:
        lines = (EXAMPLES / file).read_text(encoding="utf-8").splitlines()
        assert (file, line, lines[int(line) - 1].strip()) == (file, line, source)
