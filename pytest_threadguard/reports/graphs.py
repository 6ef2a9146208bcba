"""Who holds a leaked object, as a Graphviz file and, where `dot` is installed, a picture."""

import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..model.findings import Finding
from ..runtime.files import write_whole
from .text import by_cause, printable

_SECONDS_FOR_DOT = 30


def write_graphs(findings: Sequence[Finding], folder: Path) -> Iterator[str]:
    """One a cause. Gives a line about each for the summary."""
    dot = shutil.which("dot")
    for number, group in enumerate((each for each in by_cause(findings) if each[0].held_by), 1):
        first = group[0]
        path = folder / f"{number}-{re.sub(r'[^A-Za-z0-9_]+', '-', f'{first.kind}-{first.name}')[:60]}.dot"
        write_whole(path, graphviz(first))
        if dot is None:
            yield f"graph: {path} (install Graphviz to get a picture)"
            continue
        picture = path.with_suffix(".png")
        try:
            command = [dot, "-Tpng", "-o", str(picture), str(path)]
            subprocess.run(command, check=True, capture_output=True, timeout=_SECONDS_FOR_DOT)
        except (OSError, subprocess.SubprocessError) as error:
            yield f"graph: {path} (dot failed: {error})"
        else:
            yield f"graph: {picture}"


def graphviz(finding: Finding) -> str:
    root, *links = finding.held_by
    origin = [f"started at {finding.origin.file}:{finding.origin.line}"] if finding.origin else []
    lines = [
        "digraph held_by {",
        '  graph [pad=0.2]; node [shape=box, fontname="Helvetica", fontsize=11, margin="0.2,0.1"];',
        '  edge [fontname="Courier", fontsize=11];',
        f'  n0 [label={_label(f"{root.type} {root.step}")}, style=filled, fillcolor="#dde8f5"];',
    ]
    for number, link in enumerate(links, 1):
        if number == len(links):
            label = _label(f"{finding.kind} '{finding.name}' ({link.type})", *origin, f"left by {finding.owner}")
            lines.append(f'  n{number} [label={label}, style=filled, fillcolor="#f8d7da"];')
        else:
            lines.append(f"  n{number} [label={_label(link.type)}];")
        lines.append(f"  n{number - 1} -> n{number} [label={_label(' ' + link.step)}];")
    return "\n".join([*lines, "}", ""])


def _label(*lines: str) -> str:
    escaped = (printable(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join(escaped) + '"'
