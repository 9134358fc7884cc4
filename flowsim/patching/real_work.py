"""Decides when users' Python code is idle, so that virtual time may be skipped.

It is not idle while a task waits for a real connection, a subprocess runs, or a thread is at work.
A task waits for a connection if it has just used it, or if the code that reads the connection holds
the future that the task waits for. So a reply may come in any number of pieces, in any protocol.
"""

# ruff: noqa: SLF001

import asyncio
import selectors
import threading
from collections.abc import Callable, Iterator, Mapping
from math import inf
from typing import Any, NamedTuple, Protocol

from flowsim.patching.awaited import future_that_may_be_real, waitables_near
from flowsim.patching.connections import RealConnection, RealThing
from flowsim.patching.fibers import PlainCalls
from flowsim.patching.other_threads import OtherThreads
from flowsim.patching.outside import Outside
from flowsim.patching.owners import POOLS, OnWake, Owner, can_run, is_alive
from flowsim.patching.run_thread import SECONDS_OF_CALLS
from flowsim.patching.threads import Threads
from flowsim.support.patches import real_sleep, real_time, unpatched
from flowsim.timing.clock import Clock
from flowsim.timing.pacing import SECONDS_OF_GRACE, SECONDS_OF_SILENCE

# How long the clock stands still for a message that no task is known to wait for: the answer to a
# one-way request, or a notification that another connection's commit may have caused.
_SECONDS_FOR_A_SURPRISE = 0.1
# A subprocess that nothing waits for is skipped past once it has used no CPU for this long. With
# nothing else left to happen, a connection that listens is waited for as long.
_SECONDS_OF_QUIET = 2
_SECONDS_FOR_EACH_LOOK = 0.002


class Loop(Protocol):
    """What is needed of the event loop."""

    selector: selectors.BaseSelector

    @property
    def has_owned_tasks(self) -> bool: ...
    def run_handle(self, handle: asyncio.Handle, connection: RealConnection) -> None: ...


class _RealWait(NamedTuple):
    """A task's wait for a connection or a subprocess."""

    work: RealThing
    future: asyncio.Future[Any]
    owner: Owner | None
    busy_since: float  # when the task last waited for anything else


