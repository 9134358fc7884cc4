"""How values and options are written in Redis."""

from collections.abc import Mapping
from typing import Any

import orjson

Json = dict[str, Any]

POLICIES = {
    "removeDependencyOnFailure": "rdof",
    "failParentOnFailure": "fpof",
    "continueParentOnFailure": "cpof",
    "ignoreDependencyOnFailure": "idof",
}
_SHORT_NAMES = {**POLICIES, "deduplication": "de", "keepLogs": "kl"}
_LONG_NAMES = {short: name for name, short in _SHORT_NAMES.items()}

from_json = orjson.loads


def to_json(value: object) -> str:
    """Like JSON.stringify, down to NaN becoming null. Raises TypeError where that throws."""
    options = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
    return orjson.dumps(value, option=options).decode()


def pairs(reply: list[str]) -> dict[str, str]:
    parts = iter(reply)
    return dict(zip(parts, parts, strict=True))


def shorten(opts: Mapping[str, Any]) -> Json:
    return {_SHORT_NAMES.get(name, name): value for name, value in opts.items()}


def lengthen(opts: Mapping[str, Any]) -> Json:
    return {_LONG_NAMES.get(name, name): value for name, value in opts.items()}
