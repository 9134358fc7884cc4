"""Saves and loads a result. The file is plain JSON, so loading one runs no code."""

import json
from hashlib import sha256
from typing import Any

import orjson

from flowsim.record.format import FINISHED, STATES, Record
from flowsim.record.rows import Rows
from flowsim.results.expect_model import Expect
from flowsim.results.stored_reasons import with_inferred_failures
from flowsim.support.errors import InputError
from flowsim.support.flat import Json, flatten, unflatten
from flowsim.support.garbage import collecting_rarely
from flowsim.support.option_names import POLICIES
from flowsim.support.passwords import without_passwords
from flowsim.support.validation import adapter

FORMAT = "flowsim result"
# Version 1 has no checksum. Each version lacks some later fields of Record, which have defaults.
VERSION = 3


def _plain(value: object) -> Any:
    """Converts the values that orjson does not know."""
    if isinstance(value, tuple | Rows):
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
    try:
        return _dumps(document)
    except TypeError:
        return _dumps(_storable(document))


def _dumps(value: object) -> bytes:
    return orjson.dumps(value, _plain, orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY)


def _storable(document: Json) -> Any:
    """Replaces what orjson refuses: lone surrogates by U+FFFD, and huge integers by floats."""
    text = json.dumps(document, default=lambda v: orjson.loads(_dumps(v)), ensure_ascii=False)
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return json.loads(text, parse_int=lambda n: int(n) if abs(int(n)) < 2**63 else float(n))


@collecting_rarely()
def encode_file(record: Record, scenario: Json | None) -> bytes:
    """Encodes a result with its passwords masked, and a checksum that shows any later edit."""
    text = without_passwords(encode(record, scenario).decode())
    return f'{text[:-1]},"checksum":"{_checksum(orjson.loads(text))}"}}'.encode()


def _checksum(document: Json) -> str:
    """Hashes the values and not the text, so that a file may be reformatted."""
    values = [document["scenario"], document["record"]]
    return sha256(orjson.dumps(values, option=orjson.OPT_SORT_KEYS)).hexdigest()


def decode(data: bytes) -> tuple[Record, Json | None]:
    return _contents(orjson.loads(data))


def _contents(document: Json) -> tuple[Record, Json | None]:
    record = adapter(Record).validate_python(document["record"])
    return record, document["scenario"] and unflatten(document["scenario"])


@collecting_rarely()
def decode_file(data: bytes) -> tuple[Record, Json | None]:
    try:
        document = orjson.loads(data.removeprefix(b"\xef\xbb\xbf"))
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise InputError("this is not a saved result. Give a file that `save` wrote.")
        if document["version"] not in range(1, VERSION + 1):
            raise InputError(
                f"it has format version {document['version']!r}, and this flowsim reads"
                f" versions up to {VERSION}. Upgrade flowsim."
            )
        has_checksum = document["version"] != 1 or "checksum" in document
        if has_checksum and document.get("checksum") != _checksum(document):
            raise LookupError("it has been edited since it was saved")
        record, scenario = _contents(document)
        if not has_checksum:
            _check_version_1(record, scenario)
        if document["version"] < 3:
            record = with_inferred_failures(record)
        return record, scenario
    except InputError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        detail = str(error).partition("\n")[0]
        raise InputError(f"this saved result is damaged ({detail}). Save it again.") from None


def _check_version_1(record: Record, scenario: Json | None) -> None:
    """Checks what the tables and findings rely on, since version 1 has no checksum."""
    adapter(Expect).validate_python((scenario or {}).get("expect", {}))
    named = {row[1] for rows in (record.events, record.errors, record.blocks) for row in rows}
    named |= {row[1] for rows in (record.delays, record.removals) for row in rows}
    named |= {job for row in record.blocks for job, _ in row.pending}
    named |= {job for jobs in record.pending.values() for job in jobs}
    named |= {*record.pending, *record.orphans_keys}
    optional = [job.parent for job in record.jobs]
    optional += [job for row in record.drops for job in (row.existing, row.parent)]
    named |= {job for job in optional if job is not None}
    if not named <= set(range(len(record.jobs))):
        raise LookupError("it refers to a job that it does not have")
    _check_timeline(record)
    for index, job in enumerate(record.jobs):
        orjson.loads(job.return_json or "null")
        if job.last_finish not in (None, *FINISHED) or job.policy not in (None, *POLICIES):
            raise LookupError(f"job {index} has an unknown finish or policy")
        if job.state == "waiting-children" and index not in record.pending:
            raise LookupError(f"it does not say what job {index} waits for")


def _check_timeline(record: Record) -> None:
    states: dict[int, str] = {}
    latest = 0
    for time, job, before, state, *_ in record.transitions:
        follows = before == states.get(job) or (before is None and states[job] == "removed")
        if not follows or state not in STATES or not latest <= time <= record.end_time:
            raise LookupError("its timeline does not join up")
        states[job], latest = state, time
    if states != {index: job.state for index, job in enumerate(record.jobs)}:
        raise LookupError("its jobs and its timeline do not fit together")
