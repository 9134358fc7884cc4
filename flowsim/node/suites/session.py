"""The simulation of one test file. `js/suites/testing.cjs` is the other side."""

import socket
import traceback

from flowsim.node.channel import Channel
from flowsim.node.commands import NodeCommand, check_version
from flowsim.node.host import NodeHost
from flowsim.node.messages import suites
from flowsim.node.messages.base import Event
from flowsim.node.messages.turns import Welcome
from flowsim.node.process import NodeProcess
from flowsim.record.format import ENDED
from flowsim.simulation.simulation import Simulation
from flowsim.support.errors import InputError
from flowsim.timing.start import default_start

_NAME = "test"
# A test that polls in vain should be told why before the runner's own timeout ends it.
_PATIENCE = 0.25


class _TestFile(NodeHost):
    """The runner's process, which flowsim neither starts nor stops."""

    is_test = True

    def __init__(self, simulation: Simulation, opened: suites.OpenFile) -> None:
        super().__init__(simulation.world, NodeCommand(_NAME, ""), patience=1)
        self.started, self.started_at = True, 0
        self.program = self.new_program()  # for the processes that its tests start
        self._simulation = simulation
        self._opened = opened

    def tell(self, event: Event) -> None:
        if self.main is not None:
            self.main.post(event)

    def refuse(self, error: InputError) -> None:
        message = str(error).replace("with --allow", "with flowsim node-setup --allow")
        self.tell(suites.FailTest(message))

    def welcome(self, process: NodeProcess, basics: Welcome) -> None:
        assert self.program is not None
        never = "This waits for something that can never happen."
        process.on(suites.BeganTest, lambda _: self.world.guard.reset())
        process.on(suites.WhyIdle, lambda _: self.explained(never))
        process.on(suites.WhyFailed, lambda question: self._causes_since(question.since))
        process.on(suites.CallApi, self._call)
        process.on(suites.Allow, self._allow)
        seed = f"{basics['seed']} {self._opened.file}"
        process.begin(basics | {"seed": seed, "folder": self.program.folder})

    def main_ended(self) -> None:
        self.shut_down()
        self.clock.stop()

    def explained(self, problem: str) -> str:
        result = self._simulation.result()
        return f"{problem}\n\n{result.explain()}" if result.record.jobs else problem

    def _causes_since(self, since: int) -> str:
        """Why flows that were added since then have failed or are stuck.

        Jobs that only lack a worker are left out, since a test closes its workers as it fails.
        """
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
            self.world.allow(str(question.address), moves_start=self._opened.start is None)
        except InputError as error:
            return f"flowsim.allow: {error}"
        return self.clock.epoch

    def _call(self, call: suites.CallApi) -> None:
        value = None
        try:
            if call.method == "outage":
                self._simulation.outage(call.argument)
            elif call.method == "save":
                self._simulation.result().save(call.argument, overwrite=True)
            else:
                value = str(self._simulation.result().explain())
        except InputError as error:
            self.tell(suites.ApiReturned(call.call, None, f"flowsim.{call.method}: {error}"))
        else:
            self.tell(suites.ApiReturned(call.call, value, None))


def warm_up() -> None:
    """Do once what each test file would otherwise do for itself."""
    with Simulation(progress=False) as simulation:
        simulation.world.wires.server.connect(lambda reply: None)


def serve_test_file(connection: socket.socket) -> None:
    channel = Channel(connection)
    if not isinstance(opened := channel.receive(), suites.OpenFile):
        return
    try:
        check_version(opened.node)
        simulation = Simulation(
            seed=opened.seed,
            allow=opened.allow,
            start=opened.start or default_start(True, opened.allow),
            patience=_PATIENCE,
            progress=False,
        )
    except InputError as error:
        channel.send(str(error))
        return
    with simulation:
        host = _TestFile(simulation, opened)
        simulation.world.add_host(host)
        assert host.program is not None
        channel.wait = host.program.wait_for_message
        host.join(channel)
        while host.alive:
            _run_until_idle(host)


def _run_until_idle(host: _TestFile) -> None:
    world = host.world
    try:
        world.advance()
    except InputError as error:
        host.refuse(error)
    except Exception:  # this process has nowhere else to print it
        host.tell(suites.FailTest(f"flowsim has a bug:\n{traceback.format_exc()}"))
    else:
        if verdict := world.guard.verdict:
            message = host.explained(f"This seems endless: {verdict}.")
            host.tell(suites.FailTest(message, is_endless=True))
        else:
            host.tell(suites.Idle())
