"""Runs one scenario under each failure policy."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Unpack

from flowsim.hosts.world import World
from flowsim.markup import html_block, html_table, text_table
from flowsim.recording.recorder import JobTrace
from flowsim.results.result import Result
from flowsim.scenario.running import Options, Source, finished, read_scenario, staged
from flowsim.studies.children import POLICY_CHOICES, choose_children, give_policy, make_fail
from flowsim.times import readable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

_SEEN = {"processed": "completed", "ignored": "failed", "unprocessed": "pending"}
_COLUMNS = ("policy", "outcome", "end_time", "root_finished_at", "wasted_work", "parent_saw")


class Comparison:
    """`results` has the Result for each policy."""

    def __init__(self, results: dict[str, Result], sights: dict[str, str]) -> None:
        self.results = results
        self._rows: list[tuple[Any, ...]] = []
        for policy, result in results.items():
            history = result.history
            finishes = list(map(history.last_finish, history.forest.roots))
            times = [history.record.transitions[p][0] for p in finishes if p is not None]
            root = max(times) if times and len(times) == len(finishes) else None
            row = policy, result.outcome, result.end_time, root, history.wasted_work()
            self._rows.append((*row, sights[policy]))

    @cached_property
    def table(self) -> "DataFrame":
        import pandas as pd

        frame = pd.DataFrame(self._rows, columns=list(_COLUMNS))
        return frame.astype({"root_finished_at": "Int64"})

    def plot(self, *, ax: "Axes | None" = None) -> "Axes":
        from flowsim.results.plots.policies import policies

        return policies(self._rows, ax)

    def __repr__(self) -> str:
        return text_table(*self._readable())

    def _repr_html_(self) -> str:
        return html_block(html_table(*self._readable()))

    def _readable(self) -> tuple[list[str], list[list[str]]]:
        rows = [
            [policy, outcome, *("never" if t is None else readable(t) for t in times), saw]
            for policy, outcome, *times, saw in self._rows
        ]
        return [column.replace("_", " ") for column in _COLUMNS], rows


def compare(
    scenario: Source,
    children: str | Sequence[str] = (),
    *,
    fail: bool = False,
    **options: Unpack[Options],
) -> Comparison:
    """Run a scenario with each failure policy on some children, and the same random draws.

    `children` are globs for names or jobIds. By default they are the children that a behavior
    fails, or all if there are none. With `fail`, they fail on every attempt.
    """
    valid = read_scenario(scenario, options)
    valid.pop("expect", None)
    nodes = choose_children(valid, [children] if isinstance(children, str) else children)
    if fail:
        make_fail(valid, nodes)
    names = {node["name"] for node in nodes}
    results, sights = {}, {}
    for policy in POLICY_CHOICES:
        give_policy(nodes, policy)
        simulation = staged(valid, options)
        seen = _watch_parents(simulation.world)
        results[policy] = finished(simulation, valid)
        sights[policy] = _first_sight(simulation.world, names, seen)
    return Comparison(results, sights)


def _watch_parents(world: World) -> dict[JobTrace, str]:
    """Fills in what each parent's processor finds when its children first release it."""
    seen: dict[JobTrace, str] = {}

    def look(trace: JobTrace) -> None:
        if trace.children is None or trace in seen or (job := world.read_job(trace)) is None:
            return
        counts = job.getDependenciesCount()
        found = ", ".join(
            f"{counts[kind]:,} {word}" for kind, word in _SEEN.items() if counts[kind]
        )
        seen[trace] = (
            "nothing: failed without running" if job.deferredFailure else found or "no children"
        )

    world.triggers.add(look, "active", nth=None)
    return seen


def _first_sight(world: World, names: set[str], seen: dict[JobTrace, str]) -> str:
    """What the parent of the first chosen child to fail saw, or else that of the first."""
    chosen = [job for job in world.connection.recorder.jobs if job.name in names and job.parent]
    chosen.sort(key=lambda job: (job.finish != "failed", job.finish_rank))
    sight = seen.get(chosen[0].parent) if chosen and chosen[0].parent else None
    return sight or "nothing: never started"
