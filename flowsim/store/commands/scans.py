"""Commands that go through keys, fields or members in an order that Redis does not promise."""

import re
from collections.abc import Callable, Collection, Iterable
from fnmatch import translate
from hashlib import blake2b
from random import Random
from typing import Any, Final

from flowsim.store.base import RedisError
from flowsim.store.commands.hashes import fields_at
from flowsim.store.commands.keys import TYPE
from flowsim.store.commands.sets import members_at
from flowsim.store.commands.sorted_sets import ZRANGE, ZSCORE, SortedSet
from flowsim.store.keyspace import SYNTAX_ERROR, Keyspace, integer

# With its default settings, Redis keeps a hash this small in order, and returns it whole.
COMPACT_FIELDS: Final = 512
COMPACT_BYTES: Final = 64
_COMPACT_MEMBERS: Final = 128  # the same for a sorted set
_POSITIONS: Final = 10**8  # a cursor is the number of its scan times this, plus a position
_MOST_SCANS_KEPT: Final = 100


def is_compact(fields: dict[str, str]) -> bool:
    return len(fields) <= COMPACT_FIELDS and all(
        max(len(name), len(value)) <= COMPACT_BYTES for name, value in fields.items()
    )


def shuffled(seed: int, names: Iterable[str]) -> list[str]:
    """Orders names by the run's seed, as a server orders them by its random hash seed."""
    return sorted(names, key=lambda name: blake2b(f"{seed}\n{name}".encode()).digest())


def matcher(pattern: str) -> Callable[[str], object]:
    """A test for Redis's wildcards, which negate with `^` and escape with a backslash."""
    escaped = re.sub(
        r"\\(.)|\[\^",
        lambda found: "[!" if found[1] is None else re.sub(r"[*?[]", r"[\g<0>]", found[1]),
        pattern,
    )
    return re.compile(translate(escaped)).match


def KEYS(db: Keyspace, pattern: str) -> list[str]:
    return list(filter(matcher(pattern), db.data))


def RANDOMKEY(db: Keyspace) -> str | None:
    return Random(db.draw()).choice(list(db.data)) if db.data else None


def SCAN(db: Keyspace, cursor: str, *options: str) -> list[Any]:
    chosen = _options(options, "TYPE")
    following, keys = _page(db, db.data, cursor, chosen)
    if "TYPE" in chosen:
        keys = [key for key in keys if TYPE(db, key) == chosen["TYPE"].lower()]
    return [following, keys]


def SSCAN(db: Keyspace, key: str, cursor: str, *options: str) -> list[Any]:
    return list(_page(db, members_at(db, key), cursor, _options(options)))


def HSCAN(db: Keyspace, key: str, cursor: str, *options: str) -> list[Any]:
    fields = fields_at(db, key)
    following, names = _page(db, fields, cursor, _options(options), is_compact(fields))
    return [following, [part for name in names for part in (name, fields[name])]]


def ZSCAN(db: Keyspace, key: str, cursor: str, *options: str) -> list[Any]:
    scores = (db.find(key, SortedSet) or SortedSet()).scores
    is_whole = len(scores) <= _COMPACT_MEMBERS and max(map(len, scores), default=0) <= COMPACT_BYTES
    members = ZRANGE(db, key, "0", "-1") if is_whole else scores
    following, names = _page(db, members, cursor, _options(options), is_whole)
    return [following, [part for name in names for part in (name, ZSCORE(db, key, name))]]


def _options(words: tuple[str, ...], *more_names: str) -> dict[str, str]:
    chosen = dict(zip(map(str.upper, words[::2]), words[1::2], strict=False))
    if len(words) % 2 or not chosen.keys() <= {"MATCH", "COUNT", *more_names}:
        raise RedisError(SYNTAX_ERROR)
    return chosen


def _page(
    db: Keyspace,
    present: Collection[str],
    cursor: str,
    options: dict[str, str],
    is_whole: bool = False,
) -> tuple[str, list[str]]:
    """The next cursor and a page of names. A name that is there for a whole scan is returned."""
    number, start = divmod(integer(cursor or "0", "ERR invalid cursor"), _POSITIONS)
    if (count := integer(options.get("COUNT", "10"))) < 1:
        raise RedisError(SYNTAX_ERROR)
    fits = matcher(options.get("MATCH", "*"))
    if is_whole:
        return "0", list(filter(fits, present))
    if (order := db.scans.get(number)) is None:
        order, start = shuffled(db.seed, present), 0
        number = max(db.scans, default=0) + 1
        db.scans[number] = order
        db.scans.pop(number - _MOST_SCANS_KEPT, None)
    end = start + count
    names = [name for name in order[start:end] if name in present and fits(name)]
    return str(number * _POSITIONS + end if end < len(order) else 0), names
