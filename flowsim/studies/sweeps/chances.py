"""Reads from a scenario how much its runs can differ, for their confidence intervals.

The runs themselves cannot show that, since a rare kind of run may be in none of them.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from flowsim.scenario.arrival_times import expected_arrivals
from flowsim.scenario.copies import templates_in
from flowsim.scenario.counts import drawn_count, mean_of
from flowsim.support.flat import Json

# The keys of a scenario that leave something to chance.
_RANDOM_KEYS = frozenset(["distribution", "failRate", "poisonRate", "shuffle", "arrivals", "load"])
# The keys by which one draw can change the course of a run. `values` is a list of samples.
_ABRUPT_KEYS = frozenset(
    ["failRate", "poisonRate", "values", "weight", "timeout", "limiter", "autoscale"]
)
# Beyond this ratio of stddev to mean, rare draws make up much of a lognormal's mean.
_LONG_TAIL = 1.3
_FEW_ARRIVALS = 5  # if fewer are expected, some runs have none at all
_RARE_DRAW = 0.999  # the quantile that is taken for the largest draw


class Chances(NamedTuple):
    """What a scenario leaves to chance. The defaults are for runs of which nothing is known."""

    is_random: bool = True  # the seed may matter
    is_smooth: bool = False  # chance decides how long things take, but not what happens
    is_fed_steadily: bool = False  # streams of arrivals feed workers that no autoscaler changes
    # How many more flows, and jobs, one rare draw can put into a run.
    rare_flows: float = 0
    rare_jobs: float = 0


def chances_in(scenario: Json, has_code: bool) -> Chances:
    parts = list(_mappings_in(scenario))
    keys = {key for part in parts for key in part}
    streams = [stream for root in scenario["flows"] if (stream := _stream_of(root, scenario))]
    is_abrupt = (
        has_code
        or keys & _ABRUPT_KEYS
        or scenario["actions"]
        or any("at" in behavior for behavior in scenario["behaviors"])
        or any(map(_has_long_tail, parts))
        or any(
            expected_arrivals(each) * scenario.get("load", 1) < _FEW_ARRIVALS for each in streams
        )
    )
    excesses = [_rare_excess(root, _stream_of(root, scenario)) for root in scenario["flows"]]
    return Chances(
        is_random=has_code or bool(keys & _RANDOM_KEYS),
        is_smooth=not is_abrupt,
        is_fed_steadily="arrivals" in keys and "autoscale" not in keys,
        rare_flows=max((flows for flows, _ in excesses), default=0),
        rare_jobs=max((jobs for _, jobs in excesses), default=0),
    )


def _mappings_in(scenario: Json) -> Iterator[Json]:
    values: list[Any] = [scenario]
    for value in values:  # grows as it goes
        if isinstance(value, dict):
            yield value
            values += (inner for key, inner in value.items() if key != "data")
        elif isinstance(value, list):
            values += value


def _stream_of(root: Json, scenario: Json) -> Json | None:
    named = root.get("arrivals")
    stream: Json | None = scenario["arrivals"][named] if isinstance(named, str) else named
    return stream


def _has_long_tail(part: Json) -> bool:
    match part:
        case {"distribution": "lognormal", "mean": int() | float(), "stddev": int() | float()}:
            return bool(part["stddev"] > _LONG_TAIL * part["mean"])
    return False


def _rare_excess(root: Json, stream: Json | None) -> tuple[float, float]:
    """How many flows, and how many jobs, one rare draw for this root can add to a run.

    The draw is one more arrival of its stream, or else an unusually large `count`.
    """
    usual, excess = dict[int, float](), dict[int, float]()
    for node in templates_in([root]):
        count = stream.get("batch", 1) if stream and node is root else node.get("count", 1)
        each = node.get("chain", 1) + sum(usual[id(child)] for child in node["children"])
        more = _largest(count) - (0 if stream and node is root else mean_of(count))
        usual[id(node)] = mean_of(count) * each
        excess[id(node)] = max([more * each, *(excess[id(child)] for child in node["children"])])
    return more, excess[id(root)]


def _largest(count: Any) -> int:
    if isinstance(count, int):
        return count
    return int(max(count["values"])) if "values" in count else drawn_count(count, _RARE_DRAW)
