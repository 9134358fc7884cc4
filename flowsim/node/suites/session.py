"""The simulation of one test file. `js/suites/testing.cjs` is the other side."""

import socket
import tempfile
import traceback
from collections.abc import Callable
from functools import partial
from importlib import import_module

from flowsim.hosts.world import World
from flowsim.node.channel import Channel
from flowsim.node.commands import NodeCommand, check_version
from flowsim.node.host import NodeHost
from flowsim.node.messages import suites
from flowsim.node.messages.exploring import Explore
from flowsim.node.messages.kinds import Event
from flowsim.node.messages.turns import Welcome
from flowsim.node.process import NodeProcess
from flowsim.node.suites.settling import Settling
from flowsim.node.timers import Timers
from flowsim.patching.allowed import Allowed
from flowsim.record.format import ENDED
from flowsim.simulation.simulation import Seed, Simulation
from flowsim.store.session import Session
from flowsim.support.errors import InputError
from flowsim.support.times import Time, milliseconds
from flowsim.support.validation import validate
from flowsim.timing.start import Start, default_start

_NAME = "test"
# A test that polls in vain should be told why before the runner's own timeout ends it.
PATIENCE = 0.25
_IF_ONLY_LONG = "If it is only a long wait, use sim.advance."
_FAULTS: dict[str, Callable[..., None]] = {
    "outage": Simulation.outage,
    "restartRedis": Simulation.restart_redis,
    "failover": Simulation.failover,
    "limitMemory": Simulation.limit_memory,
}


class SuiteHost(NodeHost):
    """The runner's process, which flowsim neither starts nor stops."""

    is_test = True

    def __init__(self, simulation: Simulation, opened: suites.OpenFile) -> None:
        super().__init__(simulation.world, NodeCommand(_NAME, ""), patience=1)
        self.started, self.started_at = True, 0
        self.program = self.new_program()  # for the processes that its tests start
        self._simulation = simulation
        self.opened = opened
        self._settlings: dict[int, Settling] = {}  # by the number of the call

    def tell(self, event: Event) -> None:
        if self.main is not None:
            self.main.post(event)

    def refuse(self, error: InputError) -> None:
        self.tell(suites.FailTest(in_terms_of_tests(error)))

    def welcome(self, process: NodeProcess, basics: Welcome) -> None:
        assert self.program is not None
        self.listen_to(process)
        seed = f"{basics['seed']} {self.opened.file}"
        process.begin(basics | {"seed": seed, "folder": self.program.folder})

    def listen_to(self, process: NodeProcess) -> None:
        never = "This waits for something that can never happen."
        process.on(suites.BeganTest, lambda _: self.world.guard.reset())
        process.on(suites.EndedFile, lambda _: self.tell(suites.Idle()))
        process.on(suites.WhyIdle, lambda _: self.explained(never))
        process.on(suites.WhyFailed, lambda question: self._causes_since(question.since))
        process.on(suites.CallApi, self._call)
        process.on(suites.Allow, self._allow)
        process.on(Explore, self._explore)

    def main_ended(self) -> None:
        self.shut_down()
        self.clock.stop()

    def became_idle(self) -> None:
        if not self._settlings:
            self.tell(suites.Idle())
        for settling in list(self._settlings.values()):
            settling.end()

    def explained(self, problem: str) -> str:
        result = self._simulation.result()
        return f"{problem}\n\n{result.explain()}" if result.record.jobs else problem

    def _causes_since(self, since: int) -> str:
        """Why flows that were added since then have failed or are stuck.

        Jobs that only lack a worker are left out, since a test closes its workers as it fails.
        """
        if not self.world.recorder.jobs:
            return ""
        result = self._simulation.result()
        jobs = result.record.jobs
        recent = {flow.job for flow in result.history.flows if flow.added_at >= since}
        return "".join(
            f"\n\nflowsim: {finding.sentence}\nRemedy: {finding.remedy}"
            for finding in result.explain().found
            if not recent.isdisjoint(finding.roots)
            and all(jobs[job].state in (*ENDED, "waiting-children") for job in finding.involved)
        )

    def _allow(self, question: suites.Allow) -> int | str:
        try:
            self.world.allow(str(question.address), moves_start=self.opened.start is None)
        except InputError as error:
            return str(error)
        return self.clock.epoch

    def _call(self, call: suites.CallApi) -> None:
        simulation, answer = self._simulation, partial(self._answer, call.call)
        try:
            if call.method == "settle":
                self.settle(call.call, answer)
            elif call.method == "advance":
                duration = validate(Time, call.arguments[0], "duration")
                self.clock.after(milliseconds(duration), answer)
                self.world.guard.reset()  # so that heartbeats meanwhile do not seem endless
            elif call.method == "explain":
                answer(value=str(simulation.result().explain()))
            elif call.method == "save":
                simulation.result().save(call.arguments[0], overwrite=True)
                answer()
            else:
                _FAULTS[call.method](simulation, *call.arguments)
                answer()
        except (InputError, OSError) as error:
            answer(str(error))

    def settle(self, call: int, answer: Callable[[str | None], None]) -> None:
        self._settlings[call] = Settling(self.world, self._timers, answer)

    def _explore(self, asked: Explore) -> None:
        # Few suites search, so the others are spared the time that this takes to import.
        self.tell(import_module("flowsim.search.in_tests").explore_in_test(self, asked))

    def _answer(self, call: int, error: str | None = None, value: object = None) -> None:
        self._settlings.pop(call, None)
        self.tell(suites.ApiReturned(call, value, error))

    def _timers(self) -> list[Timers]:
        return [parts.timers for parts in self._parts.values()]


