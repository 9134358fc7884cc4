"""Turns `count` and `chain` into plain FlowJobs, and knows the ids that they will have."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from flowsim.client.codec import Json
from flowsim.client.connection import DEFAULT_PREFIX
from flowsim.client.tree_validation import MAX_JOBS
from flowsim.scenario.arrival_times import Chance
from flowsim.scenario.counts import drawn_count, mean_of

_GENERATED_ID = re.compile(r"(.*)-[0-9a-f]{8}(-[0-9]+)?")


def templates_in(roots: Sequence[Json]) -> list[Json]:
    """Each distinct node once, children before their parents."""
    order, seen = [], set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif id(node) not in seen:
            seen.add(id(node))
            stack += [(node, True), *((child, False) for child in reversed(node["children"]))]
    return order


def count_jobs(roots: Sequence[Json]) -> int:
    """How many jobs these nodes stand for. A `count` that is drawn counts as its mean."""
    sizes: dict[int, float] = {}
    for node in templates_in(roots):
        below = sum(sizes[id(child)] for child in node["children"])
        sizes[id(node)] = mean_of(node.get("count", 1)) * (node.get("chain", 1) + below)
    return round(sum(sizes[id(root)] for root in roots))


def _with_differing_copies(roots: Sequence[Json]) -> set[int]:
    """The `id()` of each node whose copies differ, by a jobId or by a drawn count of children."""
    found: set[int] = set()
    for node in templates_in(roots):
        if node.get("opts", {}).get("jobId") or any(
            id(child) in found or isinstance(child.get("count"), dict) for child in node["children"]
        ):
            found.add(id(node))
    return found


def has_copies(roots: Sequence[Json]) -> bool:
    nodes = list(roots)
    for node in nodes:  # grows as it goes
        if "count" in node or "chain" in node:
            return True
        nodes += node["children"]
    return False


class Template:
    """Makes copies of a flow, one at a time. It ignores the root's own `count`."""

    def __init__(self, root: Json) -> None:
        self._root = {key: root[key] for key in root if key != "count"}
        self._shared: Json | None = None

    @cached_property
    def _differing(self) -> set[int]:
        return _with_differing_copies([self._root])

    def copy(self, suffix: str, chance: Chance) -> Json:
        if self._shared is not None:
            return self._shared
        if not suffix and not has_copies([self._root]):
            return self._root
        (flow,) = _expand([self._root], self._differing, suffix, chance)
        if id(self._root) not in self._differing:
            self._shared = flow
        return flow


def expand(templates: Sequence[Json], chance: Chance | None = None) -> list[Json]:
    """FlowJobs for these validated nodes. Copies that cannot differ are one shared object.

    `chance` is needed only if a `count` is a distribution.
    """
    if not has_copies(templates):
        return list(templates)
    return _expand(templates, _with_differing_copies(templates), "", chance)


def _expand(
    templates: Sequence[Json], differing: set[int], top_suffix: str, chance: Chance | None
) -> list[Json]:
    top: list[Json] = []
    pending = [(templates, top, top_suffix)]
    draws: Counter[str] = Counter()  # by node, so that one node's draws do not move another's
    while pending:
        siblings, made, suffix = pending.pop()
        for template in siblings:
            count = template.get("count", 0)
            if isinstance(count, dict):
                assert chance is not None
                label = f"count\n{template['queueName']}\n{template['name']}"
                draws[label] += 1
                if not (count := drawn_count(count, chance(f"{label}\n{draws[label]}"))):
                    continue
            if not (count or suffix or template["children"] or "chain" in template):
                made.append(template)
                continue
            if count and id(template) in differing:
                suffixes, repeats = [f"{suffix}-{n}" for n in range(1, count + 1)], 1
            else:  # one object serves for all the copies
                suffixes, repeats = [suffix], count or 1
            for own in suffixes:
                head, children = _chain(template, own)
                made += [head] * repeats
                if template["children"]:
                    pending.append((template["children"], children, own))
    return top


def _chain(template: Json, suffix: str) -> tuple[Json, list[Json]]:
    """Nests `chain` copies of a node. Returns the top one, and the bottom one's `children` list."""
    opts = template.get("opts", {})
    outside: list[Json] = []
    inside = outside
    for link in range(1, template.get("chain", 1) + 1):
        node = {**template, "children": []}
        if opts.get("jobId"):
            own = f"{suffix}-{link}" if "chain" in template else suffix
            node["opts"] = {**opts, "jobId": opts["jobId"] + own}
        inside.append(node)
        inside = node["children"]
    return outside[0], inside


@dataclass(frozen=True)
class Declared:
    """A node of the scenario, which stands for one or more jobs."""

    name: str
    queue: str
    prefix: str
    job_id: str | None
    # Copies' ids end in numbers, as in -1-1. This has the highest value of each number.
    counts: tuple[int, ...]

    @property
    def first_id(self) -> str | None:
        return self.job_id and self.job_id + "-1" * len(self.counts)

    @property
    def is_single(self) -> bool:
        return all(count == 1 for count in self.counts)


class Declarations:
    """Which jobs a scenario adds, found without making any copies."""

    def __init__(self, templates: Sequence[Json]) -> None:
        self.by_id: dict[str, list[Declared]] = {}
        self.by_name: dict[str, list[Declared]] = {}
        self.queues: dict[tuple[str, str], None] = {}
        for job in _declared(templates):
            self.by_name.setdefault(job.name, []).append(job)
            self.queues[job.prefix, job.queue] = None
            if job.job_id:
                self.by_id.setdefault(job.job_id, []).append(job)

    def with_id(self, job_id: str) -> list[Declared]:
        found: list[Declared] = []
        stem, numbers = job_id, list[int]()
        while True:
            found += [
                job
                for job in self.by_id.get(stem, ())
                if len(job.counts) == len(numbers)
                and all(n <= count for n, count in zip(numbers, job.counts, strict=True))
            ]
            if not (suffixed := re.fullmatch(r"(.*)-([1-9][0-9]{0,9})", stem)):
                break
            stem, numbers = suffixed[1], [int(suffixed[2]), *numbers]
        if not found and (generated := _GENERATED_ID.fullmatch(job_id)):
            return [job for job in self.by_name.get(generated[1], ()) if not job.job_id][:1]
        return found

    def examples(self) -> list[str]:
        """Some ids and names, to suggest from."""
        jobs = [job for named in self.by_name.values() for job in named][:2000]
        return [job.first_id or job.name for job in jobs]


def _declared(templates: Sequence[Json]) -> Iterator[Declared]:
    pending: list[tuple[Json, tuple[int, ...]]] = [(node, ()) for node in reversed(templates)]
    while pending:
        node, counts = pending.pop()
        if "arrivals" in node or isinstance(node.get("count"), dict):
            counts = (*counts, MAX_JOBS)  # the number is known only once it is drawn
        elif "count" in node:
            counts = (*counts, node["count"])
        own = (*counts, node["chain"]) if "chain" in node else counts
        prefix, job_id = node.get("prefix", DEFAULT_PREFIX), node.get("opts", {}).get("jobId")
        yield Declared(node["name"], node["queueName"], prefix, job_id, own)
        pending += [(child, counts) for child in reversed(node["children"])]
