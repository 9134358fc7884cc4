"""Tracks the points at which users' code waits, so that a search can put a fault at any of them.

A host has two duties, and only while `triggers.watches_waits` is true. It reports each wait by
calling `reached` or `reached_outside`, and it carries out the orders that `take_order` gives it,
such as to fail an attempt.
"""

import linecache
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

from flowsim.record.format import is_stall
from flowsim.record.recorder import Recorder
from flowsim.record.traces import JobTrace
from flowsim.support.errors import BullMQError
from flowsim.timing.clock import Clock
from flowsim.timing.triggers import FINISHING, Triggers

# A write is any call that may have an effect. "other" is a wait that cannot fail, as for a lock.
WaitKind = Literal["timer", "read", "write", "other"]
# A fault on one attempt, with its message or its duration. Only a host that is a whole process
# with workers in it is told to crash or freeze an attempt.
Order = tuple[Literal["fail", "crash", "freeze", "hang"], Any]
# What the code is waiting for, where that is known. "add" is a call that adds jobs.
Medium = Literal["", "add", "redis", "http", "sql", "file", "socket"]

_LONGEST_SOURCE = 100  # characters of a line, which may be minified

_READS = frozenset(
    """EXISTS GET HEXISTS HGET HGETALL HKEYS HLEN HMGET HSCAN HVALS KEYS LINDEX LLEN LPOS LRANGE
    MGET PING PTTL SCAN SCARD SCRIPT SISMEMBER SMEMBERS SSCAN TTL TYPE XLEN XRANGE XREAD ZCARD
    ZCOUNT ZRANGE ZRANGEBYSCORE ZRANK ZSCORE""".split()  # noqa: SIM905
)


def kind_of_command(command: str) -> WaitKind:
    return "read" if command.upper().partition(" ")[0] in _READS else "write"


def source_line(file: str, line: int) -> str:
    """The text of a line of the user's code, or nothing if the file cannot be read."""
    linecache.checkcache(file)  # it may have been edited since an earlier run
    return " ".join(linecache.getline(file, line).split())[:_LONGEST_SOURCE]


class Wait(NamedTuple):
    kind: WaitKind
    lines: tuple[str, ...]  # FILE:LINE for each of the user's frames, innermost first
    sources: tuple[str, ...] = ()  # the text of those lines
    medium: Medium = ""
    call: str = ""  # what it asks for, such as "POST /charges" or the start of an SQL statement
    # For Python, FILE:LINE for libraries' frames too. It tells waits apart in the same way
    # whether or not a package counts as the user's own.
    path: tuple[str, ...] = ()
    # Async Python may wait here once for each piece of a real server's reply, or not at all.
    may_be_for_a_piece: bool = False

    @property
    def code(self) -> str:
        """Names the wait by what the code does there, which an edit elsewhere leaves as it is."""
        ends = dict.fromkeys(filter(None, [*self.sources[:1], *self.sources[-1:]]))
        return " at ".join(filter(None, [self.call, " called from ".join(ends)]))


class Point(NamedTuple):
    """A moment of one job or, with no job, of a process outside its processors."""

    job: JobTrace | None
    moment: str
    time: int
    wait: Wait | None
    process: str | None  # the host that runs the job, or whose code it is
    sender: str | None = None  # the host whose command was the last to reach Redis
    handles_sigterm: bool = False


class Waits:
    def __init__(self, clock: Clock, recorder: Recorder, triggers: Triggers) -> None:
        self.blind_spots: dict[str, None] = {}  # descriptions of waits that no host can see
        self._clock = clock
        self._recorder = recorder
        self._triggers = triggers
        self._orders: dict[tuple[JobTrace, int], Order] = {}
        self._order_for_call: Order | None = None
        self._points: list[Point] | None = None
        self._active: set[JobTrace] = set()
        self._wait: Wait | None = None
        self._handles_sigterm = False

    def list_points(self) -> list[Point]:
        """Return a list to which each later wait and change of state is added."""
        self._points = []
        self._triggers.listen(self._note)
        return self._points

    def reached(
        self,
        job: JobTrace,
        moment: str,
        wait: Wait | None = None,
        at_once: bool = False,
        handles_sigterm: bool = False,
    ) -> bool:
        """Report that a processor has reached a moment, and return whether a fault is due.

        If one is, the host must let the clock take a step. Code that cannot be suspended passes
        `at_once`, and the fault strikes during this call.
        """
        self._wait, self._handles_sigterm, self._order_for_call = wait, handles_sigterm, None
        return self._triggers.notice(job, moment, at_once, wait.code if wait else "")

    def reached_outside(self, host: str, moment: str, wait: Wait, handles_sigterm: bool) -> bool:
        """As `reached`, for a wait outside any processor."""
        self._order_for_call = None
        if self._points is not None:
            point = Point(None, moment, self._clock.now, wait, host, None, handles_sigterm)
            self._points.append(point)
        return self._triggers.notice_outside(host, moment, wait.code)

    def order(self, job: JobTrace, order: Order) -> None:
        """Order a fault for the job's attempt, as its current wait ends or else as it returns."""
        if job.state != "active":
            raise BullMQError(f"Job {job.id} is not active")
        self._orders[job, job.starts] = order

    def order_for_call(self, order: Order) -> None:
        """Order a fault for the call that has just reached a point."""
        self._order_for_call = order

    def take_order(self, job: JobTrace, start: int, possible: Collection[str]) -> Order | None:
        order = self._orders.get((job, start))
        return self._orders.pop((job, start)) if order and order[0] in possible else None

    def take_order_for_call(self) -> Order | None:
        order, self._order_for_call = self._order_for_call, None
        return order

    def _note(self, job: JobTrace, moment: str) -> None:
        wait, self._wait = self._wait, None
        if job in self._active and job.state != "active":
            self._active.remove(job)
            # Hosts report FINISHING only if a trigger waits for it, so it is filled in here.
            if not self._triggers.watches_finishing and not self._has_stalled(job):
                self._add(job, FINISHING, None)
        if moment == "active":
            self._active.add(job)
        self._add(job, moment, wait)

    def _has_stalled(self, job: JobTrace) -> bool:
        latest = self._recorder.transitions[-1]
        return latest[1] == job.index and is_stall(latest)

    def _add(self, job: JobTrace, moment: str, wait: Wait | None) -> None:
        assert self._points is not None
        hosts = job.worker, self._recorder.fetcher
        handles_sigterm = wait is not None and self._handles_sigterm
        self._points.append(Point(job, moment, self._clock.now, wait, *hosts, handles_sigterm))
