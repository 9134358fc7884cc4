"""A run in words, in a bounded number of lines."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

import orjson

from flowsim.markup import clipped, printable
from flowsim.record import ENDED, CallRow, FaultRow, Record
from flowsim.results.history import History, label
from flowsim.times import readable

_MOST_TREE_LINES = 60
_MOST_SIBLINGS = 10
_MOST_LEVELS = 12
_MOST_CALLS = 12
_MOST_FINDINGS = 5


def tally(states: Counter[str]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in states.most_common())


def headline(record: Record) -> str:
    states = tally(Counter(job.state for job in record.jobs)) or "no jobs"
    return f"{record.outcome} at {readable(record.end_time)} ({states})"


def summary(history: History, findings: Sequence[str], unmet: Sequence[str]) -> str:
    record = history.record
    lines = list(islice(_Tree(history).lines(), _MOST_TREE_LINES + 1))
    if len(lines) > _MOST_TREE_LINES:
        lines[-1] = "… and more; the jobs table has them all"
    acts: list[CallRow | FaultRow] = [*record.faults, *record.calls]
    acts.sort(key=lambda row: row.time)
    if acts:
        lines += ["", *map(_act_line, acts[:_MOST_CALLS])]
        if len(acts) > _MOST_CALLS:
            lines.append(f"… and {len(acts) - _MOST_CALLS:,} more calls and faults")
    lines += ["", f"Outcome: {headline(record)}"]
    if record.stop_reason:
        lines.append(printable(record.stop_reason))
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


class _Tree:
    def __init__(self, history: History) -> None:
        self._jobs = history.jobs
        self._forest = history.forest
        self._since = {job: time for time, job, *_ in history.record.transitions}
        self._troubled = history.troubled

    def lines(self) -> Iterator[str]:
        return self._level(self._forest.roots, "", 0)

    def _level(self, siblings: list[int], indent: str, depth: int) -> Iterator[str]:
        shown, folded = siblings, []
        if depth == _MOST_LEVELS:
            shown, folded = [], siblings
        elif len(siblings) > _MOST_SIBLINGS:
            by_interest = sorted(siblings, key=self._dullness)
            shown, folded = sorted(by_interest[:5]), by_interest[5:]
        for index in shown:
            last = index == shown[-1] and not folded
            branch, below = ("", "") if not depth else ("└─ ", "   ") if last else ("├─ ", "│  ")
            yield indent + branch + self._describe(index)
            yield from self._level(self._forest.children.get(index, []), indent + below, depth + 1)
        if folded:
            everything = list(folded)
            for index in everything:  # grows as it goes
                everything += self._forest.children.get(index, ())
            states = tally(Counter(self._jobs[index].state for index in everything))
            yield f"{indent}{'└─ ' if depth else ''}… {len(everything):,} more: {states}"

    def _dullness(self, index: int) -> tuple[bool, bool]:
        return self._jobs[index].state != "failed", not self._troubled[index]

    def _describe(self, index: int) -> str:
        job = self._jobs[index]
        state = job.state
        if state == "removed" and job.last_finish:
            state = f"{job.last_finish}, then removed"
        ended = job.state in ENDED
        line = f"{label(job)} [{clipped(job.queue)}]  {state}"
        line += f" {'at' if ended else 'since'} {readable(self._since[index])}"
        if job.attempts_made > 1:
            line += f" after {job.attempts_made:,} attempts"
        if job.return_json not in (None, "null"):
            return f"{line} → {clipped(job.return_json or '')}"
        if job.failed_reason is not None and job.last_finish != "completed":
            return f"{line}: {clipped(job.failed_reason)}"
        return line