def in_terms_of_tests(error: InputError) -> str:
    return str(error).replace("with --allow", "with flowsim's option `allow`:")


def warm_up() -> None:
    """Do once what each test file would otherwise do for itself."""
    with _new_simulation(suites.OpenFile("", "", 0, [], None)) as simulation:
        Session(simulation.world.wires.server, lambda reply: None)


def _new_simulation(opened: suites.OpenFile) -> Simulation:
    allow = validate(list[Allowed], opened.allow, "allow")
    seed = validate(Seed, opened.seed, "seed")
    start = validate(Start | None, opened.start, "start") or default_start(True, allow)
    return Simulation(seed=seed, allow=allow, start=start, patience=PATIENCE, progress=False)


def serve_test_file(connection: socket.socket, fill_redis: Callable[[World], None]) -> None:
    channel = Channel(connection)
    if not isinstance(opened := channel.receive(), suites.OpenFile):
        return
    try:
        check_version(opened.node)
        simulation = _new_simulation(opened)
    except InputError as error:
        channel.send(str(error))
        return
    with simulation:
        simulation.keep_writes()
        fill_redis(simulation.world)
        host = SuiteHost(simulation, opened)
        simulation.world.add_host(host)
        assert host.program is not None
        channel.wait = host.program.wait_for_message
        host.join(channel)
        while host.alive:
            _run_until_idle(host)


def _run_until_idle(host: SuiteHost) -> None:
    world = host.world
    try:
        world.advance()
    except InputError as error:
        host.refuse(error)
    except Exception as error:
        host.tell(suites.FailTest(_describe_bug(error)))
    else:
        if verdict := world.guard.verdict:
            message = host.explained(f"This seems endless: {verdict}. {_IF_ONLY_LONG}")
            host.tell(suites.FailTest(message, is_endless=True))
        else:
            host.became_idle()


def _describe_bug(error: Exception) -> str:
    """A message for the test. The traceback goes to a file, since it is no use to its author."""
    with tempfile.NamedTemporaryFile("w", prefix="flowsim-", suffix=".log", delete=False) as log:
        traceback.print_exception(error, file=log)
    return f"flowsim has a bug ({error!r}). Please report it, with the file {log.name}."
