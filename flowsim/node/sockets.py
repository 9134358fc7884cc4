"""The sockets of a Node process.

Each leads to the simulated Redis, to a server that a process of the run has opened, or to a real
address that has been allowed. Any other stops the run.
"""

import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from flowsim.hosts.wire import Wire
from flowsim.hosts.world import Service, World
from flowsim.node.messages import network
from flowsim.node.messages.kinds import Event
from flowsim.node.messages.network import Place
from flowsim.node.policy import NetworkPolicy, needs_no_lookup, place_of, written
from flowsim.node.process import NodeProcess
from flowsim.patching.allowed import same_address
from flowsim.store.base import Reply
from flowsim.store.resp import encode_reply, parse_commands
from flowsim.support.errors import InputError
from flowsim.timing.guard import APPLICATIONS_GENERATION

_REDIS_COMMAND = re.compile(r"\*(\d+\r\n|\d*\r?$)")
_NOT_ONE_SERVER = frozenset(["CLUSTER", "cluster", "SENTINEL", "sentinel"])
_FIRST_FREE_PORT = 49152


class _Addresses(Service):
    """The servers and the Redis addresses that all the Node processes of a run have in common."""

    def __init__(self, world: World) -> None:
        super().__init__(world)
        # None once a server has stopped listening, so that connecting to it is simply refused.
        self.servers: dict[Place, Sockets | None] = {}
        self.redis: set[str] = set()
        self.numbers = count(1)


def share_numbers(world: World, other: World) -> None:
    """Keeps apart the sockets of two simulations that take turns with one process."""
    world.service(_Addresses).numbers = other.service(_Addresses).numbers


@dataclass(eq=False)
class _Socket:
    owner: "Sockets"
    number: int
    address: str  # in the one spelling that each server has
    written: str  # as the application spells it
    is_redis: bool = False  # for an unknown client, this is False until its first write
    place: Place | None = None  # of the server of this run that it leads to
    peer: "_Socket | None" = None
    wire: Wire | None = None
    unparsed: str = ""
    is_open: bool = False
    host: str | None = None  # whose connection it is, if not that of its process's own host
    arriving: deque[Callable[[], None]] = field(default_factory=deque)

    def post(self, event: Event) -> None:
        if not self.owner.process.has_ended:
            self.owner.process.post(event)

    def deliver(self, arrival: Callable[[], None]) -> None:
        """Have something come from its peer, in order even if timers are shuffled."""
        self.arriving.append(arrival)
        self.owner.world.clock.after(0, lambda: self.arriving.popleft()())

    def post_end(self) -> None:
        self.post(network.Ended(self.number))


class Sockets:
    def __init__(self, process: NodeProcess, policy: NetworkPolicy) -> None:
        self.process = process
        self.world: World = process.host.world
        self.open: dict[int, _Socket] = {}
        self._policy = policy
        self._addresses = self.world.service(_Addresses)
        process.on_end.append(self._close_all)
        process.on(network.Route, self._route)
        process.on(network.MayReach, policy.judge)
        process.on(network.IsRedisHost, self._is_redis_host)
        process.on(network.UsesCluster, lambda _: self._refuse_several_servers())
        process.on(network.Listen, lambda question: self._listen(question.place))
        process.on(network.Unlisten, lambda question: self._unlisten(question.place))
        process.on(network.Connect, lambda action: self._connect(action.socket))
        process.on(network.Write, lambda action: self._write(action.socket, action.data))
        process.on(network.End, lambda action: self._end(action.socket))
        process.on(network.Close, lambda action: self._close(action.socket))

    def wire_of(self, number: int) -> Wire | None:
        return self.open[number].wire if number in self.open else None

    def check_for_silent_sockets(self) -> None:
        """Refuse each socket that has never written. It awaits a greeting, as MySQL's does."""
        for socket in list(self.open.values()):
            self._refuse_if_silent(socket)

    # Questions

    def _route(self, asked: network.Route) -> network.Destination:
        """Says where a new socket leads. An unknown address counts as Redis until a write."""
        host, port, shared = asked.host, asked.port, self._addresses
        address, place = same_address(host, port), place_of(host, port)
        socket = _Socket(self, next(shared.numbers), address, written(host, port))
        socket.host = asked.process
        socket.is_redis = asked.is_redis or address in shared.redis
        if not socket.is_redis and place in shared.servers:
            socket.place = place
        elif not socket.is_redis and self._policy.allows(host, port):
            is_launchers = port is None and self._policy.is_own_server(host, port)
            return {"to": "launcher" if is_launchers else "real", "socket": socket.number}
        self.open[socket.number] = socket
        return {"to": "redis" if socket.place is None else "server", "socket": socket.number}

    def _is_redis_host(self, asked: network.IsRedisHost) -> bool:
        """Whether a name is that of a Redis, or of a connection that may yet prove to be one."""
        known = [*self._addresses.redis, *(socket.address for socket in self.open.values())]
        start = same_address(asked.host, "")
        return not needs_no_lookup(asked.host) and any(each.startswith(start) for each in known)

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
            socket.peer.deliver(partial(socket.peer.post, network.Data(socket.peer.number, [data])))
            return
        if socket.wire is None:
            if not _REDIS_COMMAND.match(data):
                socket.is_open = False
                self._policy.refuse_network(socket.written)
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
            socket.peer.deliver(socket.peer.post_end)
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
            socket.peer.deliver(partial(socket.peer.owner.lose_peer, socket.peer))
        elif socket.wire is not None:
            (socket.wire.drop if is_killed else socket.wire.close)()

    def lose_peer(self, socket: _Socket) -> None:
        socket.is_open = False
        socket.post_end()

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
        socket.post((network.Connected if socket.is_open else network.Refused)(socket.number))

    def _reach_server(self, socket: _Socket, place: Place) -> bool:
        if (server := self._addresses.servers[place]) is None:
            return False
        number = next(self._addresses.numbers)
        socket.peer = _Socket(
            server, number, socket.address, socket.written, peer=socket, is_open=True
        )
        server.open[number] = socket.peer
        server.process.post(network.Accepted(place, number))
        return True

    def _reach_redis(self, socket: _Socket) -> bool:
        def on_reply(reply: Reply) -> None:
            assert wire is not None
            self.process.post_data(socket.number, encode_reply(reply, wire.session.protocol))
            if wire.session.is_closed:  # by QUIT
                self._hang_up(socket)

        socket.is_redis, name = True, socket.host or self.process.host.name
        self._addresses.redis.add(socket.address)
        try:
            wire = self.world.wires.connect(
                socket.address, name, on_reply, partial(self._hang_up, socket)
            )
        except InputError as error:
            self._policy.stop(error)
            return False
        if wire is not None:
            socket.wire, wire.generation = wire, APPLICATIONS_GENERATION
        return wire is not None

    def _hang_up(self, socket: _Socket) -> None:
        if socket.wire is not None:
            socket.wire.close()
        socket.is_open = False
        socket.post_end()

    # Refusals

    def _refuse_if_silent(self, socket: _Socket) -> None:
        if socket.is_open and not socket.is_redis and socket.peer is None:
            socket.is_open = False
            if socket.address not in self._addresses.redis:
                self._policy.refuse_network(socket.written)

    def _refuse_several_servers(self) -> None:
        self._policy.refuse(
            "uses Redis Cluster or Sentinel, and flowsim simulates one plain server. Give it a host"
            " and a port for this run."
        )
