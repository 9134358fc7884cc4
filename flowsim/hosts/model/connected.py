"""A simulated worker's connection to Redis: its round trips, and what holds them up."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial

from flowsim.hosts.host import Host
from flowsim.hosts.model.attempt import OnRejection
from flowsim.hosts.world import World
from flowsim.support.errors import BullMQError
from flowsim.timing.clock import Clock, Timer
from flowsim.timing.outages import GAVE_UP, Network


class ConnectedHost(Host):
    """Sends nothing to Redis while it is frozen or cut off, and catches up afterwards."""

    is_real_client = False

    # Host's attributes are declared again, so that compiled code reads them directly.
    name: str
    clock: Clock
    started: bool
    paused: bool
    closing: bool
    frozen: bool
    alive: bool
    frozen_until: int

    def __init__(self, world: World, name: str) -> None:
        self.world = world
        self.name = name
        self.clock = world.clock
        self.connection = world.connection
        self.network = Network(world.clock, world.network.latency)  # each has its own retries
        self.started = self.paused = self.closing = self.frozen = False
        self.alive = True
        self.waits_out_outages = False  # as with `maxRetriesPerRequest: null`
        self._wake_up: Timer | None = None  # set while it is frozen or cut off
        self._lost_touch_at = self.frozen_until = 0
        # When its first connection opens. Node timestamps no command before then.
        self.first_connects_at = 0
        self._held: list[Callable[[], None]] = []

    @abstractmethod
    def _lost_touch(self) -> None:
        """Stop renewing locks and checking for stalls."""

    @abstractmethod
    def _regained_touch(self, lost_at: int) -> None:
        """Start renewing locks and checking for stalls again."""

    @abstractmethod
    def _reconnecting(self) -> None:
        """Called each time that `network.reconnects_at` may have changed."""

    def freeze(self, until: int) -> None:
        self.frozen = True
        self.frozen_until = max(self.frozen_until, until)
        self.network.hold_retries(self.frozen_until)
        self._wait_for_touch()

    def lose_redis(self) -> None:
        """Follow the outage, if there is one. A worker also calls this as it starts."""
        if self.started and (left := self.world.network.down_until - self.clock.now) > 0:
            self.network.cut(left, noticed_at=self.frozen_until)
            self._wait_for_touch()

    def leave_replica(self) -> None:
        if self.started:
            self.network.cut(0, noticed_at=self.frozen_until)
            self._wait_for_touch(keeps_blocking=True)

    def _wait_for_touch(self, keeps_blocking: bool = False) -> None:
        if self.network.is_down and not keeps_blocking:
            self._reconnecting()
        if self._wake_up is None:
            self._lost_touch_at = self.clock.now
            self._lost_touch()
        else:
            self._wake_up.cancel()
        until = self.frozen_until if self.frozen else self.network.reconnects_at
        self._wake_up = self.clock.at(until, self._get_in_touch)

    def _get_in_touch(self) -> None:
        self.frozen = False
        if self.network.is_down:
            self._wait_for_touch()
        else:
            self._wake_up = None
            self._regained_touch(self._lost_touch_at)
        held, self._held = self._held, []
        for action in held:
            self.clock.after(0, partial(self._unless_dead, action))
        if loop := self.world.loop_in_use:
            loop.release(self)

    def hold(self, action: Callable[[], None]) -> None:
        self._held.append(action)

    def round_trip(
        self, action: Callable[[], None], on_rejection: OnRejection | None = None
    ) -> None:
        """Send a call to Redis. It takes effect when its round trip ends.

        If the client gives up on it in a long outage, `on_rejection` gets the error. Without
        that callback the call waits, as do those that Node sends again after an error.
        """
        if self.waits_out_outages:
            on_rejection = None
        arrive = partial(self._arrive, action, self.clock.now, on_rejection)
        self.clock.after(self.network.latency, arrive)

    def _arrive(
        self, action: Callable[[], None], sent_at: int, on_rejection: OnRejection | None
    ) -> None:
        sent_at = max(sent_at, self.frozen_until, self.first_connects_at)
        if self._wake_up is None:
            if self.alive and self.connection.gate is None:
                self.connection.as_sent_at(sent_at, action)
            elif self.alive:
                send = partial(self.connection.as_sent_at, sent_at, action)
                self.world.wires.denials.as_sender(self.name, send)
        elif (
            on_rejection and (end := self.network.gives_up_at(sent_at)) < self.network.reconnects_at
        ):
            reject = partial(on_rejection, BullMQError(GAVE_UP))
            self.clock.at(max(end, self.clock.now), partial(self._unless_dead, reject))
        else:
            self.hold(partial(self._arrive, action, sent_at, on_rejection))

    def _unless_dead(self, action: Callable[[], None]) -> None:
        if self.alive:
            action()
