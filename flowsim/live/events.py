"""Reads a queue's event stream. It has the times of every attempt, but no parents or options."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from flowsim.live.live_server import LiveServer

FAILED_BY_A_CHILD = re.compile(r"child (.+:.+) failed", re.DOTALL)
_PAGE = 200  # small, since each `completed` event holds a return value
ENDS_OF_A_RUN = ("completed", "failed", "delayed", "waiting", "waiting-children", "stalled")


class StreamEvent(NamedTuple):
    id: str
    time: int
    kind: str
    job: str
    name: str | None  # only an `added` event has it
    due: int | None  # only a `delayed` event has it
    blames_child: bool  # a `failed` event of a parent that failed because its child did


class ActiveSpan(NamedTuple):
    """One start of a job, and the event that took it out of `active`."""

    job: str
    start: int
    end: StreamEvent


def newest_first(server: LiveServer, base: str, after: str | None = None) -> Iterator[StreamEvent]:
    """Yields a queue's events, reading each page only when the caller reaches it."""
    newest, oldest = "+", f"({after}" if after else "-"
    while page := server.ask("XREVRANGE", base + "events", newest, oldest, "COUNT", _PAGE):
        yield from (read_event(*entry) for entry in page)
        if len(page) < _PAGE:
            return
        newest = f"({page[-1][0]}"


def read_event(entry_id: str, fields: dict[str, str]) -> StreamEvent:
    time, kind = int(entry_id.partition("-")[0]), fields.get("event", "")
    due = int(float(fields["delay"])) if kind == "delayed" and fields.get("delay") else None
    blames_child = bool(FAILED_BY_A_CHILD.fullmatch(fields.get("failedReason", "")))
    return StreamEvent(
        entry_id, time, kind, fields.get("jobId", ""), fields.get("name"), due, blames_child
    )


def runs(oldest_first: Iterable[StreamEvent]) -> Iterator[ActiveSpan]:
    """Pairs each `active` event with the event that took that job out of `active`."""
    started: dict[str, int] = {}
    for event in oldest_first:
        if event.kind == "active":
            started[event.job] = event.time
        elif event.kind in ENDS_OF_A_RUN and event.job in started:
            yield ActiveSpan(event.job, started.pop(event.job), event)


def most_at_once(spans: Iterable[tuple[int, int]]) -> int:
    """The most spans that overlap. One that starts just as another ends does not overlap it."""
    changes = sorted(change for start, end in spans for change in ((start, 1), (end, -1)))
    most = count = 0
    for _, step in changes:
        count += step
        most = max(most, count)
    return most
