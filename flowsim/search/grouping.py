"""Lists a scenario's jobs one by one, and groups those that are equivalent."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from flowsim.client.codec import Json
from flowsim.client.connection import DEFAULT_PREFIX
from flowsim.client.ids import IdSource
from flowsim.hosts.waits import Point, Wait
from flowsim.results.folding import stem
from flowsim.results.history import History
from flowsim.scenario.arrivals import TIMING_KEYS, timed_flows
from flowsim.scenario.behaviors import Behaviors
from flowsim.scenario.checks import FIXED_START
from flowsim.scenario.copies import templates_in
from flowsim.search.faults import Target
from flowsim.search.places import target_of
from flowsim.timing.start import start_ms

SIBLINGS_KEPT = 3

_NO_BEARING_ON_FAULTS = ("match", "duration", "returns", "addChildren")


@dataclass
class JobGroup:
    """Jobs that are alike and have parents that are alike. Single faults hit only the first."""

    members: list[Target]
    may_fail: bool
    has_duration: bool  # a behavior gives them one


def written_out(scenario: Json, default_start: str = FIXED_START) -> Json:
    """The same scenario with every job listed, and given the id that it would get in a run.

    Shrinking can then remove a job without changing the id, or the random draws, of any other.
    """
    ids, flows = IdSource(), []
    epoch = start_ms(scenario.get("start", default_start))
    timed = sorted(timed_flows(scenario, scenario.get("seed", 0), epoch), key=lambda pair: pair[0])
    for time, flow in timed:
        parent = flow.get("opts", {}).get("parent")
        top: list[Json] = []
        pending = [(flow, top, parent and f"{parent['queue']}:{parent['id']}")]
        for node, siblings, parent_key in pending:  # grows as it goes
            base = f"{node.get('prefix', DEFAULT_PREFIX)}:{node['queueName']}:"
            opts = node.get("opts", {})
            job_id = opts.get("jobId") or ids.next(ids.base_id(parent_key, base, node["name"]))
            copy = {key: node[key] for key in node if key not in ("count", "chain", *TIMING_KEYS)}
            copy |= {"opts": {**opts, "jobId": job_id}, "children": []}
            siblings.append(copy)
            pending += [(child, copy["children"], base + job_id) for child in node["children"]]
        flows.append({**top[0], "at": time} if time else top[0])
    settings = {key: scenario[key] for key in scenario if key not in ("load", "arrivals")}
    return {**settings, "flows": flows}


def group_jobs(
    scenario: Json,
    history: History,
    points: Sequence[Point],
    may_fail: Callable[[int], bool],
    by_name: bool,
) -> list[JobGroup]:
    """Groups the jobs of a run, so that a fault need be tried on only one of each group.

    Siblings are alike if their names differ only in numbers, and they have the same queue, options,
    behavior and subtree, and their code waits at the same lines.
    """
    jobs, forest, behaviors = history.jobs, history.forest, Behaviors(scenario["behaviors"])
    waits: dict[int, set[Wait]] = defaultdict(set)
    for point in points:
        if point.wait is not None and point.job is not None:
            waits[point.job.index].add(point.wait)
    shapes: dict[object, int] = {}
    shape, is_timed = [0] * len(jobs), [False] * len(jobs)
    for index in reversed(forest.top_down):
        job = jobs[index]
        behavior = behaviors.match(job.name, job.queue, job.id) or {}
        does = repr([item for item in behavior.items() if item[0] not in _NO_BEARING_ON_FAULTS])
        below = Counter(shape[child] for child in forest.children.get(index, ()))
        looks = stem(job.name), job.queue_key, job.policy, job.options, may_fail(index)
        key = looks, does, frozenset(below.items()), frozenset(waits.get(index, ()))
        shape[index] = shapes.setdefault(key, len(shapes))
        is_timed[index] = bool(behavior.get("duration"))
    groups: dict[tuple[int, int], JobGroup] = {}
    group_of: dict[int | None, int] = {}
    for index in forest.top_down:
        job = jobs[index]
        place = group_of.get(job.parent, -1), shape[index]
        if place not in groups:
            groups[place] = JobGroup([], may_fail(index), is_timed[index])
        groups[place].members.append(target_of(job, by_name))
        group_of[index] = id(groups[place])
    return list(groups.values())


def with_few_siblings(scenario: Json, groups: Sequence[JobGroup]) -> Json:
    """A smaller scenario, in which each parent keeps only a few of its equivalent children."""
    group_of = {(job.queue, job.id): n for n, group in enumerate(groups) for job in group.members}
    copies: dict[int, Json] = {}

    def few(siblings: list[Json]) -> list[Json]:
        seen, kept = Counter[int | None](), []
        for node in siblings:
            group = group_of.get((node["queueName"], node["opts"]["jobId"]))
            seen[group] += 1
            if group is None or seen[group] <= SIBLINGS_KEPT:
                kept.append(copies[id(node)])
        return kept

    for node in templates_in(scenario["flows"]):
        copies[id(node)] = {**node, "children": few(node["children"])}
    return {**scenario, "flows": few(scenario["flows"])}
