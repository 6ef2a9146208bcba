"""Read `--threadguard-timing`, and a token of this check in `--threadguard-replay`."""

import pytest

from ...model.parsing import BadValue, is_stall_token, parse_duration
from ...settings.settings import blaming
from ..repeating import recover_path
from .stalls import Token

DEFAULT_LIMIT = 0.5
_LONGEST_LIMIT = 60.0
"""More is a mistake, such as 500 for 500ms, and the run would take days."""


def limit_of(config: pytest.Config) -> float | None:
    """Return the longest stall in seconds, or None without the option."""
    given = config.getoption("threadguard_timing")
    if given is None or given is True:
        return given and DEFAULT_LIMIT
    with blaming("--threadguard-timing"):
        try:
            seconds = parse_duration(given)
        except BadValue:
            if not recover_path(config, given):
                raise
            return DEFAULT_LIMIT
        if not 0 < seconds <= _LONGEST_LIMIT:
            raise BadValue(f"{given!r} is no length of a stall. Allowed: over 0 and up to 60 s, such as 0.5 or 200ms.")
    return seconds


def token_of(config: pytest.Config) -> Token | None:
    text = config.getoption("threadguard_replay")
    with blaming("--threadguard-replay"):
        return Token.parse(text) if is_stall_token(text) else None
