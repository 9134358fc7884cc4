"""Commands that store places in a sorted set and read them back. Searches are not simulated.

A place's score is its longitude and latitude as two integers, with their bits interleaved.
"""

from fractions import Fraction
from math import asin, cos, radians, sin, sqrt

from flowsim.store.base import RedisError
from flowsim.store.commands.floats import fixed_point
from flowsim.store.commands.sorted_sets import ZADD, ZSCORE, SortedSet, parse_score
from flowsim.store.keyspace import SYNTAX_ERROR, Keyspace

_BITS = 26
_LIMITS = 180.0, 85.05112878  # of longitude and of latitude, on either side of zero
_EARTH_RADIUS = 6372797.560856
_METRES = {"m": 1.0, "km": 1000.0, "ft": 0.3048, "mi": 1609.34}


def GEOADD(db: Keyspace, key: str, *words: str) -> int:
    flags = set()
    while words and words[0].upper() in ("NX", "XX", "CH"):
        flags.add(words[0].upper())
        words = words[1:]
    if not words or len(words) % 3 or {"NX", "XX"} <= flags:
        raise RedisError(SYNTAX_ERROR)
    places = [(words[at + 2], _score(*words[at : at + 2])) for at in range(0, len(words), 3)]
    count = 0
    for member, score in places:
        old = ZSCORE(db, key, member)
        if ("XX" if old is None else "NX") not in flags:
            ZADD(db, key, score, member)
            count += old != score if "CH" in flags else old is None
    return count


def GEOPOS(db: Keyspace, key: str, *members: str) -> list[list[str] | None]:
    places = _places(db, key, *members)
    return [[fixed_point(Fraction(angle)) for angle in place] or None for place in places]


def GEODIST(db: Keyspace, key: str, first: str, second: str, *unit: str) -> str | None:
    if (metres := _METRES.get(" ".join(unit).lower() if unit else "m")) is None:
        raise RedisError("ERR unsupported unit provided. please use M, KM, FT, MI")
    start, end = _places(db, key, first, second)
    if not start or not end:
        return None
    east, north, other_east, other_north = map(radians, start + end)
    across, up = sin((other_east - east) / 2), sin((other_north - north) / 2)
    angle = 2 * asin(sqrt(up * up + cos(north) * cos(other_north) * across * across))
    return f"{angle * _EARTH_RADIUS / metres:.4f}"


def _score(*position: str) -> str:
    angles = [parse_score(word) for word in position]
    if any(abs(angle) > limit for angle, limit in zip(angles, _LIMITS, strict=True)):
        raise RedisError(f"ERR invalid longitude,latitude pair {angles[0]:f},{angles[1]:f}")
    east, north = (
        f"{int((angle + limit) / (2 * limit) * 2**_BITS):032b}"
        for angle, limit in zip(angles, _LIMITS, strict=True)
    )
    return str(int("".join(map(str.__add__, east, north)), 2))


def _places(db: Keyspace, key: str, *members: str) -> list[list[float]]:
    """The longitude and latitude of each member, or an empty list for one that is missing."""
    scores = (db.find(key, SortedSet) or SortedSet()).scores
    return [_position(scores[member]) if member in scores else [] for member in members]


def _position(score: float) -> list[float]:
    """The middle of the cell that a score names."""
    bits, position = f"{int(min(abs(score), 2**63)):064b}", []
    for cell, limit in zip((int(bits[::2], 2), int(bits[1::2], 2)), _LIMITS, strict=True):
        low, high = (edge / 2**_BITS * 2 * limit - limit for edge in (cell, cell + 1))
        position.append(min((low + high) / 2, limit))
    return position
