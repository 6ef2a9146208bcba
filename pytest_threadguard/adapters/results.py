"""Gather what this process and its xdist workers found."""

import json
from collections import Counter
from collections.abc import Iterable
from typing import Any

import pytest

from ..core.engine import Engine
from ..core.findings import Finding, Severity, Unchecked

_KEY = "threadguard"


class Results:
    def __init__(self, config: pytest.Config, engine: Engine) -> None:
        self.findings: list[Finding] = []
        self.unchecked: list[Unchecked] = []
        self.remarks: list[str] = []
        """Lines for the summary under -v."""
        self.closing_words: list[dict[str, Any]] = []
        """One from each process, when it finishes."""
        self.is_worker = hasattr(config, "workerinput")
        self._config = config
        self._engine = engine
        self._sent = (0, 0)
        self._shared_by_source: Counter[tuple[object, ...]] = Counter()
        self._shared: Counter[tuple[object, ...]] = Counter()

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity is Severity.ERROR]

    def take_from_engine(self) -> list[Finding]:
        findings, unchecked = _drain(self._engine.findings), _drain(self._engine.unchecked)
        self._add("", findings, unchecked)
        return findings

    def _add(self, source: str, findings: Iterable[Finding], unchecked: Iterable[Unchecked]) -> None:
        for finding in findings:
            if finding.test is None and self._is_repeat(source, finding):
                continue
            self.findings.append(finding)
            if not self.is_worker:
                with self._engine.shield("a pytest_threadguard_finding hook"):
                    self._config.hook.pytest_threadguard_finding(config=self._config, finding=finding)
        self.unchecked += [each for each in unchecked if each.test is not None or each not in self.unchecked]

    def _is_repeat(self, source: str, finding: Finding) -> bool:
        """Every worker has its own session and its own instance of a wide fixture. Count them as one run would."""
        key = (finding.owner, finding.severity, finding.cause)
        self._shared_by_source[source, key] += 1
        if self._shared_by_source[source, key] <= self._shared[key]:
            return True
        self._shared[key] += 1
        return False

    def pack(self, closing_word: dict[str, Any] | None = None) -> str | None:
        """What has not been sent yet. As ASCII JSON, since execnet dies on enums and lone surrogates."""
        findings, unchecked = self.findings[self._sent[0] :], self.unchecked[self._sent[1] :]
        remarks = _drain(self.remarks)
        if not (findings or unchecked or remarks or closing_word):
            return None
        self._sent = (len(self.findings), len(self.unchecked))
        message = {
            "findings": [finding.to_json() for finding in findings],
            "unchecked": [each._asdict() for each in unchecked],
            "remarks": remarks,
            "closing_word": closing_word,
        }
        return json.dumps(message)

    def unpack(self, source: str, packed: str) -> None:
        message = json.loads(packed)
        findings = map(Finding.from_json, message["findings"])
        self._add(source, findings, [Unchecked(**each) for each in message["unchecked"]])
        self.remarks += message["remarks"]
        if message["closing_word"]:
            self.closing_words.append(message["closing_word"])

    def close(self, closing_word: dict[str, Any]) -> None:
        if self.is_worker:
            self._config.workeroutput[_KEY] = self.pack(closing_word)  # type: ignore[attr-defined]
        else:
            self.closing_words.append(closing_word)


def _drain(items: list[Any]) -> list[Any]:
    """Other threads may append meanwhile."""
    taken = items[:]
    del items[: len(taken)]
    return taken


class Sender:
    """On a worker: findings ride on whichever report is logged next, so a later crash does not lose them."""

    def __init__(self, results: Results) -> None:
        self._results = results

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (packed := self._results.pack()) is not None:
            setattr(report, _KEY, packed)


class Receiver:
    """On the controller."""

    def __init__(self, results: Results) -> None:
        self._results = results

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (packed := vars(report).pop(_KEY, None)) is not None:
            self._results.unpack(getattr(report, "worker_id", ""), packed)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        packed = getattr(node, "workeroutput", {}).pop(_KEY, None)
        if packed is not None:
            self._results.unpack(node.gateway.id, packed)
        elif error is not None:
            reason = f"xdist worker {node.gateway.id} crashed, so what it had not judged yet is lost"
            self._results.unchecked.append(Unchecked(None, reason))
