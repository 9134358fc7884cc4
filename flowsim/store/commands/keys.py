"""Commands for keys of any type, and for strings."""

from typing import Final

from flowsim.store.base import OK, RedisError, Status
from flowsim.store.commands.lists import RedisList
from flowsim.store.commands.sorted_sets import SortedSet
from flowsim.store.commands.streams import Stream
from flowsim.store.keyspace import (
    SYNTAX_ERROR,
    Foreign,
    Keyspace,
    UnsupportedError,
    integer,
    wrong_type,
)

_TYPE_NAMES: Final[dict[type, str]] = {
    str: "string",
    dict: "hash",
    set: "set",
    RedisList: "list",
    SortedSet: "zset",
    Stream: "stream",
}


def EXISTS(db: Keyspace, key: str, *more: str) -> int:
    found = 1 if key in db.data else 0
    for other in more:
        found += 1 if other in db.data else 0
    return found


def DEL(db: Keyspace, key: str, *more: str) -> int:
    deleted = 1 if db.delete(key) else 0
    for other in more:
        deleted += 1 if db.delete(other) else 0
    return deleted


UNLINK: Final = DEL


def TYPE(db: Keyspace, key: str) -> Status:
    value = db.data.get(key)
    return Status(value.kind if type(value) is Foreign else _TYPE_NAMES.get(type(value), "none"))


def RENAME(db: Keyspace, source: str, target: str) -> Status:
    if source not in db.data:
        raise RedisError("ERR no such key")
    if source != target:
        value, deadline = db.data[source], db.deadlines.get(source)
        DEL(db, source, target)
        db.put(target, value)
        if deadline is not None:
            db.expire_at(target, deadline)
    return OK


def PEXPIRE(db: Keyspace, key: str, milliseconds: str) -> int:
    return PEXPIREAT(db, key, str(db.now + integer(milliseconds)))


def PEXPIREAT(db: Keyspace, key: str, epoch_ms: str) -> int:
    deadline = integer(epoch_ms)
    if key not in db.data:
        return 0
    db.expire_at(key, deadline)
    return 1


def PERSIST(db: Keyspace, key: str) -> int:
    return 0 if db.deadlines.pop(key, None) is None else 1


def PTTL(db: Keyspace, key: str) -> int:
    if key in db.deadlines:
        return db.deadlines[key] - db.now
    return -1 if key in db.data else -2


def DBSIZE(db: Keyspace) -> int:
    return len(db.data)


def FLUSHDB(db: Keyspace, *mode: str) -> Status:
    if mode and " ".join(mode).upper() not in ("SYNC", "ASYNC"):
        raise RedisError(SYNTAX_ERROR)
    for key in list(db.data):
        db.delete(key)
    return OK


def FLUSHALL(db: Keyspace, *mode: str) -> Status:
    FLUSHDB(db, *mode)
    selected = db.selected
    for database in db.databases:
        db.select(database)
        FLUSHDB(db)
    db.select(selected)
    return OK


def TIME(db: Keyspace) -> list[str]:
    return [str(db.now // 1000), str(db.now % 1000 * 1000)]


def WAIT(_db: Keyspace, _replicas: str, _timeout: str) -> int:
    """Replies that no replica has the writes. The server does any waiting."""
    return 0


def GET(db: Keyspace, key: str) -> str | None:
    value = db.data.get(key)
    if value is None or type(value) is str:
        return value
    raise wrong_type(value)


def SET(db: Keyspace, key: str, value: str, *options: str) -> Status | None:
    ttl: int | None = None
    if len(options) >= 2 and options[0] == "PX":
        ttl, options = integer(options[1]), options[2:]
    flag = options[0] if options else ""
    if len(options) > 1 or not (flag in ("", "NX", "XX") or (flag == "KEEPTTL" and ttl is None)):
        raise UnsupportedError
    if ttl is not None and ttl <= 0:
        raise RedisError("ERR invalid expire time in 'set' command")
    exists = key in db.data
    if flag == ("NX" if exists else "XX"):
        return None
    deadline = db.deadlines.get(key) if flag == "KEEPTTL" else None
    if exists:
        db.delete(key)
    db.data[key] = value
    if ttl is not None:
        db.expire_at(key, db.now + ttl)
    elif deadline is not None:
        db.expire_at(key, deadline)
    return OK


def INCR(db: Keyspace, key: str) -> int:
    return _increase(db, key, 1)


def INCRBY(db: Keyspace, key: str, step: str) -> int:
    return _increase(db, key, integer(step))


def _increase(db: Keyspace, key: str, step: int) -> int:
    old = GET(db, key)
    new = step if old is None else integer(old) + step
    if new.bit_length() > 63:
        raise UnsupportedError
    db.data[key] = str(new)
    return new
