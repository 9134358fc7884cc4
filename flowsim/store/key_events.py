"""Works out which keyspace events Redis fires for a write, from its words, reply and effect."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from flowsim.store.base import RedisError, Reply
from flowsim.store.catalog import CommandSpec
from flowsim.store.keyspace import Keyspace

Run = Callable[[list[str]], Reply]

# The event of each command that is not named after it.
_EVENT_NAMES = {
    **dict.fromkeys(["BITOP", "GETSET", "MSET", "MSETNX", "PSETEX", "SETEX", "SETNX"], "set"),
    **dict.fromkeys(["DECR", "DECRBY", "INCR"], "incrby"),
    **{"BITFIELD": "setbit", "GEOADD": "zadd", "HMSET": "hset", "HSETNX": "hset"},
    **{"LPUSHX": "lpush", "PFMERGE": "pfadd", "RPUSHX": "rpush", "SORT": "sortstore"},
    **{"ZINCRBY": "zincr", "BLPOP": "lpop", "BRPOP": "rpop"},
    **{"BZPOPMAX": "zpopmax", "BZPOPMIN": "zpopmin"},
}
_POP_EVENTS = {"LEFT": "lpop", "RIGHT": "rpop", "MIN": "zpopmin", "MAX": "zpopmax"}
_EXPIRY_OPTIONS = {"EX", "PX", "EXAT", "PXAT"}
# Most commands give one of these replies when they change nothing.
_NOTHING: tuple[Reply, ...] = (None, 0, -1, [])
_ALWAYS_CHANGE = {"APPEND", "DECR", "DECRBY", "GETSET", "HINCRBY", "HSET", "INCR", "INCRBY"}


class KeyEvent(NamedTuple):
    event_class: str  # its letter in `notify-keyspace-events`
    name: str
    key: str


class ObservedWrite:
    """One write command. Make this just before the command runs, and ask for `events` after."""

    def __init__(self, db: Keyspace, run: Run, spec: CommandSpec, words: Sequence[str]) -> None:
        self._db, self._run, self._spec, self._words = db, run, spec, words
        self._existed = {word for word in words[1:] if word in db.data}
        self._before = self._probe()

    def events(self, reply: Reply) -> Iterator[KeyEvent]:
        name, words, data = self._spec.name, self._words, self._db.data
        key, options = words[1], [word.upper() for word in words[2:]]
        event = _EVENT_NAMES.get(name, name.lower().replace("|", "-"))
        did_something = reply not in _NOTHING or name in _ALWAYS_CHANGE
        match name:
            case "DEL" | "UNLINK" | "GETDEL":
                for each in dict.fromkeys(words[1:]):
                    yield from self._deletion(each)
            case "SET":
                if ("XX" if key not in self._existed else "NX") not in options[1:]:
                    yield self._event("set", key)
                    if not _EXPIRY_OPTIONS.isdisjoint(options[1:]):
                        yield KeyEvent("g", "expire", key)
                    if key not in data:  # its time was in the past
                        yield KeyEvent("x", "expired", key)
            case "SETEX" | "PSETEX":
                yield from (self._event(event, key), KeyEvent("g", "expire", key))
            case "MSET" | "MSETNX" if did_something:
                yield from (self._event(event, each) for each in words[1::2])
            case "GETEX" if options in ([], ["PERSIST"]):
                if self._probe() != self._before:
                    yield self._event("persist", key)
            case "EXPIRE" | "EXPIREAT" | "PEXPIRE" | "PEXPIREAT" | "GETEX" if did_something:
                yield self._event("expire" if key in data else "del", key)
            case "RENAME" | "RENAMENX":
                if did_something and key != words[2]:
                    yield from (self._event("rename_from", key), self._event("rename_to", words[2]))
            case "COPY" if did_something:
                yield self._event("copy_to", words[2])
            case "RPOPLPUSH" | "BRPOPLPUSH" | "LMOVE" | "BLMOVE" if did_something:
                source_end, target_end = options[1:3] if "MOVE" in name else ("RIGHT", "LEFT")
                yield self._event("lpush" if target_end == "LEFT" else "rpush", words[2])
                yield from self._change(_POP_EVENTS[source_end], key)
            case "SMOVE":
                if did_something and key != words[2]:
                    yield from self._change("srem", key)
                    if self._probe() != self._before:
                        yield self._event("sadd", words[2])
            case "BLPOP" | "BRPOP" | "BZPOPMAX" | "BZPOPMIN" if did_something:
                yield from self._change(event, reply[0])
            case "LMPOP" | "BLMPOP" | "ZMPOP" | "BZMPOP" if did_something:
                end = options[-1] if options[-1] in _POP_EVENTS else options[-3]
                yield from self._change(_POP_EVENTS[end], reply[0])
            case "BITOP":
                yield from self._stored(event, words[2])
            case "SORT":
                if type(reply) is int:
                    yield from self._stored(event, words[options.index("STORE") + 3])
            case _ if name.endswith("STORE"):
                yield from self._stored(event, key)
            case "BITFIELD" | "SETBIT" | "GEOADD" | "ZADD" | "ZINCRBY":
                if self._probe() != self._before:
                    is_increment = name == "ZADD" and "INCR" in options[:-2]
                    yield self._event("zincr" if is_increment else event, key)
            case "XADD" if did_something:
                yield self._event(event, key)
                if self._probe() <= self._before:
                    yield self._event("xtrim", key)
            case "XREADGROUP" | "XCLAIM" | "XAUTOCLAIM":
                for stream, consumers in (self._probe() or {}).items():
                    if consumers != self._before[stream]:
                        yield self._event("xgroup-createconsumer", stream)
            case _ if name.startswith("XGROUP"):
                if self._probe() != self._before or name == "XGROUP|SETID":
                    yield self._event(event, words[2])
            case "XACK":
                pass
            case "LTRIM" | "SETRANGE":
                if key in self._existed if name == "LTRIM" else words[3]:
                    yield from self._change(event, key)
            case _ if did_something:
                yield from self._change(event, key)

    def _probe(self) -> Reply:
        """Something that the command changes, for commands whose reply does not tell."""
        name, words, db = self._spec.name, self._words, self._db
        with suppress(RedisError):  # the command itself will give the error
            match name:
                case "BITFIELD" | "SETBIT":
                    return db.data.get(words[1])
                case "GETEX":
                    return db.deadlines.get(words[1])
                case "GEOADD" | "ZADD" | "ZINCRBY":
                    return len(db.log.changes)  # which grows only when a score changes
                case "SMOVE":
                    return self._run(["SISMEMBER", *words[2:]])
                case "XADD":
                    return self._run(["XLEN", words[1]])
                case _ if name.startswith("XGROUP"):
                    return self._consumers(words[2])
                case "XREADGROUP" | "XCLAIM" | "XAUTOCLAIM":
                    return {key: self._consumers(key) for key in words[1:] if key in self._existed}
        return None

    def _consumers(self, key: str) -> Reply:
        """The name and the number of consumers of each of a stream's groups."""
        with suppress(RedisError):
            return [group[:4] for group in self._run(["XINFO", "GROUPS", key])]
        return None

    def _event(self, name: str, key: str) -> KeyEvent:
        return KeyEvent(self._spec.event_class, name, key)

    def _change(self, name: str, key: str) -> list[KeyEvent]:
        return [self._event(name, key), *self._deletion(key)]

    def _stored(self, name: str, key: str) -> list[KeyEvent]:
        """The events for a result that replaces a key. An empty result deletes the key."""
        return [self._event(name, key)] if key in self._db.data else self._deletion(key)

    def _deletion(self, key: str) -> list[KeyEvent]:
        is_gone = key in self._existed and key not in self._db.data
        return [KeyEvent("g", "del", key)] if is_gone else []
