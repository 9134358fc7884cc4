"""Takes faults and jobs away from a find, for as long as it still goes wrong in the same way."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from flowsim.client.codec import Json
from flowsim.results.expectations import only_clause
from flowsim.scenario.behaviors import Behaviors
from flowsim.scenario.checks import Attached, check_scenario
from flowsim.scenario.copies import Declarations, templates_in
from flowsim.search.faults import Variation, with_faults
from flowsim.search.trials import Cause, Trials

T = TypeVar("T")

_FEWEST_TRIES, _MOST_TRIES = 60, 400


def _fewest(items: Sequence[T], will_do: Callable[[list[T]], bool]) -> list[T]:
    """Drops items for as long as `will_do` accepts the rest: first in large chunks, then singly."""
    kept, size = list(items), len(items)
    while size:
        at = 0
        while at < len(kept):
            if will_do(without := kept[:at] + kept[at + size :]):
                kept = without
            else:
                at += size
        size = min(size // 2, len(kept))
    return kept


class Shrinker:
    """After `shrink`, `scenario` and `variation` are the smallest found that show the cause."""

    def __init__(
        self, trials: Trials, attached: Attached, variation: Variation, cause: Cause, runs: int
    ) -> None:
        """`runs` is how many runs a search of this scenario can afford."""
        self.scenario = scenario = dict(trials.scenario)
        self.variation = variation
        self._trials = trials
        self._cause = cause
        self._attached = attached
        self._most_tries = min(max(runs, _FEWEST_TRIES), _MOST_TRIES)
        self._tries = 0
        # Only the broken part of `expect` is kept. The others may name jobs that could be removed.
        if "expect" in scenario:
            self.scenario["expect"] = only_clause(scenario["expect"], cause.broke)
            if not self.scenario["expect"]:
                del self.scenario["expect"]

    def shrink(self) -> None:
        self._fewer_faults()
        _fewest(self.scenario["actions"], lambda kept: self._try({"actions": kept}))
        self._fewer_jobs()
        self._lower_root()
        self._fewer_jobs()
        self._fewer_faults()
        self._tries = 0
        self._tidy()

    def _try(self, changes: Json, variation: Variation | None = None) -> bool:
        """Keep the change if the faults, and nothing else, still bring about the same cause."""
        scenario = {**self.scenario, **changes}
        variation = self.variation if variation is None else variation
        self._tries += 1
        # With no change to the scenario, the search has seen that a run with no fault passes.
        if self._tries > self._most_tries or (not changes and variation == Variation()):
            return False
        try:
            check_scenario(with_faults(scenario, variation), self._attached)
            if self._trials.run(scenario, variation).verdict.cause != self._cause:
                return False
            needs_faults = changes and variation != Variation()
            if needs_faults and self._trials.run(scenario, Variation()).verdict.cause:
                return False
        except Exception:  # the scenario, the check or the user's code needs what was taken away
            return False
        self.scenario, self.variation = scenario, variation
        return True

    def _fewer_faults(self) -> None:
        if self.variation.seed is not None:
            self._try({}, self.variation._replace(seed=None))
        if self.variation.shuffle is not None:
            self._try({}, self.variation._replace(shuffle=None))
        _fewest(
            self.variation.faults,
            lambda kept: self._try({}, self.variation._replace(faults=tuple(kept))),
        )

    def _with_flows(self, flows: list[Json]) -> bool:
        if not flows:
            return False
        # The behaviors of removed jobs go too, or validation might refuse them as misspellings.
        nodes = templates_in(self.scenario["flows"])
        gone = {node["name"] for node in nodes} - set(Declarations(flows).by_name)
        behaviors = [
            b for b in self.scenario["behaviors"] if b.get("match", {}).get("name") not in gone
        ]
        return self._try({"flows": flows, "behaviors": behaviors})

    def _fewer_jobs(self) -> None:
        flows = self.scenario["flows"]
        nodes = templates_in(flows)
        # A job with a fault, and so its ancestors, must stay.
        faulty, needed = {fault.job.id for fault in self.variation.faults}, set[int]()
        for node in nodes:
            if node["opts"]["jobId"] in faulty or any(id(c) in needed for c in node["children"]):
                needed.add(id(node))

        def without_the_rest(kept: list[Json]) -> bool:
            staying, copies = needed | set(map(id, kept)), dict[int, Json]()
            for node in nodes:
                if id(node) in staying:
                    children = [copies[id(c)] for c in node["children"] if id(c) in copies]
                    copies[id(node)] = {**node, "children": children}
            return self._with_flows([copies[id(flow)] for flow in flows if id(flow) in copies])

        _fewest([node for node in nodes if id(node) not in needed], without_the_rest)

    def _lower_root(self) -> None:
        """Replaces a flow by one of its subtrees, trying the lowest first."""
        for number, flow in enumerate(flows := self.scenario["flows"]):
            of_roots = {key: flow[key] for key in ("at", "queuesOptions") if key in flow}
            for node in templates_in([flow])[:-1]:
                lowered = [*flows[:number], {**node, **of_roots}, *flows[number + 1 :]]
                if node["children"] and self._with_flows(lowered):
                    return

    def _tidy(self) -> None:
        """Leave out the workers and behaviors that no job uses."""
        if not (self.scenario["workers"] or self.scenario["behaviors"]):
            return
        if (result := self._trials.run(self.scenario, self.variation).result) is None:
            return
        jobs, behaviors = result.record.jobs, Behaviors(self.scenario["behaviors"])
        queues = {job.queue for job in jobs} | set(self._attached.processed_queues)
        used = {id(behaviors.match(job.name, job.queue, job.id)) for job in jobs}
        self._try({"workers": [w for w in self.scenario["workers"] if w["queueName"] in queues]})
        self._try({"behaviors": [b for b in self.scenario["behaviors"] if id(b) in used]})
