"""Runs the commands that BullMQ never sends, on fakeredis.

There is still one keyspace. The keys that a command names are copied into an empty fakeredis, and
what a write leaves there is copied back. So such a command costs time in proportion to the size of
its keys. Streams and HyperLogLogs have state that no command reads out, so they stay in a second
database of fakeredis, the shelf, and the keyspace holds a `Foreign` in their place.
"""

import random
import re
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, count
from typing import Any

import fakeredis
import redis

from flowsim.store.base import RedisError, Reply
from flowsim.store.catalog import CommandSpec, refusal
from flowsim.store.commands.lists import RedisList
from flowsim.store.commands.sorted_sets import SortedSet, parse_score
from flowsim.store.commands.streams import Stream
from flowsim.store.corrections import send_corrected
from flowsim.store.keyspace import Foreign, Keyspace
from flowsim.support.patches import clock_at

# Two of fakeredis's databases. Commands run on the bench, and `Foreign` values stay on the shelf.
_BENCH, _SHELF = "0", "1"
_DRAW_AT_RANDOM = frozenset(["HRANDFIELD", "SPOP", "SRANDMEMBER", "ZRANDMEMBER"])
# These never look at a key's value, so an empty string is copied in its place.
_ABOUT_EXPIRY = frozenset(
    ["EXPIRE", "EXPIREAT", "EXPIRETIME", "PEXPIRE", "PEXPIREAT", "PEXPIRETIME", "TOUCH", "TTL"]
)


def _raw(reply: Any) -> Reply:
    if isinstance(reply, redis.ResponseError):
        # redis-py strips the code ERR from an error's text, so it has to be put back.
        has_code = str(reply).startswith(("BUSYGROUP", "INVALIDOBJ", "NOGROUP", "WRONGTYPE"))
        text = re.sub(r"(?<=invalid expire time in )\w+$", r"'\g<0>' command", str(reply).strip())
        return RedisError(text if has_code else f"ERR {text}")
    if isinstance(reply, dict):
        return {_raw(name): _raw(item) for name, item in reply.items()}
    if isinstance(reply, list | tuple):
        return list(map(_raw, reply))
    return reply.decode("latin-1") if isinstance(reply, bytes) else reply


def _ask(connection: Any, *words: str) -> Reply:
    connection.send_command(*(word.encode("latin-1") for word in words))
    try:
        return _raw(connection.read_response())
    except redis.ResponseError as error:
        raise _raw(error) from None


class _ShelfKey:
    """The name of a value on the shelf. The value is deleted once nothing refers to this."""

    def __init__(self, name: str, on_release: Callable[[str], None]) -> None:
        self.name = name
        weakref.finalize(self, on_release, name).atexit = False


