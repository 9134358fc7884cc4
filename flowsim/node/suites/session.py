"""The simulation of one test file. `js/testing.cjs` is the other side."""

import socket
import traceback
from typing import Any

from flowsim.node.commands import NodeCommand
from flowsim.node.host import NodeHost
from flowsim.node.process import NodeProcess
from flowsim.node.program import Channel, Program, check_version
from flowsim.record.format import ENDED
from flowsim.results.result import Result
from flowsim.simulation.simulation import Simulation
from flowsim.support.errors import InputError
from flowsim.timing.start import default_start

_NAME = "test"
# A test that polls in vain should be told why before the runner's own timeout ends it.
_PATIENCE = 0.25


class _TestFile(NodeHost):
    """The runner's process, which flowsim neither starts nor stops."""

    is_test = True

    def __init__(self, simulation: Simulation, file: str) -> None:
        super().__init__(simulation.world, NodeCommand(_NAME, ""), patience=1)
        self.started, self.started_at = True, 0
        self.program = Program(_NAME)  # for its sandboxed processors
        self._simulation = simulation
        self._file = file

    def tell(self, *event: Any) -> None:
        if self.main is not None:
            self.main.post(*event)

    def refuse(self, error: InputError) -> None:
        self.tell("stopped", str(error).replace("with --allow", "with flowsim node-setup --allow"))

    def welcome(self, process: NodeProcess, seed: str) -> None:
        assert self.program is not None
        process.handlers |= {
            "began": self.world.guard.reset,
            "why-idle": lambda: self.explained("This waits for something that can never happen."),
            "why-failed": self._causes_since,
            "call": self._call,
        }
        process.begin(seed=f"{seed} {self._file}", injects=False, socket=self.program.socket_path)

    def main_ended(self) -> None:
        self.shut_down()
        self.clock.stop()

    def explained(self, problem: str) -> str:
        result = self._result()
        return f"{problem}\n\n{result.explain()}" if result.record.jobs else problem

    def _causes_since(self, epoch_ms: int) -> str:
        """Why flows that were added since then have failed or are stuck.

        Jobs that only lack a worker are left out, since a test closes its workers as it fails.
        """
        result = self._result()
        jobs, since = result.record.jobs, epoch_ms - self.clock.epoch
        recent = {flow.job for flow in result.history.flows if flow.added_at >= since}
        return "".join(
            f"\n\nflowsim: {finding.sentence}\nRemedy: {finding.remedy}"
            for finding in result.explain().found
            if not recent.isdisjoint(finding.roots)
            and all(jobs[job].state in (*ENDED, "waiting-children") for job in finding.involved)
        )

    def _result(self) -> Result:
        return self._simulation.result()

    def _call(self, number: int, name: str, args: list[Any]) -> None:
        """A method of the global `flowsim`."""
        value = None
        try:
            if name == "outage":
                self._simulation.outage(*args)
            elif name == "save":
                self._result().save(args[0], overwrite=True)
            else:
                value = str(self._result().explain())
        except InputError as error:
            self.tell("answer", number, None, f"flowsim.{name}: {error}")
        else:
            self.tell("answer", number, value, None)


def warm_up() -> None:
    """Do once what each test file would otherwise do for itself."""
    with Simulation(progress=False) as simulation:
        simulation.world.wires.server.connect(lambda reply: None)


def serve_test_file(connection: socket.socket) -> None:
    channel = Channel(connection, lambda descriptor: None)
    if (hello := channel.receive()) is None:
        return
    settings = hello[1]
    try:
        check_version(settings["node"])
        simulation = Simulation(
            seed=settings["seed"],
            allow=settings["allow"],
            start=settings["start"] or default_start(True, settings["allow"]),
            patience=_PATIENCE,
            progress=False,
        )
    except InputError as error:
        channel.send({"error": str(error)})
        return
    with simulation:
        simulation.world.hosts[_NAME] = host = _TestFile(simulation, settings["file"])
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
        host.tell("stopped", f"flowsim has a bug:\n{traceback.format_exc()}")
    else:
        if verdict := world.guard.verdict:
            host.tell("endless", host.explained(f"This seems endless: {verdict}."))
        else:
            host.tell("idle")
