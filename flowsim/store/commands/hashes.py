"""Commands for hashes, which keep their fields in the order in which they were added."""

from typing import Final

from flowsim.store.base import OK, Status
from flowsim.store.keyspace import Keyspace, UnsupportedError, integer, wrong_type

_NUMERALS: Final = [str(number) for number in range(100)]  # shared, to save memory
_NO_FIELDS: Final[dict[str, str]] = {}

# Job hashes mostly have the same fields. CPython shares the keys of the dicts of one class's
# instances, so a hash that starts with many fields uses such a dict, at under half the memory.
_FEW_PARTS: Final = 8
_Record: Final = type("_Record", (), {})


def fields_at(db: Keyspace, key: str) -> dict[str, str]:
    """The hash at a key. Do not write to an empty one, which all missing keys share."""
    fields = db.data.get(key, _NO_FIELDS)
    if type(fields) is not dict:
        raise wrong_type(fields)
    return fields


def HGET(db: Keyspace, key: str, name: str) -> str | None:
    return fields_at(db, key).get(name)


def HMGET(db: Keyspace, key: str, name: str, *more: str) -> list[str | None]:
    fields = fields_at(db, key)
    values = [fields.get(name)]
    for other in more:
        values.append(fields.get(other))
    return values


def HGETALL(db: Keyspace, key: str) -> list[str]:
    """Replies in sorted order, as on every engine. The server reorders the reply for clients."""
    fields = fields_at(db, key)
    parts = [""] * (2 * len(fields))
    for index, name in enumerate(sorted(fields)):
        parts[2 * index] = name
        parts[2 * index + 1] = fields[name]
    return parts


def HEXISTS(db: Keyspace, key: str, name: str) -> int:
    return 1 if name in fields_at(db, key) else 0


def HLEN(db: Keyspace, key: str) -> int:
    return len(fields_at(db, key))


def HSET(db: Keyspace, key: str, *parts: str) -> int:
    return _set_fields(db, key, parts)


def HMSET(db: Keyspace, key: str, *parts: str) -> Status:
    _set_fields(db, key, parts)
    return OK


def HINCRBY(db: Keyspace, key: str, name: str, step: str) -> int:
    total = integer(step)
    old = fields_at(db, key).get(name)
    if old is not None:
        total += integer(old, "ERR hash value is not an integer")
    if total.bit_length() > 63:
        raise UnsupportedError
    _set_fields(db, key, (name, _NUMERALS[total] if 0 <= total < 100 else str(total)))
    return total


def HDEL(db: Keyspace, key: str, name: str, *more: str) -> int:
    fields, deleted = fields_at(db, key), 0
    for each in (name, *more):
        if fields.pop(each, None) is not None:
            db.log.deleted_fields.append((key, each))
            deleted += 1
    if not fields:
        db.delete(key)
    return deleted


def _set_fields(db: Keyspace, key: str, parts: tuple[str, ...]) -> int:
    if not parts or len(parts) % 2:
        raise UnsupportedError
    fields = fields_at(db, key)
    if fields is _NO_FIELDS:
        fields = db.data[key] = vars(_Record()) if len(parts) > _FEW_PARTS else {}
    before = len(fields)
    if len(parts) == 2:
        fields[parts[0]] = parts[1]
    else:
        for index in range(0, len(parts), 2):
            fields[parts[index]] = parts[index + 1]
    db.log.fields.append((key, parts))
    return len(fields) - before
