"""The Record of a run, and its rows. Rows refer to a job by its index in `Record.jobs`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Outcome = Literal["completed", "failed", "stuck", "unfinished", "lost"]
State = Literal[
    "waiting", "prioritized", "delayed", "waiting-children", "active", "completed", "failed"
]

STATES = (
    *("waiting-children", "delayed", "prioritized", "waiting"),
    *("active", "completed", "failed", "removed"),
)
FINISHED = ("completed", "failed")
ENDED = (*FINISHED, "removed")

# 2010-01-01, as Unix time in milliseconds: the default start of a run that has no application and
# no real server. It is far enough back that a timestamp from the real clock can be told apart.
EPOCH = 1_262_304_000_000

# The host name of a Python application. Its row in `calls` has what `main` returned.
APP = "(application)"
# The `call` of the row in `calls` that has a Node command's exit status, and its error if any.
EXIT = "exit"

# These kinds of row in `faults` are planned changes to a pool of workers, and not real faults.
ROUTINE = ("scale-up", "scale-down", "deploy-start", "deploy-stop")

# The target of the rows in `faults` that are about Redis itself.
REDIS = "redis"
# The kinds of Redis's faults, besides "outage". Memory is full while Redis is over its limit and
# can evict nothing.
SERVER_RESTART, FAILOVER = "server restart", "failover"
MEMORY_LIMIT, FULL_MEMORY = "memory limit", "full memory"
# The `script` of a transition, and the `command` of a loss, that came of Redis losing writes.
LOSING_WRITES = ("restartRedis", "failover")

# time, job, from, to, worker, attempt, reason, script
TransitionRow = tuple[int, int, str | None, str, str | None, int, str | None, str]
# time, job, event
EventRow = tuple[int, int, str]

STALLED_CHECK = "moveStalledJobsToWait"


def is_stall(transition: TransitionRow) -> bool:
    """Whether a stalled check took the job from its worker. `reason` may be any error's text."""
    return transition[7] == STALLED_CHECK and transition[2] == "active"


class JobRow(NamedTuple):
    """A job as it is when the run ends."""

    id: str
    name: str
    queue: str
    prefix: str
    parent: int | None
    state: str
    attempts_made: int
    failed_reason: str | None
    return_json: str | None
    last_finish: str | None  # "completed" or "failed", even if it was retried or removed later
    policy: str | None  # the option, such as failParentOnFailure, that it was added with
    deferred_failure: str | None  # what it will fail with when a worker fetches it
    options: str = "{}"  # JSON of the options that it was last added with, but for jobId and parent

    @property
    def queue_key(self) -> str:
        return f"{self.prefix}:{self.queue}"


class WorkerRow(NamedTuple):
    """One life of a worker. A worker that restarts has several rows."""

    name: str
    queue_key: str
    concurrency: int
    started_at: int | None
    stopped_at: int | None
    status: Literal["not started", "running", "paused", "closed", "crashed"]
    options: str = "{}"  # JSON of the options that can change a result, with their defaults


class DropRow(NamedTuple):
    """An add that made no job."""

    time: int
    id: str
    cause: Literal["duplicate", "deduplicated", "other-parent", "missing-parent"]
    existing: int | None  # the job that was there already
    parent: int | None
    parent_key: str | None = None  # as the add gave it, even if there is no such job


class HoldRow(NamedTuple):
    """A span in which a queue gave out no jobs. `end` is None if it lasts."""

    queue_key: str
    cause: Literal["rate limit", "paused"]
    start: int
    end: int | None


class BlockRow(NamedTuple):
    """A completion that was refused, with the pending children and their states."""

    time: int
    job: int
    pending: list[tuple[int, str]]
    unlisted: int = 0  # how many more were pending, since only the first few are listed


class RemovalRow(NamedTuple):
    """One script that took many waiting children out of their lists, one by one."""

    time: int
    parent: int
    waiting: int
    scanned: int  # list entries that a real Redis would look at


class SlotsRow(NamedTuple):
    """A change of a running worker's concurrency. Its WorkerRow has the last value."""

    time: int
    worker: str
    before: int
    after: int


class RefusalRow(NamedTuple):
    """A script that refused to act on a job, with BullMQ's negative error code."""

    time: int
    job: int
    script: str
    code: int


class SignalRow(NamedTuple):
    """A processor that ended with an error that steers the worker, such as DelayedError."""

    time: int
    job: int
    worker: str
    signal: str


class ReuseRow(NamedTuple):
    """The name and parent that a job had before its id was removed and added again."""

    job: int
    name: str
    parent: int | None


class CallRow(NamedTuple):
    time: int
    target: str
    call: str
    result: Any
    error: str | None
    position: int | None = None  # how many transitions there were when the call was sent


