"""The part of a server's history that a model is fitted to."""

from datetime import UTC, datetime
from typing import NamedTuple

from flowsim.support.errors import InputError
from flowsim.support.times import Time
from flowsim.support.validation import validate

# A time ago, or a date and time.
When = Time | datetime


class Window(NamedTuple):
    """Two times in milliseconds since 1970. `until` is None if the window ends now."""

    since: int
    until: int | None


def read_bound(given: When | None, name: str) -> int | datetime | None:
    """Checks one end of a window. A date with no time zone is in UTC."""
    if isinstance(given, str) and given[:4].isdigit() and given[4:5] == "-":
        try:
            given = datetime.fromisoformat(given)
        except ValueError:
            raise InputError(
                f"{name}: got {given!r}. Write a time ago, such as 2h, or a date and time, such as"
                " 2026-03-02T14:00Z."
            ) from None
    if isinstance(given, datetime):
        return given if given.tzinfo else given.replace(tzinfo=UTC)
    return None if given is None else int(validate(Time, given, name))


def window_at(now: int, since: int | datetime | None, until: int | datetime | None) -> Window:
    def time_of(bound: int | datetime) -> int:
        return max(
            round(bound.timestamp() * 1000) if isinstance(bound, datetime) else now - bound, 0
        )

    start = 0 if since is None else time_of(since)
    end = None if until is None or time_of(until) >= now else time_of(until)
    if start > now or (end is not None and start >= end):
        raise InputError(
            f"the window would start at {date_of(start)} and end at {date_of(end or now)}. `since`"
            " must be the earlier, as in --since 3h --until 2h."
        )
    return Window(start, end)


def date_of(time: int) -> str:
    return f"{datetime.fromtimestamp(time / 1000, UTC):%F %T} UTC"
