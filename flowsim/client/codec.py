"""How values and options are written in Redis."""

from collections.abc import Callable, Mapping
from typing import Any

import orjson
import ormsgpack

Json = dict[str, Any]

POLICIES = {
    "removeDependencyOnFailure": "rdof",
    "failParentOnFailure": "fpof",
    "continueParentOnFailure": "cpof",
    "ignoreDependencyOnFailure": "idof",
}
_SHORT_NAMES = {**POLICIES, "deduplication": "de", "keepLogs": "kl"}
_LONG_NAMES = {short: name for name, short in _SHORT_NAMES.items()}

_JSON_OPTIONS = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY

from_json = orjson.loads
pack: Callable[[object], bytes] = ormsgpack.packb


def to_json(value: object) -> str:
    """Like JSON.stringify, down to NaN becoming null. Raises TypeError where that throws."""
    return orjson.dumps(value, option=_JSON_OPTIONS).decode()


def from_lua_json(text: str) -> Any:
    """With sorted keys, since each engine's cjson writes them in an order of its own."""
    return orjson.loads(orjson.dumps(orjson.loads(text), option=orjson.OPT_SORT_KEYS))


def pairs(reply: list[str] | dict[str, str]) -> dict[str, str]:
    if isinstance(reply, dict):
        return reply
    parts = iter(reply)
    return dict(zip(parts, parts, strict=True))


def shorten(opts: Mapping[str, Any]) -> Json:
    return {_SHORT_NAMES.get(name, name): value for name, value in opts.items()}


def lengthen(opts: Mapping[str, Any]) -> Json:
    return {_LONG_NAMES.get(name, name): value for name, value in opts.items()}
