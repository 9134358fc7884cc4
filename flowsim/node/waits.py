"""Answers a Node process that reports the waits of its processors. See `js/waits.cjs`."""

from typing import Any, NamedTuple, get_args

from flowsim.hosts.waits import Order, Wait, WaitKind, kind_of_command, waits_of
from flowsim.node.process import NodeProcess
from flowsim.record.traces import JobTrace

# BullMQ's parent process makes these for it, and for most of them the processor does not wait.
_CALLS_FROM_A_SANDBOX = "no fault was put at the calls that a sandboxed processor makes on its job"


class _Attempt(NamedTuple):
    job: JobTrace
    start: int
    name: tuple[str, str, str]  # as Node knows the job


class NodeWaits:
    def __init__(self, process: NodeProcess) -> None:
        self._process = process
        self._world = process.host.world
        self._waits = waits_of(self._world)
        self._attempts: list[_Attempt] = []
        process.handlers |= {
            "watch": self._watch,
            "reached": self._reached,
            "order": self._order,
            "called-parent": lambda: self._waits.blind_spots.setdefault(_CALLS_FROM_A_SANDBOX),
        }

    def _watch(self, prefix: str, queue: str, job_id: str) -> int | None:
        """Returns a number for the attempt."""
        if (job := self._world.recorder.queue(prefix, queue).jobs.get(job_id)) is None:
            return None
        self._attempts.append(_Attempt(job, job.starts, (prefix, queue, job_id)))
        return len(self._attempts) - 1

    def _reached(
        self, attempt: int, moment: str, told: list[Any] | None, orders: list[str]
    ) -> bool | Order | None:
        """True has the process stop where it is and report, so that a fault can hit it."""
        wait = None
        if told is not None:
            kind = told[0] if told[0] in get_args(WaitKind) else kind_of_command(told[0])
            wait = Wait(kind, tuple(told[1]), *told[2:])
        if self._waits.reached(self._attempts[attempt].job, moment, wait):
            self._process.post("continue")
            return True
        return self._take_order(attempt, orders)

    def _order(self, attempt: int, orders: list[str]) -> tuple[str, Any] | None:
        """What to do now that a fault has hit."""
        host = self._world.hosts[self._process.host.name]
        # A freeze holds only the main process, but this one was meant to stop the processor here.
        if host.frozen and self._process.parent is not None and "freeze" in orders:
            return "hold", host.frozen_until - self._world.clock.now
        return self._take_order(attempt, orders)

    def _take_order(self, attempt: int, orders: list[str]) -> Order | None:
        (job, start, name), now = self._attempts[attempt], self._world.clock.now
        host, parent = self._process.host, self._process.parent
        order = self._waits.take_order(job, start, orders)
        if order is not None and order[0] != "fail":
            until = now + order[1] if order[0] == "freeze" else None
            self._world.note_fault(host.name, order[0], until)
            if parent is not None:
                parent.post("let-go", *name)
        return order
