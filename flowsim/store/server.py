"""A Redis server with no I/O and no clock: commands go in, and replies come out.

Commands and replies are raw strings (see `raw.py`). An error is a reply like any other.
"""

from collections import deque
from collections.abc import Callable, Sequence
from copy import deepcopy
from itertools import count
from typing import Any

from flowsim.store.base import OK, USER_SCRIPT, RedisError, Reply, Script, Status
from flowsim.store.blocking import MAY_BLOCK, BlockingRead, blocking_read
from flowsim.store.commands import COMMANDS
from flowsim.store.commands.scans import is_compact, shuffled
from flowsim.store.commands.streams import Stream
from flowsim.store.keyspace import integer
from flowsim.store.lua import digest
from flowsim.store.memory import MemoryEngine
from flowsim.store.pubsub import SUBSCRIBING, Channels
from flowsim.store.resp import for_resp3

VERSION = "7.0.15"

_DATABASES = 16
_INFO = (
    *("# Server", f"redis_version:{VERSION}", "redis_mode:standalone", "# Memory"),
    *("maxmemory:0", "maxmemory_policy:noeviction", "# Persistence", "loading:0"),
    *("# Replication", "role:master", "# Cluster", "cluster_enabled:0", ""),
)
_SCRIPT_CALLS = frozenset(["EVAL", "EVALSHA", "EVAL_RO", "EVALSHA_RO"])
# The commands that are about the connection and not the keys, with their arity.
_ABOUT_THE_SESSION = {
    **{"AUTH": -2, "CLIENT": -2, "HELLO": -1, "INFO": -1, "PING": -1, "QUIT": -1, "SCRIPT": -2},
    **{"SELECT": 2, "UNWATCH": 1, "WATCH": -2, "MULTI": 1, "EXEC": 1, "DISCARD": 1},
    **dict.fromkeys(_SCRIPT_CALLS, -3),
    **{name: -1 if "UN" in name else -2 for name in SUBSCRIBING},
}
_ARITY = {name: spec.arity for name, spec in COMMANDS.items()} | _ABOUT_THE_SESSION
_NEVER_QUEUED = frozenset(["DISCARD", "EXEC", "MULTI", "QUIT", "WATCH"])
_NO_REPLY_YET = object()

OnCommand = Callable[[Script | None, list[str], Reply], None]


class Server:
    def __init__(self, engine: MemoryEngine) -> None:
        self.engine = engine
        self.keyspace = engine.keyspace
        self.channels = Channels()
        self.sessions: dict[int, Session] = {}
        self.scripts: dict[str, Script] = {}  # by digest
        # Names a script, given its digest and its source.
        self.describe_script: Callable[[str, str], Script] = _unnamed_script
        # Called when a blocked client could go on after a write that came through no session.
        # Whoever sets it must call `serve_blocked` soon.
        self.on_ready: Callable[[], None] = lambda: None
        self.home_database = 0  # the one that is selected between commands
        self.numbers = count(1)
        self._blocked: dict[str, dict[Session, None]] = {}  # longest blocked first
        self._ready: dict[str, None] = {}
        self._is_serving = False
        engine.raw.publish = self.channels.publish

    def connect(self, on_reply: Callable[[Reply], None]) -> "Session":
        """`on_reply` gets each reply and each published message in order, now or later."""
        session = Session(self, on_reply)
        self.sessions[session.number] = session
        return session

    def close(self) -> None:
        for session in list(self.sessions.values()):
            session.close()
        self.engine.raw.publish = Channels().publish

    def serve(self, work: Callable[[], None]) -> None:
        """Let one session work, and then those whose blocking reads it has satisfied."""
        if self._is_serving:
            work()
            return
        self._is_serving = True
        try:
            work()
            while self._ready:
                del self._ready[key := next(iter(self._ready))]
                for session in list(self._blocked.get(key, ())):
                    if not session.retry() and key not in self.keyspace.data:
                        break
        finally:
            self._is_serving = False
            if self.keyspace.selected != self.home_database:
                self.keyspace.select(self.home_database)

    def serve_blocked(self) -> None:
        self.serve(lambda: None)

    def block(self, session: "Session", keys: Sequence[str]) -> None:
        for key in keys:
            self._blocked.setdefault(key, {})[session] = None
            self.keyspace.awaited[key] = self._note_ready

    def unblock(self, session: "Session", keys: Sequence[str]) -> None:
        for key in keys:
            self._blocked.get(key, {}).pop(session, None)
            if not self._blocked.get(key, True):
                del self._blocked[key], self.keyspace.awaited[key]

    def load(self, source: str) -> str:
        if (name := digest(source)) not in self.scripts:
            script = self.describe_script(name, source)
            self.engine.compile(script)
            self.scripts[name] = script
        return name

    def _note_ready(self, key: str) -> None:
        if not self._ready and not self._is_serving:
            self.on_ready()
        self._ready[key] = None


