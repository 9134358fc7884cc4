"""The message of the AssertionError that a failed test shows."""

from collections.abc import Collection, Iterable, Sequence

from flowsim.record.format import Record, TransitionRow
from flowsim.results.history import label
from flowsim.results.why.explanation import Explanation
from flowsim.support.markup import clipped, printable, shortened, text_table

_MOST_LINES = 20


def timeline_text(record: Record, rows: Iterable[TransitionRow]) -> str:
    lines = [
        [
            str(time),
            label(record.jobs[job]),
            state,
            clipped(worker or ""),
            shortened(reason or "", 100),
        ]
        for time, job, _, state, worker, _, reason, _ in rows
    ]
    return text_table(["ms", "job", "becomes", "worker", "reason"], lines)


def failure_text(
    record: Record, explanation: Explanation, unmet: Sequence[str], jobs: Collection[int]
) -> str:
    """The unmet expectations, the findings, and the timeline of `jobs` and of those they name."""
    relevant = {*jobs, *(job for finding in explanation.found[:5] for job in finding.involved)}
    rows = [row for row in record.transitions if not relevant or row[1] in relevant]
    scope = "of the jobs involved" if relevant else "of all jobs"
    if len(rows) > _MOST_LINES:
        scope += f", last {_MOST_LINES} of {len(rows):,} changes"
    parts = [
        "\n".join(f"Not as expected: {printable(line)}" for line in unmet[:_MOST_LINES]),
        repr(explanation),
        f"Timeline {scope}:\n{timeline_text(record, rows[-_MOST_LINES:])}",
    ]
    return "\n\n".join(filter(None, parts))
