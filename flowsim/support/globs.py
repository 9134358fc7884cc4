"""Patterns for the names and ids of jobs."""

import re
from collections.abc import Callable
from fnmatch import translate


def is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


def glob(pattern: str) -> Callable[[str], object]:
    """A test for texts that fit the pattern. A name such as `[red]` also fits itself."""
    return re.compile(f"{translate(pattern)}|{re.escape(pattern)}\\Z").match


def literally(text: str) -> str:
    """A glob that fits this text alone."""
    return re.sub(r"([*?[])", r"[\1]", text)
