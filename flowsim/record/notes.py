"""The facts of a run that cannot be derived from the store's writes. Hosts report them here."""

import re
from collections.abc import Callable
from typing import Any, Literal

from flowsim.record.format import (
    REDIS,
    BlockRow,
    BusyRow,
    CallRow,
    DenialRow,
    DropRow,
    ErrorRow,
    EvictionRow,
    FaultRow,
    IgnoredUpsertRow,
    LeftTimerRow,
    LostWritesRow,
    MemoryLimitRow,
    OutlastedRow,
    RefusalRow,
    RollbackRow,
    SignalRow,
    SlotsRow,
    WorkerEvent,
    WorkerEventRow,
)
from flowsim.record.recorder import Recorder
from flowsim.record.traces import PENDING, Children, JobTrace, QueueTrace

# Two of the error codes that BullMQ's scripts return.
PENDING_CHILDREN = -4
PARENT_CANNOT_BE_REPLACED = -7

_MOST_LISTED = 20
_SHORTEST_BUSY_SPAN = 100
# Of a worker's equal errors in a row, this many are kept: the first ones and the latest.
_MOST_EQUAL_ERRORS = 3
_MAY_BE_PENDING = re.compile(b"[%b]" % bytes(hint for hint in range(8) if hint & PENDING))


