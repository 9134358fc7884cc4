"""Answers a Node process that reports the waits of its processors. See `js/faults/waits.cjs`."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from flowsim.hosts.waits import Wait, kind_of_command
from flowsim.node.messages.bullmq import (
    CalledParent,
    JobKey,
    LetGo,
    NodeOrder,
    Reached,
    TakeOrder,
    Watch,
)
from flowsim.node.messages.turns import Resume
from flowsim.node.process import NodeProcess
from flowsim.record.traces import JobTrace

# BullMQ's parent process makes these calls, and for most of them the processor does not wait.
_CALLS_FROM_A_SANDBOX = "no fault was put at the calls that a sandboxed processor makes on its job"


class _WatchedAttempt(NamedTuple):
    job: JobTrace
    start: int
    key: JobKey


class NodeWaits:
    def __init__(self, process: NodeProcess) -> None:
        self._process = process
        self._world = process.host.world
        self._waits = self._world.waits
        self._attempts: list[_WatchedAttempt] = []
        process.on(Watch, self._watch)
        process.on(Reached, self._reached)
        process.on(TakeOrder, self._after_fault)
        process.on(
            CalledParent, lambda _: self._waits.blind_spots.setdefault(_CALLS_FROM_A_SANDBOX)
        )

    def _watch(self, question: Watch) -> int | None:
        key = question.job
        job = self._world.recorder.queue(key["prefix"], key["queue"]).jobs.get(key["id"])
        if job is None:
            return None
        self._attempts.append(_WatchedAttempt(job, job.starts, key))
        return len(self._attempts) - 1

    def _reached(self, question: Reached) -> NodeOrder | Literal["report"] | None:
        wait = None
        if (told := question.wait) is not None:
            kind = kind_of_command(told["command"]) if told["kind"] == "command" else told["kind"]
            wait = Wait(kind, tuple(told["lines"]), told["on_raw_socket"])
        if self._waits.reached(self._attempts[question.attempt].job, question.moment, wait):
            self._process.post(Resume())
            return "report"
        return self._take_order(question.attempt, question.orders)

    def _after_fault(self, question: TakeOrder) -> NodeOrder | None:
        host = self._world.hosts[self._process.host.name]
        # A freeze holds only the main process, but this one was meant to stop the processor here.
        if host.frozen and self._process.parent is not None and "freeze" in question.orders:
            return NodeOrder(name="hold", detail=host.frozen_until - self._world.clock.now)
        return self._take_order(question.attempt, question.orders)

    def _take_order(self, attempt: int, possible: Sequence[str]) -> NodeOrder | None:
        job, start, key = self._attempts[attempt]
        if (order := self._waits.take_order(job, start, possible)) is None:
            return None
        name: Any
        name, detail = order
        if name != "fail":
            until = self._world.clock.now + detail if name == "freeze" else None
            self._world.note_fault(self._process.host.name, name, until)
            if self._process.parent is not None:
                self._process.parent.post(LetGo(key))
        return NodeOrder(name=name, detail=detail)
