"""Puts all the patches in place that users' Python code sees while a run advances."""

import asyncio
import logging
import random
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

from flowsim.patching import connection_pools, drivers
from flowsim.patching.async_patches import async_patches
from flowsim.patching.clocks import UsersClock, clock_patches
from flowsim.patching.event_loop import VirtualLoop
from flowsim.patching.importing import once_imported
from flowsim.patching.io_patches import io_patches
from flowsim.patching.killing import is_unwinding, refuse_free_threading
from flowsim.patching.outside import Outside
from flowsim.patching.owners import OnWake, Owner
from flowsim.patching.sqlite import sqlite_patches
from flowsim.patching.thread_patches import lock_patches, thread_patches
from flowsim.support.patches import Patches, real_time, wall_clock
from flowsim.timing.clock import Clock

# `random` has one state for the whole process, so runs on different threads take turns.
_RANDOM = threading.RLock()


class Surroundings:
    """The event loop, clocks, chance, threads and I/O of one run."""

    def __init__(
        self,
        clock: Clock,
        seed: int,
        outside: Outside,
        on_wake: OnWake,
        on_blocked: Callable[[Owner | None, int], None],
    ) -> None:
        refuse_free_threading()
        self.loop = VirtualLoop(clock, outside, on_wake, on_blocked, self._patch_locks)
        self._clock = UsersClock(clock, seed)
        self._chance = random.Random(seed).getstate()
        self._patched = ExitStack()

    @contextmanager
    def in_place(self) -> Iterator[None]:
        loop, work = self.loop, self.loop.work
        libraries = {
            "psycopg": lambda: drivers.psycopg_patches().applied(work),
            "psycopg2": lambda: drivers.psycopg2_patches().applied(work),
            "pymongo": lambda: drivers.pymongo_patches().applied(work),
            "sqlite3": lambda: sqlite_patches().applied(loop),
            "asyncpg": lambda: connection_pools.asyncpg_patches().applied(loop),
            "psycopg_pool": lambda: connection_pools.psycopg_pool_patches().applied(loop),
            "sqlalchemy": lambda: connection_pools.sqlalchemy_patches().applied(loop),
        }
        with (
            _RANDOM,
            wall_clock().applied(self._clock.epoch_ms),
            clock_patches().applied(self._clock),
            _process_patches().applied(self),
            async_patches().applied(loop),
            io_patches().applied(work),
            thread_patches().applied(work),
            once_imported(libraries),
            self._patched,
        ):
            if work.threads.count or work.threads.fibers:
                self._patch_locks()
            outer = random.getstate()
            random.setstate(self._chance)
            try:
                yield
            finally:
                work.plain_calls.end_idle_greenlet()
                self._chance = random.getstate()
                random.setstate(outer)

    def _patch_locks(self) -> None:
        if lock_patches().context is not self.loop.work:
            self._patched.enter_context(lock_patches().applied(self.loop.work))


@cache
def _process_patches() -> Patches[Surroundings]:
    patches = Patches[Surroundings]()
    # An event loop that users' code makes itself, as with `asyncio.run`, needs the real clock.
    patches.attribute(asyncio.BaseEventLoop, "time", lambda _ours, _loop: real_time())
    patches.attribute(signal, "signal", lambda _ours, number, handler: signal.getsignal(number))
    # A killed process logs nothing, but a library would complain as its `with` blocks end.
    patches.around(
        logging.Logger, "handle", lambda _ours, handle, *args: is_unwinding() or handle(*args)
    )
    return patches
