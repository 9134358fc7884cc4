"""Works out what a waiting task waits for, from the objects involved and not from their names."""

# ruff: noqa: SLF001

import asyncio
import gc
import weakref
from _thread import LockType
from collections.abc import Iterable
from contextvars import Context
from types import CellType, FrameType, FunctionType, ModuleType
from typing import Any

from flowsim.support.frames import awaiting

# How many attributes or items away from its protocol a library may keep a reader's future.
_MOST_HOPS = 5
_MOST_OBJECTS = 5000
# Everything can be reached through these, and none of them is how a reply is passed on.
_DEAD_ENDS = (type, ModuleType, FrameType, Context, asyncio.AbstractEventLoop, asyncio.Task)


def future_that_may_be_real(task: asyncio.Task[Any]) -> asyncio.Future[Any] | None:
    """The future that a task waits for, unless it is known that no real I/O completes it.

    That is known of `asyncio.sleep`, of the simulated Redis and SimPy, and of another task.
    """
    future: asyncio.Future[Any] | None = task._fut_waiter  # type: ignore[attr-defined]
    if future is None or future.done():
        return None
    if chain := list(awaiting(task.get_coro())):
        frame = chain[-1][1]
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if module.startswith("flowsim.") or (module, function) == ("asyncio.tasks", "sleep"):
            return None
        if (module, function) == ("asyncio.tasks", "wait_for"):  # as in Python 3.11
            future = frame.f_locals.get("fut", future)
    return None if isinstance(future, asyncio.Task) else future


def waitables_near(roots: Iterable[object]) -> set[object]:
    """The futures and locks that these objects refer to, and so could complete or release."""
    found: set[object] = set()
    seen: set[int] = set()
    level = list(roots)
    for _ in range(_MOST_HOPS + 1):
        further: list[object] = []
        for item in level:  # grows as it goes
            if id(item) in seen or issubclass(type(item), _DEAD_ENDS):
                continue
            seen.add(id(item))
            if issubclass(type(item), asyncio.Future | LockType):
                found.add(item)
            elif type(item) is FunctionType:
                level += item.__closure__ or ()
            elif type(item) is weakref.ref:
                level.append(item())
            elif type(item) is CellType:
                level += gc.get_referents(item)
            elif len(seen) + len(further) < _MOST_OBJECTS:
                further += _held_by(item)
        level = further
    return found


def _held_by(item: object) -> list[object]:
    """An object's attributes or items. Whether it keeps them in a dict makes no difference."""
    held = gc.get_referents(item)
    if type(item).__dictoffset__:
        held += [value for each in held if type(each) is dict for value in each.values()]
    return list(filter(gc.is_tracked, held))
