"""Says why a job that is ready, or active, will never finish."""

import re
from collections import Counter
from difflib import get_close_matches
from functools import cached_property, partial

from flowsim.record.format import ENDED
from flowsim.results.why.findings import Advice, Finding, Findings, Kind
from flowsim.results.why.limits import note_socket_timeout
from flowsim.results.why.wording import quoted, sentences
from flowsim.support.markup import clipped

_DIGITS = re.compile(r"\d+")
_MOST_NAMES_TO_COMPARE = 300
_REVIVALS = {
    "paused": "call resume() on the paused worker",
    "not started": "call run() on the worker, which has autorun set to false",
}


class IdleJobs:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._run = run = findings.run
        self._paused = {h.queue_key for h in run.record.holds if h.end is None}
        self._statuses = {key: {w.status for w in rows} for key, rows in run.workers.items()}

    def note(self, index: int) -> Finding | None:
        """The job's finding, or None if the run was stopped while it could still go on."""
        run, job = self._run, self._run.jobs[index]
        statuses = self._statuses.get(job.queue_key)
        kind: Kind
        if not statuses:
            kind = "lazy-failure" if job.deferred_failure else "no-worker"
            describe = self._no_worker
        elif run.record.outcome == "unfinished":
            return None
        elif job.state == "active":
            return self._note_active(index)
        elif job.queue_key in self._paused:
            kind, describe = "paused-queue", self._paused_queue
        elif (
            run.record.socket_timeouts
            and not self._active[job.queue_key]
            and ("running" in statuses or job.state == "delayed")
        ):
            return note_socket_timeout(self._findings, index)
        elif "running" in statuses:
            kind, describe = "queue-full", self._full_queue
        else:
            kind = "crashed-worker" if statuses == {"crashed"} else "workers-stopped"
            describe = self._stopped_workers
        return self._findings.add(kind, job.queue_key, index, partial(describe, index))

    @cached_property
    def _active(self) -> Counter[str]:
        return Counter(job.queue_key for job in self._run.jobs if job.state == "active")

    @cached_property
    def _last_refusals(self) -> dict[int, int]:
        """When BullMQ last refused to finish each job."""
        refusals = self._run.record.refusals
        return {row.job: row.time for row in refusals if row.script == "moveToFinished"}

    def _note_active(self, index: int) -> Finding:
        run, add = self._run, self._findings.add
        queue = run.jobs[index].queue_key
        start = run.history.last_change(index)
        time, holder = start.time, start.worker
        worker = run.worker_at(holder, time)
        has_died = worker is None or worker.status == "crashed"
        if has_died or self._last_refusals.get(index, -1) > time:
            abandoned = partial(self._abandoned, index, holder, has_died)
            return add("crashed-worker", queue, index, abandoned)
        children = run.history.forest.children.get(index, ())
        starved = [c for c in children if run.jobs[c].queue_key == queue]
        child = next((c for c in starved if run.jobs[c].state not in (*ENDED, "active")), None)
        describe = partial(self._hung, index, child)
        return add("hung-processor", (queue, child is None), index, describe)

    def _no_worker(self, index: int) -> Advice:
        run, job = self._run, self._run.jobs[index]
        if job.deferred_failure:
            return (
                f"{run.name(index)} is due to fail with {quoted(job.deferred_failure)}, but only a"
                f" worker can fail it, and {run.queue(index)} has none.",
                "Run a worker on the parent's queue, even if it has nothing else to do.",
            )
        message = f"{run.name(index)} is in {run.queue(index)}, which has no worker."
        other = self._similar_served_queue(job.queue)
        if other is None:
            return message, "Start a worker on that queue."
        part = "prefix" if other.endswith(f":{job.queue}") else "queue name"
        return (
            f"{message} Its full name is '{clipped(job.queue_key)}', and there are workers on"
            f" '{clipped(other)}'.",
            f"If these are meant to be one queue, give the job and the workers the same {part}."
            " Otherwise start a worker on it.",
        )

    @cached_property
    def _served(self) -> dict[str, str]:
        return {key.rpartition(":")[2].casefold(): key for key in self._statuses}

    def _similar_served_queue(self, queue: str) -> str | None:
        name, served = queue.casefold(), self._served
        if name in served or len(served) > _MOST_NAMES_TO_COMPARE:
            return served.get(name)
        # Queues that differ only in a number, such as shards, are meant to differ.
        others = [other for other in served if _DIGITS.sub("0", other) != _DIGITS.sub("0", name)]
        close = get_close_matches(name, others, n=1, cutoff=0.85)
        return served[close[0]] if close else None

    def _paused_queue(self, index: int) -> Advice:
        run = self._run
        refused = any(row.call == "obliterate" and row.error for row in run.record.calls)
        return (
            sentences(
                f"{run.name(index)} is in {run.queue(index)}, which is paused.",
                "obliterate pauses a queue, and leaves it paused when it is refused."
                if refused
                else "",
            ),
            "Call resume() on the queue.",
        )

    def _full_queue(self, index: int) -> Advice:
        run, queue = self._run, self._run.jobs[index].queue_key
        message = f"{run.name(index)} is in {run.queue(index)}, which never has a free slot."
        slots = sum(w.concurrency for w in run.workers[queue] if w.status == "running")
        if self._active[queue] < slots and run.version.has("setGlobalConcurrency"):
            return (
                f"{message} Its workers have room, so its global concurrency is the limit.",
                "Raise the limit with setGlobalConcurrency.",
            )
        return message, "End the jobs that hold the slots, or raise the workers' concurrency."

    def _stopped_workers(self, index: int) -> Advice:
        run = self._run
        statuses = sorted(self._statuses[run.jobs[index].queue_key])
        revival = next((_REVIVALS[s] for s in statuses if s in _REVIVALS), "start a new worker")
        return (
            f"{run.name(index)} is in {run.queue(index)}, whose workers are"
            f" {' or '.join(statuses)}.",
            f"To get the queue going, {revival}.",
        )

    def _abandoned(self, index: int, holder: str | None, has_died: bool) -> Advice:
        run, how = self._run, "died" if has_died else "lost its lock"
        alive = [w for w in run.workers[run.jobs[index].queue_key] if w.status == "running"]
        remedy = "Start a worker on that queue, and have workers restarted when they die."
        if any(run.parsed(worker.options).get("skipStalledCheck") for worker in alive):
            remedy = "Turn skipStalledCheck off on at least one of the queue's workers."
        return (
            f"{run.name(index)} was active on '{clipped(holder or '')}' when that worker {how}, and"
            f" no worker checks {run.queue(index)} for stalled jobs.",
            remedy,
        )

    def _hung(self, index: int, child: int | None) -> Advice:
        name = self._run.name
        message = f"{name(index)} is active, but its processor never returns."
        if child is None:
            return message, "Put a timeout around what the processor awaits."
        return (
            f"{message} It holds a slot that its child {name(child)} needs.",
            "Do not await a child inside the processor. Call moveToWaitingChildren, which frees"
            " the slot, and throw WaitingChildrenError if it returns true.",
        )
