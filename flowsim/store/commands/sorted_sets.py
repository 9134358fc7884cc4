"""Sorted sets and their commands."""

from collections.abc import Sequence
from functools import lru_cache
from math import inf, isnan, nextafter
from typing import Final

from sortedcontainers import SortedList

from flowsim.store.base import RedisError
from flowsim.store.keyspace import NOT_A_FLOAT, Keyspace, UnsupportedError, integer, span

Entry = tuple[float, str]

_NOT_A_BOUND: Final = "ERR min or max is not a float"


class SortedSet:
    """Scores by member. The order is worked out when first asked for, which is often never."""

    def __init__(self) -> None:
        self.scores: dict[str, float] = {}
        self._index: SortedList[Entry] | None = None
        self._first: Entry | None = None  # cached, as workers keep asking for the next delayed job

    def __len__(self) -> int:
        return len(self.scores)

    def copy(self) -> "SortedSet":
        twin = SortedSet()
        twin.scores.update(self.scores)
        return twin

    def add(self, member: str, score: float) -> None:
        if self._index is not None or self._first is not None:
            self.remove(member)
        if self._index is not None:
            self._index.add((score, member))
        if self._first is not None:
            self._first = min(self._first, (score, member))
        self.scores[member] = score

    def remove(self, member: str) -> bool:
        score = self.scores.pop(member, None)
        if score is not None and self._index is not None:
            self._index.remove((score, member))
        if self._first is not None and self._first[1] == member:
            self._first = None
        return score is not None

    def first(self) -> Entry:
        if self._first is None and len(self.scores) <= 2:  # such as a queue's marker
            return min([(score, member) for member, score in self.scores.items()])
        if self._first is None:
            self._first = self._ordered()[0]
        return self._first

    def at(self, ranks: range) -> Sequence[Entry]:
        """The entries with these ranks, which may run backwards."""
        if not ranks:
            return ()
        if len(ranks) == 1 and ranks[0] == 0:
            return [self.first()]
        low, high = sorted((ranks[0], ranks[-1]))
        return self._ordered()[low : high + 1][:: ranks.step]

    def ranks_between(self, low: float, high: float) -> range:
        """The ranks of the entries whose scores lie in this closed interval."""
        ordered = self._ordered()
        start = ordered.bisect_left((low, ""))
        stop = len(ordered) if high == inf else ordered.bisect_left((nextafter(high, inf), ""))
        return range(start, max(start, stop))

    def first_between(self, low: float, high: float, most: int) -> list[Entry]:
        """The first entries whose scores lie in this closed interval, or all if `most` is < 0."""
        ordered, found = self._ordered(), list[Entry]()
        for entry in ordered if low <= self.first()[0] else ordered.irange((low, "")):
            if entry[0] > high or len(found) == most:
                break
            found.append(entry)
        return found

    def _ordered(self) -> "SortedList[Entry]":
        if self._index is None:
            self._index = SortedList((score, member) for member, score in self.scores.items())
        return self._index


def ZADD(db: Keyspace, key: str, score: str, member: str) -> int:
    number = parse_score(score)
    entries = db.find_or_create(key, SortedSet)
    old = entries.scores.get(member)
    if old != number:
        entries.add(member, number)
        db.log.changes.append((key, member))
    return 1 if old is None else 0


def ZREM(db: Keyspace, key: str, member: str, *more: str) -> int:
    return _remove(db, key, (member, *more))


def ZCARD(db: Keyspace, key: str) -> int:
    entries = db.find(key, SortedSet)
    return 0 if entries is None else len(entries.scores)


def ZSCORE(db: Keyspace, key: str, member: str) -> str | None:
    entries = db.find(key, SortedSet)
    score = None if entries is None else entries.scores.get(member)
    return None if score is None else _score_text(score)


def ZCOUNT(db: Keyspace, key: str, low: str, high: str) -> int:
    lowest, highest = _bound(low, inf), _bound(high, -inf)
    entries = db.find(key, SortedSet)
    return 0 if entries is None else len(entries.ranks_between(lowest, highest))


def ZPOPMIN(db: Keyspace, key: str) -> list[str]:
    entries = db.find(key, SortedSet)
    if entries is None:
        return []
    score, member = entries.first()
    _remove(db, key, (member,))
    return [member, _score_text(score)]


def BZPOPMIN(db: Keyspace, key: str, _timeout: str) -> list[str] | None:
    """Tries once without blocking. The server does the waiting."""
    popped = ZPOPMIN(db, key)
    return [key, *popped] if popped else None


