"""Stops the run on flowsim's own gaps and bugs, which would otherwise look like job failures."""

import traceback
from collections.abc import Callable
from typing import NoReturn

from flowsim.client.connection import Connection
from flowsim.support.errors import BullMQError, InputError, NotJson
from flowsim.support.validation import suggest

EVENTS = "listeners and QueueEvents are not modelled"
METRICS = "metrics are not modelled"
CONNECTIONS = "the simulated client has no Redis connection"


class Handle:
    """A Job, Queue or FlowProducer, or the awaited form of one."""

    @property
    def _connection(self) -> Connection:
        raise NotImplementedError


class NotModelled:
    """A method of BullMQ's that flowsim lacks. Calling it stops the run."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, handle: Handle | None, owner: type) -> Callable[..., NoReturn]:
        def refuse(*_args: object, **_kwargs: object) -> NoReturn:
            error = InputError(
                f"flowsim lacks BullMQ's {owner.__name__}.{self._name}: {self._reason}."
                " Leave the call out, or run the code as an application."
            )
            # A processor may catch the error, so the worker looks for it afterwards.
            if handle is not None and handle._connection.recorder.generation:
                handle._connection.unmodelled_call = error
            raise error

        return refuse


def flowsims_own_error(error: BaseException) -> BaseException | None:
    """Finds an error of flowsim's own in a processor's error, its causes or its group."""
    pending, seen = [error], set()
    while pending:
        error = pending.pop()
        if id(error) in seen:
            continue
        seen.add(id(error))
        if isinstance(error, AttributeError) and isinstance(error.obj, Handle):
            return _no_such_member(error)
        if isinstance(error, InputError) or _is_fault_in_client(error):
            return error
        pending += filter(None, (error.__cause__, error.__context__))
        if isinstance(error, BaseExceptionGroup):
            pending += error.exceptions
    return None


def _no_such_member(error: AttributeError) -> InputError:
    kind, name = type(error.obj).__name__.removeprefix("Async"), error.name or ""
    members = [member for member in dir(error.obj) if not member.startswith("_")]
    problem = InputError(f"flowsim's {kind} has no {name!r}. {suggest(name, members)}")
    return problem.with_traceback(error.__traceback__)


def _is_fault_in_client(error: BaseException) -> bool:
    if isinstance(error, BullMQError | NotJson) or not isinstance(error, Exception):
        return False
    frames = traceback.walk_tb(error.__traceback__)
    modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
    in_client = any(module.startswith("flowsim.client.") for module in modules)
    return in_client and modules[-1].startswith("flowsim.")
