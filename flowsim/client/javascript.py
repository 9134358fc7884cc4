"""JSON, numbers and text as JavaScript writes them."""

import json
import re
from decimal import Decimal
from math import isfinite
from typing import Any, Final

import orjson

from flowsim.support.errors import InputError, NotJson

MAX_SAFE_INTEGER = 2**53 - 1
ORJSON_OPTIONS: Final = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY

_DEEPEST = 250  # orjson, which writes results, stops at 255
_LARGEST_ARRAY_INDEX = 2**32 - 2
_ARRAY_INDEX = re.compile(r"0|[1-9][0-9]{0,9}")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
# What orjson writes differently: a long integer, an exponent, 1.0, or a key that is an index.
# A match inside a string only costs time.
_DIFFERS: Final = re.compile(r'[:,\[{](?:-?(?:\d{16}|[\d.]+(?:e|\.0\b))|"\d+":)')


def stringify(value: object) -> str:
    """`JSON.stringify`: every number is a double, NaN is null, and index keys come first."""
    try:
        text = orjson.dumps(value, option=ORJSON_OPTIONS).decode()
    except TypeError:
        return _write(value, ())
    if text == "{}" or not _DIFFERS.search(f",{text}"):
        return text
    return _write(value, ())


def number(value: float) -> str:
    """`String(value)` for a finite number."""
    shortest = Decimal(repr(float(value))).normalize()
    if not value:
        return "0"
    return f"{shortest:f}" if 1e-6 <= abs(float(value)) < 1e21 else f"{shortest:e}"


def well_formed(text: str) -> str:
    """Text as Node sends it to Redis, with U+FFFD for each half of a surrogate pair."""
    return text if text.isascii() else _through_utf16(text, "replace")


def well_formed_json(text: str) -> str:
    """JSON in whose strings no half of a surrogate pair is left."""
    if "\\ud" not in text:
        return text
    return well_formed(json.dumps(json.loads(text), ensure_ascii=False, separators=(",", ":")))


def _through_utf16(text: str, errors: str) -> str:
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", errors)


def _write(value: Any, ancestors: tuple[int, ...]) -> str:
    if isinstance(value, str):
        quoted = json.dumps(_through_utf16(value, "surrogatepass"), ensure_ascii=False)
        return _SURROGATE.sub(lambda half: f"\\u{ord(half[0]):x}", quoted)
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float):
        try:
            return number(value) if isfinite(value) else "null"
        except OverflowError:  # Infinity, to JavaScript
            return "null"
    if not isinstance(value, dict | list | tuple):
        return _write(_as_plain_json(value), ancestors)
    if id(value) in ancestors:
        raise NotJson("Converting circular structure to JSON")
    if len(ancestors) == _DEEPEST:
        raise InputError(f"flowsim cannot store a value nested over {_DEEPEST} deep. Flatten it.")
    ancestors += (id(value),)
    if not isinstance(value, dict):
        return f"[{','.join([_write(item, ancestors) for item in value])}]"
    members = {_key(key): item for key, item in value.items()}
    keys = sorted(members, key=_property_order)
    return f"{{{','.join([f'{_write(k, ())}:{_write(members[k], ancestors)}' for k in keys])}}}"


def _as_plain_json(value: object) -> Any:
    """A date, a dataclass, an array or the like, as orjson writes it."""
    try:
        return orjson.loads(orjson.dumps(value, option=ORJSON_OPTIONS))
    except TypeError as error:
        raise NotJson(str(error)) from None


def _key(key: object) -> str:
    if isinstance(key, str):
        return key
    if isinstance(key, int | float):
        return _write(key, ())
    (text,) = _as_plain_json({key: None})
    return str(text)


def _property_order(key: str) -> int:
    """An object's array indices come first, ascending. Other keys keep their order."""
    last = _LARGEST_ARRAY_INDEX + 1
    return min(int(key), last) if _ARRAY_INDEX.fullmatch(key) else last
