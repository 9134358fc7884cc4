"""What the simulated workers of one queue share."""

from collections.abc import Callable

from flowsim.client.connection import QueueLink
from flowsim.hosts.model.marker import Marker
from flowsim.hosts.model.stalls import EveryStallCheck, StallChecks, StallWatch
from flowsim.hosts.world import World


class QueueWatchers:
    def __init__(self, world: World, link: QueueLink) -> None:
        self.marker = Marker(world.clock, link)
        self.stalls: StallChecks = (
            EveryStallCheck(world.wires.idling, link.trace, world.clock)
            if world.has_application
            else StallWatch(world.clock, link)
        )
        # By worker, what to call when a processor extends its own lock.
        self.on_lock_extended: dict[str | None, Callable[[str, int], None]] = {}
        self._link = link
        link.on_lock_extended = self._lock_extended

    def _lock_extended(self, job_id: str, duration: int) -> None:
        if listener := self.on_lock_extended.get(self._link.trace.jobs[job_id].worker):
            listener(job_id, duration)


def watchers_of(world: World, link: QueueLink) -> QueueWatchers:
    if link not in world.shared:
        world.shared[link] = QueueWatchers(world, link)
    watchers: QueueWatchers = world.shared[link]
    return watchers
