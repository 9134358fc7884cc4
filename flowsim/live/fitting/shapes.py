"""Fits the trees of one kind of flow."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from flowsim.client.codec import Json
from flowsim.live.fitting.distributions import fit_counts
from flowsim.live.fitting.past_jobs import Kind, PastJob
from flowsim.live.replay import prefix_option
from flowsim.live.translation import Assumptions

_MOST_SHAPES = 4
_RAREST_SHAPE = 0.05
_DEEPEST = 30
_MOST_NODES = 200


def descendants(root: PastJob) -> list[PastJob]:
    """A root and all of its descendants."""
    jobs = [root]
    for job in jobs:  # grows as it goes
        jobs += job.children
    return jobs


def split_by_shape(roots: Sequence[PastJob]) -> list[list[PastJob]]:
    """Groups flows that have the same kinds of job. All rare shapes make one last group."""
    groups: dict[frozenset[Kind], list[PastJob]] = defaultdict(list)
    for root in roots:
        groups[frozenset(job.kind for job in descendants(root))].append(root)
    ranked = sorted(groups.values(), key=len, reverse=True)
    common = [group for group in ranked[:_MOST_SHAPES] if len(group) >= _RAREST_SHAPE * len(roots)]
    rest = [root for group in ranked[len(common) :] for root in group]
    return [*common, rest] if rest else common


class Shapes:
    def __init__(self, options: Mapping[Kind, Json], assumed: Assumptions) -> None:
        self._options, self._assumed = options, assumed
        self.added_by: dict[Kind, list[Json]] = {}  # the children that a processor adds
        self.kinds: dict[Kind, None] = {}

    def tree(self, roots: Sequence[PastJob]) -> Json:
        """Fits one tree to these flows. Children of one kind are one node, with a `count`."""
        top = self._node(roots[0].kind)
        pending = [(top, roots, 1)]
        for node, jobs, depth in pending:  # grows as it goes
            while all([c.kind for c in job.children] == [job.kind] for job in jobs) and depth > 1:
                node["chain"] = node.get("chain", 1) + 1
                jobs = [job.children[0] for job in jobs]
            groups = _children_by_kind(jobs)
            if groups and (depth == _DEEPEST or len(pending) > _MOST_NODES):
                self._assumed.note(
                    f"A flow is cut at {_DEEPEST} levels or {_MOST_NODES} kinds of branch"
                )
                continue
            children = []
            for kind, group in groups.items():
                parents = Counter(child.parent for child in group)
                if count := fit_counts([parents[job] for job in jobs]):
                    children.append(self._node(kind) | ({} if count == 1 else {"count": count}))
                    pending.append((children[-1], group, depth + 1))
                else:
                    self._assumed["A child that few parents have is left out"] += len(group)
            if children and 2 * sum(job.adds_children for job in jobs) > len(jobs):
                self.added_by.setdefault(jobs[0].kind, children)
            elif children:
                node["children"] = children
        return top

    def _node(self, kind: Kind) -> Json:
        self.kinds[kind] = None
        node = {"name": kind.name, "queueName": kind.queue.name, **prefix_option(kind.queue)}
        return node | ({"opts": dict(self._options[kind])} if self._options[kind] else {})


def _children_by_kind(parents: Sequence[PastJob]) -> dict[Kind, list[PastJob]]:
    """Groups these parents' children by kind, in the order in which the kinds tend to start."""
    groups: dict[Kind, list[PastJob]] = defaultdict(list)
    ranks: dict[Kind, list[int]] = defaultdict(list)
    for parent in parents:
        for child in parent.children:
            groups[child.kind].append(child)
        started = sorted(
            (c for c in parent.children if c.attempts), key=lambda c: c.attempts[0].start
        )
        for rank, child in enumerate(started):
            ranks[child.kind].append(rank)
    order = sorted(groups, key=lambda kind: sum(ranks[kind]) / max(len(ranks[kind]), 1))
    return {kind: groups[kind] for kind in order}
