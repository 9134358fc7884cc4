"""Redis's memory: how much is in use, its limit, and which keys are evicted to stay within it."""

import re
from collections.abc import Callable, Sequence
from random import Random
from typing import Annotated, Literal, get_args

from pydantic import PlainValidator, WithJsonSchema

from flowsim.store.keyspace import Keyspace
from flowsim.store.meter import Meter

Policy = Literal[
    "volatile-lru",
    "volatile-lfu",
    "volatile-random",
    "volatile-ttl",
    "allkeys-lru",
    "allkeys-lfu",
    "allkeys-random",
    "noeviction",
]
POLICIES: tuple[Policy, ...] = get_args(Policy)

# What Redis 7.0 uses with no keys, once a few BullMQ clients have connected and sent their scripts.
EMPTY_SERVER = 1_400_000

_UNITS = {"": 1, "b": 1, "k": 10**3, "m": 10**6, "g": 10**9, "kb": 2**10, "mb": 2**20, "gb": 2**30}
_SIZE = r"^\s*(\d{1,19}(?:\.\d+)?)\s*([kKmMgG]?[bB]?)\s*$"
# Redis samples 5 keys for each eviction, and keeps the best of earlier samples in a pool.
_SAMPLES, _POOL = 5, 16
_FIRST_FREQUENCY, _FREQUENCY_FACTOR = 5, 10  # of Redis's logarithmic counter of a key's uses
_FEW_KEYS = 200
_MOVES = frozenset(["BLMOVE", "BRPOPLPUSH", "COPY", "LMOVE", "RENAME", "RPOPLPUSH", "SMOVE"])

Place = tuple[int, str]  # a database and a key


def size_in_bytes(value: object) -> int:
    """Bytes, from a number or from a text in the units of redis.conf."""
    written = re.match(_SIZE, str(value)) if isinstance(value, int | float | str) else None
    if written is None:
        raise ValueError("write a number of bytes, or a size such as 512kb, 4mb or 1gb")
    number, unit = written.groups()
    size = round((float if "." in number else int)(number) * _UNITS[unit.lower()])
    if size >= 2**63:
        raise ValueError("write a smaller size, or 0 for no limit")
    return size


Size = Annotated[
    int | str,
    PlainValidator(size_in_bytes),
    WithJsonSchema({"anyOf": [{"type": "number"}, {"type": "string", "pattern": _SIZE}]}),
]


