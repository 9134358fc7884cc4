"""The date and time at which a run's virtual clock starts."""

import time
from collections.abc import Iterable
from contextvars import ContextVar
from datetime import UTC, date, datetime
from typing import Annotated

from pydantic import PlainValidator, WithJsonSchema

from flowsim.record.format import EPOCH
from flowsim.support.patches import unpatched
from flowsim.support.times import MILLISECOND, UNITS, UNIX_EPOCH, start_text

# BullMQ takes a timestamp of 0 to mean that there is none, and scores of 0 and 1 are markers.
_EARLIEST = datetime(1970, 1, 2, tzinfo=UTC)
# A delayed job's score is its timestamp times 4096, which passes 2**53 during this day.
_TOO_LATE = datetime(2039, 9, 7, tzinfo=UTC)
_EXAMPLES = "write an ISO date or time, such as 2025-03-30 or 2025-03-30T01:59:00+01:00"

# A study sets these while a user's function builds a Simulation, so that all its runs agree: the
# start of one that is given none, and the real present from which the default is worked out.
DEFAULT_START: ContextVar[str | None] = ContextVar("DEFAULT_START", default=None)
STUDY_PRESENT: ContextVar[int | None] = ContextVar("STUDY_PRESENT", default=None)


def start_ms(start: object) -> int:
    """The Unix time, in milliseconds, of an ISO date or time. One with no zone is in UTC."""
    if isinstance(start, str):
        try:
            start = datetime.fromisoformat(start.strip().upper())
        except ValueError:
            raise ValueError(_EXAMPLES) from None
    if not isinstance(start, date):
        raise ValueError(_EXAMPLES)
    moment = start if isinstance(start, datetime) else datetime(start.year, start.month, start.day)
    if moment.utcoffset() is None:
        moment = moment.replace(tzinfo=UTC)
    if moment < _EARLIEST:
        raise ValueError("choose a start from 1970-01-02 on, since BullMQ needs times above 0")
    if moment >= _TOO_LATE:
        raise ValueError(
            "choose a start before 2039-09-07, when BullMQ's scores for delayed jobs stop being"
            " exact"
        )
    return (moment - UNIX_EPOCH) // MILLISECOND


def real_present() -> int:
    """The real Unix time in milliseconds, even while a run has replaced the clocks."""
    with unpatched():
        return time.time_ns() // 1_000_000


def is_server(allowed: str) -> bool:
    """Whether an entry of `allow` is an address. The other kind of entry allows subprocesses."""
    return allowed != "subprocess"


def default_start(has_application: bool, allow: Iterable[str]) -> str:
    """The start of a run that was not given one. A test suite counts as an application.

    A real server has its own clock, so the run starts at the real present. An application may hold
    recent dates, so it starts at the last midnight UTC and repeats all day. Any other run starts
    on a fixed date and always repeats.
    """
    present = STUDY_PRESENT.get() or real_present()
    if any(map(is_server, allow)):
        return start_text(present)
    if has_application:
        return start_text(present // UNITS["d"] * UNITS["d"])
    return start_text(EPOCH)


# A start as users give it. Validation turns it into the text that `start_text` gives.
Start = Annotated[
    str | date | datetime,
    PlainValidator(lambda start: start_text(start_ms(start))),
    WithJsonSchema({"type": "string", "examples": ["2025-03-30", "2025-03-30T01:59:00+01:00"]}),
]
