"""Spans of virtual time, and dates, as people write and read them."""

import re
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from numbers import Real
from typing import Annotated

from pydantic import AfterValidator, PlainValidator, WithJsonSchema

UNITS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
YEAR = 365 * UNITS["d"]
LONGEST = 100 * YEAR
UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MILLISECOND = timedelta(milliseconds=1)

_WRITTEN_UNITS = {"w": 7 * UNITS["d"], **UNITS}
_PART = r"(\d+(?:\.\d+)?)\s*(ms|s|m|h|d|w)"
_WRITTEN = rf"^\s*-?(?:{_PART}\s*)+$"


def _signed_milliseconds(value: object) -> Real | float:
    if isinstance(value, str) and re.match(_WRITTEN, value):
        parts = [(float(number), _WRITTEN_UNITS[unit]) for number, unit in re.findall(_PART, value)]
        if any(earlier[1] <= later[1] for earlier, later in pairwise(parts)):
            raise ValueError("write each unit once and the largest first, as in 1h 30m")
        return sum(number * unit for number, unit in parts) * (-1 if "-" in value else 1)
    if isinstance(value, timedelta):
        return value / MILLISECOND
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ValueError(
            "write a number of milliseconds, or a time such as 250ms, 2s, 5m, 1h30m, 3d or 1w"
        )
    return value


def milliseconds(value: object) -> int:
    """Whole milliseconds, from a number, a timedelta or a text such as `2s` or `1h 30m`."""
    time = value if type(value) is int else _signed_milliseconds(value)
    if time < 0 or not time <= LONGEST:  # the second test also catches NaN
        raise ValueError("write a time between 0 and 100 years")
    return round(float(time))


def _delay(value: object) -> int:
    """BullMQ runs a job at once if its delay is negative, as `runAt - Date.now()` may be."""
    return 0 if _signed_milliseconds(value) < 0 else milliseconds(value)


def _not_zero(time: int) -> int:
    if not time:
        raise ValueError("write a time of at least 1ms")
    return time


def readable(span: int) -> str:
    """A span of milliseconds in its two largest units, such as `1h 5m` or `2.5s`."""
    if span < UNITS["s"]:
        return f"{span}ms"
    if span < UNITS["m"]:
        return f"{span / 1000:g}s"
    large, small = next(pair for pair in ("dh", "hm", "ms") if span >= UNITS[pair[0]])
    whole, rest = divmod(span, UNITS[large])
    return f"{whole}{large} {rest // UNITS[small]}{small}".removesuffix(f" 0{small}")


def start_text(epoch_ms: int) -> str:
    """A Unix time in milliseconds as the shortest exact ISO text, in UTC."""
    moment = UNIX_EPOCH + timedelta(milliseconds=epoch_ms)
    if epoch_ms % UNITS["d"] == 0:
        return moment.date().isoformat()
    precision = "milliseconds" if epoch_ms % 1000 else "seconds"
    return moment.isoformat(timespec=precision).replace("+00:00", "Z")


_SCHEMA = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": _WRITTEN}]}

# A time as users give it. Validation turns it into an int.
Time = Annotated[
    int | float | str | timedelta, PlainValidator(milliseconds), WithJsonSchema(_SCHEMA)
]
Delay = Annotated[int | float | str | timedelta, PlainValidator(_delay), WithJsonSchema(_SCHEMA)]
PositiveTime = Annotated[Time, AfterValidator(_not_zero)]
