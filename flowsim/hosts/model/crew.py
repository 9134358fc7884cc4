"""What a simulation's simulated workers share."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count

from flowsim.client.connection import QueueLink
from flowsim.hosts.model.marker import Marker
from flowsim.hosts.model.stalls import EveryStallCheck, StallChecks, StallWatch
from flowsim.hosts.world import Service, World
from flowsim.record.traces import QueueTrace


def _is_full(world: World) -> bool:
    return world.wires_in_use is not None and world.wires.denials.is_full


class QueueWatchers:
    """What wakes the workers of one queue, and checks it for stalls."""

    def __init__(self, world: World, link: QueueLink, checks_really: bool) -> None:
        self.marker = Marker(world.clock, link, partial(_is_full, world))
        self.stalls: StallChecks = (
            EveryStallCheck(world.wires.idling, link.trace, world.clock)
            if checks_really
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
        self.follows_behaviors = False  # whether behaviors also apply to `add_worker`'s workers
        self._was_made_real = False
        self._watchers: dict[QueueLink, QueueWatchers] = {}

    @property
    def has_real_housekeeping(self) -> bool:
        """Whether workers make their renewals and stalled checks, and do not just work them out."""
        return self._was_made_real or self.world.has_real_clients

    def make_housekeeping_real(self) -> dict[QueueTrace, StallWatch]:
        """Run every stalled check from now on. Returns the `StallWatch`es that this replaces."""
        self._was_made_real, world = True, self.world
        watches: dict[QueueTrace, StallWatch] = {}
        for link, watchers in self._watchers.items():
            if isinstance(watchers.stalls, StallWatch):
                watches[link.trace] = watchers.stalls
                watchers.stalls = EveryStallCheck(world.wires.idling, link.trace, world.clock)
        return watches

    def watchers_of(self, link: QueueLink) -> QueueWatchers:
        if link not in self._watchers:
            self._watchers[link] = QueueWatchers(self.world, link, self.has_real_housekeeping)
        return self._watchers[link]
