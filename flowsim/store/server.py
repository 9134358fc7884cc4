"""A Redis server with no I/O and no clock: commands go in, and replies come out.

Commands and replies are raw strings (see `raw.py`). An error is a reply like any other.
This file decides whose command runs next, through blocking reads and pauses.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from itertools import count

from flowsim.store.base import USER_SCRIPT, RedisError, Reply, Script, Status
from flowsim.store.blocking_reads import BlockingRead
from flowsim.store.catalog import DEMOTED, refusal, spec_of, wrong_arity
from flowsim.store.client_commands import ClientRow
from flowsim.store.lua import digest
from flowsim.store.memory import MemoryEngine
from flowsim.store.notifier import Notifier, WatchedKeys
from flowsim.store.pubsub import Channels
from flowsim.store.settings import Settings

_HELD_LIKE_WRITES = frozenset(["EVAL", "EVALSHA", "PFCOUNT", "PUBLISH", "SPUBLISH"])  # in a pause
NO_REPLY_YET = object()


class Server:
    def __init__(self, engine: MemoryEngine) -> None:
        self.engine = engine
        self.keyspace = engine.keyspace
        self.channels = Channels()
        self.notifier = Notifier(engine, self.channels)
        self.settings = Settings(engine, self.notifier)
        self.peers: dict[int, Peer] = {}
        self.scripts: dict[str, Script] = {}  # by digest
        # Names a script, given its digest and its source.
        self.describe_script: Callable[[str, str], Script] = _unnamed_script
        # Called when a blocked client could go on after a write that came through no peer.
        # Whoever sets it must call `serve_blocked` soon.
        self.on_ready: Callable[[], None] = lambda: None
        # Asks for `wake` to be called at a Unix time in milliseconds. Each call replaces the last
        # one, and None cancels it.
        self.set_alarm: Callable[[int | None], None] = lambda time: None
        # Called as CLIENT PAUSE begins, with the time of its end. It may refuse with a RedisError.
        self.on_pause: Callable[[int], None] = _cannot_pause
        # Called before each command while memory has a limit. It evicts keys, and returns whether
        # memory is still full.
        self.make_room: Callable[[], bool] = lambda: False
        self.is_on_replica = False  # whether the running command came to a former primary
        self.paused_until = 0  # or 0 while clients are not paused
        self.pauses_reads = False
        self.held: dict[Peer, None] = {}  # the peers that the pause holds, longest held first
        self.home_database = 0  # the one that is selected between commands
        self.numbers = count(1)
        self._blocked: dict[str, dict[Peer, None]] = {}  # longest blocked first
        self._ready: dict[tuple[int, str], None] = {}  # keys, each with its database
        self._runnable: deque[Peer] = deque()  # those with commands to work off
        self._is_serving = False
        self._alarm: int | None = None
        self.notifier.on_write = self._update_alarm
        engine.raw.of_the_server = {
            "INFO": self._info,
            "PING": _ping,
            "PUBLISH": self.channels.publish,
            "PUBSUB": self.channels.describe,
            "SPUBLISH": self._publish_to_shard,
        }

    def close(self) -> None:
        for peer in list(self.peers.values()):
            peer.close()
        self.engine.raw.of_the_server, self.engine.raw.observer = {}, None

    def serve(self, peer: "Peer | None") -> None:
        """Runs a peer's commands, and then those of each peer that they have unblocked."""
        if peer is not None:
            self._runnable.append(peer)
        if self._is_serving:
            return
        self._is_serving = True
        try:
            if self._alarm is not None:
                self._do_what_is_due()
            if self._ready:
                self.answer_blocked()
            while self._runnable:
                self._runnable.popleft().work_off()
        finally:
            self._is_serving = False
            if self.keyspace.selected != self.home_database:
                self.keyspace.select(self.home_database)
        if self._alarm is not None or self.paused_until or self.engine.raw.observer is not None:
            self._update_alarm()

    def serve_blocked(self) -> None:
        self.serve(None)

    def wake(self) -> None:
        """Does what `set_alarm` was called for: ends a pause, or announces expired keys."""
        self._alarm = 0  # it has gone off, so the next one is set even if its time is the same
        self.serve(None)

    def answer_blocked(self) -> None:
        """Retries the reads whose keys have changed, as Redis does after each command."""
        while self._ready:
            database, key = place = next(iter(self._ready))
            del self._ready[place]
            data = self.keyspace.databases[database][0]
            was_deleted = key not in data
            for peer in list(self._blocked.get(key, ())):
                if peer.database == database:
                    peer.retry(key)
                if key not in data and not was_deleted:
                    break

    def block(self, peer: "Peer", read: BlockingRead) -> None:
        for key in read.retries:
            self._blocked.setdefault(key, {})[peer] = None
            self.keyspace.awaited[key] = self._note_ready

    def unblock(self, peer: "Peer", read: BlockingRead) -> None:
        for key in read.retries:
            del self._blocked[key][peer]
            if not self._blocked[key]:
                del self._blocked[key], self.keyspace.awaited[key]

    def pause(self, milliseconds: int, pauses_reads: bool) -> None:
        """Holds clients' commands. A pause that is under way is never shortened or eased."""
        end = max(self.paused_until, self.keyspace.now + milliseconds)
        if end > self.keyspace.now:
            self.on_pause(end)
            self.paused_until, self.pauses_reads = end, self.pauses_reads or pauses_reads

    def unpause(self) -> None:
        self.paused_until, self.pauses_reads = 0, False
        self._runnable.extend(self.held)
        self.held.clear()

    def restart(self) -> None:
        """Forgets what is not on disk. Whoever calls this drops the connections."""
        self.scripts = {}
        self.unpause()
        self.settings.reset()

    def demote(self) -> None:
        """Leaves the open connections on a read-only replica.

        Redis closes a blocked connection once it has had its error. New ones reach the new primary,
        which has no scripts.
        """
        for peer in list(self.peers.values()):
            if peer.replica_scripts is None:
                peer.replica_scripts = self.scripts
            if peer.blocked is not None:
                peer.close()
                peer.on_reply(RedisError(DEMOTED))
                peer.on_kill()
        self.scripts = {}
        self.unpause()
        self.serve(None)

    def load(self, source: str, scripts: dict[str, Script]) -> str:
        if (name := digest(source)) not in scripts:
            script = self.describe_script(name, source)
            self.engine.compile(script)
            scripts[name] = script
        return name

    def rows(self) -> list[ClientRow]:
        return [peer.row() for peer in self.peers.values()]

    def _note_ready(self, key: str) -> None:
        if not self._ready and not self._is_serving:
            self.on_ready()
        self._ready[self.keyspace.selected, key] = None

    def _do_what_is_due(self) -> None:
        if 0 < self.paused_until <= self.keyspace.now:
            self.unpause()
        if not self.paused_until:
            self.notifier.publish_expired()

    def _update_alarm(self) -> None:
        if (time := self.paused_until or self.notifier.next_expiry()) != self._alarm:
            self._alarm = time
            self.set_alarm(time)

    def _info(self, *sections: str) -> str:
        blocked = sum(peer.blocked is not None for peer in self.peers.values())
        return self.settings.info(len(self.peers), blocked, self.is_on_replica, sections)

    def _publish_to_shard(self, channel: str, message: str) -> int:
        return self.channels.publish(channel, message, "S")