class ErrorRow(NamedTuple):
    time: int
    job: int
    worker: str
    attempt: int
    error: str
    traceback: str | None
    by_processor: bool = True  # False if BullMQ's own code threw it


class FaultRow(NamedTuple):
    time: int
    target: str
    fault: str
    until: int | None
    position: int | None = None  # how many transitions there were when it struck
    reconnects_at: int | None = None  # after an outage, by BullMQ's default retries

    @property
    def is_outage(self) -> bool:
        """Whether Redis was unreachable."""
        return self.fault in ("outage", SERVER_RESTART)


class LossRow(NamedTuple):
    """An unfinished job that vanished from Redis, though no BullMQ script removed it.

    Either its hash went, or its id was taken out of the list or set of its state.
    """

    time: int
    job: int
    state: str  # the state that the job was in
    # Such as FLUSHALL or DEL, or "user_script", "eviction" or "expiry". It is "unknown" for a job
    # that is first missed when the run ends, and `time` is then that of its last change.
    command: str


class LostWritesRow(NamedTuple):
    """A restart or a failover in which Redis lost its latest writes."""

    time: int
    cause: Literal["restartRedis", "failover"]
    since: int | None  # the writes after this time were lost, or with None all of them


class RollbackRow(NamedTuple):
    """A job whose latest moves Redis lost."""

    time: int
    job: int
    before: str  # its state just before the loss
    state: str  # the state that it went back to, which is "removed" if its add was lost
    starts: int  # how many of its starts were lost
    had_completed: bool  # whether a completion was lost


class MemoryLimitRow(NamedTuple):
    """A change of Redis's `maxmemory` or `maxmemory-policy`."""

    time: int
    limit: int  # in bytes, or 0 for none
    policy: str


class EvictionRow(NamedTuple):
    """One of BullMQ's keys that Redis evicted, other than a job's hash."""

    time: int
    queue_key: str
    job: int | None  # whose key it was, or None for one of the queue's own
    part: str  # the end of the key, such as "lock", "dependencies", "id" or "wait"


class DenialRow(NamedTuple):
    """The calls of one kind that Redis turned down for one client, during one fault."""

    time: int  # of the first denied call
    last: int
    error: Literal["OOM", "READONLY"]
    host: str | None  # None for a scenario's own calls, and those made on a Simulation
    call: str  # the script or the command
    queue_key: str | None
    job: int | None  # the job that the call was about, if any
    calls: int = 1


class ImposedFailureRow(NamedTuple):
    """A failure that BullMQ decided on, without calling the job's processor."""

    position: int  # in `transitions`, of the job's move to failed
    job: int
    cause: Literal["stalled", "child", "started too often"]
    child: int | None = None  # the child whose failure caused it, under failParentOnFailure


class UncalledRow(NamedTuple):
    """A start of a job for which no Worker called its processor."""

    job: int
    attempt: int  # as in `transitions`


class OutlastedRow(NamedTuple):
    """A start of a job whose processor was still running when the job left `active`."""

    job: int
    attempt: int  # as in `transitions`


class SettingRow(NamedTuple):
    """A change of a queue's global concurrency or global rate limit."""

    time: int
    queue_key: str
    name: str  # "concurrency", "max" or "duration"
    value: int | None  # None when it is removed


class SchedulerRow(NamedTuple):
    """A job scheduler that exists when the run ends."""

    queue_key: str
    id: str
    next_at: int  # in the run's time
    fields: dict[str, str]  # its stored settings, such as `every`, `pattern` and `limit`
    jobs: list[int]  # the jobs that it made which are still in Redis, in any state
    stale_job: int | None = None  # its next job, if that has other data than its template


class IgnoredUpsertRow(NamedTuple):
    """The last upsert of a job scheduler, if that succeeded and yet left old settings in place."""

    time: int
    queue_key: str
    id: str
    settings: list[str]  # among "every", "pattern", "tz" and "data"


class LeftTimerRow(NamedTuple):
    """A processor that set a timer, and returned without waiting for it or anything else."""

    time: int
    job: int
    delay: int


class UnsettledRow(NamedTuple):
    """A call in a living host that had not returned when the run ended."""

    time: int  # when it was made
    host: str
    call: str  # "processor", or a method such as "Worker.close" or "Job.waitUntilFinished"
    queue_key: str | None
    job: int | None
    place: str | None  # FILE:LINE, where the user's code waits or made the call


class ResourceWaitRow(NamedTuple):
    """A processor's wait for a SimPy resource, container or store."""

    job: int
    start: int
    end: int | None  # None if it still waits
    resource: str  # its class and capacity, such as "Resource(capacity=2)"
    place: str | None  # FILE:LINE in the user's code
    holders: list[int]  # if it still waits, the jobs whose processors are known to hold it


