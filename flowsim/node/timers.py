"""The timers of a Node process, on the run's clock. BullMQ's own go through idle skipping."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from flowsim.hosts.idling import Chore, Kind
from flowsim.hosts.wire import Watchdog, Wire
from flowsim.node.process import NodeProcess
from flowsim.record.traces import QueueTrace
from flowsim.timing.clock import Timer

# BullMQ gives up on a blocking read when it has outlasted its own timeout by this much.
_WATCHDOG_MARGIN = 1000
_WORD = r"\$\d+\r\n([^\r]*)\r\n"
_WAIT_FOR_JOB = re.compile(rf"(?i)\*3\r\n\$8\r\nbzpopmin\r\n{_WORD}{_WORD}$")
_WAIT_FOR_EVENTS = re.compile(rf"(?i)\*6\r\n\$5\r\nxread\r\n\$5\r\nblock\r\n{_WORD}")


class Timers:
    def __init__(
        self,
        process: NodeProcess,
        queue_of_worker: Callable[[int], QueueTrace],
        wire_of_socket: Callable[[int], Wire | None],
    ) -> None:
        self.own: dict[int, Timer] = {}  # the application's, oldest first
        # Which sorts of the application's own timers have fired since this was last cleared.
        self.fired: set[Literal["timeout", "interval"]] = set()
        self._chores: dict[int, Chore | Watchdog] = {}
        self._process = process
        self._world = process.host.world
        self._queue_of_worker = queue_of_worker
        self._wire_of_socket = wire_of_socket
        process.on_end.append(self._clear_all)
        process.handlers |= {
            "timer": self._set,
            "interval": self._set_interval,
            "clear": self._clear,
        }

    def _set(self, number: int, due: int, kind: Kind | None = None, worker: int = 0) -> None:
        world = self._world
        delay, fire = due - world.clock.epoch - world.clock.now, partial(self._fire, number)
        if kind is not None:
            queue, name = self._queue_of_worker(worker), self._process.host.name
            self._chores[number] = world.wires.idling.timer(queue, name, kind, max(delay, 0), fire)
        elif (wire := self._wire_watched(delay)) is not None:
            self._chores[number] = wire.watchdog(delay, fire)
        else:
            self.own[number] = world.clock.at(due - world.clock.epoch, fire)

    def _set_interval(self, number: int, due: int) -> None:
        self.own[number] = self._world.clock.at(
            due - self._world.clock.epoch, partial(self._fire, number, "interval")
        )

    def _clear(self, number: int) -> None:
        if (timer := self.own.pop(number, None) or self._chores.pop(number, None)) is not None:
            timer.cancel()

    def _clear_all(self, _is_killed: bool) -> None:
        for number in [*self.own, *self._chores]:
            self._clear(number)

    def _fire(self, number: int, sort: Literal["timeout", "interval"] = "timeout") -> None:
        if self.own.pop(number, None) is None:
            del self._chores[number]
        else:
            self.fired.add(sort)
        self._process.post("timer", number)

    def _wire_watched(self, delay: int) -> Wire | None:
        """A watchdog is set just before or after its blocking read, and lasts a little longer."""
        if delay >= _WATCHDOG_MARGIN:
            for action in self._process.neighbouring_actions():
                timeout = _timeout_of_read(action)
                if timeout is not None and abs(timeout + _WATCHDOG_MARGIN - delay) <= 1:
                    return self._wire_of_socket(action[1])
        return None


def _timeout_of_read(action: list[Any]) -> float | None:
    """In milliseconds, if this action sends a blocking read."""
    if action[:1] == ["write"]:
        if found := _WAIT_FOR_JOB.search(action[2]):
            return float(found[2]) * 1000
        if found := _WAIT_FOR_EVENTS.search(action[2]):
            return float(found[1])
    return None
