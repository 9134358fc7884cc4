"""The worker as users see it."""

from flowsim.client.options import PositiveCount
from flowsim.simulation.worker import WorkerProcess
from flowsim.validation import checked, validate


class Worker:
    """BullMQ's Worker, with `crash` added. Its methods return at once."""

    def __init__(self, process: WorkerProcess) -> None:
        self._process = process
        self.name = process.name

    def __repr__(self) -> str:
        return f"<Worker {self.name!r} on {self._process.backend.name!r}>"

    @property
    def concurrency(self) -> int:
        return self._process.concurrency

    @concurrency.setter
    def concurrency(self, concurrency: int) -> None:
        self._process.concurrency = validate(PositiveCount, concurrency, "concurrency")

    def run(self) -> None:
        """Start a worker that was given `autorun: false`."""
        self._process.run()

    @checked
    def pause(self, doNotWaitActive: bool = False) -> None:
        """Take no more jobs. Active jobs go on."""
        if not self._process.paused:
            self._process.pause(stay_blocked=doNotWaitActive)

    def resume(self) -> None:
        self._process.run()

    def isPaused(self) -> bool:
        return self._process.paused and not self._process.closing

    @checked
    def close(self, force: bool = False) -> None:
        """Stop for good once the active jobs are done or, with `force`, abandon them."""
        if not force:
            self._process.close()
        elif not self._process.closing:
            self._process.crash()

    def crash(self) -> None:
        """Die at once: nothing is finished, and no lock is released or renewed."""
        self._process.crash()
