"""A Redis server with no I/O and no clock: commands go in, and replies come out.

Commands and replies are raw strings (see `raw.py`). An error is a reply like any other.
"""

from collections import deque
from collections.abc import Callable
from itertools import count

from flowsim.store.base import OK, USER_SCRIPT, RedisError, Reply, Script, Status
from flowsim.store.blocking_reads import (
    MAY_BLOCK,
    BlockingRead,
    blocking_read,
    timeout_in_milliseconds,
)
from flowsim.store.catalog import (
    ABORTED,
    DEMOTED,
    OOM,
    READONLY,
    VERSION,
    CommandSpec,
    is_denied,
    refusal,
    spec_of,
    wrong_arity,
)
from flowsim.store.client_commands import ClientRow, chosen_to_kill, client_list
from flowsim.store.commands.keys import TYPE
from flowsim.store.commands.scans import is_compact, shuffled
from flowsim.store.commands.streams import Stream
from flowsim.store.keyspace import DATABASES, SYNTAX_ERROR, integer
from flowsim.store.lua import digest
from flowsim.store.memory import MemoryEngine
from flowsim.store.notifier import Notifier, WatchedKeys
from flowsim.store.pubsub import SUBSCRIBING, Channels
from flowsim.store.resp import for_resp3
from flowsim.store.settings import Settings

_SCRIPT_CALLS = frozenset(["EVAL", "EVALSHA", "EVAL_RO", "EVALSHA_RO"])
_NEVER_QUEUED = frozenset(["DISCARD", "EXEC", "MULTI", "QUIT", "RESET", "WATCH"])
_WHILE_SUBSCRIBED = SUBSCRIBING | {"PING", "QUIT", "RESET"}  # in RESP2
_HELD_LIKE_WRITES = frozenset(["EVAL", "EVALSHA", "PFCOUNT", "PUBLISH", "SPUBLISH"])  # in a pause
_END_A_TRANSACTION = frozenset(["DISCARD", "EXEC", "QUIT", "RESET"])
_NO_REPLY_YET = object()


class Server:
    def __init__(self, engine: MemoryEngine) -> None:
        self.engine = engine
        self.keyspace = engine.keyspace
        self.channels = Channels()
        self.notifier = Notifier(engine, self.channels)
        self.settings = Settings(engine, self.notifier)
        self.sessions: dict[int, Session] = {}
        self.scripts: dict[str, Script] = {}  # by digest
        # Names a script, given its digest and its source.
        self.describe_script: Callable[[str, str], Script] = _unnamed_script
        # Called when a blocked client could go on after a write that came through no session.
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
        self.held: dict[Session, None] = {}  # the sessions that the pause holds, longest held first
        self.home_database = 0  # the one that is selected between commands
        self.numbers = count(1)
        self._blocked: dict[str, dict[Session, None]] = {}  # longest blocked first
        self._ready: dict[tuple[int, str], None] = {}  # keys, each with its database
        self._runnable: deque[Session] = deque()  # those with commands to work off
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

    def connect(self, on_reply: Callable[[Reply], None]) -> "Session":
        """`on_reply` gets each reply and each published message in order, now or later."""
        session = Session(self, on_reply)
        self.sessions[session.number] = session
        return session

    def close(self) -> None:
        for session in list(self.sessions.values()):
            session.close()
        self.engine.raw.of_the_server, self.engine.raw.observer = {}, None

    def serve(self, session: "Session | None") -> None:
        """Runs a session's commands, and then those of each session that they have unblocked."""
        if session is not None:
            self._runnable.append(session)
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
            for session in list(self._blocked.get(key, ())):
                if session.database == database:
                    session.retry(key)
                if key not in data and not was_deleted:
                    break

    def block(self, session: "Session", read: BlockingRead) -> None:
        for key in read.retries:
            self._blocked.setdefault(key, {})[session] = None
            self.keyspace.awaited[key] = self._note_ready

    def unblock(self, session: "Session", read: BlockingRead) -> None:
        for key in read.retries:
            del self._blocked[key][session]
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
        for session in list(self.sessions.values()):
            if session.replica_scripts is None:
                session.replica_scripts = self.scripts
            if session.blocked is not None:
                session.close()
                session.on_reply(RedisError(DEMOTED))
                session.on_kill()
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
        return [session.row() for session in self.sessions.values()]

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
        blocked = sum(session.blocked is not None for session in self.sessions.values())
        return self.settings.info(len(self.sessions), blocked, self.is_on_replica, sections)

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


