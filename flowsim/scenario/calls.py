"""BullMQ's methods, called by name from a scenario."""

import inspect
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from typing import Any

from flowsim.client.codec import Json
from flowsim.client.job import Job
from flowsim.client.queue import Queue
from flowsim.scenario.behaviors import DEFAULT_FAILURE
from flowsim.scenario.pools import Pool
from flowsim.simulation.handles import Worker
from flowsim.simulation.simulation import Simulation
from flowsim.support.times import PositiveTime, milliseconds
from flowsim.support.validation import BadValue, check_arguments, suggest
from flowsim.timing.triggers import AFTER_WAIT, BEFORE_WAIT


class AttemptFaults:
    """The faults that an action can put on a job's running attempt alone."""

    def __init__(self, simulation: Simulation, job: str, queue: str | None) -> None:
        self._waits = simulation.world.waits
        self._job = simulation.world.find_job(job, queue)
        self._worker = simulation.worker_of(job, queue)

    def failAttempt(self, message: str = DEFAULT_FAILURE) -> None:
        self._waits.order(self._job, ("fail", message))

    def crashAttempt(self) -> None:
        """As if its worker crashed and restarted, while the rest of a Node process lives on."""
        if self._worker.host.is_application:
            self._waits.order(self._job, ("crash", None))
        else:
            self._worker.restart()

    def freezeAttempt(self, duration: PositiveTime) -> None:
        if self._worker.host.is_application:
            self._waits.order(self._job, ("freeze", milliseconds(duration)))
        else:
            self._worker.freeze(duration)


class CallFaults:
    """The faults that an action can put on the call, in Node, that has set off its `when`."""

    def __init__(self, simulation: Simulation) -> None:
        self._waits = simulation.world.waits

    def failCall(self, message: str = DEFAULT_FAILURE) -> None:
        """Before the wait, the call is refused and has no effect. After it, its reply is lost."""
        self._waits.order_for_call(("fail", message))

    def hangCall(self) -> None:
        """An HTTP request is never answered."""
        self._waits.order_for_call(("hang", None))


def _public_methods(kind: type) -> dict[str, Callable[..., Any]]:
    return {
        name: member
        for name, member in inspect.getmembers_static(kind, inspect.isfunction)
        if not name.startswith("_")
    }


_CALLS: dict[type, dict[str, Callable[..., Any]]] = {
    Job: _public_methods(Job),
    AttemptFaults: _public_methods(AttemptFaults),
    CallFaults: _public_methods(CallFaults),
    Queue: _public_methods(Queue),
    Worker: _public_methods(Worker),
    Pool: {"scale": Pool.scale, "deploy": Pool.deploy},
    Simulation: {
        "outage": Simulation.outage,
        "restartRedis": Simulation.restart_redis,
        "failover": Simulation.failover,
        "limitMemory": Simulation.limit_memory,
        "evict": Simulation.evict,
    },
}


def fault_of_redis(name: str) -> Callable[..., Any]:
    """The method of Simulation that an action with no target calls."""
    return _CALLS[Simulation][name]


def target_kind(action: Json) -> type:
    """The class whose method an action calls."""
    targets = [key for key in ("job", "worker", "workerOf") if key in action]
    if len(targets) > 1 or (targets == ["worker"] and "queue" in action):
        raise BadValue(
            (), "an action has one target: a `job`, a `queue`, a `worker` or `workerOf`."
        )
    _check_point(action.get("when", {}), is_for_a_call=action["call"] in _CALLS[CallFaults])
    if not targets and action["call"] in _CALLS[CallFaults]:
        return CallFaults
    if targets == ["job"]:
        return AttemptFaults if action["call"] in _CALLS[AttemptFaults] else Job
    if targets:
        return Pool if targets == ["worker"] and action["call"] in _CALLS[Pool] else Worker
    if "queue" in action:
        return Queue
    if action["call"] not in _CALLS[Simulation]:
        name, faults = action["call"], _CALLS[Simulation]
        if get_close_matches(name, faults, cutoff=0.75):
            raise BadValue(("call",), f"flowsim has no fault {name!r}. {suggest(name, faults)}")
        raise BadValue(
            (),
            f"every call but {', '.join(faults)} needs a target. Add `job`, `queue` or `worker`.",
        )
    return Simulation


def _check_point(when: Json, is_for_a_call: bool) -> None:
    if "worker" in when and when.keys() & {"job", "parent", "queue"}:
        raise BadValue(("when", "worker"), "this is for code outside any job. Leave out one.")
    is_at_wait = when.get("becomes") in (BEFORE_WAIT, AFTER_WAIT)
    if not is_at_wait and (is_for_a_call or when.keys() & {"worker", "code"}):
        problem = f"this is about a wait in your code, so give `becomes: {BEFORE_WAIT}` or"
        raise BadValue(("when",), f"{problem} `becomes: {AFTER_WAIT}`.")


def check_call(kind: type, name: str, args: Sequence[Any]) -> list[Any]:
    """The validated arguments, or a BadValue whose place starts with `call` or `args`."""
    known = _CALLS[kind]
    if name not in known:
        related = _CALLS[Pool] if kind is Worker else _CALLS[AttemptFaults] if kind is Job else {}
        hint = suggest(name, [*known, *(other for other in related if other != name)])
        raise BadValue(
            ("call",), f"flowsim has no call {name!r} on a {kind.__name__.lower()}. {hint}"
        )
    try:
        return list(check_arguments(known[name], [None, *args], {}, name).args[1:])
    except BadValue as invalid:
        names = list(inspect.signature(known[name]).parameters)[1:]
        by_position = invalid.moved(lambda p: p and (names.index(str(p[0])), *p[1:]))
        raise by_position.under("args") from None