def ZRANGE(db: Keyspace, key: str, start: str, stop: str, option: str = "") -> list[str]:
    return _by_rank(db, key, start, stop, option, 1)


def ZREVRANGE(db: Keyspace, key: str, start: str, stop: str, option: str = "") -> list[str]:
    return _by_rank(db, key, start, stop, option, -1)


def ZRANGEBYSCORE(db: Keyspace, key: str, low: str, high: str, *options: str) -> list[str]:
    if key not in db.data and low.isdigit() and high.isdigit():
        return []  # a shortcut for each fetch from a queue with no delayed jobs
    return _by_score(db, key, low, high, options, 1)


def ZREVRANGEBYSCORE(db: Keyspace, key: str, high: str, low: str, *options: str) -> list[str]:
    return _by_score(db, key, low, high, options, -1)


def ZREMRANGEBYRANK(db: Keyspace, key: str, start: str, stop: str) -> int:
    return _remove(db, key, ZRANGE(db, key, start, stop))


def ZREMRANGEBYSCORE(db: Keyspace, key: str, low: str, high: str) -> int:
    return _remove(db, key, ZRANGEBYSCORE(db, key, low, high))


def parse_score(word: str, error: str = NOT_A_FLOAT) -> float:
    if word == "0":
        return 0.0  # a marker's score, and the start of most ranges
    if len(word) < 19 and word.isascii() and word.isdigit():
        return float(int(word))  # a timestamp, which Python is slow to parse as a float
    try:
        number = float(word)
    except ValueError:
        raise RedisError(error) from None
    if isnan(number) or "_" in word:
        raise RedisError(error)
    return number + 0.0  # which turns -0.0 into 0.0, as Redis does in a small set


def _bound(word: str, inwards: float) -> float:
    """Parses a score bound. An exclusive one, `(5`, becomes the next float towards `inwards`."""
    if word.startswith("("):
        return nextafter(parse_score(word[1:] or "0", _NOT_A_BOUND), inwards)
    return parse_score(word or "0", _NOT_A_BOUND)


def _score_text(score: float) -> str:
    if score and -1e17 < score < 1e17 and score == (whole := int(score)):
        return str(whole)  # the same text, made many times more quickly
    return f"{score:.17g}"


def _remove(db: Keyspace, key: str, members: Sequence[str]) -> int:
    entries = db.find(key, SortedSet)
    if entries is None:
        return 0
    removed = 0
    for member in members:
        removed += 1 if entries.remove(member) else 0
    if not entries.scores:
        db.delete(key)
    return removed


def _members(entries: Sequence[Entry], with_scores: bool) -> list[str]:
    if with_scores:
        return [part for score, member in entries for part in (member, _score_text(score))]
    return [member for _, member in entries]


def _by_rank(db: Keyspace, key: str, start: str, stop: str, option: str, step: int) -> list[str]:
    if option and option.upper() != "WITHSCORES":
        raise UnsupportedError
    first, last = integer(start), integer(stop)
    entries = db.find(key, SortedSet)
    if entries is None:
        return []
    if first == last == 0 and step == 1:
        return _members([entries.first()], bool(option))
    wanted = span(first, last, len(entries))
    ranks = range(len(entries))[::step][wanted.start : wanted.stop]
    return _members(entries.at(ranks), bool(option))


@lru_cache(maxsize=64)
def _range_options(options: tuple[str, ...]) -> tuple[bool, int, int]:
    """Whether WITHSCORES is among the options, and the offset and count of their LIMIT."""
    rest = [word for word in options if word.upper() != "WITHSCORES"]
    if rest and (len(rest) != 3 or rest[0].upper() != "LIMIT"):
        raise UnsupportedError
    offset, count = (integer(rest[1]), integer(rest[2])) if rest else (0, -1)
    return len(rest) < len(options), offset, count


def _by_score(
    db: Keyspace, key: str, low: str, high: str, options: tuple[str, ...], step: int
) -> list[str]:
    with_scores, offset, count = _range_options(options)
    lowest, highest = _bound(low, inf), _bound(high, -inf)
    entries = db.find(key, SortedSet)
    if entries is None or offset < 0 or highest < entries.first()[0]:
        return []
    if step == 1 and not offset:  # as when a fetch promotes delayed jobs
        return _members(entries.first_between(lowest, highest, count), with_scores)
    ranks = entries.ranks_between(lowest, highest)[::step][offset:]
    return _members(entries.at(ranks if count < 0 else ranks[:count]), with_scores)
