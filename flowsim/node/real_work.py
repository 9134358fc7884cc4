"""Tells the clock of the real work that a Node command's processes have left running.

Each process judges its own work (`js/real/`), and lists it in each report.
"""

import sys
from contextlib import suppress

import psutil

from flowsim.hosts.host import Host
from flowsim.hosts.world import Service, World
from flowsim.node.messages.turns import AwaitRealWork, CpuTime, Raced, RanProgram
from flowsim.node.process import NodeProcess
from flowsim.patching.allowed import SUBPROCESS

_NOTIFICATION = "a wait for a notification"
_SAY_SLOWED_AFTER = 20  # real seconds


class _Turns(Service):
    """Counts the turns of all processes, since any turn may make a database send a notification."""

    count = 0


class NodeRealWork:
    """The `RealWork` of one host."""

    def __init__(self, world: World, host: Host) -> None:
        self._world = world
        self._host = host
        self._turns = world.service(_Turns)
        # For each living process, the time and the turn at which it last asked for notifications.
        self._processes: dict[NodeProcess, tuple[int, int] | None] = {}
        self._seconds_waited = 0.0

    def follow(self, process: NodeProcess) -> None:
        notes = self._world.notes
        self._processes[process] = None
        process.on_end.append(lambda _is_killed: self._processes.__delitem__(process))
        process.on(Raced, lambda action: notes.raced.update(dict.fromkeys(action.names)))
        process.on(RanProgram, lambda _: notes.outside.setdefault(SUBPROCESS))
        process.on(CpuTime, lambda question: _cpu_milliseconds(question.pid))

    def note_turn(self, process: NodeProcess) -> None:
        if process.actions:
            self._turns.count += 1

    @property
    def is_busy(self) -> bool:
        return any(each.real_work and each.real_work["busy"] for each in self._processes)

    def in_progress(self) -> list[str]:
        return [work for process in self._processes for work in self._awaited_by(process)]

    def dormant(self) -> list[str]:
        statuses = filter(None, (process.real_work for process in self._processes))
        return [work for status in statuses for work in status["dormant"]]

    def look(self, seconds: float) -> bool:
        waiting = [process for process in self._processes if self._awaited_by(process)]
        for process in waiting:
            if process not in self._processes or process.real_work is None:
                continue
            busy = process.real_work["busy"]
            self._say_if_slow(seconds / len(waiting), busy)
            self._processes[process] = self._world.clock.now, self._turns.count
            process.take_turn_now(AwaitRealWork(seconds * 1000 / len(waiting)))
            # The run has waited until this work went quiet, and will now skip past it.
            quiet = [work for work in self.dormant() if work in busy]
            self._world.clock.pacing.slowed_by.update(dict.fromkeys(quiet))
        return True

    def _awaited_by(self, process: NodeProcess) -> list[str]:
        status = process.real_work
        if status is None or process.is_held_up:
            return []
        has_asked = self._processes[process] == (self._world.clock.now, self._turns.count)
        if status["listens"] and not has_asked:
            return status["busy"] or [_NOTIFICATION]
        return status["busy"]

    def _say_if_slow(self, seconds: float, busy: list[str]) -> None:
        before = self._seconds_waited
        self._seconds_waited += seconds if busy else 0
        if before < _SAY_SLOWED_AFTER <= self._seconds_waited:
            reason = f"{self._host.name} may be waiting for {busy[0]}"
            print(f"flowsim: the clock is held to real time, since {reason}.", file=sys.stderr)


def _cpu_milliseconds(pid: int) -> float:
    """The CPU time of a program and of its descendants, living or ended."""
    seconds = 0.0
    with suppress(psutil.Error):
        program = psutil.Process(pid)
        for each in (program, *program.children(recursive=True)):
            seconds += sum(each.cpu_times()[:4])
    return seconds * 1000
