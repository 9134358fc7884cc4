"""Ends tasks as a killed process would: none of their code runs, and what they held is free."""

import asyncio
import ctypes
import gc
import inspect
from collections import Counter, defaultdict
from contextlib import suppress
from types import AsyncGeneratorType, GeneratorType, MethodType
from typing import Any

from simpy.resources.base import Get, Put
from simpy.resources.resource import Request

from flowsim.frames import awaiting, module_of

Primitive = asyncio.Lock | asyncio.Semaphore


class Holdings:
    """The locks, semaphores and SimPy resources that each owner has, or has asked for."""

    def __init__(self) -> None:
        self._primitives: dict[Primitive, Counter[object]] = {}
        self._requests: dict[object, dict[Any, None]] = defaultdict(dict)
        self._room = 100

    def acquired(self, primitive: Primitive, owner: object) -> None:
        self._primitives.setdefault(primitive, Counter())[owner] += 1

    def released(self, primitive: Primitive, owner: object) -> None:
        """A semaphore may be released by another than the one that acquired it."""
        if holders := self._primitives.get(primitive):
            owner = owner if owner in holders else next(iter(holders))
            holders[owner] -= 1
            if not holders[owner]:
                del holders[owner]
            if not holders:
                del self._primitives[primitive]

    def awaited(self, event: Any, owner: object) -> None:
        for part in getattr(event, "_events", ()):  # of `a | b` and `a & b`
            self.awaited(part, owner)
        if isinstance(event, Get | Put):
            requests = self._requests[owner]
            requests[event] = None
            if len(requests) > self._room:
                requests = self._requests[owner] = dict.fromkeys(filter(_is_open, requests))
                self._room = max(self._room, 2 * len(requests))

    def free(self, owner: object) -> None:
        for primitive, holders in list(self._primitives.items()):
            for _ in range(holders.pop(owner, 0)):
                # Its own `release` would count against another holder.
                others = self._primitives.pop(primitive, None)
                primitive.release()
                if others:
                    self._primitives[primitive] = others
        requests = list(filter(_is_open, self._requests.pop(owner, ())))
        for request in requests:
            request.cancel()
        for request in requests:
            if request.triggered:
                request.resource.release(request)


def _is_open(request: Any) -> bool:
    if request.triggered:
        return isinstance(request, Request) and request in request.resource.users
    return request in (*request.resource.put_queue, *request.resource.get_queue)


def kill(task: asyncio.Task[Any]) -> None:
    chain = list(awaiting(task.get_coro()))
    if chain and module_of(chain[-1][1]) in ("asyncio.locks", "asyncio.queues"):
        # It leaves the queue of waiters, or its turn would come and never pass.
        innermost, frame = chain[-1]
        if frame.f_code.co_qualname == "Condition.wait":
            frame.f_locals["fut"].cancel()
        else:
            task.cancel()
            with suppress(asyncio.CancelledError):
                innermost.throw(asyncio.CancelledError())
    suspended = [coroutine for coroutine, _ in chain]
    for coroutine in suspended:  # grows as it goes
        if inspect.iscoroutine(coroutine) and not coroutine.cr_suspended:
            if not coroutine.cr_running:
                coroutine.close()  # it never started
            continue
        _skip_finalizer(coroutine)
        for held in gc.get_referents(coroutine):  # its variables, and its `with` blocks' exits
            # The generator of a @contextmanager, or of a processor that yields SimPy's events.
            held = getattr(held.__self__, "gen", None) if isinstance(held, MethodType) else held
            if isinstance(held, GeneratorType | AsyncGeneratorType) and held not in suspended:
                suspended.append(held)


def _skip_finalizer(coroutine: Any) -> None:
    """Python runs a coroutine's `finally` blocks when it frees it, and has no way to ask it not to.

    So this sets the collector's flag for "already finalized", which is the lowest bit of the word
    before the object.
    """
    header = ctypes.c_size_t.from_address(id(coroutine) - ctypes.sizeof(ctypes.c_size_t))
    header.value |= 1
