"""Streams without consumer groups, and their commands."""

from bisect import bisect_right
from typing import Any, Final

from flowsim.store.keyspace import Keyspace, UnsupportedError, integer

# Milliseconds, and a number within that millisecond.
EntryId = tuple[int, int]

# Redis keeps entries in nodes of at most this size, and `MAXLEN ~` drops only whole nodes.
_ENTRIES_PER_NODE: Final = 100
_BYTES_PER_NODE: Final = 4096
_HIGHEST: Final = 2**64


class Stream:
    def __init__(self, last_time: int = 0, last_number: int = 0) -> None:
        self.ids: list[str] = []
        self._last_time = last_time
        self._last_number = last_number
        self._time_prefix = f"{last_time}-"
        self.entries: list[tuple[str, ...]] = []
        self.trimmed = 0  # how many entries have been dropped
        self._full_first_node = 0  # the length of the oldest node once it is full, or else 0

    def __len__(self) -> int:
        return len(self.ids)

    def copy(self) -> "Stream":
        twin = Stream(self._last_time, self._last_number)
        twin.ids, twin.entries, twin.trimmed = self.ids.copy(), self.entries.copy(), self.trimmed
        return twin

    @property
    def last_id(self) -> str:
        return self._time_prefix + str(self._last_number)

    def add(self, now: int, fields: tuple[str, ...]) -> str:
        if now > self._last_time:
            self._last_time, self._last_number, self._time_prefix = now, 0, f"{now}-"
        else:
            self._last_number += 1
        entry_id = self._time_prefix + str(self._last_number)
        self.ids.append(entry_id)
        self.entries.append(fields)
        return entry_id

    def position_after(self, entry_id: EntryId) -> int:
        return bisect_right(self.ids, entry_id, key=parse_id)

    def trim(self, length: int) -> int:
        """Drop the nodes that can go without leaving fewer entries than this."""
        before = len(self.ids)
        if before < length + self._full_first_node:
            return 0
        while len(self.ids) > length and len(self.ids) - self._first_node() >= length:
            del self.ids[: self._first_node()], self.entries[: self._first_node()]
            self._full_first_node = 0
        self.trimmed += before - len(self.ids)
        return before - len(self.ids)

    def _first_node(self) -> int:
        """How many entries the oldest node has."""
        if self._full_first_node:
            return self._full_first_node
        first, size = self.entries[0], 0
        for count, fields in enumerate(self.entries[:_ENTRIES_PER_NODE], 1):
            size += _stored_size(fields, first)
            if size >= _BYTES_PER_NODE or count == _ENTRIES_PER_NODE:
                self._full_first_node = count
                return count
        return len(self.entries)

    def read(self, start: int, stop: int) -> list[Any]:
        ids, entries = self.ids[start:stop], self.entries[start:stop]
        return [[ids[at], list(entries[at])] for at in range(len(ids))]


def _stored_size(fields: tuple[str, ...], first: tuple[str, ...]) -> int:
    """An entry's bytes in a node. Redis omits field names that match the node's first entry."""
    names = values = 0
    is_alike = len(fields) == len(first)
    for at in range(0, len(fields), 2):
        is_alike = is_alike and fields[at] == first[at]
        names += 2 + len(fields[at])
        values += 2 + len(fields[at + 1])
    return 10 + values + (0 if is_alike else names)


def parse_id(word: str, missing_number: int = 0) -> EntryId:
    time, dash, number = word.partition("-")
    if not time.isdigit() or (dash and not number.isdigit()):
        raise UnsupportedError
    return int(time), int(number) if dash else missing_number


def XADD(db: Keyspace, key: str, *words: str) -> str:
    start = 0
    if len(words) > 5 and words[0] == "MAXLEN" and words[1] == "~" and words[2].isdigit():
        start = 3
    if len(words) < 3 or words[start] != "*" or not (len(words) - start) % 2:
        raise UnsupportedError
    stream = db.data.get(key)
    if not isinstance(stream, Stream):
        stream = db.find_or_create(key, Stream)
    fields = words[start + 1 :]
    entry_id = stream.add(db.now, fields)
    db.log.entries.append((key, fields))
    if start:
        stream.trim(integer(words[2]))
    if key in db.awaited:
        db.awaited[key](key)
    return entry_id


def XTRIM(db: Keyspace, key: str, strategy: str, sign: str, length: str) -> int:
    if strategy != "MAXLEN" or sign != "~" or not length.isdigit():
        raise UnsupportedError
    stream = db.find(key, Stream)
    return 0 if stream is None else stream.trim(integer(length))


def XLEN(db: Keyspace, key: str) -> int:
    return len(db.find(key, Stream) or ())


def XRANGE(db: Keyspace, key: str, first: str, last: str) -> list[Any]:
    low = (0, 0) if first == "-" else parse_id(first)
    high = (_HIGHEST, 0) if last == "+" else parse_id(last, _HIGHEST)
    stream = db.find(key, Stream) or Stream()
    return stream.read(stream.position_after((low[0], low[1] - 1)), stream.position_after(high))


def XREAD(db: Keyspace, *words: str) -> list[Any] | None:
    """Reads without blocking. The server takes BLOCK out of the command and does the waiting."""
    count = 0
    if len(words) > 2 and words[0].upper() == "COUNT":
        count, words = max(integer(words[1]), 0), words[2:]
    if len(words) < 3 or words[0].upper() != "STREAMS" or not len(words) % 2:
        raise UnsupportedError
    middle, found = len(words) // 2 + 1, []
    for key, after in zip(words[1:middle], words[middle:], strict=True):
        seen, stream = parse_id(after), db.find(key, Stream) or Stream()
        start = stream.position_after(seen)
        if start < len(stream):
            found.append([key, stream.read(start, start + (count or len(stream)))])
    return found or None
