"""Answers redis-py's connections from the simulated Redis, whatever host they name.

Commands and replies pass as values, with no bytes in between. Pools, retries and the parsing of
replies are still redis-py's own.
"""

import asyncio
from collections import deque
from collections.abc import Iterable
from functools import cache
from math import inf
from typing import Any

import redis
import redis.asyncio

from flowsim.client.scripts import installed_folder
from flowsim.hosts.python.encoding import as_read, as_words
from flowsim.hosts.waits import kind_of_command
from flowsim.hosts.wire import Wire
from flowsim.hosts.world import Service, World
from flowsim.patching.allowed import same_address
from flowsim.patching.blocking import wait_until
from flowsim.patching.event_loop import after_blocking
from flowsim.patching.owners import Owner, origin
from flowsim.patching.run_thread import running_thread
from flowsim.record.format import APP
from flowsim.store.base import Reply
from flowsim.store.lua import digest
from flowsim.store.raw import to_raw
from flowsim.support.errors import InputError
from flowsim.support.patches import Patches
from flowsim.timing.triggers import AFTER_WAIT, BEFORE_WAIT

_EFFORT_OF_A_REQUEST = 15
_initialize = redis.asyncio.Redis.initialize


@cache
def _script_names() -> dict[str, str]:
    """The official client's scripts, by SHA-1."""
    paths = sorted(installed_folder().glob("*.lua"))
    return {digest(to_raw(path.read_text("utf-8"))): path.stem.rpartition("-")[0] for path in paths}


class _PackedCommands(list[list[str]]):
    """What stands in for the bytes that redis-py would send."""


class _Link:
    """The client's end of a wire."""

    wire: Wire

    def __init__(self) -> None:
        self.replies: deque[Reply] = deque()
        self.arrival: asyncio.Future[None] | None = None
        self.sender: Owner | None = None
        self.unanswered = 0

    def receive(self, reply: Reply) -> None:
        self.replies.append(reply)
        self.unanswered = max(self.unanswered - 1, 0)
        self.signal()

    def signal(self) -> None:
        if self.arrival is not None and not self.arrival.done():
            self.arrival.set_result(None)

    def has_news(self) -> bool:
        return bool(self.replies) or self.wire.session.is_closed

    def take(self, connection: Any, disable_decoding: bool) -> Any:
        as_text = connection.encoder.decode_responses and not disable_decoding
        reply = as_read(self.replies.popleft(), connection, as_text)
        if isinstance(reply, redis.RedisError):
            raise reply
        return reply


