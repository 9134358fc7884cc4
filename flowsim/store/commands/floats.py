"""Commands that add floats, which Redis does in x86-64's 80-bit `long double`."""

import re
from fractions import Fraction

from flowsim.store.base import RedisError
from flowsim.store.commands.hashes import HGET, HSET
from flowsim.store.commands.keys import GET
from flowsim.store.keyspace import NOT_A_FLOAT, Keyspace

_MANTISSA_BITS = 64
_DECIMALS = 17
_DECIMAL = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")


def INCRBYFLOAT(db: Keyspace, key: str, step: str) -> str:
    old = GET(db, key)
    total = db.data[key] = _sum(_parse("0" if old is None else old), _parse(step))
    return total


def HINCRBYFLOAT(db: Keyspace, key: str, name: str, step: str) -> str:
    amount, old = _parse(step), HGET(db, key, name)
    total = _sum(_parse("0" if old is None else old, "ERR hash value is not a float"), amount)
    HSET(db, key, name, total)
    return total


def fixed_point(number: Fraction) -> str:
    """A number as Redis shows a long double: to 17 decimals, without the zeros at the end."""
    scaled = round(number * 10**_DECIMALS)
    whole, decimals = divmod(abs(scaled), 10**_DECIMALS)
    return f"{'-' if scaled < 0 else ''}{whole}.{decimals:0{_DECIMALS}}".rstrip("0").rstrip(".")


def _sum(first: Fraction, second: Fraction) -> str:
    return fixed_point(_as_long_double(first + second))


def _parse(word: str, error: str = NOT_A_FLOAT) -> Fraction:
    if not _DECIMAL.fullmatch(word) or len(word) > 4000:
        raise RedisError(error)
    return _as_long_double(Fraction(word))


def _as_long_double(number: Fraction) -> Fraction:
    exponent = number.numerator.bit_length() - number.denominator.bit_length()
    if abs(number) >= Fraction(2) ** exponent:
        exponent += 1
    last_bit = Fraction(2) ** (exponent - _MANTISSA_BITS)
    return round(number / last_bit) * last_bit
