"""One thread of a run, and how it hands the turn to and from the main thread.

`threads.py` decides whose turn it is.
"""

import _thread
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf
from types import FrameType
from typing import Any

from flowsim.patching.killing import doom_running_code
from flowsim.patching.owners import Killed, Origin, can_run, is_alive
from flowsim.support.patches import real_time, this_thread, unpatched
from flowsim.timing.clock import Timer
from flowsim.timing.pacing import SECONDS_OF_GRACE

# A thread that uses less of the CPU than this in SECONDS_OF_GRACE is waiting for something.
_CPU_SECONDS_OF_WORK = 0.003
_SECONDS_TO_UNWIND = 5
# Code that makes call after call, as when it polls without sleeping, holds the clock this long.
SECONDS_OF_CALLS = 5

# Kept before they are replaced, since taking turns must really block.
_acquire, _get = _thread.LockType.acquire, queue.SimpleQueue[bool].get


class _Local(threading.local):
    thread: "RunThread | None" = None


_local = _Local()


def running_thread() -> "RunThread | None":
    """The run's thread that is calling this. It is None on the main thread."""
    return _local.thread


class RunThread:
    """One thread of a run. Its methods are called on that thread, unless they say otherwise."""

    is_a_fiber = False

    def __init__(self, thread: threading.Thread, whose: Origin, *, is_daemon: bool) -> None:
        self.thread = thread
        self.origin = whose
        self.is_daemon = is_daemon
        self.has_turn = self.has_ended = self.is_killed = self.is_away = False
        self.may_go_away = False  # it may block on something real
        self.is_released = False  # it has outlived the run, and is now an ordinary thread
        # What it waits for. With neither, it only waits for its turn.
        self.condition: Callable[[], bool] | None = None
        self.wakes_at = inf
        self.timer: Timer | None = None
        self.real_work: object = "a thread"  # what it is doing, if it is away
        self.active_at = 0.0  # when its latest turn or real call began, in real seconds
        self.contexts: dict[Any, Any] = {}  # the patches that the main thread has
        self.turn = _thread.allocate_lock()
        # Tells the main thread that the turn is over: True if this thread has stopped running, and
        # False if it goes on in a real call.
        self.stops: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self.busy_since = 0.0  # when it last ended a wait in virtual time
        self.was_met = False
        self._may_be_interrupted = True
        _acquire(self.turn)

    def take_turn(self) -> bool:
        """For the main thread: lets it run. Returns False if something real is holding it up."""
        self.turn.release()
        used = 0.0
        while True:
            with suppress(queue.Empty):
                return _get(self.stops, timeout=SECONDS_OF_GRACE)
            before, used = used, _cpu_seconds(self.thread)
            is_quiet = real_time() - self.active_at >= SECONDS_OF_GRACE
            if self.may_go_away and is_quiet and used - before < _CPU_SECONDS_OF_WORK:
                return False

    def join(self) -> None:
        """For the main thread: waits for a thread that has ended to be gone."""
        with unpatched():
            self.thread.join(_SECONDS_TO_UNWIND)

    def has_stopped(self, seconds: float) -> bool:
        """For the main thread: waits up to this long for a thread that is away to come back."""
        with suppress(queue.Empty):
            while not _get(self.stops, timeout=seconds):
                pass
            return True
        return False

    def run(self, function: Callable[[], object]) -> None:
        _local.thread = self
        try:
            self._await_turn()
            this_thread.contexts = self.contexts
            self.die_if_killed()
            function()
        except Killed:
            pass
        finally:
            sys.setprofile(None)
            this_thread.contexts, _local.thread = {}, None
            self.has_ended = True
            self.stops.put(True)

    def wait(self, condition: Callable[[], bool] | None, until: float) -> bool:
        """Gives up the turn until the condition holds, which returns True, or the time comes."""
        with self._uninterrupted():
            if self.is_away or not self.is_killed:
                self.condition, self.wakes_at, self.was_met = condition, until, False
                self._give_up_turn()
        self.die_if_killed()
        return self.was_met

    @contextmanager
    def in_real_call(self, work: object, *, is_overdue: bool) -> Iterator[None]:
        """Marks a call that really blocks, and that touches nothing of the simulation's."""
        self.real_work, self.active_at = work, real_time()
        self.may_go_away = True
        sys.setprofile(self._notice_return)
        is_overdue |= self.active_at > self.busy_since + SECONDS_OF_CALLS
        try:
            with self._uninterrupted():
                if is_overdue and not self.is_away:
                    self.is_away = True
                    self.stops.put(False)
                yield
        finally:
            self.come_back()
            self.real_work = "a thread"

    def come_back(self) -> None:
        if self.is_away:
            self.wait(None, inf)

    def stop_with_its_owner(self) -> None:
        """Applies any crash or freeze of its owner that came while it did a pool's work."""
        self.is_killed |= not is_alive(self.origin.owner)
        if not can_run(self.origin.owner):
            self.wait(None, inf)

    def die_if_killed(self) -> None:
        if self.is_killed:
            doom_running_code()
            raise Killed

    @contextmanager
    def _uninterrupted(self) -> Iterator[None]:
        before, self._may_be_interrupted = self._may_be_interrupted, False
        try:
            yield
        finally:
            self._may_be_interrupted = before

    def _give_up_turn(self) -> None:
        self.stops.put(True)
        self._await_turn()

    def _await_turn(self) -> None:
        before = self.contexts
        _acquire(self.turn)
        if self.contexts is not before:
            this_thread.contexts = self.contexts
        if self.is_released:
            sys.setprofile(None)
            _local.thread = None
        elif self.may_go_away:
            sys.setprofile(self._notice_return)

    def _notice_return(self, _frame: FrameType, _event: str, _argument: object) -> None:
        """A profile function, which stops a thread that comes back from C code that blocked."""
        if self.is_away and self._may_be_interrupted:
            self.come_back()


def _cpu_seconds(thread: threading.Thread) -> float:
    with unpatched():
        if hasattr(time, "pthread_getcpuclockid") and thread.ident and thread.is_alive():
            return time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
        return time.process_time()
