"""Answers a Node process that reports the waits of its processors. See `js/waits.cjs`."""

from typing import Any, get_args

from flowsim.hosts.node.process import NodeProcess
from flowsim.hosts.waits import Order, Wait, WaitKind, kind_of_command, waits_of
from flowsim.recording.traces import JobTrace


class NodeWaits:
    def __init__(self, process: NodeProcess) -> None:
        self._process = process
        self._world = process.host.world
        self._waits = waits_of(self._world)
        self._attempts: list[tuple[JobTrace, int]] = []
        process.handlers |= {"watch": self._watch, "reached": self._reached, "order": self._order}

    def _watch(self, prefix: str, queue: str, job_id: str, is_sandboxed: bool) -> int | None:
        """Returns a number for the attempt."""
        if (job := self._world.recorder.queue(prefix, queue).jobs.get(job_id)) is None:
            return None
        if is_sandboxed:
            self._waits.blind_spots["the waits in sandboxed processors cannot be seen"] = None
        self._attempts.append((job, job.starts))
        return len(self._attempts) - 1

    def _reached(
        self, attempt: int, moment: str, told: list[Any] | None, orders: list[str]
    ) -> bool | Order | None:
        """True has the process stop where it is and report, so that a fault can hit it."""
        wait = None
        if told is not None:
            kind = told[0] if told[0] in get_args(WaitKind) else kind_of_command(told[0])
            wait = Wait(kind, tuple(told[1]))
        if self._waits.reached(self._attempts[attempt][0], moment, wait):
            self._process.post("continue")
            return True
        return self._order(attempt, orders)

    def _order(self, attempt: int, orders: list[str]) -> Order | None:
        order = self._waits.take_order(*self._attempts[attempt], orders)
        if order is not None and order[0] != "fail":
            until = self._world.clock.now + order[1] if order[0] == "freeze" else None
            self._world.note_fault(self._process.host.name, order[0], until)
        return order
