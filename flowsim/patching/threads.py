"""Runs the threads that users' code starts, one at a time and in virtual time.

They are real threads that take turns with the main one, which runs the clock. A thread keeps its
turn until it sleeps, waits for a lock or ends. One that is held up by something real, such as a
query that waits for a row lock, is left "away": the run goes on, no faster than real time, and the
thread waits for a new turn when it comes back.
"""

import _thread
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from functools import partial
from math import ceil, inf
from types import FrameType
from typing import Any

from flowsim.patching.killing import doom_running_code
from flowsim.patching.outside import Outside
from flowsim.patching.owners import POOLS, Killed, OnWake, Origin, Owner, can_run, is_alive, origin
from flowsim.support.patches import real_time, this_thread, unpatched
from flowsim.support.times import LONGEST
from flowsim.timing.clock import Clock, Timer
from flowsim.timing.pacing import SECONDS_OF_GRACE

# A thread that uses less of the CPU than this in SECONDS_OF_GRACE is waiting for something.
_CPU_SECONDS_OF_WORK = 0.003
_SECONDS_TO_UNWIND = 5
# Code that makes call after call, as when it polls without sleeping, holds the clock this long.
SECONDS_OF_CALLS = 5

# Kept before they are replaced, since taking turns must really block.
_acquire, _get = _thread.LockType.acquire, queue.SimpleQueue[bool].get


def whole_ms(delay: float) -> int:
    """Rounds a delay up to the clock's unit, but not for an error of floating point."""
    return max(ceil(delay - 0.001), 0)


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


