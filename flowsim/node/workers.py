"""What a Node process reports of its BullMQ workers and their processors. See `js/bullmq.cjs`."""

from dataclasses import dataclass
from typing import Literal

from flowsim.client.codec import Json
from flowsim.hosts.attempts import Injection, OpenAttempt, Thrown
from flowsim.hosts.host import Host
from flowsim.node.commands import JAVASCRIPT
from flowsim.node.messages import bullmq
from flowsim.node.messages.turns import Spend
from flowsim.node.process import NodeProcess
from flowsim.record.format import LeftTimerRow, UnsettledRow
from flowsim.record.traces import QueueTrace


@dataclass
class NodeWorker:
    host: Host
    queue: QueueTrace
    opts: Json
    started_at: int
    stopped_at: int | None = None
    # None means that the worker has the status of its process.
    status: Literal["paused", "closed", "crashed"] | None = None


class Workers:
    def __init__(self, process: NodeProcess, host: Host, is_test: bool) -> None:
        self.all: dict[int, NodeWorker] = {}
        self.calls: dict[int, UnsettledRow] = {}  # of the application, which have not settled
        self._attempts: dict[int, tuple[NodeWorker, OpenAttempt]] = {}
        self._process = process
        self._host = host
        self._world = process.host.world
        self._is_test = is_test  # a test runner deals with assertions and endless tests itself
        process.on_end.append(self._process_ended)
        process.on(bullmq.ScriptsLoaded, self._learn_scripts)
        process.on(bullmq.QueueMade, self._add_queue)
        process.on(bullmq.WorkerStarted, self._add_worker)
        process.on(bullmq.WorkerDid, self._note_event)
        process.on(bullmq.WorkerCrashed, self._note_crash)
        process.on(bullmq.ConcurrencyChanged, self._set_concurrency)
        process.on(bullmq.CallBegan, self._call_began)
        process.on(bullmq.CallEnded, lambda action: self.calls.pop(action.call, None))
        process.on(bullmq.BehaviorFor, self._behavior_for)
        process.on(bullmq.AttemptBegan, self._attempt_began)
        process.on(bullmq.TimerLeft, self._timer_left)
        process.on(bullmq.AttemptEnded, self._attempt_ended)
        process.on(bullmq.AssertionFailed, lambda action: self._assertion_failed(action.error))
        process.on(Spend, self._stay_busy)

    @property
    def is_busy(self) -> bool:
        return bool(self._attempts)

    def describe(self, worker: int) -> tuple[QueueTrace, str]:
        return self.all[worker].queue, self.all[worker].host.name

    def crash_those_of(self, host: Host) -> None:
        for worker in self.all.values():
            if worker.host is host and worker.stopped_at is None:
                self._stop(worker, "crashed")

    def _learn_scripts(self, loaded: bullmq.ScriptsLoaded) -> None:
        origin = f"bullmq {loaded.version or 'of unknown version'} (npm)"
        self._world.wires.learn_scripts(loaded.names, origin)

    def _add_queue(self, made: bullmq.QueueMade) -> None:
        """Register a queue, since its keys alone do not tell where a prefix with a colon ends."""
        queue = self._world.recorder.queue(made.prefix, made.name)
        if made.defaults:
            self._world.notes.queue_defaults[queue.qualified_name] = made.defaults

    def _add_worker(self, started: bullmq.WorkerStarted) -> None:
        queue = self._world.recorder.queue(started.prefix, started.queue)
        host = self._world.hosts[started.process] if started.process else self._host
        self.all[started.worker] = NodeWorker(host, queue, started.opts, self._world.clock.now)

    def _note_event(self, did: bullmq.WorkerDid) -> None:
        worker = self.all[did.worker]
        if worker.stopped_at is not None:
            return
        self._world.notes.worker_event(worker.host.name, worker.queue, did.event, did.error)
        if did.event == "closed":
            self._stop(worker, "closed")
        elif did.event in ("paused", "resumed"):
            worker.status = "paused" if did.event == "paused" else None
            worker.queue.changed(self._world.clock.now)

    def _note_crash(self, crashed: bullmq.WorkerCrashed) -> None:
        self._world.note_fault(self._host.name, "crash")
        if self.all[crashed.worker].stopped_at is None:
            self._stop(self.all[crashed.worker], "crashed")

    def _stop(self, worker: NodeWorker, status: Literal["closed", "crashed"]) -> None:
        worker.status, worker.stopped_at = status, self._world.clock.now
        worker.queue.changed(self._world.clock.now)
        for number, (owner, attempt) in list(self._attempts.items()):
            if owner is worker:
                self._world.attempts.abandon(attempt)
                del self._attempts[number]

    def _set_concurrency(self, change: bullmq.ConcurrencyChanged) -> None:
        opts = self.all[change.worker].opts
        self._world.notes.concurrency(self._host.name, opts["concurrency"], change.concurrency)
        opts["concurrency"] = change.concurrency

    def _process_ended(self, _is_killed: bool) -> None:
        for worker, attempt in self._attempts.values():
            self._world.attempts.abandon(attempt)
            worker.status = worker.status or "crashed"
        self._attempts.clear()
        self.calls.clear()

    def _call_began(self, call: bullmq.CallBegan) -> None:
        world = self._world
        job = call.job_id and world.recorder.job_at(f"{call.queue_key}:{call.job_id}")
        details = call.method, call.queue_key, job.index if job else None, call.place
        self.calls[call.call] = UnsettledRow(world.clock.now, self._host.name, *details)

    def _stay_busy(self, spend: Spend) -> None:
        jobs = [attempt.job for _, attempt in self._attempts.values()]
        only_job = jobs[0] if len(jobs) == 1 else None
        self._world.notes.busy(self._host.name, spend.until, only_job, spend.place)
        self._world.resume_housekeeping()  # a blocked process renews no locks
        self._process.pause_until(spend.until)

    def _behavior_for(self, question: bullmq.BehaviorFor) -> bullmq.ScriptedAttempt:
        key, attempts = question.job, self._world.attempts
        job = self._world.recorder.queue(key["prefix"], key["queue"]).jobs.get(key["id"])
        duration, error, is_final = (
            attempts.injection(job, question.attempts_made) if job else Injection()
        )
        return bullmq.ScriptedAttempt(duration=duration, error=error, is_unrecoverable=is_final)

    def _attempt_began(self, began: bullmq.AttemptBegan) -> None:
        worker = self.all[began.worker]
        job = worker.queue.jobs.get(began.job_id)
        if job is not None and worker.stopped_at is None:
            self._attempts[began.attempt] = worker, self._world.attempts.begin(job, worker.host)
            if not self._is_test:
                self._world.guard.count_if_repeated(job, self._host.name)

    def _timer_left(self, left: bullmq.TimerLeft) -> None:
        if left.attempt in self._attempts:
            job = self._attempts[left.attempt][1].job
            row = LeftTimerRow(self._world.clock.now, job.index, left.delay)
            self._world.notes.left_timers.append(row)

    def _attempt_ended(self, ended: bullmq.AttemptEnded) -> None:
        if ended.attempt not in self._attempts:
            return
        _, attempt = self._attempts.pop(ended.attempt)
        thrown = None
        if (error := ended.error) is not None:
            if error["is_assertion"]:
                self._assertion_failed(error, f", in job {attempt.job.id!r}")
            stack = without_own_frames(error["stack"]) or None
            thrown = Thrown((error["name"],), error["message"], stack)
        if self._world.attempts.end(attempt, thrown):
            self._process.pause_until(self._world.clock.now)

    def _assertion_failed(self, error: bullmq.NodeError, where: str = "") -> None:
        if not self._is_test:
            failure = AssertionError(error["message"])
            vars(failure)["flowsim_place"] = next(iter(error["own_frames"]), "").strip()
            for line in error["own_frames"]:
                failure.add_note(line)
            failure.add_note(f"It stopped the run at {self._world.clock.now} ms{where}.")
            self._world.stop_run(failure)


def without_own_frames(stack: str) -> str:
    return "\n".join(line for line in stack.split("\n") if str(JAVASCRIPT) not in line)
