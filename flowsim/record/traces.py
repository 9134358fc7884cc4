"""What is known of each queue and job while a run goes on."""

from collections.abc import Callable
from typing import Any, Final

from flowsim.record.format import STATES

STATE_OF_KEY: Final = {
    "wait": "waiting",
    "paused": "waiting",  # where BullMQ 4 and 5 keep the jobs of a paused queue
    "prioritized": "prioritized",
    "delayed": "delayed",
    "waiting-children": "waiting-children",
    "active": "active",
    "marker": "",  # not a state, but it wakes workers
}

# Bits for a parent's collections of children: dependencies, processed, and ignored failures.
PENDING: Final = 1
PROCESSED: Final = 2
IGNORED: Final = 4


class QueueTrace:
    def __init__(self, prefix: str, name: str) -> None:
        self.prefix = prefix
        self.name = name
        self.qualified_name = f"{prefix}:{name}"
        self.base = f"{prefix}:{name}:"
        self.jobs: dict[str, JobTrace] = {}
        self.counts: dict[str | None, int] = dict.fromkeys((None, *STATES), 0)
        self.has_lost_keys = False  # to eviction, so its lists may not be as `counts` says
        self.changed_at = 0
        self.limits_changed_at = -1
        # Each is called once, at the next change, in the order in which they were added.
        self.on_next_change: dict[Callable[[], None], None] = {}

    def changed(self, time: int) -> None:
        self.changed_at = time
        if self.on_next_change:
            listeners, self.on_next_change = self.on_next_change, {}
            for listener in listeners:
                listener()

    def limits_changed(self, time: int) -> None:
        """Note a change of a limit. No marker announces it, so workers find out by polling."""
        self.limits_changed_at = time
        self.changed(time)


class JobTrace:
    """What is known of one job id. It is kept after Redis has forgotten the job."""

    __slots__ = (
        "attempts_made",
        "children",
        "finish",
        "finish_rank",
        "generation",
        "id",
        "index",
        "last_processed",
        "lives",
        "name",
        "options",
        "parent",
        "payload",
        "policy",
        "position",
        "queue",
        "reason",
        "row_index",
        "starts",
        "state",
        "worker",
    )

    def __init__(self, index: int, queue: QueueTrace, job_id: str) -> None:
        self.index = index
        # The same number, untyped, so that compiled code shares one int among all the job's rows.
        self.row_index: Any = index
        self.queue = queue
        self.id = job_id
        self.name = ""
        self.options = "{}"  # as stored
        self.state: str | None = None
        self.parent: JobTrace | None = None
        self.children: Children | None = None
        self.position = 0  # among its parent's children
        self.policy: str | None = None
        self.lives = 0  # how often this id has been added
        self.generation = 0  # 0 if the run was given it, or 1 more than the job that added it
        self.starts = 0
        self.last_processed = 0  # the latest start for which a processor was called
        self.attempts_made = 0  # set when the job is removed; until then its hash has this
        self.worker: str | None = None
        self.reason: str | None = None  # why it is about to leave `active`
        self.finish: str | None = None  # how it last finished
        self.finish_rank = 0  # orders jobs by when they last finished
        self.payload: str | None = None  # the last finish's JSON value or failure reason

    @property
    def key(self) -> str:
        return self.queue.base + self.id

    def attach_to(self, parent: "JobTrace", policy: str | None) -> None:
        children = parent.children = parent.children or Children()
        if self.parent is not parent:
            self.parent, self.position = parent, len(children.jobs)
            children.jobs.append(self)
            children.hints.append(0)
        self.policy = policy
        children.hints[self.position] |= PROCESSED if self.state == "completed" else PENDING


class Children:
    """The jobs that were ever attached to one parent, in order.

    Each has a byte in `hints`, with a bit for each of the parent's collections that it may be in.
    Paging through one collection can then skip the other children without asking the store.
    """

    __slots__ = ("hints", "jobs")

    def __init__(self) -> None:
        self.jobs: list[JobTrace] = []
        self.hints = bytearray()

    def note(self, child: JobTrace, state: str) -> None:
        hint = self.hints[child.position]
        if state == "completed":
            hint = hint & ~PENDING | PROCESSED
        elif state == "failed":
            hint = hint & ~PENDING | IGNORED if child.policy else hint
        else:
            hint = hint & ~PENDING if state == "removed" else hint | PENDING
        self.hints[child.position] = hint