class Links(Service):
    """Most methods replace redis-py's of the same name, and get its connection first."""

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._links: dict[Any, _Link] = {}
        self._holders: dict[Any, None] = {}  # clients that keep one connection

    def drop_those_of(self, owner: Owner) -> None:
        """Drops a crashed owner's connections, so that no other code gets its replies."""
        for connection, link in list(self._links.items()):
            if link.sender is owner:
                self._links.pop(connection).wire.drop()

    def is_connected(self, connection: Any) -> bool:
        return connection in self._links

    def pack_command(self, connection: Any, *args: Any) -> _PackedCommands:
        return _PackedCommands([as_words(connection, args)])

    def pack_commands(self, connection: Any, commands: Iterable[Iterable[Any]]) -> _PackedCommands:
        return _PackedCommands(as_words(connection, command) for command in commands)

    def _try_to_connect(self, connection: Any) -> _Link | None:
        path = getattr(connection, "path", None)
        address = same_address(path or connection.host, None if path else connection.port)
        link = _Link()

        def on_cut() -> None:
            self._links.pop(connection, None)
            link.signal()

        try:
            if self.world.outside.allowed.names(address):
                raise InputError(
                    f"your code uses {address} as a Redis, and flowsim sends no command to a real"
                    f" one. Leave {address} out of `allow`, and the simulated Redis answers."
                )
            wires = self.world.wires
            wire = wires.connect(address, APP, link.receive, on_cut)
        except InputError as error:
            self.world.stop_run(error)
        if wire is None:
            return None
        wires.learn_scripts(_script_names())
        link.wire, session = wire, wire.session
        session.database, session.name = int(connection.db or 0), connection.client_name or ""
        session.protocol = int(connection.protocol or 2)
        if connection.socket_timeout:
            wire.read_timeout = round(connection.socket_timeout * 1000)
        self._links[connection] = link
        return link

    def _address(self, link: _Link, commands: _PackedCommands) -> None:
        """Tell the wire which worker sends these, so that the record can name it."""
        owner, link.wire.generation = origin.get()
        link.sender, link.wire.host = owner, APP if owner is None else owner.name
        link.unanswered += len(commands)
        if link.wire.host == APP:
            self.world.guard.code_woke(_EFFORT_OF_A_REQUEST, APP)

    def _close(self, connection: Any) -> None:
        if link := self._links.pop(connection, None):
            link.wire.close()
            link.signal()

    # redis.asyncio

    async def connect(self, connection: Any, *_args: Any, **options: Any) -> None:
        if connection in self._links:
            return

        async def attempt() -> None:
            if self._try_to_connect(connection) is None:
                await asyncio.sleep(self.world.wires.latency / 1000)
                raise redis.ConnectionError("Error 111 connecting to Redis. Connection refused.")

        if options.get("retry_socket_connect", True):
            await connection.retry.call_with_retry(attempt, lambda _error: connection.disconnect())
        else:
            await attempt()
        for reference in connection._connect_callbacks:  # such as one that subscribes again
            if (callback := reference()) and asyncio.iscoroutine(started := callback(connection)):
                await started

    async def check_health(self, _connection: Any) -> None:
        """A simulated connection is known to be healthy, or is cut."""

    async def disconnect(self, connection: Any, *_args: Any, **_options: Any) -> None:
        self._close(connection)

    async def can_read(self, connection: Any) -> bool:
        return connection in self._links and bool(self._links[connection].replies)

    async def send_packed_command(
        self, connection: Any, commands: _PackedCommands, **_: Any
    ) -> None:
        if self.world.is_closed:
            raise asyncio.CancelledError
        if asyncio.get_running_loop() is not self.world.loop:  # as inside `asyncio.run`
            self.send_now(connection, commands)
            return
        await after_blocking(self.world.clock)
        if connection not in self._links:
            await self.connect(connection)
        link = self._links[connection]
        self._address(link, commands)
        link.wire.send(*commands)

    async def read_response(
        self,
        connection: Any,
        disable_decoding: bool = False,
        timeout: float | None = None,
        *,
        disconnect_on_error: bool = True,
        push_request: bool = False,
    ) -> Any:
        link = self._links.get(connection)
        if link is not None and not link.replies:
            self.world.loop.check_it_is_running("a wait for Redis")
            # The wire times a blocking read, and any other reply comes after one round trip.
            limit = link.wire.read_timeout
            is_timed = limit is not None and (
                not link.unanswered or self.world.wires.latency > limit
            )
            seconds = (
                timeout if timeout is not None else connection.socket_timeout if is_timed else inf
            )
            link.arrival = asyncio.Future(loop=self.world.loop)
            timer = self.world.loop.call_later(seconds, link.signal) if seconds < inf else None
            try:
                await link.arrival
            except BaseException:  # it was cancelled
                if disconnect_on_error:
                    self._close(connection)
                raise
            finally:
                if timer is not None:
                    timer.cancel()
        if link is not None and link.replies:
            return link.take(connection, disable_decoding)
        if link is None or (link.wire.session.is_closed and not link.wire.has_timed_out):
            raise redis.ConnectionError("Connection closed by server.")
        if timeout is not None:
            return None
        self._close(connection)
        raise redis.TimeoutError(f"Timeout reading from {connection._host_error()}")

    async def initialize(self, client: Any) -> Any:
        if client.single_connection_client and client.connection is None:
            self._holders[client] = None
            await _initialize(client)
        return client

    def close(self) -> None:
        """A stuck or crashed application closes nothing, and redis-py would warn of that."""

        async def release() -> None:
            for client in self._holders:
                connection, client.connection = client.connection, None
                if connection is not None:
                    await client.connection_pool.release(connection)

        if self._holders:
            self.world.loop.close(release)

    # Blocking redis-py, whose calls take no time

    def connect_now(self, connection: Any, *_args: Any, **_options: Any) -> None:
        if connection not in self._links and self._try_to_connect(connection) is None:
            raise redis.ConnectionError("Error 111 connecting to Redis. Connection refused.")

    def disconnect_now(self, connection: Any, *_args: Any, **_options: Any) -> None:
        self._close(connection)

    def can_read_now(self, connection: Any, timeout: float | None = 0) -> bool:
        if (link := self._links.get(connection)) is None:
            return False
        if timeout != 0 and not link.replies:
            seconds = inf if timeout is None else timeout
            wait_until(self.world.loop.work, link, link.has_news, seconds)
        return bool(link.replies)

    def send_command_now(self, connection: Any, *args: Any, **_options: Any) -> None:
        self.send_now(connection, self.pack_command(connection, *args))

    def send_now(
        self, connection: Any, commands: _PackedCommands, *_args: Any, **_options: Any
    ) -> None:
        kind = kind_of_command(commands[-1][0])
        self.world.outside.report(BEFORE_WAIT, kind)
        self.connect_now(connection)
        link = self._links[connection]
        self._address(link, commands)
        link.wire.generation = self.world.recorder.generation
        link.wire.send_now(*commands)
        self.world.outside.report(AFTER_WAIT, kind)

    def read_now(self, connection: Any, disable_decoding: bool = False, **_options: Any) -> Any:
        link = self._links.get(connection)
        if link is not None and not link.replies:
            if running_thread() is None:
                remedy = "Use redis.asyncio there, or asyncio.to_thread."
                self.world.outside.refuse("blocking redis-py to wait", remedy)
            self.can_read_now(connection, None)  # the wire times a blocking read
        if link is not None and link.replies:
            return link.take(connection, disable_decoding)
        if link is not None and link.wire.has_timed_out:
            raise redis.TimeoutError(f"Timeout reading from {connection._host_error()}")
        raise redis.ConnectionError("Connection closed by server.")


