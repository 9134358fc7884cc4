"""What faults and results need of a worker, whether it is simulated or an application's."""

from abc import ABC, abstractmethod

from flowsim.client.codec import Json
from flowsim.client.connection import QueueLink
from flowsim.timing.event_loop import Owner


class Process(Owner, ABC):
    link: QueueLink
    concurrency: int
    opts: Json
    started = paused = closing = False
    started_at: int | None = None
    stopped_at: int | None = None

    @property
    @abstractmethod
    def is_busy(self) -> bool: ...

    @property
    def has_crashed(self) -> bool:
        return not self.alive

    @abstractmethod
    def run(self) -> None:
        """Start, or go on after a pause."""

    @abstractmethod
    def pause(self, stay_blocked: bool = False) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def crash(self) -> None: ...

    @abstractmethod
    def freeze(self, until: int) -> None: ...

    @abstractmethod
    def successor(self) -> "Process":
        """A new process with the same name and options, not yet started."""
