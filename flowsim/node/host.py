"""One life of a Node command, as a host: its processes and threads, and how they end."""

import signal
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import NamedTuple

from flowsim.hosts.host import Host
from flowsim.hosts.world import World
from flowsim.node.channel import Messenger
from flowsim.node.commands import NodeCommand
from flowsim.node.endless import EndlessWatch
from flowsim.node.messages.turns import NewChild, Signal, Spawned, Welcome
from flowsim.node.policy import NetworkPolicy
from flowsim.node.process import NodeProcess, has_exited
from flowsim.node.program import Program
from flowsim.node.real_work import NodeRealWork
from flowsim.node.sockets import Sockets
from flowsim.node.spares import keep_spare, take_spare
from flowsim.node.timers import Timers
from flowsim.node.waits import NodeWaits
from flowsim.node.workers import NodeWorker, Workers, without_own_frames
from flowsim.record.format import EXIT, UnsettledRow, WorkerRow
from flowsim.support.errors import InputError
from flowsim.support.times import readable

_LAST_LINES = 15  # of the output of a command that fails
_NO_SUCH_COMMAND = (126, 127)  # the shell's exit statuses


class _Parts(NamedTuple):
    sockets: Sockets
    timers: Timers
    workers: Workers


class NodeHost(Host):
    """One run of a Node command, from its start until it exits or is killed."""

    is_test = False  # a test runner deals with failed assertions and endless tests itself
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
        self.process_numbers = count(1)
        self._numbers_before = 0  # left out of seeds, so that earlier runs cannot change a draw
        self._was_killed = False
        self._failure: str | None = None
        self._endless = EndlessWatch(world, self.name, patience)
        self._policy = NetworkPolicy(world, self.name, self.refuse)
        self._real_work = NodeRealWork(world, self)

    # Faults

    def start(self) -> None:
        if not self.started and self.alive:
            self.started, self.started_at = True, self.clock.now
            spare = take_spare(self._command)
            self.program = self.new_program(spare)
            if spare is None:
                self.program.launch(self._command.line)
            self._run_next_process()
            if self.program.joined_at_once:
                keep_spare(self._command)

    def crash(self) -> None:
        self._was_killed = self._was_killed or self.alive
        self._stop()

    def close(self) -> None:
        self.closing = True
        if self.main is None:
            self._stop()
        else:
            self.main.post(Signal("SIGTERM"))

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
        return self.rows_of(self)

    def rows_of(self, host: Host) -> list[WorkerRow]:
        """The rows of the workers in its processes that belong to this host."""
        workers = (worker for each in self.all_workers() for worker in each.all.values())
        return [_row(worker) for worker in workers if worker.host is host]

    def all_workers(self) -> list[Workers]:
        return [parts.workers for parts in self._parts.values()]

    def unsettled_calls(self) -> list[UnsettledRow]:
        return [row for parts in self._parts.values() for row in parts.workers.calls.values()]

    def after_advancing(self) -> None:
        """Refuse a second application and, once nothing more can happen, a socket that never wrote.

        Until then such a socket might have proved to be a Redis client's.
        """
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

    # Its processes

    def new_program(self, spare: Program | None = None) -> Program:
        self.clock.pacing.sources.append(self._real_work)
        program = spare or Program(self.name)
        program.is_interrupted, program.answer_outsider = self._is_interrupted, self._policy.answer
        return program

    def share_process_numbers(self, other: "NodeHost") -> None:
        """Keep apart the children of two hosts that take turns with one process."""
        self.process_numbers = other.process_numbers
        self._numbers_before = next(self.process_numbers)

    def refuse(self, error: InputError) -> None:
        raise error

    def join(self, channel: Messenger, parent: NodeProcess | None = None, number: int = 0) -> None:
        """Take a process that has said hello into the run, and give it its first turn."""
        process = NodeProcess(self, channel, parent, number)
        workers = Workers(process, self, is_test=self.is_test)
        sockets = Sockets(process, self._policy)
        timers = Timers(process, workers.describe, sockets.wire_of)
        self._parts[process] = _Parts(sockets, timers, workers)
        self._real_work.follow(process)
        process.on(NewChild, lambda _: next(self.process_numbers))
        process.before_exit = partial(self._before_exit, process)
        if parent is None:
            self.main, number = process, next(self.process_numbers)
        else:
            parent.children[number] = process
        seed = f"{self.world.seed} {self.name} {self._life} {number - self._numbers_before}"
        self.welcome(process, Welcome(epoch=self.clock.epoch, now=self.clock.now, seed=seed))

    def welcome(self, process: NodeProcess, basics: Welcome) -> None:
        if watches := self.world.triggers.watches_waits:
            NodeWaits(process)
        process.begin(basics | {"injects": self.world.attempts.injects, "watches": watches})

    def adopt(self, parent: NodeProcess, number: int, has_ended: Callable[[], bool]) -> None:
        assert self.program is not None
        if channel := self.program.accept(has_ended, number):
            self.join(channel, parent, number)

    def took_turn(self, process: NodeProcess) -> None:
        timers = self._parts[process].timers
        self._real_work.note_turn(process)
        # Timers that fire while real work runs may be waiting for it, and so are not endless.
        if not self._real_work.is_busy:
            self._endless.count_turn(self.is_busy, timers.fired)
        timers.fired.clear()

    def main_ended(self) -> None:
        self.main = None
        self.world.resume_housekeeping()
        self._run_next_process()

    def _before_exit(self, process: NodeProcess) -> None:
        """End the children that it has only just started, which have not joined yet."""
        assert self.program is not None
        for spawned in [action for action in process.actions if isinstance(action, Spawned)]:
            if channel := self.program.accept(partial(has_exited, spawned.pid), spawned.child):
                channel.close()
            process.actions.remove(spawned)
        self.program.check_for_strays()

    def _run_next_process(self) -> None:
        """Wait for the command's next process, as in `node a.js && node b.js`, or for its end."""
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
        error = self._failure
        if error and output:
            error += f" Its output ends:\n{output}"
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
        if self._real_work in self.clock.pacing.sources:
            self.clock.pacing.sources.remove(self._real_work)


def _row(worker: NodeWorker) -> WorkerRow:
    host = worker.host
    row = host.row(worker.queue.base[:-1], int(worker.opts["concurrency"]), worker.opts)
    status = worker.status if worker.status != "paused" or host.alive else None
    return row._replace(
        started_at=worker.started_at,
        stopped_at=host.stopped_at if worker.stopped_at is None else worker.stopped_at,
        status=status or ("running" if host.alive else row.status),
    )


def _signal(status: int) -> str | None:
    """The signal that ended a command, if any. A shell reports one as 128 plus its number."""
    number = -status if status < 0 else status - 128
    return signal.Signals(number).name if number in set(signal.Signals) else None
