"""The summary that `flowsim run` prints. Its length is bounded, however large the run."""

from collections import Counter
from collections.abc import Iterator, Sequence

import orjson

from flowsim.record.format import ENDED, EPOCH, CallRow, FaultRow, JobRow, Record
from flowsim.results.folding import Group, fold
from flowsim.results.history import History, label
from flowsim.support.markup import clipped, printable, shortened
from flowsim.support.times import readable, start_text

_MOST_TREE_LINES = 60
_MOST_CALLS = 12
_MOST_FINDINGS = 5


def tally(states: Counter[str]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in states.most_common())


def headline(record: Record) -> str:
    states = tally(Counter(job.state for job in record.jobs)) or "no jobs"
    return f"{record.outcome} at {readable(record.end_time)} ({states})"


def outside_note(record: Record) -> list[str]:
    """Lines about what else decided the run, besides its scenario and seed."""
    lines = [] if record.start == EPOCH else [f"The clock started at {start_text(record.start)}."]
    sentences = [
        (record.outside, "The result depended on {}, outside the simulation"),
        (record.slowed_by, "The clock was slowed to real time by {}"),
        (record.raced, "The run could have changed with the order in which real work ended ({})"),
    ]
    return lines + [
        f"{sentence.format(clipped(', '.join(things), 200))}, so it may not repeat."
        for things, sentence in sentences
        if things
    ]


def summary(history: History, findings: Sequence[str], unmet: Sequence[str]) -> str:
    record = history.record
    lines = list(_tree_lines(history))
    acts: list[CallRow | FaultRow] = [*record.faults, *record.calls]
    acts.sort(key=lambda row: row.time)
    if acts:
        lines += ["", *map(_act_line, acts[:_MOST_CALLS])]
        if len(acts) > _MOST_CALLS:
            lines.append(f"… and {len(acts) - _MOST_CALLS:,} more calls and faults")
    lines += ["", f"Outcome: {headline(record)}"]
    if record.stop_reason:
        lines.append(printable(record.stop_reason))
    lines += outside_note(record)
    lines += [f"- {finding}" for finding in findings[:_MOST_FINDINGS]]
    if len(findings) > _MOST_FINDINGS:
        lines.append(f"- and {len(findings) - _MOST_FINDINGS:,} more findings; see `explain`")
    lines += [f"Not as expected: {printable(each)}" for each in unmet]
    return "\n".join(lines).lstrip("\n")


def _act_line(row: CallRow | FaultRow) -> str:
    if isinstance(row, FaultRow):
        until = "" if row.until is None else f", until {readable(row.until)}"
        return f"{readable(row.time)}: {row.fault} of {clipped(row.target)}{until}"
    answer = f"error: {row.error}" if row.error is not None else orjson.dumps(row.result).decode()
    return f"{readable(row.time)}: {clipped(row.target)}.{row.call}() → {clipped(answer)}"


def _tree_lines(history: History) -> Iterator[str]:
    since = {job: time for time, job, *_ in history.record.transitions}
    rows = fold(history, _MOST_TREE_LINES)
    last_children = {id(row.below[-1]) for row in rows if row.below}
    guides: list[str] = []  # what each ancestor adds to the left of a line
    for row in rows:
        is_last = id(row) in last_children
        del guides[row.depth :]
        branch = "" if not row.depth else "└─ " if is_last else "├─ "
        jobs = [history.jobs[index] for index in row.jobs]
        words = _job_line(jobs[0], since[row.jobs[0]]) if len(jobs) == 1 else _group_line(row, jobs)
        yield "".join(guides) + branch + words
        guides.append("" if not row.depth else "   " if is_last else "│  ")


def _group_line(row: Group, jobs: list[JobRow]) -> str:
    queues = {job.queue for job in jobs}
    queue = clipped(jobs[0].queue) if len(queues) == 1 else f"{len(queues):,} queues"
    states = Counter(job.state for job in jobs)
    line = f"{row.label} [{queue}]  {tally(states)}"
    if setbacks := row.setbacks - states:  # without the failures that are counted already
        line += f" ({tally(setbacks)})"
    failed = next((job for job in jobs if job.last_finish == "failed"), None)
    return f"{line}, such as: {shortened(failed.failed_reason or '', 100)}" if failed else line


def _job_line(job: JobRow, since: int) -> str:
    state = job.state
    if state == "removed" and job.last_finish:
        state = f"{job.last_finish}, then removed"
    line = f"{label(job)} [{clipped(job.queue)}]  {state}"
    line += f" {'at' if job.state in ENDED else 'since'} {readable(since)}"
    if job.attempts_made > 1:
        line += f" after {job.attempts_made:,} attempts"
    if job.return_json not in (None, "null"):
        return f"{line} → {clipped(job.return_json or '')}"
    if job.failed_reason is not None and job.last_finish != "completed":
        return f"{line}: {shortened(job.failed_reason, 100)}"
    return line
