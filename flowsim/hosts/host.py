"""The interface of a worker or a process that talks to Redis, as faults and results use it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Literal, NoReturn

from flowsim.client.codec import to_json
from flowsim.patching.owners import Owner
from flowsim.record.format import UnsettledRow, WorkerRow
from flowsim.support.errors import InputError
from flowsim.support.option_names import ignored_worker_options
from flowsim.timing.clock import Clock

_RECORDED_OPTIONS = (
    *("lockDuration", "lockRenewTime", "skipLockRenewal", "limiter", "maxStartedAttempts"),
    *("maxStalledCount", "stalledInterval", "skipStalledCheck", "removeOnComplete", "removeOnFail"),
)


class Host(Owner, ABC):
    """One life of something that a fault hits as a whole: a worker, or a process.

    A host says when it next wakes by setting timers on the run's clock. It sets those of BullMQ's
    own housekeeping through `Idling`, which may put them off. If it runs processors, it reports
    each call of one to `Attempts`, and their waits to `Waits`.
    """

    clock: Clock
    is_application = False  # a whole process, whose own code may add jobs
    is_real_client = True  # it runs BullMQ's own client, over `Wire`s
    # The errors that its client takes as instructions from a processor.
    known_signals: tuple[str, ...] = (
        *("DelayedError", "WaitingChildrenError", "WaitingError"),
        *("RateLimitError", "UnrecoverableError"),
    )
    started = paused = closing = False
    started_at: int | None = None
    stopped_at: int | None = None
    frozen_until = 0

    @abstractmethod
    def start(self) -> None:
        """Start, or go on after a pause."""

    @abstractmethod
    def crash(self) -> None:
        """Die at once, and run nothing more."""

    @abstractmethod
    def close(self) -> None:
        """Begin to shut down in good order."""

    @abstractmethod
    def successor(self) -> "Host":
        """The next life after a restart, with the same name, and not yet started."""

    @abstractmethod
    def rows(self) -> list[WorkerRow]:
        """The BullMQ workers in it, for the record. `row` makes one."""

    def freeze(self, until: int) -> None:
        """Run nothing until then. Whatever comes due meanwhile waits for `thaw`."""

        def end() -> None:
            if self.frozen and until == self.frozen_until:
                self.frozen = False
                self.thaw()

        self.frozen, self.frozen_until = True, max(until, self.frozen_until)
        self.clock.at(until, end)

    def thaw(self) -> None:
        """Called when a freeze ends."""

    def lose_redis(self) -> None:
        """Called when an outage begins. A host whose connections are `Wire`s hears it from them."""

    def lose_primary(self, until: int) -> None:
        """Called when a failover leaves it on a replica. A host that uses `Wire`s can ignore it."""

    def leave_replica(self) -> None:
        """Called when a failover ends, and its connections to the replica are dropped."""

    def pause(self, stay_blocked: bool = False) -> None:
        """Take no more jobs. `stay_blocked` is BullMQ's `doNotWaitActive`."""
        self._refuse("paused")

    def set_concurrency(self, concurrency: int) -> None:
        self._refuse("given another concurrency")

    def sharing_its_loop(self) -> list["Host"]:
        """The hosts that freeze if this one's code blocks the event loop."""
        return [self]

    def after_advancing(self) -> None:
        """Called each time that the run stops advancing. It may raise InputError."""

    def shut_down(self) -> None:
        """The simulation is being closed, so release whatever is held."""
        self.alive = False

    def unfinished_business(self) -> str | None:
        """A sentence on what its own code still waits for, asked when nothing more can happen."""
        return None

    def unsettled_calls(self) -> list[UnsettledRow]:
        """Its calls of BullMQ's methods, such as `Worker.close`, that have not returned yet."""
        return []

    @property
    def concurrency(self) -> int:
        return sum(row.concurrency for row in self.rows())

    @property
    def is_busy(self) -> bool:
        """Whether a processor is running."""
        return False

    @property
    def has_crashed(self) -> bool:
        return not self.alive

    def row(self, queue_key: str, concurrency: int, opts: Mapping[str, Any]) -> WorkerRow:
        """The record's row for one of its workers."""
        status: Literal["not started", "running", "paused", "closed", "crashed"] = "running"
        if self.closing:
            status = "crashed" if self.has_crashed else "closed"
        elif self.paused or not self.started:
            status = "paused" if self.paused else "not started"
        recorded = {name: opts[name] for name in _RECORDED_OPTIONS if name in opts}
        options = to_json(recorded | dict.fromkeys(ignored_worker_options(opts), True))
        times = self.started_at, self.stopped_at
        return WorkerRow(self.name, queue_key, concurrency, *times, status, options)

    def _refuse(self, what: str) -> NoReturn:
        raise InputError(f"{self.name!r} is a whole process, and cannot be {what} from outside.")
