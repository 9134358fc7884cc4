"""Keeps the passwords in Redis URLs out of messages and files."""

import os
import re
from pathlib import Path

from flowsim.support.errors import InputError

# One slash after the scheme is accepted, since a Path collapses two into one. People leave / and @
# unescaped in passwords, so everything up to the last @ is hidden. No match crosses a double
# quote, so masking JSON leaves it valid.
_IN_AUTHORITY = re.compile(
    r'((?:redis|valkey|unix)[\w+]{0,12}(?::/+|//)(?:[^\s:/@"]{0,200}:)?)[^\s"]{1,1000}@',
    re.IGNORECASE,
)
_IN_QUERY = re.compile(r"""((?:redis|valkey|unix)[^\s"]{1,1000}password=)[^\s&'"\\]+""")
_URL = re.compile(r"(rediss?|valkeys?|unix):/|[\w+]{2,}:?//?[^/]*:.*@|\w*:[^/\\]+@.*:\d", re.I)


def without_passwords(text: str) -> str:
    if "@" in text:
        text = _IN_AUTHORITY.sub(r"\1***@", text)
    return _IN_QUERY.sub(r"\1***", text) if "password=" in text else text


def file_path(given: str | os.PathLike[str]) -> Path:
    """A user's path as a Path. A URL is refused, or its password could end up in a file name."""
    if is_url(given):
        raise InputError(
            "got a URL where a path belongs. To run on a Redis server, give its URL as --engine"
            " (engine=). To read a flow from one, use `capture`."
        )
    return Path(given)


def is_url(given: str | os.PathLike[str]) -> bool:
    return bool(_URL.match(os.fspath(given).strip())) and not os.path.exists(given)
