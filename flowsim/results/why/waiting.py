"""Why the jobs that were ready in a queue were not being started, at each time of a run."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from operator import itemgetter
from typing import NamedTuple

from flowsim.record.format import FAILOVER, FULL_MEMORY
from flowsim.results.history import History
from flowsim.results.queue_figures import slot_changes

# The causes of a wait. Where several hold at once, the wait is put down to the first.
PAUSED = "paused"  # the queue is paused
OUTAGE = "outage"
RATE_LIMIT = "rate limit"
GLOBAL_CONCURRENCY = "global concurrency"
NO_FREE_SLOT = "waiting for a worker"  # every slot is in use, on the workers that could take a job
BLOCKED = "blocked event loop"
WORKERS_PAUSED = "workers paused"
NO_LIVE_WORKER = "no live worker"
DENIED = "fetches denied"  # a worker has room, and Redis answers it with OOM or READONLY
# The record shows no cause. Usually a round trip, a poll or a reconnection is under way.
UNKNOWN = "waiting to be fetched"

_QUEUE_WIDE = (PAUSED, OUTAGE, RATE_LIMIT)
_WORKERS_BEST_FIRST = (UNKNOWN, NO_FREE_SLOT, BLOCKED, WORKERS_PAUSED)


class WaitSpan(NamedTuple):
    start: int
    end: int
    cause: str


# The time, the worker, what changes, and the amount. It adds to, or sets, a field of a
# `_WorkerGroup` or a level of the whole queue. A plain tuple is much quicker to make.
_StateChange = tuple[int, str | None, str, int | None]


class QueueWaits:
    """The causes for one queue, as spans that cover the whole run."""

    def __init__(self, changes: list[_StateChange], end_time: int) -> None:
        self._starts, self._causes = [0], [NO_LIVE_WORKER]
        self._end_time = end_time
        queue = _QueueState()
        for time, at_once in groupby(sorted(changes, key=itemgetter(0)), itemgetter(0)):
            if queue.apply(at_once) and (cause := queue.cause()) != self._causes[-1]:
                self._starts.append(time)
                self._causes.append(cause)

    @property
    def last(self) -> WaitSpan:
        """The cause that holds when the run ends, which may have begun at that instant."""
        start = self._starts[-1]
        return WaitSpan(start, max(start, self._end_time), self._causes[-1])

    def between(self, start: int, end: int) -> Iterator[WaitSpan]:
        first = bisect_right(self._starts, start) - 1
        for index in range(first, bisect_left(self._starts, end)):
            following = self._starts[index + 1] if index + 1 < len(self._starts) else end
            yield WaitSpan(
                max(self._starts[index], start), min(following, end), self._causes[index]
            )

    def totals(self, start: int, end: int) -> list[tuple[str, int]]:
        """The time that `between` gives each cause, found without visiting each span."""
        first, last = bisect_right(self._starts, start) - 1, bisect_right(self._starts, end) - 1
        if first == last:
            return [(self._causes[first], end - start)]
        totals = {cause: sums[last] - sums[first] for cause, sums in self._sums.items()}
        totals[self._causes[first]] -= start - self._starts[first]
        totals[self._causes[last]] += end - self._starts[last]
        return list(totals.items())

    @cached_property
    def _sums(self) -> dict[str, list[int]]:
        """For each cause, how long it had held in all by the start of each span."""
        spans = list(zip(self._causes, self._starts, self._starts[1:], strict=False))
        return {
            cause: [0, *accumulate(end - start if own == cause else 0 for own, start, end in spans)]
            for cause in dict.fromkeys(self._causes)
        }


class WaitCauses:
    """Gives the `QueueWaits` of any queue: `WaitCauses(history)[queue_key]`."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._queues: dict[str, QueueWaits] = {}

    def __getitem__(self, queue_key: str) -> QueueWaits:
        if queue_key not in self._queues:
            end_time = self._history.record.end_time
            changes = self._changes[None] + self._changes[queue_key]
            # A run that ended by itself keeps later changes, so that `last` gives its final state.
            if self._history.record.outcome == "unfinished":
                changes = [change for change in changes if change[0] <= end_time]
            self._queues[queue_key] = QueueWaits(changes, end_time)
        return self._queues[queue_key]

    @cached_property
    def _changes(self) -> dict[str | None, list[_StateChange]]:
        """The changes to replay, by queue. Those under None apply to every queue."""
        changes: dict[str | None, list[_StateChange]] = defaultdict(list)
        for source in (_limits, _worker_states, _slots_in_use):
            for queue_key, change in source(self._history):
                changes[queue_key].append(change)
        return changes


_Changes = Iterator[tuple[str | None, _StateChange]]


def _lasting(
    key: str | None, worker: str | None, what: str, start: int, end: int | None
) -> _Changes:
    yield key, (start, worker, what, 1)
    if end is not None:
        yield key, (end, worker, what, -1)


