"""Names and words the reason that a job blocks its flow.

Every sentence here states something that was read from the server. Where Redis does not show the
cause, the sentence gives the symptom and says so.
"""

from collections.abc import Collection, Mapping
from functools import cached_property

from flowsim.live.health import Health
from flowsim.live.live_queues import LiveQueue
from flowsim.live.reader import LiveJob
from flowsim.live.translation import counted, is_usable_id
from flowsim.live.triage.ancestry import Ancestry
from flowsim.live.triage.blockers import Blocker
from flowsim.live.triage.failed_children import job_row
from flowsim.results.history import label
from flowsim.results.why.findings import Advice
from flowsim.results.why.lookalike_queues import LookalikeQueues
from flowsim.results.why.versions import first_release
from flowsim.results.why.wording import (
    ADD_THE_CHILD_AGAIN,
    ADD_THE_FLOW_AGAIN,
    FREE_THE_PARENT,
    RAISE_THE_LIMIT,
    RESUME_THE_QUEUE,
    quoted,
)
from flowsim.support.markup import clipped
from flowsim.support.times import readable

_KINDS_OF_TROUBLE = {
    "paused": "paused-queue",
    "no worker": "no-worker",
    "dead worker": "crashed-worker",
    "frozen worker": "frozen-worker",
    "idle worker": "workers-stopped",
    "no free slot": "queue-full",
}
_START_A_WORKER = "Start a worker on that queue, or restart its workers if they are running."


def name_of(job: LiveJob) -> str:
    return f"'{label(job_row(job))}'"


def _queue_of(job: LiveJob) -> str:
    return f"queue '{clipped(job.queue.title)}'"


