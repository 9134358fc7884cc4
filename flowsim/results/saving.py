"""A result as a file. It is plain JSON, so loading one runs no code."""

from typing import Any

import orjson
from pydantic import ValidationError

from flowsim.errors import InputError
from flowsim.flat import Json, flatten, unflatten
from flowsim.record import STATES, Record
from flowsim.results.expect_model import Expect
from flowsim.validation import adapter

FORMAT = "flowsim result"
VERSION = 2  # version 1 lacks the fields of Record that have defaults


def _plain(value: object) -> Any:
    if isinstance(value, tuple):
        return list(value)
    if callable(value):  # a backoff strategy; code is not stored
        return f"function {getattr(value, '__name__', '')}"
    raise TypeError


def encode(record: Record, scenario: Json | None) -> bytes:
    document = {
        "format": FORMAT,
        "version": VERSION,
        "scenario": scenario and flatten(scenario),
        "record": vars(record),
    }
    return orjson.dumps(document, _plain, orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY)


def decode(data: bytes) -> tuple[Record, Json | None]:
    try:
        document = orjson.loads(data.removeprefix(b"\xef\xbb\xbf"))
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise InputError("this is not a saved result. Give a file that `save` wrote.")
        if document["version"] not in (1, VERSION):
            raise InputError(
                f"it has format version {document['version']!r}, and this flowsim reads"
                f" versions up to {VERSION}. Upgrade flowsim."
            )
        record = adapter(Record).validate_python(document["record"])
        _check_references(record)
        scenario = document["scenario"] and unflatten(document["scenario"])
        if scenario:
            adapter(Expect).validate_python(scenario.get("expect", {}))
        return record, scenario
    except (orjson.JSONDecodeError, ValidationError, LookupError, TypeError) as error:
        detail = str(error).partition("\n")[0]
        raise InputError(f"this saved result is damaged ({detail}). Save it again.") from None


def _check_references(record: Record) -> None:
    everyone = set(range(len(record.jobs)))
    named = {row[1] for rows in (record.events, record.errors, record.blocks) for row in rows}
    named |= {job.parent for job in record.jobs if job.parent is not None}
    if not named <= everyone or {row[1] for row in record.transitions} != everyone:
        raise LookupError("its jobs and its timeline do not fit together")
    if not {row[3] for row in record.transitions} <= set(STATES):
        raise LookupError("it has an unknown state")
