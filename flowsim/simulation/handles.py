"""The worker as users see it."""

from flowsim.client.options import PositiveCount, PositiveTime
from flowsim.hosts.process import Process
from flowsim.hosts.world import World
from flowsim.record import SlotsRow
from flowsim.times import milliseconds
from flowsim.validation import checked, validate


class Worker:
    """BullMQ's Worker, with faults added. Its methods return at once."""

    def __init__(self, world: World, name: str) -> None:
        self._world = world
        self.name = name

    def __repr__(self) -> str:
        return f"<Worker {self.name!r} on {self._process.link.name!r}>"

    @property
    def _process(self) -> Process:
        return self._world.workers[self.name]

    @property
    def concurrency(self) -> int:
        return self._process.concurrency

    @concurrency.setter
    def concurrency(self, concurrency: int) -> None:
        after, process = validate(PositiveCount, concurrency, "concurrency"), self._process
        row = SlotsRow(self._world.clock.now, self.name, process.concurrency, after)
        self._world.connection.recorder.slots.append(row)
        process.concurrency = after

    def run(self) -> None:
        """Start a worker that was given `autorun: false`."""
        self._process.run()

    @checked
    def pause(self, doNotWaitActive: bool = False) -> None:
        """Take no more jobs. Active jobs go on."""
        if not self._process.paused:
            self._world.note_fault(self.name, "pause")
            self._process.pause(stay_blocked=doNotWaitActive)

    def resume(self) -> None:
        if self.isPaused():
            self._world.note_fault(self.name, "resume")
        self._process.run()

    def isPaused(self) -> bool:
        return self._process.paused and not self._process.closing

    @checked
    def close(self, force: bool = False) -> None:
        """Stop for good once the active jobs are done or, with `force`, abandon them."""
        if not self._process.closing:
            self._world.note_fault(self.name, "close")
            (self._process.crash if force else self._process.close)()

    def crash(self) -> None:
        """Die at once: nothing is finished, and no lock is released or renewed."""
        if self._process.alive:
            self._world.note_fault(self.name, "crash")
            self._process.crash()

    def restart(self) -> None:
        """Start afresh with the same options. A worker that is still running crashes first."""
        if self._process.is_busy or not self._process.closing:
            self.crash()
        self._world.note_fault(self.name, "restart")
        self._world.replace_worker(self.name).run()

    @checked
    def freeze(self, duration: PositiveTime) -> None:
        """Block the worker's event loop: nothing runs and no lock is renewed for this long."""
        if self._process.alive:
            until = self._world.clock.now + milliseconds(duration)
            self._world.note_fault(self.name, "freeze", until)
            self._process.freeze(until)