class Memory:
    """The memory of one server. Commands are followed only while `limit` is set."""

    def __init__(self, keyspace: Keyspace) -> None:
        self.limit = 0  # in bytes, or 0 for none
        self.policy: Policy = "noeviction"
        self.evicted_keys = 0
        # Called when use may have crossed the limit, since `used` was last asked for.
        self.on_change: Callable[[], None] = lambda: None
        # When a key was last used, for one that has not been since the limit was set.
        self.earlier_use: Callable[[str], int] = lambda key: 0
        self._keyspace = keyspace
        self._meters: dict[int, Meter] = {}
        self._has_changed = False
        self._last_count = 0, 0  # the keys, and their bytes
        self._uses: dict[Place, tuple[int, int]] = {}  # the last one's time, and the frequency
        self._candidates: list[Place] = []  # may hold keys that have gone, and some twice
        self._pool: list[Place] = []
        self._chance = Random(0)

    def set_limit(self, limit: int, policy: Policy) -> None:
        self.limit, self.policy = limit, policy
        self._chance = Random(self._keyspace.draw())
        self.recount()

    def recount(self) -> None:
        """Start the accounts again, from the keys as they are."""
        self._meters = self._new_meters() if self.limit else {}
        self._uses, self._candidates, self._pool = {}, [], []

    def used(self) -> int:
        meters = self._meters if self.limit else self._new_meters()
        for meter in meters.values():
            meter.settle()
        self._has_changed = False
        return EMPTY_SERVER + sum(meter.memory for meter in meters.values())

    def roughly_used(self) -> int:
        """Like `used`, but cheap enough for the INFO that each client sends as it connects."""
        keys = sum(len(data) for data, _ in self._keyspace.databases.values())
        counted, size = self._last_count
        if self.limit or keys <= _FEW_KEYS or abs(keys - counted) > counted // 10:
            counted, size = self._last_count = keys, self.used() - EMPTY_SERVER
        return EMPTY_SERVER + size * keys // max(counted, 1)

    def note(self, words: Sequence[str], is_write: bool) -> None:
        """Follow a command that is about to run."""
        keyspace = self._keyspace
        if is_write:
            if keyspace.selected not in self._meters:
                self._meters[keyspace.selected] = Meter(keyspace)
            if words[0].startswith("FLUSH"):
                for meter in self._meters.values():
                    meter.note_all_keys()
            else:
                self._meters[keyspace.selected].note_write(words[0], words[1:])
            self._note_change()
        if self.policy != "noeviction" and len(words) > 1 and words[0] not in ("EXISTS", "TYPE"):
            for key in words[1 : 3 if words[0] in _MOVES else 2]:
                self._note_use((keyspace.selected, key), is_write)

    def note_deletion(self, database: int, key: str) -> None:
        """Follow a key that has expired or been evicted."""
        was_over = self.used() > self.limit
        self._meters[database].changed[key] = None
        self._uses.pop((database, key), None)
        if was_over and self.used() <= self.limit:
            self.on_change()

    def next_to_evict(self) -> Place | None:
        """The key that the policy gives up next, if there is any."""
        if self.policy == "noeviction":
            return None
        if not self._candidates:
            self._list_candidates()
        is_random = self.policy.endswith("random")
        pool = dict.fromkeys(filter(self._may_evict, self._pool))
        candidates, wanted = self._candidates, 1 if is_random else _SAMPLES
        while candidates and wanted:
            at = self._chance.randrange(len(candidates))
            if self._may_evict(candidates[at]):
                pool[candidates[at]] = None
                wanted -= 1
            else:
                candidates[at] = candidates[-1]
                candidates.pop()
        if not pool:
            return None
        best, *self._pool = sorted(pool, key=self._worth)[:_POOL]
        return best

    def _new_meters(self) -> dict[int, Meter]:
        keyspace, selected, meters = self._keyspace, self._keyspace.selected, {}
        for database in keyspace.databases:
            keyspace.select(database)
            meters[database] = Meter(keyspace)
        keyspace.select(selected)
        return meters

    def _note_change(self) -> None:
        if not self._has_changed:
            self._has_changed = True
            self.on_change()

    def _note_use(self, place: Place, is_write: bool) -> None:
        if not is_write and place[1] not in self._keyspace.data:
            return
        frequency = _FIRST_FREQUENCY
        if self.policy.endswith("lfu") and place[1] in self._keyspace.data:
            frequency = self._frequency(place)
            odds = max(frequency - _FIRST_FREQUENCY, 0) * _FREQUENCY_FACTOR + 1
            frequency += self._chance.random() * odds < 1
        self._uses[place] = self._keyspace.now, frequency
        if is_write and self._candidates and not self._may_evict(place):
            self._candidates.append(place)  # the command may be about to make it evictable
        if len(self._uses) + len(self._candidates) > 4 * len(self._keyspace.data) + 1000:
            self._forget_missing_keys()

    def _forget_missing_keys(self) -> None:
        databases = self._keyspace.databases
        if len(self._uses) + len(self._candidates) > 4 * sum(len(d) for d, _ in databases.values()):
            self._uses = {p: use for p, use in self._uses.items() if p[1] in databases[p[0]][0]}
            self._candidates = []

    def _list_candidates(self) -> None:
        part = self.policy.startswith("volatile")
        databases = self._keyspace.databases.items()
        self._candidates = [(number, key) for number, parts in databases for key in parts[part]]

    def _may_evict(self, place: Place) -> bool:
        data, deadlines = self._keyspace.databases[place[0]]
        return place[1] in (deadlines if self.policy.startswith("volatile") else data)

    def _last_use(self, place: Place) -> tuple[int, int]:
        return self._uses.get(place) or (self.earlier_use(place[1]), _FIRST_FREQUENCY)

    def _frequency(self, place: Place) -> int:
        """The counter of a key's uses, which loses one for each idle minute."""
        time, frequency = self._last_use(place)
        return max(frequency - (self._keyspace.now // 60_000 - time // 60_000), 0)

    def _worth(self, place: Place) -> int:
        if self.policy == "volatile-ttl":
            return self._keyspace.databases[place[0]][1][place[1]]
        if self.policy.endswith("lfu"):
            return self._frequency(place)
        return self._last_use(place)[0] // 1000  # Redis keeps it in seconds
