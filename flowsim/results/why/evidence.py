"""Look-ups in a record that several finders need."""

from bisect import bisect_right
from collections import defaultdict
from functools import cached_property
from typing import Any

import orjson

from flowsim.record.format import WorkerRow
from flowsim.results.history import History, Transition
from flowsim.results.why.versions import Version
from flowsim.support.markup import clipped

Options = dict[str, Any]


class Evidence:
    """A run as the finders see it. Jobs are given by their index in `jobs`."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.record = history.record
        self.jobs = history.jobs
        self.name = history.name
        self.version = Version(history.record.scripts)
        self.workers: dict[str, list[WorkerRow]] = defaultdict(list)
        self._lives: dict[str, list[WorkerRow]] = defaultdict(list)
        for worker in sorted(self.record.workers, key=_start):
            self.workers[worker.queue_key].append(worker)
            self._lives[worker.name].append(worker)
        self._parsed: dict[str, Options] = {}

    def parsed(self, options: str) -> Options:
        """The options of a JobRow or WorkerRow. They are empty if the record does not know them."""
        if options not in self._parsed:
            self._parsed[options] = orjson.loads(options)
        return self._parsed[options]

    def options(self, job: int) -> Options:
        return self.parsed(self.jobs[job].options)

    def attempts(self, job: int) -> int:
        attempts = self.options(job).get("attempts")
        return max(int(attempts), 1) if isinstance(attempts, int | float) else 1

    def worker_at(self, name: str | None, time: int) -> WorkerRow | None:
        """The worker that had this name at this time. A worker keeps its name when it restarts."""
        lives = self._lives.get(name or "", [])
        started = bisect_right(lives, time, key=_start)
        return lives[started - 1] if started else None

    def worker_options(self, name: str | None, time: int) -> Options:
        worker = self.worker_at(name, time)
        return {} if worker is None else self.parsed(worker.options)

    def change_at(self, job: int, time: int) -> Transition | None:
        """The job's last change up to and including this time."""
        rows, positions = self.record.transitions, self.history.positions[job]
        count = bisect_right(positions, time, key=lambda position: rows[position][0])
        return self.history.transition(positions[count - 1]) if count else None

    def queue(self, job: int) -> str:
        """The job's queue, in words."""
        row = self.jobs[job]
        return f"queue '{clipped(row.queue if row.prefix == 'bull' else row.queue_key)}'"

    @cached_property
    def unrecoverable(self) -> set[int]:
        """The jobs whose processor threw UnrecoverableError."""
        return {row.job for row in self.record.signals if row.signal == "UnrecoverableError"}

    @cached_property
    def delays_by_actions(self) -> set[int]:
        """The times at which a scenario's action, and not a processor, called moveToDelayed."""
        return {call.time for call in self.record.calls if call.call == "moveToDelayed"}

    @cached_property
    def rate_limit_starts(self) -> set[tuple[str, int]]:
        """The queue and time at which each rate limit began."""
        return {(h.queue_key, h.start) for h in self.record.holds if h.cause == "rate limit"}


def _start(worker: WorkerRow) -> int:
    return worker.started_at or 0