_UNKNOWN = RealThing("")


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
        self.plain_calls = PlainCalls(clock, self.threads)
        self.other_threads = OtherThreads(self.threads)
        self.has_begun = False
        # The tasks that have run since the last review, with the connection that each used last.
        self._stepped: dict[asyncio.Task[Any], tuple[RealConnection | None, Owner | None]] = {}
        # For each ThreadPoolExecutor, its slots and its unfinished futures.
        self.executors: dict[object, tuple[threading.Semaphore, dict[Any, None]]] = {}
        self._loop = loop
        self._watched_fds: Mapping[Any, selectors.SelectorKey] = loop.selector.get_map()
        self._on_thread = on_thread
        self._raw_futures: set[object] = set()  # made since the last review
        self._calls: dict[asyncio.Task[Any], _RealWait] = {}

    def begin(self) -> None:
        """Starts pacing the clock, at the first real work, so that other runs pay nothing."""
        if not self.has_begun:
            self.has_begun = True
            self.clock.pacing.sources.append(self)
            self.clock.pacing.before_moving.append(self.stand_still)

    def _thread_starts(self) -> None:
        self.begin()
        self._on_thread()

    @property
    def _has_nothing_real(self) -> bool:
        """Whether no I/O and no thread is in use now, even if some was earlier in the run."""
        is_using_io = self._watched_fds or self.outside.children or self._calls or self._raw_futures
        return not (is_using_io or self.threads.all or self.other_threads.are_involved)

    # What Pacing asks

    def stand_still(self) -> bool:
        """Holds the clock for work that has only just begun. Returns True if there is news."""
        if self._has_nothing_real:
            self._stepped.clear()
            return False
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
        if self._has_nothing_real:
            return []
        self._review_tasks()
        now = real_time()
        return [str(work) for work, until in self._known_work() if now < until]

    def dormant(self) -> list[str]:
        found = [str(work) for work, _ in self._known_work()]
        found += (f"the connection to {each.address}" for each in self._may_hear_more())
        if self.outside.allowed.entries:  # something outside may be about to connect
            servers = self.outside.connections.servers
            found += (f"the server at {each.address}" for each in servers if each.is_open)
        return list(dict.fromkeys(found))

    def look(self, seconds: float) -> bool:
        has_news = bool(self.threads.all) and self.threads.run_those_that_can()
        while self.other_threads.requests:
            self.other_threads.requests.popleft()()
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
            if not can_run(connection.user.owner):  # the reply stays in the socket until it thaws
                if connection.owes_a_reply:
                    connections.note_received(connection)
                continue
            if events & selectors.EVENT_READ or connection.received_at == -inf:
                self._note_race(connection)
                connections.note_received(connection)
            reader, writer = key.data
            if reader is not None and events & selectors.EVENT_READ:
                self._loop.run_handle(reader, connection)
            if writer is not None and events & selectors.EVENT_WRITE:
                self._loop.run_handle(writer, connection)
            has_news = True
        if ready and not has_news:
            real_sleep(seconds)
        return has_news

    def note_future(self, future: asyncio.Future[Any]) -> None:
        """Called for each future that users' code or a library makes, which may be for a thread."""
        if self.has_begun or self.other_threads.exist:
            self._raw_futures.add(future)
            self.begin()

    def note_step(self, task: asyncio.Task[Any], owner: Owner | None) -> None:
        """Called after each step of a task."""
        used = self.outside.connections.just_used
        self._stepped[task] = used if used is not None and self._is_watched(used) else None, owner

    def _review_tasks(self) -> None:
        """Finds out which of the tasks that have run are now waiting for something real."""
        if not self._stepped and not self._raw_futures:
            return
        unexplained: dict[asyncio.Task[Any], _RealWait] = {}
        for task, (used, owner) in self._stepped.items():
            earlier = self._calls.pop(task, None)
            if (future := future_that_may_be_real(task)) is not None:
                since = real_time() if earlier is None else earlier.busy_since
                found = unexplained if used is None else self._calls
                found[task] = _RealWait(used or _UNKNOWN, future, owner, since)
        self._stepped.clear()
        for work, roots in self._readers() if unexplained else ():
            self._attribute(unexplained, work, waitables_near(roots))
        raw, self._raw_futures = self._raw_futures, set()
        if any(call.future in raw for call in unexplained.values()):
            # C code, such as gRPC's, wakes the loop through a pipe, and keeps futures out of sight.
            if pipe := next((each for each in self._watched() if each.is_a_pipe), None):
                self._attribute(unexplained, pipe, raw)
            elif self.other_threads.exist:
                real_sleep(_SECONDS_FOR_EACH_LOOK)  # so that a thread can pick up its work
                self._attribute(unexplained, RealThing(""), self.other_threads.holdings())

    def _attribute(
        self, unexplained: dict[asyncio.Task[Any], _RealWait], work: RealThing, near: set[object]
    ) -> None:
        for task in [task for task, call in unexplained.items() if call.future in near]:
            self._calls[task] = unexplained.pop(task)._replace(work=work)

    def _readers(self) -> Iterator[tuple[RealThing, list[object]]]:
        """Each real thing that the loop watches, with the objects that act on news of it."""
        for key in self._watched_fds.values():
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

    def _is_watched(self, connection: RealConnection) -> bool:
        is_current = self.outside.connections.by_fd.get(connection.fd) is connection
        return is_current and connection.fd in self._watched_fds

    def _watched(self) -> list[RealConnection]:
        return [self.outside.connections.by_fd[fd] for fd in self._watched_fds]

    def _open_calls(self) -> list[_RealWait]:
        for task, call in list(self._calls.items()):
            if task.done() or not is_alive(call.owner):
                del self._calls[task]
        return list(filter(self._is_open, self._calls.values()))

    def _is_open(self, call: _RealWait) -> bool:
        work = call.work
        if call.future.done():
            return False
        if not isinstance(work, RealConnection):
            return True
        has_its_reply = not can_run(call.owner) and not work.owes_a_reply
        return self._is_watched(work) and not (work.only_listens or work.is_inside or has_its_reply)

    def _may_hear_more(self) -> list[RealConnection]:
        """The connections on which a message may come though no task is known to wait for it."""
        return [
            connection
            for connection in self._watched()
            if (connection.listens or connection.owes_a_reply) and is_alive(connection.user.owner)
        ]

    def _note_race(self, replying: RealConnection) -> None:
        """Notes a message that could as well have come before or after something else.

        That is a reply that comes while another is awaited, or a notification that comes late.
        """
        if replying.is_inside:
            return
        calls = [call for call in self._calls.values() if call.owner is not POOLS]
        if replying.listens and not replying.owes_a_reply:
            if real_time() > self._quiet_from(replying):
                self.outside.note_race(f"a notification from {replying.address}")
        elif len(calls) > 1 and any(call.work is replying for call in calls):
            others = [call for call in calls if _source(call.work) is not _source(replying)]
            if any(is_alive(call.owner) and self._is_open(call) for call in others):
                self.outside.note_race(replying)

    # Deadlines, in real seconds

    def _deadlines(self) -> Iterator[float]:
        """Until when each piece of work holds the clock still."""
        calls = self._open_calls()
        for call in calls:
            yield min(call.work.asked_at + SECONDS_OF_GRACE, call.busy_since + SECONDS_OF_CALLS)
        for connection in self._may_hear_more():
            if connection.listens:
                yield self._quiet_from(connection)
                if not self.clock.pending:
                    yield connection.active_at + _SECONDS_OF_QUIET
            elif all(call.work is not connection for call in calls):
                yield connection.sent_at + _SECONDS_FOR_A_SURPRISE
        for child in self.outside.children.values():
            yield child.asked_at + SECONDS_OF_GRACE
        for work in self.other_threads.at_work():
            yield work.asked_at + SECONDS_OF_GRACE

    def _quiet_from(self, listener: RealConnection) -> float:
        """The real time by which any notification that this run has caused should have arrived."""
        latest_traffic = self.outside.connections.active_at.get(listener.address, 0)
        return max(latest_traffic + _SECONDS_FOR_A_SURPRISE, listener.asked_at + SECONDS_OF_GRACE)

    def _known_work(self) -> Iterator[tuple[object, float]]:
        """Each piece of work, with the time at which it will have been silent for too long."""
        is_anyone_waiting = self._is_anyone_waiting
        for call in self._open_calls():
            if call.owner is not POOLS or is_anyone_waiting:
                yield call.work, max(call.work.active_at, call.busy_since) + SECONDS_OF_SILENCE
        for child in self.outside.children.values():
            if is_alive(child.owner):
                yield child, child.active_at + _SECONDS_OF_QUIET
        for thread in self.threads.away:
            if is_alive(thread.origin.owner) and (is_anyone_waiting or not thread.is_daemon):
                yield thread.real_work, thread.active_at + SECONDS_OF_SILENCE
        for work in self.other_threads.at_work():
            yield work, work.active_at + SECONDS_OF_SILENCE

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


def _source(work: RealThing) -> RealThing:
    """The subprocess that a pipe belongs to, or else the work itself."""
    return getattr(work, "child", None) or work
