"""Answers redis-py's asyncio connections from the simulated Redis, whatever host they name."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from math import inf
from typing import Any

import redis
from redis.asyncio.connection import AbstractConnection

from flowsim.hosts.python.blocking import BlockingRead, blocking_read
from flowsim.hosts.python.script_calls import ScriptCalls
from flowsim.hosts.world import World
from flowsim.store.open_store import OpenStoreEngine
from flowsim.timing.event_loop import Owner, current_owner

Words = list[bytes]

_ROUND_TRIPS_IN_ONE_INSTANT = 20  # of one question; then it is a loop that waits for time to pass
_SUBSCRIPTIONS = (b"SUBSCRIBE", b"PSUBSCRIBE", b"UNSUBSCRIBE", b"PUNSUBSCRIBE")
_initialize = redis.asyncio.Redis.initialize


def _commands(packed: bytes) -> Iterator[Words]:
    """Each is `*COUNT`, and then `$LENGTH` and the text of each word, on lines of their own."""
    at = 0

    def number() -> int:
        nonlocal at
        start, at = at + 1, packed.index(b"\n", at) + 1
        return int(packed[start : at - 2])

    while at < len(packed):
        words = []
        for _ in range(number()):
            length = number()
            words.append(packed[at : at + length])
            at += length + 2
        yield [words[0].upper(), *words[1:]]


class Link:
    """The server's side of one connection."""

    def __init__(self, plain: Any) -> None:
        self.plain = plain
        self.replies: deque[Any] = deque()
        self.backlog: deque[Words] = deque()  # what waits behind a blocking read
        self.transaction: list[Words] | None = None
        self.blocked: BlockingRead | None = None
        self.arrival: asyncio.Future[None] | None = None
        self.owner: Owner | None = None
        self.last_request: tuple[int, bytes] | None = None
        self.repeats = 0

    def ask(self, *words: bytes) -> Any:
        self.plain.send_command(*words)
        return self.next_reply()

    def next_reply(self) -> Any:
        try:
            return self.plain.read_response(push_request=True)
        except redis.ResponseError as error:
            return error

    def signal(self) -> None:
        if self.arrival is not None and not self.arrival.done():
            self.arrival.set_result(None)


