"""Says why a job that is waiting, or delayed, is not started."""

from collections.abc import Hashable
from functools import cached_property, partial
from operator import attrgetter

from flowsim.record.format import APP, FULL_MEMORY, UnsettledRow, WorkerEventRow
from flowsim.results.history import grouped
from flowsim.results.why import waiting
from flowsim.results.why.findings import Advice, Finding, Findings, Kind
from flowsim.results.why.limits import note_socket_timeout
from flowsim.results.why.lookalike_queues import LookalikeQueues
from flowsim.results.why.redis_faults import note_denied_fetch
from flowsim.results.why.silent_workers import note_silent_worker, silent_worker
from flowsim.results.why.wording import RAISE_THE_LIMIT, RESUME_THE_QUEUE, at_place, quoted
from flowsim.support.times import readable

# In a run that was stopped, a pause or a gap between workers counts once it has lasted this long.
_LONG_STOP = 60_000
_LONG_JOB = 300_000
_FREE_A_SLOT = "End the jobs that hold the slots, or raise the workers' concurrency."
_REVIVALS = {
    "paused": "call resume() on the paused worker",
    "not started": "call run() on the worker, which has autorun set to false",
}


class ReadyJobs:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._run = run = findings.run
        self._pauses = {hold.queue_key: hold for hold in run.record.holds if hold.end is None}
        self._statuses = {
            key: {w.status for w in rows} for key, rows in run.workers.items() if rows
        }
        self._is_over = run.record.outcome != "unfinished"
        self._shared: dict[Hashable, Finding | None] = {}
        self._fetched = {row.queue_key for row in run.record.fetches}
        self._lookalikes = LookalikeQueues(self._statuses)

    def note(self, job: int) -> Finding | None:
        """The job's finding, or None if the run was stopped while it could still go on."""
        row = self._run.jobs[job]
        # A backlog can be huge, so what holds for a whole queue is worked out only once.
        alike = row.prefix, row.queue, row.state, row.deferred_failure
        if alike in self._shared:
            if (finding := self._shared[alike]) is not None:
                finding.jobs[job] = None
            return finding
        is_backlog = self._is_plain_backlog(row.queue_key)
        finding = None if is_backlog else self._note(job)
        if is_backlog or self._is_over:
            self._shared[alike] = finding
        return finding

    def _is_plain_backlog(self, queue: str) -> bool:
        """Whether the run was stopped while a limit, or a passing fault, held this queue back."""
        if self._is_over or queue not in self._statuses or queue in self._pauses:
            return False
        cause = self._run.waits[queue].last.cause
        if cause == waiting.NO_FREE_SLOT:
            return queue not in self._long_holders
        if cause == waiting.GLOBAL_CONCURRENCY:
            return "running" in self._statuses[queue]
        if cause == waiting.UNKNOWN:
            # Only a real client's fetches are recorded, so only then can more be said.
            return queue not in self._fetched
        return cause in (waiting.RATE_LIMIT, waiting.OUTAGE, waiting.BLOCKED, waiting.DENIED)

    def _note(self, job: int) -> Finding | None:
        run, row = self._run, self._run.jobs[job]
        queue, add = row.queue_key, self._findings.add
        kind: Kind
        if queue not in self._statuses:
            kind = "lazy-failure" if row.deferred_failure else "no-worker"
            return add(kind, queue, job, partial(self._no_worker, job))
        if pause := self._pauses.get(queue):
            if not self._is_over and not run.has_lasted(
                max(run.ready_at(job), pause.start), _LONG_STOP
            ):
                return None
            return add("paused-queue", queue, job, partial(self._paused_queue, job))
        wait, ready_at = run.waits[queue].last, run.ready_at(job)
        since = max(ready_at, wait.start)
        is_full = wait.cause in (waiting.GLOBAL_CONCURRENCY, waiting.NO_FREE_SLOT)
        if raised := self._last_to_raise(queue):
            kind, describe = "workers-stopped", partial(self._failed_workers, job, raised)
        elif is_full and "running" in self._statuses[queue]:
            kind, describe = "queue-full", partial(self._full_queue, job, wait.cause)
        elif wait.cause == waiting.DENIED or queue in self._denied_to_the_end:
            return note_denied_fetch(self._findings, job)
        elif self._timed_out(queue, ready_at):
            return note_socket_timeout(self._findings, job)
        elif fetch := silent_worker(run, queue, since):
            return note_silent_worker(self._findings, fetch, job)
        elif statuses := self._stopped_statuses(queue, wait.cause):
            kind = "crashed-worker" if statuses == ["crashed"] else "workers-stopped"
            describe = partial(self._stopped_workers, job, statuses)
        else:
            kind, describe = "unknown-cause", partial(self._unexplained, job)
            since = max(since, self._last_starts.get(queue, 0), run.reconnected_by(None))
        return add(kind, queue, job, describe) if run.has_lasted(since, _LONG_STOP) else None

    @cached_property
    def _denied_to_the_end(self) -> set[str | None]:
        """The queues whose fetches have got OOM, if Redis is still full. No worker would help."""
        record = self._run.record
        full = [row.time for row in record.faults if row.fault == FULL_MEMORY and row.until is None]
        fetches = (row for row in record.denials if row.call == "moveToActive")
        return {r.queue_key for r in fetches if full and r.error == "OOM" and r.last >= full[-1]}

    @cached_property
    def _last_starts(self) -> dict[str, int]:
        """When a job last started in each queue."""
        return {
            self._run.jobs[job].queue_key: time
            for time, job, _, state, *_ in self._run.record.transitions
            if state == "active"
        }

    @cached_property
    def _long_holders(self) -> dict[str, UnsettledRow]:
        """By queue, an application's oldest running processor, if all there have run for long."""
        run = self._run
        running = (row for row in run.record.unsettled if row.call == "processor")
        return {
            queue: min(rows, key=attrgetter("time"))
            for queue, rows in grouped(running, attrgetter("queue_key")).items()
            if queue in self._fetched and all(run.has_lasted(row.time, _LONG_JOB) for row in rows)
        }

    def _timed_out(self, queue: str, ready_at: int) -> bool:
        """Whether a worker that was up when the job was due had its wait for jobs time out."""
        run = self._run
        if not run.record.socket_timeouts or not run.has_lasted(ready_at, _LONG_STOP):
            return False
        cut = {row.host for row in run.record.connections if row.was_cut and row.blocks_on == queue}
        workers = (w for w in run.workers[queue] if w.name in cut and w.status != "paused")
        return any(worker.stopped_at is None or worker.stopped_at > ready_at for worker in workers)

    def _last_to_raise(self, queue: str) -> WorkerEventRow | None:
        """The latest error, if the `run` of every worker of the queue has ended with one."""
        run = self._run
        events = (run.worker_events.get((w.name, queue), []) for w in run.workers[queue])
        raised = {row for rows in events for row in rows if row.event == "raised"}
        return max(raised) if len(raised) == len(run.workers[queue]) else None

    def _stopped_statuses(self, queue: str, cause: str) -> list[str]:
        """What each of the queue's workers is, if none of them is taking jobs."""
        others: list[str] = sorted(self._statuses[queue] - {"running"})
        if "running" not in self._statuses[queue]:
            return others
        # A worker's status changes only when its close() or pause() has returned.
        if cause == waiting.NO_LIVE_WORKER:
            return [*others, "closing"]
        return sorted({*others, "paused"}) if cause == waiting.WORKERS_PAUSED else []

    def _no_worker(self, index: int) -> Advice:
        run, job = self._run, self._run.jobs[index]
        if job.deferred_failure:
            return (
                f"{run.name(index)} is due to fail with {quoted(job.deferred_failure)}, but only a"
                f" worker can fail it, and {run.queue(index)} has none.",
                "Run a worker on the parent's queue, even if it has nothing else to do.",
            )
        message = f"{run.name(index)} is in {run.queue(index)}, which has no worker."
        return self._lookalikes.advice(job.queue_key, message, "Start a worker on that queue.")

    def _paused_queue(self, job: int) -> Advice:
        run = self._run
        message = f"{run.name(job)} is in {run.queue(job)}, which is paused."
        paused_at = self._pauses[run.jobs[job].queue_key].start
        calls = run.record.calls
        if any((row.call, row.time) == ("obliterate", paused_at) and row.error for row in calls):
            message += " obliterate pauses a queue, and leaves it paused when it is refused."
        return message, RESUME_THE_QUEUE

    def _full_queue(self, job: int, cause: str) -> Advice:
        run, queue = self._run, self._run.jobs[job].queue_key
        if not self._is_over:
            return self._still_full(job, self._long_holders[queue])
        message = f"{run.name(job)} is in {run.queue(job)}, which never has a free slot."
        if cause == waiting.NO_FREE_SLOT:
            return message, _FREE_A_SLOT
        *_, limit = (
            s for s in run.record.settings if (s.queue_key, s.name) == (queue, "concurrency")
        )
        return (
            f"{message} Its global concurrency was set to {limit.value or 0:,} at"
            f" {readable(limit.time)}, and that many jobs are active.",
            RAISE_THE_LIMIT,
        )

    def _still_full(self, job: int, holder: UnsettledRow) -> Advice:
        run = self._run
        place = f", and waits{at_place(holder.place)}" if holder.place else ""
        return (
            f"{run.overdue(job)}, and {run.queue(job)} has no free slot."
            f" {run.name(holder.job or 0)} has run since {readable(holder.time)}{place}. Whether it"
            " would finish is unknown, since the run was stopped.",
            _FREE_A_SLOT,
        )

    def _stopped_workers(self, job: int, statuses: list[str]) -> Advice:
        run = self._run
        revival = next((_REVIVALS[s] for s in statuses if s in _REVIVALS), "start a new worker")
        state = " or ".join(statuses)
        message = f"{run.name(job)} is in {run.queue(job)}, whose workers are {state}."
        stops = {worker.stopped_at for worker in run.workers[run.jobs[job].queue_key]}
        for row in run.record.calls:
            if (row.target, row.call) == (APP, "main") and stops == {row.time}:
                return (
                    f"{message} The application returned at {readable(row.time)}.",
                    "Let the application wait until its jobs have finished.",
                )
        return message, f"To get the queue going, {revival}."

    def _failed_workers(self, job: int, raised: WorkerEventRow) -> Advice:
        run = self._run
        return (
            f"{run.name(job)} is in {run.queue(job)}, whose worker stopped at"
            f" {readable(raised.time)}: its run() raised {quoted(raised.error)}.",
            "Fix that error. To see such errors, turn autorun off and await run().",
        )

    def _unexplained(self, job: int) -> Advice:
        run = self._run
        return (
            f"{run.overdue(job)}, although {run.queue(job)} has a running worker. The cause is"
            " unknown.",
            "Check the queue's limits, and what holds the workers' slots. Then try a new worker.",
        )
