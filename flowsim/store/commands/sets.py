"""Commands for sets."""

from typing import Final

from flowsim.store.keyspace import Keyspace, wrong_type

_NO_MEMBERS: Final[set[str]] = set()


def members_at(db: Keyspace, key: str) -> set[str]:
    """The set at a key. Do not write to an empty one, which all missing keys share."""
    members = db.data.get(key, _NO_MEMBERS)
    if type(members) is not set:
        raise wrong_type(members)
    return members


def SADD(db: Keyspace, key: str, member: str, *more: str) -> int:
    members = members_at(db, key)
    if members is _NO_MEMBERS:
        members = db.data[key] = set()
    before = len(members)
    members.add(member)
    members.update(more)
    return len(members) - before


def SREM(db: Keyspace, key: str, member: str, *more: str) -> int:
    members = members_at(db, key)
    before = len(members)
    if before:
        members.discard(member)
        for other in more:
            members.discard(other)
        if not members:
            db.delete(key)
    return before - len(members)


def SCARD(db: Keyspace, key: str) -> int:
    return len(members_at(db, key))


def SISMEMBER(db: Keyspace, key: str, member: str) -> int:
    return 1 if member in members_at(db, key) else 0


def SMEMBERS(db: Keyspace, key: str) -> list[str]:
    return sorted(members_at(db, key))
