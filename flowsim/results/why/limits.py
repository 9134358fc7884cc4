"""Sizes at which a real Redis or a real Node process would be in trouble."""

from functools import partial

from flowsim.record.format import RemovalRow
from flowsim.results.why.findings import Advice, Finding, Findings
from flowsim.support.times import readable

# docs/performance.md says how close these come.
_MILLISECONDS_PER_COMMAND = 0.002
_MILLISECONDS_PER_SCANNED_ENTRY = 0.000_035
_LONG_BLOCK = 500
_DEEPEST_KNOWN_TO_WORK = 5000
_KNOWN_TO_OVERFLOW = 10_000


def blocking_time(commands: int, scanned: int) -> float:
    """Roughly how many real milliseconds a script keeps Redis busy."""
    return commands * _MILLISECONDS_PER_COMMAND + scanned * _MILLISECONDS_PER_SCANNED_ENTRY


def find_limits(findings: Findings) -> None:
    _slow_removals(findings)
    if findings.run.record.socket_timeouts and not findings.jobs_with("socket-timeout"):
        note_socket_timeout(findings, None)
    if len(findings.run.jobs) > _DEEPEST_KNOWN_TO_WORK:
        _deep_flows(findings)


def _slow_removals(findings: Findings) -> None:
    run = findings.run

    def describe(removal: RemovalRow) -> Advice:
        blocked = float(f"{blocking_time(0, removal.scanned):.2g}")
        return (
            f"Removing {removal.waiting:,} waiting jobs under {run.name(removal.parent)} at"
            f" {readable(removal.time)} makes Redis scan about {removal.scanned:,} list entries"
            f" in one script, so it serves nobody for about {readable(round(blocked))}.",
            "Remove the children one at a time, newest first, or split the flow into smaller ones.",
        )

    for removal in sorted(run.record.removals, key=lambda removal: -removal.scanned):
        if blocking_time(0, removal.scanned) > _LONG_BLOCK:
            findings.add("slow-removal", None, removal.parent, partial(describe, removal))


def note_socket_timeout(findings: Findings, job: int | None) -> Finding:
    """Notes that a blocking read timed out. `job` is one that was never started, if any."""
    run = findings.run

    def describe() -> Advice:
        read, limit = next(iter(run.record.socket_timeouts.items()))
        missed = "" if job is None else f" {run.name(job)} was never started."
        return (
            f"A blocking read ({read}) outlasted its connection's socket_timeout of {limit:g}s."
            " redis-py then reconnects after a pause, in which the worker sees no job, so a job"
            f" can start late and a delayed one may never start.{missed}",
            "Set socket_timeout to None in the connection's options.",
        )

    return findings.add("socket-timeout", None, job, describe)


def _deep_flows(findings: Findings) -> None:
    history = findings.run.history

    def describe(root: int, depth: int) -> Advice:
        verdict = "overflows" if depth >= _KNOWN_TO_OVERFLOW else "may overflow"
        return (
            f"{history.name(root)} is {depth:,} jobs deep, so Node BullMQ {verdict} its stack when"
            f" adding it: {_DEEPEST_KNOWN_TO_WORK:,} works, and {_KNOWN_TO_OVERFLOW:,} does not.",
            "Add the flow in parts. Let the deepest job of each part add the next part as its"
            " child, and wait for it with moveToWaitingChildren.",
        )

    forest = history.forest
    if max(forest.depth) < _DEEPEST_KNOWN_TO_WORK:
        return
    # A job that starts out waiting for children came in one add with them.
    rows = history.record.transitions
    added_as_parents = {
        job for _, job, before, state, *_ in rows if (before, state) == (None, "waiting-children")
    }
    levels, deepest = [1] * len(history.jobs), dict[int, int]()
    for job in forest.top_down:
        if (parent := history.jobs[job].parent) in added_as_parents and parent is not None:
            levels[job] = levels[parent] + 1
            if levels[job] > deepest.get(forest.root[job], _DEEPEST_KNOWN_TO_WORK):
                deepest[forest.root[job]] = levels[job]
    for root, depth in deepest.items():
        findings.add("too-deep", None, root, partial(describe, root, depth))
