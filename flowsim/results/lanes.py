"""Puts workers, and the jobs that they ran, in as few rows as will hold them."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from math import inf

from flowsim.record.format import Record, WorkerRow


@dataclass
class Lane:
    """A worker, and those that took its place one after another."""

    queue_key: str
    lives: list[WorkerRow] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(life.name for life in self.lives))


def worker_lanes(record: Record) -> list[Lane]:
    """The lanes of the workers that started, queue by queue."""
    by_queue: dict[str, dict[str, list[WorkerRow]]] = defaultdict(lambda: defaultdict(list))
    for worker in record.workers:
        if worker.started_at is not None:
            by_queue[worker.queue_key][worker.name].append(worker)
    deployed = {row.target for row in record.faults if row.fault == "deploy-start"}
    retired_at = {row.target: row.time for row in record.faults if row.fault == "deploy-stop"}
    lanes: list[Lane] = []
    for queue_key, workers in by_queue.items():
        own: list[Lane] = []
        # These are heaps of lane numbers.
        taken: list[tuple[float, int]] = []  # by when the lane's worker stops
        retiring: list[tuple[float, int]] = []  # by when a deploy retires the lane's worker
        free: list[int] = []
        for name, lives in sorted(workers.items(), key=_start_order):
            start, stop = lives[0].started_at or 0, lives[-1].stopped_at
            while taken and taken[0][0] <= start:
                heappush(free, heappop(taken)[1])
            if name in deployed and retiring:  # it may start before the old worker has stopped
                number = heappop(retiring)[1]
            elif free:
                number = heappop(free)
            else:
                number = len(own)
                own.append(Lane(queue_key))
            own[number].lives += lives
            if name in retired_at:
                heappush(retiring, (retired_at[name], number))
            else:
                heappush(taken, (inf if stop is None else stop, number))
        lanes += own
    return lanes


def _start_order(worker: tuple[str, list[WorkerRow]]) -> tuple[int, int, str]:
    name, lives = worker
    return lives[0].started_at or 0, len(name), name  # so that w-9 comes before w-10


def slot_numbers(spans: Sequence[tuple[float, float, Hashable]]) -> list[int]:
    """Gives each (start, end, owner) the lowest slot of its owner that is free, counting from 1."""
    numbers = [0] * len(spans)
    busy: dict[Hashable, list[tuple[float, int]]] = defaultdict(list)
    free: dict[Hashable, list[int]] = defaultdict(list)
    for index in sorted(range(len(spans)), key=lambda index: spans[index][:2]):
        start, end, owner = spans[index]
        own_busy, own_free = busy[owner], free[owner]
        while own_busy and own_busy[0][0] <= start:
            heappush(own_free, heappop(own_busy)[1])
        numbers[index] = heappop(own_free) if own_free else len(own_busy) + 1
        heappush(own_busy, (end, numbers[index]))
    return numbers
