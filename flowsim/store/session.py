"""What a connection's commands do: those on keys, scripts, transactions and subscriptions."""

from collections.abc import Callable

from flowsim.store.admin_commands import ADMIN_COMMANDS
from flowsim.store.base import OK, RedisError, Reply, Script, Status
from flowsim.store.blocking_reads import MAY_BLOCK, blocking_read
from flowsim.store.catalog import ABORTED, OOM, READONLY, CommandSpec, is_denied, refusal, spec_of
from flowsim.store.commands.keys import TYPE
from flowsim.store.commands.scans import is_compact, shuffled
from flowsim.store.commands.streams import Stream
from flowsim.store.keyspace import integer
from flowsim.store.lua import digest
from flowsim.store.pubsub import SUBSCRIBING
from flowsim.store.resp import for_resp3
from flowsim.store.server import NO_REPLY_YET, Peer, Server

_SCRIPT_CALLS = frozenset(["EVAL", "EVALSHA", "EVAL_RO", "EVALSHA_RO"])
_NEVER_QUEUED = frozenset(["DISCARD", "EXEC", "MULTI", "QUIT", "RESET", "WATCH"])
_WHILE_SUBSCRIBED = SUBSCRIBING | {"PING", "QUIT", "RESET"}  # in RESP2
_END_A_TRANSACTION = frozenset(["DISCARD", "EXEC", "QUIT", "RESET"])


