"""Flows of a given shape, for `add_flow` or a scenario's `flows`.

Jobs are named `root`, `branch` or `leaf`. All are in `queue`, and all but the root get `opts`.
Like subtrees are one object, so copy a node before you change it.
"""

from random import Random
from typing import Any, cast

from flowsim.client.options import Count, DefaultJobOptions, FlowJob, PositiveCount, QueueName
from flowsim.client.tree_validation import MAX_JOBS
from flowsim.support.errors import InputError
from flowsim.support.validation import validate

__all__ = ["balanced", "chain", "random", "wide"]

Opts = DefaultJobOptions | None

_DEEPEST_TO_SHOW = 100


class _DeepChildren(list[Any]):
    """A root's children that show as a count, since `repr` and notebooks recurse into a tree."""

    def __repr__(self) -> str:
        levels, below = 0, list(self)
        while below:
            levels, below = levels + 1, below[0].get("children")
        return f"[<{levels:,} more levels>]"


def wide(children: int, *, queue: str = "work", opts: Opts = None) -> FlowJob:
    """One parent over this many children."""
    return balanced(validate(PositiveCount, children, "children"), 1, queue=queue, opts=opts)


def chain(jobs: int, *, queue: str = "work", opts: Opts = None) -> FlowJob:
    """This many jobs, each the only child of the one before."""
    return balanced(1, validate(PositiveCount, jobs, "jobs") - 1, queue=queue, opts=opts)


def balanced(width: int, depth: int, *, queue: str = "work", opts: Opts = None) -> FlowJob:
    """Each parent has `width` children, and the leaves are `depth` levels under the root."""
    width, depth = validate(PositiveCount, width, "width"), validate(Count, depth, "depth")
    check_size(depth + 1 if width == 1 else sum(width**n for n in range(min(depth, 30) + 1)))
    shared = _shared(queue, opts)
    node = {"name": "leaf", **shared}
    for _ in range(depth):
        node = {"name": "branch", **shared, "children": [node] * width}
    if depth > _DEEPEST_TO_SHOW:
        node["children"] = _DeepChildren(node["children"])
    return _as_root(node)


def random(jobs: int, seed: int = 0, *, queue: str = "work", opts: Opts = None) -> FlowJob:
    """Each job goes under an earlier one, chosen with equal chances. Depth grows as log(jobs)."""
    check_size(jobs := validate(PositiveCount, jobs, "jobs"))
    chance, shared = Random(validate(int, seed, "seed")), _shared(queue, opts)
    nodes = [{"name": "leaf", **shared} for _ in range(jobs)]
    for number in range(1, jobs):
        parent = nodes[chance.randrange(number)]
        parent["name"] = "branch"
        parent.setdefault("children", []).append(nodes[number])
    return _as_root(nodes[0])


def check_size(jobs: int) -> None:
    if jobs > MAX_JOBS:
        raise InputError(f"that tree has over {MAX_JOBS:,} jobs, the limit. Make it smaller.")


def _shared(queue: str, opts: Opts) -> dict[str, Any]:
    own = {"opts": validate(DefaultJobOptions, opts, "opts")} if opts else {}
    return {"queueName": validate(QueueName, queue, "queue"), **own}


def _as_root(node: dict[str, Any]) -> FlowJob:
    node.pop("opts", None)
    return cast(FlowJob, node | {"name": "root"})