class Diagnoses:
    def __init__(
        self, ancestry: Ancestry, health: Mapping[LiveQueue, Health], lost_parents: Collection[str]
    ) -> None:
        self._parent_of, self._health = ancestry.parent_of, health
        self._lost_parents = lost_parents

    def kind_of(self, blocker: Blocker) -> tuple[str, object] | None:
        """The kind of finding, and whatever else must be equal for two jobs to share one.

        It is None for a failed child with no failure policy, which failed_children.py explains.
        """
        job = blocker.job
        match blocker.reason:
            case "failed" if job.policy:
                return "failed-again" if self._was_added_again(job) else "failed-child", job.policy
            case "failed":
                return ("ignored-option", job.ignored_policy) if job.ignored_policy else None
            case "removed" | "hollow" if job in self._parent_of:
                return "lost-child", self._can_be_added_again(job)
            case "removed" | "hollow":
                return "lost-root", None
            case "completed" | "childless":
                return "never-released", blocker.reason
            case "cycle":
                return "circular-wait", None
            case "unlisted":
                return "unlisted-job", None
            case "hung":
                return "hung-processor" if job.is_locked else "expired-lock", None
        kind = _KINDS_OF_TROUBLE[self._health[job.queue].trouble or ""]
        return "lazy-failure" if kind == "no-worker" and "defa" in job.fields else kind, None

    def describe(self, kind: str, job: LiveJob) -> Advice:
        """What was seen of this job, and the remedy."""
        return {
            "failed-again": self._failed_again,
            "failed-child": self._policy_without_effect,
            "ignored-option": self._ignored_policy,
            "lost-child": self._lost,
            "lost-root": self._lost,
            "never-released": self._never_released,
            "circular-wait": self._cycle,
            "unlisted-job": self._unlisted,
            "hung-processor": self._hung,
            "expired-lock": self._expired_lock,
            "paused-queue": self._paused,
            "no-worker": self._no_worker,
            "lazy-failure": self._no_worker,
            "crashed-worker": self._dead_worker,
            "frozen-worker": self._frozen_worker,
            "workers-stopped": self._idle_workers,
            "queue-full": self._full_queue,
        }[kind](job)

    def _was_added_again(self, job: LiveJob) -> bool:
        """Whether it failed before its parent was added, or an event shows a later second add."""
        failed_at = job.number("finishedOn")
        is_older = 0 < failed_at < self._parent_of[job].number("timestamp")
        return is_older or job.queue.duplicated_at.get(job.id, 0) >= failed_at > 0

    def _can_be_added_again(self, job: LiveJob) -> bool:
        return is_usable_id(job.id) and job.key not in self._lost_parents

    def _failed(self, job: LiveJob) -> str:
        return f"{name_of(job)} failed with {quoted(job.fields.get('failedReason'))}"

    def _failed_again(self, job: LiveJob) -> Advice:
        return (
            f"{self._failed(job)}, and was then added again. A failure policy acts only at the"
            f" moment of failure, so {name_of(self._parent_of[job])} waits for ever.",
            f"Remove a failed job before you add its flow again. {FREE_THE_PARENT}",
        )

    def _policy_without_effect(self, job: LiveJob) -> Advice:
        return (
            f"{self._failed(job)}. It has {job.policy}, yet {name_of(self._parent_of[job])} still"
            " waits for it. The cause is unknown.",
            f"{FREE_THE_PARENT} Check that the workers' BullMQ is as new as the producer's.",
        )

    def _ignored_policy(self, job: LiveJob) -> Advice:
        option = job.ignored_policy or ""
        return (
            f"{self._failed(job)}. It was given {option}, but the BullMQ that added it does not"
            f" know that option and only stored it, so {name_of(self._parent_of[job])} waits for"
            " ever.",
            f"Upgrade producers and workers: Node's BullMQ has {option} from"
            f" {first_release(option)}. {FREE_THE_PARENT}",
        )

    def _lost(self, job: LiveJob) -> Advice:
        message = f"Job '{clipped(job.id)}' is gone from Redis,"
        if parent := self._parent_of.get(job):
            message += f" but is still a dependency of {name_of(parent)}, which waits for ever."
            remedy = ADD_THE_CHILD_AGAIN if self._can_be_added_again(job) else ADD_THE_FLOW_AGAIN
        else:
            message += f" but {_queue_of(job)} still lists it as waiting for children."
            remedy = "Add the flow again, with new ids."
        evictions, advice = _evictions(job)
        return message + evictions, remedy + advice

    def _unlisted(self, job: LiveJob) -> Advice:
        evictions, advice = _evictions(job)
        return (
            f"{name_of(job)} is in none of the lists of {_queue_of(job)}, so no worker finds it"
            f" and its parent waits for ever.{evictions}",
            ADD_THE_FLOW_AGAIN + advice,
        )

    def _never_released(self, job: LiveJob) -> Advice:
        seen = f"{name_of(job)} waits for children, but none is pending."
        if job.state == "completed":
            seen = f"{name_of(self._parent_of[job])} waits for {name_of(job)}, which has completed."
        return f"{seen} So nothing will release it. The cause is unknown.", ADD_THE_FLOW_AGAIN

    def _cycle(self, job: LiveJob) -> Advice:
        return (
            f"{name_of(job)} is among its own descendants, so it waits for itself for ever.",
            "Add the flow again with new ids, and give no child the id of one of its ancestors.",
        )

    def _hung(self, job: LiveJob) -> Advice:
        health = self._health[job.queue]
        return (
            f"{name_of(job)} has been active for {_age(job, health)}, and its worker still holds"
            f" its lock. {health.why_hung(job.id)} What its processor waits for is unknown.",
            "Restart its worker, so that the job runs again, and put a timeout around what the"
            " processor awaits. If such a run is normal, raise --hung-after.",
        )

    def _expired_lock(self, job: LiveJob) -> Advice:
        return (
            f"{name_of(job)} has been active for {_age(job, self._health[job.queue])}. Its lock has"
            f" expired, and {_queue_of(job)} shows no recent check for stalled jobs, though it has"
            " a worker. The cause is unknown.",
            "Run a worker on that queue with skipStalledCheck off.",
        )

    def _paused(self, job: LiveJob) -> Advice:
        return f"{name_of(job)} is in {_queue_of(job)}, which is paused.", RESUME_THE_QUEUE

    def _absence(self, job: LiveJob) -> str:
        if job.queue.shows_its_workers:
            return "Redis lists no connection of that queue's workers."
        return (
            "That queue has no lock or stalled check to show a worker, and whether one is connected"
            " is unknown."
        )

    @cached_property
    def _served(self) -> LookalikeQueues:
        healths = self._health.values()
        return LookalikeQueues(h.queue.key for h in healths if h.has_worker or h.worked_lately)

    def _no_worker(self, job: LiveJob) -> Advice:
        if "defa" in job.fields:
            return (
                f"{name_of(job)} in {_queue_of(job)} is due to fail with"
                f" {quoted(job.fields['defa'])}, but only a worker can fail it."
                f" {self._absence(job)}",
                "Run a worker on the parent's queue, even if it has nothing else to do.",
            )
        message = f"{name_of(job)} is in {_queue_of(job)}, from which nothing takes jobs."
        return self._served.advice(
            job.queue.key, f"{message} {self._absence(job)}", _START_A_WORKER
        )

    def _lockless(self, job: LiveJob) -> str:
        """A sentence about the queue's oldest active job that has lost its lock."""
        look = self._health[job.queue].look
        oldest = min(look.lockless, key=lambda job_id: look.active[job_id].started_at)
        age = readable(max(look.time - (look.active[oldest].started_at or look.time), 0))
        return (
            f"Job '{clipped(oldest)}' in {_queue_of(job)} has been active for {age}, and its lock"
            " has expired."
        )

    def _dead_worker(self, job: LiveJob) -> Advice:
        message = f"{self._lockless(job)} Only a worker can take it back. {self._absence(job)}"
        return message, _START_A_WORKER

    def _frozen_worker(self, job: LiveJob) -> Advice:
        connected = counted(job.queue.connected or 0, "worker")
        return (
            f"{self._lockless(job)} The queue has {connected} connected, but none renews a lock,"
            " waits for jobs or checks for stalls. The cause is unknown: a blocked event loop looks"
            " like this, and so does a suspended process.",
            "Restart the queue's workers. Run any processor that blocks the loop in a sandbox.",
        )

    def _idle_workers(self, job: LiveJob) -> Advice:
        health = self._health[job.queue]
        sign = "A worker has lately checked it for stalled jobs"
        if job.queue.connected:
            sign = f"It has {counted(job.queue.connected, 'worker')} connected"
        return (
            f"{name_of(job)} is in {_queue_of(job)}, which has had jobs ready and started none for"
            f" {readable(health.idle_for)}. {sign}, and it is not paused or rate-limited. The cause"
            " is unknown.",
            "Restart the queue's workers, unless your application has paused them on purpose.",
        )

    def _full_queue(self, job: LiveJob) -> Advice:
        look = self._health[job.queue].look
        most, opening = look.setting("concurrency"), f"{name_of(job)} is in {_queue_of(job)},"
        if most == 0:
            return f"{opening} whose global concurrency is 0.", RAISE_THE_LIMIT
        message = f"{opening} which starts no job, and whose active jobs are all hung."
        if most is not None and len(look.active) >= most:
            return (
                f"{message} They fill its global concurrency of {most:,}.",
                "Restart the workers that hold those jobs, or raise the limit with"
                " setGlobalConcurrency.",
            )
        return message, "Restart the workers that hold those jobs, or start another."


def _age(job: LiveJob, health: Health) -> str:
    return readable(health.look.time - health.look.active[job.id].started_at)


def _evictions(job: LiveJob) -> tuple[str, str]:
    """What the server says of evictions, and what to do, as sentences to append."""
    nodes = job.queue.server.info.values()
    evicted = sum(info.get("evicted_keys", 0) for info in nodes)
    policies = sorted({info.get("maxmemory_policy", "noeviction") for info in nodes})
    seen = " What deleted it is unknown."
    if evicted:
        seen += f" The server has evicted {counted(evicted, 'key')} since it started."
    if policies == ["noeviction"] and not evicted:
        return f"{seen} The server has evicted no key.", " Then find what deletes BullMQ's keys."
    return seen, " Then make sure that Redis's maxmemory-policy is noeviction."
