"""Says why a job that is active does not finish."""

from functools import cached_property, partial
from math import inf

from flowsim.record.format import ResourceWaitRow, UnsettledRow
from flowsim.results.history import READY, Transition
from flowsim.results.why import waiting
from flowsim.results.why.circumstances import cause_unknown
from flowsim.results.why.evidence import MISSING_LOCK
from flowsim.results.why.findings import Advice, Finding, Findings
from flowsim.results.why.wording import at_place, listed
from flowsim.support.bullmq_constants import STALL_DEFAULTS
from flowsim.support.markup import clipped
from flowsim.support.times import readable

_START_A_WORKER = "Start a worker on that queue, and have workers restarted when they die."


class ActiveJobs:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._run = run = findings.run
        self._processors = {row.job: row for row in run.record.unsettled if row.call == "processor"}
        self._waits = {row.job: row for row in run.record.resource_waits if row.end is None}
        refusals = run.record.refusals
        self._refused_at = {row.job: row.time for row in refusals if row.code == MISSING_LOCK[0]}

    def note(self, job: int) -> Finding | None:
        """The job's finding, or None if the run was stopped while it could still go on."""
        run, add = self._run, self._findings.add
        queue, start = run.jobs[job].queue_key, run.history.last_change(job)
        is_over = run.record.outcome != "unfinished"
        if (wait := self._waits.get(job)) and (is_over or job in self._deadlocked):
            place = wait.resource, wait.place
            return add("resource-wait", place, job, partial(self._resource_wait, wait))
        worker = run.worker_at(start.worker, queue, start.time)
        processor = self._processors.get(job)
        if processor is not None and processor.time >= start.time:
            if not is_over:
                return None
            child = self._starved_child(job)
            group = queue, child is None, processor.place
            return add("hung-processor", group, job, partial(self._hung, job, processor, child))
        if worker is not None and worker.status in ("crashed", "closed"):
            how = "died" if worker.status == "crashed" else "was closed"
            since = worker.stopped_at or start.time
        elif self._refused_at.get(job, -1) > start.time:
            how, since = "lost its lock", self._refused_at[job]
        else:
            describe = partial(self._unexplained, start)
            return add("unknown-cause", ("active", queue), job, describe) if is_over else None
        if not run.has_lasted(max(since, run.reconnected_by(None)), self._time_to_recover(queue)):
            return None
        return add("crashed-worker", queue, job, partial(self._abandoned, start, how))

    def _time_to_recover(self, queue: str) -> int:
        """A lock must expire, and then two stalled checks must run, counted from the last start."""
        run, longest = self._run, 0
        for worker in run.workers[queue]:
            options = run.parsed(worker.options)
            names = ("lockDuration", "stalledInterval")
            longest = max(longest, 2 * sum(options.get(n) or STALL_DEFAULTS[n] for n in names))
        return longest

    @cached_property
    def _deadlocked(self) -> set[int]:
        """The jobs that wait for a resource whose holders all wait in the same way."""
        jobs = {job for job, wait in self._waits.items() if wait.holders}
        while free := {job for job in jobs if not jobs.issuperset(self._waits[job].holders)}:
            jobs -= free
        return jobs

    def _resource_wait(self, wait: ResourceWaitRow) -> Advice:
        name = self._run.name
        message = (
            f"The processor of {name(wait.job)} has waited since {readable(wait.start)} for a SimPy"
            f" resource, {clipped(wait.resource)},{at_place(wait.place) or ' in its own code'}."
        )
        holders = [name(job) for job in dict.fromkeys(wait.holders)]
        if len(holders) > 3:
            holders[2:] = [f"{len(holders) - 2:,} more jobs"]
        if wait.job in self._deadlocked:
            return (
                f"{message} It is held by {listed(holders)}, and every holder is itself waiting for"
                " a resource, so they are deadlocked.",
                "Do not ask for a resource while holding one. Or give it more capacity than the"
                " workers' processors can hold while they wait.",
            )
        if holders:
            message += f" It is held by {listed(holders)}."
        return message, "Make sure that whatever takes from the resource gives back, on errors too."

    def _starved_child(self, job: int) -> int | None:
        run, queue = self._run, self._run.jobs[job].queue_key
        for child in run.history.forest.children.get(job, ()):
            if run.jobs[child].queue_key == queue and run.jobs[child].state in READY:
                return child if run.waits[queue].last.cause == waiting.NO_FREE_SLOT else None
        return None

    def _hung(self, job: int, processor: UnsettledRow, child: int | None) -> Advice:
        name = self._run.name
        message = f"{name(job)} is active, but its processor never returns."
        if processor.place:
            message += f" It waits{at_place(processor.place)}."
        if child is None:
            return message, "Put a timeout around what the processor awaits."
        return (
            f"{message} It holds a slot that its child {name(child)} needs.",
            "Do not await a child inside the processor. Call moveToWaitingChildren, which frees"
            " the slot, and throw WaitingChildrenError if it returns true.",
        )

    def _abandoned(self, start: Transition, how: str) -> Advice:
        run, job = self._run, start.job
        worker = clipped(start.worker or "")
        message = f"{run.name(job)} was active on '{worker}' when that worker {how}"
        why, remedy = self._why_no_stalled_check(job)
        if why:
            return f"{message}, and {why}.", remedy
        return f"{message}, and no stalled check has put it back. The cause is unknown.", remedy

    def _why_no_stalled_check(self, job: int) -> Advice:
        run = self._run
        alive = [w for w in run.workers[run.jobs[job].queue_key] if w.status == "running"]
        nobody = f"no worker checks {run.queue(job)} for stalled jobs"
        if not alive:
            return nobody, _START_A_WORKER
        if all(run.parsed(worker.options).get("skipStalledCheck") for worker in alive):
            return nobody, "Turn skipStalledCheck off on at least one of the queue's workers."
        return "", "Start a new worker on that queue, which checks for stalled jobs as it starts."

    def _unexplained(self, start: Transition) -> Advice:
        run, worker = self._run, start.worker or ""
        message = f"{run.name(start.job)} has been active since {readable(start.time)}"
        if worker:
            message += f", when '{clipped(worker)}' fetched it"
        if (start.job, start.attempt) in run.uncalled:
            message += ", and no processor was called for it"
        queue = run.jobs[start.job].queue_key
        return (
            f"{message}. {cause_unknown(run, worker, queue, start.time, inf)}",
            "Make sure that whatever fetches a job also finishes it, and that some worker on the"
            " queue checks for stalled jobs.",
        )
