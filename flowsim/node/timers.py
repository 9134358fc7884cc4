"""The timers of a Node process, on the run's clock. BullMQ's own go through idle skipping."""

import re
from collections.abc import Callable
from functools import partial
from typing import Literal

from flowsim.hosts.idling import Chore
from flowsim.hosts.watchdog import Watchdog
from flowsim.hosts.wire import Wire
from flowsim.node.messages.network import Write
from flowsim.node.messages.turns import ClearTimer, Fire, SetTimer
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
        describe_worker: Callable[[int], tuple[QueueTrace, str]],
        wire_of_socket: Callable[[int], Wire | None],
    ) -> None:
        self.own: dict[int, Timer] = {}  # the application's, oldest first
        self.periods: dict[Timer, int] = {}  # of those among them that repeat
        self.lengths: dict[Timer, int] = {}  # of the others
        self.timeouts_fired = 0
        # Which sorts of the application's own timers have fired since this was last cleared.
        self.fired: set[Literal["timeout", "interval"]] = set()
        self._chores: dict[int, Chore | Watchdog] = {}
        self._process = process
        self._world = process.host.world
        self._describe_worker = describe_worker  # gives its queue and its host's name
        self._wire_of_socket = wire_of_socket
        process.on_end.append(self._clear_all)
        process.on(SetTimer, self.set)
        process.on(ClearTimer, lambda action: self._clear(action.timer))

    def set(self, timer: SetTimer) -> None:
        world, number = self._world, timer.timer
        delay = timer.due - world.clock.now
        fire = partial(self._fire, number, "interval" if timer.repeats else "timeout")
        if timer.chore is not None:
            queue, name = self._describe_worker(timer.worker)
            idling = world.wires.idling
            self._chores[number] = idling.timer(queue, name, timer.chore, max(delay, 0), fire)
        elif not timer.repeats and (wire := self._wire_watched(delay)) is not None:
            self._chores[number] = wire.watchdog(delay, fire)
        else:
            self.own[number] = world.clock.at(timer.due, fire)
            (self.periods if timer.repeats else self.lengths)[self.own[number]] = delay

    def _clear(self, number: int) -> None:
        if (timer := self.own.pop(number, None) or self._chores.pop(number, None)) is not None:
            timer.cancel()
            if isinstance(timer, Timer):
                self.periods.pop(timer, None)
                self.lengths.pop(timer, None)

    def _clear_all(self, _is_killed: bool) -> None:
        for number in [*self.own, *self._chores]:
            self._clear(number)

    def _fire(self, number: int, sort: Literal["timeout", "interval"]) -> None:
        if (timer := self.own.pop(number, None)) is None:
            del self._chores[number]
        else:
            self.periods.pop(timer, None)
            self.lengths.pop(timer, None)
            self.timeouts_fired += sort == "timeout"
            self.fired.add(sort)
        self._process.post(Fire(number))

    def _wire_watched(self, delay: int) -> Wire | None:
        """The wire whose blocking read this timer guards, if it is one of BullMQ's watchdogs.

        A watchdog is set just before or after its read, and lasts a little longer.
        """
        if delay >= _WATCHDOG_MARGIN:
            for action in self._process.neighbouring_actions():
                if not isinstance(action, Write):
                    continue
                timeout = _timeout_of_read(action.data)
                if timeout is not None and abs(timeout + _WATCHDOG_MARGIN - delay) <= 1:
                    return self._wire_of_socket(action.socket)
        return None


def _timeout_of_read(data: str) -> float | None:
    """The timeout, in milliseconds, of the blocking read in these bytes, if there is one."""
    if found := _WAIT_FOR_JOB.search(data):
        return float(found[2]) * 1000
    if found := _WAIT_FOR_EVENTS.search(data):
        return float(found[1])
    return None
