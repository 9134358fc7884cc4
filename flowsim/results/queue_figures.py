"""How busy each queue was, over a whole run or in intervals of it."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterator, MutableSequence, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import inf, nan
from operator import itemgetter

from flowsim.record.format import Record, SlotsRow, WorkerRow
from flowsim.results.history import READY, History

# The four levels that are tracked for each queue. A change is (time, level, amount to add).
_BUSY, _SLOTS, _WORKERS, _BACKLOG = range(4)
_Change = tuple[int, int, int]


@dataclass(slots=True)
class QueueFigures:
    """One queue in one interval. Times are in milliseconds."""

    queue_key: str
    start: int
    end: int
    added: int = 0
    completed: int = 0
    failed: int = 0
    # How long each job that started had waited. The last interval also has those still waiting.
    waits: MutableSequence[int] = field(default_factory=list)
    peak_backlog: int = 0
    backlog: int = 0  # at the end
    busy_time: int = 0
    slot_time: int = 0
    worker_time: int = 0
    was_full: bool = False  # at some time every slot was in use

    @property
    def queue_name(self) -> str:
        return self.queue_key.rpartition(":")[2]

    @property
    def utilisation(self) -> float:
        return self.busy_time / self.slot_time if self.slot_time else nan

    @property
    def throughput(self) -> float:
        """Jobs completed a second."""
        return 1000 * self.completed / (self.end - self.start) if self.end > self.start else nan


def queue_figures(history: History, edges: Sequence[int] | None = None) -> list[QueueFigures]:
    """A row for each queue and each interval between `edges`, by default for the whole run.

    An interval includes its start. The last one also includes its end.
    """
    record = history.record
    edges = (0, record.end_time) if edges is None else edges
    keys = [job.queue_key for job in record.jobs]
    rows = {
        key: [QueueFigures(key, start, end) for start, end in pairwise(edges)]
        for key in dict.fromkeys([*keys, *(worker.queue_key for worker in record.workers)])
    }
    changes: dict[str, list[_Change]] = {key: [] for key in rows}
    waiting_since: dict[int, int] = {}
    last = len(edges) - 1
    interval, first_edge, next_edge, last_edge = 0, edges[0], edges[1], edges[-1]
    for time, job, before, state, _, _, _, _ in record.transitions:
        key, waited = keys[job], 0
        if state in READY:
            waiting_since.setdefault(job, time)
        elif before in READY and (waited := time - waiting_since.pop(job)):
            changes[key] += (time - waited, _BACKLOG, 1), (time, _BACKLOG, -1)
        if time >= next_edge:
            interval = bisect_right(edges, time, 0, last) - 1
            next_edge = edges[interval + 1]
        if first_edge <= time <= last_edge:
            row = rows[key][interval]
            if before is None:
                row.added += 1
            if state == "active":
                row.waits.append(waited)
            elif state == "completed":
                row.completed += 1
            elif state == "failed":
                row.failed += 1
    for job, since in waiting_since.items():
        changes[keys[job]].append((since, _BACKLOG, 1))
        # Leaving out the jobs that still wait would make an overloaded queue look good.
        if last_edge >= record.end_time:
            rows[keys[job]][-1].waits.append(record.end_time - since)
    for stint in history.stints:
        changes[keys[stint.job]] += (stint.start, _BUSY, 1), (history.busy_until(stint), _BUSY, -1)
    for life, time, workers, slots in slot_changes(record):
        changes[life.queue_key] += (time, _WORKERS, workers), (time, _SLOTS, slots)
    for key in rows:
        _integrate(sorted(changes[key], key=itemgetter(0)), rows[key])
    return [row for own in rows.values() for row in own]


def _integrate(changes: list[_Change], rows: list[QueueFigures]) -> None:
    """Integrates each level over each row's interval. An instant's changes apply together."""
    levels, upcoming = [0, 0, 0, 0], iter(changes)
    no_more = (rows[-1].end + 1, _BUSY, 0)
    time, level, amount = next(upcoming, no_more)
    for row in rows:
        now, end = row.start, row.end
        # This loop runs for every instant of a run, so it calls as little as it can.
        while True:
            while time <= now:
                levels[level] += amount
                time, level, amount = next(upcoming, no_more)
            busy, slots, workers, backlog = levels
            if backlog > row.peak_backlog:
                row.peak_backlog = backlog
            if busy and busy >= slots:
                row.was_full = True
                slots = busy  # jobs keep their slots when concurrency is lowered under them
            span = (time if time < end else end) - now
            row.busy_time += busy * span
            row.slot_time += slots * span
            row.worker_time += workers * span
            now += span
            if time > end or (time == end and row is not rows[-1]):
                row.backlog = backlog
                break


def slot_changes(record: Record) -> Iterator[tuple[WorkerRow, int, int, int]]:
    """Each start, stop and resize: the worker, the time, and the workers and slots that it adds."""
    resizes: dict[str, deque[SlotsRow]] = defaultdict(deque)
    for resize in record.slots:
        resizes[resize.worker].append(resize)
    lives: dict[str, list[WorkerRow]] = defaultdict(list)  # a restart keeps the name
    for worker in record.workers:
        lives[worker.name].append(worker)
    for name, own_lives in lives.items():
        for life, successor in zip(own_lives, [*own_lives[1:], None], strict=True):
            own = list(_take_resizes(resizes[name], life, successor))
            if (start := life.started_at) is None:
                continue
            stop = life.stopped_at
            yield life, start, 1, own[0].before if own else life.concurrency
            for time, _, before, after in own:
                time = max(time, start)
                yield life, time if stop is None else min(time, stop), 0, after - before
            if stop is not None:
                yield life, stop, -1, -life.concurrency


def _take_resizes(
    resizes: deque[SlotsRow], life: WorkerRow, successor: WorkerRow | None
) -> Iterator[SlotsRow]:
    """Pops the changes of concurrency that belong to this life of a worker.

    A change at the instant of a restart could be either life's. It is the old one's if that has
    not yet reached the concurrency that it ended with.
    """
    restart = inf if successor is None or successor.started_at is None else successor.started_at
    value = resizes[0].before if resizes and resizes[0].time <= restart else life.concurrency
    while resizes and (resizes[0].time < restart or value != life.concurrency):
        value = resizes[0].after
        yield resizes.popleft()
