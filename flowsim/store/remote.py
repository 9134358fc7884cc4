"""Engines that send scripts to a redis-py client: fakeredis, or a real server."""

import secrets
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from itertools import islice
from statistics import median
from typing import Any

import ormsgpack
import redis
from redis.exceptions import NoScriptError

from flowsim.store.base import Argument, Command, KeyPattern, RedisError, Reply, Script, ScriptCall
from flowsim.store.connecting import CLIENT_OPTIONS, connect, explained
from flowsim.store.lua import lua_source
from flowsim.store.private_server import private_server
from flowsim.store.raw import to_raw
from flowsim.store.write_log import WriteLog
from flowsim.support.errors import InputError
from flowsim.support.janitor import after_exit
from flowsim.support.patches import unpatched

_COMMANDS_PER_CALL = 500
_TIMINGS = 100
_ELEMENTS_TO_SAMPLE = 100

_BATCH = Script(
    "commands",
    """local replies = {}
    for index, command in ipairs(cmsgpack.unpack(ARGV[1])) do
      replies[index] = redis.call(unpack(command))
    end
    return replies""",
)
_DELETE_SOME = """
    local keys = redis.call("SPOP", ARGV[1] .. "registry", 1000)
    redis.call("UNLINK", ARGV[1] .. "deadlines", unpack(keys))
    return #keys"""


class RemoteEngine:
    """An engine that runs everything behind `prelude.lua`, which keeps it in its own namespace."""

    def __init__(self, client: redis.Redis, label: str, prelude: str, cleanup: ExitStack) -> None:
        self.log = WriteLog()
        self.namespace = f"flowsim:{secrets.token_hex(8)}:"
        self.is_timing = False
        self.last_call_seconds = 0.0
        self.last_call_extra_commands = 0
        self._client = client
        self._label = label
        self._prelude = prelude + lua_source("prelude.lua")
        self._now = 0
        self._loaded: dict[Script, Any] = {}
        # This also runs if the engine is dropped, or the process exits, without `close`.
        self._finalizer = weakref.finalize(self, cleanup.close)

    def set_time(self, epoch_ms: int) -> None:
        self._now = epoch_ms

    def prepare(self, script: Script, keys: Sequence[KeyPattern]) -> ScriptCall:
        def call(id_and_args: Sequence[Any]) -> Reply:
            job_id, *args = id_and_args
            filled = [key if isinstance(key, str) else job_id.join(key) for key in keys]
            return self._run(script, filled, args)

        return call

    def command(self, *command: str | int) -> Reply:
        return self.commands([command])[0]

    def commands(self, batch: Iterable[Command]) -> list[Reply]:
        replies: list[Reply] = []
        remaining = ([str(word) for word in command] for command in batch)
        while some := list(islice(remaining, _COMMANDS_PER_CALL)):
            replies += self._run(_BATCH, (), [ormsgpack.packb(some)])
        return replies

    def close(self) -> None:
        self._finalizer()

    def start_timing(self) -> float:
        """Starts timing calls. Returns the seconds that the prelude adds to an empty script."""
        self.is_timing = True
        bare, empty = self._client.register_script("return 0"), Script("nothing", "return 0")
        differences = []
        for _ in range(_TIMINGS):
            self._run(empty, (), ())
            with_prelude = self.last_call_seconds
            with explained(self._label):
                self._timed(bare, [])
            differences.append(with_prelude - self.last_call_seconds)
        return max(median(differences), 0)

    def memory_in_use(self) -> tuple[int, int]:
        """The bytes that the run's keys use, and the extra bytes that the prelude causes."""
        client, own = self._client, [self.namespace + name for name in ("registry", "deadlines")]
        with explained(self._label), client.pipeline(transaction=False) as pipeline:
            keys = [*own, *set(client.sscan_iter(own[0], count=_COMMANDS_PER_CALL))]
            for key in keys:
                pipeline.memory_usage(key, samples=_ELEMENTS_TO_SAMPLE)
            sizes = [size or 0 for size in pipeline.execute()]
        prelude = sum(sizes[:2]) + (len(self.namespace) + 1) * sum(map(bool, sizes[2:]))
        return sum(sizes) - prelude, prelude

    def _timed(self, script: Any, args: Sequence[Any]) -> Any:
        """Runs a script and times it by the server's clock, which leaves out the network."""
        pipeline: Any = self._client.pipeline(transaction=False)
        with pipeline:
            try:
                start, answer, end = pipeline.time().evalsha(script.sha, 0, *args).time().execute()
            except NoScriptError:
                self._client.script_load(script.script)
                return self._timed(script, args)
        self.last_call_seconds = end[0] - start[0] + (end[1] - start[1]) / 1e6
        return answer

    def _run(self, script: Script, keys: Sequence[str], args: Sequence[Argument]) -> Reply:
        if not self._finalizer.alive:
            raise InputError("this simulation is closed, and its keys are gone. Make a new one.")
        if script not in self._loaded:
            source = f"{self._prelude}\nreturn run(function(KEYS, ARGV)\n{script.source}\nend)"
            self._loaded[script] = self._client.register_script(source)
        with unpatched(), explained(self._label):
            argv = [self.namespace, self._now, len(keys), *keys, *args]
            loaded = self._loaded[script]
            answer = self._timed(loaded, argv) if self.is_timing else loaded(args=argv)
        error, reply, log, self.last_call_extra_commands = answer
        self._add_to_log(*_raw(log))
        if error is None:
            return reply
        if error.startswith(("OOM", "READONLY", "NOPERM", "MISCONF")) or "can't " in error:
            raise InputError(f"{self._label} refused a write: {error}. Use another server.")
        raise RedisError(error)

    def _add_to_log(self, fields: Any, deleted_fields: Any, entries: Any, changes: Any) -> None:
        self.log.fields += fields
        self.log.deleted_fields += deleted_fields
        self.log.entries += entries
        self.log.changes += [
            (key, what if isinstance(what, str) else dict(zip(what[::2], what[1::2], strict=True)))
            for key, what in changes
        ]


