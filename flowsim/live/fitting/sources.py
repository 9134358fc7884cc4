"""Reads the two sources of a queue's history: its event stream, and the jobs that it has kept."""

import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, pairwise, takewhile

from flowsim.live.events import StreamEvent, newest_first, read_event
from flowsim.live.fitting.window import Window
from flowsim.live.live_queues import LiveQueue
from flowsim.live.live_server import PAGE, LiveServer, pages
from flowsim.live.reader import JobReader, LiveJob
from flowsim.record.format import FINISHED

_MOST_EVENTS = 200_000
_MOST_JOBS_IN_A_STATE = 20_000
_MOST_JOBS_AFTER_THE_WINDOW = 5000  # of each state; they may have been added within it
_SLICES_OF_OLDER_JOBS = 288
_SECONDS_BETWEEN_POLLS = 0.25


@dataclass(eq=False)
class Source:
    """What was read of one queue's history."""

    queue: LiveQueue
    events: deque[StreamEvent] = field(
        default_factory=lambda: deque(maxlen=_MOST_EVENTS)
    )  # oldest first
    jobs: dict[str, LiveJob] = field(default_factory=dict)
    # The earliest finish among the jobs that were read, for `completed` and `failed`.
    kept_from: dict[str, int] = field(default_factory=dict)
    # Times and counts of the completed jobs that were too many to read.
    older: list[tuple[int, int]] = field(default_factory=list)
    running: dict[str, int] = field(default_factory=dict)  # when each job with a lock started
    read_to: int | None = None  # the latest finish that was read, if later ones were not
    has_limiter: bool = False  # whether the key of a rate limiter was seen
    missed_events: bool = False
    events_from: int | None = None  # since when `events` has every event


def read_sources(
    reader: JobReader, queues: Sequence[LiveQueue], window: Window, watch: int
) -> list[Source]:
    """Reads each queue's history from the start of a window, after watching for `watch` ms."""
    since = window.since
    server, sources = reader.server, [Source(queue) for queue in queues]
    if watch:
        _watch(reader, sources, since, watch)
    # The streams come first and together, since they are trimmed fastest.
    for source in sources:
        _read_events(server, source, since)
        active = source.queue.seen.active
        source.running = {
            i: j.started_at for i, j in active.items() if j.is_locked and j.started_at
        }
    ids = {source: _kept_ids(server, source, window) for source in sources}
    with server.showing(sum(map(len, ids.values())), "jobs read") as advance:
        for source in sources:
            for page in pages(ids[source].items()):
                _read_jobs(reader, source, dict(page))
                advance(len(page))
    for source in sources:
        source.events_from = _events_from(server, source, since)
    return sources


def _events_from(server: LiveServer, source: Source, since: int) -> int | None:
    """The time from which `source.events` has every event, or None if there are none.

    A stream that was never trimmed also shows that nothing happened before its first event.
    """
    key, events = source.queue.base + "events", source.events
    if not (oldest := server.ask("XRANGE", key, "-", "+", "COUNT", 1)):
        return None
    start = read_event(*oldest[0]).time
    is_short = server.ask("XLEN", key) < (source.queue.seen.setting("opts.maxLenEvents") or 10_000)
    has_older_job = any(job.number("timestamp") < start - 1000 for job in source.jobs.values())
    has_all = start < since or (is_short and not has_older_job)
    if has_all and not source.missed_events and len(events) < _MOST_EVENTS:
        return since
    return events[0].time if events else None


