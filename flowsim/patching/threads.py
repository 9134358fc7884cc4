"""Runs the threads that users' code starts, one at a time and in virtual time.

They are real threads that take turns with the main one, which runs the clock. A thread keeps its
turn until it sleeps, waits for a lock or ends. One that is held up by something real, such as a
query that waits for a row lock, is left "away": the run goes on, no faster than real time, and the
thread waits for a new turn when it comes back.
"""

import threading
from collections.abc import Callable
from contextvars import Context
from functools import partial
from math import ceil, inf
from typing import Any

from flowsim.patching.outside import Outside
from flowsim.patching.owners import POOLS, OnWake, Origin, Owner, can_run, is_alive, origin
from flowsim.patching.run_thread import RunThread, running_thread
from flowsim.support.patches import real_time, this_thread, unpatched
from flowsim.support.times import LONGEST
from flowsim.timing.clock import Clock
from flowsim.timing.pacing import SECONDS_OF_GRACE


def whole_ms(delay: float) -> int:
    """Rounds a delay up to the clock's unit, but not for an error of floating point."""
    return max(ceil(delay - 0.001), 0)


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
