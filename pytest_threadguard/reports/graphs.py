"""Who holds a leaked object, as a Graphviz file and, where `dot` is installed, a picture."""

import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ..model.findings import Finding
from ..runtime import files
from .text import by_cause, printable

_SECONDS_FOR_DOT = 30


def check_folder(folder: Path, kinds: Iterable[str]) -> None:
    """The names of the graphs depend on the findings, so every file that could get in their way must be ours."""
    files.check_writable(folder / "graph.dot")
    names = rf"\d+-({'|'.join(map(_in_file_name, kinds))})-[\w-]*\.(dot|png)"
    for path in sorted(folder.iterdir()):
        if re.fullmatch(names, path.name):
            graph = path.with_suffix(".dot")
            # A picture is ours if the graph beside it is.
            files.check_replaceable(graph if graph.exists() and graph.stat().st_size else path, files.GRAPH)


def _in_file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "-", text)


def write_graphs(findings: Sequence[Finding], folder: Path) -> Iterator[str]:
    """Write a graph for each cause, and yield a line about it for the summary."""
    dot = shutil.which("dot")
    for number, group in enumerate((each for each in by_cause(findings) if each[0].held_by), 1):
        first = group[0]
        path = folder / f"{number}-{_in_file_name(f'{first.kind}-{first.name}')[:60]}.dot"
        files.write_whole(path, graphviz(first))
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
