"""What was seen around a symptom whose cause the record does not show."""

from flowsim.results.why.evidence import Evidence
from flowsim.results.why.wording import at_place, quoted, sentences
from flowsim.support.markup import clipped
from flowsim.support.times import readable


def cause_unknown(run: Evidence, host: str, queue_key: str | None, start: int, end: float) -> str:
    """Says that the cause is unknown, and what happened to a host between two times."""
    seen = [
        _outages(run, start, end),
        _blocks(run, host, start, end),
        _cut_connection(run, host, queue_key, start, end),
        _last_error(run, host, queue_key, start, end),
    ]
    listing = "; ".join(filter(None, seen))
    return sentences("The cause is unknown.", f"Seen meanwhile: {listing}." if listing else "")


def _outages(run: Evidence, start: int, end: float) -> str:
    outages = [row for row in run.outages if row.time <= end and (row.until or 0) >= start]
    if not outages:
        return ""
    first = outages[0]
    span = f"from {readable(first.time)} to {readable(first.until or 0)}"
    if len(outages) > 1:
        return f"{len(outages):,} outages of Redis, the first {span}"
    return f"an outage of Redis {span}"


def _blocks(run: Evidence, host: str, start: int, end: float) -> str:
    blocks = [row for row in run.blocked_spans[host] if row.start <= end and row.end >= start]
    if not blocks:
        return ""
    longest = max(blocks, key=lambda row: row.end - row.start)
    return (
        f"the event loop of '{clipped(host)}' was blocked{at_place(longest.place)} for"
        f" {readable(longest.end - longest.start)} from {readable(longest.start)}"
    )


def _cut_connection(run: Evidence, host: str, queue_key: str | None, start: int, end: float) -> str:
    waited_on = [
        row
        for row in run.record.connections
        if row.host == host and queue_key is not None and row.blocks_on == queue_key
    ]
    last = waited_on[-1] if waited_on else None
    if last is None or not last.was_cut or not start <= (last.closed_at or 0) <= end:
        return ""
    return (
        f"the connection on which it waited for jobs was cut at {readable(last.closed_at or 0)},"
        " and it has not waited on another"
    )


def _last_error(run: Evidence, host: str, queue_key: str | None, start: int, end: float) -> str:
    events = run.worker_events.get((host, queue_key or ""), [])
    errors = [row for row in events if row.event == "error" and start <= row.time <= end]
    if not errors:
        return ""
    same = [row.time for row in errors if row.error == errors[-1].error]
    when = f"at {readable(same[0])}"
    if len(same) > 1:
        when = f"more than once, from {readable(same[0])} to {readable(same[-1])}"
    return f"the worker emitted the error {quoted(errors[-1].error)} {when}"
