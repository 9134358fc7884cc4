"""Finds how few workers meet a deadline."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Unpack

from pydantic import Field

from flowsim.client.codec import Json
from flowsim.client.options import PositiveCount
from flowsim.errors import InputError
from flowsim.markup import clipped, html_block, html_text
from flowsim.scenario.model import MAX_WORKERS
from flowsim.scenario.running import Options, Source, finished, read_scenario
from flowsim.studies.parallel import Setup
from flowsim.studies.sweeps import intervals
from flowsim.studies.sweeps.parameters import worker_entries
from flowsim.studies.sweeps.sweep import run_variants, varied
from flowsim.studies.sweeps.tables import Sweep, Variant, shown
from flowsim.times import Time, readable
from flowsim.validation import validate

Share = Annotated[float, Field(gt=0, le=1)]

_percent = partial(shown, "share")


@dataclass(frozen=True, repr=False)
class Capacity:
    """`workers` is None if no number is enough. `tried` has the runs of each number tried."""

    workers: int | None
    tried: Sweep
    _answer: str

    def __repr__(self) -> str:
        return self._answer

    def _repr_html_(self) -> str:
        return html_block(html_text("p", self._answer))


def fewest_workers(
    scenario: Source,
    deadline: Time,
    share: float = 0.95,
    *,
    queue: str | None = None,
    seeds: int = 100,
    processes: int | None = None,
    **options: Unpack[Options],
) -> Capacity:
    """How few workers complete this share of the flows within `deadline` of being added.

    It sets the `count` of each entry of `workers`, or of those for `queue`.
    """
    limit: int = validate(Time, deadline, "deadline")
    share, seeds = validate(Share, share, "share"), validate(PositiveCount, seeds, "seeds")
    setup, parameter = Setup(options), f"workers@{queue}" if queue else "workers"
    valid = read_scenario(scenario, options)
    valid.pop("until", None)  # a flow that it cut short would count as late
    entries = worker_entries(valid, queue or "")
    queues = {entry["queueName"] for entry in entries}
    most = (MAX_WORKERS - sum(each.get("count", 1) for each in valid["workers"])) // len(entries)
    tried: dict[int, Variant] = {}
    too_few, enough, stopped_by = 0, None, None
    # Double until it is enough or more cannot help, and then halve the gap.
    while not stopped_by and (too_few + 1 < enough if enough else too_few < most):
        count = (too_few + enough) // 2 if enough else min(max(2 * too_few, 1), most)
        choice = {parameter: count}
        found = run_variants(partial(varied, valid), [choice], setup, seeds, processes, options)
        variant = tried[count] = found._variants[0]
        stopped_by = found.stopped_by
        if variant.errors:
            seed, error = next(iter(variant.errors.items()))
            stopped_by = f"With {count:,} workers and seed {seed}, a run broke off: {error}"
        if stopped_by:
            break
        if _on_time(variant, limit).value >= share:
            enough = count
            continue
        too_few = count
        if not enough and not any(run.full_queues & queues for run in variant.runs.values()):
            break
    goal = f"{_percent(share)} of flows within {readable(limit)}"
    where = ", ".join(f"'{clipped(name)}'" for name in sorted(queues))
    if stopped_by:
        known = [f"{too_few:,} are too few"] * bool(too_few) + [f"{enough} do"] * bool(enough)
        answer = f"{stopped_by} So far: {' and '.join(known) or 'nothing'}."
    elif enough:
        each = "for each entry of" if len(entries) > 1 else "on"
        answer = f"{_workers(enough)} {each} {where} complete{'s' * (enough == 1)} {goal}."
        for count in filter(None, (enough, too_few)):
            answer += f" With {count:,}, {_summary(tried[count], limit)}."
    else:
        answer = f"No number of workers on {where} completes {goal}."
        answer += f" With {too_few:,}, which leaves slots free, {_summary(tried[too_few], limit)}."
        answer += _limit(varied(valid, **tried[too_few].choice), tried[too_few], share, setup)
    table = Sweep([tried[count] for count in sorted(tried)], stopped_by)
    return Capacity(None if stopped_by else enough, table, answer)


def _workers(count: int) -> str:
    return f"{count:,} worker{'s' * (count > 1)}"


def _on_time(variant: Variant, deadline: int) -> intervals.Estimate:
    runs = variant.runs.values()
    if not any(run.flows for run in runs):
        raise InputError("the scenario adds no flow, so there is nothing to plan for.")
    hits = [sum(latency <= deadline for latency in run.latencies) for run in runs]
    return intervals.share(hits, [run.flows for run in runs])


def _summary(variant: Variant, deadline: int) -> str:
    value, low, high = _on_time(variant, deadline)
    interval = f" (95% interval: {_percent(low)} to {_percent(high)})" * (len(variant.runs) > 1)
    return f"{_percent(value)} are on time{interval}"


def _limit(scenario: Json, variant: Variant, share: float, setup: Setup) -> str:
    """What holds the flows back when workers do not, from the worst run."""
    runs = variant.runs
    times = sorted(latency for run in runs.values() for latency in run.latencies)
    flows = sum(run.flows for run in runs.values())
    too_many_are_lost = len(times) < share * flows
    if too_many_are_lost:
        seed = max(runs, key=lambda seed: runs[seed].flows - len(runs[seed].latencies))
    else:
        seed = max(runs, key=lambda seed: max(runs[seed].latencies, default=0))
    why = finished(setup.stage({**scenario, "seed": seed})[0], scenario).explain()
    if too_many_are_lost:
        cause = next((f" With seed {seed}: {f.sentence}" for f in why.found if f.roots), "")
        return f" {_percent(1 - len(times) / flows)} never complete.{cause}"
    best = next(time for count, time in enumerate(times, 1) if count >= share * flows)
    phases = Counter[str]()
    for _, phase, start, end in why.steps:
        phases[phase] += end - start
    split = ", ".join(f"{readable(time)} {phase}" for phase, time in phases.most_common(3))
    return f" The best deadline is {readable(best)}. With seed {seed}, the last flow had {split}."
