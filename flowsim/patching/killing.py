"""Ends tasks as a killed process would: none of their code runs, and what they held is free."""

import asyncio
import ctypes
import dis
import gc
import inspect
import sys
import sysconfig
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, suppress
from types import AsyncGeneratorType, FrameType, GeneratorType, MethodType
from typing import Any

import simpy
from simpy.resources.resource import Request

from flowsim.patching.owners import POOLS, Killed, Owner, context_of, is_alive
from flowsim.support.errors import InputError
from flowsim.support.frames import awaiting, is_users, module_of, running_step

Primitive = asyncio.Lock | asyncio.Semaphore


class Holdings:
    """The locks, semaphores, SimPy resources and SimPy processes that each owner has."""

    def __init__(self) -> None:
        self._primitives: dict[Primitive, dict[object, int]] = {}
        self._requests: dict[object, dict[Any, None]] = defaultdict(dict)
        self._process_owners: dict[Any, object] = {}
        self._loans: dict[int, tuple[object, Callable[[], object]]] = {}
        self._room = 100

    def borrowed(self, thing: object, owner: Owner | None, discard: Callable[[], object]) -> None:
        """Notes a connection from a pool. `discard` closes it and gives it back."""
        if is_alive(owner):
            self._loans[id(thing)] = owner, discard
        else:
            context_of(POOLS).run(discard)

    def returned(self, thing: object) -> None:
        self._loans.pop(id(thing), None)

    def discard_loans(self, owner: Owner) -> None:
        for key, (borrower, discard) in list(self._loans.items()):
            if borrower is owner and key in self._loans:
                del self._loans[key]
                context_of(POOLS).run(discard)

    def acquired(self, primitive: Primitive, owner: object) -> None:
        holders = self._primitives.setdefault(primitive, {})
        holders[owner] = holders.get(owner, 0) + 1

    def released(self, primitive: Primitive, owner: object) -> None:
        """Notes a release. One by an owner that holds nothing counts against the first holder."""
        if holders := self._primitives.get(primitive):
            owner = owner if owner in holders else next(iter(holders))
            holders[owner] -= 1
            if not holders[owner]:
                del holders[owner]
            if not holders:
                del self._primitives[primitive]

    def owner_of(self, process: simpy.Process | None) -> object:
        return self._process_owners.get(process)

    def started(self, process: Any, owner: object) -> None:
        self._process_owners[process] = owner
        process.callbacks.append(self._process_owners.pop)

    def requested(self, request: Any, owner: object) -> None:
        requests = self._requests[owner]
        requests[request] = None
        if len(requests) > self._room:  # forget those that have been met or withdrawn
            requests = self._requests[owner] = dict.fromkeys(filter(_is_open, requests))
            self._room = max(self._room, 2 * len(requests))

    def free(self, owner: object) -> None:
        for process, its_owner in self._process_owners.items():
            if its_owner is owner and process.is_alive:
                _kill_process(process)
        for primitive, holders in list(self._primitives.items()):
            for _ in range(holders.pop(owner, 0)):
                # Hide the other holders, or the patched `release` would count against one of them.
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
        # Take it out of the queue of waiters, or it would be given the lock and never free it.
        innermost, frame = chain[-1]
        if frame.f_code.co_qualname == "Condition.wait":
            frame.f_locals["fut"].cancel()
        else:
            task.cancel()
            with suppress(asyncio.CancelledError):
                innermost.throw(asyncio.CancelledError())
    _abandon([coroutine for coroutine, _ in chain])


def _kill_process(process: Any) -> None:
    """Ends a SimPy process without its cleanup. Whoever waits for it gets an Interrupt."""
    if process is process.env.active_process:
        return
    if not process.target.processed:
        process.target.callbacks.remove(process._resume)
    _abandon([generator for generator, _ in awaiting(process._generator)])
    process.fail(simpy.Interrupt("its worker crashed"))
    process.defused = True


def _abandon(suspended: list[Any]) -> None:
    """See to it that these coroutines, and the generators that they hold, run no cleanup."""
    for coroutine in suspended:  # grows as it goes
        if inspect.iscoroutine(coroutine) and not coroutine.cr_suspended:
            if not coroutine.cr_running:
                coroutine.close()  # it never started
            continue
        _skip_finalizer(coroutine)
        for held in _generators_held_by(coroutine):
            suspended += (each for each, _ in awaiting(held) if each not in suspended)


def _generators_held_by(coroutine: Any) -> Iterator[Any]:
    """Those in its variables, and those of each @contextmanager whose block it is in."""
    held: list[Any] = gc.get_referents(coroutine)
    for value in held:  # grows as it goes
        kind = type(value)
        if kind is GeneratorType or kind is AsyncGeneratorType:
            yield value
        elif kind is MethodType:  # such as the `__exit__` of an open `with` block
            held.append(value.__self__)
        elif issubclass(kind, ExitStack | AsyncExitStack):
            held += (callback for _, callback in value._exit_callbacks)
        elif kind.__module__ == "contextlib":
            held.append(getattr(value, "gen", None))


def refuse_free_threading() -> None:
    """Objects have another layout there, so `_skip_finalizer` would corrupt memory."""
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise InputError(
            "flowsim cannot run your Python code on a free-threaded build of Python, even with the"
            " GIL turned on. Use the standard build."
        )


def _skip_finalizer(coroutine: Any) -> None:
    """Python runs a coroutine's `finally` blocks when it frees it, and has no way to ask it not to.

    So this sets the collector's flag for "already finalized", which is the lowest bit of the word
    before the object.
    """
    header = ctypes.c_size_t.from_address(id(coroutine) - ctypes.sizeof(ctypes.c_size_t))
    header.value |= 1


class _Unwinding(threading.local):
    is_on = False
    outer_tracer: Any = None  # such as a debugger's


_unwinding = _Unwinding()


def doom_running_code() -> None:
    """Makes the running step of users' code raise Killed in place of each further line.

    Not even a `finally` block of the user's runs. Libraries' `with` blocks do end, so that a lock
    in memory is freed, but they can send nothing. Whoever started the step catches Killed, and
    then calls `end_unwinding`.
    """
    if not _unwinding.is_on:
        _unwinding.is_on, _unwinding.outer_tracer = True, sys.gettrace()
    for frame in filter(is_users, running_step()):
        frame.f_trace = _Tripwire()
    sys.settrace(_trace_users_code)


def is_unwinding() -> bool:
    return _unwinding.is_on


def end_unwinding() -> None:
    if _unwinding.is_on:
        _unwinding.is_on = False
        sys.settrace(_unwinding.outer_tracer)


def _trace_users_code(frame: FrameType, _event: str, _argument: object) -> Any:
    return _Tripwire() if is_users(frame) else None


class _Tripwire:
    """A frame's trace function, which raises Killed in place of each line."""

    _tripped_in: FrameType | None = None

    def __call__(self, frame: FrameType, event: str, _argument: object) -> Any:
        next_operations = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 4 : 2]
        if event != "line" or dis.opmap["WITH_EXCEPT_START"] in next_operations:
            return self
        self._tripped_in = frame
        del self  # or the traceback would keep it alive
        raise Killed

    def __del__(self) -> None:
        """Python drops a trace function that has raised, so this sets the next one."""
        if self._tripped_in is not None and _unwinding.is_on:
            self._tripped_in.f_trace = _Tripwire()
            sys.settrace(_trace_users_code)
