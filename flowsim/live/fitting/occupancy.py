"""When a queue's slots were in use, whether or not anything else is known of the jobs in them."""

from collections.abc import Iterable, Sequence

from flowsim.live.events import ENDS_OF_A_RUN
from flowsim.live.fitting.past_jobs import PastJob
from flowsim.live.fitting.sources import Source

Span = tuple[int, int]


def spans_in_stream(source: Source) -> list[Span]:
    """The runs in the event stream. One that began earlier is counted from the first event."""
    look, spans = source.queue.seen, []
    first = source.events[0].time if source.events else look.time
    started: dict[str, int] = {}
    known = set()
    for event in source.events:
        if event.kind == "active":
            started[event.job] = event.time
        elif event.kind in ENDS_OF_A_RUN and event.job in started:
            spans.append((started.pop(event.job), event.time))
        elif event.kind in ("completed", "failed") and event.job not in known:
            # Some versions fail a parent for its child without running it.
            spans += [] if event.blames_child else [(first, event.time)]
        if event.kind != "progress":
            known.add(event.job)
    return spans + _running(source)


def busy_slots(
    source: Source, jobs: Sequence[PastJob], start: int, end: int
) -> tuple[Span, float] | None:
    """The part of a period in which every run is known, and the mean slots in use then."""
    if source.events_from is not None and source.events_from < end:
        start, spans = max(start, source.events_from), spans_in_stream(source)
    elif "completed" in source.kept_from:
        start, spans = max(start, source.kept_from["completed"]), _running(source)
        for job in jobs:
            # A hash times only the last attempt, so earlier ones are taken to be like it.
            repeats = job.live.attempts_made if job.live and job.position is None else 1
            spans += [(a.start, a.end) for a in job.attempts for _ in range(max(repeats, 1))]
    else:
        return None
    return ((start, end), time_within(spans, start, end) / (end - start)) if start < end else None


def time_within(spans: Iterable[Span], start: int, end: float) -> float:
    return sum(max(min(last, end) - max(first, start), 0) for first, last in spans)


def _running(source: Source) -> list[Span]:
    return [(start, source.queue.seen.time) for start in source.running.values()]
