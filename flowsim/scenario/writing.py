"""Writes a validated scenario as a file that reads back the same."""

import json
import re
from typing import Any

import yaml

from flowsim.client.codec import Json, from_json, to_json
from flowsim.errors import InputError
from flowsim.flat import flatten, unflatten
from flowsim.markup import printable

_ORDER = ("description", "seed", "shuffle", "flows", "workers", "behaviors", "actions")


class _Dumper(yaml.SafeDumper):
    """Also quotes text that only YAML 1.2 would read as a number."""


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?[\d.]+([eE][-+]?\d+)?$"), list("-+.0123456789")
)


def scenario_text(scenario: Json, as_json: bool, comment: str) -> str:
    try:
        plain = unflatten(from_json(to_json(flatten(scenario))))
    except TypeError:
        raise InputError("a file cannot hold a backoff function. Give a list of delays.") from None
    pending: list[Any] = [*plain["flows"], *plain["actions"]]
    for each in pending:  # grows as it goes
        pending += each.get("children", ())
        for key in ("children", "args"):
            if each.get(key) == []:
                del each[key]
    ordered = {key: plain[key] for key in (*_ORDER, *plain) if plain.get(key) not in (None, [])}
    try:
        if as_json:
            if comment:
                ordered["description"] = f"{ordered.get('description', '')} {comment}"
            return json.dumps(ordered, indent=2, ensure_ascii=False) + "\n"
        body = yaml.dump(
            ordered,
            Dumper=_Dumper,
            sort_keys=False,
            allow_unicode=True,
            default_flow_style=None,
            width=100,
        )
    except RecursionError:
        raise InputError("the flow is too deep to write out. Search a shorter chain.") from None
    return f"# {printable(comment)}\n{body}" if comment else body