class Notes:
    def __init__(self, recorder: Recorder, now: Callable[[], int]) -> None:
        self._recorder = recorder
        self._now = now
        self.calls: list[CallRow] = []
        self.errors: list[ErrorRow] = []
        self.faults: list[FaultRow] = []
        self.signals: list[SignalRow] = []
        self.outlasted: list[OutlastedRow] = []
        self.refusals: list[RefusalRow] = []
        self.blocks: list[BlockRow] = []
        self.slots: list[SlotsRow] = []
        self.busy_spans: list[BusyRow] = []
        self.worker_events: list[WorkerEventRow] = []
        self.lost_writes: list[LostWritesRow] = []
        self.rollbacks: list[RollbackRow] = []
        self.memory_limits: list[MemoryLimitRow] = []
        self.evictions: list[EvictionRow] = []
        self.denials: list[DenialRow] = []
        self.left_timers: list[LeftTimerRow] = []
        self.ignored_upserts: dict[tuple[str, str], IgnoredUpsertRow] = {}  # by queue and id
        # Where the row for each kind of denied call is, since the last fault of Redis.
        self._denied: dict[tuple[object, ...], int] = {}
        # By worker and queue, where its latest `error` events are, while they have one message.
        self._equal_errors: dict[tuple[str, str], list[int]] = {}
        # By qualified name, the `defaultJobOptions` of each Queue that has some.
        self.queue_defaults: dict[str, dict[str, Any]] = {}
        # By command, the seconds after which a client gave up on a blocking read.
        self.socket_timeouts: dict[str, float] = {}
        self.returned: Any = None  # by an application's `main`; `calls` has it as JSON
        self.outside: dict[str, None] = {}  # the allowed addresses that the run has used
        self.raced: dict[str, None] = {}  # real work that could have ended in another order

    @property
    def position(self) -> int:
        """How many transitions there have been, which orders what happens in one millisecond."""
        return len(self._recorder.transitions)

    def call(
        self,
        target: str,
        name: str,
        result: Any = None,
        error: str | None = None,
        position: int | None = None,
    ) -> None:
        """A call has ended. If it may have moved jobs, give the `position` when it was sent."""
        position = self.position if position is None else position
        self.calls.append(CallRow(self._now(), target, name, result, error, position))

    def fault(
        self, target: str, fault: str, until: int | None = None, reconnects_at: int | None = None
    ) -> None:
        self.faults.append(
            FaultRow(self._now(), target, fault, until, self.position, reconnects_at)
        )
        if target == REDIS:
            self._denied.clear()

    def end_fault(self, fault: str) -> None:
        """The latest fault of this kind, whose end was not known in advance, has ended."""
        at = len(self.faults) - 1
        while self.faults[at].fault != fault:
            at -= 1
        self.faults[at] = self.faults[at]._replace(until=self._now())

    def denial(
        self,
        message: str,
        host: str | None,
        call: str,
        queue: QueueTrace | None,
        job: JobTrace | None,
    ) -> None:
        """Redis has answered a call with OOM or READONLY."""
        error: Literal["OOM", "READONLY"] = "OOM" if message.startswith("OOM") else "READONLY"
        now, queue_key = self._now(), None if queue is None else queue.qualified_name
        row = DenialRow(now, now, error, host, call, queue_key, None if job is None else job.index)
        at = self._denied.setdefault(row[2:7], len(self.denials))
        if at == len(self.denials):
            self.denials.append(row)
        else:
            self.denials[at] = self.denials[at]._replace(last=now, calls=self.denials[at].calls + 1)

    def error(
        self,
        job: JobTrace,
        worker: str,
        start: int,
        message: str,
        stack: str | None,
        by_processor: bool = True,
    ) -> None:
        """An attempt ended with an error."""
        row = ErrorRow(self._now(), job.index, worker, start, message, stack, by_processor)
        self.errors.append(row)

    def signal(self, job: JobTrace, worker: str, name: str) -> None:
        """An attempt ended with an error that steers the worker, such as DelayedError."""
        self.signals.append(SignalRow(self._now(), job.index, worker, name))

    def worker_event(
        self, worker: str, queue: QueueTrace, event: WorkerEvent, error: str | None = None
    ) -> None:
        """A worker's method was called, or it emitted an event. `error` is an error's message."""
        row = WorkerEventRow(self._now(), worker, queue.qualified_name, event, error)
        earlier = self._equal_errors.setdefault((worker, queue.qualified_name), [])
        if error is None or (earlier and self.worker_events[earlier[-1]].error != error):
            earlier.clear()
        if len(earlier) == _MOST_EQUAL_ERRORS:
            self.worker_events[earlier[-1]] = row
            return
        if error is not None:
            earlier.append(len(self.worker_events))
        self.worker_events.append(row)

    def busy(
        self, host: str, until: int, job: JobTrace | None = None, place: str | None = None
    ) -> None:
        """A host's own code blocks its event loop from now until then."""
        if until - self._now() >= _SHORTEST_BUSY_SPAN:
            index = None if job is None else job.index
            self.busy_spans.append(BusyRow(host, self._now(), until, index, place))

    def concurrency(self, worker: str, before: int, after: int) -> None:
        self.slots.append(SlotsRow(self._now(), worker, before, after))

    def rate_limit(self, queue: QueueTrace, milliseconds: int) -> None:
        """A fetch was told that the rate limit lasts this long. 0 means that none holds."""
        self._recorder.hold(queue, "rate limit", self._now(), self._now() + milliseconds)

    def refusal(self, job: JobTrace, script: str, code: int) -> None:
        """A script refused to act on a job."""
        self.refusals.append(RefusalRow(self._now(), job.index, script, code))
        if code == PENDING_CHILDREN and script == "moveToFinished":
            self.blocks.append(self._block(job))

    def _block(self, parent: JobTrace) -> BlockRow:
        """The row for a parent that may not complete yet.

        It lists only the first few children, since a parent may be refused once for each child.
        """
        command, key = self._recorder.engine.command, f"{parent.key}:dependencies"
        children = parent.children or Children()
        first: list[tuple[int, str]] = []
        # A loop that stops early, since mypyc would run a generator expression to its end.
        for hit in _MAY_BE_PENDING.finditer(children.hints):
            child = children.jobs[hit.start()]
            if command("SISMEMBER", key, child.key):
                first.append((child.index, child.state or ""))
                if len(first) == _MOST_LISTED:
                    break
        first.sort()
        return BlockRow(self._now(), parent.index, first, command("SCARD", key) - len(first))

    def refused_add(self, queue: QueueTrace, label: str, parent_key: str | None, code: int) -> None:
        """A script refused to add a job. `label` is the job's id, or else its name."""
        existing, parent = queue.jobs.get(label), self._recorder.job_at(parent_key or "")
        self._recorder.drops.append(
            DropRow(
                self._now(),
                label,
                "other-parent" if code == PARENT_CANNOT_BE_REPLACED else "missing-parent",
                existing.index if existing else None,
                parent.index if parent else None,
                parent_key,
            )
        )
