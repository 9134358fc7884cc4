"""Writes a validated scenario as a file that reads back the same."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from flowsim.client.codec import Json, from_json, to_json
from flowsim.results.export import replacing
from flowsim.support.errors import InputError
from flowsim.support.flat import flatten, unflatten

_ORDER = (
    *("description", "caveats", "seed", "shuffle", "start", "until", "load", "arrivals"),
    *("flows", "workers", "behaviors", "actions"),
)
_ON_ONE_LINE = ("count", "every", "arrivals")


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    """Writes YAML without aliases, and quotes text that YAML 1.2 would read as a number."""

    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, text: str) -> Any:
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)

    def represent_line(self, mapping: "_Line") -> Any:
        return self.represent_mapping("tag:yaml.org,2002:map", mapping, flow_style=True)


class _Line(dict[str, Any]):
    """A mapping that is written on one line."""


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(_Line, _Dumper.represent_line)
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^([-+]?[\d.]+([eE][-+]?\d+)?|0o[0-7]+)$"),
    list("-+.0123456789"),
)


def save_scenario(scenario: Json, path: Path, overwrite: bool) -> None:
    text = scenario_text(scenario, as_json=path.suffix.lower() == ".json")
    with replacing(path, overwrite) as unfinished:
        unfinished.write_text(text, "utf-8")


def scenario_text(scenario: Json, as_json: bool) -> str:
    try:
        plain = unflatten(from_json(to_json(flatten(scenario))))
    except TypeError:
        raise InputError("a file cannot hold a backoff function. Give a list of delays.") from None
    lists = [plain[key] for key in ("flows", "workers", "behaviors", "actions")]
    for items in lists:  # grows as it goes
        for number, item in enumerate(items):
            item = {key: item[key] for key in item if item[key] or key not in ("children", "args")}
            item |= {
                key: _Line(item[key]) for key in _ON_ONE_LINE if isinstance(item.get(key), dict)
            }
            items[number] = item if "children" in item else _Line(item)
            lists += [item[key] for key in ("children", "addChildren") if key in item]
    if "arrivals" in plain:
        plain["arrivals"] = {name: _Line(stream) for name, stream in plain["arrivals"].items()}
    ordered = {key: plain[key] for key in (*_ORDER, *plain) if plain.get(key) not in (None, [])}
    try:
        if as_json:
            return json.dumps(ordered, indent=2, ensure_ascii=False) + "\n"
        style: Json = {"default_flow_style": False, "width": 2**20}
        return str(yaml.dump(ordered, Dumper=_Dumper, sort_keys=False, allow_unicode=True, **style))
    except RecursionError:
        if not as_json:
            raise InputError("the flow is too deep for YAML. Write it to a .json file.") from None
    return _deep_json(ordered)


def _deep_json(scenario: Json) -> str:
    """Writes JSON without recursion, for flows that are too deep for the `json` module."""
    parts, pending = [], list[Any]([scenario])
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            parts.append(item)
        elif key := next(filter(item.__contains__, ("flows", "children")), None):
            rest = to_json({name: item[name] for name in item if name != key})
            parts.append(f'{rest[:-1]},"{key}":[\n')
            nested = [part for child in item[key] for part in (child, ",")]
            pending += reversed([*nested[:-1], "]}"])
        else:
            parts.append(to_json(item))
    return "".join(parts) + "\n"
