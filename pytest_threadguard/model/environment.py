"""The recorder notes the environment here. It is apart from masking.py, which a clean run does not load."""

from typing import Any

VARIABLES: set[tuple[Any, Any]] = set()
"""This has each name and value that the environment has had, since a test's own are gone by the time that we report."""
