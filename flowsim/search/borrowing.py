"""One run of a search that a test makes. It borrows the test file's process for a simulation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from flowsim.hosts.host import Host
from flowsim.node.channel import Messenger
from flowsim.node.messages import exploring, suites
from flowsim.node.messages.bullmq import NodeError
from flowsim.node.messages.kinds import Message, encode
from flowsim.node.messages.turns import Turn, Welcome
from flowsim.node.process import NodeProcess
from flowsim.node.program import Program
from flowsim.node.sockets import share_numbers
from flowsim.node.suites.session import SuiteHost, in_terms_of_tests
from flowsim.node.waits import NodeWaits
from flowsim.record.format import ENDED, Outcome, WorkerRow
from flowsim.results.result import Result
from flowsim.simulation.simulation import Simulation
from flowsim.support.errors import InputError

# A process that exits is started again, as by a supervisor, and each time after twice as long.
_FIRST_BACKOFF = 1000
_MOST_EXITS = 10
# The longest that a fault with no recorded end may last, as from SIGTERM until the restart.
_AFTERMATH = 31_000
_WITH_AFTERMATH = ("close", "memory limit")
_WORKER_OUTSIDE = (
    "a Worker is open outside the search's `processes`, where no fault can hit it. Make each Worker"
    " inside a process, and close any other first."
)


class _Borrowed:
    """The test file's channel, which stays open when a run's simulation closes."""

    def __init__(self, channel: Messenger) -> None:
        self.send, self.receive = channel.send, channel.receive

    def close(self) -> None:
        pass


class InnerProcess(Host):
    """One life of one of a search's `processes`, which is a function in the test's process."""

    is_application = True

    def __init__(self, run: "RunHost", name: str) -> None:
        self.name, self.clock = name, run.clock
        self.started, self.started_at = True, run.clock.now
        self._run = run

    def start(self) -> None:
        """Starts a moment later, so that no instant of the record belongs to two of its lives."""
        self.started_at = self.clock.now + 1
        self.clock.at(self.started_at, self._come_up)

    def _come_up(self) -> None:
        if self.alive:
            self._run.order(self.name, "start")

    def crash(self) -> None:
        if self.alive:
            self.alive, self.closing, self.stopped_at = False, True, self.clock.now
            for workers in self._run.all_workers():
                workers.crash_those_of(self)
            self._run.order(self.name, "crash")

    def close(self) -> None:
        self.closing = True
        self._run.order(self.name, "close")

    def freeze(self, until: int) -> None:
        super().freeze(until)
        self._run.order(self.name, "freeze")

    def thaw(self) -> None:
        if self.alive:
            self._run.order(self.name, "thaw")

    def successor(self) -> "InnerProcess":
        return InnerProcess(self._run, self.name)

    def rows(self) -> list[WorkerRow]:
        return self._run.rows_of(self)


class RunHost(SuiteHost):
    """The test's process, as a host of one run. It runs the test's `run`, and is never crashed."""

    is_application = False

    def __init__(
        self, simulation: Simulation, file: SuiteHost, processes: Sequence[str], has_faults: bool
    ) -> None:
        self._file = file
        self._has_faults = has_faults
        super().__init__(simulation, file.opened)
        self.error: NodeError | None = None  # that ended the run
        self.stops_search: str | None = None
        self.exits: list[str] = []  # a sentence on each time that a process failed by itself
        self.has_ended = False
        self._refusal: InputError | None = None
        self._orders: list[tuple[str, exploring.ProcessOrder]] = []
        self._is_closed = False
        self._settled_at: int | None = None
        self._last_restart = 0
        self.name = "the test"  # so that any name is free for a process
        self.world.add_host(self)
        for name in processes:
            self.world.add_host(InnerProcess(self, name))

    def new_program(self, spare: Program | None = None) -> Program:
        """Reuses the test file's program, whose folder is how child processes find flowsim."""
        self.clock.pacing.sources.append(self._real_work)
        assert self._file.program is not None
        return self._file.program

    @property
    def keeps_exiting(self) -> bool:
        return len(self.exits) >= _MOST_EXITS

    def play(self) -> Result:
        """Makes the run, and leaves the process with nothing of it still going."""
        world, outer = self.world, self._file.world
        share_numbers(world, outer)
        self.share_process_numbers(self._file)
        world.wires.learn_scripts(outer.wires.script_names, outer.wires.scripts_origin or "")
        assert self._file.main is not None
        try:
            self.join(_Borrowed(self._file.main.channel))
            while not self.has_ended and self._refusal is None:
                world.advance()
                if self.has_ended or world.guard.verdict or not self._settlings:
                    break
                self.became_idle()
            if self._refusal is not None:
                raise self._refusal
            if self.rows():
                raise InputError(_WORKER_OUTSIDE)
            return self._result()
        finally:
            self._close_run()
            outer.wires.learn_scripts(world.wires.script_names, world.wires.scripts_origin or "")

    def _close_run(self) -> None:
        while self.main is not None and not self._is_closed:
            self.main.take_turn_now(exploring.CloseRun())
        self.program = None

    def _result(self) -> Result:
        """The run's result. It has an outcome if no job has moved since the run settled."""
        # This drops the warning that a run with a real server may not repeat. Finds are repeated.
        record = replace(self._simulation.result().record, outside=[])
        if record.outcome != "unfinished" or self._settled_at is None:
            return Result(record)
        if record.transitions and record.transitions[-1][0] > self._settled_at:
            return Result(record)
        jobs = [job for job in record.jobs if not job.id.startswith("repeat:")]
        outcome: Outcome = "lost" if record.losses else "completed"
        if any(job.state not in ENDED for job in jobs):
            outcome = "stuck"
        elif any(job.parent is None and job.last_finish == "failed" for job in jobs):
            outcome = "failed"
        return Result(replace(record, outcome=outcome, stop_reason=None))

    # What the process says

    def welcome(self, process: NodeProcess, basics: Welcome) -> None:
        NodeWaits(process)
        if process.parent is not None:  # a sandbox
            process.begin(basics | {"watches": True})
            return
        self.listen_to(process)
        process.on(suites.BeganTest, lambda _: self._end(_ABANDONED))
        process.on(exploring.RunEnded, self._end)
        process.on(exploring.RunClosed, lambda _: setattr(self, "_is_closed", True))
        process.on(exploring.ProcessExited, self._exited)
        process.on(exploring.TakeProcessOrders, self._take_orders)
        begin = exploring.BeginRun(self.clock.epoch, f"{self.world.seed} {self.opened.file}")
        # The process has been welcomed by the file's simulation, so it now expects a turn.
        turn: Any = Turn(now=0, events=[encode(begin)])
        process.begin(turn)

    def refuse(self, error: InputError) -> None:
        self._refusal = self._refusal or InputError(in_terms_of_tests(error))
        self.clock.stop()

    def main_ended(self) -> None:
        raise SystemExit  # the test's process has gone, so there is nobody to answer

    def _end(self, ended: exploring.RunEnded) -> None:
        if not self.has_ended:
            self.has_ended, self.error, self.stops_search = True, ended.error, ended.stops_search
            self.clock.stop()

    def order(self, name: str, order: exploring.ProcessOrder) -> None:
        self._orders.append((name, order))
        self.tell(exploring.ProcessesChanged())

    def _take_orders(self, _question: Message) -> list[tuple[str, exploring.ProcessOrder]]:
        orders, self._orders = self._orders, []
        return orders

    def _exited(self, exited: exploring.ProcessExited) -> None:
        host = self.world.hosts[exited.name]
        is_asked_for = host.closing
        if not is_asked_for and exited.problem is not None:
            self.exits.append(f"{exited.name} {' '.join(exited.problem.split())}")
            self._last_restart = self.clock.now + _FIRST_BACKOFF * 2 ** (len(self.exits) - 1)
            self.world.note_fault(exited.name, "crash")
            if self.keeps_exiting or not self._has_faults:
                self._end(exploring.RunEnded())
            self.clock.at(self._last_restart, partial(self._restart, host))
        host.crash()

    def _restart(self, host: Host) -> None:
        if self.world.hosts[host.name] is host:
            self._simulation.worker(host.name).restart()

    # Settling

    def settle(self, call: int, answer: Callable[[str | None], None]) -> None:
        """Answers once the run has settled, and has stayed quiet since its last fault was over."""
        began_at = self.clock.now

        def on_end(problem: str | None) -> None:
            del self._settlings[call]
            if problem is None and (calm_at := self._calm_at()) > began_at:
                self.clock.at(max(calm_at, self.clock.now), partial(self.settle, call, answer))
            else:
                self._settled_at = self.clock.now if problem is None else None
                answer(problem)

        if began_at == self._settled_at:
            answer(None)
        else:
            super().settle(call, on_end)

    def _calm_at(self) -> int:
        ends = (
            row.until or row.time + (_AFTERMATH if row.fault in _WITH_AFTERMATH else 0)
            for row in self.world.notes.faults
        )
        return max(self._last_restart, *ends, 0)


_ABANDONED = exploring.RunEnded(
    stops_search="another test began. Give this one a longer timeout, and run it by itself"
)


def check_for_workers(file: SuiteHost) -> None:
    if any(row.stopped_at is None for row in file.rows()):
        raise InputError(_WORKER_OUTSIDE)
