"""Picks children of a validated scenario, and changes how they fail."""

from collections.abc import Sequence

from flowsim.client.codec import Json
from flowsim.record.selector import Selector
from flowsim.scenario.behaviors import DEFAULT_FAILURE, Behaviors, may_fail
from flowsim.scenario.copies import templates_in
from flowsim.support.errors import InputError
from flowsim.support.option_names import LISTED_POLICIES, POLICIES

POLICY_CHOICES = ("default", *LISTED_POLICIES)


def _id(node: Json) -> str:
    return str(node.get("opts", {}).get("jobId", ""))


def choose_children(scenario: Json, patterns: Sequence[str]) -> list[Json]:
    """The children whose jobId or name fits one of the patterns, which may be globs.

    With no pattern, they are the children that a behavior fails, or else all children.
    """
    flows = scenario["flows"]
    added = [node for behavior in scenario["behaviors"] for node in behavior.get("addChildren", ())]
    joining = [flow for flow in flows if "chain" in flow or "parent" in flow.get("opts", {})]
    nodes = templates_in(
        [*(child for flow in flows for child in flow["children"]), *added, *joining]
    )
    if not nodes:
        raise InputError("the scenario has no children, so there is none to vary. Add some.")
    chosen, selector = [], Selector(nodes, lambda node: (_id(node), node["name"]))
    for pattern in patterns:
        if not (found := selector.select(pattern)):
            hint = selector.suggestion(pattern)
            raise InputError(f"no child has the name or jobId {pattern!r}. {hint}")
        chosen += found
    behaviors = Behaviors(scenario["behaviors"])
    failing = [
        n for n in nodes if may_fail(behaviors.match(n["name"], n["queueName"], _id(n)) or {})
    ]
    return chosen or failing or nodes


def give_policy(nodes: list[Json], policy: str) -> None:
    for node in nodes:
        node["opts"] = {**node.get("opts", {}), **{each: each == policy for each in POLICIES}}


def make_fail(scenario: Json, nodes: list[Json], rate: float | None = None) -> None:
    """Makes these jobs fail on every attempt, or at this rate. They keep their other behavior."""
    behaviors, made = Behaviors(scenario["behaviors"]), []
    for node in nodes:
        match = {"name": node["name"], "queueName": node["queueName"]}
        usual = behaviors.match(node["name"], node["queueName"], _id(node)) or {}
        replaced = "failAttempts", "failRate", "poisonRate"
        kept = {key: usual[key] for key in usual if key not in replaced}
        kept |= {} if rate is None else {"failRate": rate}
        # The second pattern fits the node's copies, whose ids end in a number.
        for job_id in [_id(node), f"{_id(node)}-[0-9]*"] if _id(node) else ["*"]:
            made.append({"fail": DEFAULT_FAILURE, **kept, "match": {**match, "jobId": job_id}})
    scenario["behaviors"] = [*made, *scenario["behaviors"]]
