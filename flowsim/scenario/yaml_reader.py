"""Builds values from libyaml's events.

PyYAML's own loader recurses, lets a repeated key win in silence, expands aliases without
limit, and follows YAML 1.1, where `no` is false and `1:30` is 90. This one follows YAML 1.2.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from flowsim.support.errors import InputError
from flowsim.support.validation import Place

MAX_VALUES = 100_000_000  # counting each use of an alias in full

_UNDEFINED = object()  # JavaScript's, in a flow that was pasted from code
_WORDS = {
    "undefined": _UNDEFINED,
    **dict.fromkeys(["", "~", "null", "Null", "NULL"]),
    **dict.fromkeys(["true", "True", "TRUE"], True),
    **dict.fromkeys(["false", "False", "FALSE"], False),
}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,30}(_[0-9]{3})*)")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|(0|[1-9][0-9]{0,30})(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_MERGE = object()
_NO_KEY = object()


@dataclass(slots=True)
class _Open:
    """A mapping or list that is being filled."""

    value: Any
    anchor: str | None
    name: Any = None  # the key that it is the value of
    size: int = 1  # how many values it holds, with aliases expanded
    key: Any = _NO_KEY  # the key whose value comes next
    merged: Any = _NO_KEY  # the value of its `<<` key


def _events(text: str) -> Iterator[Any]:
    return yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def _scalar(event: Any) -> Any:
    word = event.value
    if event.style or event.tag:
        return word
    if word in _WORDS:
        return _WORDS[word]
    if _INTEGER.fullmatch(word):
        return int(word)
    return float(word) if _FLOAT.fullmatch(word) else word


def _fault(event: Any, problem: str) -> InputError:
    return InputError(f"line {event.start_mark.line + 1}: {problem}")


def _merge(mapping: _Open, event: Any) -> None:
    for source in mapping.merged if isinstance(mapping.merged, list) else [mapping.merged]:
        if not isinstance(source, dict):
            raise _fault(event, "`<<` merges a mapping, or a list of them.")
        for key, value in source.items():
            mapping.value.setdefault(key, value)


def read_yaml(text: str) -> Any:
    try:
        return _build(_events(text))
    except yaml.MarkedYAMLError as error:
        mark, problem = error.problem_mark, f"{error.problem} {error.context or ''}".strip()
        line = mark.line if mark else 0
        nearby = "".join(text.splitlines()[max(line - 1, 0) : line + 1])
        if "nesting depth" in problem:
            remedy = "YAML may nest 1,000 deep; use `chain`, or a JSON file."
        elif "\t" in nearby:
            remedy = "YAML is indented with spaces, and there is a tab here."
        elif "\xa0" in nearby:
            remedy = "There is a no-break space here or just above; make it a plain space."
        else:
            remedy = "Check indentation and brackets, and quote text with `: ` or a leading `*`."
        raise InputError(f"line {line + 1}: not valid YAML ({problem}). {remedy}") from None
    except yaml.YAMLError as error:
        problem = str(error).splitlines()[0]
        raise InputError(f"not valid YAML ({problem}). Save it as UTF-8 text.") from None


def _build(events: Iterator[Any]) -> Any:
    documents = _Open([], None)
    stack = [documents]
    anchors: dict[str, tuple[Any, int] | None] = {}
    for event in events:
        kind, top = type(event), stack[-1]
        if getattr(event, "tag", None) not in (None, "tag:yaml.org,2002:str"):
            raise _fault(event, f"a scenario is plain data, so leave out the tag {event.tag}.")
        if kind is yaml.ScalarEvent:
            is_key = top.key is _NO_KEY and type(top.value) is dict
            value, size, anchor = event.value if is_key else _scalar(event), 1, event.anchor
            if is_key and value == "<<" and not event.style:
                value = _MERGE
        elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
            empty: Any = {} if kind is yaml.MappingStartEvent else []
            stack.append(_Open(empty, event.anchor, top.key))
            if event.anchor:
                anchors[event.anchor] = None
            continue
        elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
            if top.merged is not _NO_KEY:
                _merge(top, event)
            value, size, anchor = top.value, top.size, top.anchor
            stack.pop()
            top = stack[-1]
        elif kind is yaml.AliasEvent:
            if event.anchor not in anchors:
                raise _fault(event, f"no anchor &{event.anchor} comes before. Quote it if a glob.")
            if (anchored := anchors[event.anchor]) is None:
                raise _fault(event, f"*{event.anchor} is inside itself. A flow must be a tree.")
            (value, size), anchor = anchored, None
        else:
            continue
        if anchor:
            anchors[anchor] = value, size
        top.size += size
        if top.size > MAX_VALUES:
            raise _fault(event, f"aliases make over {MAX_VALUES:,} values here. Use fewer copies.")
        _put(top, value, event)
    found = [document for document in documents.value if document is not None]
    if len(found) > 1:
        raise InputError("it holds several YAML documents. Put each scenario in its own file.")
    return found[0] if found else None


def _put(top: _Open, value: Any, event: Any) -> None:
    """Adds the next item to a list, or the next key or value to a mapping."""
    if value is _UNDEFINED:
        # JSON.stringify leaves such a key out. In a job's options it cancels a default.
        if type(top.value) is dict and top.name != "opts":
            top.key = _NO_KEY
            return
        value = None
    if type(top.value) is list:
        top.value.append(value)
    elif top.key is _NO_KEY:
        if isinstance(value, dict | list):
            raise _fault(event, "a key must be text. Put it in quotes.")
        if value in top.value or (value is _MERGE and top.merged is not _NO_KEY):
            raise _fault(event, f"the key {event.value!r} is given twice. Keep one.")
        top.key = value
    else:
        if top.key is _MERGE:
            top.merged = value
        else:
            top.value[top.key] = value
        top.key = _NO_KEY


def lines_of(text: str, places: Sequence[Place]) -> list[int | None]:
    """The line of each place, or of the nearest one above it. JSON mostly parses as YAML too."""
    path: list[Any] = []  # an index for each open list; a key, or _NO_KEY, for each open mapping
    lines: list[int | None] = [None] * len(places)
    depths = [0] * len(places)  # how many steps of each place have been found
    wanted = list(map(len, places))
    try:
        for event in _events(text):
            if isinstance(event, yaml.CollectionEndEvent):
                path.pop()
            elif not isinstance(event, yaml.NodeEvent):
                continue
            else:
                is_key = bool(path) and path[-1] is _NO_KEY
                if is_key:
                    path[-1] = getattr(event, "value", "")
                for index, place in enumerate(places):
                    if len(path) > depths[index] and tuple(path) == place[: len(path)]:
                        lines[index] = event.start_mark.line + 1  # type: ignore[union-attr]
                        depths[index] = len(path)
                if depths == wanted:
                    break
                if isinstance(event, yaml.CollectionStartEvent):
                    path.append(0 if isinstance(event, yaml.SequenceStartEvent) else _NO_KEY)
                    continue
                if is_key:
                    continue
            if path:
                path[-1] = path[-1] + 1 if isinstance(path[-1], int) else _NO_KEY
    except yaml.YAMLError:
        pass
    return lines
