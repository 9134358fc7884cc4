"""Says whose code is running, so that a crash or a freeze can stop exactly that code."""

import asyncio
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from typing import NamedTuple

from flowsim.support.errors import InputError


class Owner:
    """A worker or a process that code runs in. None runs while it is dead or frozen."""

    name: str
    alive = True
    frozen = False


# Owns the work that connection pools do in the background. Several workers may share a pool, so
# that work outlives any crash, and it does not keep a run alive.
POOLS = Owner()
POOLS.name = "(pools)"


class Killed(BaseException):
    """Unwinds code that was running, and not suspended, when its owner crashed."""


class Origin(NamedTuple):
    """Whose code is running, and the generation that the jobs which it adds will have."""

    owner: Owner | None
    generation: int


NOBODY = Origin(None, 0)
origin: ContextVar[Origin] = ContextVar("flowsim_origin", default=NOBODY)

# Called with the origin of each step of users' code, before that step.
OnWake = Callable[[Owner | None, int], None]


def current_owner() -> Owner | None:
    return origin.get().owner


def set_generation(generation: int) -> None:
    origin.set(Origin(current_owner(), generation))


def context_of(owner: Owner | None, generation: int = 0) -> Context:
    """A copy of the current context, in which code belongs to this owner."""
    context = copy_context()
    context.run(origin.set, Origin(owner, generation))
    return context


def is_alive(owner: Owner | None) -> bool:
    return owner is None or owner.alive


def can_run(owner: Owner | None) -> bool:
    return owner is None or (owner.alive and not owner.frozen)


def stops_the_run(error: BaseException) -> bool:
    """True of errors that are about the test or the process, and not about the job."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(stops_the_run, error.exceptions))
    if isinstance(error, AssertionError | InputError):
        return True
    return not isinstance(error, Exception | asyncio.CancelledError | Killed)
