"""Takes back the latest writes, as a crash or a failover does.

Noting how to undo each command would slow every run. The journal only keeps the calls that were
made, and goes back by making the earlier ones again on a copy of the keys that they started from.
"""

from bisect import bisect_right
from collections.abc import Callable
from operator import itemgetter
from typing import Any, Final

from flowsim.store.keyspace import Foreign, Keyspace

# Unless `keep_writes` was called, the journal is dropped at this size, to keep long runs cheap.
MOST_UNASKED_BYTES: Final = 20_000_000
_BYTES_PER_ENTRY: Final = 300

# The Unix time in milliseconds, the database, how many random draws there had been, and the call.
Entry = tuple[int, int, int, Callable[..., object], tuple[Any, ...]]
Databases = dict[int, tuple[dict[Any, Any], dict[str, int]]]


class Journal:
    """The calls that may have written to a keyspace, since its keys were last copied."""

    def __init__(self, keyspace: Keyspace) -> None:
        self.is_kept = True
        self.is_wanted = False  # it is kept however long it grows
        self._keyspace = keyspace
        self._start: Databases = {}
        self._entries: list[Entry] = []
        self._safe = 0  # how many entries can no longer be lost
        self._bytes = 0

    def add(self, call: Callable[..., object], args: tuple[Any, ...], words: Any) -> None:
        """Note a call that is about to be made. `words` are its strings, for their size."""
        keyspace = self._keyspace
        self._entries.append((keyspace.now, keyspace.selected, keyspace.draws, call, args))
        if not self.is_wanted:
            self._bytes += _BYTES_PER_ENTRY + sum(map(len, words))
            if self._bytes > MOST_UNASKED_BYTES:
                self.drop()

    def drop(self) -> None:
        self.is_kept, self._start, self._entries = False, {}, []

    def make_safe(self) -> None:
        """Keep all that has been written so far from any later loss."""
        self._safe = len(self._entries)

    def start_afresh(self) -> None:
        """Copy the keys, so that the next loss need not repeat what has been written so far."""
        databases = self._keyspace.databases
        # fakeredis holds a Foreign value's contents, which cannot be copied from here.
        if self.is_kept and all(
            Foreign not in map(type, d.values()) for d, _ in databases.values()
        ):
            self._start, self._entries = _copied(databases), []
        self.make_safe()

    def lose_after(self, time: int | None) -> None:
        """Take back the writes that came after this Unix time, or with None all of them."""
        keyspace, entries = self._keyspace, self._entries
        now, selected, draws = keyspace.now, keyspace.selected, keyspace.draws
        if time is None:
            self._start, self._safe = {}, 0
        kept = 0 if time is None else bisect_right(entries, time, key=itemgetter(0))
        del entries[max(kept, self._safe) :]
        keyspace.load(_copied(self._start))
        for then, database, keyspace.draws, call, args in entries:
            keyspace.set_time(then)
            keyspace.select(database)
            call(*args)
            keyspace.log.clear()
        keyspace.set_time(now)
        keyspace.select(selected)
        keyspace.draws = draws
        keyspace.log.clear()


def _copied(databases: Databases) -> Databases:
    return {
        number: ({k: v if type(v) is str else v.copy() for k, v in data.items()}, dict(deadlines))
        for number, (data, deadlines) in databases.items()
    }
