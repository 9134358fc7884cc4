"""A worker, or whoever adds flows and makes calls, as if it had a Node process to itself."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, cast

from flowsim.hosts.wire import Wire
from flowsim.hosts.world import World
from flowsim.node.player.runtime import Runtime
from flowsim.node.process import NodeProcess, ProcessHost
from flowsim.node.program import Channel
from flowsim.node.timers import Timers
from flowsim.record.traces import QueueTrace
from flowsim.store.base import Reply
from flowsim.store.resp import encode_reply, parse_commands

# Gets a request's value, and its error's message if it failed.
OnOutcome = Callable[[Any, str | None], object]

# What Node reports of an application's workers. Here Python has told them what to do.
_KNOWN_ALREADY = ("queue", "worker", "status", "concurrency", "processing", "processed")
_HANDSHAKE = re.compile(r"(?i)hello|info|client")


class Stage:
    """What the actors of one run share."""

    def __init__(self, world: World, package: Path, adds_children: bool) -> None:
        clock, guard = world.clock, world.guard
        self.world = world
        self.adds_children = adds_children  # whether processors may
        self.numbers: Iterator[int] = count(1)  # for sockets, requests and Node's objects
        self.runtime = Runtime.acquire(package, lambda: clock.is_stopping and not guard.verdict)
        world.on_close.append(self.runtime.release)
        world.has_application = True
        world.wires.latency = world.network.latency
        world.wires.script_names = self.runtime.script_names


class Actor(NodeProcess):
    """Only one actor has a turn at a time, so all that Node reports in that turn is its doing."""

    def __init__(self, stage: Stage, host: Any, queue: QueueTrace | None = None) -> None:
        """`queue` is a worker's. Any other actor has no latency, and goes first at each instant."""
        super().__init__(cast(ProcessHost, host), cast(Channel, stage.runtime))
        self.generation = 0  # of the jobs that it adds
        self._stage = stage
        self._world = stage.world
        self._is_instant = queue is None
        self._wires: dict[int, Wire] = {}
        self._handshaking: set[int] = set()
        self._requests: dict[int, OnOutcome] = {}
        Timers(self, lambda _worker: cast(QueueTrace, queue), self._wires.get)
        self.on_end.append(self._drop_wires)
        self.handlers |= {
            "outcome": self._take_outcome,
            "route": lambda *_: {"to": "redis", "id": next(stage.numbers)},
            "connect": self._connect,
            "write": self._write,
            "end": self._end_wire,
            "close": self._close_wire,
            "scripts": lambda names, _version: stage.runtime.script_names.update(names),
            "unhandled": partial(self._world.notes.call, host.name, "unhandledRejection", None),
            **dict.fromkeys(_KNOWN_ALREADY, lambda *_: None),
        }

    def request(self, name: str, *args: Any, then: OnOutcome | None = None) -> None:
        """Have Node call one of the `requests` in player.cjs."""
        number = next(self._stage.numbers)
        if then is not None:
            self._requests[number] = then
        self.post("request", number, name, *args)

    def wake(self) -> None:
        if not self._is_instant:
            super().wake()
        elif not self._is_acting:
            self._world.clock.next(self._step)

    def _take_outcome(self, number: int, value: str, error: str | None) -> None:
        if then := self._requests.pop(number, None):
            then(json.loads(value), error)

    # Connections. Opening one takes no time, since a scenario's workers start when it says.

    def _connect(self, number: int) -> None:
        def on_reply(reply: Reply) -> None:
            assert wire is not None
            self.post_data(number, encode_reply(reply, wire.session.protocol))
            if wire.session.is_closed:  # by QUIT
                self._end_wire(number)

        on_cut = partial(self._end_wire, number)
        if wire := self._world.wires.connect("flowsim", self.host.name, on_reply, on_cut):
            self._wires[number] = wire
            self._handshaking.add(number)
            self.post("connected", number)
        else:
            self.post("failed", number, "ECONNREFUSED", "connect")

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
        self.post("ended", number)

    def _close_wire(self, number: int) -> None:
        if wire := self._wires.pop(number, None):
            wire.close()

    def _drop_wires(self, _is_killed: bool) -> None:
        while self._wires:
            self._wires.popitem()[1].drop()
