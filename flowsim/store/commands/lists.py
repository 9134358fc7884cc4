"""Lists and their commands."""

from collections import OrderedDict
from itertools import islice

from flowsim.store.base import OK, RedisError, Status
from flowsim.store.keyspace import Keyspace, integer, span


class RedisList:
    """A list that finds and removes a value without the scan that Redis makes.

    Each value is its own key in `items`. A list with a repeated or replaced value, which is rare,
    has other keys too and is scanned.
    """

    def __init__(self) -> None:
        self.items: OrderedDict[object, str] = OrderedDict()
        self._is_keyed_by_value = True
        # Keys by index and indexes by value, until the list next changes.
        self._positions: tuple[list[object], dict[str, int]] | None = None

    def __len__(self) -> int:
        return len(self.items)

    def copy(self) -> "RedisList":
        twin = RedisList()
        for value in self.items.values():
            twin.push(value, False)
        return twin

    def push(self, value: str, left: bool) -> None:
        key: object = value
        if value in self.items:
            key, self._is_keyed_by_value = object(), False
        self.items[key] = value
        if left:
            self.items.move_to_end(key, False)
        self._positions = None

    def take(self, left: bool) -> str:
        self._positions = None
        return self.items.popitem(not left)[1]

    def remove(self, value: str, count: int) -> int:
        """Remove `count` matches from the left, from the right if negative, or all if 0."""
        self._positions = None
        if self._is_keyed_by_value:
            return 0 if self.items.pop(value, None) is None else 1
        keys = [key for key, item in self.items.items() if item == value]
        keys = keys[count:] if count < 0 else keys[: count or None]
        for key in keys:
            del self.items[key]
        self._is_keyed_by_value = all(key == item for key, item in self.items.items())
        return len(keys)

    def index(self, value: str) -> int | None:
        if not self._is_keyed_by_value:
            return next((at for at, item in enumerate(self.items.values()) if item == value), None)
        return self._indexed()[1][value] if value in self.items else None

    def replace(self, index: int, value: str) -> None:
        self.items[self._indexed()[0][index]] = value
        self._is_keyed_by_value = False

    def between(self, start: int, stop: int) -> list[str]:
        length = len(self.items)
        wanted = span(start, stop, length)
        if not wanted:
            return []
        if wanted.start <= length - wanted.stop:
            return list(islice(self.items.values(), wanted.start, wanted.stop))
        backwards = reversed(self.items.values())
        return list(islice(backwards, length - wanted.stop, length - wanted.start))[::-1]

    def trim(self, start: int, stop: int) -> None:
        kept = span(start, stop, len(self))
        for _ in range(min(kept.start, len(self))):
            self.take(left=True)
        while len(self) > len(kept):
            self.take(left=False)

    def _indexed(self) -> tuple[list[object], dict[str, int]]:
        if self._positions is None:
            indexes = {value: at for at, value in enumerate(self.items.values())}
            self._positions = list(self.items), indexes
        return self._positions


def LPUSH(db: Keyspace, key: str, value: str, *more: str) -> int:
    return _push(db, key, value, more, True)


def RPUSH(db: Keyspace, key: str, value: str, *more: str) -> int:
    return _push(db, key, value, more, False)


def LPOP(db: Keyspace, key: str) -> str | None:
    return _pop(db, key, True)


def RPOP(db: Keyspace, key: str) -> str | None:
    return _pop(db, key, False)


def RPOPLPUSH(db: Keyspace, source: str, target: str) -> str | None:
    entries = db.find(source, RedisList)
    if entries is None:
        return None
    others = db.find_or_create(target, RedisList)
    value = entries.take(False)
    others.push(value, True)
    db.log.changes.append((target, value))
    _delete_if_empty(db, source, entries)
    return value


def BRPOPLPUSH(db: Keyspace, source: str, target: str, _timeout: str) -> str | None:
    """Tries once without blocking. The server does the waiting."""
    return RPOPLPUSH(db, source, target)


def LLEN(db: Keyspace, key: str) -> int:
    entries = db.find(key, RedisList)
    return 0 if entries is None else len(entries.items)


def LRANGE(db: Keyspace, key: str, start: str, stop: str) -> list[str]:
    first, last = integer(start), integer(stop)
    entries = db.find(key, RedisList)
    return [] if entries is None else entries.between(first, last)


def LINDEX(db: Keyspace, key: str, index: str) -> str | None:
    found = LRANGE(db, key, index, index) if key in db.data else []
    return found[0] if found else None


def LPOS(db: Keyspace, key: str, value: str) -> int | None:
    entries = db.find(key, RedisList)
    return None if entries is None else entries.index(value)


def LSET(db: Keyspace, key: str, index: str, value: str) -> Status:
    entries = db.find(key, RedisList)
    if entries is None:
        raise RedisError("ERR no such key")
    position = integer(index)
    if not -len(entries) <= position < len(entries):
        raise RedisError("ERR index out of range")
    entries.replace(position, value)
    return OK


def LREM(db: Keyspace, key: str, count: str, value: str) -> int:
    most = integer(count)
    entries = db.find(key, RedisList)
    if entries is None:
        return 0
    removed = entries.remove(value, most)
    _delete_if_empty(db, key, entries)
    return removed


def LTRIM(db: Keyspace, key: str, start: str, stop: str) -> Status:
    first, last = integer(start), integer(stop)
    entries = db.find(key, RedisList)
    if entries is not None:
        entries.trim(first, last)
        _delete_if_empty(db, key, entries)
    return OK


def _push(db: Keyspace, key: str, value: str, more: tuple[str, ...], left: bool) -> int:
    entries = db.find_or_create(key, RedisList)
    entries.push(value, left)
    db.log.changes.append((key, value))
    for other in more:
        entries.push(other, left)
        db.log.changes.append((key, other))
    return len(entries.items)


def _pop(db: Keyspace, key: str, left: bool) -> str | None:
    entries = db.find(key, RedisList)
    if entries is None:
        return None
    value = entries.take(left)
    _delete_if_empty(db, key, entries)
    return value


def _delete_if_empty(db: Keyspace, key: str, entries: RedisList) -> None:
    if not entries.items:
        db.delete(key)
