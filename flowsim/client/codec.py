"""How values and options are written in Redis."""

import json
from typing import Any, Final

import orjson
from ormsgpack import packb

from flowsim.client.javascript import ORJSON_OPTIONS, stringify, well_formed
from flowsim.support.option_names import POLICIES

Json = dict[str, Any]

_SHORT_NAMES: Final = {**POLICIES, "deduplication": "de", "keepLogs": "kl"}
_LONG_NAMES: Final = {short: name for name, short in _SHORT_NAMES.items()}


def from_json(text: str | bytes) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:  # it refuses half of a surrogate pair, which JavaScript keeps
        return json.loads(text)


def to_json(value: object) -> str:
    """JSON that keeps Python's numbers as they are. Values for Redis go through `stringify`."""
    try:
        return orjson.dumps(value, option=ORJSON_OPTIONS).decode()
    except TypeError:
        return stringify(value)


def from_lua_json(text: str) -> Any:
    """Parses JSON from cjson, sorting its keys and undoing its exponents on large integers."""
    ordered = orjson.dumps(orjson.loads(text), option=orjson.OPT_SORT_KEYS)
    return orjson.loads(stringify(orjson.loads(ordered)) if "e+" in text else ordered)


def pack(value: object) -> bytes:
    try:
        return packb(value)
    except TypeError:
        # The second pass turns an integer over 64 bits into a double, as JavaScript holds it.
        return packb(orjson.loads(stringify(with_valid_text(value))))


def with_valid_text(value: Any) -> Any:
    """A copy of options or arguments in which every string is valid Unicode."""
    if isinstance(value, dict):
        return {with_valid_text(key): with_valid_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [with_valid_text(item) for item in value]
    return well_formed(value) if isinstance(value, str) else value


def pairs(reply: list[str]) -> dict[str, str]:
    """A reply of alternating names and values, as a dict."""
    return {reply[at]: reply[at + 1] for at in range(0, len(reply), 2)}


def shorten(opts: Json) -> Json:
    """Job options under the short names that BullMQ stores, such as `fpof`."""
    return {_SHORT_NAMES.get(name, name): value for name, value in opts.items()}


def lengthen(opts: Json) -> Json:
    return {_LONG_NAMES.get(name, name): value for name, value in opts.items()}