class Threads:
    """Gives the threads of one run their turns."""

    def __init__(
        self, clock: Clock, outside: Outside, on_wake: OnWake, on_start: Callable[[], None]
    ) -> None:
        self.all: dict[RunThread, None] = {}
        self.fibers: set[RunThread] = set()  # those of `all` that are not real threads
        self.away: dict[RunThread, int] = {}  # with how many turns had been given when each left
        self._clock = clock
        self._outside = outside
        self._on_wake = on_wake
        self._on_start = on_start
        self._after_death: dict[Owner, Callable[[], None]] = {}
        self._blocked: dict[RunThread, None] = {}  # for a condition, or while its owner is frozen
        self._spare: list[tuple[RunThread, list[Any]]] = []  # idle threads, with their inboxes
        self._contexts = this_thread.contexts
        self._main_ident = threading.get_ident()
        self._turns = 0

    def start(self, thread: threading.Thread, whose: Origin, *, is_daemon: bool) -> None:
        self._on_start()
        started, function = RunThread(thread, whose, is_daemon=is_daemon), thread.run

        def run() -> None:
            del thread.run
            started.run(function)

        thread.run, thread.daemon = run, True  # type: ignore[method-assign]
        with unpatched():
            thread.start()
        self.all[started] = None
        self._run_soon(started)

    def call(self, function: Callable[[], object], context: Context, whose: Origin) -> None:
        """Calls a function, which must not raise, on a thread of a pool that has no limit."""
        if self._spare:
            thread, inbox = self._spare.pop()
            inbox += function, context
            thread.origin, self.all[thread] = whose, None
            self._run_soon(thread)
        else:
            inbox = [function, context]
            self.start(threading.Thread(target=self._serve, args=[inbox]), whose, is_daemon=False)

    def adopt(self, fiber: RunThread) -> None:
        """Takes charge of a fiber that has just begun its first wait."""
        self._on_start()
        self._clock.take_blocked_time()  # which is part of that wait
        self.all[fiber] = None
        self.fibers.add(fiber)
        self._after_turn(fiber)

    def _serve(self, inbox: list[Any]) -> None:
        thread = running_thread()
        assert thread is not None
        while True:
            inbox.pop().run(inbox.pop())
            thread.die_if_killed()
            del self.all[thread]
            self._spare.append((thread, inbox))
            thread.wait(None, inf)

    # Waiting

    def in_virtual_ms(self, seconds: float) -> float:
        """The virtual time that is this far from what the running code sees as now."""
        return self._clock.now + self._clock.blocked_for + seconds * 1000

    def catch_up(self) -> None:
        """Lets the time pass that the running thread has spent watching the clock."""
        if self._clock.blocked_for and (thread := running_thread()):
            thread.wait(None, self.in_virtual_ms(0))

    def run_those_that_can(self) -> bool:
        """Gives a turn to each thread whose wait is over. Returns whether there were any."""
        turns = self._turns
        returned = [thread for thread in self.away if thread.has_stopped(0)]
        for thread in returned:
            self._take_back(thread)
        for thread in list(self._blocked):
            if thread in self._blocked and (thread.is_killed or can_run(thread.origin.owner)):
                thread.was_met = thread.condition is not None and thread.condition()
                if thread.was_met or thread.condition is None or thread.is_killed:
                    self._give_turn(thread)
        return bool(returned) or self._turns != turns

    def wake_next_early(
        self, latest: float, *, even_a_daemon: bool = True, even_a_fiber: bool = True
    ) -> bool:
        """Lets the next sleeper run, if it is due by then, for a main thread that is blocked.

        The clock cannot move meanwhile, so the time counts as spent by the blocked code.
        """
        sleepers = [t for t in self.all if t.timer is not None and can_run(t.origin.owner)]
        sleepers = [thread for thread in sleepers if even_a_daemon or not thread.is_daemon]
        sleepers = [thread for thread in sleepers if even_a_fiber or not thread.is_a_fiber]
        first = min(sleepers, key=lambda thread: thread.wakes_at, default=None)
        if first is None or first.wakes_at > latest:
            return False
        clock = self._clock
        clock.blocked_for = max(clock.blocked_for, first.wakes_at - clock.now)
        self._give_turn(first)
        return True

    @property
    def count(self) -> int:
        """The number of real threads."""
        return len(self.all) - len(self.fibers) + len(self._spare)

    @property
    def idents(self) -> set[int | None]:
        threads = [*self.all, *(spare for spare, _ in self._spare)]
        return {self._main_ident, *(each.thread.ident for each in threads)}

    @property
    def are_needed(self) -> bool:
        """Whether a thread is left that would keep a process from exiting."""
        return any(not thread.is_daemon and is_alive(thread.origin.owner) for thread in self.all)

    def weigh_daemons(self, *, are_awaited: bool) -> bool:
        """Lets daemon threads keep the run alive only while other code may be waiting for them.

        Returns whether that has changed anything.
        """
        before = self._clock.pending
        for thread in self.all:
            if thread.is_daemon and thread.timer is not None:
                thread.timer.set_weight(int(are_awaited and thread.origin.owner is not POOLS))
        return self._clock.pending != before

    # Ending

    def kill(self, owner: Owner, afterwards: Callable[[], None]) -> None:
        """Unwinds an owner's threads without running users' code, and then calls `afterwards`."""
        self._after_death[owner] = afterwards
        for thread in [thread for thread in self.all if thread.origin.owner is owner]:
            self._kill(thread)
        self._bury(owner)

    def close(self) -> None:
        """Ends every thread, as a process does when it exits. A pool keeps its idle workers."""
        for thread in [*self.all, *(spare for spare, _ in self._spare)]:
            if thread.origin.owner is POOLS and thread.is_daemon and thread in self._blocked:
                del self._blocked[thread]
                thread.is_released, thread.contexts = True, {}
                thread.turn.release()
            elif not thread.has_ended:
                self._kill(thread)
        self.all.clear()
        self.fibers.clear()
        self._spare.clear()

    def _kill(self, thread: RunThread) -> None:
        thread.is_killed = True
        if not thread.has_turn:
            self._run_soon(thread)
        elif thread.is_away and running_thread() is None and thread.has_stopped(SECONDS_OF_GRACE):
            self._take_back(thread)  # its call has failed, since its connections were dropped
            if not thread.has_ended:
                self._give_turn(thread)

    def _bury(self, owner: Owner | None) -> None:
        if owner in self._after_death and all(t.origin.owner is not owner for t in self.all):
            self._after_death.pop(owner)()

    # Turns

    def _run_soon(self, thread: RunThread) -> None:
        """Gives a thread a turn now, or queues it if the caller is not the main thread."""
        if running_thread() is None:
            self._give_turn(thread)
        else:
            thread.condition, self._blocked[thread] = None, None

    def _take_back(self, thread: RunThread) -> None:
        if self.away.pop(thread) != self._turns:
            self._outside.note_race(thread.real_work)
        thread.is_away = False
        self._after_turn(thread)

    def _give_turn(self, thread: RunThread) -> None:
        """Runs a thread until it waits, ends or has been held up for too long."""
        clock = self._clock
        self._blocked.pop(thread, None)
        if thread.timer is not None:
            thread.timer.cancel()
            thread.timer = None
        self._turns += 1
        self._on_wake(*thread.origin)
        callers_counts = clock.blocked_for, clock.sleeps, clock.reads
        clock.sleeps = clock.reads = 0
        thread.contexts = self._contexts = this_thread.contexts or self._contexts
        thread.has_turn = True
        thread.may_go_away |= bool(self._outside.allowed.entries)
        thread.active_at = thread.busy_since = real_time()
        has_stopped = thread.take_turn()
        clock.blocked_for, clock.sleeps, clock.reads = callers_counts
        self._on_wake(*origin.get())
        if has_stopped:
            self._after_turn(thread)
        else:
            thread.is_away, self.away[thread] = True, self._turns

    def _after_turn(self, thread: RunThread) -> None:
        thread.has_turn = False
        if thread.has_ended:
            self.all.pop(thread, None)
            self.fibers.discard(thread)
            thread.join()
            self._bury(thread.origin.owner)
        elif thread in self.all:
            delay = thread.wakes_at - self._clock.now
            if delay <= LONGEST:
                thread.timer = self._clock.after(whole_ms(delay), partial(self._wake, thread))
            if thread.condition is not None or thread.wakes_at == inf or thread.is_killed:
                self._blocked[thread] = None

    def _wake(self, thread: RunThread) -> None:
        thread.condition = thread.timer = None
        self._blocked[thread] = None
        if can_run(thread.origin.owner):
            self._give_turn(thread)


def _cpu_seconds(thread: threading.Thread) -> float:
    with unpatched():
        if hasattr(time, "pthread_getcpuclockid") and thread.ident and thread.is_alive():
            return time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
        return time.process_time()