def _watch(reader: JobReader, sources: Sequence[Source], since: int, span: int) -> None:
    """Polls the queues, to read new jobs before they are removed. Ctrl-C ends only the watch."""
    server, began = reader.server, time.monotonic()
    with suppress(KeyboardInterrupt), server.showing(span // 1000, "seconds watched") as advance:
        shown = 0
        while (elapsed := time.monotonic() - began) < span / 1000:
            for source in sources:
                added = [e.job for e in _read_events(server, source, since) if e.kind == "added"]
                _read_jobs(reader, source, dict.fromkeys(added[-PAGE:], "waiting"))
            advance(int(elapsed) - shown)
            shown = int(elapsed)
            time.sleep(_SECONDS_BETWEEN_POLLS)


def _read_events(server: LiveServer, source: Source, since: int) -> list[StreamEvent]:
    """Adds the events that are new, and returns them."""
    base, last = source.queue.base, source.events[-1].id if source.events else None
    recent = takewhile(lambda event: event.time >= since, newest_first(server, base, last))
    new = list(islice(recent, _MOST_EVENTS))[::-1]
    if last and new and not server.ask("XRANGE", base + "events", last, last):
        source.events.clear()  # the stream was trimmed past them, so there is a hole
        source.missed_events = True
    source.events += new
    if new and not source.has_limiter:
        source.has_limiter = bool(server.ask("EXISTS", base + "limiter"))
    return new


def _kept_ids(server: LiveServer, source: Source, window: Window) -> dict[str, str]:
    """Maps the ids of the unfinished jobs, and of those that finished last, to their states."""
    queue, since = source.queue, window.since
    parents = server.ask("ZRANGE", queue.base + "waiting-children", -PAGE, -1)
    states = dict.fromkeys([*queue.next_ids(PAGE), *queue.seen.active, *parents], "waiting")
    for state in FINISHED:
        key = queue.base + state
        newest = "+inf"
        if window.until is not None:
            after = "WITHSCORES", "LIMIT", _MOST_JOBS_AFTER_THE_WINDOW, 1
            if last := server.ask("ZRANGEBYSCORE", key, window.until, "+inf", *after):
                newest = last[1]
                source.read_to = min(int(float(newest)), source.read_to or server.now())
        count = server.ask("ZCOUNT", key, since, newest)
        most = _MOST_JOBS_IN_A_STATE
        if window.until is not None:
            most += server.ask("ZCOUNT", key, window.until, newest)
        scores: dict[str, int] = {}
        ties = 0
        # Pages go by score, since ranks shift as jobs finish and are trimmed.
        while len(scores) < min(count, most):
            page = server.ask(
                "ZREVRANGEBYSCORE", key, newest, since, "WITHSCORES", "LIMIT", ties, PAGE
            )
            if not page:
                break
            scores.update(zip(page[::2], (int(float(s)) for s in page[1::2]), strict=True))
            ties = page[1::2].count(page[-1]) + (ties if page[-1] == newest else 0)
            newest = page[-1]
        states |= dict.fromkeys(scores, state)
        if scores:
            source.kept_from[state] = min(scores.values())
        if state == "completed" and count > len(scores) > 0:
            source.older = _count_older(server, key, since, source.kept_from[state])
    return states


def _count_older(server: LiveServer, key: str, since: int, end: int) -> list[tuple[int, int]]:
    """Counts the completed jobs before `end` in slices of time, without reading them."""
    first = server.ask("ZRANGEBYSCORE", key, since, "+inf", "WITHSCORES", "LIMIT", 0, 1)
    start = int(float(first[1])) if first else end
    edges = [
        start + (end - start) * n // _SLICES_OF_OLDER_JOBS for n in range(_SLICES_OF_OLDER_JOBS)
    ]
    slices = list(pairwise([*edges, end]))
    counts = server.ask_all(("ZCOUNT", key, low, f"({high}") for low, high in slices)
    return [((low + high) // 2, n) for (low, high), n in zip(slices, counts, strict=True) if n]


def _read_jobs(reader: JobReader, source: Source, states: dict[str, str]) -> None:
    jobs = [LiveJob(source.queue, job_id, state) for job_id, state in states.items()]
    reader.read_fields(jobs)
    source.jobs.update((job.id, job) for job in jobs if job.state != "removed")
