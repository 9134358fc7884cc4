"""Hypothesis strategies. Install `hypothesis` to use them."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from hypothesis import strategies as st

from flowsim.client.options import FlowJob
from flowsim.support.option_names import POLICIES

__all__ = ["flow_trees"]


@st.composite
def flow_trees(
    draw: st.DrawFn,
    max_jobs: int = 10,
    queues: Sequence[str] = ("work",),
    policies: Sequence[str | None] = (None, *POLICIES),
    opts: st.SearchStrategy[Mapping[str, Any]] | None = None,
) -> FlowJob:
    """Flows of any shape. Jobs have the names and ids j0 (the root), j1 and so on.

    Each child gets one of `policies`, where None is BullMQ's default. `opts` draws the other
    options of each job.
    """
    nodes: list[dict[str, Any]] = []
    for number in range(draw(st.integers(1, max_jobs))):
        name = f"j{number}"
        own = {**({} if opts is None else draw(opts)), "jobId": name}
        node = {
            "name": name,
            "queueName": draw(st.sampled_from(queues)),
            "opts": own,
            "children": [],
        }
        if nodes:
            if policy := draw(st.sampled_from(policies)):
                own[policy] = True
            nodes[draw(st.integers(0, number - 1))]["children"].append(node)
        nodes.append(node)
    return cast(FlowJob, nodes[0])
