"""One life of a Node command, as a host: its processes and threads, and how they end."""

import signal
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import NamedTuple

from flowsim.hosts.host import Host
from flowsim.hosts.world import World
from flowsim.node.commands import NodeCommand
from flowsim.node.endless import EndlessWatch
from flowsim.node.process import NodeProcess, has_exited
from flowsim.node.program import Channel, Program
from flowsim.node.sockets import Sockets
from flowsim.node.timers import Timers
from flowsim.node.waits import NodeWaits
from flowsim.node.workers import NodeWorker, Workers, without_own_frames
from flowsim.record.format import EXIT, WorkerRow
from flowsim.support.errors import InputError
from flowsim.support.times import readable

_LAST_LINES = 15  # of the output of a command that fails
_NO_SUCH_COMMAND = (126, 127)  # the shell's exit statuses


class _Parts(NamedTuple):
    sockets: Sockets
    timers: Timers
    workers: Workers


class NodeHost(Host):
    # A test runner deals with failed assertions, and with tests that go on for too long.
    is_test = False
    is_application = True

    def __init__(self, world: World, command: NodeCommand, patience: float, life: int = 0) -> None:
        self.name = command.name
        self.world = world
        self.clock = world.clock
        self.program: Program | None = None
        self.main: NodeProcess | None = None  # the one that the command itself has started
        self._command = command
        self._patience = patience
        self._life = life
        self._parts: dict[NodeProcess, _Parts] = {}
        self._process_numbers = count(1)
        self._was_killed = False
        self._failure: str | None = None
        self._endless = EndlessWatch(world, self.name, patience)
        world.has_application = True

    # Faults

    def start(self) -> None:
        if not self.started and self.alive:
            self.started, self.started_at = True, self.clock.now
            self.program = Program(self.name, self._is_interrupted)
            self.program.launch(self._command.line)
            self._run_next_process()

    def crash(self) -> None:
        self._was_killed = self._was_killed or self.alive
        self._stop()

    def close(self) -> None:
        self.closing = True
        if self.main is None:
            self._stop()
        else:
            self.main.post("signal", "SIGTERM")

    def thaw(self) -> None:
        if self.main is not None:
            self.main.put_timers_first()
            self.main.wake()

    def successor(self) -> "NodeHost":
        return NodeHost(self.world, self._command, self._patience, self._life + 1)

    def shut_down(self) -> None:
        self._stop()

    # For the record

    @property
    def is_busy(self) -> bool:
        return any(parts.workers.is_busy for parts in self._parts.values())

    @property
    def has_crashed(self) -> bool:
        return self._was_killed

    def rows(self) -> list[WorkerRow]:
        return [self._row(w) for parts in self._parts.values() for w in parts.workers.all.values()]

    def after_advancing(self) -> None:
        """Some I/O can be told from a Redis connection only once nothing more can happen."""
        if self.alive and self.program is not None:
            self.program.check_for_strays()
            for parts in () if self.clock.pending else self._parts.values():
                parts.sockets.check_for_silent_sockets()

    def unfinished_business(self) -> str | None:
        if self.alive and self.world.guard.polled_in_vain == self.name:
            return (
                f"The timers of {self.name} kept firing with nothing left to happen, so the run"
                " was ended. If they would have gone on to act, raise `patience`."
            )
        return self._failure

    def _row(self, worker: NodeWorker) -> WorkerRow:
        row = self.row(worker.queue.base[:-1], int(worker.opts["concurrency"]), worker.opts)
        status = worker.status if worker.status != "paused" or self.alive else None
        return row._replace(
            started_at=worker.started_at,
            stopped_at=self.stopped_at if worker.stopped_at is None else worker.stopped_at,
            status=status or ("running" if self.alive else row.status),  # type: ignore[arg-type]
        )

    # Its processes

    def refuse(self, error: InputError) -> None:
        raise error

    def join(self, channel: Channel, parent: NodeProcess | None = None, number: int = 0) -> None:
        """Take a process that has said hello into the run, and give it its first turn."""
        process = NodeProcess(self, channel, parent, number)
        workers = Workers(process, stops_on_assertions=not self.is_test)
        sockets = Sockets(process, self.refuse)
        timers = Timers(process, workers.queue_of, sockets.wire_of)
        self._parts[process] = _Parts(sockets, timers, workers)
        process.handlers["child"] = lambda: next(self._process_numbers)
        process.before_exit = partial(self._before_exit, process)
        if parent is None:
            self.main, number = process, next(self._process_numbers)
        else:
            parent.children[number] = process
        self.welcome(process, f"{self.world.seed} {self.name} {self._life} {number}")

    def welcome(self, process: NodeProcess, seed: str) -> None:
        if watches := self.world.triggers.watches_waits:
            NodeWaits(process)
        process.begin(seed=seed, injects=self.world.inject is not None, watches=watches)

    def adopt(self, parent: NodeProcess, number: int, has_ended: Callable[[], bool]) -> None:
        assert self.program is not None
        if channel := self.program.accept(has_ended, number):
            self.join(channel, parent, number)

    def took_turn(self, process: NodeProcess) -> None:
        timers, workers = self._parts[process].timers, self._parts[process].workers
        self._endless.count_turn(self.is_busy, timers.fired)
        timers.fired.clear()
        if not self.is_test:
            self._endless.count_repeats(workers.repeats, timers.own.values())

    def main_ended(self) -> None:
        self.main = None
        self.world.resume_housekeeping()
        self._run_next_process()

    def _before_exit(self, process: NodeProcess) -> None:
        """Children that it has only just started die with it, and never join."""
        assert self.program is not None
        for action in process.actions:
            if action[:1] == ["spawned"]:
                if channel := self.program.accept(partial(has_exited, action[2]), action[1]):
                    channel.close()
                action.clear()
        self.program.check_for_strays()

    def _run_next_process(self) -> None:
        """A command such as `node migrate.js && node main.js` runs one after another."""
        program = self.program
        assert program is not None
        if channel := program.accept(lambda: program.status is not None):
            self.join(channel)
            return
        program.check_for_strays()
        status = program.status or 0
        self._was_killed = status != 0 and not self.closing
        self._stop()
        output = "\n".join(
            without_own_frames(program.output_tail).splitlines()[-_LAST_LINES:]
        ).strip()
        if not self._parts and (status in _NO_SUCH_COMMAND or status == 0):
            problem = output if status else "it ended without running a Node application"
            self.refuse(InputError(f"cannot run {self._command.line!r}: {problem}"))
        is_as_asked = status == 0 or (not self._was_killed and _signal(status) == "SIGTERM")
        ending = f"was ended by {_signal(status)}" if status < 0 else f"exited with status {status}"
        if not is_as_asked:
            self._failure = f"{self.name} {ending} at {readable(self.clock.now)}."
        error = self._failure and self._failure + f" Its output ends:\n{output}" * bool(output)
        self.world.notes.call(self.name, EXIT, status, error)

    def _is_interrupted(self) -> bool:
        return self.clock.is_stopping and self.world.guard.verdict is None

    def _stop(self) -> None:
        if self.alive:
            self.alive, self.closing, self.stopped_at = False, True, self.clock.now
        if self.main is not None:
            self.main.kill()
            self.main = None
        if self.program is not None:
            self.program.kill()


def _signal(status: int) -> str | None:
    """A shell or a launcher turns the signal that ended its child into a status."""
    number = -status if status < 0 else status - 128
    return signal.Signals(number).name if number in set(signal.Signals) else None
