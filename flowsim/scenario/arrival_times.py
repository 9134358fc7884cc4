"""Streams of arrivals: how they are written, and the times that they give."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate, count, pairwise
from math import log
from typing import TYPE_CHECKING, Annotated, Any, Required

from pydantic import AfterValidator, PlainValidator, WithJsonSchema
from typing_extensions import TypedDict

from flowsim.client.codec import Json
from flowsim.record.format import EPOCH
from flowsim.scenario.counts import Copies, mean_of
from flowsim.support.times import MILLISECOND, UNITS, UNIX_EPOCH, PositiveTime, Time, milliseconds
from flowsim.support.validation import closed
from flowsim.timing.chance import quantile
from flowsim.timing.durations import Duration

if TYPE_CHECKING:
    from cronsim import CronSim

# Gives a uniform draw between 0 and 1 for a purpose.
Chance = Callable[[str], float]

_RATE = re.compile(r"\s*(\d{1,15}(?:\.\d+)?(?:e-?\d\d?)?)\s*/\s*(\S.*?)\s*")


def _per_millisecond(rate: object) -> float:
    if rate == 0 and rate is not False:
        return 0
    if isinstance(rate, str) and (written := _RATE.fullmatch(rate)):
        span = written[2] if written[2][0].isdigit() else f"1{written[2]}"
        try:
            return float(written[1]) / milliseconds(span)
        except (ValueError, ZeroDivisionError):
            pass
    raise ValueError("write a rate as flows per time, such as 5/s, 120/h or 30/10m")


def _steps(rate: object) -> list[tuple[int, float]]:
    """When each rate begins, from the start of the stream, and its flows per millisecond."""
    given = rate if isinstance(rate, dict) else {0: rate}
    steps = [
        (milliseconds(int(time) if str(time).isdecimal() else time), _per_millisecond(value))
        for time, value in given.items()
    ]
    if not steps or steps[0][0] or any(a[0] >= b[0] for a, b in pairwise(steps)):
        raise ValueError("list the times in order and from 0, as in {0h: 20/h, 8h: 300/h}")
    return steps


def _rate(rate: Any) -> Any:
    """Checks a rate, but leaves it as text so that a scenario can be written out as it was read."""
    steps = _steps(rate)
    if not isinstance(rate, dict):
        return rate
    times = zip(rate.items(), steps, strict=True)
    return {key if isinstance(key, str) else f"{ms}ms": value for (key, value), (ms, _) in times}


def _cron_after(pattern: str, unix_ms: int = EPOCH) -> "CronSim":
    """The moments, in UTC, that fit a cron pattern and come after this one."""
    from cronsim import CronSim, CronSimError

    try:
        return CronSim(pattern, UNIX_EPOCH + unix_ms * MILLISECOND)
    except CronSimError as error:
        raise ValueError(
            f"write a cron pattern of five fields, or six with seconds first ({error})"
        ) from None


def _cron(pattern: str) -> str:
    _cron_after(pattern)
    return pattern


_RATE_SCHEMA = {"anyOf": [{"type": "string"}, {"const": 0}]}
_Rate = Annotated[
    str | dict[str, str],
    PlainValidator(_rate),
    WithJsonSchema(
        {"anyOf": [_RATE_SCHEMA, {"type": "object", "additionalProperties": _RATE_SCHEMA}]}
    ),
]
_Lasting = TypedDict("_Lasting", {"for": Required[PositiveTime]})


@closed
class _Stream(_Lasting, total=False):
    """Flows arrive at random at a `rate`, on a `cron` schedule, or `every` so often."""

    at: Time
    rate: _Rate
    period: PositiveTime
    cron: Annotated[str, AfterValidator(_cron)]
    every: Duration
    batch: Copies


def _consistent(stream: Json) -> Json:
    if len(stream.keys() & {"rate", "cron", "every"}) != 1:
        raise ValueError("give exactly one of `rate`, `cron` and `every`")
    if "every" in stream and mean_of(stream["every"]) < 1:
        raise ValueError("`every` must be at least 1ms on average; use `rate` or `batch` for more")
    if "period" in stream and not isinstance(stream.get("rate"), dict):
        raise ValueError("`period` repeats a `rate` that changes over time, so leave it out")
    if "period" in stream and _steps(stream["rate"])[-1][0] >= stream["period"]:
        raise ValueError("each time in `rate` must be less than `period`")
    return stream


ArrivalStream = Annotated[_Stream, AfterValidator(_consistent)]


class _Schedule:
    """Converts between a time and the number of arrivals that are expected by then."""

    def __init__(self, stream: Mapping[str, Any]) -> None:
        self._period: int = stream.get("period", stream["for"])
        steps = [step for step in _steps(stream["rate"]) if step[0] < self._period]
        self._starts, self._rates = zip(*steps, strict=True)
        spans = zip(pairwise([*self._starts, self._period]), self._rates, strict=True)
        totals = accumulate(((end - start) * rate for (start, end), rate in spans), initial=0.0)
        *self._before, self._per_period = totals

    def expected_by(self, time: int) -> float:
        periods, rest = divmod(time, self._period)
        step = bisect_right(self._starts, rest) - 1
        in_step = (rest - self._starts[step]) * self._rates[step]
        return float(periods * self._per_period + self._before[step] + in_step)

    def time_of(self, expected: float) -> float:
        periods, rest = divmod(expected, self._per_period)
        step = bisect_right(self._before, rest) - 1  # this skips steps with a rate of 0
        in_step = (rest - self._before[step]) / self._rates[step]
        return float(periods * self._period + self._starts[step] + in_step)


def scaled(number: int, load: float, chance: Chance, purpose: str) -> int:
    """`number * load`, rounded up or down at random so that it is right on average."""
    return number if load == 1 else int(number * load + chance(purpose))


def spaced(every: Any, load: float, gap_draw: Callable[[int], float]) -> Iterator[int]:
    """Endless times from 0, with gaps that are `load` times shorter than `every`."""
    time = 0
    for number in count():
        yield round(time / load)
        time += every if isinstance(every, int) else quantile(every, gap_draw(number))


def arrival_times(stream: Json, load: float, chance: Chance, epoch: int) -> Iterator[int]:
    """The time of each arrival, in order. `epoch` is the run's start as Unix time, for cron."""
    start, length = stream.get("at", 0), stream["for"]
    if "rate" in stream:
        # A Poisson process of rate 1, stretched to fit the schedule. Every load uses the same
        # draws, so a sweep compares like with like.
        schedule, expected = _Schedule(stream), 0.0
        total = schedule.expected_by(length)
        for number in count():
            expected -= log(chance(f"gap\n{number}")) / load
            if expected >= total:
                return
            yield start + int(schedule.time_of(expected))
    elif "every" in stream:
        for time in spaced(stream["every"], load, lambda number: chance(f"gap\n{number}")):
            if time >= length:
                return
            yield start + time
    else:
        for moment in _cron_after(stream["cron"], epoch + start - 1):
            time = (moment - UNIX_EPOCH) // MILLISECOND - epoch
            if time >= start + length:
                return
            yield from [time] * scaled(1, load, chance, f"load\n{time}")


def expected_arrivals(stream: Json) -> float:
    """At a load of 1. For cron it is an estimate, which takes every day to match."""
    if "rate" in stream:
        return _Schedule(stream).expected_by(stream["for"])
    if "every" in stream:
        return float(stream["for"] / mean_of(stream["every"]))
    cron = _cron_after(stream["cron"])
    per_day = len(cron.seconds) * len(cron.minutes) * len(cron.hours)
    return float(per_day * stream["for"] / UNITS["d"])
