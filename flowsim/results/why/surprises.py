"""Things that BullMQ did without a word, and that few people expect."""

from functools import partial

from flowsim.markup import clipped
from flowsim.record import BlockRow, DropRow
from flowsim.results.history import History
from flowsim.results.why.findings import Finding, Findings
from flowsim.times import readable

_CLEARING_CALLS = {"cleanJobsInSet": "clean", "drain": "drain", "obliterate": "obliterate"}
# What a worker fails a job with in place of running it.
_NOT_RUN = ("child ", "job stalled more than", "job started more than")


def find_surprises(history: History, findings: Findings) -> None:
    for block in history.record.blocks:
        note_block(history, findings, block)
    for find in (_releases, _drops, _stalls, _work_after_failure, _leftovers):
        find(history, findings)


def note_block(history: History, findings: Findings, block: BlockRow) -> Finding:
    def message() -> str:
        first = sorted(block.pending, key=lambda child: child[1] != "active")[:3]
        children = [f"{history.name(child)} was still {state}" for child, state in first]
        if len(block.pending) > len(first):
            children.append(f"{len(block.pending) - len(first):,} more were pending")
        return (
            f"{history.name(block.job)} returned at {readable(block.time)} while"
            f" {' and '.join(children)}, so BullMQ refused to complete it"
            ' ("has pending dependencies").'
        )

    finding = findings.add("pending-sibling", history.jobs[block.job].queue_key, block.job, message)
    if len(finding.jobs) == 1:
        finding.involved += [child for child, _ in block.pending[:3]]
    return finding


def _releases(history: History, findings: Findings) -> None:
    jobs, name = history.jobs, history.name

    def removed(child: int, parent: int) -> str:
        return (
            f"{name(child)} failed, but removeOnFail removed it, so {name(parent)} went on as if"
            " nothing had failed."
        )

    def cleared(parent: int, call: str, state: str) -> str:
        fate = "deleted it too" if state == "removed" else "released it as if they had completed"
        return f"{call} removed the last children of {name(parent)}, and BullMQ {fate}."

    unnoticed: dict[int, list[int]] = {}
    for _, job, before, state, _, _, _, script in history.record.transitions:
        parent = jobs[job].parent
        if before == "failed" and script == "moveToFinished":
            if parent is not None and not jobs[job].policy:
                unnoticed.setdefault(parent, []).append(job)
        elif before == "waiting-children" and script in _CLEARING_CALLS:
            call = _CLEARING_CALLS[script]
            if state != "removed" or call != "obliterate":
                message = partial(cleared, job, call, state)
                findings.add("cleared-children", (call, state), job, message)
    for parent, children in unnoticed.items():
        if jobs[parent].state != "waiting-children":
            for child in children:
                message = partial(removed, child, parent)
                findings.add("removed-on-fail", jobs[child].queue_key, child, message)


def _drops(history: History, findings: Findings) -> None:
    def message(drop: DropRow) -> str:
        existing = "" if drop.existing is None else history.name(drop.existing)
        why = {
            "duplicate": "a job with that id existed, and kept its own data and options",
            "deduplicated": f"{existing} held its deduplication id",
            "other-parent": "a job with that id belonged to another parent",
            "missing-parent": "its parent did not exist",
        }[drop.cause]
        return f"Adding '{clipped(drop.id)}' at {readable(drop.time)} made no job: {why}."

    ids = {job.id for job in history.jobs} if history.record.drops else set()
    for number, drop in enumerate(history.record.drops):
        if drop.cause == "deduplicated" and drop.id in ids:
            continue  # keepLastIfActive added it later
        is_a_cause = (
            drop.cause == "other-parent"
            and history.record.pending.get(-1 if drop.parent is None else drop.parent) == []
        )
        if not is_a_cause:
            findings.add("dropped-add", drop.cause, ("drop", number), partial(message, drop))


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


def _stalls(history: History, findings: Findings) -> None:
    def message(job: int, time: int) -> str:
        return f"{history.name(job)} stalled at {readable(time)}, and ran again from the start."

    for job, time in repeated_jobs(history).items():
        findings.add("ran-twice", history.jobs[job].queue_key, job, partial(message, job, time))


def _work_after_failure(history: History, findings: Findings) -> None:
    failed_at = {
        root: position
        for root in history.forest.roots
        if history.jobs[root].last_finish == "failed"
        and history.jobs[root].state in ("failed", "removed")
        and (position := history.last_finish(root)) is not None
    }
    if not failed_at:
        return
    late = []
    for stint in history.stints:
        root = history.forest.root[stint.job]
        if root in failed_at and stint.position > failed_at[root]:
            failure = history.record.transitions[failed_at[root]][0]
            late.append((stint.job, root, failure, stint.end - max(stint.start, failure)))

    def message() -> str:
        job, root, failure, _ = late[0]
        total = sum(time for *_, time in late)
        cost = f", which wasted {readable(total)} in all" if total else ""
        return (
            f"{history.name(job)} ran on after {history.name(root)} had failed at"
            f" {readable(failure)}{cost}."
        )

    for job, *_ in late:
        findings.add("work-after-failure", None, job, message)


def _leftovers(history: History, findings: Findings) -> None:
    keys = history.record.orphans_keys

    def message(job: int) -> str:
        total = sum(keys.values())
        return (
            f"{history.name(history.forest.root[job])} was removed, but {history.name(job)} is"
            f" still in Redis; {total:,} {'key is' if total == 1 else 'keys are'} left in all."
        )

    for job in keys:
        findings.add("leftovers", None, job, partial(message, job))