WorkerEvent = Literal["pause", "resume", "close", "paused", "resumed", "closed", "error", "raised"]


class WorkerEventRow(NamedTuple):
    """A call of a worker's `pause`, `resume` or `close`, or an event that the worker emitted.

    "raised" means that its `run` ended with an error.
    """

    time: int
    worker: str
    queue_key: str
    event: WorkerEvent
    error: str | None = None  # the message, if there was an error


class FetchRow(NamedTuple):
    """What a real client's workers on one queue had last asked of Redis when the run ended."""

    worker: str
    queue_key: str
    last_fetch: int | None  # its last moveToActive, or finish that asked for the next job
    blocked_since: int | None  # when its blocking read for jobs began, if that is still open


class ConnectionRow(NamedTuple):
    """One connection of a real client to Redis."""

    host: str
    opened_at: int
    closed_at: int | None
    was_cut: bool  # by an outage, by the server or by a timeout
    blocks_on: str | None  # the key of the queue whose jobs it has waited for


class BusyRow(NamedTuple):
    """A span in which a process's event loop was blocked by its own code."""

    host: str
    start: int
    end: int
    job: int | None  # whose processor it was, if known
    place: str | None


@dataclass(frozen=True, repr=False)
class Record:
    """Everything that results are made from. It is flat, so that it can be saved and pickled."""

    seed: int
    scripts: str  # the BullMQ package whose Lua ran
    outcome: Outcome
    stop_reason: str | None
    endless: bool  # the guard against endless runs stopped it
    end_time: int
    jobs: list[JobRow]
    transitions: Sequence[TransitionRow]
    events: Sequence[EventRow]
    calls: list[CallRow]
    errors: list[ErrorRow]
    faults: list[FaultRow]
    workers: list[WorkerRow]
    drops: list[DropRow]
    holds: list[HoldRow]
    blocks: list[BlockRow]
    # time, job, and when it is due, for each time that a delay was set
    delays: list[tuple[int, int, int]]
    removals: list[RemovalRow]
    # What each job that ended in waiting-children was waiting for.
    pending: dict[int, list[int]]
    # For each job whose root has been removed, how many of its keys are still in Redis.
    orphans_keys: dict[int, int]
    # By command, the socket_timeout in seconds that cut short an application's blocking read.
    socket_timeouts: dict[str, float]
    # The fields from here on are empty in a result that was saved as version 1.
    #
    # The allowed addresses that the run used. If there are any, it may not repeat.
    outside: list[str] = field(default_factory=list)
    slots: list[SlotsRow] = field(default_factory=list)
    refusals: list[RefusalRow] = field(default_factory=list)
    signals: list[SignalRow] = field(default_factory=list)
    reuses: list[ReuseRow] = field(default_factory=list)
    # The `defaultJobOptions` of each Queue that was given some, by its qualified name.
    queue_defaults: dict[str, dict[str, Any]] = field(default_factory=dict)
    # The Unix time, in milliseconds, at which the run began.
    start: int = EPOCH
    # The real work that was in progress while virtual time passed, at the pace of real time.
    slowed_by: list[str] = field(default_factory=list)
    # The real work that overlapped, so that the order in which it ended could have changed the run.
    raced: list[str] = field(default_factory=list)
    losses: list[LossRow] = field(default_factory=list)
    imposed_failures: list[ImposedFailureRow] = field(default_factory=list)
    uncalled: list[UncalledRow] = field(default_factory=list)
    outlasted: list[OutlastedRow] = field(default_factory=list)
    settings: list[SettingRow] = field(default_factory=list)
    schedulers: list[SchedulerRow] = field(default_factory=list)
    unsettled: list[UnsettledRow] = field(default_factory=list)
    resource_waits: list[ResourceWaitRow] = field(default_factory=list)
    worker_events: list[WorkerEventRow] = field(default_factory=list)
    fetches: list[FetchRow] = field(default_factory=list)
    connections: list[ConnectionRow] = field(default_factory=list)
    busy: list[BusyRow] = field(default_factory=list)
    lost_writes: list[LostWritesRow] = field(default_factory=list)
    rollbacks: list[RollbackRow] = field(default_factory=list)
    memory_limits: list[MemoryLimitRow] = field(default_factory=list)
    evictions: list[EvictionRow] = field(default_factory=list)
    denials: list[DenialRow] = field(default_factory=list)
    ignored_upserts: list[IgnoredUpsertRow] = field(default_factory=list)
    left_timers: list[LeftTimerRow] = field(default_factory=list)

    @property
    def failed_exits(self) -> list[str]:
        """What went wrong with each Node command that failed, with the end of its output."""
        return [row.error for row in self.calls if row.call == EXIT and row.error]