class Fallback:
    def __init__(self, keyspace: Keyspace) -> None:
        self._keyspace = keyspace
        self._server = fakeredis.FakeServer(version=(7, 0))
        self._ask = self._connect(_BENCH, 2)
        self._ask_shelf = self._connect(_SHELF, 2)
        self._connections: dict[int, Callable[..., Reply]] = {}  # for clients' commands
        self._numbers = count()
        self._released: list[str] = []

    def run(self, spec: CommandSpec, words: Sequence[str], protocol: int) -> Reply:
        keyspace, named = self._keyspace, self._keys_read_by(words)
        with clock_at(keyspace.now):
            self._ask("FLUSHDB")
            while self._released:
                self._ask_shelf("DEL", self._released.pop())
            if spec.name in _ABOUT_EXPIRY:
                return self._run_on_stand_ins(words, named)
            for key in named:
                self._copy_in(key)
            may_have_written = False
            try:
                reply = send_corrected(self._send, words, protocol)
                # XREADGROUP changes only its group. As a write, it would wake its own client.
                may_have_written = bool(spec.event_class) and spec.name != "XREADGROUP"
                if spec.name == "XADD" and reply:
                    ((_, fields),) = self._ask("XRANGE", words[1], reply, reply) or [("", ())]
                    keyspace.log.entries.append((words[1], tuple(fields)))
            finally:
                created = sorted(self._ask("KEYS", "*")) if may_have_written else []
                for key in dict.fromkeys([*named, *created]):
                    if may_have_written:
                        self._copy_back(key, spec.name)
                    elif isinstance(value := keyspace.data[key], Foreign):
                        self._shelve(key, value)
        return reply

    def _connect(self, database: str, protocol: int) -> Callable[..., Reply]:
        options: dict[str, Any] = {"server": self._server, "db": int(database)}
        return partial(_ask, fakeredis.FakeRedisConnection(protocol=protocol, **options))

    def _keys_read_by(self, words: Sequence[str]) -> list[str]:
        data, candidates = self._keyspace.data, list(words[1:])
        if words[0].startswith("SORT"):  # BY and GET take patterns of keys
            for start, star, _ in (word.partition("*") for word in words[2:]):
                candidates += [key for key in data if key.startswith(start)] if star else []
        return [word for word in dict.fromkeys(candidates) if word in data]

    def _send(self, words: Sequence[str], protocol: int) -> Reply:
        """Sends a client's command, in a transaction so that it never blocks."""
        ask = self._connections.pop(protocol, None) or self._connect(_BENCH, protocol)
        outer = random.getstate() if words[0] in _DRAW_AT_RANDOM else None
        try:
            if outer is not None:  # fakeredis draws from the global generator
                random.seed(self._keyspace.draw())
            ask("MULTI")
            ask(*words)
            (reply,) = ask("EXEC")
        except RedisError:
            raise
        except Exception as error:  # a bug in fakeredis, which leaves its connection broken
            raise refusal(f"{words[0]} with these arguments") from error
        finally:
            if outer is not None:
                random.setstate(outer)
        self._connections[protocol] = ask
        if isinstance(reply, RedisError):
            raise reply
        return reply

    def _run_on_stand_ins(self, words: Sequence[str], keys: list[str]) -> Reply:
        for key in keys:
            self._ask("SET", key, "")
            self._copy_deadline_in(key)
        reply = self._ask(*words)
        for key in keys:
            self._copy_deadline_back(key)
        return reply

    def _copy_in(self, key: str) -> None:
        ask, value = self._ask, self._keyspace.data[key]
        if isinstance(value, str):
            ask("SET", key, value)
        elif isinstance(value, dict):
            ask("HSET", key, *chain.from_iterable(value.items()))
        elif isinstance(value, set):
            ask("SADD", key, *sorted(value))
        elif isinstance(value, RedisList):
            ask("RPUSH", key, *value.items.values())
        elif isinstance(value, SortedSet):
            pairs = ((repr(score), member) for member, score in value.scores.items())
            ask("ZADD", key, *chain.from_iterable(pairs))
        elif isinstance(value, Stream):
            self._copy_stream_in(key, value)
            self._keyspace.data[key] = self._new_foreign("stream")
        else:
            self._ask_shelf("MOVE", value.handle.name, _BENCH)
            ask("RENAME", value.handle.name, key)
        self._copy_deadline_in(key)

    def _copy_stream_in(self, key: str, stream: Stream) -> None:
        # Consumer groups count the entries that were ever added, so each trimmed one gets a dummy.
        for number in range(1, stream.trimmed + 1):
            is_newest = number == stream.trimmed and not stream.ids
            entry_id = stream.last_id if is_newest else f"0-{number}"
            self._ask("XADD", key, "MAXLEN", "0", entry_id, "", "")
        for entry_id, fields in zip(stream.ids, stream.entries, strict=True):
            self._ask("XADD", key, entry_id, *fields)

    def _copy_deadline_in(self, key: str) -> None:
        if key in self._keyspace.deadlines:
            self._ask("PEXPIREAT", key, str(self._keyspace.deadlines[key]))

    def _copy_deadline_back(self, key: str) -> None:
        keyspace, deadline = self._keyspace, self._ask("PEXPIRETIME", key)
        if deadline == -2:
            keyspace.delete(key)
        elif deadline == -1:
            keyspace.deadlines.pop(key, None)
        elif deadline != keyspace.deadlines.get(key):
            keyspace.expire_at(key, deadline)

    def _copy_back(self, key: str, command: str) -> None:
        keyspace, kind = self._keyspace, self._ask("TYPE", key)
        old = keyspace.data.get(key)
        new = None if kind == "none" else self._read(key, kind, command)
        if type(new) is not type(old):
            keyspace.delete(key)
            old = None
        if new is not None:
            self._log_difference(key, old, new)
            keyspace.put(key, new)
            self._copy_deadline_back(key)
        if isinstance(new, Foreign):
            self._shelve(key, new)

    def _read(self, key: str, kind: str, command: str) -> object:
        ask = self._ask
        if kind == "string" and command.startswith("PF"):  # a HyperLogLog is slow to read
            return self._new_foreign(kind)
        if kind == "string" and not (text := ask("GET", key)).startswith("HYLL"):
            return text
        if kind == "hash":
            parts = ask("HGETALL", key)
            return dict(zip(parts[::2], parts[1::2], strict=True))
        if kind == "set":
            return set(ask("SMEMBERS", key))
        if kind == "list":
            items = RedisList()
            for item in ask("LRANGE", key, "0", "-1"):
                items.push(item, left=False)
            return items or None  # fakeredis leaves an empty list after LMPOP
        if kind == "zset":
            entries, parts = SortedSet(), ask("ZRANGE", key, "0", "-1", "WITHSCORES")
            entries.scores.update(zip(parts[::2], map(parse_score, parts[1::2]), strict=True))
            return entries
        return self._new_foreign(kind)

    def _new_foreign(self, kind: str) -> Foreign:
        name = f"\0shelf:{next(self._numbers)}"
        return Foreign(kind, _ShelfKey(name, self._released.append))

    def _shelve(self, key: str, value: Foreign) -> None:
        self._ask("PERSIST", key)  # the keyspace keeps its deadline
        self._ask("RENAME", key, value.handle.name)
        self._ask("MOVE", value.handle.name, _SHELF)

    def _log_difference(self, key: str, old: Any, new: object) -> None:
        log = self._keyspace.log
        if isinstance(new, dict):
            old = old or {}
            if changed := [pair for pair in new.items() if old.get(pair[0]) != pair[1]]:
                log.fields.append((key, tuple(chain.from_iterable(changed))))
            log.deleted_fields += [(key, name) for name in old if name not in new]
        elif isinstance(new, RedisList):
            known = set(old.items.values() if old else ())
            log.changes += [(key, item) for item in new.items.values() if item not in known]
        elif isinstance(new, SortedSet):
            scores = old.scores if old else {}
            log.changes += [(key, m) for m, score in new.scores.items() if scores.get(m) != score]
