"""Answers a Node process that reports the waits of its code. See `js/faults/waits.cjs`."""

import os
from collections.abc import Sequence
from typing import Literal, NamedTuple

from flowsim.hosts.waits import Wait, kind_of_command, source_line
from flowsim.node.messages.bullmq import JobKey
from flowsim.node.messages.faults import (
    BlindSpot,
    LetGo,
    NodeOrder,
    NodeWait,
    Reached,
    ResumeAfterReport,
    TakeOrder,
    WatchAttempt,
)
from flowsim.node.messages.turns import Resume
from flowsim.node.process import NodeProcess
from flowsim.record.traces import JobTrace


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
        process.on(WatchAttempt, self._watch)
        process.on(Reached, self._reached)
        process.on(ResumeAfterReport, lambda _: process.post(Resume()))
        process.on(TakeOrder, self._after_fault)
        process.on(BlindSpot, lambda spot: self._waits.blind_spots.setdefault(spot.what))

    def _watch(self, question: WatchAttempt) -> int | None:
        key = question.job
        job = self._world.recorder.queue(key["prefix"], key["queue"]).jobs.get(key["id"])
        if job is None:
            return None
        self._attempts.append(_WatchedAttempt(job, job.starts, key))
        return len(self._attempts) - 1

    def _reached(self, asked: Reached) -> NodeOrder | Literal["report"] | None:
        wait = None if asked.wait is None else _read_wait(asked.wait)
        if asked.attempt is not None:
            job = self._attempts[asked.attempt].job
            is_due = self._waits.reached(job, asked.moment, wait, False, asked.handles_sigterm)
        else:
            assert wait is not None
            host = asked.process or self._process.host.name
            is_due = self._waits.reached_outside(host, asked.moment, wait, asked.handles_sigterm)
        if is_due:
            self._process.post(Resume())
            return "report"
        return self._take_order(asked.attempt, asked.orders)

    def _after_fault(self, question: TakeOrder) -> NodeOrder | None:
        host = self._world.hosts[self._process.host.name]
        # A freeze stops only the main process, so a sandbox is told to wait for as long.
        if host.frozen and self._process.parent is not None and "freeze" in question.orders:
            return NodeOrder(name="hold", detail=host.frozen_until - self._world.clock.now)
        if (order := self._waits.take_order_for_call()) is not None:
            return NodeOrder(name=order[0], detail=order[1])
        return self._take_order(question.attempt, question.orders)

    def _take_order(self, attempt: int | None, possible: Sequence[str]) -> NodeOrder | None:
        if attempt is None:
            return None
        job, start, key = self._attempts[attempt]
        if (order := self._waits.take_order(job, start, possible)) is None:
            return None
        name, detail = order
        if name in ("crash", "freeze"):
            until = self._world.clock.now + detail if name == "freeze" else None
            self._world.note_fault(self._process.host.name, name, until)
            if self._process.parent is not None:
                self._process.parent.post(LetGo(key))
        return NodeOrder(name=name, detail=detail)


def _read_wait(told: NodeWait) -> Wait:
    kind = kind_of_command(told["call"]) if told["kind"] == "command" else told["kind"]
    lines = tuple(f"{os.path.basename(file)}:{line}" for file, line in told["frames"])
    sources = tuple(source_line(*frame) for frame in told["frames"])
    return Wait(kind, lines, sources, told["medium"], told["call"])
