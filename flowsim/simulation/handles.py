"""The worker as users see it."""

from flowsim.client.options import PositiveCount
from flowsim.hosts.host import Host
from flowsim.hosts.world import World
from flowsim.support.times import PositiveTime, milliseconds
from flowsim.support.validation import checked, validate


class Worker:
    """BullMQ's Worker, with faults added. Its methods return at once."""

    def __init__(self, world: World, name: str) -> None:
        self._world = world
        self.name = name

    def __repr__(self) -> str:
        queues = ", ".join(repr(row.queue_key.rpartition(":")[2]) for row in self.host.rows())
        return f"<Worker {self.name!r} on {queues}>"

    @property
    def host(self) -> Host:
        return self._world.hosts[self.name]

    @property
    def concurrency(self) -> int:
        return self.host.concurrency

    @concurrency.setter
    def concurrency(self, concurrency: int) -> None:
        before, after = self.concurrency, validate(PositiveCount, concurrency, "concurrency")
        self.host.set_concurrency(after)
        self._world.notes.concurrency(self.name, before, after)

    def run(self) -> None:
        """Start a worker that was given `autorun: false`. As in BullMQ, a paused one stays so."""
        if not self.host.paused:
            self.host.start()

    @checked
    def pause(self, doNotWaitActive: bool = False) -> None:
        """Take no more jobs. Active jobs go on."""
        if not self.host.paused:
            self._world.note_fault(self.name, "pause")
            self.host.pause(stay_blocked=doNotWaitActive)

    def resume(self) -> None:
        if self.isPaused():
            self._world.note_fault(self.name, "resume")
        self.host.start()

    def isPaused(self) -> bool:
        return self.host.paused and not self.host.closing

    @checked
    def close(self, force: bool = False) -> None:
        """Stop for good once the active jobs are done or, with `force`, abandon them."""
        if not self.host.closing:
            self._world.note_fault(self.name, "close")
            (self.host.crash if force else self.host.close)()

    def crash(self) -> None:
        """Die at once: nothing is finished, and no lock is released or renewed."""
        if self.host.alive:
            self._world.note_fault(self.name, "crash")
            self.host.crash()

    def restart(self) -> None:
        """Start afresh with the same options. A worker that is still running crashes first."""
        # A process that was asked to close may still be running, with its ports open.
        if self.host.is_busy or not self.host.closing or self.host.is_application:
            self.crash()
        self._world.note_fault(self.name, "restart")
        self._world.replace_host(self.name).start()

    @checked
    def freeze(self, duration: PositiveTime) -> None:
        """Block the worker's event loop: nothing runs and no lock is renewed for this long."""
        if self.host.alive:
            self._world.freeze(self.host, self._world.clock.now + milliseconds(duration))
