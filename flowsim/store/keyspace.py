"""The Redis commands that BullMQ's scripts and the client use, with the options that they use.

A method in capitals is the command of that name. Replies are as a script sees them, so
Redis's nil is False. Those that every job sends look in `data` first, and leave only the
rarer cases to `find`.
"""

from collections.abc import Sequence
from itertools import repeat
from math import isnan
from typing import Any, Literal

from flowsim.store.base import RedisError
from flowsim.store.lists import RedisList, span
from flowsim.store.sorted_sets import Entry, SortedSet
from flowsim.store.store import WRONG_TYPE, Store, Value, integer, text

Nil = Literal[False]

_NILS = repeat(False)
_NO_FIELDS: dict[str, str] = {}
_NO_MEMBERS: set[str] = set()


class Stream:
    """Only a stream's existence is kept: no script reads one, and entries go to `writes`."""


def _score(value: Value, error: str = "ERR value is not a valid float") -> float:
    try:
        score = float(value)
    except ValueError:
        raise RedisError(error) from None
    if isnan(score):
        raise RedisError(error)
    return score


def _bound(value: Value) -> float:
    return _score(value, "ERR min or max is not a float")


def _members(entries: Sequence[Entry], options: Sequence[Value]) -> list[str]:
    if "WITHSCORES" in options:
        return [part for score, member in entries for part in (member, text(score))]
    return [member for _, member in entries]


def _limited(ranks: range, options: Sequence[Value]) -> range:
    if "LIMIT" not in options:
        return ranks
    at = options.index("LIMIT")
    offset, count = integer(options[at + 1]), integer(options[at + 2])
    if offset < 0:
        return range(0)
    return ranks[offset:] if count < 0 else ranks[offset : offset + count]


