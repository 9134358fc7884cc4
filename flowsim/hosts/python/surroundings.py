"""What an application sees of its process while a simulation runs it."""

import os
import random
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import bullmq
import fakeredis
import redis

from flowsim.errors import InputError
from flowsim.hosts.world import World
from flowsim.record import EPOCH

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_MOST_SLEEPS = 100_000
_INSTEAD = "Put `await asyncio.sleep(...)` and a made-up answer in its place."
# Code that would wait in real time, which would pass for no time at all.
_REFUSED = [
    (socket, "getaddrinfo", "the network", _INSTEAD),
    (socket.socket, "connect", "the network", _INSTEAD),
    (socket.socket, "connect_ex", "the network", _INSTEAD),
    (subprocess.Popen, "__init__", "a subprocess", _INSTEAD),
    (threading.Thread, "start", "a thread", "Use `asyncio.to_thread`."),
    (redis.connection.AbstractConnection, "send_packed_command", "blocking redis-py",
     "Use `redis.asyncio`."),
]  # fmt: skip


class Surroundings:
    def __init__(self, world: World, namespaces: list[dict[str, Any]]) -> None:
        """`namespaces` are searched, beside the user's modules, for `from time import sleep`."""
        self._world = world
        self._namespaces = namespaces
        self._thread: int | None = None
        self._sleeps = 0  # of the function that is in the executor
        self._chance = random.Random(world.seed).getstate()
        # Job ids have a stream of their own, so that a restarted worker does not change them.
        self._job_ids, self._other_ids = (random.Random(f"{world.seed} {n}") for n in (1, 2))

    @contextmanager
    def in_place(self) -> Iterator[None]:
        outside = random.getstate()
        random.setstate(self._chance)
        self._thread = threading.get_ident()
        try:
            with ExitStack() as patches:
                self._patch(patches)
                yield
        finally:
            self._thread = None  # a module that was imported meanwhile may keep a replacement
            self._chance = random.getstate()
            random.setstate(outside)

    def _patch(self, patches: ExitStack) -> None:
        swaps: list[tuple[Any, Any]] = []

        def replace(owner: Any, name: str, ours: Callable[..., Any]) -> None:
            original = getattr(owner, name)

            def either(*args: Any, **options: Any) -> Any:
                is_ours = threading.get_ident() == self._thread
                is_fake = bool(args) and isinstance(args[0], fakeredis.FakeRedisConnection)
                return (ours if is_ours and not is_fake else original)(*args, **options)

            patches.enter_context(patch.object(owner, name, either))
            swaps.append((original, either))

        for owner, name, what, remedy in _REFUSED:
            replace(owner, name, self._refusal(what, remedy))
        for name in ("monotonic", "perf_counter"):
            replace(time, name, lambda: self._now() / 1000)
            replace(time, f"{name}_ns", lambda: self._now() * 1_000_000)
        replace(time, "sleep", self._sleep)
        replace(signal, "signal", lambda number, _handler: signal.getsignal(number))
        self._rebind({id(original): ours for original, ours in swaps})
        patches.callback(self._rebind, {id(ours): original for original, ours in swaps})
        replace(
            bullmq.flow_producer,
            "uuid4",
            lambda: uuid.UUID(bytes=self._job_ids.randbytes(16), version=4),
        )
        # This reaches uuid4 however it was imported.
        patches.enter_context(patch.object(uuid, "os", its_os := SimpleNamespace(**vars(os))))
        replace(its_os, "urandom", self._other_ids.randbytes)

    def _rebind(self, by_identity: dict[int, Any]) -> None:
        modules = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
        for namespace in [*self._namespaces, *filter(_is_users, modules)]:
            namespace |= {
                n: by_identity[id(v)] for n, v in namespace.items() if id(v) in by_identity
            }

    def _now(self) -> int:
        return self._world.clock.now + (self._world.loop.slept_in_executor or 0)

    def _sleep(self, seconds: float) -> None:
        loop = self._world.loop
        if loop.slept_in_executor is None:
            remedy = "Await `asyncio.sleep`, or call the function with `asyncio.to_thread`."
            self._refusal("time.sleep on the event loop", remedy)()
        else:
            self._sleeps = self._sleeps + 1 if loop.slept_in_executor or not seconds else 0
            if self._sleeps > _MOST_SLEEPS:
                self._refusal("a thread that waits for other code", "Make it a task.")()
            loop.slept_in_executor += round(seconds * 1000)
            self._world.connection.engine.set_time(EPOCH + self._now())

    def _refusal(self, what: str, remedy: str) -> Callable[..., Any]:
        def refuse(*_args: Any, **_options: Any) -> None:
            place = users_place(frame for frame, _ in traceback.walk_stack(sys._getframe()))
            problem = f"the application uses {what}{place}, which cannot run in virtual time."
            self._world.loop.stop_run(InputError(f"{problem} {remedy}"))

        return refuse


def users_place(frames: Iterable[FrameType]) -> str:
    """The words " at FILE:LINE" for the first of these frames that is the user's own."""
    for frame in frames:
        if _is_users(frame.f_globals):
            file = frame.f_globals.get("__file__") or frame.f_code.co_filename
            return f" at {os.path.basename(file)}:{frame.f_lineno}"
    return ""


def _is_users(module_variables: dict[str, Any]) -> bool:
    file, name = module_variables.get("__file__"), str(module_variables.get("__name__"))
    if not isinstance(file, str):
        return name == "__main__"
    return not file.startswith(_LIBRARIES) and not name.startswith("flowsim.")
