"""Follows processors' waits for SimPy's resources, containers and stores."""

from contextvars import ContextVar
from math import inf
from typing import Any
from weakref import WeakKeyDictionary

from flowsim.record.format import ResourceWaitRow
from flowsim.support.frames import is_users, line_of, stack
from flowsim.timing.clock import Clock

_requester: ContextVar[tuple["ResourceWaits", int] | None] = ContextVar("requester", default=None)


def note_request(request: Any) -> None:
    """Take in a new SimPy Get or Put, if a job's processor has made it."""
    if (requester := _requester.get()) is not None:
        waits, job = requester
        waits.add(request, job)


class ResourceWaits:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._rows: list[ResourceWaitRow] = []
        self._waiting: dict[Any, int] = {}  # the row of each request that has not been met
        self._jobs: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # by request

    def follow(self, job: int) -> None:
        """Put the requests of the running task, and of those that it starts, down to this job."""
        _requester.set((self, job))

    def add(self, request: Any, job: int) -> None:
        if request.env is not self._clock.env:
            return  # a simulation of the processor's own
        self._jobs[request] = job
        if request.triggered:
            return
        place = next(map(line_of, filter(is_users, stack())), None)
        self._waiting[request] = len(self._rows)
        resource = _describe(request.resource)
        self._rows.append(ResourceWaitRow(job, self._clock.now, None, resource, place, []))
        request.callbacks.append(self._end)

        def cancel() -> None:  # SimPy has no callback for a request that is withdrawn
            self._end(request)
            type(request).cancel(request)

        request.cancel = cancel

    def rows(self) -> list[ResourceWaitRow]:
        """The waits so far, leaving out those that took no time."""
        rows = list(self._rows)
        holders: dict[Any, list[int]] = {}
        for request, row in self._waiting.items():
            if (resource := request.resource) not in holders:
                users = getattr(resource, "users", ())
                holders[resource] = [self._jobs[user] for user in users if user in self._jobs]
            rows[row] = rows[row]._replace(holders=holders[resource])
        return [row for row in rows if row.end != row.start]

    def _end(self, request: Any) -> None:
        if (row := self._waiting.pop(request, None)) is not None:
            self._rows[row] = self._rows[row]._replace(end=self._clock.now)


def _describe(resource: Any) -> str:
    capacity = "" if resource.capacity == inf else f"capacity={resource.capacity:g}"
    return f"{type(resource).__name__}({capacity})"
