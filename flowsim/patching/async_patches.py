"""Lets async code await SimPy's events, and notes what each owner holds, for when it crashes."""

import asyncio
from collections.abc import Callable, Generator
from functools import cache
from typing import Any, cast

import simpy
from simpy.resources.base import Get, Put

from flowsim.patching.event_loop import VirtualLoop
from flowsim.patching.killing import Holdings, Primitive
from flowsim.patching.owners import current_owner
from flowsim.support.patches import Patches
from flowsim.timing.resources import note_request


@cache
def async_patches() -> Patches[VirtualLoop]:
    patches = Patches[VirtualLoop]()
    patches.attribute(simpy.Event, "__await__", _await_event)
    patches.attribute(asyncio.Condition, "__aenter__", _enter_condition)
    _follow_locks(patches, asyncio.Lock)
    _follow_locks(patches, asyncio.Semaphore)
    _follow_events(patches, Get, Holdings.requested)
    _follow_events(patches, Put, Holdings.requested)
    _follow_events(patches, simpy.Process, Holdings.started)
    return patches


def _await_event(loop: VirtualLoop, event: simpy.Event) -> Generator[Any, None, Any]:
    if not event.processed:
        happened = loop.create_future()

        def wake(_event: simpy.Event) -> None:
            event.defused = True  # a failure is raised in the code that waits
            if not happened.done():
                happened.set_result(None)

        event.callbacks.append(wake)
        yield from happened.__await__()
    if not event.ok:
        raise cast(BaseException, event.value)
    return event.value


async def _enter_condition(_loop: VirtualLoop, condition: Any) -> None:
    """Acquires a Condition through the patched lock, since it may have saved the old methods."""
    lock = condition.locked.__self__
    condition.acquire, condition.release = lock.acquire, lock.release
    await condition.acquire()


def _follow_locks(patches: Patches[VirtualLoop], kind: Any) -> None:
    acquire, release = kind.acquire, kind.release

    async def acquiring(loop: VirtualLoop, primitive: Primitive) -> bool:
        await acquire(primitive)
        loop.holdings.acquired(primitive, current_owner())
        return True

    def releasing(loop: VirtualLoop, primitive: Primitive) -> None:
        release(primitive)
        loop.holdings.released(primitive, current_owner())

    patches.attribute(kind, "acquire", acquiring)
    patches.attribute(kind, "release", releasing)


def _follow_events(patches: Patches[VirtualLoop], kind: Any, note: Callable[..., None]) -> None:
    """Patches a kind of SimPy event to note its owner: the running code's, or the process's."""
    initialize = kind.__init__

    def initializing(loop: VirtualLoop, event: simpy.Event, *args: Any, **options: Any) -> None:
        initialize(event, *args, **options)
        if kind is not simpy.Process:
            note_request(event)
        holdings = loop.holdings
        if owner := current_owner() or holdings.owner_of(event.env.active_process):
            note(holdings, event, owner)

    patches.attribute(kind, "__init__", initializing)
