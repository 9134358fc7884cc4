"""What an application sees of its process while a simulation runs it."""

import random
import socket
import subprocess
import sys
import sysconfig
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import bullmq
import fakeredis
import redis

from flowsim.errors import InputError
from flowsim.record import EPOCH
from flowsim.simulation.world import World

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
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
        self._chance = random.Random(world.seed).getstate()
        # Job ids have a stream of their own, so that a restarted worker does not change them.
        self._job_ids, self._other_ids = (random.Random(f"{world.seed} {n}") for n in (1, 2))

    @contextmanager
    def in_place(self) -> Iterator[None]:
        outside = random.getstate()
        random.setstate(self._chance)
        try:
            with ExitStack() as patches:
                self._patch(patches)
                yield
        finally:
            self._chance = random.getstate()
            random.setstate(outside)

    def _patch(self, patches: ExitStack) -> None:
        thread = threading.get_ident()

        def replace(owner: Any, name: str, ours: Callable[..., Any]) -> Callable[..., Any]:
            original = getattr(owner, name)

            def either(*args: Any, **options: Any) -> Any:
                is_ours = threading.get_ident() == thread
                is_fake = bool(args) and isinstance(args[0], fakeredis.FakeRedisConnection)
                return (ours if is_ours and not is_fake else original)(*args, **options)

            patches.enter_context(patch.object(owner, name, either))
            replaced[id(original)] = either
            return either

        replaced: dict[int, Callable[..., Any]] = {}
        for owner, name, what, remedy in _REFUSED:
            replace(owner, name, self._refusal(what, remedy))
        for name in ("monotonic", "perf_counter"):
            replace(time, name, lambda: self._now() / 1000)
            replace(time, f"{name}_ns", lambda: self._now() * 1_000_000)
        replace(time, "sleep", self._sleep)
        replace(bullmq.flow_producer, "uuid4", lambda: _uuid(self._job_ids))
        for module in (bullmq.worker, uuid):
            replace(module, "uuid4", lambda: _uuid(self._other_ids))
        modules = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
        for namespace in [*self._namespaces, *filter(is_users, modules)]:
            for name, value in list(namespace.items()):
                if id(value) in replaced:
                    namespace[name] = replaced[id(value)]
                    patches.callback(namespace.__setitem__, name, value)

    def _now(self) -> int:
        return self._world.clock.now + (self._world.loop.slept_in_executor or 0)

    def _sleep(self, seconds: float) -> None:
        loop = self._world.loop
        if loop.slept_in_executor is None:
            remedy = "Await `asyncio.sleep`, or call the function with `asyncio.to_thread`."
            self._refusal("time.sleep on the event loop", remedy)()
        else:
            loop.slept_in_executor += round(seconds * 1000)
            self._world.connection.engine.set_time(EPOCH + self._now())

    def _refusal(self, what: str, remedy: str) -> Callable[..., Any]:
        def refuse(*_args: Any, **_options: Any) -> None:
            problem = f"the application uses {what}, which cannot run in virtual time. {remedy}"
            self._world.loop.stop_run(InputError(problem))

        return refuse


def _uuid(chance: random.Random) -> uuid.UUID:
    return uuid.UUID(int=chance.getrandbits(128), version=4)


def is_users(module_variables: dict[str, Any]) -> bool:
    file, name = module_variables.get("__file__"), str(module_variables.get("__name__"))
    if not isinstance(file, str):
        return name == "__main__"
    return not file.startswith(_LIBRARIES) and not name.startswith("flowsim.")
