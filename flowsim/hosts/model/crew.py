"""What a simulation's simulated workers share."""

from collections.abc import Callable, Iterator
from itertools import count

from flowsim.client.connection import QueueLink
from flowsim.hosts.model.marker import Marker
from flowsim.hosts.model.stalls import EveryStallCheck, StallChecks, StallWatch
from flowsim.hosts.world import Service, World


class QueueWatchers:
    """What wakes the workers of one queue, and checks it for stalls."""

    def __init__(self, world: World, link: QueueLink) -> None:
        self.marker = Marker(world.clock, link)
        self.stalls: StallChecks = (
            EveryStallCheck(world.wires.idling, link.trace, world.clock)
            if world.has_real_clients
            else StallWatch(world.clock, link)
        )
        # By worker, what to call when a processor extends its own lock.
        self.on_lock_extended: dict[str | None, Callable[[str, int], None]] = {}
        self._link = link
        link.on_lock_extended = self._lock_extended

    def _lock_extended(self, job_id: str, duration: int) -> None:
        if listener := self.on_lock_extended.get(self._link.trace.jobs[job_id].worker):
            listener(job_id, duration)


class Crew(Service):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.token_numbers: Iterator[int] = count()  # so that no two locks have the same token
        self.follows_behaviors = False  # even the workers that `add_worker` makes
        self._watchers: dict[QueueLink, QueueWatchers] = {}

    def watchers_of(self, link: QueueLink) -> QueueWatchers:
        if link not in self._watchers:
            self._watchers[link] = QueueWatchers(self.world, link)
        return self._watchers[link]
