"""Counts what a real Redis would do and hold for a keyspace's commands."""

from collections.abc import Iterable, Sequence
from itertools import islice
from operator import indexOf
from typing import Any, Final

from flowsim.store.catalog import WRITES
from flowsim.store.commands.lists import RedisList
from flowsim.store.commands.sorted_sets import SortedSet
from flowsim.store.commands.streams import Stream
from flowsim.store.keyspace import Foreign, Keyspace, span

# Bytes that Redis 7.0 spends beside the text, for a key and for each element of a value.
_PER_KEY: Final = 80
_PER_ELEMENT: dict[type, int] = {
    str: 0,
    dict: 62,
    set: 50,
    SortedSet: 100,
    RedisList: 2,
    Stream: 50,
}
_PER_PACKED_FIELD: Final = 5
_LONGEST_PACKED_VALUE: Final = 64
_MOST_FIELDS_TO_ADD_UP: Final = 32

# For a command that adds elements: where they start in its arguments, and how many make one.
_ADDS = {"HSET": (1, 2), "HMSET": (1, 2), "SADD": (1, 1), "LPUSH": (1, 1), "RPUSH": (1, 1)}
_ADDS |= {"ZADD": (2, 1), "XADD": (1, 1)}
_CHANGES = {"SET", "INCR", "HINCRBY", "HDEL", "SREM", "LPOP", "RPOP", "LREM", "LTRIM", "ZREM"}
_CHANGES |= {"ZPOPMIN", "ZREMRANGEBYRANK", "ZREMRANGEBYSCORE", "PEXPIRE", "XTRIM"}
_SCANS = {"LREM", "LPOS", "LRANGE", "SMEMBERS"}
_SAMPLED_ELEMENTS = 100


class Meter:
    """Totals of the commands that scripts send, the list elements they scan, and memory."""

    def __init__(self, keyspace: Keyspace) -> None:
        self.commands = self.scanned = self.stored_bytes = self.memory = 0
        self.changed: dict[str, None] = dict.fromkeys(keyspace.data)
        self.keyspace = keyspace
        self._data = keyspace.data
        self._sizes: dict[str, tuple[int, int]] = {}
        self._added: dict[str, list[int]] = {}  # bytes and elements added, for their mean size
        self._in_hash_order = False  # whether this script may be going through a set's members

    @property
    def keys(self) -> int:
        return len(self._data)

    def count(self, name: str, args: Sequence[str]) -> None:
        """Counts a script's command, before it runs."""
        self.commands += 1
        if name in WRITES:
            self.note_write(name, args)
        if name in _SCANS:
            self._scan(name, *args)

    def note_write(self, name: str, args: Sequence[str]) -> None:
        """Notes the keys whose sizes a command may change, before it runs."""
        if name in _ADDS:
            self.changed[key := args[0]] = None
            if (added := self._added.get(key)) is not None:
                start, parts = _ADDS[name]
                # A stream stores its fields' names once, so only the values of an entry count.
                is_entry = name == "XADD" and "*" in args
                words = args[args.index("*") + 2 :: 2] if is_entry else args[start:]
                added[0] += sum(map(len, words))
                added[1] += 1 if name == "XADD" else len(words) // parts
        elif name in _CHANGES:
            self.changed[args[0]] = None
        else:
            self.changed.update(dict.fromkeys(args))

    def note_all_keys(self) -> None:
        """Notes that any key may have changed, come or gone."""
        self.changed.update(dict.fromkeys([*self._sizes, *self._data]))

    def end_script(self) -> None:
        self._in_hash_order = False

    def settle(self) -> None:
        """Bring `stored_bytes` and `memory` up to date."""
        for key in self.changed:
            stored, memory = self._sizes.pop(key, (0, 0))
            if key in self._data:
                self._sizes[key] = now = self._size(key, self._data[key])
                stored, memory = stored - now[0], memory - now[1]
            else:
                self._added.pop(key, None)
            self.stored_bytes -= stored
            self.memory -= memory
        self.changed.clear()

    def _size(self, key: str, value: Any) -> tuple[int, int]:
        """The bytes of a key's text, and of the memory that Redis would use for it."""
        kind = type(value)
        overhead = _PER_ELEMENT.get(kind, 0)
        if kind is Foreign:  # whose contents are not known here
            return len(key), _PER_KEY + len(key)
        if kind is str:
            count, text = 1, len(value)
        elif kind is dict and len(value) <= _MOST_FIELDS_TO_ADD_UP:
            fields: dict[str, str] = value
            count, text, longest = len(fields), 0, 0
            for name, stored in fields.items():
                text += len(name) + len(stored)
                longest = max(longest, len(stored))
            if longest <= _LONGEST_PACKED_VALUE:
                overhead = _PER_PACKED_FIELD
        else:
            size, added = self._added.get(key) or self._added.setdefault(key, _sample(value))
            count = len(value)
            text = count * size // max(added, 1)
        return len(key) + text, _PER_KEY + len(key) + text + count * overhead

    def _scan(self, name: str, key: str, *args: Any) -> None:
        entries = self._data.get(key)
        if name == "SMEMBERS":
            self._in_hash_order = True
        elif type(entries) is not RedisList:
            return
        elif name == "LRANGE":
            self.scanned += len(span(int(args[0]), int(args[1]), len(entries)))
        elif args[-1] not in entries.items or (name == "LREM" and not int(args[0])):
            self.scanned += len(entries)
        elif self._in_hash_order:  # a server's order is random, so half is scanned on average
            self.scanned += (len(entries) + 1) // 2
        else:
            from_the_end = name == "LREM" and int(args[0]) < 0
            order = reversed(entries.items) if from_the_end else entries.items
            self.scanned += indexOf(order, args[-1]) + 1


def _sample(value: Any) -> list[int]:
    """The bytes and the number of some of a collection's elements."""
    if type(value) is set:  # all of them, since its order differs from process to process
        return [sum(map(len, value)), len(value)]
    elements: Iterable[str]
    if type(value) is Stream:
        elements = ("".join(entry[1::2]) for entry in value.entries)
    elif type(value) is dict:
        elements = (name + text for name, text in value.items())
    else:
        elements = value.items.values() if type(value) is RedisList else value.scores
    sizes = list(map(len, islice(elements, _SAMPLED_ELEMENTS)))
    return [sum(sizes), len(sizes)]