class Session(Peer):
    """One connection to a Server. A method such as `_script_load` is that command."""

    def __init__(self, server: Server, on_reply: Callable[[Reply], None]) -> None:
        super().__init__(server, on_reply)
        # Called after each command or script that may touch keys, in a transaction too.
        self.on_command: Callable[[Script | None, list[str], Reply], None] = (
            lambda script, words, reply: None
        )
        # Called with OOM or READONLY, and the command or script that got it.
        self.on_denial: Callable[[str, Script | None, list[str]], None] = (
            lambda error, script, words: None
        )
        self._denial = ""  # the error that the server has for writes during this command

    def receive(self, words: list[str]) -> Reply:
        return self._reply_to(self._dispatch, words)

    def retry(self, key: str) -> None:
        if (read := self.blocked) is None:
            return
        self.server.keyspace.select(self.database)
        if TYPE(self.server.keyspace, key) == read.key_type:
            if (reply := self._reply_to(self._run, read.retries[key])) is not None:
                self.end_wait(reply)
        elif read.attempt[0] == "XREADGROUP":
            self.end_wait(RedisError("UNBLOCKED the stream key no longer exists"))

    @property
    def _scripts(self) -> dict[str, Script]:
        return self.server.scripts if self.replica_scripts is None else self.replica_scripts

    def _reply_to(self, handle: Callable[[list[str]], Reply], words: list[str]) -> Reply:
        if self.server.keyspace.selected != self.database:
            self.server.keyspace.select(self.database)
        try:
            return handle(words)
        except RedisError as error:
            return error.with_traceback(None)

    def _dispatch(self, words: list[str]) -> Reply:
        try:
            spec = spec_of(words)
        except RedisError:
            self.is_doomed = self.transaction is not None
            raise
        name = self._last_command = spec.name
        self._admit(spec, words)
        is_subscribed = bool(self.server.channels.subscribers) and self._is_subscribed
        if is_subscribed and self.protocol == 2 and name not in _WHILE_SUBSCRIBED:
            raise RedisError(
                f"ERR Can't execute '{name.lower()}': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE /"
                " PING / QUIT / RESET are allowed in this context"
            )
        if self.transaction is not None and name not in _NEVER_QUEUED:
            self.transaction.append(words)
            return Status("QUEUED")
        if name in SUBSCRIBING:
            for confirmation in self.server.channels.change(self.deliver, name, words[1:]):
                self.on_reply(confirmation)
            return NO_REPLY_YET
        read = blocking_read(words, self._newest_id) if name in MAY_BLOCK else None
        if read is None:
            return self._execute(spec, words)
        if name != "WAIT" and (reply := self._run(read.attempt)) is not None:
            return reply
        self.blocked = read
        self.server.block(self, read)
        self.on_block(read)
        return NO_REPLY_YET

    def _admit(self, spec: CommandSpec, words: list[str]) -> None:
        """Raises the error with which a replica, or a server that is full, meets this command."""
        server = self.server
        server.is_on_replica = self.replica_scripts is not None
        is_full = server.engine.raw.memory is not None and server.make_room()
        denial = self._denial = READONLY if server.is_on_replica else OOM if is_full else ""
        if not denial:
            return
        queued = self.transaction
        if queued is not None and spec.name == "EXEC":
            if any(is_denied(spec_of(each), denial) for each in queued):
                self._discard()
                self.on_denial(denial, None, words)
                raise RedisError(f"EXECABORT Transaction discarded because of: {denial}")
            return
        # Queueing a command takes memory, whatever the command is.
        takes_memory = denial == OOM and queued is not None and spec.name not in _END_A_TRANSACTION
        if takes_memory or is_denied(spec, denial):
            self.is_doomed = queued is not None
            self.on_denial(denial, self._script_called_by(words), words)
            raise RedisError(denial)

    def _script_called_by(self, words: list[str]) -> Script | None:
        if words[0] not in _SCRIPT_CALLS:
            return None
        name = words[1].lower() if "SHA" in words[0] else digest(words[1])
        return self.server.describe_script(name, "")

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
        if (answer := self.server.engine.raw.of_the_server.get(words[0])) is not None:
            return answer(*words[1:])
        args = words[2 if "|" in spec.name else 1 :]
        if (command := ADMIN_COMMANDS.get(spec.name)) is not None:
            return command(self, *args)
        return getattr(self, "_" + spec.name.lower().replace("|", "_"))(*args)

    def _run(self, words: list[str]) -> Reply:
        reply = self.server.engine.run(words, self.protocol, self._reshape)
        self.on_command(None, words, reply)
        return reply

    def _reshape(self, words: list[str], reply: Reply) -> Reply:
        keyspace = self.server.keyspace
        if words[0] == "HGETALL" and reply:
            fields = keyspace.data[words[1]]
            names = fields if is_compact(fields) else shuffled(keyspace.seed, fields)
            reply = [part for name in names for part in (name, fields[name])]
        return for_resp3(words, reply) if self.protocol == 3 else reply

    def _newest_id(self, key: str) -> str:
        if isinstance(stream := self.server.keyspace.data.get(key, Stream()), Stream):
            return stream.last_id
        facts = self.server.engine.raw.run(["XINFO", "STREAM", key], protocol=3)
        return str(facts["last-generated-id"])

    # Scripts

    def _evaluate(self, words: list[str]) -> Reply:
        server, key_count = self.server, integer(words[2])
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
        return self.server.load(source, self._scripts)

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
        if self.transaction is not None:
            raise RedisError("ERR MULTI calls can not be nested")
        self.transaction = []
        return OK

    def _exec(self) -> Reply:
        queued, is_doomed = self.transaction, self.is_doomed
        if queued is None:
            raise RedisError("ERR EXEC without MULTI")
        has_changed = self.watch_list.has_changed
        self._discard()
        if is_doomed:
            raise RedisError(ABORTED)
        if has_changed:
            return None
        return [self._reply_to(self._execute_queued, each) for each in queued]

    def _discard(self) -> Reply:
        if self.transaction is None:
            raise RedisError("ERR DISCARD without MULTI")
        self.transaction, self.is_doomed = None, False
        return self._unwatch()

    def _watch(self, *keys: str) -> Reply:
        if self.transaction is not None:
            raise RedisError("ERR WATCH inside MULTI is not allowed")
        self.server.notifier.watch(self.watch_list, self.database, keys)
        return OK

    def _unwatch(self) -> Reply:
        self.server.notifier.unwatch(self.watch_list)
        return OK
