"""What users' code sees of its process while a run advances: clocks, chance, and no real I/O."""

import asyncio
import os
import random
import signal
import socket
import ssl
import subprocess
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

from flowsim.patching.allowed import SUBPROCESS
from flowsim.patching.outside import Outside
from flowsim.support.frames import is_importing_a_library
from flowsim.support.patches import Patches, assigned, unpatched, wall_clock
from flowsim.timing.clock import Clock
from flowsim.timing.triggers import AFTER_WAIT, BEFORE_WAIT

_MOST_SLEEPS = 1_000_000  # in one call of users' code, at a patience of 1
# A loop that watches the clock must end, so reading the clock again and again takes time.
_FREE_READS = 1000
_MILLISECONDS_PER_READ = 0.01

# The functions with which a call to the outside begins, and those with which it ends.
_REQUESTS = frozenset(["send", "sendall", "sendto", "sendmsg", "write", "__init__", "system"])
_REPLIES = frozenset(["recv", "recv_into", "read", "system"])

# `random` has one state for the whole process, so threads that run users' code take turns.
_RANDOM = threading.RLock()


class Surroundings:
    def __init__(self, clock: Clock, seed: int, outside: Outside, patience: float) -> None:
        self._most_sleeps = _MOST_SLEEPS * patience
        self.outside = outside
        self.ids = random.Random(f"{seed} ids")
        self._clock = clock
        self._chance = random.Random(seed).getstate()

    @contextmanager
    def in_place(self) -> Iterator[None]:
        with _RANDOM, wall_clock().applied(self.epoch_ms), _patches().applied(self):
            outer = random.getstate()
            random.setstate(self._chance)
            try:
                yield
            finally:
                self._chance = random.getstate()
                random.setstate(outer)

    def now(self) -> float:
        clock = self._clock
        clock.reads += 1
        if clock.reads > _FREE_READS:
            clock.blocked_for += _MILLISECONDS_PER_READ
        return clock.now + clock.blocked_for

    def epoch_ms(self) -> float:
        return self._clock.epoch + self.now()

    def sleep(self, seconds: float) -> None:
        """The code cannot be suspended, so whoever called it lets the time pass afterwards."""
        self._clock.blocked_for += max(seconds, 0) * 1000
        self._clock.sleeps += 1
        if self._clock.sleeps > self._most_sleeps:
            remedy = (
                "No other code can run meanwhile, so make it async, and await asyncio.sleep. If"
                " the loop would end, raise `patience`."
            )
            self.outside.refuse("time.sleep in a loop that waits for other code", remedy)
        if self.outside.on_blocking_call is not None:
            self.outside.on_blocking_call(BEFORE_WAIT, "timer")
            self.outside.on_blocking_call(AFTER_WAIT, "timer")


def _really(owner: Any, name: str, check: Callable[..., None]) -> Callable[..., Any]:
    def call(surroundings: Surroundings, *args: Any, **options: Any) -> Any:
        check(surroundings.outside, *args, **options)
        report = surroundings.outside.on_blocking_call
        if report is not None and name in _REQUESTS:
            report(BEFORE_WAIT, "write")
        with unpatched():
            result = getattr(owner, name)(*args, **options)
        if report is not None and name in _REPLIES:
            report(AFTER_WAIT, "write")
        return result

    return call


def _real_time(_surroundings: Surroundings, _loop: object) -> float:
    with unpatched():
        return time.monotonic()


def _check_peer(outside: Outside, connected: socket.socket, *_args: Any, **_options: Any) -> None:
    outside.check_peer(connected)


def _check_target(outside: Outside, _socket: socket.socket, *args: Any) -> None:
    outside.check_socket_address(args[-1])


def _check_message(outside: Outside, sender: socket.socket, *args: Any) -> None:
    (_check_target if len(args) == 4 else _check_peer)(outside, sender, *args)


def _check_lookup(outside: Outside, host: Any, port: Any, *_args: Any, **_options: Any) -> None:
    if host and port:
        outside.check_socket_address((host, port))


def _check_subprocess(outside: Outside, *_args: Any, **_options: Any) -> None:
    if not is_importing_a_library():  # which may look for a C library, as httpx's imports do
        outside.check(SUBPROCESS)


def _refuse_thread(surroundings: Surroundings, _thread: object) -> None:
    surroundings.outside.refuse("a thread", "Use asyncio.to_thread, or call the function itself.")


@cache
def _patches() -> Patches[Surroundings]:
    patches = Patches[Surroundings]()
    for name in ("monotonic", "perf_counter"):
        patches.builtin(getattr(time, name), lambda ours: ours.now() / 1000)
        patches.builtin(getattr(time, f"{name}_ns"), lambda ours: round(ours.now() * 1_000_000))
    patches.builtin(time.sleep, Surroundings.sleep)
    # An event loop that users' code makes itself, as with `asyncio.run`, needs the real clock.
    patches.attribute(asyncio.BaseEventLoop, "time", _real_time)
    patches.attribute(signal, "signal", lambda _, number, handler: signal.getsignal(number))
    patches.attribute(threading.Thread, "start", _refuse_thread)

    # This reaches uuid4 however it was imported, and leaves `secrets` as it is.
    its_os = SimpleNamespace(**vars(os))
    patches.add(partial(assigned, uuid, "os", its_os))
    patches.attribute(its_os, "urandom", lambda ours, size: ours.ids.randbytes(size))

    checks: list[tuple[Any, str, Callable[..., None]]] = [
        (socket.socket, "connect connect_ex sendto", _check_target),
        (socket.socket, "send sendall sendfile recv recv_into", _check_peer),
        (socket.socket, "sendmsg", _check_message),
        (ssl.SSLSocket, "send write read", _check_peer),
        (socket, "getaddrinfo", _check_lookup),
        (subprocess.Popen, "__init__ wait communicate", _check_subprocess),
    ]
    for owner, names, check in checks:
        for name in filter(partial(hasattr, owner), names.split()):
            patches.attribute(owner, name, _really(owner, name, check))
    for name in filter(partial(hasattr, os), ("system", "fork", "posix_spawn", "posix_spawnp")):
        patches.builtin(getattr(os, name), _really(os, name, _check_subprocess))
    return patches
