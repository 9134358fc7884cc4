"""Decides when users' Python code is idle, so that virtual time may be skipped.

It is not idle while a task waits for a real connection, a subprocess runs, or a thread is at work.
A task waits for a connection if it has just used it, or if the code that reads the connection holds
the future that the task waits for. So a reply may come in any number of pieces, in any protocol.
"""

# ruff: noqa: SLF001

import asyncio
import selectors
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from math import inf
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple, Protocol

from flowsim.patching.awaited import future_that_may_be_real, futures_near
from flowsim.patching.connections import RealConnection, RealThing
from flowsim.patching.outside import Outside
from flowsim.patching.owners import POOLS, OnWake, Owner, can_run, is_alive
from flowsim.patching.threads import Threads, running_thread
from flowsim.support.frames import stack, users_place
from flowsim.support.patches import real_time, unpatched
from flowsim.timing.clock import Clock
from flowsim.timing.pacing import SECONDS_OF_GRACE, SECONDS_OF_SILENCE

# How long the clock stands still for a message that no task is known to wait for: the answer to a
# one-way request, or a notification that another connection's commit may have caused.
_SECONDS_FOR_A_SURPRISE = 0.1
# A subprocess that nothing waits for is skipped past once it has used no CPU for this long. With
# nothing else left to happen, a connection that listens is waited for as long.
_SECONDS_OF_QUIET = 2
# A task that makes call after call, as when it polls without sleeping, holds the clock this long.
_SECONDS_OF_CALLS = 5
_SECONDS_FOR_EACH_LOOK = 0.002
# A blocking call that stops all other code is checked for a deadlock this often. If the server
# cannot say that it waits for a lock, it is taken to after the longer time.
_SECONDS_BETWEEN_CHECKS = 2
_SECONDS_FOR_A_BLOCKING_CALL = 30
_MOST_SLEEPS = 1_000_000  # in one call of users' code, at a patience of 1


class Loop(Protocol):
    """What is needed of the event loop."""

    selector: selectors.BaseSelector

    @property
    def has_owned_tasks(self) -> bool: ...
    def run_handle(self, handle: asyncio.Handle, connection: RealConnection) -> None: ...


class _Call(NamedTuple):
    """A task's wait for a connection or a subprocess."""

    work: RealThing
    future: asyncio.Future[Any]
    owner: Owner | None
    busy_since: float  # when the task last waited for anything else


