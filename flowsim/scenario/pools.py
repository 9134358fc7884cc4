"""The workers that one entry of a scenario's `workers` stands for."""

from collections import deque
from collections.abc import Callable
from functools import partial

from flowsim.client.codec import Json
from flowsim.hosts.model.attempt import Work
from flowsim.hosts.world import World
from flowsim.scenario.clients import Client
from flowsim.scenario.schema import Deploy, WorkerCount
from flowsim.simulation.handles import Worker
from flowsim.support.validation import checked
from flowsim.timing.clock import Clock, Tick

_DEPLOY_DEFAULTS: Json = {"grace": 30_000, "startup": 0, "batch": 1}


def pool_name(entry: Json) -> str | None:
    name: str | None = entry.get("name")
    return name


def within_bounds(size: int, autoscale: Json) -> int:
    """Clamps a size to an autoscaler's bounds. `max` wins, since a study may set it below `min`."""
    return int(min(max(size, autoscale.get("min", 1)), autoscale["max"]))


def worker_names(entry: Json) -> list[str | None]:
    """The names of the workers that an entry starts with. None lets flowsim choose one."""
    name, count = pool_name(entry), entry.get("count")
    if "autoscale" in entry:
        count = within_bounds(count or 0, entry["autoscale"])
    if count is None:
        return [name]
    return [name and f"{name}-{number}" for number in range(1, count + 1)]


def once(
    clock: Clock, delay: int, action: Callable[[], object], is_needed: Callable[[], bool]
) -> Tick:
    """A timer that keeps the run going only if `is_needed()`."""

    def fire() -> None:
        tick.cancel()
        action()

    tick = clock.every(delay, fire, is_needed)
    return tick


class Pool:
    """The workers of one entry. Actions and an autoscaler may add to them or replace them."""

    def __init__(self, world: World, client: Client, entry: Json, work: Work) -> None:
        self.name = pool_name(entry)
        self._world = world
        self._client = client
        self._entry = entry
        self._work = work
        self._members = dict.fromkeys(map(self._make, worker_names(entry)))
        self._last_number = len(self._members)
        self._retired: list[str] = []  # those that were still busy when they were stopped

    @property
    def workers(self) -> list[Worker]:
        """The workers that an action on the pool reaches, including those still shutting down."""
        finishing = [name for name in self._retired if self._world.hosts[name].is_busy]
        return [Worker(self._world, name) for name in (*self._members, *finishing)]

    def running(self) -> list[str]:
        return [name for name in self._members if not self._world.hosts[name].closing]

    def start(self) -> None:
        for worker in self.workers:
            if not worker.isPaused():
                worker.run()

    @checked
    def scale(self, count: WorkerCount) -> None:
        """Starts workers, or closes the newest, until this many are running."""
        self.shrink(count, None)
        for _ in range(len(self.running()), count):
            self.start_worker("scale-up")

    @checked
    def deploy(self, options: Deploy | None = None) -> None:
        """Replace the running workers, oldest first and a batch at a time."""
        self._next_batch(deque(self.running()), _DEPLOY_DEFAULTS | dict(options or {}))

    def shrink(self, count: int, grace: int | None) -> None:
        for name in self.running()[count:]:
            self._retire(name, "scale-down", grace)

    def start_worker(self, why: str) -> None:
        name = None
        while self.name and (name is None or name in self._world.hosts):
            self._last_number += 1
            name = f"{self.name}-{self._last_number}"
        name = self._make(name)
        self._members[name] = None
        self._world.note_fault(name, why)
        self._world.hosts[name].start()

    def _next_batch(self, old: deque[str], options: Json) -> None:
        if old:
            self._world.clock.after(options["startup"], partial(self._replace_batch, old, options))

    def _replace_batch(self, old: deque[str], options: Json) -> None:
        left = options["batch"]
        while old and left:
            name = old.popleft()
            if not self._world.hosts[name].closing:  # it may have been scaled away meanwhile
                left -= 1
                self.start_worker("deploy-start")
                self._retire(name, "deploy-stop", options["grace"])
        self._next_batch(old, options)

    def _retire(self, name: str, why: str, grace: int | None) -> None:
        """Close a worker, and kill it if it still has jobs after `grace`."""
        host = self._world.hosts[name]
        del self._members[name]
        self._world.note_fault(name, why)
        host.close()
        if not host.is_busy:
            return
        self._retired.append(name)

        def kill() -> None:
            if host.is_busy:
                Worker(self._world, name).crash()

        if grace is not None:
            once(self._world.clock, grace, kill, lambda: host.is_busy)

    def _make(self, name: str | None) -> str:
        queue, opts = self._entry["queueName"], self._entry.get("opts", {})
        return self._client.new_worker(name, queue, opts, self._work).name
