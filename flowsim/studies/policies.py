"""Runs one scenario under each failure policy."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Unpack

from flowsim.record.traces import JobTrace
from flowsim.results.history import History
from flowsim.results.result import Result
from flowsim.scenario.running import Options, Source, finished
from flowsim.simulation.simulation import Simulation
from flowsim.studies.answers import Answer, Table, caveats_of
from flowsim.studies.children import POLICY_CHOICES, choose_children, give_policy, make_fail
from flowsim.studies.setup import Builder, Setup, read_for_study
from flowsim.support.errors import InputError
from flowsim.support.times import readable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

# BullMQ's names for a parent's dependencies, and the words that the table uses for them.
_SEEN = {"processed": "completed", "ignored": "failed", "unprocessed": "pending"}
_COLUMNS = ("policy", "outcome", "end_time", "root_finished_at", "wasted_work", "parent_saw")


class Comparison(Answer):
    """How a scenario ends under each failure policy. `results` has the Result for each."""

    def __init__(self, results: dict[str, Result], sights: dict[str, str]) -> None:
        self.results = results
        self._rows: list[tuple[Any, ...]] = []
        for policy, result in results.items():
            history = result.history
            times = [flow.finished_at for flow in history.flows if flow.finished_at is not None]
            root = max(times) if times and len(times) == len(history.flows) else None
            row = policy, result.outcome, result.end_time, root, history.wasted_work()
            self._rows.append((*row, sights[policy]))

    @cached_property
    def table(self) -> "DataFrame":
        import pandas as pd

        frame = pd.DataFrame(self._rows, columns=list(_COLUMNS))
        return frame.astype({"root_finished_at": "Int64"})

    def plot(self, *, ax: "Axes | None" = None) -> "Axes":
        from flowsim.results.plots.policy_chart import policies

        return policies(self._rows, ax)

    def _shown(self) -> tuple[Table, list[str]]:
        rows = [
            [policy, outcome, *("never" if t is None else readable(t) for t in times), saw]
            for policy, outcome, *times, saw in self._rows
        ]
        heading = [column.replace("_", " ") for column in _COLUMNS]
        return (heading, rows), caveats_of(self.results["default"].scenario)


def compare(
    scenario: Source | Builder,
    children: str | Sequence[str] = (),
    *,
    fail: bool = False,
    **options: Unpack[Options],
) -> Comparison:
    """Run a scenario with each failure policy on some children, and the same random draws.

    `children` are jobIds, names or globs. By default they are the children that a behavior fails,
    or all if there are none. With `fail`, they fail on every attempt. If `scenario` is a function,
    it gets the keyword `policy`: job options such as {"failParentOnFailure": True}, or {}.
    """
    names: set[str] | None = None
    if callable(scenario):
        if children or fail:
            raise InputError(
                "the function decides which children fail and get the policy, so leave out"
                " `children` and `fail`."
            )
        setup = Setup(options, builder=scenario)
    else:
        valid = read_for_study(scenario, options)
        valid.pop("expect", None)
        nodes = choose_children(valid, [children] if isinstance(children, str) else children)
        if fail:
            make_fail(valid, nodes)
        setup, names = Setup(options, valid), {node["name"] for node in nodes}
    results, sights = {}, {}
    for policy in POLICY_CHOICES:
        watcher = _ParentWatcher()
        with setup.fresh():
            if callable(scenario):
                choice = {"policy": {} if policy == "default" else {policy: True}}
                results[policy] = setup.run_built(choice, options.get("seed") or 0, watcher.watch)
            else:
                give_policy(nodes, policy)
                watcher.watch(run := setup.stage(valid, progress=options.get("progress", True)))
                results[policy] = finished(run, valid)
        sights[policy] = watcher.first_sight(results[policy].history, names)
    return Comparison(results, sights)


class _ParentWatcher:
    """Notes what each parent's processor finds when its children first release it."""

    def __init__(self) -> None:
        self._seen: dict[int, str] | None = None

    def watch(self, simulation: Simulation) -> None:
        world, seen = simulation.world, dict[int, str]()
        self._seen = seen

        def look(trace: JobTrace) -> None:
            if trace.children is None or trace.index in seen or not (job := world.read_job(trace)):
                return
            counts = job.getDependenciesCount()
            found = [f"{counts[kind]:,} {word}" for kind, word in _SEEN.items() if counts[kind]]
            seen[trace.index] = ", ".join(found) or "no children"
            if job.deferredFailure:
                seen[trace.index] = "nothing: failed without running"

        world.triggers.add(look, "active", nth=None)

    def first_sight(self, history: History, names: set[str] | None) -> str:
        """Says what one parent saw when it first ran.

        It is the parent of the first child in `names` to fail or, if none failed, to finish.
        """
        if self._seen is None:
            return "not watched"
        chosen = [
            (job.last_finish != "failed", history.last_finish(index) or 0, job.parent)
            for index, job in enumerate(history.jobs)
            if job.parent is not None and (names is None or job.name in names)
        ]
        parent = min(chosen, key=lambda child: child[:2])[2] if chosen else -1
        return self._seen.get(parent, "nothing: never started")
