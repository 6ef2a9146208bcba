"""Options and ini values, checked and tidied."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import pytest

from ..model.kinds import OPTIONAL
from ..model.parsing import (
    BadValue,
    meaningful_lines,
    nearest,
    not_one_of,
    parse_boolean,
    parse_duration,
    parse_kind,
    parse_severity,
    unquote,
    without_comment,
)
from ..model.policy import Policy
from ..model.severity import Severity
from ..runtime import pytest_private

if TYPE_CHECKING:
    from ..model.baseline import Baseline
    from ..model.rules import Rule

T = TypeVar("T")

_OWN_TABLE = rb'(?m)^(?:\xef\xbb\xbf)?[ \t]*\[ *((?:tool[.:])?"?(?:pytest[-_.])?threadguard"?(?:\.[\w-]+)*) *\]'
_INI_VALUES = {
    "threadguard": "Severity of leaks: off, info, warn (default) or error.",
    "threadguard_grace": "Seconds that a leak gets to end by itself (default 1).",
    "threadguard_loop_grace": "Seconds to run a test runner's stopped loop for its pending tasks (default 0).",
    "threadguard_late_log_after": "Seconds after its owner's end at which a log record is a finding (default 10).",
    "threadguard_timeout": "Seconds after which a phase of a test, or the exit, is a hang (default 0: no limit).",
    "threadguard_baseline": "File of known findings, relative to this file.",
    "threadguard_fail_stale": "Fail the run on stale baseline entries and allow_leak markers (default false).",
    "threadguard_github": "Whether to annotate under GitHub Actions (default true).",
    "threadguard_force_exit": "End the process even if leaks that are not errors would hang it (default false).",
}
_INI_LISTS = {
    "threadguard_enable": "Optional kinds to turn on, such as unclosed, or all.",
    "threadguard_explore_defaults": "Lines of name=value: the arguments of explore_schedules, for every explored test.",
    "threadguard_kind_severity": "Lines of kind=level.",
    "threadguard_ignore": "Ignore rules, one a line, such as: kind=thread started_by=pymongo.*",
    "threadguard_must_stop": "Lines of package.Class or package.Class:method whose instances must be stopped.",
}


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("threadguard", "leaked threads, tasks, processes and resources").addoption
    add("--threadguard", metavar="LEVEL", help="Severity of leaks: off, info, warn (default) or error.")
    add("--threadguard-grace", metavar="SECONDS", help="Time that a leak gets to end by itself (default 1).")
    add("--threadguard-timeout", metavar="SECONDS", help="Fail and explain a phase that takes longer. 0 is no limit.")
    add(
        "--threadguard-ignore",
        metavar="RULE",
        action="append",
        help="Ignore what matches RULE. May be repeated.",
    )
    add(
        "--threadguard-enable",
        metavar="KINDS",
        action="append",
        help="Turn on these optional kinds, such as unclosed, or all.",
    )
    add("--threadguard-baseline", metavar="PATH", help="File of known findings, which fail nothing.")
    add("--threadguard-write-baseline", action="store_true", help="Rewrite the baseline from this run.")
    add("--threadguard-fail-stale", action="store_true", help="Fail on stale baseline entries and allow_leak markers.")
    add("--threadguard-json", metavar="PATH", help="Write the findings to PATH as JSON.")
    add("--threadguard-html", metavar="PATH", help="Write the causes and a timeline to PATH as one page.")
    add("--threadguard-referrers", action="store_true", help="Say what still refers to a leaked object.")
    add("--threadguard-graphs", metavar="DIR", help="Draw those references in DIR, one graph a cause.")
    add("--threadguard-force-exit", action="store_true", help="End the process even if a leak would hang it.")
    add(
        "--threadguard-explore",
        metavar="COUNT",
        nargs="?",
        const=True,
        help="Run each test that starts a thread or task under COUNT schedules (default 100).",
    )
    add(
        "--threadguard-timing",
        metavar="SECONDS",
        nargs="?",
        const=True,
        help="Find the tests that fail if something is up to SECONDS late (default 0.5).",
    )
    add("--threadguard-replay", metavar="TOKEN", help="Repeat the schedule or the stall of a finding.")
    for name, text in _INI_VALUES.items():
        parser.addini(name, text)
    for name, text in _INI_LISTS.items():
        parser.addini(name, text, type="linelist")


class Settings(NamedTuple):
    policy: Policy
    rules: tuple["Rule", ...]
    rules_in_file: tuple[str, ...]
    must_stop: tuple[str, ...]
    baseline_path: Path | None
    baseline: "Baseline"
    write_baseline: bool
    fail_stale: bool
    json_path: Path | None
    html_path: Path | None
    graphs_path: Path | None
    referrers: bool
    github: tuple[bool, str | None, str | None]
    """This says whether to annotate, and has the workspace and the step summary, as they were before any test."""
    force_exit: bool

    @property
    def header(self) -> str:
        policy, known = self.policy, len(self.baseline)
        parts = [policy.level.value, *(f"{kind}={level}" for kind, level in policy.kind_levels.items())]
        parts.append(f"grace {policy.grace:g} s")
        if self.baseline_path is not None:
            parts.append(f"{known} known finding{'' if known == 1 else 's'}")
        return f"threadguard: {', '.join(parts)}"


@contextmanager
def blaming(setting: str) -> Iterator[None]:
    try:
        yield
    except BadValue as error:
        raise pytest.UsageError(f"{setting}: {error}") from None


def read_settings(config: pytest.Config, kinds: Collection[str]) -> Settings:
    source = Source(config)
    source.reject_misspelt_names()
    source.reject_own_table()
    source.reject_empty("threadguard", [level.value for level in Severity])
    level = source.value("threadguard", parse_severity, Severity.WARN)
    kind_levels = dict(source.lines("threadguard_kind_severity", lambda line: _kind_level(line, kinds)))
    enabled = [kind for line in source.lines("threadguard_enable", lambda line: _kinds(line, kinds)) for kind in line]
    timeout = source.value("threadguard_timeout", parse_duration, 0.0)
    if level is Severity.OFF and config.getoption("threadguard") is not None:
        kind_levels = {}
        timeout = timeout if config.getoption("threadguard_timeout") is not None else 0.0
    baseline_path = source.path("threadguard_baseline")
    write_baseline = config.getoption("threadguard_write_baseline")
    graphs_path = source.path("threadguard_graphs", lambda path: _check_graphs(path, kinds))
    json_path = source.path("threadguard_json", lambda path: _check_report(path, is_json=True))
    html_path = source.path("threadguard_html", lambda path: _check_report(path, is_json=False))
    _reject_shared_path(
        source, threadguard_baseline=baseline_path, threadguard_json=json_path, threadguard_html=html_path
    )
    return Settings(
        policy=Policy(
            level=level,
            kind_levels=kind_levels,
            disabled=OPTIONAL - {*enabled, *kind_levels},
            grace=source.value("threadguard_grace", parse_duration, 1.0),
            loop_grace=source.value("threadguard_loop_grace", parse_duration, 0.0),
            late_log_after=source.value("threadguard_late_log_after", parse_duration, 10.0),
            timeout=timeout,
        ),
        rules=tuple(source.lines("threadguard_ignore", lambda line: parse_rule(line, kinds))),
        rules_in_file=tuple(source.ini_lines("threadguard_ignore")),
        must_stop=tuple(source.lines("threadguard_must_stop", unquote)),
        baseline_path=baseline_path,
        baseline=_read_baseline(source, baseline_path, write_baseline),
        write_baseline=write_baseline,
        fail_stale=source.value("threadguard_fail_stale", parse_boolean, False),
        json_path=json_path,
        html_path=html_path,
        graphs_path=graphs_path,
        referrers=config.getoption("threadguard_referrers") or graphs_path is not None,
        github=_github(source.value("threadguard_github", parse_boolean, True)),
        force_exit=source.value("threadguard_force_exit", parse_boolean, False),
    )


def parse_rule(line: str, kinds: Collection[str]) -> "Rule":
    from ..model.rules import Rule

    return Rule.parse(line, kinds)


def _check_report(path: Path, is_json: bool) -> None:
    from ..runtime import files

    files.check_writable(path, files.JSON_REPORT if is_json else files.HTML_REPORT)


def _check_graphs(folder: Path, kinds: Collection[str]) -> None:
    from ..reports.graphs import check_folder

    check_folder(folder, kinds)


def _reject_shared_path(source: "Source", **paths: Path | None) -> None:
    first_to_name: dict[str, str] = {}
    for name, path in paths.items():
        if path is None:
            continue
        from ..runtime import files

        if not files.is_stream(path):
            first = first_to_name.setdefault(os.path.realpath(path), name)
            if first != name:
                raise pytest.UsageError(f"{source.where(first)} and {source.where(name)} name the same file, {path}.")


def _github(is_wanted: bool) -> tuple[bool, str | None, str | None]:
    is_there = os.environ.get("GITHUB_ACTIONS", "").lower() == "true"
    return is_wanted and is_there, os.environ.get("GITHUB_WORKSPACE"), os.environ.get("GITHUB_STEP_SUMMARY")


def _kinds(line: str, kinds: Collection[str]) -> list[str]:
    words = unquote(line).replace(",", " ").split()
    named = [parse_kind(word, [*kinds, "all"]) for word in words]
    if not named:
        raise BadValue("name a kind, or all.")
    return list(kinds) if "all" in named else named


def _kind_level(line: str, kinds: Collection[str]) -> tuple[str, Severity]:
    kind, *levels = unquote(line).split("=")
    if len(levels) != 1:
        raise BadValue("write one kind=level a line, such as task=warn.")
    return parse_kind(kind.strip(), kinds), parse_severity(levels[0].strip())


def _read_baseline(source: "Source", path: Path | None, writing: bool) -> "Baseline":
    if path is None:
        if writing:
            raise pytest.UsageError(
                "--threadguard-write-baseline: name the file with --threadguard-baseline=PATH or threadguard_baseline."
            )
        return {}
    from ..model import baseline
    from ..runtime import files

    with blaming(source.where("threadguard_baseline")):
        if writing:
            files.check_writable(path)
        return {} if writing and not path.exists() else baseline.load(path)


class Source:
    """Finds a setting on the command line, or else in the ini file, and can say which."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def where(self, name: str) -> str:
        return self._flag(name) if self._option(name) is not None else self.where_in_ini(name)

    def where_in_ini(self, name: str) -> str:
        return f"{name} (given with -o)" if self._is_overridden(name) else f"{name} in {self._config.inipath}"

    def value(self, name: str, parse: Callable[[object], T], default: T) -> T:
        """Both places are checked, although the command line wins."""
        value = default
        if (given := self._ini_value(name)) != "":
            with blaming(self.where_in_ini(name)):
                value = parse(given)
        if (given := self._option(name)) is not None:
            with blaming(self._flag(name)):
                value = parse(given)
        return value

    def ini_lines(self, name: str) -> list[str]:
        given = self._ini(name)
        return list(meaningful_lines(map(str, given if isinstance(given, list) else [given])))

    def lines(self, name: str, parse: Callable[[str], T]) -> list[T]:
        """The ini file's lines, then those of the command line."""
        in_ini = self.ini_lines(name)
        parsed = []
        for where, lines in ((self.where_in_ini(name), in_ini), (self._flag(name), self._option(name) or [])):
            for line in meaningful_lines(lines):
                with blaming(f"{where}, in {line!r}"):
                    parsed.append(parse(line))
        return parsed

    def path(self, name: str, check: Callable[[Path], None] = lambda path: None) -> Path | None:
        config = self._config
        on_command_line = self._option(name)
        given = self._ini_value(name) if on_command_line is None else on_command_line
        if on_command_line is None and given == "":
            return None
        with blaming(self.where(name)):
            if not isinstance(given, str) or not unquote(given) or "\0" in given:
                raise BadValue(f"{given!r} is not a path.")
            from_ini = on_command_line is None and config.inipath is not None and not self._is_overridden(name)
            folder = config.inipath.parent if config.inipath and from_ini else config.invocation_params.dir
            path = folder / os.path.expanduser(unquote(given).replace("\\", "/"))
            try:
                check(path)
            except OSError as error:
                raise BadValue(f"cannot use {path}: {error.strerror}.") from None
        return path

    def reject_misspelt_names(self) -> None:
        """pytest only warns of an unknown name, and a misspelt one here could leave CI green."""
        known = [*_INI_VALUES, *_INI_LISTS]
        for name in [*pytest_private.ini_names(self._config), *self._overridden_names()]:
            if name not in known and name.lower().startswith("thr") and nearest(name.replace("-", "_"), known, 0.9):
                with blaming(self.where_in_ini(name)):
                    raise not_one_of("setting", name, known)

    def reject_own_table(self) -> None:
        """Many tools have a table or section of their own. pytest would pass over ours without a word."""
        config = self._config
        for path in filter(None, {config.inipath, config.rootpath / "pyproject.toml"}):
            text = path.read_bytes() if os.path.isfile(path) else b""
            if b"threadguard" in text and (table := re.search(_OWN_TABLE, text)):
                right = "tool.pytest.ini_options" if path.name == "pyproject.toml" else "pytest"
                right = "tool:pytest" if path.suffix == ".cfg" else right
                raise pytest.UsageError(
                    f"[{table[1].decode()}] in {path} is not read. Move its settings to [{right}], "
                    "with their full names, such as threadguard and threadguard_grace."
                )

    def reject_empty(self, name: str, allowed: Collection[str]) -> None:
        if self._ini_value(name) == "" and name in [*pytest_private.ini_names(self._config), *self._overridden_names()]:
            raise pytest.UsageError(f"{self.where_in_ini(name)}: the value is empty. Allowed: {', '.join(allowed)}.")

    def _flag(self, name: str) -> str:
        return f"--{name.replace('_', '-')} (on the command line)"

    def _option(self, name: str) -> Any:
        given = self._config.getoption(name, None)
        return None if given is False else given

    def _overridden_names(self) -> list[str]:
        return [each.partition("=")[0] for each in self._config.getoption("override_ini", None) or ()]

    def _is_overridden(self, name: str) -> bool:
        return name in self._overridden_names()

    def _ini_value(self, name: str) -> object:
        given = self._ini(name) if name in _INI_VALUES else ""
        return without_comment(given) if given and isinstance(given, str) else given

    def _ini(self, name: str) -> object:
        try:
            return self._config.getini(name)
        except (TypeError, ValueError, pytest.UsageError):
            # pytest's own TOML table allows one type a setting; we take 0.5 as well as "500ms".
            import tomllib

            document = tomllib.loads(Path(self._config.inipath or "").read_text(encoding="utf-8"))
            table = document.get("pytest") or document["tool"]["pytest"]
            return table.get("ini_options", table)[name]
