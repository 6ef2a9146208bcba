"""Gather what this process and its xdist workers found."""

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import pytest

from ..judging.finding_queue import FindingQueue, drain
from ..model.findings import Finding, SharedFindings, Unchecked
from ..model.json_values import plain, reader
from ..model.severity import Severity

if TYPE_CHECKING:
    from .timeline import TimelineRecorder

_KEY = "threadguard"


class Results:
    def __init__(self, config: pytest.Config, queue: FindingQueue) -> None:
        self.findings: list[Finding] = []
        self.unchecked: list[Unchecked] = []
        self.remarks: list[str] = []
        """Lines for the summary under -v."""
        self.process_summaries: list[dict[str, Any]] = []
        """Each process adds one when it finishes."""
        self.usage_error: str | None = None
        """A worker cannot raise one, so it is sent to the controller."""
        self.timeline: TimelineRecorder | None = None
        """It is recorded only for a JSON or HTML report."""
        self.is_worker = hasattr(config, "workerinput")
        self._config = config
        self._queue = queue
        self._sent = (0, 0)
        self._shared = SharedFindings()

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity is Severity.ERROR]

    def take_from_queue(self) -> list[Finding]:
        findings, unchecked = self._queue.drain()
        self._add("", findings, unchecked)
        return findings

    def _add(self, source: str, findings: Iterable[Finding], unchecked: Iterable[Unchecked]) -> None:
        for finding in findings:
            if self._shared.is_repeat(source, finding):
                continue
            self.findings.append(finding)
            if not self._is_provisional(finding):
                self._announce(finding)
        self.unchecked += [each for each in unchecked if each.test is not None or each not in self.unchecked]

    def _is_provisional(self, finding: Finding) -> bool:
        return finding.severity_if_new is not None and not self._config.getoption("threadguard_write_baseline")

    def settle(self, findings: list[Finding]) -> None:
        """Take the same findings at their final levels."""
        final = [new for old, new in zip(self.findings, findings, strict=False) if self._is_provisional(old)]
        self.findings[: len(findings)] = findings
        for finding in final:
            self._announce(finding)
        self.take_from_queue()  # a hook may have crashed

    def _announce(self, finding: Finding) -> None:
        if not self.is_worker:
            with self._queue.guard("a pytest_threadguard_finding hook"):
                self._config.hook.pytest_threadguard_finding(config=self._config, finding=finding)

    def pack(self, process_summary: dict[str, Any] | None = None) -> str | None:
        """Return what has not been sent yet. It is ASCII JSON, since execnet dies on enums and lone surrogates."""
        findings, unchecked = self.findings[self._sent[0] :], self.unchecked[self._sent[1] :]
        remarks = drain(self.remarks)
        if not (findings or unchecked or remarks or process_summary):
            return None
        self._sent = (len(self.findings), len(self.unchecked))
        message = {
            "findings": plain(findings),
            "unchecked": plain(unchecked),
            "remarks": remarks,
            "process_summary": process_summary,
        }
        return json.dumps(message)

    def unpack(self, source: str, packed: str) -> None:
        message = json.loads(packed)
        findings = map(reader(Finding), message["findings"])
        self._add(source, findings, map(reader(Unchecked), message["unchecked"]))
        self.remarks += message["remarks"]
        if message["process_summary"]:
            self.process_summaries.append(message["process_summary"])

    def continue_in_fork(self) -> None:
        """From now on, this process only sends what is new."""
        self.is_worker = True
        self.take_from_queue()
        self.pack()

    def close(self, process_summary: dict[str, Any]) -> None:
        if self.timeline is not None:
            process_summary["timeline"] = self.timeline.process_summary()
        if self.is_worker:
            self._config.workeroutput[_KEY] = self.pack(process_summary)  # type: ignore[attr-defined]
        else:
            self.process_summaries.append(process_summary)


class Sender:
    """A worker's findings ride on whichever report is logged next, so a later crash does not lose them."""

    def __init__(self, results: Results) -> None:
        self._results = results

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (packed := self._results.pack()) is not None:
            setattr(report, _KEY, packed)


class Receiver:
    """The controller takes its workers' findings from their reports, and the rest when they finish."""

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
