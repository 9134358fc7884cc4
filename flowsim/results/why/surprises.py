"""Work that was done twice, or done in vain."""

from flowsim.results.history import History
from flowsim.results.why.findings import Advice, Findings
from flowsim.results.why.processors import failed_for_pending_children
from flowsim.results.why.run import Run
from flowsim.results.why.wording import sentences
from flowsim.support.times import readable

# What a worker fails a job with in place of running it.
_NOT_RUN = ("child ", "job stalled more than", "job started more than")


def repeated_jobs(history: History) -> dict[int, int]:
    """The jobs whose processor ran again after a stall, with the time of the first stall."""
    stalled, repeated = dict[int, int](), dict[int, int]()
    if any(event == "stalled" for _, _, event in history.record.events):
        for stint in history.stints:
            if stint.job in stalled and not (stint.reason or "").startswith(_NOT_RUN):
                repeated[stint.job] = stalled[stint.job]
            if stint.reason == "stalled":
                stalled.setdefault(stint.job, stint.end)
    return repeated


def find_work_after_failure(findings: Findings) -> None:
    run, history = findings.run, findings.run.history
    failed_at = {
        root: position
        for root in history.forest.roots
        if history.jobs[root].last_finish == "failed"
        and history.jobs[root].state in ("failed", "removed")
        and not _left_its_own_children(run, root)
        and (position := history.last_finish(root)) is not None
    }
    if not failed_at:
        return
    # A job that an operator retried was meant to run, and one that gave up did stop.
    retried = {
        row[1] for row in run.record.transitions if row[2] == "failed" and row[3] != "removed"
    }
    excused = retried | run.unrecoverable
    late = []
    for stint in history.stints:
        root = history.forest.root[stint.job]
        if root in failed_at and stint.position > failed_at[root] and stint.job not in excused:
            time, _, before, *_ = run.record.transitions[failed_at[root]]
            # Older versions fail a parent in its child's own script, just ahead of the child.
            is_over = stint.position < len(run.record.transitions)
            ending = run.record.transitions[stint.position][3] if is_over else None
            if (before, ending, stint.end) != ("waiting-children", "failed", time):
                late.append((stint, root, time))

    def describe() -> Advice:
        first, root, failure = late[0]
        total = sum(stint.end - max(stint.start, failure) for stint, _, failure in late)
        cost = f", which wasted {readable(total)} in all" if total else ""
        could_be_removed = any(stint.start > failure for stint, _, failure in late)
        return (
            f"{run.name(first.job)} ran on after {run.name(root)} had failed at"
            f" {readable(failure)}{cost}.",
            sentences(
                "A failure cancels nothing. Have children check their parent's state as they work,"
                " and throw UnrecoverableError once it has failed.",
                could_be_removed
                and run.version.has("removeUnprocessedChildren")
                and "In Node, calling removeUnprocessedChildren on the failed parent removes those"
                " that have not started.",
            ),
        )

    for stint, *_ in late:
        findings.add("work-after-failure", None, stint.job, describe)


def _left_its_own_children(run: Run, root: int) -> bool:
    """Whether it failed only by not waiting for its children, which were meant to run."""
    children = (run.jobs[child] for child in run.history.forest.children.get(root, ()))
    return failed_for_pending_children(run, root) and all(c.state != "failed" for c in children)
