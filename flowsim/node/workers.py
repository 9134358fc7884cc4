"""What a Node process reports of its BullMQ workers and their processors. See `js/bullmq.cjs`."""

import re
from dataclasses import dataclass
from typing import Any, TypedDict

from flowsim.client.codec import Json
from flowsim.node.commands import JAVASCRIPT
from flowsim.node.process import NodeProcess
from flowsim.record.traces import JobTrace, QueueTrace
from flowsim.support.errors import RateLimitError
from flowsim.timing.triggers import FINISHING

_LIBRARY_FRAME = re.compile(r"node:|/node_modules/|\(<anonymous>\)")
_STEERING_ERRORS = ("DelayedError", "WaitingChildrenError", "WaitingError", "RateLimitError")


class NodeError(TypedDict):
    name: str
    message: str
    stack: str
    isAssertion: bool


@dataclass
class NodeWorker:
    queue: QueueTrace
    opts: Json
    started_at: int
    stopped_at: int | None = None
    status: str | None = None  # None while it follows its process


class Workers:
    def __init__(self, process: NodeProcess, stops_on_assertions: bool) -> None:
        self.all: dict[int, NodeWorker] = {}
        self.attempts: dict[int, tuple[NodeWorker, JobTrace, int]] = {}  # that are running
        self.repeats = 0  # starts of jobs that are repeated with no end
        self._process = process
        self._world = process.host.world
        self._name = process.host.name
        self._stops_on_assertions = stops_on_assertions
        process.on_end.append(self._process_ended)
        process.handlers |= {
            "scripts": self._learn_scripts,
            "queue": self._add_queue,
            "worker": self._add,
            "status": self._set_status,
            "concurrency": self._set_concurrency,
            "inject": self._inject,
            "processing": self._attempt_began,
            "processed": self._attempt_ended,
            "assertion": self._assertion_failed,
        }

    @property
    def is_busy(self) -> bool:
        """A worker that was crashed, or closed by force, has abandoned its attempts."""
        return any(worker.stopped_at is None for worker, _, _ in self.attempts.values())

    def queue_of(self, worker: int) -> QueueTrace:
        return self.all[worker].queue

    def _learn_scripts(self, names: dict[str, str], version: str | None) -> None:
        self._world.wires.script_names |= names
        self._world.scripts_origin = f"bullmq {version or 'of unknown version'} (npm)"

    def _add_queue(self, name: str, prefix: str, defaults: Json | None) -> None:
        """A queue's keys alone do not tell where a prefix with a colon ends."""
        self._world.recorder.queue(prefix, name)
        if defaults:
            self._world.notes.queue_defaults[f"{prefix}:{name}"] = defaults

    def _add(self, number: int, name: str, prefix: str, opts: Json) -> None:
        queue = self._world.recorder.queue(prefix, name)
        self.all[number] = NodeWorker(queue, opts, self._world.clock.now)

    def _set_status(self, number: int, event: str) -> None:
        worker, now = self.all[number], self._world.clock.now
        worker.queue.changed(now)
        if event == "crashed":
            self._world.note_fault(self._name, "crash")
        if worker.stopped_at is None:
            worker.status = None if event == "resumed" else event
            worker.stopped_at = now if event in ("closed", "crashed") else None

    def _set_concurrency(self, number: int, concurrency: int) -> None:
        opts = self.all[number].opts
        self._world.notes.concurrency(self._name, opts["concurrency"], concurrency)
        opts["concurrency"] = concurrency

    def _process_ended(self, _is_killed: bool) -> None:
        for worker, _, _ in self.attempts.values():
            worker.queue.changed(self._world.clock.now)  # its locks are no longer renewed
            worker.status = worker.status or "crashed"
        self.attempts.clear()

    def _inject(self, prefix: str, queue: str, job_id: str, attempts_made: int) -> list[Any]:
        job = self._world.recorder.queue(prefix, queue).jobs.get(job_id)
        inject = self._world.inject
        return list(inject(job, attempts_made)) if job and inject else [0, None, False]

    def _attempt_began(self, attempt: int, number: int, job_id: str, repeats: bool) -> None:
        worker = self.all[number]
        self.repeats += repeats
        if (job := worker.queue.jobs.get(job_id)) is not None:
            self.attempts[attempt] = worker, job, job.starts
            self._world.guard.job_started(job)

    def _attempt_ended(self, attempt: int, error: NodeError | None) -> None:
        if attempt not in self.attempts:
            return
        world, (worker, job, start) = self._world, self.attempts.pop(attempt)
        worker.queue.changed(world.clock.now)  # its lock is no longer renewed
        if error is not None:
            self._note_error(job, start, error)
        if world.triggers.watches_finishing:
            world.triggers.notice(job, FINISHING)
            self._process.pause_until(world.clock.now)

    def _note_error(self, job: JobTrace, start: int, error: NodeError) -> None:
        notes = self._world.notes
        if error["isAssertion"]:
            self._assertion_failed(error, f", in job {job.id!r}")
        name = (
            "RateLimitError"
            if error["message"] == RateLimitError.default_message
            else error["name"]
        )
        if name not in _STEERING_ERRORS:
            notes.error(
                job, self._name, start, error["message"], without_own_frames(error["stack"]) or None
            )
        if name in (*_STEERING_ERRORS, "UnrecoverableError"):
            notes.signal(job, self._name, name)

    def _assertion_failed(self, error: NodeError, where: str = "") -> None:
        if self._stops_on_assertions:
            failure = AssertionError(error["message"])
            for line in without_own_frames(error["stack"]).splitlines():
                if line.startswith("    at ") and not _LIBRARY_FRAME.search(line):
                    failure.add_note(line)
            failure.add_note(f"It stopped the run at {self._world.clock.now} ms{where}.")
            self._world.stop_run(failure)


def without_own_frames(stack: str) -> str:
    return "\n".join(line for line in stack.split("\n") if str(JAVASCRIPT) not in line)
