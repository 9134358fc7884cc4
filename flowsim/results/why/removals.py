"""What removing jobs did to their flows, and what was not removed."""

from collections import defaultdict
from functools import partial

from flowsim.record.format import ENDED, FINISHED
from flowsim.results.history import Transition
from flowsim.results.why.evidence import Evidence
from flowsim.results.why.findings import Advice, Findings
from flowsim.support.times import readable

_CLEARING_CALLS = {"cleanJobsInSet": "clean", "drain": "drain", "obliterate": "obliterate"}
_RETENTION = {"completed": "removeOnComplete", "failed": "removeOnFail"}


def find_removals(findings: Findings) -> None:
    for find in (_releases, _leftovers, _kept_past_age):
        find(findings)


def _releases(findings: Findings) -> None:
    """Finds the parents that were released, or deleted, because their children were removed."""
    run = findings.run
    jobs, name = run.jobs, run.name

    def removed(child: int, parent: int) -> Advice:
        return (
            f"{name(child)} failed, but removeOnFail removed it, so {name(parent)} went on as if"
            " nothing had failed.",
            "Give the child a failure policy that says what should happen, such as"
            " failParentOnFailure, or turn removeOnFail off for it.",
        )

    def cleared(parent: int, call: str, state: str) -> Advice:
        fate = "deleted it too" if state == "removed" else "released it as if they had completed"
        return (
            f"{call} removed the last children of {name(parent)}, and BullMQ {fate}.",
            "To cancel a flow, call remove() on its root, which removes all of its jobs.",
        )

    if "removed" not in run.history.column("state"):
        return
    unnoticed: dict[int | None, list[tuple[int, int]]] = defaultdict(list)
    lost_a_child: set[tuple[int, int | None]] = set()
    moved_parents = []
    for time, job, before, state, _, _, _, script in run.record.transitions:
        if script in _CLEARING_CALLS:
            if state == "removed":
                lost_a_child.add((time, jobs[job].parent))
            if before == "waiting-children":
                moved_parents.append((time, job, _CLEARING_CALLS[script], state))
        elif (before, script) == ("failed", "moveToFinished") and not jobs[job].policy:
            unnoticed[jobs[job].parent].append((time, job))
    for time, job, call, state in moved_parents:
        if (time, job) in lost_a_child and (state != "removed" or call != "obliterate"):
            findings.add("cleared-children", (call, state), job, partial(cleared, job, call, state))
    for parent, children in unnoticed.items():
        if parent is None:
            continue
        changes = run.history.changes(parent)
        released_at = max((row.time for row in changes if _is_release(row)), default=-1)
        for time, child in children:
            if time <= released_at and jobs[child].state == "removed":
                describe = partial(removed, child, parent)
                findings.add("removed-on-fail", jobs[child].queue_key, child, describe)


def _is_release(change: Transition) -> bool:
    """Whether a parent went on: it stopped waiting for children, or completed."""
    is_ready = change.before == "waiting-children" and change.state not in ENDED
    return is_ready or change.state == "completed"


def _retention(run: Evidence, job: int) -> object:
    """The rule by which a finished job is kept: its own, or else its worker's."""
    option, options = _RETENTION[run.jobs[job].state], run.options(job)
    if option in options:
        return options[option]
    finish = run.history.last_change(job)
    return run.worker_options(finish.worker, job, finish.time).get(option)


def _leftovers(findings: Findings) -> None:
    run, keys = findings.run, findings.run.record.orphans_keys

    def remover(root: int) -> str:
        return run.history.last_change(root).script

    def remedy(job: int, root: int) -> str:
        state = run.jobs[job].state
        whole = "call remove() on the root, which removes its descendants too."
        if remover(root) != "moveToFinished":
            return f"To remove a whole flow, {whole}"
        if state not in FINISHED:
            return f"Keep the root when it finishes, and later {whole}"
        otherwise = f"Or keep the root when it finishes, and later {whole}"
        if _retention(run, job):
            return (
                f"The children's {_RETENTION[state]} keeps them until later jobs finish in their"
                f" queue. To remove them at once, set it to true. {otherwise}"
            )
        return f"Set {_RETENTION[state]} on the children too. {otherwise}"

    def describe(job: int, root: int) -> Advice:
        total, call = sum(keys.values()), _CLEARING_CALLS.get(remover(root))
        return (
            f"{run.name(root)} was removed{f' by {call}' if call else ''}, but {run.name(job)} is"
            f" still in Redis; {total:,} {'key is' if total == 1 else 'keys are'} left in all.",
            remedy(job, root),
        )

    for job in keys:
        root = run.history.forest.root[job]
        findings.add("leftovers", remedy(job, root), job, partial(describe, job, root))


def _kept_past_age(findings: Findings) -> None:
    run = findings.run

    def describe(job: int, finished: int, age: int) -> Advice:
        state = run.jobs[job].state
        return (
            f"{run.name(job)} {state} at {readable(finished)} and is still in Redis at"
            f" {readable(run.record.end_time)}, although {_RETENTION[state]} has an age of"
            f" {readable(age)}. The age is not a time to live: BullMQ removes old jobs only when"
            f" another job in the same queue has {state}.",
            f"If old jobs must go on time, call clean({age}, 0, '{state}') on the queue at"
            " regular intervals.",
        )

    written = run.distinct_options | {worker.options for worker in run.record.workers}
    if not any('"age"' in options for options in written):
        return
    rows = run.record.transitions
    finishes = {job: (time, state) for time, job, _, state, *_ in rows if state in FINISHED}
    latest: dict[tuple[str, str], int] = defaultdict(int)
    for job, (time, state) in finishes.items():
        place = run.jobs[job].queue_key, state
        latest[place] = max(latest[place], time)
    for job, (time, state) in finishes.items():
        rule = _retention(run, job) if run.jobs[job].state == state else None
        if isinstance(rule, dict) and isinstance(rule.get("age"), int | float):
            age, place = round(rule["age"] * 1000), (run.jobs[job].queue_key, state)
            if latest[place] < time + age < run.record.end_time:
                findings.add("kept-past-age", place, job, partial(describe, job, time, age))