class PythonWork:
    """The real work of users' Python code, as a source for `Pacing`."""

    def __init__(
        self,
        clock: Clock,
        outside: Outside,
        loop: Loop,
        on_wake: OnWake,
        on_thread: Callable[[], None],
    ) -> None:
        self.clock = clock
        self.outside = outside
        self.threads = Threads(clock, outside, on_wake, self._thread_starts)
        self.has_begun = False
        self.may_await_a_thread = False  # users' code has made a future beside other threads
        # The tasks that have run since the last review, with the connection that each used last.
        self._stepped: dict[asyncio.Task[Any], tuple[RealConnection | None, Owner | None]] = {}
        # For each ThreadPoolExecutor, its slots and its unfinished futures.
        self.executors: dict[object, tuple[threading.Semaphore, dict[Any, None]]] = {}
        self.from_other_threads: deque[Callable[[], object]] = deque()
        self._loop = loop
        self._on_thread = on_thread
        self._checked_at = -inf  # when a blocking call was last checked for a deadlock
        self._calls: dict[asyncio.Task[Any], _Call] = {}
        # Threads from before the run that its code has woken: the lock each waited on, and when.
        self._woken: dict[int, tuple[object, float]] = {}

    def begin(self) -> None:
        """Called when there first is real work, so that a run with none pays nothing."""
        if not self.has_begun:
            self.has_begun = True
            self.clock.pacing.sources.append(self)
            self.clock.pacing.before_moving.append(self.stand_still)

    def _thread_starts(self) -> None:
        self.begin()
        self._on_thread()

    @property
    def has_other_threads(self) -> bool:
        """Whether the process has threads that the run did not start."""
        return threading.active_count() > 1 + self.threads.count

    # What Pacing asks

    def stand_still(self) -> bool:
        """Holds the clock for work that has only just begun. Returns True if there is news."""
        self._review_tasks()
        if self.threads.all and self.threads.weigh_daemons(are_awaited=self._is_anyone_waiting):
            return True
        seconds = 0.0
        while not self.look(seconds):
            seconds = min(max(self._deadlines(), default=0) - real_time(), _SECONDS_FOR_EACH_LOOK)
            if seconds <= 0 or self.clock.is_stopping:
                return False
        return True

    def in_progress(self) -> list[str]:
        self._review_tasks()
        now = real_time()
        return [str(work) for work, until in self._known_work() if now < until]

    def dormant(self) -> list[str]:
        found = [str(work) for work, _ in self._known_work()]
        found += (f"the connection to {each.address}" for each in self._may_hear_more())
        return list(dict.fromkeys(found))

    def look(self, seconds: float) -> bool:
        has_news = bool(self.threads.all) and self.threads.run_those_that_can()
        while self.from_other_threads:
            self.from_other_threads.popleft()()
            has_news = True
        if self.outside.children:
            has_news |= self._look_at_children()
        return self.poll(0 if has_news else seconds) or has_news

    # Connections

    def poll(self, seconds: float) -> bool:
        """Waits for the descriptors that the loop watches, and queues their callbacks."""
        connections, has_news = self.outside.connections, False
        with unpatched():
            ready = self._loop.selector.select(seconds)
        for key, events in sorted(ready):
            connection = connections.by_fd[key.fd]
            if not can_run(connection.user.owner):
                continue
            if events & selectors.EVENT_READ or connection.received_at == -inf:
                self._note_race(connection)
                connections.note_received(connection)
            for handle, event in zip(
                key.data, (selectors.EVENT_READ, selectors.EVENT_WRITE), strict=True
            ):
                if handle is not None and events & event:
                    self._loop.run_handle(handle, connection)
                    has_news = True
        if ready and not has_news:
            _really_sleep(seconds)
        return has_news

    def note_step(self, task: asyncio.Task[Any], owner: Owner | None) -> None:
        """Called after each step of a task."""
        used = self.outside.connections.just_used
        self._stepped[task] = used if used is not None and self._is_watched(used) else None, owner

    def _review_tasks(self) -> None:
        """Finds out which of the tasks that have run are now waiting for something real."""
        unexplained = []
        for task, (used, owner) in self._stepped.items():
            earlier = self._calls.pop(task, None)
            if (future := future_that_may_be_real(task)) is not None:
                since = real_time() if earlier is None else earlier.busy_since
                if used is not None:
                    self._calls[task] = _Call(used, future, owner, since)
                else:
                    unexplained.append((task, future, owner, since))
        self._stepped.clear()
        for work, roots in self._readers() if unexplained else ():
            near = futures_near(roots)
            for task, future, owner, since in unexplained:
                if future in near:
                    self._calls[task] = _Call(work, future, owner, since)

    def _readers(self) -> Iterator[tuple[RealThing, list[object]]]:
        """Each real thing that the loop watches, with the objects that act on news of it."""
        for key in self._loop.selector.get_map().values():
            roots: list[object] = []
            for handle in filter(None, key.data):
                roots += handle._args
                transport = getattr(handle._callback, "__self__", None)
                if isinstance(transport, asyncio.BaseTransport):
                    protocol = transport.get_protocol()
                    roots += protocol, getattr(protocol, "_app_protocol", None)  # above TLS
                else:
                    roots.append(handle._callback)
            yield self.outside.connections.by_fd[key.fd], roots
        for child in self.outside.children.values():
            if child.transport is not None:
                yield child, [child.transport]
        if self.may_await_a_thread:
            frames = (f for _, innermost in self._other_threads() for f, _ in walk_stack(innermost))
            held = [value for frame in frames for value in frame.f_locals.values()]
            self.may_await_a_thread = False
            yield RealThing(""), held

    def _is_watched(self, connection: RealConnection) -> bool:
        is_current = self.outside.connections.by_fd.get(connection.fd) is connection
        return is_current and connection.fd in self._loop.selector.get_map()

    def _open_calls(self) -> list[_Call]:
        calls = []
        for task, call in list(self._calls.items()):
            if task.done() or not is_alive(call.owner):
                del self._calls[task]
            elif isinstance(call.work, RealConnection) and not self._is_watched(call.work):
                pass
            elif not call.future.done() and not call.work.only_listens:
                calls.append(call)
        return calls

    def _may_hear_more(self) -> list[RealConnection]:
        """The connections on which a message may come though no task is known to wait for it."""
        by_fd = self.outside.connections.by_fd
        watched = (by_fd[key.fd] for key in self._loop.selector.get_map().values())
        return [c for c in watched if (c.listens or c.owes_a_reply) and is_alive(c.user.owner)]

    def _note_race(self, replying: RealConnection) -> None:
        """Notes a reply that came while another was awaited, as they could have changed places."""
        calls = [call for call in self._calls.values() if call.owner is not POOLS]
        if len(calls) > 1 and any(call.work is replying for call in calls):
            for call in self._open_calls():
                if call.owner is not POOLS and _source(call.work) is not _source(replying):
                    self.outside.note_race(replying)

    # Deadlines, in real seconds

    def _deadlines(self) -> Iterator[float]:
        """Until when each piece of work holds the clock still."""
        calls = self._open_calls()
        for call in calls:
            yield min(call.work.asked_at + SECONDS_OF_GRACE, call.busy_since + _SECONDS_OF_CALLS)
        for connection in self._may_hear_more():
            if connection.listens:
                heard_at = self.outside.connections.active_at.get(connection.address, 0)
                yield heard_at + (
                    _SECONDS_FOR_A_SURPRISE if self.clock.pending else _SECONDS_OF_QUIET
                )
            elif all(call.work is not connection for call in calls):
                yield connection.sent_at + _SECONDS_FOR_A_SURPRISE
        for child in self.outside.children.values():
            yield child.asked_at + SECONDS_OF_GRACE
        for woken_at in self._busy_threads():
            yield woken_at + SECONDS_OF_GRACE

    def _known_work(self) -> Iterator[tuple[object, float]]:
        """Each piece of work, with the time at which it will have been silent for too long."""
        is_anyone_waiting = self._is_anyone_waiting
        for call in self._open_calls():
            if call.owner is not POOLS or is_anyone_waiting:
                yield call.work, call.work.active_at + SECONDS_OF_SILENCE
        for child in self.outside.children.values():
            if is_alive(child.owner):
                yield child, child.active_at + _SECONDS_OF_QUIET
        for thread in self.threads.away:
            if is_alive(thread.origin.owner) and (is_anyone_waiting or not thread.is_daemon):
                yield thread.real_work, thread.active_at + SECONDS_OF_SILENCE
        for woken_at in self._busy_threads():
            yield "a thread", woken_at + SECONDS_OF_SILENCE

    @property
    def _is_anyone_waiting(self) -> bool:
        return self._loop.has_owned_tasks or self.threads.are_needed

    # Subprocesses

    def _look_at_children(self) -> bool:
        has_news = False
        for child in list(self.outside.children.values()):
            if (code := child.look()) is not None:
                del self.outside.children[child.process]
                if child.transport is not None:
                    child.context.run(child.transport._process_exited, code)
                    has_news = True
        return has_news

    # Threads that were started before the run, such as the workers of a connection pool

    def note_wake_up(self, waiters: list[object]) -> None:
        """Called as a Condition wakes these locks' threads, which are then at work."""
        for ident, frame in self._other_threads() if waiters else ():
            if (waiter := _lock_awaited_in(frame)) in waiters:
                self._woken[ident] = waiter, real_time()
                self.begin()

    def _busy_threads(self) -> list[float]:
        """When each thread was woken that has not yet gone back to waiting."""
        if self._woken:
            frames = sys._current_frames()
            for ident, (waiter, _) in list(self._woken.items()):
                if ident not in frames or _lock_awaited_in(frames[ident]) not in (None, waiter):
                    del self._woken[ident]
        return [woken_at for _, woken_at in self._woken.values()]

    def _other_threads(self) -> list[tuple[int, FrameType]]:
        ours = self.threads.idents
        return [item for item in sys._current_frames().items() if item[0] not in ours]

    # Code that blocks

    def wait_until(self, condition: Callable[[], bool], seconds: float) -> bool:
        """Blocks until another thread makes the condition true, or for this long."""
        until = self.threads.in_virtual_ms(seconds)
        if (thread := running_thread()) is not None:
            return thread.wait(condition, until)
        deadline = real_time() + seconds
        while not condition():
            is_busy = bool(self.threads.away or self._busy_threads())
            if self.threads.run_those_that_can():
                continue
            if not is_busy and self.threads.wake_next_early(until):
                self.count_sleep()
            elif is_busy or self.has_other_threads:
                if real_time() >= deadline:
                    return False
                _really_sleep(_SECONDS_FOR_EACH_LOOK / 4)
            elif seconds < inf:
                self.clock.blocked_for = until - self.clock.now
                return False
            else:
                self.outside.refuse("a lock that no thread can free", _BLOCKS_EVERYTHING)
        return True

    def count_sleep(self) -> None:
        """Stops a loop on the main thread that waits for code which cannot run meanwhile."""
        self.clock.sleeps += 1
        if self.clock.sleeps > _MOST_SLEEPS * self.outside.patience:
            self.outside.refuse(
                "time.sleep in a loop that waits for other code",
                "No other code can run meanwhile, so make it async, and await asyncio.sleep. If"
                " the loop would end, raise `patience`.",
            )

    def while_blocked(self, connection: RealConnection) -> None:
        """Called now and then while the main thread blocks in a call on this connection."""
        self.threads.run_those_that_can()
        waited = real_time() - connection.active_at
        if min(waited, real_time() - self._checked_at) < _SECONDS_BETWEEN_CHECKS:
            return
        self._checked_at = real_time()
        if not any(
            other is not connection
            and other.address == connection.address
            and other.user.owner is not None
            for other in self.outside.connections.still_open()
        ):
            return
        is_locked_out = connection.is_waiting_for_a_lock()
        if is_locked_out or (is_locked_out is None and waited > _SECONDS_FOR_A_BLOCKING_CALL):
            if self.threads.wake_next_early(inf, even_a_daemon=False):
                self._checked_at = -inf
                return
            fact = "waits for a lock" if is_locked_out else f"has had no reply for {waited:.0f} s"
            self.outside.stop(
                f"a blocking call to {connection.address}{users_place(stack())} {fact}, and other"
                f" code in this run has a connection there. {_BLOCKS_EVERYTHING}"
            )


_BLOCKS_EVERYTHING = (
    "No other code can run while async code or a callback blocks. Use an async client, or"
    " asyncio.to_thread."
)


def _source(work: RealThing) -> RealThing:
    """The pipes of a subprocess are all one source of replies."""
    return getattr(work, "child", None) or work


def _lock_awaited_in(frame: FrameType) -> object:
    """The lock on which a thread waits, if it is in `Condition.wait`."""
    with suppress(AttributeError):
        while frame.f_globals["__name__"].startswith("flowsim."):
            frame = frame.f_back  # type: ignore[assignment]
        if frame.f_code is threading.Condition.wait.__code__:
            return frame.f_locals.get("waiter")
    return None


def _really_sleep(seconds: float) -> None:
    with unpatched():
        time.sleep(seconds)