def _limits(history: History) -> _Changes:
    record = history.record
    for hold in record.holds:
        yield from _lasting(hold.queue_key, None, hold.cause, hold.start, hold.end)
    for fault in record.faults:
        if fault.is_outage:
            yield from _lasting(None, None, OUTAGE, fault.time, fault.reconnects_at or fault.until)
    spans = {"OOM": FULL_MEMORY, "READONLY": FAILOVER}
    faults = {error: [f for f in record.faults if f.fault == kind] for error, kind in spans.items()}
    for denial in record.denials:
        if denial.call == "moveToActive" and denial.queue_key is not None:
            alike = faults[denial.error]
            end = alike[bisect_right(alike, denial.time, key=itemgetter(0)) - 1].until
            yield from _lasting(denial.queue_key, None, DENIED, denial.time, end)
    for setting in record.settings:
        if setting.name == "concurrency":
            yield setting.queue_key, (setting.time, None, "limit", setting.value)


def _worker_states(history: History) -> _Changes:
    record = history.record
    for life, time, processes, slots in slot_changes(record):
        yield life.queue_key, (time, life.name, "processes", processes)
        yield life.queue_key, (time, life.name, "slots", slots)
    for row in record.worker_events:
        if row.event in ("pause", "resume", "close"):
            yield row.queue_key, (row.time, row.worker, row.event, None)
    queues_of: dict[str, set[str]] = defaultdict(set)
    for worker in record.workers:
        queues_of[worker.name].add(worker.queue_key)
    for block in history.blocked_spans:
        for key in queues_of[block.host]:
            yield from _lasting(key, block.host, "blocks", block.start, block.end)


def _netted(time: int, net: dict[tuple[str | None, str, str], int]) -> _Changes:
    """Empties `net`, which has the change in each worker's active jobs at one instant."""
    while net:
        (worker, prefix, queue), count = net.popitem()
        yield f"{prefix}:{queue}", (time, worker or "", "active", count)


def _slots_in_use(history: History) -> _Changes:
    """A job holds a slot while it is active, unless its worker has died or has let go of it."""
    record, jobs = history.record, history.jobs
    # Netted for each instant, since a busy worker fetches a job as it finishes the last.
    net: dict[tuple[str | None, str, str], int] = {}
    now = 0
    for time, job, before, state, worker, _, _, _ in record.transitions:
        if state == "active" or before == "active":
            if time != now:
                if net:
                    yield from _netted(now, net)
                now = time
            row = jobs[job]
            key = worker, row.prefix, row.queue
            if count := net.pop(key, 0) + (1 if state == "active" else -1):
                net[key] = count
    yield from _netted(now, net)
    for stint in history.interrupted_stints:
        if (let_go := history.let_go(stint)) is not None:
            end = None if stint.result == "active" else stint.end
            yield from _lasting(jobs[stint.job].queue_key, stint.worker, "abandoned", let_go, end)


@dataclass(slots=True)
class _WorkerGroup:
    """The workers of one name on one queue. A process may have several, and a restart keeps it."""

    processes: int = 0
    slots: int = 0
    active: int = 0
    abandoned: int = 0  # of its active jobs, those that no processor is running
    blocks: int = 0
    pauses: int = 0
    closes: int = 0
    counted_as: str = ""  # its cause, as its queue last counted it

    def apply(self, what: str, amount: int | None) -> None:
        if what == "active":
            self.active += amount or 0
        elif what == "pause":
            self.pauses = min(self.pauses + 1, self.processes)
        elif what == "resume":
            self.pauses = 0
        elif what == "close":
            self.closes = min(self.closes + 1, self.processes)
        else:
            setattr(self, what, getattr(self, what) + amount)
            if what == "processes" and (amount or 0) < 0:
                self.pauses, self.closes = 0, max(self.closes - 1, 0)

    def cause(self) -> str:
        """Why this worker would not take a job now."""
        if self.closes >= self.processes:
            return NO_LIVE_WORKER
        if self.pauses >= self.processes:
            return WORKERS_PAUSED
        if self.blocks:
            return BLOCKED
        return NO_FREE_SLOT if self.active - self.abandoned >= self.slots else UNKNOWN


class _QueueState:
    """The state of one queue and its workers, as its changes are replayed."""

    def __init__(self) -> None:
        self._held = dict.fromkeys((*_QUEUE_WIDE, DENIED), 0)
        self._limit: int | None = None  # the global concurrency
        self._active = 0
        self._workers: dict[str, _WorkerGroup] = defaultdict(_WorkerGroup)
        self._workers_by_cause: dict[str, int] = defaultdict(int)

    def apply(self, changes: Iterable[_StateChange]) -> bool:
        """Returns whether the queue's cause may have changed."""
        may_differ = self._limit is not None
        for _, name, what, amount in changes:
            if what == "limit":
                self._limit, may_differ = amount, True
            elif name is None:
                self._held[what] += amount or 0
                may_differ = True
            else:
                if what == "active":
                    self._active += amount or 0
                worker = self._workers[name]
                worker.apply(what, amount)
                if (cause := worker.cause()) != worker.counted_as:
                    self._workers_by_cause[worker.counted_as] -= 1
                    self._workers_by_cause[cause] += 1
                    worker.counted_as, may_differ = cause, True
        return may_differ

    def cause(self) -> str:
        for cause in _QUEUE_WIDE:
            if self._held[cause]:
                return cause
        if self._limit is not None and self._active >= self._limit:
            return GLOBAL_CONCURRENCY
        for cause in _WORKERS_BEST_FIRST:
            if self._workers_by_cause[cause]:
                return DENIED if cause == UNKNOWN and self._held[DENIED] else cause
        return NO_LIVE_WORKER
