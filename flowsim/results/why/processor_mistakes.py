"""Mistakes in how a processor moves its own job, and tells the worker that it has."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from flowsim.record.format import (
    ENDED,
    FINISHED,
    STALLED_CHECK,
    BlockRow,
    LeftTimerRow,
    RefusalRow,
    SignalRow,
)
from flowsim.results.history import Transition
from flowsim.results.why.evidence import LOCK_MISMATCH, PENDING_CHILDREN, Evidence
from flowsim.results.why.findings import Advice, Findings
from flowsim.results.why.wording import quoted, sentences
from flowsim.support.times import readable


class _Move(NamedTuple):
    method: str
    error: str  # what the processor must throw next


_MOVES = {
    "moveToWaitingChildren": _Move("moveToWaitingChildren", "WaitingChildrenError"),
    "moveToDelayed": _Move("moveToDelayed", "DelayedError"),
    "moveJobFromActiveToWait": _Move("moveToWait", "WaitingError"),
}
_METHODS = {move.error: move.method for move in _MOVES.values()}
_FINISHING_SCRIPTS = ("moveToFinished", "retryJob", "moveToDelayed")
_RETRYING_SCRIPTS = ("reprocessJob", "moveJobsToWait")
_NO_LONGER_HELD = (-1, -2, -3)  # the job is gone, has no lock, or is not active
_LEAVE_FINISHING = (
    "Leave finishing to the worker. Have the processor return a value to complete the job, and"
    " throw an error to fail it."
)
# Rows of different tables at one instant are taken in this order.
_CHANGED, _SIGNALLED, _REFUSED = range(3)


def find_processor_mistakes(findings: Findings) -> None:
    _finishes_by_hand(findings)
    _unpaired_moves(findings)
    _delays_in_the_past(findings)
    _early_returns(findings)
    _work_not_awaited(findings)


def _work_not_awaited(findings: Findings) -> None:
    run = findings.run

    def describe(row: LeftTimerRow) -> Advice:
        return (
            f"The processor of {run.name(row.job)} returned at {readable(row.time)} without waiting"
            f" for anything, and left a timer of {readable(row.delay)} running. BullMQ does not"
            " count such work against concurrency, and does not see it fail.",
            "If the timer is part of the job's work, await that work or return its promise. If it"
            " is a timeout, clear it.",
        )

    for row in run.record.left_timers:
        group = run.jobs[row.job].queue_key
        findings.add("work-not-awaited", group, row.job, partial(describe, row))


def _finishes_by_hand(findings: Findings) -> None:
    """Finds attempts that a call completed or failed while their processors were running."""
    run = findings.run

    def describe(end: Transition) -> Advice:
        how = "moveToCompleted"
        if end.state != "completed":
            how = f"moveToFailed, with {quoted(end.reason)},"
        return (
            f"{run.name(end.job)} was given to {how} at {readable(end.time)}, while its processor"
            " was still running. BullMQ then refused the worker's own attempt to finish it.",
            _LEAVE_FINISHING,
        )

    refused_at = {row.job: row.time for row in run.record.refusals if row.code in _NO_LONGER_HELD}
    for job in sorted({row.job for row in run.record.outlasted} & refused_at.keys()):
        for position in run.history.positions[job]:
            end = run.history.transition(position)
            is_finish = end.state in FINISHED or end.reason is not None
            if end.before != "active" or end.script not in _FINISHING_SCRIPTS or not is_finish:
                continue
            if run.is_upset_by_redis(job, end.time):
                break
            if (job, end.attempt) in run.outlasted and end.time <= refused_at[job]:
                queue = run.jobs[job].queue_key
                finding = findings.add("finished-by-hand", queue, job, partial(describe, end))
                if end.state == "failed" and position == run.history.last_finish(job):
                    findings.first_mistakes.setdefault(job, finding)


def _unpaired_moves(findings: Findings) -> None:
    """Pairs each move by a processor with the error that must follow it."""
    for job, steps in _steps_by_job(findings.run).items():
        moves: list[tuple[int, _Move]] = []  # those that no error has followed yet
        explained = False
        for time, _, what in sorted(steps, key=lambda step: step[:2]):
            if what is None:
                explained = True  # the job was taken from its worker, which accounts for refusals
                moves.clear()
            elif isinstance(what, _Move):
                moves.append((time, what))
            elif isinstance(what, SignalRow):
                if moves:
                    moves.pop()
                else:
                    findings.unmoved.append(what)
            elif isinstance(what, RefusalRow):
                if moves and what.script in _FINISHING_SCRIPTS:
                    _note_missing_error(findings, job, *moves.pop())
                    explained = True
                elif not explained:
                    explained = _note_refusal(findings, what)


def _steps_by_job(run: Evidence) -> dict[int, list[tuple[int, int, object]]]:
    """The moves, errors, refused calls and stalls of each job that has an error or a refusal."""
    steps: dict[int, list[tuple[int, int, object]]] = defaultdict(list)
    for signal in run.record.signals:
        if signal.signal in _METHODS and not run.is_upset_by_redis(signal.job, signal.time):
            steps[signal.job].append((signal.time, _SIGNALLED, signal))
    for refusal in run.record.refusals:
        is_move = refusal.script in _FINISHING_SCRIPTS or refusal.script in _MOVES
        if is_move and not run.is_upset_by_redis(refusal.job, refusal.time):
            steps[refusal.job].append((refusal.time, _REFUSED, refusal))
    for job, own in steps.items():
        own += _ways_out_of_active(run, job)
    return steps


def _ways_out_of_active(run: Evidence, job: int) -> Iterator[tuple[int, int, object]]:
    """Each move by the processor, and None for each time that the job was taken from it."""
    for time, _, before, state, _, _, reason, script in run.history.changes(job):
        if before != "active":
            continue
        by_action = script == "moveToDelayed" and time in run.delays_by_actions
        if script == STALLED_CHECK or state == "removed" or by_action:
            yield time, _CHANGED, None
        elif script in _MOVES and reason is None and state not in ENDED:
            # The worker itself puts a job back after a RateLimitError, with the same script.
            is_workers = (run.jobs[job].queue_key, time) in run.rate_limit_starts
            if not (is_workers and script == "moveJobFromActiveToWait"):
                yield time, _CHANGED, _MOVES[script]


def _note_missing_error(findings: Findings, job: int, time: int, move: _Move) -> None:
    run = findings.run

    def describe() -> Advice:
        when = (
            "when it returns true" if move.method == "moveToWaitingChildren" else "right after it"
        )
        remedy = (
            f"Await {move.method}, and throw {move.error} {when}. Let no catch block swallow that."
        )
        if not run.version.has(move.error):
            remedy = "Call moveToDelayed in its place, and throw DelayedError right after it."
        return (
            f"{move.method} was called on {run.name(job)} at {readable(time)}, but its processor"
            " did not throw the error that tells the worker so. The worker then tried to finish a"
            " job that it no longer held, and BullMQ refused.",
            remedy,
        )

    findings.add("moved-without-error", (run.jobs[job].queue_key, move), job, describe)


def describe_unmoved(run: Evidence, signal: SignalRow, consequence: str) -> Advice:
    method = _METHODS[signal.signal]
    remedy = f"Await {method} with the processor's token before you throw {signal.signal}."
    if method == "moveToWaitingChildren":
        remedy = (
            "Throw WaitingChildrenError only when moveToWaitingChildren has returned true. It"
            " returns false when no child is pending, and the processor should then carry on."
        )
    return (
        f"The processor of {run.name(signal.job)} threw {signal.signal} at {readable(signal.time)},"
        f" but {method} had not moved the job, so the worker left it active. {consequence}",
        remedy,
    )


def _note_refusal(findings: Findings, refusal: RefusalRow) -> bool:
    """Notes the mistake, if any, behind a refusal that follows no stall and no move."""
    run, job = findings.run, refusal.job
    row, change = run.jobs[job], run.change_at(job, refusal.time)
    # After a stall, the first worker's old token causes a mismatch through no mistake.
    is_first_start = change is not None and change.attempt == 1 and not run.record.reuses
    if refusal.code == LOCK_MISMATCH[0] and (refusal.script in _MOVES or is_first_start):
        method, remedy = "moveToCompleted or moveToFailed", _LEAVE_FINISHING
        if refusal.script in _MOVES:
            method = _MOVES[refusal.script].method
            remedy = f"Pass {method} the token that the processor gets as its second argument."
        advice = (
            f"{method} was called on {run.name(job)} at {readable(refusal.time)} with a token that"
            ' is not the one that holds its lock, so BullMQ refused ("Lock mismatch").',
            remedy,
        )
        finding = findings.add("wrong-token", (row.queue_key, method), job, lambda: advice)
        if run.failed_on_refusal(job, LOCK_MISMATCH):
            findings.first_mistakes.setdefault(job, finding)
        return True
    if change is None or change.state not in ENDED or change.script != "moveToFinished":
        return False
    has_returned = row.last_finish == "completed" and (job, change.attempt) not in run.outlasted
    if refusal.script in _MOVES and has_returned:
        method, error = _MOVES[refusal.script]
        advice = (
            f"{method} was called on {run.name(job)} at {readable(refusal.time)}, after its"
            " processor had returned and the job had completed, so BullMQ refused.",
            sentences(
                f"Await {method} inside the processor.",
                f"If it moves the job, throw {error}." if run.version.has(error) else "",
            ),
        )
        findings.add("move-not-awaited", (row.queue_key, method), job, lambda: advice)
        return True
    return False


def _delays_in_the_past(findings: Findings) -> None:
    run = findings.run

    def describe(job: int, time: int) -> Advice:
        return (
            f"moveToDelayed was called on {run.name(job)} at {readable(time)} with a time that was"
            " not in the future, so the job was due again at once.",
            "moveToDelayed takes a timestamp in milliseconds, not a duration. Pass the current"
            " time plus the delay.",
        )

    undelayed = {(time, job) for time, job, due in run.record.delays if due <= time}
    if not undelayed:
        return
    for time, job, before, _, _, _, reason, script in run.record.transitions:
        by_processor = script == "moveToDelayed" and before == "active" and reason is None
        if by_processor and (time, job) in undelayed and time not in run.delays_by_actions:
            queue = run.jobs[job].queue_key
            findings.add("delay-in-the-past", queue, job, partial(describe, job, time))


def _early_returns(findings: Findings) -> None:
    """Parents that returned while a child was pending, which BullMQ refuses."""
    run = findings.run
    explained = findings.jobs_with("moved-without-error") | findings.first_mistakes.keys()
    for block in {block.job: block for block in run.record.blocks}.values():
        if block.job in explained or run.is_upset_by_redis(block.job, block.time):
            continue
        job = run.jobs[block.job]
        if block.job not in findings.early_returns:
            why = _why_started_early(run, block)
            describe = partial(_describe_early_return, run, block, why)
            finding = findings.add("pending-sibling", (job.queue_key, why), block.job, describe)
            findings.early_returns[block.job] = finding
            if len(finding.jobs) == 1:
                finding.involved += [child for child, _ in block.pending[:3]]
        if job.state in ENDED and run.failed_on_refusal(block.job, PENDING_CHILDREN):
            findings.first_mistakes[block.job] = findings.early_returns[block.job]


def _why_started_early(run: Evidence, block: BlockRow) -> str:
    """Why a parent was running while a child was pending, if the record shows it."""
    history = run.history
    for child in history.forest.children.get(block.job, ()):
        if run.jobs[child].policy == "continueParentOnFailure" and any(
            row.state == "failed" and row.time <= block.time for row in history.changes(child)
        ):
            return "continued"
    earlier = [row for row in history.changes(block.job) if row.time <= block.time]
    if any(row.script in _RETRYING_SCRIPTS for row in earlier):
        return "retried"
    first_start = min((row.time for row in earlier if row.state == "active"), default=0)
    adds = (
        row for child, _ in block.pending for row in history.changes(child) if row.before is None
    )
    return "added" if any(row.time >= first_start for row in adds) else "unknown"


def _describe_early_return(run: Evidence, block: BlockRow, why: str) -> Advice:
    first = sorted(block.pending, key=lambda child: child[1] != "active")[:3]
    children = [f"{run.name(child)} was still {state}" for child, state in first]
    if more := len(block.pending) + block.unlisted - len(first):
        children.append(f"{more:,} more were pending")
    message = (
        f"{run.name(block.job)} returned at {readable(block.time)} while {' and '.join(children)},"
        f" so BullMQ refused to complete it ({quoted('has pending dependencies')})."
    )
    if why == "retried":
        return (
            f"{message} It had been retried before its children were done.",
            "Retry the child first, and wait until it has completed before you retry the parent.",
        )
    wait = (
        "Before the parent returns, call moveToWaitingChildren, and throw WaitingChildrenError if"
        " it returns true. The parent starts again when its children are done"
    )
    if why == "unknown":
        return message, f"{wait}."
    if why == "added":
        return message, f"{wait}, so note in its data that it has already added them."
    spared = run.version.has("removeUnprocessedChildren") and any(s == "active" for _, s in first)
    return (
        f"{message} continueParentOnFailure had started it as soon as one child failed.",
        sentences(
            f"{wait}.", "removeUnprocessedChildren spares active children." if spared else ""
        ),
    )