def _raw(reply: Reply) -> Any:
    return tuple(map(_raw, reply)) if isinstance(reply, list) else to_raw(reply)


def fake_engine() -> RemoteEngine:
    import fakeredis

    client = fakeredis.FakeRedis(server=fakeredis.FakeServer(), **CLIENT_OPTIONS)
    cleanup = ExitStack()
    cleanup.callback(client.close)
    cmsgpack = f"local cmsgpack = (function()\n{lua_source('cmsgpack.lua')}\nend)()\n"
    return RemoteEngine(client, "fakeredis", cmsgpack, cleanup)


def server_engine(url: str | None) -> RemoteEngine:
    """An engine on the server at this URL, or else on a private one."""
    with ExitStack() as on_failure:
        client, label = connect(url or on_failure.enter_context(private_server()))
        on_failure.callback(client.close)
        cleanup = on_failure.pop_all()
    engine = RemoteEngine(client, label, "", cleanup)
    # The process may be killed before it has deleted its keys.
    call_off = after_exit(_delete_keys_at, url, engine.namespace) if url else lambda: None

    def delete_keys() -> None:
        with unpatched():
            _delete_keys(client, engine.namespace)
        call_off()

    cleanup.callback(delete_keys)
    return engine


def _delete_keys_at(url: str, namespace: str) -> None:
    _delete_keys(connect(url)[0], namespace)


def _delete_keys(client: redis.Redis, namespace: str) -> None:
    # After Ctrl-C, a reply may still be on its way down the old connection.
    client.connection_pool.disconnect()
    with suppress(redis.ConnectionError, redis.ResponseError):  # then nothing can be done
        while client.eval(_DELETE_SOME, 0, namespace):
            pass
