"""Lets a plain function stop at `time.sleep` or at a lock without leaving the main thread.

A real thread would be slower, and could not use what belongs to the thread that made it, such as a
test's SQLite connection. So the function runs in a greenlet. Once it has waited it is a fiber, and
takes turns with the run's threads.
"""

# ruff: noqa: SLF001

import asyncio
import threading
from collections.abc import Callable
from traceback import walk_stack
from typing import Any
from weakref import WeakKeyDictionary

from greenlet import GreenletExit, getcurrent, greenlet

from flowsim.patching.owners import current_owner, is_alive, origin
from flowsim.patching.run_thread import RunThread
from flowsim.patching.threads import Threads
from flowsim.support.errors import InputError
from flowsim.support.frames import users_line
from flowsim.timing.clock import Clock


class _Caller(greenlet):
    """Calls one function after another until one waits, since a greenlet is slow to make."""

    def __init__(self, calls: "PlainCalls") -> None:
        super().__init__(self._serve)
        self.calls = calls
        self.fiber: Fiber | None = None
        self.outer_loop: object = None  # the event loop of whoever gave it the turn

    def resume(self, *args: object) -> Any:
        self.parent, self.outer_loop = getcurrent(), asyncio._get_running_loop()
        return self.switch(*args)

    def pause(self, *args: object) -> Any:
        assert self.parent is not None
        return self.parent.switch(*args)

    def _serve(self, function: Callable[[], object]) -> None:
        value = function()
        while self.fiber is None:
            value = self.pause(value)()


class Fiber(RunThread):
    """A call that has waited. Its turns are switches between greenlets."""

    is_a_fiber = True

    def __init__(self, caller: _Caller, clock: Clock) -> None:
        super().__init__(threading.current_thread(), origin.get(), is_daemon=False)
        self._caller = caller
        self._clock = clock

    def place(self) -> str | None:
        """The user's FILE:LINE at which it waits."""
        top = self._caller.gr_frame
        return top and users_line(frame for frame, _ in walk_stack(top))

    def take_turn(self) -> bool:
        if self.thread is threading.current_thread():
            try:
                self._caller.resume()
            except BaseException as error:  # users' code may have given the turn, and catch this
                self._clock.fail(error)
            self.has_ended = self._caller.dead
        elif self.is_killed:  # a greenlet cannot be unwound from another thread
            self.has_ended = True
        else:
            raise InputError(
                "a plain processor is waiting on the thread that last ran this simulation. Run it"
                " from that thread."
            )
        return True

    def join(self) -> None:
        pass

    def _give_up_turn(self) -> None:
        try:
            self._caller.pause()
        except GreenletExit:  # its simulation was dropped without being closed
            self.is_killed = True


class PlainCalls:
    """Makes the calls of one run that may turn into fibers."""

    def __init__(self, clock: Clock, threads: Threads) -> None:
        self._clock = clock
        self._threads = threads
        self._idle: _Caller | None = None
        # Who last took each RLock. That is only noted while there are fibers, so any other RLock
        # that is held was taken by the first of them.
        self._holders: WeakKeyDictionary[object, greenlet] = WeakKeyDictionary()
        self._first: greenlet | None = None

    def start(self, function: Callable[[], object]) -> Any:
        """Returns the function's value, or its Fiber as soon as it waits."""
        caller, self._idle = self._idle or _Caller(self), None
        value = caller.resume(function)
        if caller.fiber is None:
            self._idle = caller
            return value
        if not self._threads.fibers:
            self._holders.clear()
            self._first = caller
        self._threads.adopt(caller.fiber)
        return caller.fiber

    def end_idle_greenlet(self) -> None:
        """Called when the run stops, since a greenlet belongs to one thread."""
        if self._idle is not None:
            idle, self._idle = self._idle, None
            idle.parent = getcurrent()
            idle.throw()

    @property
    def running_fiber(self) -> Fiber | None:
        """The running call, if it has waited before."""
        caller = self._running_caller
        return None if caller is None else caller.fiber

    @property
    def can_wait(self) -> bool:
        """Whether a call is running that is neither being unwound nor in its own event loop."""
        if (caller := self._running_caller) is None:
            return False
        return is_alive(current_owner()) and asyncio._get_running_loop() is caller.outer_loop

    def wait(self, condition: Callable[[], bool] | None, until: float) -> bool:
        """`RunThread.wait` for the running call."""
        caller = self._running_caller
        assert caller is not None
        caller.fiber = caller.fiber or Fiber(caller, self._clock)
        return caller.fiber.wait(condition, until)

    @property
    def _running_caller(self) -> _Caller | None:
        current = getcurrent()
        return current if type(current) is _Caller and current.calls is self else None

    # Fibers share a thread, so an RLock would let them all in.

    def is_held_by_another(self, rlock: Any) -> bool:
        holder = self._holders.get(rlock, self._first)
        is_another_fiber = type(holder) is _Caller and holder.fiber in self._threads.fibers
        return is_another_fiber and holder is not getcurrent() and rlock._is_owned()

    def note_holder(self, rlock: object) -> None:
        self._holders[rlock] = getcurrent()
