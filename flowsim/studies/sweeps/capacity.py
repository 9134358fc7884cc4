"""Finds how few workers meet a deadline."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Unpack

from pydantic import Field

from flowsim.results.percentiles import percentile
from flowsim.results.why.critical_path import CriticalPaths
from flowsim.scenario.running import Options, Source
from flowsim.scenario.schema import MAX_WORKERS
from flowsim.studies.answers import WHAT_INTERVALS_COVER, Answer
from flowsim.studies.setup import Builder, read_for_study
from flowsim.studies.sweeps.estimates import Variant
from flowsim.studies.sweeps.measures import total
from flowsim.studies.sweeps.parameters import worker_entries
from flowsim.studies.sweeps.runs import VariantRunner
from flowsim.studies.sweeps.tables import Metric, Sweep, overload, shown
from flowsim.support.errors import InputError
from flowsim.support.flat import Json
from flowsim.support.markup import clipped
from flowsim.support.times import Time, readable
from flowsim.support.validation import validate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Share = Annotated[float, Field(gt=0, le=1)]

# Twice the workers must cut the mean latency by this much to count as helping.
_LEAST_GAIN = 0.01

_percent = partial(shown, "share")


@dataclass(frozen=True, repr=False)
class Capacity(Answer):
    """How few workers meet a deadline.

    `workers` is None if no number is enough. `tried` has the runs of each number that was tried.
    """

    workers: int | None
    tried: Sweep
    _paragraphs: list[str]
    _deadline: int
    _share: float

    def plot(self, *, ax: "Axes | None" = None) -> "Axes":
        """The latency with each number of workers that was tried, and the deadline."""
        from flowsim.results.plots.sweep_chart import mark_deadline

        metric: Metric = "latency_p99" if self._share > 0.95 else "latency_p95"
        metric = "latency_p50" if self._share <= 0.5 else metric
        return mark_deadline(self.tried.plot(metric, ax=ax), self._deadline)

    def _shown(self) -> tuple[None, list[str]]:
        return None, self._paragraphs


def fewest_workers(
    scenario: Source | Builder,
    deadline: Time,
    share: float = 0.95,
    *,
    queue: str | None = None,
    load: float | None = None,
    seeds: int | None = None,
    warmup: Time = 0,
    processes: int | None = None,
    **options: Unpack[Options],
) -> Capacity:
    """How few workers complete this share of the flows within `deadline` of being added.

    It sets the `count` of each entry of `workers`, or of those for `queue`; for an entry with an
    autoscaler, it sets the maximum. `load` multiplies the arrivals. If `scenario` is a function,
    it gets the keyword `workers`, and `load` if that is given. By default there are 100 seeds, or
    as few as 5 for a large scenario.
    """
    limit: int = validate(Time, deadline, "deadline")
    share = validate(Share, share, "share")
    if options.get("until") is not None:
        raise InputError("every flow must have time to finish. Leave out `until`.")
    fixed = {} if load is None else {"load": load}
    if callable(scenario):
        runner = VariantRunner(scenario, {"workers": 1, **fixed}, seeds, warmup, processes, options)
        parameter, entries, most = "workers", [], MAX_WORKERS
        queues = [queue] if queue else []
    else:
        valid = read_for_study(scenario, options)
        valid.pop("until", None)  # a flow that it cut short would wrongly count as late
        runner = VariantRunner(valid, {}, seeds, warmup, processes, options)
        parameter = f"workers@{queue}" if queue else "workers"
        entries = worker_entries(valid, queue or "")
        queues = sorted({entry["queueName"] for entry in entries})
        present = sum(each.get("count", 1) for each in valid["workers"])
        most = (MAX_WORKERS - present) // len(entries)
    search = _WorkerSearch(runner, lambda count: {parameter: count, **fixed}, queues, limit, share)
    search.run(most)
    variants = [search.tried[count] for count in sorted(search.tried)]
    tried = Sweep(variants, search.stopped_by, list(runner.caveats), queues)
    paragraphs = [search.answer(entries), *runner.caveats]
    if search.gave_an_interval:
        paragraphs.append(WHAT_INTERVALS_COVER)
    workers = None if search.stopped_by else search.enough
    return Capacity(workers, tried, paragraphs, limit, share)


class _WorkerSearch:
    """Narrows the number of workers down to between `too_few` and `enough`."""

    def __init__(
        self,
        runner: VariantRunner,
        choice_for: Callable[[int], Json],
        queues: list[str],
        deadline: int,
        share: float,
    ) -> None:
        self._runner = runner
        self._choice_for = choice_for
        self._queues = queues
        self._deadline = deadline
        self._share = share
        self.tried: dict[int, Variant] = {}
        self.too_few = 0
        self.enough: int | None = None
        self.stopped_by: str | None = None
        self.gave_an_interval = False  # whether the answer quotes a confidence interval

    def run(self, most: int) -> None:
        """Double the workers until they are enough or more cannot help, then halve the gap."""
        while self.too_few + 1 < (self.enough or most + 1):
            if self.enough:
                count = (self.too_few + self.enough) // 2
            else:
                count = min(max(2 * self.too_few, 1), most)
            variant = self._try(count)
            if self.stopped_by:
                return
            if variant.on_time(self._deadline).value >= self._share:
                self.enough = count
                continue
            fewer, self.too_few = self.tried.get(self.too_few), count
            if not self.enough and fewer and not self._more_may_help(fewer, variant):
                return

    def _try(self, count: int) -> Variant:
        (variant,), self.stopped_by = self._runner.run([self._choice_for(count)])
        self.tried[count] = variant
        if variant.errors:
            seed, error = next(iter(variant.errors.items()))
            self.stopped_by = f"With {_workers(count)} and seed {seed}, a run broke off: {error}"
        if not self.stopped_by and not any(run.by_name for run in variant.runs.values()):
            raise InputError(
                "no flow is added after the warm-up, so there is nothing to plan for. Add flows,"
                " or shorten the warm-up."
            )
        return variant

    def _more_may_help(self, fewer: Variant, more: Variant) -> bool:
        if fewer.runs == more.runs:
            return False  # nothing changed, as when an autoscaler never reaches its maximum
        for run in more.runs.values():
            if any(
                q.was_full for q in run.queues if q.queue_name in self._queues or not self._queues
            ):
                return True
        # Round trips, pauses and freezes can hold workers back while their slots are free.
        before, after = (
            total(run.flows for run in v.runs.values()).latencies for v in (fewer, more)
        )
        return len(after) > len(before) or sum(after) < (1 - _LEAST_GAIN) * sum(before)

    def answer(self, entries: list[Json]) -> str:
        goal = f"{_percent(self._share)} of flows within {readable(self._deadline)}"
        names = ", ".join(f"'{clipped(name)}'" for name in self._queues)
        too_few, enough = self.too_few, self.enough
        if self.stopped_by:
            known = [f"{too_few:,} are too few"] if too_few else []
            if enough:
                known.append(f"{enough} do")
            return f"{self.stopped_by} So far: {' and '.join(known) or 'nothing'}."
        where = f" on {names}" if names else ""
        if not enough:
            return (
                f"No number of workers{where} completes {goal}. With"
                f" {too_few:,}, beyond which more do not help, {self._summary(too_few)}."
                + self._obstacle(self.tried[too_few])
            )
        if len(entries) > 1:
            where = f" for each entry of {names}"
        if entries and all("autoscale" in entry for entry in entries):
            answer = f"A maximum of {_workers(enough)}{where} completes {goal}."
        else:
            verb = "completes" if enough == 1 else "complete"
            answer = f"{_workers(enough)}{where} {verb} {goal}."
        counts = filter(None, (enough, too_few))
        answer += "".join(f" With {count:,}, {self._summary(count)}." for count in counts)
        return answer + self._if_arrivals_last(enough)

    def _if_arrivals_last(self, count: int) -> str:
        """A warning if the deadline is met only because arrivals stop while the backlog grows."""
        variant = self.tried[count]
        if not variant.overloads:
            return ""
        span = max(run.arrival_span for run in variant.runs.values())
        warning = (
            f" But that holds only because the arrivals stop after {readable(span)}:"
            f" {overload(variant)}."
        )
        if not variant.overloads.keys() <= set(self._queues):
            return warning
        needed = int(count * max(variant.overloads.values())) + 1
        return f"{warning} To keep up with this load for longer takes at least {_workers(needed)}."

    def _summary(self, count: int) -> str:
        value, low, high = self.tried[count].on_time(self._deadline)
        self.gave_an_interval |= low < high
        interval = f" (95% interval: {_percent(low)} to {_percent(high)})" if low < high else ""
        return f"{_percent(value)} are on time{interval}"

    def _obstacle(self, variant: Variant) -> str:
        """Says what keeps flows late when more workers do not help, by replaying the worst run."""
        runs = {seed: run.flows for seed, run in variant.runs.items()}
        everything = total(runs.values())
        times, flows = sorted(everything.latencies), everything.flows
        if len(times) < self._share * flows:
            seed = max(runs, key=lambda seed: runs[seed].flows - len(runs[seed].latencies))
            causes = (f for f in self._runner.replay(variant, seed).explain().found if f.roots)
            cause = next((f" With seed {seed}: {finding.sentence}" for finding in causes), "")
            return f" {_percent(1 - len(times) / flows)} never complete.{cause}"
        best = int(percentile(times, self._share * flows / len(times)))
        seed = max(runs, key=lambda seed: max(runs[seed].latencies, default=0))
        history = self._runner.replay(variant, seed).history
        slowest = max(history.flows, key=lambda flow: flow.latency or 0)
        phases = Counter[str]()
        for job, phase, duration in CriticalPaths(history).time_spent(slowest.position):
            phases[f"{phase} in '{clipped(history.jobs[job].queue)}'"] += duration
        split = ", ".join(f"{readable(time)} {phase}" for phase, time in phases.most_common(3))
        return (
            f" The best deadline is {readable(best)}. With seed {seed}, the slowest flow had"
            f" {split}."
        )


def _workers(count: int) -> str:
    return "1 worker" if count == 1 else f"{count:,} workers"
