"""A worker, or whoever adds flows and makes calls, as if it had a Node process to itself."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, cast

from flowsim.hosts.wire import Wire
from flowsim.hosts.world import Service, World
from flowsim.node.messages import bullmq, network
from flowsim.node.messages.player import Request, Settled, UnhandledRejection
from flowsim.node.player.runtime import Runtime
from flowsim.node.process import NodeProcess, ProcessHost
from flowsim.node.timers import Timers
from flowsim.record.traces import QueueTrace
from flowsim.store.base import Reply
from flowsim.store.resp import encode_reply, parse_commands

# Gets a request's value, and its error's message if it failed.
OnOutcome = Callable[[Any, str | None], object]

# Node reports these of an application's workers. Here Python has told the workers what to do.
_KNOWN_ALREADY = (
    *(bullmq.QueueMade, bullmq.WorkerStarted, bullmq.ConcurrencyChanged),
    *(bullmq.AttemptBegan, bullmq.AttemptEnded, bullmq.CallBegan, bullmq.CallEnded),
    bullmq.TimerLeft,
)
_HANDSHAKE = re.compile(r"(?i)hello|info|client")


class Stage(Service):
    """What the actors of one run share."""

    def __init__(self, world: World, package: Path, adds_children: bool) -> None:
        super().__init__(world)
        clock, guard = world.clock, world.guard
        self.adds_children = adds_children  # whether any behavior adds children
        self.numbers: Iterator[int] = count(1)  # for sockets, requests and Node's objects
        self.runtime = Runtime.acquire(package, lambda: clock.is_stopping and not guard.verdict)
        world.add_service(self)
        world.wires.learn_scripts(self.runtime.script_names)

    def learn_scripts(self, names: dict[str, str]) -> None:
        self.runtime.script_names.update(names)
        self.world.wires.learn_scripts(names)

    def close(self) -> None:
        self.runtime.release()


class Actor(NodeProcess):
    """One party's share of the Node process.

    Only one actor has a turn at a time, so all that Node reports in that turn is its doing.
    """

    def __init__(self, stage: Stage, host: Any, queue: QueueTrace | None = None) -> None:
        """Give `queue` for a worker. Any other actor has no latency, and acts before workers do."""
        super().__init__(cast(ProcessHost, host), stage.runtime)
        self.generation = 0  # of the jobs that it adds
        self._stage = stage
        self._world = stage.world
        self._is_instant = queue is None
        self._wires: dict[int, Wire] = {}
        self._handshaking: set[int] = set()
        self._requests: dict[int, OnOutcome] = {}
        self.timers = Timers(
            self, lambda _: (cast(QueueTrace, queue), self.host.name), self._wires.get
        )
        self.on_end.append(self._drop_wires)
        self.on(Settled, self._take_outcome)
        self.on(
            network.Route, lambda _: network.Destination(to="redis", socket=next(stage.numbers))
        )
        self.on(network.Connect, lambda action: self._connect(action.socket))
        self.on(network.Write, lambda action: self._write(action.socket, action.data))
        self.on(network.End, lambda action: self._end_wire(action.socket))
        self.on(network.Close, lambda action: self._close_wire(action.socket))
        self.on(bullmq.ScriptsLoaded, lambda action: stage.learn_scripts(action.names))
        self.on(UnhandledRejection, self._note_rejection)
        for kind in _KNOWN_ALREADY:
            self.on(kind, lambda _: None)

    def request(self, name: str, *args: Any, then: OnOutcome | None = None) -> None:
        """Have Node call one of the `requests` in player.cjs."""
        number = next(self._stage.numbers)
        if then is not None:
            self._requests[number] = then
        self.post(Request(number, name, list(args)))

    def wake(self) -> None:
        if not self._is_instant:
            super().wake()
        elif not self._is_acting:
            self._world.clock.next(self._step)

    def _take_outcome(self, outcome: Settled) -> None:
        if then := self._requests.pop(outcome.request, None):
            then(json.loads(outcome.value), outcome.error)

    def _note_rejection(self, rejection: UnhandledRejection) -> None:
        self._world.notes.call(self.host.name, "unhandledRejection", error=rejection.message)

    # Connections. Opening one takes no time, since a scenario's workers start when it says.

    def _connect(self, number: int) -> None:
        def on_reply(reply: Reply) -> None:
            assert wire is not None
            self.post_data(number, encode_reply(reply, wire.session.protocol))
            if wire.session.is_closed:  # by QUIT
                self._end_wire(number)

        on_cut = partial(self._end_wire, number)
        wires, latency = self._world.wires, self._world.network.latency
        if wire := wires.connect("flowsim", self.host.name, on_reply, on_cut, latency):
            self._wires[number] = wire
            self._handshaking.add(number)
            self.post(network.Connected(number))
        else:
            self.post(network.Refused(number))

    def _write(self, number: int, data: str) -> None:
        if (wire := self._wires.get(number)) is None:
            return
        commands, _ = parse_commands(data)  # ioredis writes whole commands
        wire.generation = self.generation
        if not all(_HANDSHAKE.fullmatch(words[0]) for words in commands):
            self._handshaking.discard(number)
        is_free = self._is_instant or number in self._handshaking
        (wire.send_now if is_free else wire.send)(*commands)

    def _end_wire(self, number: int) -> None:
        self._close_wire(number)
        self.post(network.Ended(number))

    def _close_wire(self, number: int) -> None:
        if wire := self._wires.pop(number, None):
            wire.close()

    def _drop_wires(self, _is_killed: bool) -> None:
        while self._wires:
            self._wires.popitem()[1].drop()
