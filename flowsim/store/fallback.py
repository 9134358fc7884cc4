"""Runs the commands that BullMQ never sends, on fakeredis.

There is still one keyspace. The keys that a command names are copied into an empty fakeredis, and
whatever it holds afterwards is copied back. So such a command costs time in proportion to the
size of its keys.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import fakeredis
import redis

from flowsim.store.base import OK, RedisError, Reply
from flowsim.store.commands.lists import RedisList
from flowsim.store.commands.sorted_sets import SortedSet
from flowsim.store.commands.streams import Stream, parse_id
from flowsim.store.keyspace import Foreign, Keyspace
from flowsim.support.patches import clock_at

_REPLY_WITH_OK = frozenset(["MSET", "PFMERGE", "PSETEX", "RESTORE", "SET", "SETEX", "XGROUP"])
_REPLY_IN_ANY_ORDER = frozenset(["SDIFF", "SINTER", "SUNION"])


def _raw(reply: Any) -> Reply:
    if isinstance(reply, redis.ResponseError):
        # redis-py drops the commonest error code.
        has_code = str(reply).partition(" ")[0].isupper()
        return RedisError(str(reply).strip() if has_code else f"ERR {reply}")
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


class Fallback:
    def __init__(self, keyspace: Keyspace) -> None:
        self._keyspace = keyspace
        server = fakeredis.FakeServer(version=(7,))
        self._ask_in = {
            protocol: partial(_ask, fakeredis.FakeRedisConnection(server=server, protocol=protocol))
            for protocol in (2, 3)
        }
        self._ask = self._ask_in[2]

    def check(self, words: Sequence[str]) -> None:
        """Raise the error that Redis gives when it is asked to queue this command."""
        self._ask("MULTI")
        try:
            self._ask(*words)
        finally:
            self._ask("DISCARD")

    def run(self, words: Sequence[str], protocol: int) -> Reply:
        """A blocking command does not block here, since it is sent in a transaction."""
        keyspace, ask = self._keyspace, self._ask_in[protocol]
        named = [word for word in dict.fromkeys(words[1:]) if word in keyspace.data]
        with clock_at(keyspace.now):
            self._ask("FLUSHALL")
            for key in named:
                self._copy_in(key)
            self.check(words)
            ask("MULTI")
            ask(*words)
            (reply,) = ask("EXEC")
            if isinstance(reply, Exception):
                raise reply
            for key in dict.fromkeys([*named, *sorted(self._ask("KEYS", "*"))]):
                self._copy_back(key)
        if reply == OK and words[0] in _REPLY_WITH_OK:
            return OK
        return sorted(reply) if words[0] in _REPLY_IN_ANY_ORDER else reply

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
            for entry_id, fields in zip(value.ids, value.entries, strict=True):
                ask("XADD", key, entry_id, *fields)
            if not value.ids:
                ask(
                    "XADD",
                    key,
                    "MAXLEN",
                    "0",
                    "0-1" if value.last_id == "0-0" else value.last_id,
                    "",
                    "",
                )
        else:
            ask("RESTORE", key, "0", value.dump)
        if key in self._keyspace.deadlines:
            ask("PEXPIREAT", key, str(self._keyspace.deadlines[key]))

    def _copy_back(self, key: str) -> None:
        keyspace, kind = self._keyspace, self._ask("TYPE", key)
        old = keyspace.data.get(key)
        new = None if kind == "none" else self._read(key, kind, old)
        if new is None or type(new) is not type(old):
            keyspace.delete(key)
            old = None
        if new is not None:
            self._log_difference(key, old, new)
            keyspace.put(key, new)
            keyspace.deadlines.pop(key, None)
            if (deadline := self._ask("PEXPIRETIME", key)) >= 0:
                keyspace.expire_at(key, deadline)

    def _read(self, key: str, kind: str, old: object) -> object:
        ask = self._ask
        if kind == "string":
            with suppress(RedisError):  # fakeredis calls a HyperLogLog a string, as Redis does
                return ask("GET", key)
        elif kind == "hash":
            parts = ask("HGETALL", key)
            return dict(zip(parts[::2], parts[1::2], strict=True))
        elif kind == "set":
            return set(ask("SMEMBERS", key))
        elif kind == "list":
            items = RedisList()
            for item in ask("LRANGE", key, "0", "-1"):
                items.push(item, left=False)
            return items
        elif kind == "zset":
            entries, parts = SortedSet(), ask("ZRANGE", key, "0", "-1", "WITHSCORES")
            entries.scores.update(zip(parts[::2], map(float, parts[1::2]), strict=True))
            return entries
        elif kind == "stream" and not ask("XINFO", "GROUPS", key):
            stream = Stream()
            for entry_id, fields in ask("XRANGE", key, "-", "+"):
                stream.ids.append(entry_id)
                stream.entries.append(tuple(fields))
            stream.set_last_id(max(map(parse_id, [getattr(old, "last_id", "0"), *stream.ids[-1:]])))
            return stream
        return Foreign(kind, ask("DUMP", key))

    def _log_difference(self, key: str, old: Any, new: object) -> None:
        log = self._keyspace.log
        if isinstance(new, dict):
            old = old or {}
            changed = [pair for pair in new.items() if old.get(pair[0]) != pair[1]]
            if changed:
                log.fields.append((key, tuple(chain.from_iterable(changed))))
            log.deleted_fields += [(key, name) for name in old if name not in new]
        elif isinstance(new, RedisList):
            known = set(old.items.values() if old else ())
            log.changes += [(key, item) for item in new.items.values() if item not in known]
        elif isinstance(new, SortedSet):
            scores = old.scores if old else {}
            log.changes += [(key, m) for m, score in new.scores.items() if scores.get(m) != score]
        elif isinstance(new, Stream):
            last_id = (0, 0) if old is None else parse_id(old.last_id)
            pairs = zip(new.ids, new.entries, strict=True)
            log.entries += [(key, fields) for at, fields in pairs if parse_id(at) > last_id]
