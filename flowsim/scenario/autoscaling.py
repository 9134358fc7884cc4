"""Sizes a pool by its queue's backlog, by the rule of Kubernetes' Horizontal Pod Autoscaler."""

from collections import deque
from math import ceil

from flowsim.client.codec import Json
from flowsim.client.connection import DEFAULT_PREFIX
from flowsim.hosts.world import World
from flowsim.scenario.pools import Pool, once, within_bounds
from flowsim.timing.clock import Tick

_DEFAULTS = {"every": 15_000, "startup": 0, "cooldown": 300_000}
_BACKLOG = ("waiting", "prioritized", "active")


class Autoscaler:
    def __init__(self, world: World, pool: Pool, entry: Json) -> None:
        self._world = world
        self._pool = pool
        self._rule = _DEFAULTS | entry["autoscale"]
        prefix = entry.get("opts", {}).get("prefix", DEFAULT_PREFIX)
        self._link = world.connection.link(entry["queueName"], prefix)
        self._starting: deque[Tick] = deque()  # a timer for each worker on its way, oldest first
        # The times and sizes of a sliding maximum: the first is the largest size that was wanted
        # within the cool-down, and the pool does not shrink below that.
        self._peaks: deque[tuple[int, int]] = deque()

    def start(self) -> None:
        self._peaks.append((self._world.clock.now, self._size()))
        self._world.clock.every(self._rule["every"], self._look, self._is_short)

    def _backlog(self) -> int:
        return sum(self._link.trace.counts[state] for state in _BACKLOG)

    def _wanted(self) -> int:
        return within_bounds(ceil(self._backlog() / self._rule["backlogPerWorker"]), self._rule)

    def _size(self) -> int:
        return len(self._pool.running()) + len(self._starting)

    def _has_backlog(self) -> bool:
        return self._backlog() > 0

    def _is_short(self) -> bool:
        """Whether the run must go on until the next look, even if nothing else is to happen."""
        return self._has_backlog() and self._wanted() > self._size()

    def _look(self) -> None:
        """Reads the backlog, and starts or stops workers to match it."""
        if self._world.network.is_down:
            return
        clock, peaks, wanted, size = self._world.clock, self._peaks, self._wanted(), self._size()
        while peaks and peaks[-1][1] <= wanted:
            peaks.pop()
        while peaks and peaks[0][0] <= clock.now - self._rule["cooldown"]:
            peaks.popleft()
        peaks.append((clock.now, wanted))
        for _ in range(size, wanted):
            self._starting.append(once(clock, self._rule["startup"], self._up, self._has_backlog))
        if size > (allowed := peaks[0][1]):
            for _ in range(min(size - allowed, len(self._starting))):
                self._starting.pop().cancel()
            self._pool.shrink(allowed, self._rule.get("grace"))

    def _up(self) -> None:
        self._starting.popleft()
        self._pool.start_worker("scale-up")
