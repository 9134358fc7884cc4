"""Work that was done twice, or done in vain."""

from flowsim.results.history import History
from flowsim.results.why.evidence import PENDING_CHILDREN, Evidence
from flowsim.results.why.findings import Advice, Findings
from flowsim.support.times import readable


def repeated_jobs(history: History) -> dict[int, int]:
    """The jobs whose processor ran again after a stall, with the time of the first stall."""
    if not history.has_stalls:
        return {}
    imposed = {row.position for row in history.record.imposed_failures}
    uncalled = set(history.record.uncalled)
    # A job that is fetched with getNextJob is never passed to a processor, and still runs. So a
    # start is a repeat only of a stalled one that was handled in the same way.
    stalls, repeated = dict[tuple[int, bool], int](), dict[int, int]()
    for stint in history.interrupted_stints:
        kind = stint.job, (stint.job, stint.attempt) in uncalled
        if kind in stalls and (stint.stalled or stint.position not in imposed):
            repeated.setdefault(stint.job, stalls[kind])
        if stint.stalled:
            stalls.setdefault(kind, stint.end)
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
    # Two kinds of job are excused: one that was retried by hand was meant to run, and one that
    # threw UnrecoverableError already does what the remedy says.
    retried = {row.job for row in history.where("before", "failed") if row.state != "removed"}
    jobs = {job for job, root in enumerate(history.forest.root) if root in failed_at}
    excused = retried | run.unrecoverable
    imposed = {row.position for row in run.record.imposed_failures}
    late = []
    for stint in history.stints_of(jobs):
        root = history.forest.root[stint.job]
        if stint.position > failed_at[root] and stint.job not in excused:
            if not stint.stalled and stint.position in imposed:
                continue  # BullMQ failed it without running it
            time, _, before, *_ = run.record.transitions[failed_at[root]]
            # Older versions fail a parent in its child's own script, just ahead of the child.
            is_over = stint.position < len(run.record.transitions)
            ending = history.transition(stint.position).state if is_over else None
            if (before, ending, stint.end) != ("waiting-children", "failed", time):
                late.append((stint, root, time))

    def describe() -> Advice:
        first, root, failure = late[0]
        total = sum(stint.end - max(stint.start, failure) for stint, _, failure in late)
        cost = f", which wasted {readable(total)} in all" if total else ""
        remedy = (
            "A failure cancels nothing. Have children check their parent's state as they work, and"
            " throw UnrecoverableError once it has failed."
        )
        started_late = any(stint.start > failure for stint, _, failure in late)
        if started_late and run.version.has("removeUnprocessedChildren"):
            remedy += (
                " In Node, calling removeUnprocessedChildren on the failed parent removes those"
                " that have not started."
            )
        return (
            f"{run.name(first.job)} ran on after {run.name(root)} had failed at"
            f" {readable(failure)}{cost}.",
            remedy,
        )

    for stint, *_ in late:
        findings.add("work-after-failure", None, stint.job, describe)


def _left_its_own_children(run: Evidence, root: int) -> bool:
    """Whether the root failed only because it returned before its children had finished."""
    children = (run.jobs[child] for child in run.history.forest.children.get(root, ()))
    return run.failed_on_refusal(root, PENDING_CHILDREN) and all(
        c.state != "failed" for c in children
    )
