"""Reads a scenario file into plain values."""

import json
import json.scanner
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from flowsim.scenario.yaml_reader import read_yaml
from flowsim.support.errors import InputError
from flowsim.support.validation import brief

MAX_BYTES = 1024**3
MAX_JSON_NESTING = 25_000

_COMMENT = r"//[^\n]*|/\*.*?\*/"
_STRING = r'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"'
# Strings are matched too, so that nothing inside one is taken for a comment.
_COMMENT_OR_LAST_COMMA = re.compile(
    rf"{_STRING}|({_COMMENT}|,(?=(?:\s|(?>{_COMMENT}))*+[\]}}]))", re.DOTALL
)


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError("the file is over 1 GiB. Use `count` and `chain` for repeated jobs.")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read it ({error.strerror}). Check the path.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def parse(text: str, path: Path) -> Any:
    if text.lstrip().startswith("```"):
        raise InputError("it starts with a Markdown fence. Remove the ``` lines.")
    is_json = path.suffix.lower() in (".json", ".jsonc")
    value = _read_json(text) if is_json and text.strip() else read_yaml(text)
    if value is None:
        raise InputError("the file is empty. A scenario needs at least `flows` and `workers`.")
    return value


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        values = " and ".join(brief(value) for name, value in pairs if name == key)
        raise InputError(f"the key {key!r} is given twice in one object, as {values}. Keep one.")
    return mapping


def _blank(found: re.Match[str]) -> str:
    return re.sub(r"[^\n]", " ", found[0]) if found[1] else found[0]


def _read_json(text: str) -> Any:
    text = _COMMENT_OR_LAST_COMMA.sub(_blank, text)
    decoder = json.JSONDecoder(object_pairs_hook=_mapping)
    try:
        try:
            return decoder.decode(text)
        except RecursionError:
            return _read_deep_json(decoder, text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}), at"
            f" {text[error.pos : error.pos + 20]!r}. Check the quotes, commas and brackets."
        ) from None
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"not valid JSON ({error}).") from None


def _read_deep_json(decoder: json.JSONDecoder, text: str) -> Any:
    """Reads deeply nested JSON with the pure-Python scanner, which cannot overflow the C stack."""
    decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + 2 * MAX_JSON_NESTING)
    try:
        return decoder.decode(text)
    except RecursionError:
        raise InputError(f"it nests over {MAX_JSON_NESTING:,} deep. Use `chain`.") from None
    finally:
        sys.setrecursionlimit(limit)