class Links:
    def __init__(
        self, world: World, engine: OpenStoreEngine, on_request: Callable[[bool], None]
    ) -> None:
        """`on_request` hears whether each command may have changed a queue."""
        self._world = world
        self._engine = engine
        self._scripts = ScriptCalls(world, on_request)
        self._links: dict[Any, Link] = {}
        self._blocked: dict[bytes, dict[Link, None]] = defaultdict(dict)  # longest blocked first
        self._holders: dict[Any, None] = {}  # clients that keep one connection
        self._subscribers: dict[Link, None] = {}
        self._filled: dict[bytes, None] = {}
        self.socket_timeouts: dict[str, float] = {}
        engine.on_insert = self._note_insert

    def replacements(self) -> dict[str, Any]:
        """Members of AbstractConnection, for as long as the simulation runs."""

        async def connect(connection: Any, *_args: Any, **_options: Any) -> None:
            self._link(connection)

        async def disconnect(connection: Any, *_args: Any, **_options: Any) -> None:
            self._drop(connection)

        async def can_read(connection: Any) -> bool:
            return bool(self._link(connection).replies)

        async def send(connection: Any, command: Any, check_health: bool = True) -> None:
            await self._send(connection, command)

        async def read(connection: Any, *args: Any, **options: Any) -> Any:
            return await self._read(connection, *args, **options)

        members = {
            **dict.fromkeys(["connect", "connect_check_health", "check_health"], connect),
            **dict.fromkeys(["can_read", "can_read_destructive"], can_read),
            "is_connected": property(lambda connection: connection in self._links),
            "disconnect": disconnect,
            "send_packed_command": send,
            "read_response": read,
        }
        return {name: members[name] for name in members if hasattr(AbstractConnection, name)}

    def client_replacements(self) -> dict[str, Any]:
        """Members of redis.asyncio.Redis."""

        async def initialize(client: Any) -> Any:
            if client.single_connection_client and client.connection is None:
                self._holders[client] = None
            return await _initialize(client)

        return {"initialize": initialize}

    async def release_connections(self) -> None:
        """A stuck or crashed application closes nothing, and redis-py would warn of that."""
        for client in self._holders:
            connection, client.connection = client.connection, None
            if connection is not None:
                await client.connection_pool.release(connection)

    def _link(self, connection: Any) -> Link:
        if connection not in self._links:
            settings = {
                name: getattr(connection, name) for name in ("db", "protocol", "client_name")
            }
            self._links[connection] = Link(self._engine.connect(**settings))
        return self._links[connection]

    def _drop(self, connection: Any) -> None:
        if link := self._links.pop(connection, None):
            self._unblock(link)
            self._subscribers.pop(link, None)
            link.plain.disconnect()
            link.signal()

    async def _send(self, connection: Any, command: bytes | Iterable[bytes]) -> None:
        packed, world = command if isinstance(command, bytes) else b"".join(command), self._world
        link = self._link(connection)
        link.repeats = link.repeats + 1 if link.last_request == (world.clock.now, packed) else 0
        is_spinning = link.repeats > _ROUND_TRIPS_IN_ONE_INSTANT and self._scripts.only_read
        await asyncio.sleep(max(world.network.latency, is_spinning) / 1000)  # 0 lets others run
        if world.is_closed:
            raise asyncio.CancelledError
        link.last_request, link.owner = (world.clock.now, packed), current_owner()[0]
        link.backlog += _commands(packed)
        self._work_off(link)
        self._serve_blocked()

    def _work_off(self, link: Link) -> None:
        while link.backlog and link.blocked is None:
            words = link.backlog.popleft()
            if link.transaction is not None or words[0] == b"MULTI":
                link.replies.append(self._in_transaction(link, words))
            elif words[0] in _SUBSCRIPTIONS:
                self._subscribers[link] = None
                link.plain.send_command(*words)
            elif (read := blocking_read(words, link.ask, self._world.clock.now)) is None:
                link.replies.append(self._execute(link, words))
            elif reply := read.attempt():
                link.replies.append(reply)
            else:
                link.blocked = read
                for key in read.keys:
                    self._blocked[key][link] = None
        for subscriber in self._subscribers:
            while subscriber.plain.can_read():
                subscriber.replies.append(subscriber.next_reply())
                subscriber.signal()

    def _in_transaction(self, link: Link, words: Words) -> Any:
        """Scripts do not go to fakeredis, so the commands are queued here."""
        if link.transaction is None:
            link.transaction = []
            return b"OK"
        if words[0] not in (b"EXEC", b"DISCARD"):
            link.transaction.append(words)
            return b"QUEUED"
        queued, link.transaction = link.transaction, None
        link.ask(b"MULTI")
        ending = link.ask(words[0])  # which also says whether a watched key has changed
        return [self._execute(link, each) for each in queued] if ending == [] else ending

    def _execute(self, link: Link, words: Words) -> Any:
        if self._scripts.knows(words):
            return self._scripts.run(words, int(link.plain.db))
        read = blocking_read(words, link.ask, 0)  # in a transaction, it does not block
        reply = link.ask(*words) if read is None else read.attempt()
        self._filled |= {word: None for word in words[1:] if word in self._blocked}
        self._scripts.note_command(words)
        if words[0] == b"INFO" and isinstance(reply, bytes):
            reply += b"\r\nmaxmemory_policy:noeviction\r\n"
        return reply

    def _note_insert(self, key: str) -> None:
        if (name := key.encode()) in self._blocked:
            if not self._filled:  # flowsim's own handles and workers send nothing through here
                self._world.clock.after(0, self._serve_blocked)
            self._filled[name] = None

    def _serve_blocked(self) -> None:
        while self._filled:
            del self._filled[key := next(iter(self._filled))]
            for link in list(self._blocked.get(key, ())):
                if (read := link.blocked) is None or (link.owner and not link.owner.alive):
                    continue
                if reply := read.attempt():
                    self._answer(link, reply)
                elif read.takes:
                    break

    def _answer(self, link: Link, reply: Any) -> None:
        self._unblock(link)
        link.replies.append(reply)
        link.signal()
        self._work_off(link)

    def _unblock(self, link: Link) -> None:
        for key in link.blocked.keys if link.blocked else ():
            self._blocked[key].pop(link, None)
            if not self._blocked[key]:
                del self._blocked[key]
        link.blocked = None

    async def _read(
        self,
        connection: Any,
        disable_decoding: bool = False,
        timeout: float | None = None,
        *,
        disconnect_on_error: bool = True,
        push_request: bool = False,
    ) -> Any:
        link = self._link(connection)
        try:
            while not link.replies:
                if not await self._wait(connection, link, inf if timeout is None else timeout):
                    return None
        except BaseException:  # it was cancelled, or its worker has crashed
            if disconnect_on_error:
                self._drop(connection)
            raise
        reply = link.replies.popleft()
        if isinstance(reply, redis.ResponseError):
            raise reply
        return _encoded(reply, connection.encoder, disable_decoding)

    async def _wait(self, connection: Any, link: Link, patience: float) -> bool:
        """For a reply, or the end of a blocking read. False if the reader gives up first."""
        loop, clock, read = self._world.loop, self._world.clock, link.blocked
        seconds = patience if read is None else min(patience, (read.until - clock.now) / 1000)
        link.arrival = loop.create_future()
        timer = loop.call_later(seconds, link.signal) if seconds < inf else None
        try:
            await link.arrival
        finally:
            if timer is not None:
                timer.cancel()
        if connection not in self._links:
            raise redis.ConnectionError("Connection closed by server.")
        if read is not None:
            if (limit := connection.socket_timeout) and clock.now - read.since >= limit * 1000:
                self.socket_timeouts[read.name] = limit
            if link.blocked is read and clock.now >= read.until:
                self._answer(link, None)
        return bool(link.replies)


def _encoded(reply: Any, encoder: Any, as_bytes: bool) -> Any:
    """Text as the connection wants it."""
    if isinstance(reply, str):
        reply = reply.encode()
    if isinstance(reply, bytes):
        return reply if as_bytes else encoder.decode(reply)
    if isinstance(reply, list | tuple):
        return [_encoded(item, encoder, as_bytes) for item in reply]
    if isinstance(reply, dict):
        return dict(_encoded(list(reply.items()), encoder, as_bytes))
    return reply
