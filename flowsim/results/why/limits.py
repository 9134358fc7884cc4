"""Sizes at which a real Redis or a real Node process would be in trouble."""

from functools import partial

from flowsim.record import RemovalRow
from flowsim.results.history import History
from flowsim.results.why.findings import Findings
from flowsim.times import readable

# docs/performance.md says how these were measured.
_MILLISECONDS_PER_COMMAND = 0.002
_MILLISECONDS_PER_SCANNED_ENTRY = 0.000_035
_LONG_BLOCK = 500
_DEEPEST_KNOWN_TO_WORK = 5000
_KNOWN_TO_OVERFLOW = 10_000


def blocking_time(commands: int, scanned: int) -> float:
    """Roughly how many real milliseconds a script keeps Redis busy."""
    return commands * _MILLISECONDS_PER_COMMAND + scanned * _MILLISECONDS_PER_SCANNED_ENTRY


def find_limits(history: History, findings: Findings) -> None:
    _slow_removals(history, findings)
    _socket_timeouts(history, findings)
    if len(history.jobs) > _DEEPEST_KNOWN_TO_WORK:
        _deep_flows(history, findings)


def _slow_removals(history: History, findings: Findings) -> None:
    def message(removal: RemovalRow) -> str:
        seconds = float(f"{blocking_time(0, removal.scanned):.2g}")
        return (
            f"Removing {removal.waiting:,} waiting jobs under {history.name(removal.parent)} at"
            f" {readable(removal.time)} makes Redis scan about {removal.scanned:,} list entries"
            f" in one script, so it serves nobody for about {readable(round(seconds))}."
        )

    for removal in sorted(history.record.removals, key=lambda removal: -removal.scanned):
        if blocking_time(0, removal.scanned) > _LONG_BLOCK:
            findings.add("slow-removal", None, removal.parent, partial(message, removal))


def _socket_timeouts(history: History, findings: Findings) -> None:
    def message(read: str, limit: float) -> str:
        return (
            f"A blocking read ({read}) outlasted its connection's socket_timeout of"
            f" {limit:g}s. On a real Redis, redis-py then reconnects after a pause of up to"
            " 20s, in which an idle worker sees no job. flowsim leaves that pause out."
        )

    for pair in history.record.socket_timeouts.items():
        findings.add("socket-timeout", None, None, partial(message, *pair))


def _deep_flows(history: History, findings: Findings) -> None:
    def message(root: int, depth: int) -> str:
        verdict = "overflows" if depth >= _KNOWN_TO_OVERFLOW else "may overflow"
        return (
            f"{history.name(root)} is {depth:,} jobs deep, so Node BullMQ {verdict} its stack when"
            f" adding it: {_DEEPEST_KNOWN_TO_WORK:,} works, and {_KNOWN_TO_OVERFLOW:,} does not."
        )

    forest = history.forest
    if max(forest.depth) < _DEEPEST_KNOWN_TO_WORK:
        return
    # A job that starts out waiting for children came in one add with them.
    rows = history.record.transitions
    added_as_parents = {row[1] for row in rows if row[2] is None and row[3] == "waiting-children"}
    levels, deepest = [1] * len(history.jobs), dict[int, int]()
    for job in forest.top_down:
        if (parent := history.jobs[job].parent) in added_as_parents and parent is not None:
            levels[job] = levels[parent] + 1
            if levels[job] > deepest.get(forest.root[job], _DEEPEST_KNOWN_TO_WORK):
                deepest[forest.root[job]] = levels[job]
    for root, depth in deepest.items():
        findings.add("too-deep", None, root, partial(message, root, depth))