def _unless_fake(name: str, method: Any) -> Any:
    """Wraps a replacement so that it leaves alone fakeredis's connections, which tests may use."""
    original = getattr(redis.connection.AbstractConnection, name)

    def call(links: Links, connection: Any, *args: Any, **options: Any) -> Any:
        if type(connection).__module__.startswith("fakeredis"):
            return original(connection, *args, **options)
        return method(links, connection, *args, **options)

    return call


@cache
def redis_patches() -> Patches[Links]:
    patches = Patches[Links]()
    own = "is_connected pack_command pack_commands connect check_health disconnect can_read"
    awaited = {name: getattr(Links, name) for name in own.split()}
    awaited |= {"connect_check_health": Links.connect, "can_read_destructive": Links.can_read}
    awaited |= {name: getattr(Links, name) for name in ("send_packed_command", "read_response")}
    for name, method in awaited.items():
        patches.attribute(redis.asyncio.connection.AbstractConnection, name, method)
    patches.attribute(redis.asyncio.Redis, "initialize", Links.initialize)
    blocking = {
        **dict.fromkeys(["connect", "connect_check_health", "check_health"], Links.connect_now),
        **{"pack_command": Links.pack_command, "pack_commands": Links.pack_commands},
        **{"send_command": Links.send_command_now, "send_packed_command": Links.send_now},
        **{"can_read": Links.can_read_now, "read_response": Links.read_now},
        "disconnect": Links.disconnect_now,
    }
    for name, method in blocking.items():
        patches.attribute(redis.connection.AbstractConnection, name, _unless_fake(name, method))
    return patches
