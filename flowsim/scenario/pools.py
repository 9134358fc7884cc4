"""The workers that one entry of a scenario's `workers` stands for."""

from flowsim.client.codec import Json
from flowsim.hosts.model.attempt import Work
from flowsim.hosts.model.worker import new_worker
from flowsim.hosts.world import World
from flowsim.scenario.model import WorkerCount
from flowsim.simulation.handles import Worker
from flowsim.validation import checked


def pool_name(entry: Json) -> str | None:
    name: str | None = entry.get("name")
    return name


def worker_names(entry: Json) -> list[str | None]:
    """A name for each copy, or None where flowsim chooses."""
    name = pool_name(entry)
    if "count" not in entry:
        return [name]
    return [name and f"{name}-{number}" for number in range(1, entry["count"] + 1)]


class Pool:
    def __init__(self, world: World, entry: Json, work: Work) -> None:
        self.name = pool_name(entry)
        self._world = world
        self._entry = entry
        self._work = work
        self.workers = [self._make(name) for name in worker_names(entry)]

    def start(self) -> None:
        for worker in self.workers:
            if not worker.isPaused():
                worker.run()

    @checked
    def scale(self, count: WorkerCount) -> None:
        """Have this many running: start more, or close the newest."""
        running = [worker for worker in self.workers if not worker.host.closing]
        for worker in running[count:]:
            worker.close()
        number = len(self.workers)
        for _ in range(len(running), count):
            while f"{self.name}-{(number := number + 1)}" in self._world.hosts:
                pass
            self.workers.append(self._make(f"{self.name}-{number}"))
            self._world.note_fault(self.workers[-1].name, "start")
            self.workers[-1].run()

    def _make(self, name: str | None) -> Worker:
        queue, opts = self._entry["queueName"], self._entry.get("opts", {})
        return Worker(self._world, new_worker(self._world, name, queue, opts, self._work).name)
