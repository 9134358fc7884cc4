"""Spans of virtual time, as people write and read them."""

import re
from datetime import timedelta
from numbers import Real
from typing import Annotated

from pydantic import PlainValidator, WithJsonSchema

UNITS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
YEAR = 365 * UNITS["d"]
LONGEST = 100 * YEAR

_WRITTEN = r"^\s*(\d+(?:\.\d+)?)\s*(ms|s|m|h|d)\s*$"


def milliseconds(value: object) -> int:
    """Whole milliseconds, from a number, a timedelta or a text such as `2s`."""
    if isinstance(value, str) and (written := re.match(_WRITTEN, value)):
        value = float(written[1]) * UNITS[written[2]]
    elif isinstance(value, timedelta):
        value = value / timedelta(milliseconds=1)
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ValueError(
            "write a number of milliseconds, or a time such as 250ms, 2s, 5m, 1h or 7d"
        )
    if not 0 <= float(value) <= LONGEST:
        raise ValueError("write a time between 0 and 100 years")
    return round(float(value))


def readable(span: int) -> str:
    """A span of milliseconds in its two largest units, such as `1h 5m` or `2.5s`."""
    if span < UNITS["s"]:
        return f"{span}ms"
    if span < UNITS["m"]:
        return f"{span / 1000:g}s"
    large, small = next(pair for pair in ("dh", "hm", "ms") if span >= UNITS[pair[0]])
    whole, rest = divmod(span, UNITS[large])
    return f"{whole}{large} {rest // UNITS[small]}{small}".removesuffix(f" 0{small}")


_SCHEMA = {"anyOf": [{"type": "number", "minimum": 0}, {"type": "string", "pattern": _WRITTEN}]}

# A time as users give it. Validation turns it into an int.
Time = Annotated[
    int | float | str | timedelta, PlainValidator(milliseconds), WithJsonSchema(_SCHEMA)
]
