"""Which flows a scenario adds, and when."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, islice

from flowsim.client.codec import Json
from flowsim.record.format import EPOCH
from flowsim.scenario.arrival_times import (
    Chance,
    arrival_times,
    expected_arrivals,
    scaled,
    spaced,
)
from flowsim.scenario.copies import Template, count_jobs, has_copies
from flowsim.scenario.counts import drawn_count, mean_of
from flowsim.timing.chance import draw

# The keys of a root that say when and how often it is added.
TIMING_KEYS = ("at", "every", "arrivals", "weight")


def timed_flows(scenario: Json, seed: int, epoch: int = EPOCH) -> Iterator[tuple[int, Json]]:
    """Each flow as a plain FlowJob, with its time. Those of one root or stream come in order.

    `epoch` is the start of the run, as Unix time in milliseconds.
    """
    load = scenario.get("load", 1)
    for label, stream, roots in _sources(scenario):
        if stream is None and load == 1 and not has_copies(roots):
            yield roots[0].get("at", 0), roots[0]
        elif stream is None:
            yield from _copies_of(roots[0], label, load, seed)
        else:
            chance = partial(_draw, seed, label)
            times = arrival_times(stream, load, chance, epoch)
            yield from _mix(roots, times, stream.get("batch", 1), chance)


def expected_jobs(scenario: Json) -> int:
    """About how many jobs the scenario's flows have, without making any."""
    jobs = 0.0
    for _, stream, roots in _sources(scenario):
        if stream is None:
            jobs += count_jobs(roots) * scenario.get("load", 1)
        else:
            arrivals = expected_arrivals(stream) * scenario.get("load", 1)
            flows = arrivals * max(mean_of(stream.get("batch", 1)), 1)
            weighted = sum(root.get("weight", 1) * count_jobs([root]) for root in roots)
            jobs += flows * weighted / sum(root.get("weight", 1) for root in roots)
    return round(jobs)


def _draw(seed: int, label: str, purpose: str) -> float:
    return draw(seed, f"{purpose}\n{label}")


def _within(chance: Chance, number: int, purpose: str) -> float:
    return chance(f"{purpose}\n{number}")


def _sources(scenario: Json) -> list[tuple[str, Json | None, list[Json]]]:
    """The sources of flows, each as a label for its random draws, a stream and its roots.

    A root that has no `arrivals` is a source by itself, with None for a stream.
    """
    sources: dict[str, tuple[str, Json | None, list[Json]]] = {}
    seen: Counter[str] = Counter()
    for root in scenario["flows"]:
        if isinstance(stream := root.get("arrivals"), str):
            label, stream = f"arrivals\n{stream}", scenario["arrivals"][stream]
        else:
            name = f"{root['queueName']}\n{root.get('opts', {}).get('jobId') or root['name']}"
            seen[name] += 1
            label = f"{seen[name]}\n{name}"
        sources.setdefault(label, (label, stream, []))[2].append(root)
    return list(sources.values())


def _copies_of(root: Json, label: str, load: float, seed: int) -> Iterator[tuple[int, Json]]:
    chance, template = partial(_draw, seed, label), Template(root)
    copies = root.get("count", 1)
    if not isinstance(copies, int):
        copies = drawn_count(copies, chance("count"))
    times = spaced(root.get("every", 0), load, partial(_within, chance, purpose="every"))
    for number, time in enumerate(islice(times, scaled(copies, load, chance, "load")), 1):
        if "count" in root:
            suffix = f"-{number}"
        elif number == 1:
            suffix = ""  # `load` made the copies. Actions and `expect` use the first one's ids.
        else:
            suffix = f"-copy{number}"
        yield root.get("at", 0) + time, template.copy(suffix, partial(_within, chance, number))


def _mix(
    roots: list[Json], times: Iterator[int], batch: int | Json, chance: Chance
) -> Iterator[tuple[int, Json]]:
    """A batch of flows at each time. Each is a copy of a root that is drawn by its weight."""
    templates, made = list(map(Template, roots)), [0] * len(roots)
    *bounds, total = accumulate(root.get("weight", 1) for root in roots)
    flows = 0
    for arrival, time in enumerate(times):
        size = batch if isinstance(batch, int) else drawn_count(batch, chance(f"batch\n{arrival}"))
        for _ in range(size):
            flows += 1
            kind = bisect_right(bounds, total * chance(f"kind\n{flows}")) if bounds else 0
            made[kind] += 1
            yield time, templates[kind].copy(f"-{made[kind]}", partial(_within, chance, flows))