def _unnamed_script(_digest: str, source: str) -> Script:
    return Script(USER_SCRIPT, source, recursive=True)


def _cannot_pause(_end: int) -> None:
    raise refusal("CLIENT PAUSE without a clock")


def _ping(*message: str) -> Reply:
    if len(message) > 1:
        raise wrong_arity("PING")
    return message[0] if message else Status("PONG")


class Peer(ABC):
    """The server's side of one connection: its state, and the commands that wait for their turn.

    `Session`, in `session.py`, adds what the commands do.
    """

    def __init__(self, server: Server, on_reply: Callable[[Reply], None]) -> None:
        """`on_reply` gets each reply and each published message in order, now or later."""
        self.number = next(server.numbers)
        self.name = ""
        self.database = 0
        self.protocol = 2
        self.is_closed = False  # by the client, or by its own QUIT or CLIENT KILL once answered
        self.blocked: BlockingRead | None = None
        # Once a failover has left it on the old primary, that server's scripts.
        self.replica_scripts: dict[str, Script] | None = None
        self.on_reply = on_reply
        # Called when `blocked` is set. Whoever sets it calls `time_out` when the time is up.
        self.on_block: Callable[[BlockingRead], None] = lambda read: None
        self.on_unblock: Callable[[], None] = lambda: None
        # Called when the server has closed this peer, as for another client's CLIENT KILL.
        self.on_kill: Callable[[], None] = lambda: None
        self.server = server
        self._backlog: deque[list[str]] = deque()  # what waits behind a blocking read or a pause
        self.transaction: list[list[str]] | None = None
        self.is_doomed = False  # a command was refused as it was queued
        self.watch_list = WatchedKeys()
        self._connected_at = self._last_heard_at = server.keyspace.now
        self._last_command = "NULL"
        self.is_never_evicted = False
        server.peers[self.number] = self

    @abstractmethod
    def receive(self, words: list[str]) -> Reply:
        """Runs one command, and returns its reply or NO_REPLY_YET."""

    @abstractmethod
    def retry(self, key: str) -> None:
        """Tries the blocking read again, on a key that has changed."""

    def send(self, *commands: list[str]) -> None:
        """Sends commands at once, as a pipeline does."""
        self._backlog.extend(commands)
        self._last_heard_at = self.server.keyspace.now
        self.server.serve(self)

    def time_out(self) -> None:
        if self.blocked is not None:
            self.end_wait(0 if self.blocked.attempt[0] == "WAIT" else None)

    def close(self) -> None:
        self._unblock()
        self._backlog.clear()
        self.server.channels.leave(self.deliver)
        self.server.notifier.unwatch(self.watch_list)
        self.server.held.pop(self, None)
        self.server.peers.pop(self.number, None)
        self.is_closed = True

    def work_off(self) -> None:
        """Runs the commands that have arrived, until one has to wait."""
        server = self.server
        while self._backlog and self.blocked is None and not self.is_closed:
            words = self._backlog[0]
            words[0] = words[0].upper()
            if server.paused_until and (server.pauses_reads or self._may_write(words)):
                server.held[self] = None
                return
            reply = self.receive(self._backlog.popleft())
            if reply is not NO_REPLY_YET:
                self.on_reply(reply)
            server.answer_blocked()

    def row(self) -> ClientRow:
        now, queued = self.server.keyspace.now, self.transaction
        channels, patterns, shards = self.server.channels.counts(self.deliver)
        flags = {
            "P": self._is_subscribed,
            "x": queued is not None,
            "b": self.blocked is not None or self in self.server.held,
            "d": self.watch_list.has_changed,
            "e": self.is_never_evicted,
        }
        return ClientRow(
            id=self.number,
            name=self.name,
            age=(now - self._connected_at) // 1000,
            idle=(now - self._last_heard_at) // 1000,
            flags="".join([letter for letter in flags if flags[letter]]) or "N",
            db=self.database,
            sub=channels,
            psub=patterns,
            ssub=shards,
            multi=-1 if queued is None else len(queued),
            cmd=self._last_command.lower(),
            user="default",
            resp=self.protocol,
        )

    @property
    def _is_subscribed(self) -> bool:
        return self.deliver in self.server.channels.subscribers

    def deliver(self, reply: Reply) -> None:
        """Passes on a published message. Channels know the peer by this method."""
        self.on_reply(reply)

    def end_wait(self, reply: Reply) -> None:
        """Ends the blocking read with this reply."""
        self._unblock()
        self.on_reply(reply)
        if self._backlog:
            self.server.serve(self)

    def _unblock(self) -> None:
        if self.blocked is not None:
            self.server.unblock(self, self.blocked)
            self.blocked = None
            self.on_unblock()

    def _may_write(self, words: list[str]) -> bool:
        if words[0] == "EXEC":
            return any(map(self._may_write, self.transaction or ()))
        try:
            return words[0] in _HELD_LIKE_WRITES or bool(spec_of(words).event_class)
        except RedisError:
            return False
