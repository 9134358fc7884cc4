"""Gives a sweep's parameters their values in a validated scenario."""

import re
from collections.abc import Callable
from copy import copy
from typing import Any

from flowsim.scenario.copies import templates_in
from flowsim.scenario.pools import pool_name, worker_names
from flowsim.scenario.schema import Scenario
from flowsim.studies.children import POLICY_CHOICES, choose_children, give_policy, make_fail
from flowsim.support.errors import InputError
from flowsim.support.flat import Json, flatten, unflatten
from flowsim.support.globs import glob
from flowsim.support.validation import brief, suggest


def with_parameters(scenario: Json, /, **choice: Any) -> Json:
    """A copy of the scenario in which each parameter has the chosen value."""
    changed = unflatten(flatten(scenario))
    changed.pop("expect", None)  # it may name jobs that a variant lacks
    # The failure rate is set last, because other parameters select the children that fail.
    for name in sorted(choice, key=lambda name: name.startswith("failure_rate")):
        _set_parameter(changed, name, choice[name])
    return changed


def _set_parameter(scenario: Json, parameter: str, value: Any) -> None:
    """Sets a parameter that is written as NAME, NAME@TARGET or a path into the scenario.

    The scenario and its job nodes are the variant's own. Anything else in it may be shared with
    other variants, and must be copied before it is changed.
    """
    name, _, target = parameter.partition("@")
    if name in _NAMED:
        _NAMED[name](scenario, target, value)
    elif (steps := re.findall(r"[^.\[\]]+", parameter)) and steps[0] in _TOP_LEVEL:
        _set_path(scenario, steps, value)
    else:
        hint = suggest(name, _NAMED)
        raise InputError(
            f"there is no such parameter. {hint} A path such as flows[0].at works too."
        )


def worker_entries(scenario: Json, queue: str) -> list[Json]:
    """The entries of `workers` for the queues that fit, as copies that can be changed."""
    entries = scenario["workers"] = list(map(dict, scenario["workers"]))
    if not (found := [entry for entry in entries if glob(queue or "*")(entry["queueName"])]):
        hint = suggest(queue, [entry["queueName"] for entry in entries])
        raise InputError(f"no worker serves {repr(queue) if queue else 'any queue'}. {hint}")
    return found


def _workers(scenario: Json, queue: str, count: Any) -> None:
    for entry in worker_entries(scenario, queue):
        names = worker_names(entry)
        if "autoscale" in entry:
            entry["autoscale"] = {**entry["autoscale"], "max": count}
        else:
            entry["count"] = count
        if pool_name(entry) and type(count) is int and 0 <= count < len(names):
            _redirect_actions(scenario, names[:count], names[count:], pool_name(entry))


def _redirect_actions(scenario: Json, kept: list[Any], lost: list[Any], pool: str | None) -> None:
    """Moves the actions on workers that a smaller pool lacks to workers that it has.

    So "the eighth worker crashes" still costs a pool of three one of its workers.
    """
    targets = dict.fromkeys(action.get("worker") for action in scenario["actions"])
    spare = [name for name in kept if name not in targets]
    missing = [name for name in lost if name in targets and name != pool]
    instead = {name: spare.pop() if spare else kept[-1] if kept else None for name in missing}
    actions = [
        {**action, "worker": instead[name]} if (name := action.get("worker")) in instead else action
        for action in scenario["actions"]
    ]
    scenario["actions"] = [action for action in actions if action.get("worker", "") is not None]


def _worker_option(key: str) -> Callable[[Json, str, Any], None]:
    def change(scenario: Json, queue: str, value: Any) -> None:
        if isinstance(value, str) and (rate := re.fullmatch(r"(\d+)\s*/\s*(\d*)(\w+)", value)):
            value = {"max": int(rate[1]), "duration": f"{rate[2] or 1}{rate[3]}"}
        for entry in worker_entries(scenario, queue):
            opts = {**entry.get("opts", {}), key: value}
            entry["opts"] = {name: opts[name] for name in opts if opts[name] is not None}

    return change


def _copies(key: str) -> Callable[[Json, str, Any], None]:
    def change(scenario: Json, target: str, number: Any) -> None:
        flows = scenario["flows"]
        added = [node for each in scenario["behaviors"] for node in each.get("addChildren", ())]
        tops = flows if key == "chain" else [child for flow in flows for child in flow["children"]]
        if target:
            nodes = choose_children(scenario, [target])
        elif not (nodes := [node for node in templates_in([*tops, *added]) if key in node]):
            raise InputError(
                f"it sets `{key}`, which no child has. Give one a `{key}`, or name it after an @."
            )
        for node in nodes:
            node[key] = number

    return change


def _failure_rate(scenario: Json, target: str, rate: Any) -> None:
    if isinstance(rate, bool) or not isinstance(rate, int | float) or not 0 <= rate <= 1:
        raise InputError("write a number from 0 to 1.")
    make_fail(scenario, choose_children(scenario, [target] if target else ()), rate)


def _policy(scenario: Json, target: str, policy: Any) -> None:
    if (policy or "default") not in POLICY_CHOICES:
        raise InputError(f"that is not a policy. {suggest(str(policy), POLICY_CHOICES)}")
    give_policy(choose_children(scenario, [target] if target else ()), policy)


def _load(scenario: Json, target: str, factor: Any) -> None:
    if target:
        raise InputError("it applies to the whole scenario, so leave out the @.")
    scenario["load"] = factor


_NAMED = {
    "load": _load,
    "width": _copies("count"),
    "depth": _copies("chain"),
    "workers": _workers,
    "concurrency": _worker_option("concurrency"),
    "limiter": _worker_option("limiter"),
    "failure_rate": _failure_rate,
    "policy": _policy,
}
_TOP_LEVEL = Scenario.__annotations__.keys() - {"seed", "expect"}


def _set_path(scenario: Json, steps: list[str], value: Any) -> None:
    place: Any = scenario
    for number, step in enumerate(steps, 1):
        key: Any = step
        if isinstance(place, list) and step.isdecimal() and int(step) < len(place):
            key = int(step)
        elif not isinstance(place, dict):
            inside = f"a list of {len(place)}" if isinstance(place, list) else brief(place)
            raise InputError(f"there is no {step!r} in {inside}. Lists count from 0.")
        if number == len(steps):
            place[key] = value
        else:
            place[key] = copy(place[key] if isinstance(place, list) else place.get(key, {}))
            place = place[key]