class Keyspace(Store):
    # Keys

    def EXISTS(self, key: str) -> int:
        return 1 if key in self.data else 0

    def DEL(self, *keys: str) -> int:
        deleted = 0
        for key in keys:
            if (value := self.data.pop(key, None)) is not None:
                if type(value) is dict:
                    self.writes.changes.append((key, None))
                self.deadlines.pop(key, None)
                deleted += 1
        return deleted

    def RENAME(self, source: str, target: str) -> str:
        if source not in self.data:
            raise RedisError("ERR no such key")
        value, ttl = self.data[source], self.PTTL(source)
        self.drop(source)
        self.data[target] = value
        self.deadlines.pop(target, None)
        if ttl > 0:
            self.expire_in(target, ttl)
        return "OK"

    def PEXPIRE(self, key: str, milliseconds: Value) -> int:
        milliseconds = integer(milliseconds)
        if key not in self.data:
            return 0
        if milliseconds > 0:
            self.expire_in(key, milliseconds)
        else:
            self.drop(key)
        return 1

    def PERSIST(self, key: str) -> int:
        return 0 if self.deadlines.pop(key, None) is None else 1

    def PTTL(self, key: str) -> int:
        if key in self.deadlines:
            return self.deadlines[key] - self.now
        return -1 if key in self.data else -2

    # Strings

    def GET(self, key: str) -> str | Nil:
        value: str | Nil = self.data.get(key, False)
        if value is not False and type(value) is not str:
            raise RedisError(WRONG_TYPE)
        return value

    def SET(self, key: str, value: Value, *options: Value) -> str | Nil:
        ttl = integer(options[options.index("PX") + 1]) if "PX" in options else None
        if ttl is not None and ttl <= 0:
            raise RedisError("ERR invalid expire time in 'set' command")
        if "NX" in options and key in self.data:
            return False
        self.data[key] = value if type(value) is str else text(value)
        if ttl is not None:
            self.expire_in(key, ttl)
        elif "KEEPTTL" not in options:
            self.deadlines.pop(key, None)
        return "OK"

    def INCR(self, key: str) -> int:
        old = self.GET(key)
        new = 1 if old is False else integer(old) + 1
        self.data[key] = str(new)
        return new

    # Hashes

    def HGET(self, key: str, field: str) -> str | Nil:
        if type(fields := self.data.get(key, _NO_FIELDS)) is not dict:
            raise RedisError(WRONG_TYPE)
        return fields.get(field, False)  # type: ignore[no-any-return]

    def HMGET(self, key: str, *names: str) -> tuple[str | Nil, ...]:
        if type(fields := self.data.get(key, _NO_FIELDS)) is not dict:
            raise RedisError(WRONG_TYPE)
        return (*map(fields.get, names, _NILS),)

    def HGETALL(self, key: str) -> list[str]:
        fields = self.find(key, dict) or {}
        return [part for name in sorted(fields) for part in (name, fields[name])]

    def hold_hash(self, key: str) -> None:
        """HGETALL for a script that only passes the reply on: a copy stays on this side."""
        self.held_hashes.append((self.find(key, dict) or {}).copy())

    def HEXISTS(self, key: str, field: str) -> int:
        return 1 if field in (self.find(key, dict) or ()) else 0

    def HLEN(self, key: str) -> int:
        return len(self.find(key, dict) or ())

    def HSET(self, key: str, field: str, value: Value, *more: Value) -> int:
        if type(fields := self.data.get(key)) is not dict:
            fields = self.find_or_create(key, dict)
        before, texts = len(fields), self.texts
        # A parent's hashes have job keys for fields, which nothing shares.
        fields[field if ":" in field else texts[field]] = texts[value]
        if more:
            parts = map(texts.__getitem__, more)
            fields.update(zip(parts, parts))  # noqa: B905 (`strict` is slow to pass)
        return len(fields) - before

    def HMSET(self, *args: Any) -> str:
        self.HSET(*args)
        return "OK"

    def HINCRBY(self, key: str, field: str, step: Value) -> int:
        step = step if type(step) is int else integer(step)
        if type(fields := self.data.get(key)) is not dict:
            fields = self.find_or_create(key, dict)
        if field in fields:
            step += integer(fields[field], "ERR hash value is not an integer")
        fields[self.texts[field]] = self.texts[step]
        return step

    def HDEL(self, key: str, *names: str) -> int:
        fields = self.find(key, dict)
        if fields is None:
            return 0
        deleted = sum(fields.pop(name, None) is not None for name in names)
        if not fields:
            self.drop(key)
        return deleted

    # Sets

    def SADD(self, key: str, *new: str) -> int:
        members = self.find_or_create(key, set)
        before = len(members)
        members.update(new)
        return len(members) - before

    def SREM(self, key: str, member: str) -> int:
        if type(members := self.data.get(key, _NO_MEMBERS)) is not set:
            raise RedisError(WRONG_TYPE)
        if member not in members:
            return 0
        members.remove(member)
        if not members:
            self.drop(key)
        return 1

    def SCARD(self, key: str) -> int:
        if type(members := self.data.get(key, _NO_MEMBERS)) is not set:
            raise RedisError(WRONG_TYPE)
        return len(members)

    def SISMEMBER(self, key: str, member: str) -> int:
        return 1 if member in (self.find(key, set) or ()) else 0

    def SMEMBERS(self, key: str) -> list[str]:
        return sorted(self.find(key, set) or ())

    # Lists

    def LPUSH(self, key: str, *values: str) -> int:
        return self._push(key, values, True)

    def RPUSH(self, key: str, *values: str) -> int:
        return self._push(key, values, False)

    def LPOP(self, key: str) -> str | Nil:
        return self._pop(key, True)

    def RPOP(self, key: str) -> str | Nil:
        return self._pop(key, False)

    def RPOPLPUSH(self, source: str, target: str) -> str | Nil:
        entries = self.find(source, RedisList)
        if entries is None:
            return False
        others = self.find_or_create(target, RedisList)
        value = entries.take(False)
        others.push(value, True)
        if target in self.watched:
            self.writes.changes.append((target, value))
        if not entries:
            self.drop(source)
        return value

    def LLEN(self, key: str) -> int:
        entries = self.find(key, RedisList)
        return 0 if entries is None else len(entries)

    def LRANGE(self, key: str, start: Value, stop: Value) -> list[str]:
        start, stop = integer(start), integer(stop)
        entries = self.find(key, RedisList)
        return [] if entries is None else entries.range(start, stop)

    def LINDEX(self, key: str, index: Value) -> str | Nil:
        found = self.LRANGE(key, index, index)
        return found[0] if found else False

    def LPOS(self, key: str, value: str) -> int | Nil:
        entries = self.find(key, RedisList)
        index = None if entries is None else entries.index(value)
        return False if index is None else index

    def LSET(self, key: str, index: Value, value: str) -> str:
        entries = self.find(key, RedisList)
        if entries is None:
            raise RedisError("ERR no such key")
        index = integer(index)
        if not -len(entries) <= index < len(entries):
            raise RedisError("ERR index out of range")
        entries.replace(index, value)
        return "OK"

    def LREM(self, key: str, count: Value, value: str) -> int:
        count = integer(count)
        entries = self.find(key, RedisList)
        if entries is None:
            return 0
        removed = entries.remove(value, count)
        if not entries:
            self.drop(key)
        return removed

    def LTRIM(self, key: str, start: Value, stop: Value) -> str:
        start, stop = integer(start), integer(stop)
        entries = self.find(key, RedisList)
        if entries is not None:
            entries.trim(start, stop)
            if not entries:
                self.drop(key)
        return "OK"

    def _push(self, key: str, values: Sequence[str], left: bool) -> int:
        entries = self.find_or_create(key, RedisList)
        for value in values:
            entries.push(value, left)
            if key in self.watched:
                self.writes.changes.append((key, value))
        return len(entries)

    def _pop(self, key: str, left: bool) -> str | Nil:
        entries = self.find(key, RedisList)
        if entries is None:
            return False
        value = entries.take(left)
        if not entries:
            self.drop(key)
        return value

    # Sorted sets

    def ZADD(self, key: str, score: Value, member: str) -> int:
        score = score if type(score) is int else _score(score)
        if type(entries := self.data.get(key)) is not SortedSet:
            entries = self.find_or_create(key, SortedSet)
        if key in self.watched:
            self.writes.changes.append((key, member))
        return 0 if entries.scores.get(member) == score else entries.add(member, score)

    def ZREM(self, key: str, *members: str) -> int:
        entries = self.find(key, SortedSet)
        if entries is None:
            return 0
        removed = sum(map(entries.remove, members))
        if not entries.scores:
            self.drop(key)
        return removed

    def ZCARD(self, key: str) -> int:
        return len(self.find_or_create(key, SortedSet).scores) if key in self.data else 0

    def ZSCORE(self, key: str, member: str) -> str | Nil:
        entries = self.find(key, SortedSet)
        score = None if entries is None else entries.scores.get(member)
        return False if score is None else text(score)

    def ZCOUNT(self, key: str, low: Value, high: Value) -> int:
        entries = self.find(key, SortedSet)
        return 0 if entries is None else len(entries.ranks_between(_bound(low), _bound(high)))

    def ZPOPMIN(self, key: str) -> list[str]:
        entries = self.find(key, SortedSet)
        if entries is None:
            return []
        ((score, member),) = entries.at(range(1))
        self.ZREM(key, member)
        return [member, text(score)]

    def ZRANGE(self, key: str, start: Value, stop: Value, *options: Value) -> list[str]:
        return self._by_rank(key, start, stop, options, 1)

    def ZREVRANGE(self, key: str, start: Value, stop: Value, *options: Value) -> list[str]:
        return self._by_rank(key, start, stop, options, -1)

    def ZRANGEBYSCORE(self, key: str, low: Value, high: Value, *options: Value) -> list[str]:
        return self._by_score(key, low, high, options, 1) if key in self.data else []

    def ZREVRANGEBYSCORE(self, key: str, high: Value, low: Value, *options: Value) -> list[str]:
        return self._by_score(key, low, high, options, -1)

    def ZREMRANGEBYRANK(self, key: str, start: Value, stop: Value) -> int:
        return self.ZREM(key, *self.ZRANGE(key, start, stop))

    def ZREMRANGEBYSCORE(self, key: str, low: Value, high: Value) -> int:
        return self.ZREM(key, *self.ZRANGEBYSCORE(key, low, high))

    def _by_rank(
        self, key: str, start: Value, stop: Value, options: Sequence[Value], step: int
    ) -> list[str]:
        entries = self.find(key, SortedSet)
        if entries is None:
            return []
        size = len(entries.scores)
        wanted = span(integer(start), integer(stop), size)
        return _members(entries.at(range(size)[::step][wanted.start : wanted.stop]), options)

    def _by_score(
        self, key: str, low: Value, high: Value, options: Sequence[Value], step: int
    ) -> list[str]:
        entries = self.find(key, SortedSet)
        if entries is None:
            return []
        ranks = entries.ranks_between(_bound(low), _bound(high))[::step]
        return _members(entries.at(_limited(ranks, options)), options)

    # Streams

    def XADD(self, key: str, first: Any, second: Any = None, third: Any = None) -> str:
        """Takes the entry's first three values, which the runtime picks out."""
        if type(self.data.get(key)) is not Stream:
            self.find_or_create(key, Stream)
        if key in self.watched:
            self.writes.entries.append((key, first, second, third))
        return "0-0"

    def XTRIM(self, key: str, *_limit: Value) -> int:
        self.find(key, Stream)
        return 0