class Session:
    """The server's side of one connection. A method such as `_client_kill` is that command."""

    def __init__(self, server: Server, on_reply: Callable[[Reply], None]) -> None:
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
        # Called when the server has closed this session, as for another client's CLIENT KILL.
        self.on_kill: Callable[[], None] = lambda: None
        # Called after each command or script that may touch keys, in a transaction too.
        self.on_command: Callable[[Script | None, list[str], Reply], None] = (
            lambda script, words, reply: None
        )
        # Called with OOM or READONLY, and the command or script that got it.
        self.on_denial: Callable[[str, Script | None, list[str]], None] = (
            lambda error, script, words: None
        )
        self._server = server
        self._denial = ""  # the error that the server has for writes during this command
        self._backlog: deque[list[str]] = deque()  # what waits behind a blocking read or a pause
        self._transaction: list[list[str]] | None = None
        self._is_doomed = False  # a command was refused as it was queued
        self._watch_list = WatchedKeys()
        self._connected_at = self._last_heard_at = server.keyspace.now
        self._last_command = "NULL"
        self._is_never_evicted = False

    def send(self, *commands: list[str]) -> None:
        """Sends commands at once, as a pipeline does."""
        self._backlog.extend(commands)
        self._last_heard_at = self._server.keyspace.now
        self._server.serve(self)

    def time_out(self) -> None:
        if self.blocked is not None:
            self.end_wait(0 if self.blocked.attempt[0] == "WAIT" else None)

    def retry(self, key: str) -> None:
        """Tries the blocking read again, on a key that has changed."""
        if (read := self.blocked) is None:
            return
        self._server.keyspace.select(self.database)
        if TYPE(self._server.keyspace, key) == read.key_type:
            if (reply := self._reply_to(self._run, read.retries[key])) is not None:
                self.end_wait(reply)
        elif read.attempt[0] == "XREADGROUP":
            self.end_wait(RedisError("UNBLOCKED the stream key no longer exists"))

    def close(self) -> None:
        self._unblock()
        self._backlog.clear()
        self._server.channels.leave(self._deliver)
        self._server.notifier.unwatch(self._watch_list)
        self._server.held.pop(self, None)
        self._server.sessions.pop(self.number, None)
        self.is_closed = True

    def work_off(self) -> None:
        """Runs the commands that have arrived, until one has to wait."""
        server = self._server
        while self._backlog and self.blocked is None and not self.is_closed:
            words = self._backlog[0]
            words[0] = words[0].upper()
            if server.paused_until and (server.pauses_reads or self._may_write(words)):
                server.held[self] = None
                return
            reply = self._reply_to(self._receive, self._backlog.popleft())
            if reply is not _NO_REPLY_YET:
                self.on_reply(reply)
            server.answer_blocked()

    def row(self) -> ClientRow:
        now, queued = self._server.keyspace.now, self._transaction
        channels, patterns, shards = self._server.channels.counts(self._deliver)
        flags = {
            "P": self._is_subscribed,
            "x": queued is not None,
            "b": self.blocked is not None or self in self._server.held,
            "d": self._watch_list.has_changed,
            "e": self._is_never_evicted,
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
    def _scripts(self) -> dict[str, Script]:
        return self._server.scripts if self.replica_scripts is None else self.replica_scripts

    @property
    def _is_subscribed(self) -> bool:
        return self._deliver in self._server.channels.subscribers

    def _deliver(self, reply: Reply) -> None:
        """Passes on a published message. Channels know the session by this method."""
        self.on_reply(reply)

    def end_wait(self, reply: Reply) -> None:
        """Ends the blocking read with this reply."""
        self._unblock()
        self.on_reply(reply)
        if self._backlog:
            self._server.serve(self)

    def _unblock(self) -> None:
        if self.blocked is not None:
            self._server.unblock(self, self.blocked)
            self.blocked = None
            self.on_unblock()

    def _may_write(self, words: list[str]) -> bool:
        if words[0] == "EXEC":
            return any(map(self._may_write, self._transaction or ()))
        try:
            return words[0] in _HELD_LIKE_WRITES or bool(spec_of(words).event_class)
        except RedisError:
            return False

    def _reply_to(self, handle: Callable[[list[str]], Reply], words: list[str]) -> Reply:
        if self._server.keyspace.selected != self.database:
            self._server.keyspace.select(self.database)
        try:
            return handle(words)
        except RedisError as error:
            return error.with_traceback(None)

    def _receive(self, words: list[str]) -> Reply:
        try:
            spec = spec_of(words)
        except RedisError:
            self._is_doomed = self._transaction is not None
            raise
        name = self._last_command = spec.name
        self._admit(spec, words)
        is_subscribed = bool(self._server.channels.subscribers) and self._is_subscribed
        if is_subscribed and self.protocol == 2 and name not in _WHILE_SUBSCRIBED:
            raise RedisError(
                f"ERR Can't execute '{name.lower()}': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE /"
                " PING / QUIT / RESET are allowed in this context"
            )
        if self._transaction is not None and name not in _NEVER_QUEUED:
            self._transaction.append(words)
            return Status("QUEUED")
        if name in SUBSCRIBING:
            for confirmation in self._server.channels.change(self._deliver, name, words[1:]):
                self.on_reply(confirmation)
            return _NO_REPLY_YET
        read = blocking_read(words, self._newest_id) if name in MAY_BLOCK else None
        if read is None:
            return self._execute(spec, words)
        if name != "WAIT" and (reply := self._run(read.attempt)) is not None:
            return reply
        self.blocked = read
        self._server.block(self, read)
        self.on_block(read)
        return _NO_REPLY_YET

    def _admit(self, spec: CommandSpec, words: list[str]) -> None:
        """Raises the error with which a replica, or a server that is full, meets this command."""
        server = self._server
        server.is_on_replica = self.replica_scripts is not None
        is_full = server.engine.raw.memory is not None and server.make_room()
        denial = self._denial = READONLY if server.is_on_replica else OOM if is_full else ""
        if not denial:
            return
        queued = self._transaction
        if queued is not None and spec.name == "EXEC":
            if any(is_denied(spec_of(each), denial) for each in queued):
                self._discard()
                self.on_denial(denial, None, words)
                raise RedisError(f"EXECABORT Transaction discarded because of: {denial}")
            return
        # Queueing a command takes memory, whatever the command is.
        takes_memory = denial == OOM and queued is not None and spec.name not in _END_A_TRANSACTION
        if takes_memory or is_denied(spec, denial):
            self._is_doomed = queued is not None
            self.on_denial(denial, self._script_called_by(words), words)
            raise RedisError(denial)

    def _script_called_by(self, words: list[str]) -> Script | None:
        if words[0] not in _SCRIPT_CALLS:
            return None
        name = words[1].lower() if "SHA" in words[0] else digest(words[1])
        return self._server.describe_script(name, "")

    def _execute_queued(self, words: list[str]) -> Reply:
        """Runs a command of a transaction, where nothing blocks."""
        if words[0] in SUBSCRIBING:
            raise refusal(f"{words[0]} inside MULTI")
        read = blocking_read(words, self._newest_id) if words[0] in MAY_BLOCK else None
        return self._execute(spec_of(words), words if read is None else read.attempt)

    def _execute(self, spec: CommandSpec, words: list[str]) -> Reply:
        if not spec.is_of_the_server:
            return self._run(words)
        if spec.name in _SCRIPT_CALLS:
            return self._evaluate(words)
        if spec.name == "PING" and len(words) < 3 and self.protocol == 2 and self._is_subscribed:
            return ["pong", "".join(words[1:])]
        if (answer := self._server.engine.raw.of_the_server.get(words[0])) is not None:
            return answer(*words[1:])
        method = getattr(self, "_" + spec.name.lower().replace("|", "_").replace("-", "_"))
        return method(*words[2 if "|" in spec.name else 1 :])

    def _run(self, words: list[str]) -> Reply:
        reply = self._server.engine.run(words, self.protocol, self._reshape)
        self.on_command(None, words, reply)
        return reply

    def _reshape(self, words: list[str], reply: Reply) -> Reply:
        keyspace = self._server.keyspace
        if words[0] == "HGETALL" and reply:
            fields = keyspace.data[words[1]]
            names = fields if is_compact(fields) else shuffled(keyspace.seed, fields)
            reply = [part for name in names for part in (name, fields[name])]
        return for_resp3(words, reply) if self.protocol == 3 else reply

    def _newest_id(self, key: str) -> str:
        if isinstance(stream := self._server.keyspace.data.get(key, Stream()), Stream):
            return stream.last_id
        facts = self._server.engine.raw.run(["XINFO", "STREAM", key], protocol=3)
        return str(facts["last-generated-id"])

    def _as_map(self, facts: Reply) -> Reply:
        return facts if self.protocol == 3 else [part for pair in facts.items() for part in pair]

    # Scripts

    def _evaluate(self, words: list[str]) -> Reply:
        server, key_count = self._server, integer(words[2])
        if not 0 <= key_count <= len(words) - 3:
            problem = "negative" if key_count < 0 else "greater than number of args"
            raise RedisError(f"ERR Number of keys can't be {problem}")
        scripts = self._scripts
        script = scripts.get(
            words[1].lower() if "SHA" in words[0] else server.load(words[1], scripts)
        )
        if script is None:
            raise RedisError("NOSCRIPT No matching script. Please use EVAL.")
        reply = server.engine.evaluate(script, words[2:], words[0].endswith("_RO"), self._denial)
        if self._denial and isinstance(reply, RedisError) and str(reply) == self._denial:
            self.on_denial(self._denial, script, words)
        self.on_command(script, words, reply)
        return reply

    def _script_load(self, source: str) -> Reply:
        return self._server.load(source, self._scripts)

    def _script_exists(self, *digests: str) -> Reply:
        return [int(name.lower() in self._scripts) for name in digests]

    def _script_flush(self, *mode: str) -> Reply:
        if " ".join(mode).upper() not in ("", "SYNC", "ASYNC"):
            raise RedisError("ERR SCRIPT FLUSH only support SYNC|ASYNC option")
        self._scripts.clear()
        return OK

    def _script_kill(self) -> Reply:
        raise RedisError("NOTBUSY No scripts in execution right now.")

    # Transactions

    def _multi(self) -> Reply:
        if self._transaction is not None:
            raise RedisError("ERR MULTI calls can not be nested")
        self._transaction = []
        return OK

    def _exec(self) -> Reply:
        queued, is_doomed = self._transaction, self._is_doomed
        if queued is None:
            raise RedisError("ERR EXEC without MULTI")
        has_changed = self._watch_list.has_changed
        self._discard()
        if is_doomed:
            raise RedisError(ABORTED)
        if has_changed:
            return None
        return [self._reply_to(self._execute_queued, each) for each in queued]

    def _discard(self) -> Reply:
        if self._transaction is None:
            raise RedisError("ERR DISCARD without MULTI")
        self._transaction, self._is_doomed = None, False
        return self._unwatch()

    def _watch(self, *keys: str) -> Reply:
        if self._transaction is not None:
            raise RedisError("ERR WATCH inside MULTI is not allowed")
        self._server.notifier.watch(self._watch_list, self.database, keys)
        return OK

    def _unwatch(self) -> Reply:
        self._server.notifier.unwatch(self._watch_list)
        return OK

    # This connection

    def _auth(self, *_credentials: str) -> Reply:
        """Accepts any password, since the application's is meant for its real server."""
        return OK

    def _hello(self, *args: str) -> Reply:
        protocol = self.protocol
        if args:
            protocol = integer(args[0], "ERR Protocol version is not an integer or out of range")
        if protocol not in (2, 3):
            raise RedisError("NOPROTO unsupported protocol version")
        options = args[1:]
        while options:
            length = {"AUTH": 3, "SETNAME": 2}.get(options[0].upper())
            if length is None or len(options) < length:
                raise RedisError(f"ERR Syntax error in HELLO option '{options[0]}'")
            if options[0].upper() == "SETNAME":
                self._client_setname(options[1])
            options = options[length:]
        self.protocol = protocol
        facts = {"server": "redis", "version": VERSION, "proto": protocol, "id": self.number}
        role = "master" if self.replica_scripts is None else "replica"
        return self._as_map(facts | {"mode": "standalone", "role": role, "modules": []})

    def _quit(self, *_ignored: str) -> Reply:
        self.close()
        return OK

    def _reset(self) -> Reply:
        self._server.channels.leave(self._deliver)
        self._transaction, self._is_doomed = None, False
        self.name, self.database, self.protocol = "", 0, 2
        self._unwatch()
        return Status("RESET")

    def _select(self, database: str) -> Reply:
        if not 0 <= integer(database) < DATABASES:
            raise RedisError("ERR DB index is out of range")
        self.database = int(database)
        return OK

    def _client_id(self) -> Reply:
        return self.number

    def _client_getname(self) -> Reply:
        return self.name or None

    def _client_setname(self, name: str) -> Reply:
        if not all("!" <= character <= "~" for character in name):
            problem = "Client names cannot contain spaces, newlines or special characters."
            raise RedisError(f"ERR {problem}")
        self.name = name
        return OK

    def _client_no_evict(self, switch: str) -> Reply:
        if switch.upper() not in ("ON", "OFF"):
            raise RedisError(SYNTAX_ERROR)
        self._is_never_evicted = switch.upper() == "ON"
        return OK

    def _client_info(self) -> Reply:
        return client_list([self.row()])

    # Other connections, and the server

    def _client_list(self, *filters: str) -> Reply:
        return client_list(self._server.rows(), filters)

    def _client_kill(self, *filters: str) -> Reply:
        is_by_address = len(filters) == 1  # the older form
        if is_by_address:
            filters = ("ADDR", filters[0], "SKIPME", "no")
        numbers = chosen_to_kill(self._server.rows(), filters, self.number)
        for session in [self._server.sessions[number] for number in numbers]:
            session.close()
            if session is not self:
                session.on_kill()
        if is_by_address and not numbers:
            raise RedisError("ERR No such client")
        return OK if is_by_address else len(numbers)

    def _client_unblock(self, number: str, *how: str) -> Reply:
        reason = " ".join(how).upper()
        if reason not in ("", "TIMEOUT", "ERROR"):
            raise RedisError("ERR CLIENT UNBLOCK reason should be TIMEOUT or ERROR")
        session = self._server.sessions.get(integer(number))
        if session is None or session.blocked is None:
            return 0
        if reason == "ERROR":
            session.end_wait(RedisError("UNBLOCKED client unblocked via CLIENT UNBLOCK"))
        else:
            session.time_out()
        return 1

    def _client_pause(self, milliseconds: str, *what: str) -> Reply:
        mode = " ".join(what).upper()
        if mode not in ("", "ALL", "WRITE"):
            raise RedisError("ERR CLIENT PAUSE mode must be WRITE or ALL")
        self._server.pause(timeout_in_milliseconds(milliseconds), mode != "WRITE")
        return OK

    def _client_unpause(self) -> Reply:
        self._server.unpause()
        return OK

    def _config_get(self, *names: str) -> Reply:
        return self._as_map(self._server.settings.get(names))

    def _config_set(self, *words: str) -> Reply:
        return self._server.settings.set(words)

    def _role(self) -> Reply:
        if self.replica_scripts is not None:
            return ["slave", "127.0.0.1", 6379, "connected", 0]  # the address is only shown
        return ["master", 0, []]
