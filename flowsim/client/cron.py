"""When a job scheduler's `pattern` is next due, by the rules of Node's cron-parser 5.

cronsim finds the times on the wall clock. The two libraries differ in their syntax and at a change
of daylight saving time, and this module makes up those differences.
"""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache, lru_cache
from typing import NoReturn
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError

from flowsim.support.errors import InputError
from flowsim.support.times import MILLISECOND, UNIX_EPOCH
from flowsim.support.validation import suggest

_SECOND, _HOUR, _DAY = timedelta(seconds=1), timedelta(hours=1), timedelta(days=1)

_MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@hourly": "0 * * * *",
    "@minutely": "* * * * *",
    "@secondly": "* * * * * *",
    "@weekdays": "0 0 * * 1-5",
    "@weekends": "0 0 * * 0,6",
}
# Each field's name, all of its values, and cronsim's name for the values that a pattern picks.
_FIELDS = (
    ("second", "0-59", "seconds"),
    ("minute", "0-59", "minutes"),
    ("hour", "0-23", "hours"),
    ("day of the month", "1-31", "days"),
    ("month", "1-12", "months"),
    ("day of the week", "0-7", "weekdays"),
)
_VALUE = r"(?:\d+|[A-Za-z]{3})"
# One item of a list: a value, a range or a step, or else the last day or the last such weekday.
_ITEM = re.compile(rf"{_VALUE}(?:-{_VALUE})?(?:/\d+)?|(?:[0-7]|[A-Za-z]{{3}})?L", re.ASCII)
_NTH_WEEKDAY = re.compile(rf"{_VALUE}#[1-5]", re.ASCII)
_WEEKDAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")
_FIXED_ZONE = re.compile(r"utc([+-])(1?\d)(?::([0-5]\d))?", re.ASCII)


@lru_cache(maxsize=1024)
def in_cronsim_syntax(pattern: str) -> str:
    """The same pattern as cronsim reads it. Raises a ValueError that says what to change."""
    fields = _MACROS.get(pattern, pattern).split()
    if not 1 <= len(fields) <= len(_FIELDS):
        raise ValueError("write a cron pattern of five fields, or six with seconds first")
    fields = ["0", "*", "*", "*", "*"][: len(_FIELDS) - len(fields)] + fields
    written = " ".join(_field(position, text) for position, text in enumerate(fields))
    try:
        CronSim(written, UNIX_EPOCH)
    except CronSimError:
        raise ValueError("choose a day that one of these months has") from None
    return written


def _field(position: int, text: str) -> str:
    name, everything, attribute = _FIELDS[position]
    if text in ("*", "?"):
        return "*"
    if re.search(r"(?<![A-Z])H", text):
        raise ValueError("choose a value in place of H, which BullMQ draws afresh for each job")
    # In cron-parser only a bare `*` means any day. cronsim reads `*/2` that way too, so the star is
    # written out as a range.
    items = [re.sub(r"^[*?](?=/|$)", everything, item) for item in text.split(",")]
    seen: set[object] = set()
    for index, item in enumerate(items):
        if item[:3].upper() in _WEEKDAYS and item[3:] == "L":
            items[index] = f"{_WEEKDAYS.index(item[:3].upper())}L"
        alone = " ".join(items[index] if at == position else "*" for at in range(len(_FIELDS)))
        try:
            if not (_ITEM.fullmatch(item) or _NTH_WEEKDAY.fullmatch(text)):
                raise CronSimError
            values = getattr(CronSim(alone, UNIX_EPOCH), attribute)
        except CronSimError:
            problem = f"{item!r} is no {name}. Write values from {everything}"
            raise ValueError(f"{problem}, as in 5, 1-5, 1,5 or */5") from None
        if attribute == "weekdays":
            values = {0 if value == 7 else value for value in values}
        if seen & values:
            raise ValueError(f"name each {name} once, since BullMQ refuses {text!r}")
        seen |= values
    return ",".join(items)


@cache
def _zone_names() -> dict[str, str]:
    return {name.lower(): name for name in sorted(available_timezones() - {"localtime", "Factory"})}


def zone_named(name: str) -> tzinfo:
    """A time zone, by a name that Node takes. Raises a ValueError that says what to change."""
    if name.lower() == "utc":
        return UTC
    if fixed := _FIXED_ZONE.fullmatch(name.lower()):
        offset = timedelta(hours=int(fixed[2]), minutes=int(fixed[3] or 0))
        return timezone(offset if fixed[1] == "+" else -offset)
    if name.lower() not in _zone_names():
        hint = suggest(name, _zone_names().values())
        raise ValueError(f"write the name of a time zone, such as Europe/Paris. {hint}".rstrip("."))
    return ZoneInfo(_zone_names()[name.lower()])


@lru_cache(maxsize=64)
def next_time(pattern: str, zone: tzinfo, after: int) -> int | None:
    """The first Unix time, in milliseconds, that fits the pattern and is later than `after`.

    When the clocks go forward, a time that they skip comes an hour later. When they go back, a
    repeated time comes once, unless the pattern has every hour.
    """
    start = (UNIX_EPOCH + after * MILLISECOND).astimezone(zone)
    written, wall = in_cronsim_syntax(pattern), start.replace(tzinfo=None, microsecond=0)
    times = CronSim(written, wall)
    has_every_hour = len(times.hours) == 24
    if (found := next(times, None)) is None:
        return None
    hour = wall.replace(minute=0, second=0)
    is_in_that_hour = found < hour + _HOUR
    fold = start.fold if is_in_that_hour else 0
    if has_every_hour and not is_in_that_hour and _will_be_repeated(start):
        found = next(CronSim(written, hour - _SECOND))
        fold = int(found < hour + _HOUR)
    in_last_second = start.replace(tzinfo=None) > hour + _HOUR - _SECOND
    if in_last_second and _will_be_repeated(start) and found.hour == hour.hour and not fold:
        # cron-parser then skips that hour on the next day that fits, unless today fits.
        _refuse(f"that it reads in the last second before the clocks of {zone} go back")
    due = found.replace(tzinfo=zone, fold=fold).astimezone(UTC)
    for moment in (start.astimezone(UTC), due):
        _refuse_unusual_change(zone, moment)
    return (due - UNIX_EPOCH) // MILLISECOND


def _will_be_repeated(moment: datetime) -> bool:
    return moment.utcoffset() != moment.replace(fold=1).utcoffset()


def _refuse_unusual_change(zone: tzinfo, moment: datetime) -> None:
    """Raises if the clocks change near this moment: to midnight, or not by an hour on the hour."""
    before, after = moment - _DAY, moment + _DAY
    offset = before.astimezone(zone).utcoffset()
    if offset == after.astimezone(zone).utcoffset():
        return
    while after - before > MILLISECOND:
        middle = before + (after - before) // 2
        is_before = middle.astimezone(zone).utcoffset() == offset
        before, after = (middle, after) if is_before else (before, middle)
    old, new = after.astimezone(timezone(offset or timedelta())), after.astimezone(zone)
    shift = new.replace(tzinfo=None) - old.replace(tzinfo=None)
    if abs(shift) != _HOUR or old.minute or not new.hour:
        _refuse(f"as the clocks of {zone} go from {old:%H:%M} to {new:%H:%M} on {old:%Y-%m-%d}")


def _refuse(when: str) -> NoReturn:
    raise InputError(
        f"tz: flowsim cannot tell when BullMQ runs a pattern {when}. Choose another `start` or"
        " zone, or run your Node application."
    )