def _unnamed_script(_digest: str, source: str) -> Script:
    return Script(USER_SCRIPT, source, recursive=True)


class Session:
    """The server's side of one connection."""

    def __init__(self, server: Server, on_reply: Callable[[Reply], None]) -> None:
        self.number = next(server.numbers)
        self.name = ""
        self.database = 0
        self.protocol = 2
        self.is_closed = False  # by the client, or by QUIT once that has been answered
        self.blocked: BlockingRead | None = None
        # Called when `blocked` is set. Whoever sets it calls `time_out` when the time is up.
        self.on_block: Callable[[BlockingRead], None] = lambda read: None
        self.on_unblock: Callable[[], None] = lambda: None
        # Called after each command or script that may touch keys, in a transaction too.
        self.on_command: Callable[[Script | None, list[str], Reply], None] = (
            lambda script, words, reply: None
        )
        self._server = server
        self.on_reply = on_reply
        self._backlog: deque[list[str]] = deque()  # what waits behind a blocking read
        self._transaction: list[list[str]] | None = None
        self._is_doomed = False  # a command was refused as it was queued
        self._watched: dict[tuple[int, str], object] = {}

    def send(self, *commands: list[str]) -> None:
        """Send commands at once, as a pipeline does."""
        self._backlog.extend(commands)
        self._server.serve(self._work_off)

    def time_out(self) -> None:
        if self.blocked is not None:
            self._server.serve(lambda: self._go_on(None))

    def retry(self) -> bool:
        """Try the blocking read again, and say whether it has ended."""
        if self.blocked is None:
            return True
        if (reply := self._reply_to(self._run, self.blocked.attempt)) is not None:
            self._go_on(reply)
        return reply is not None

    def close(self) -> None:
        self._unblock()
        self._backlog.clear()
        self._server.channels.leave(self._on_reply)
        self._server.sessions.pop(self.number, None)
        self.is_closed = True

    def _on_reply(self, reply: Reply) -> None:
        self.on_reply(reply)

    def _go_on(self, reply: Reply) -> None:
        self._unblock()
        self._on_reply(reply)
        self._work_off()

    def _unblock(self) -> None:
        if self.blocked is not None:
            self._server.unblock(self, self.blocked.keys)
            self.blocked = None
            self.on_unblock()

    def _work_off(self) -> None:
        while self._backlog and self.blocked is None and not self.is_closed:
            words = self._backlog.popleft()
            words[0] = words[0].upper()
            if (reply := self._reply_to(self._receive, words)) is not _NO_REPLY_YET:
                self._on_reply(reply)

    def _reply_to(self, handle: Callable[[list[str]], Reply], words: list[str]) -> Reply:
        if self._server.keyspace.selected != self.database:
            self._server.keyspace.select(self.database)
        try:
            return handle(words)
        except RedisError as error:
            return error.with_traceback(None)

    def _receive(self, words: list[str]) -> Reply:
        name, arity = words[0], _ARITY.get(words[0], 0)
        try:
            if len(words) != arity if arity > 0 else len(words) < -arity:
                raise RedisError(f"ERR wrong number of arguments for '{name.lower()}' command")
            if self._transaction is not None and name not in _NEVER_QUEUED:
                if not arity:
                    self._server.engine.raw.fallback.check(words)
                self._transaction.append(words)
                return Status("QUEUED")
        except RedisError:
            self._is_doomed = self._transaction is not None
            raise
        read = blocking_read(words, self._newest_id) if name in MAY_BLOCK else None
        if read is None:
            return self._execute(words)
        if (reply := self._run(read.attempt)) is not None:
            return reply
        self.blocked = read
        self._server.block(self, read.keys)
        self.on_block(read)
        return _NO_REPLY_YET

    def _execute(self, words: list[str]) -> Reply:
        name = words[0]
        if name in _SCRIPT_CALLS:
            return self._evaluate(words)
        if name in SUBSCRIBING:
            self._server.channels.change(self._on_reply, name, words[1:])
            return _NO_REPLY_YET
        if name in _ABOUT_THE_SESSION:
            return getattr(self, f"_{name.lower()}")(*words[1:])
        read = blocking_read(words, self._newest_id) if name in MAY_BLOCK else None
        return self._run(words if read is None else read.attempt)  # a transaction never blocks

    def _run(self, words: list[str]) -> Reply:
        engine = self._server.engine
        reply = engine.raw.run(words, self.protocol, self._reshape)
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
        newest = self._server.engine.raw.run(["XREVRANGE", key, "+", "-", "COUNT", "1"])
        return str(newest[0][0]) if newest else "0-0"

    # Scripts

    def _evaluate(self, words: list[str]) -> Reply:
        server, key_count = self._server, integer(words[2])
        if not 0 <= key_count <= len(words) - 3:
            problem = "negative" if key_count < 0 else "greater than number of args"
            raise RedisError(f"ERR Number of keys can't be {problem}")
        script = server.scripts.get(
            words[1].lower() if "SHA" in words[0] else server.load(words[1])
        )
        if script is None:
            raise RedisError("NOSCRIPT No matching script. Please use EVAL.")
        reply = server.engine.evaluate(script, words[2:])
        self.on_command(script, words, reply)
        return reply

    def _script(self, action: str, *args: str) -> Reply:
        match action.upper(), args:
            case "LOAD", [source]:
                return self._server.load(source)
            case "EXISTS", [_, *_]:
                return [int(name.lower() in self._server.scripts) for name in args]
            case "FLUSH", _:
                self._server.scripts.clear()
                return OK
        raise RedisError(f"ERR unknown subcommand '{action}'. Try SCRIPT HELP.")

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
        has_changed = any(self._state_of(*place) != seen for place, seen in self._watched.items())
        self._discard()
        if is_doomed:
            raise RedisError("EXECABORT Transaction discarded because of previous errors.")
        return None if has_changed else [self._reply_to(self._execute, each) for each in queued]

    def _discard(self) -> Reply:
        if self._transaction is None:
            raise RedisError("ERR DISCARD without MULTI")
        self._transaction, self._is_doomed = None, False
        return self._unwatch()

    def _watch(self, *keys: str) -> Reply:
        """A key counts as changed if it differs at EXEC, so rewriting the same value does not."""
        if self._transaction is not None:
            raise RedisError("ERR WATCH inside MULTI is not allowed")
        for place in ((self.database, key) for key in keys):
            self._watched.setdefault(place, deepcopy(self._state_of(*place)))
        return OK

    def _unwatch(self) -> Reply:
        self._watched.clear()
        return OK

    def _state_of(self, database: int, key: str) -> object:
        data, deadlines = self._server.keyspace.databases[database]
        value: Any = data.get(key)
        return value.contents() if hasattr(value, "contents") else value, deadlines.get(key)

    # The connection

    def _auth(self, *_credentials: str) -> Reply:
        return OK

    def _hello(self, protocol: str = "", *options: str) -> Reply:
        if protocol not in ("", "2", "3"):
            raise RedisError("NOPROTO unsupported protocol version")
        self.protocol = int(protocol or self.protocol)
        if len(options) > 1 and options[-2].upper() == "SETNAME":
            self.name = options[-1]
        facts = {"server": "redis", "version": VERSION, "proto": self.protocol, "id": self.number}
        facts |= {"mode": "standalone", "role": "master", "modules": []}
        return facts if self.protocol == 3 else [part for pair in facts.items() for part in pair]

    def _client(self, action: str, *args: str) -> Reply:
        match action.upper(), args:
            case "SETNAME", [name]:
                self.name = name
                return OK
            case "GETNAME", []:
                return self.name or None
            case "ID", []:
                return self.number
            case "LIST", _:
                return "".join(
                    f"id={each.number} addr=127.0.0.1:{each.number} name={each.name} age=0 idle=0"
                    f" flags={'b' if each.blocked else 'N'} db={each.database}\n"
                    for each in self._server.sessions.values()
                )
            case "SETINFO" | "NO-EVICT", _:
                return OK
        raise RedisError(f"ERR unknown subcommand '{action}'. Try CLIENT HELP.")

    def _info(self, *_sections: str) -> Reply:
        return "\r\n".join(_INFO)

    def _ping(self, message: str | None = None, *_more: str) -> Reply:
        if self.protocol == 2 and self._server.channels.has(self._on_reply):
            return ["pong", message or ""]
        return Status("PONG") if message is None else message

    def _quit(self, *_ignored: str) -> Reply:
        self.close()
        return OK

    def _select(self, database: str) -> Reply:
        if not 0 <= integer(database) < _DATABASES:
            raise RedisError("ERR DB index is out of range")
        self.database = int(database)
        return OK
