"""Hooks for other plugins."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pytest

    from .model.detector import Detector
    from .model.findings import Finding


def pytest_threadguard_detectors(config: pytest.Config) -> list[Detector]:  # type: ignore[empty-body]
    """Return detectors to add. Called once a run, and once on each xdist worker."""


def pytest_threadguard_ignore_rules(config: pytest.Config) -> list[str]:  # type: ignore[empty-body]
    """Return ignore rules to add, each written as a line of `threadguard_ignore`."""


def pytest_threadguard_finding(config: pytest.Config, finding: Finding) -> None:
    """Be told of each finding once, in the process that writes the reports."""
