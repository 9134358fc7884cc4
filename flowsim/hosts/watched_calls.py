"""Makes calls on handles, files and sockets report themselves to the attempt that is watched."""

import asyncio
import builtins
import inspect
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial, wraps
from typing import Any

from flowsim.client.awaitable import AsyncFlowProducer, AsyncJob, AsyncQueue
from flowsim.client.flow_producer import FlowProducer
from flowsim.client.job import Job
from flowsim.client.queue import Queue
from flowsim.hosts.waits import Medium, Wait, WaitKind
from flowsim.hosts.watching import Mortal, Stepper, Watch, running_watch, wait_here
from flowsim.hosts.world import Service, World
from flowsim.patching.event_loop import VirtualLoop
from flowsim.record.traces import JobTrace
from flowsim.support.frames import is_beyond_flowsim, running_step, users_line
from flowsim.support.patches import Patches
from flowsim.timing.triggers import AFTER_WAIT, BEFORE_WAIT

_CHANGES_TO_FILES = ("mkdir", "remove", "rename", "replace", "rmdir", "unlink")  # in `os`


def _blocking_call(moment: str, kind: WaitKind, medium: Medium = "") -> None:
    if watch := running_watch():
        watch.block(moment, wait_here(kind)._replace(medium=medium))


def _kind_of_method(name: str) -> WaitKind:
    return "read" if name.startswith(("get", "is", "count")) else "write"


def _awaited_call(method: Any) -> Any:
    """Wraps an awaited method of a handle, so that it reports the moments before and after it."""
    kind = _kind_of_method(method.__name__)

    # `watching.py` knows this function by its name.
    async def _reporting(watch: Watch, wait: Wait, *args: Any, **options: Any) -> Any:
        watch.reached(BEFORE_WAIT, wait)
        result = await method(*args, **options)
        await watch.pause_at(AFTER_WAIT, wait)
        return result

    @wraps(method)
    def call(*args: Any, **options: Any) -> Any:
        if (watch := running_watch()) is None:
            return method(*args, **options)
        return _reporting(watch, wait_here(kind), *args, **options)

    return call


def _plain_call(method: Any) -> Any:
    kind = _kind_of_method(method.__name__)

    @wraps(method)
    def call(*args: Any, **options: Any) -> Any:
        if running_watch() is None or not is_beyond_flowsim(sys._getframe(1)):
            return method(*args, **options)
        _blocking_call(BEFORE_WAIT, kind)
        result = method(*args, **options)
        _blocking_call(AFTER_WAIT, kind)
        return result

    return call


def _changing_a_file(name: str, world: World, original: Any, /, *args: Any, **options: Any) -> Any:
    """Makes a call that changes a file, and reports the moments before and after it."""
    if (watch := running_watch()) is None:
        world.service(Watching).note_if_outside_processors()
        return original(*args, **options)
    wait = wait_here("write")._replace(medium="file", call=name)
    watch.block(BEFORE_WAIT, wait)
    result = original(*args, **options)
    try:
        watch.block(AFTER_WAIT, wait)
    except BaseException:
        if isinstance(result, io.IOBase):
            result.close()
        raise
    return result


def _opening(
    world: World, original: Any, /, file: Any, mode: str = "r", *args: Any, **options: Any
) -> Any:
    """Opening a file to write it is a change. Its writes are noted, but are not points."""
    if isinstance(file, int) or set(mode).isdisjoint("wax+"):
        return original(file, mode, *args, **options)
    opened = _changing_a_file("open", world, original, file, mode, *args, **options)
    binary = getattr(opened, "buffer", opened)
    if isinstance(raw := getattr(binary, "raw", binary), io.FileIO):
        vars(raw)["write"] = partial(_writing, raw.write)
    return opened


def _writing(write: Callable[[Any], int | None], data: Any) -> int | None:
    """Stands below a file's buffer. A fault here would leave the buffer to be written later."""
    if watch := running_watch():
        watch.note_write_to_a_file()
    return write(data)


def _starting_tasks(create_task: Any) -> Any:
    def call(loop: VirtualLoop, coroutine: Any, **options: Any) -> Any:
        if watch := running_watch():
            coroutine = Stepper(watch, coroutine, wait_here("other"))
        return create_task(loop, coroutine, **options)

    return call


class Watching(Service):
    """Makes calls report themselves, once a search or a watched attempt asks for it."""

    def __init__(self, world: World) -> None:
        super().__init__(world)
        world.outside.observer = self

    def watch(self, worker: Mortal, job: JobTrace, start: int) -> Watch:
        return Watch(self.world, worker, job, start)

    def blocking_call(self, moment: str, kind: WaitKind, medium: Medium) -> None:
        if kind == "write":
            self.note_if_outside_processors()
        _blocking_call(moment, kind, medium)

    def note_if_outside_processors(self) -> None:
        if running_watch() is None and (line := users_line(running_step())):
            spot = f"the call at {line}, since it is Python code outside any processor"
            self.world.waits.blind_spots[spot] = None

    def async_request(self) -> None:
        """Reports a request just before it is sent. When its task waits, it is too late to stop."""
        self.note_if_outside_processors()
        task = asyncio.current_task() if asyncio._get_running_loop() else None
        if task is not None and (watch := running_watch()) and not watch.has_sent:
            watch.has_sent = True
            watch.hit_now(BEFORE_WAIT, wait_here("write"))

    def patches(self) -> AbstractContextManager[object]:
        return _patches().applied(self.world)


@cache
def _patches() -> Patches[World]:
    """The patches that make calls report. They are cached, since each run installs them."""
    wrappers: list[tuple[type, str, Any]] = [(VirtualLoop, "create_task", _starting_tasks)]
    for plain, awaited in (Job, AsyncJob), (Queue, AsyncQueue), (FlowProducer, AsyncFlowProducer):
        for name, member in vars(awaited).items():
            if inspect.iscoroutinefunction(member):
                wrappers.append((awaited, name, _awaited_call))
                owners = [owner for owner in plain.__mro__ if name in vars(owner)]
                wrappers += [(owner, name, _plain_call) for owner in owners[:1]]
    members = [(owner, n, vars(owner)[n], wrap(vars(owner)[n])) for owner, n, wrap in wrappers]

    @contextmanager
    def installed() -> Iterator[None]:
        for owner, name, _, replacement in members:
            setattr(owner, name, replacement)
        try:
            yield
        finally:
            for owner, name, original, _ in members:
                setattr(owner, name, original)

    patches = Patches[World]()
    patches.add(installed)
    for module in (builtins, io):
        patches.around(module, "open", _opening)
    for name in _CHANGES_TO_FILES:
        patches.around(os, name, partial(_changing_a_file, f"os.{name}"))
    return patches
