"""Two kinds of random search, with the same kinds of fault and the same judge as `explore`."""

import random

from flowsim.scenario.running import read_scenario
from flowsim.search.candidates import Candidates
from flowsim.search.faults import Variation
from flowsim.search.grouping import group_jobs, written_out
from flowsim.search.roles import find_roles
from flowsim.search.search import DEFAULT_VARY
from flowsim.search.trials import Trials
from flowsim.studies.setup import Setup

# The other kinds hit one call, or take more than one action.
AT_ANY_TIME = ("crash", "producer crash", "failure", "late failure", "duration", "freeze", "outage")


class RandomSearch:
    """Each run has one to three faults."""

    def __init__(self, scenario, check=None, **options):
        if callable(scenario):
            options["app"], scenario = scenario, {}
        self.scenario = written_out(read_scenario(scenario, options))
        self.trials = Trials(self.scenario, Setup(options, self.scenario, check), "node" in options)
        first = self.trials.run(self.scenario, Variation(), lists_points=True)
        record = first.result.record
        groups = group_jobs(
            self.scenario,
            first.result.history,
            first.points,
            lambda index: record.jobs[index].parent is not None,
            by_name=False,
        )
        roles, has_real_clients = find_roles(self.trials, first), bool(first.applications)
        candidates = Candidates(
            groups, DEFAULT_VARY, (), record.end_time, roles, False, has_real_clients
        )
        self.faults = candidates.after(None, record, first.points)
        self.run_times = {
            (record.jobs[stint.job].id, record.jobs[stint.job].queue): stint.end - stint.start
            for stint in reversed(first.result.history.stints)
        }

    def runs_to_find(self, draw, seed, most_runs):
        """The run with no fault counts as the first. A search that finds nothing gives None."""
        chance = random.Random(seed)
        for run in range(2, most_runs + 1):
            scenario, variation = draw(self, chance, chance.randint(1, 3))
            if self.trials.run(scenario, variation).verdict.cause:
                return run
        return None

    def at_listed_points(self, chance, count):
        """Any of the single faults that `explore` would try."""
        return self.scenario, Variation(tuple(chance.choices(self.faults.main, k=count)))

    def at_random_times(self, chance, count):
        """Any kind of fault, on any job, at any time while that job runs. It knows of no waits."""
        by_kind = {}
        for fault in self.faults.main:
            if fault.job.id and fault.kind in AT_ANY_TIME:
                by_kind.setdefault(fault.kind, {}).setdefault(fault.job, fault)
        actions, plain = [], []
        for kind in chance.choices(list(by_kind), k=count):
            fault = chance.choice(list(by_kind[kind].values()))
            if not fault.moment or kind == "producer crash":
                plain.append(fault)
                continue
            job = fault.job
            after = chance.randint(0, self.run_times.get((job.id, job.queue), 0))
            when = {"job": job.id, "queue": job.queue, "becomes": "active", "after": after}
            actions.append({**next(fault.actions()), "when": when})
        return {**self.scenario, "actions": actions}, Variation(tuple(plain))
