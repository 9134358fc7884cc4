"""The sockets of Node processes. Each leads to the simulated Redis, to a server that a process of
the run has opened, or to a real address that has been allowed. Any other stops the run.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from ipaddress import ip_address
from itertools import count
from typing import Any

from flowsim.hosts.wire import Wire
from flowsim.hosts.world import World
from flowsim.node.process import NodeProcess
from flowsim.patching.allowed import SUBPROCESS, same_address
from flowsim.store.base import Reply
from flowsim.store.resp import encode_reply, parse_commands
from flowsim.support.errors import InputError

_REDIS_COMMAND = re.compile(r"\*(\d+\r\n|\d*\r?$)")
_NOT_ONE_SERVER = frozenset(["CLUSTER", "cluster", "SENTINEL", "sentinel"])
_FIRST_FREE_PORT = 49152
_GENERATION = 4  # of the jobs that are added, so that the guard counts them

Place = int | str  # where a server listens: a port, or the path of a Unix socket


@dataclass
class Addresses:
    """What all the Node processes of a run have in common."""

    # None once a server has stopped listening, so that connecting to it is simply refused.
    servers: dict[Place, "Sockets | None"] = field(default_factory=dict)
    redis: set[str] = field(default_factory=set)
    numbers: "count[int]" = field(default_factory=lambda: count(1))


@dataclass(eq=False)
class _Socket:
    owner: "Sockets"
    number: int
    address: str  # in the one spelling that each server has
    written: str  # as the application spells it
    is_redis: bool = False  # False while it is unknown too, which it is until the first write
    place: Place | None = None  # of the server of this run that it leads to
    peer: "_Socket | None" = None
    wire: Wire | None = None
    unparsed: str = ""
    is_open: bool = False

    def post(self, event: str, *details: Any) -> None:
        if not self.owner.process.has_ended:
            self.owner.process.post(event, self.number, *details)


class Sockets:
    def __init__(self, process: NodeProcess, refuse: Callable[[InputError], None]) -> None:
        self.process = process
        self.world: World = process.host.world
        self.open: dict[int, _Socket] = {}
        self._refuse = refuse
        self._addresses: Addresses = self.world.shared.setdefault(Addresses, Addresses())
        process.on_end.append(self._close_all)
        process.handlers |= {
            "route": self._route,
            "may-reach": self._may_reach,
            "is-simulated": self._is_simulated,
            "listen": self._listen,
            "unlisten": self._unlisten,
            "connect": self._connect,
            "write": self._write,
            "end": self._end,
            "close": self._close,
            "allowed-redis": self._refuse_allowed_redis,
            "cluster": self._refuse_several_servers,
            "program": lambda: self.world.notes.outside.setdefault(SUBPROCESS),
        }

    def wire_of(self, number: int) -> Wire | None:
        return self.open[number].wire if number in self.open else None

    def check_for_silent_sockets(self) -> None:
        """One that has never written is waiting for a greeting, as MySQL's and SMTP's do."""
        for socket in list(self.open.values()):
            self._refuse_if_silent(socket)

    # Questions

    def _route(self, host: str, port: int | None, is_redis: bool) -> dict[str, Any]:
        address, shared = same_address(host, port), self._addresses
        socket = _Socket(self, next(shared.numbers), address, _written(host, port))
        socket.is_redis = is_redis or address in shared.redis
        place = host if port is None else port if address.startswith("localhost:") else None
        if place in shared.servers and not socket.is_redis:
            socket.place = place
        elif not socket.is_redis and self.world.outside.entry_used_for(address):
            return {"to": "real", "id": socket.number}
        self.open[socket.number] = socket
        return {"to": "redis" if socket.place is None else "server", "id": socket.number}

    def _may_reach(self, host: str, port: int | None) -> bool:
        """For a datagram, or with no port, for looking up a name."""
        outside = self.world.outside
        if port is not None and outside.entry_used_for(same_address(host, port)):
            return True
        name = same_address(str(host), "")
        if port is None and (_needs_no_lookup(name) or outside.allowed.has_host(host)):
            return True
        self._refuse_network(_written(host, port or "PORT"))
        return False

    def _is_simulated(self, host: str) -> bool:
        """Whether a name is that of a Redis, or of a connection that may yet prove to be one."""
        known = [*self._addresses.redis, *(socket.address for socket in self.open.values())]
        name = same_address(host, "")
        return not _needs_no_lookup(name) and any(address.startswith(name) for address in known)

    def _listen(self, place: Place) -> Place | None:
        servers = self._addresses.servers
        place = place or next(port for port in count(_FIRST_FREE_PORT) if port not in servers)
        if servers.get(place) is not None:
            return None
        servers[place] = self
        return place

    def _unlisten(self, place: Place) -> None:
        self._addresses.servers[place] = None

    # Actions

    def _connect(self, number: int) -> None:
        self._after_round_trip(partial(self._finish_connecting, self.open[number]))

    def _write(self, number: int, data: str) -> None:
        if (socket := self.open.get(number)) is None or not socket.is_open:
            return
        if socket.peer is not None:
            self.world.clock.after(0, partial(socket.peer.post, "data", [data]))
            return
        if socket.wire is None:
            if not _REDIS_COMMAND.match(data):
                socket.is_open = False
                self._refuse_network(socket.written)
                return
            if not self._reach_redis(socket):
                self._hang_up(socket)
                return
        commands, socket.unparsed = parse_commands(socket.unparsed + data)
        if commands and socket.wire is not None:
            socket.wire.send(*commands)
            if not _NOT_ONE_SERVER.isdisjoint([words[0] for words in commands]):
                self._refuse_several_servers()

    def _end(self, number: int) -> None:
        """The client has finished writing. Redis answers what it has, and closes too."""
        if (socket := self.open.get(number)) is None:
            return
        if socket.peer is not None:
            self.world.clock.after(0, partial(socket.peer.post, "ended"))
        else:
            self._refuse_if_silent(socket)
            self._after_round_trip(partial(self._hang_up, socket))

    def _close(self, number: int, is_killed: bool = False) -> None:
        if (socket := self.open.pop(number, None)) is None:
            return
        if not is_killed:
            self._refuse_if_silent(socket)
        socket.is_open = False
        if socket.peer is not None:
            self.world.clock.after(0, partial(socket.peer.owner.lose_peer, socket.peer))
        elif socket.wire is not None:
            (socket.wire.drop if is_killed else socket.wire.close)()

    def lose_peer(self, socket: _Socket) -> None:
        socket.is_open = False
        socket.post("ended")

    def _close_all(self, is_killed: bool) -> None:
        servers = self._addresses.servers
        servers |= {place: None for place, owner in servers.items() if owner is self}
        for number in list(self.open):
            self._close(number, is_killed)

    # Connecting

    def _after_round_trip(self, action: Callable[[], None]) -> None:
        self.world.clock.after(self.world.wires.latency, action)

    def _finish_connecting(self, socket: _Socket) -> None:
        if socket.number not in self.open:
            return
        if socket.place is not None:
            socket.is_open = self._reach_server(socket, socket.place)
        else:
            socket.is_open = not socket.is_redis or self._reach_redis(socket)
        socket.post(*(["connected"] if socket.is_open else ["failed", "ECONNREFUSED", "connect"]))

    def _reach_server(self, socket: _Socket, place: Place) -> bool:
        if (server := self._addresses.servers[place]) is None:
            return False
        number = next(self._addresses.numbers)
        socket.peer = _Socket(
            server, number, socket.address, socket.written, peer=socket, is_open=True
        )
        server.open[number] = socket.peer
        server.process.post("accepted", place, number)
        return True

    def _reach_redis(self, socket: _Socket) -> bool:
        def on_reply(reply: Reply) -> None:
            assert wire is not None
            self.process.post_data(socket.number, encode_reply(reply, wire.session.protocol))
            if wire.session.is_closed:  # by QUIT
                self._hang_up(socket)

        socket.is_redis, name = True, self.process.host.name
        self._addresses.redis.add(socket.address)
        try:
            wire = self.world.wires.connect(
                socket.address, name, on_reply, partial(self._hang_up, socket)
            )
        except InputError as error:
            self._refuse(error)
            return False
        if wire is not None:
            socket.wire, wire.generation = wire, _GENERATION
        return wire is not None

    def _hang_up(self, socket: _Socket) -> None:
        if socket.wire is not None:
            socket.wire.close()
        socket.is_open = False
        socket.post("ended")

    # Refusals

    def _refuse_if_silent(self, socket: _Socket) -> None:
        if socket.is_open and not socket.is_redis and socket.peer is None:
            socket.is_open = False
            if socket.address not in self._addresses.redis:
                self._refuse_network(socket.written)

    def _refuse_network(self, address: str) -> None:
        self._refuse(
            InputError(
                f"{self.process.host.name} uses the network ({address}), outside virtual time. Put"
                f" a made-up answer in its place, or let it happen with --allow {address}."
            )
        )

    def _refuse_several_servers(self) -> None:
        self._refuse(
            InputError(
                f"{self.process.host.name} uses Redis Cluster or Sentinel, and flowsim simulates"
                " one plain server. Give it a host and a port for this run."
            )
        )

    def _refuse_allowed_redis(self, host: str, port: int | None) -> None:
        address = _written(host, port)
        self._refuse(
            InputError(
                f"{self.process.host.name} uses {address} as a Redis, and flowsim sends no command"
                f" to a real one. Leave out --allow {address}."
            )
        )


def _written(host: str, port: int | str | None) -> str:
    return host if port is None else f"{host}:{port}"


def _needs_no_lookup(name_and_colon: str) -> bool:
    try:
        return name_and_colon == "localhost:" or bool(ip_address(name_and_colon[:-1]))
    except ValueError:
        return False
