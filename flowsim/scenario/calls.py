"""BullMQ's methods, called by name from a scenario."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from flowsim.client.job import Job
from flowsim.errors import BullMQError
from flowsim.record import CallRow
from flowsim.simulation.world import World
from flowsim.validation import Fault, check_arguments, suggest


@cache
def methods(kind: type) -> dict[str, Callable[..., Any]]:
    return {
        name: member
        for name, member in vars(kind).items()
        if inspect.isfunction(member) and not name.startswith("_")
    }


def check_call(kind: type, name: str, args: Sequence[Any]) -> None:
    """Raises a Fault whose place starts with `call` or `args`."""
    known = methods(kind)
    if name not in known:
        target = kind.__name__.lower()
        raise Fault(
            ("call",), f"flowsim has no call {name!r} on a {target}. {suggest(name, known)}"
        )
    try:
        check_arguments(known[name], [None, *args], {})
    except Fault as fault:
        names = list(inspect.signature(known[name]).parameters)[1:]
        inner = (names.index(str(fault.place[0])), *fault.place[1:]) if fault.place else ()
        raise Fault(("args", *inner), fault.problem) from None


def record_call(world: World, target: str, name: str, call: Callable[[], Any]) -> None:
    try:
        result = _as_json(call())
    except BullMQError as error:
        world.calls.append(CallRow(world.clock.now, target, name, None, str(error)))
    else:
        world.calls.append(CallRow(world.clock.now, target, name, result, None))


def _as_json(result: Any) -> Any:
    if isinstance(result, list):
        return [_as_json(item) for item in result]
    return result.toJSON() if isinstance(result, Job) else result
