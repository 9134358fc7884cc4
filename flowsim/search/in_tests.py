"""The search that a JavaScript test makes with `explore`."""

import json
import re
from dataclasses import dataclass, field
from typing import ClassVar

from flowsim.client.codec import Json
from flowsim.client.options import Count, PositiveCount
from flowsim.hosts.world import World
from flowsim.node.messages.exploring import Explore, Explored
from flowsim.node.suites.session import PATIENCE, SuiteHost
from flowsim.record.format import Record
from flowsim.results.result import Result
from flowsim.scenario.checks import Attached, check_scenario
from flowsim.scenario.running import check_points_reached
from flowsim.scenario.staging import stage
from flowsim.search.borrowing import RunHost, check_for_workers
from flowsim.search.exploration import Find
from flowsim.search.explore import find_of, read_bounds, searched
from flowsim.search.faults import Variation
from flowsim.search.replaying import ReplayAdvice
from flowsim.search.search import DEFAULT_VARY, Search
from flowsim.search.trials import FAILED_EXIT, Breach, Trials
from flowsim.simulation.simulation import Simulation
from flowsim.studies.setup import Setup
from flowsim.support.errors import InputError
from flowsim.support.times import start_text
from flowsim.support.validation import suggest, validate
from flowsim.timing.start import is_server, real_present

_OPTIONS = ("vary", "mayFail", "maxFaults", "maxRuns", "seed", "start", "replay")
_ATTACHED = Attached(has_app=True)
_NO_COMMAND = ReplayAdvice([], None)


@dataclass(kw_only=True)
class _TestTrials(Trials):
    file: SuiteHost
    processes: list[str]
    declares_services: ClassVar[bool] = True
    stopped_by: str | None = None
    last_run: RunHost = field(init=False)

    def stage(self, scenario: Json) -> Simulation:
        simulation = Simulation(
            seed=scenario["seed"],
            allow=list(self.file.world.outside.allowed.entries),
            # Each run starts at the real present, to agree with a real database's clock.
            start=scenario.get("start") or start_text(real_present()),
            patience=PATIENCE,
            progress=False,
        )
        self.last_run = RunHost(simulation, self.file, self.processes, _has_faults(scenario))
        stage(simulation, scenario, {})
        return simulation

    def play(self, simulation: Simulation, scenario: Json) -> Result:
        run = self.last_run
        with simulation:
            result = run.play()
        if run.stops_search:
            self.stopped_by = f"The search was stopped, since {run.stops_search}."
            raise KeyboardInterrupt
        if run.error is not None and not run.error["is_assertion"]:
            where = "".join(f" ({frame.strip()})" for frame in run.error["own_frames"][:1])
            raise InputError(
                f"the test threw {run.error['name']}: {run.error['message']}{where}. Only a failed"
                " assertion is a find, so catch the errors that a client would expect."
            )
        if not run.has_ended and result.outcome not in ("stuck", "lost"):
            seen = filter(None, [simulation.world.guard.verdict, *run.exits[:1]])
            raise InputError(
                "`run` never ended, since what it waits for did not happen."
                + "".join(f" Seen meanwhile: {fact}." for fact in seen)
            )
        return result

    def broken_in_code(self, scenario: Json) -> Breach | None:
        run = self.last_run
        if run.error is not None:
            # Drop the query that each restart adds to an ES module's URL.
            place = re.sub(r"\?[^:]*", "", next(iter(run.error["own_frames"]), ""))
            message = " ".join(run.error["message"].split())
            return Breach(("assertion", place), f"an assertion failed: {message}")
        # After a fault, a process may exit and count on being started again.
        if run.keeps_exiting or (run.exits and not _has_faults(scenario)):
            again = ", again and again" if len(run.exits) > 1 else ""
            return Breach(FAILED_EXIT, run.exits[0] + again)
        return None

    def cut_short_by(self, world: World, record: Record, scenario: Json) -> str | None:
        return "it never settled" if record.outcome == "unfinished" else None


def _has_faults(scenario: Json) -> bool:
    return bool(scenario["actions"] or scenario["behaviors"])


def explore_in_test(file: SuiteHost, asked: Explore) -> Explored:
    options = asked.options
    trials = None
    try:
        for name in options.keys() - set(_OPTIONS):
            known = [*_OPTIONS, "processes", "beforeRun", "run"]
            raise InputError(f"unknown option {name!r}. {suggest(name, known)}")
        check_for_workers(file)
        scenario = _scenario(file, options)
        trials = _TestTrials(
            scenario, Setup({}, scenario), is_node=True, file=file, processes=asked.processes
        )
        return _replay(trials) if "replay" in options else _search(trials, options)
    except InputError as error:
        return Explored(f"explore: {error}")
    except KeyboardInterrupt:
        return Explored((trials and trials.stopped_by) or "The search was interrupted.")


def _scenario(file: SuiteHost, options: Json) -> Json:
    world = file.world
    scenario = {"seed": world.seed} | {k: options[k] for k in ("seed", "start") if k in options}
    if file.opened.start or not any(map(is_server, world.outside.allowed.entries)):
        scenario.setdefault("start", start_text(world.clock.epoch))
    return check_scenario(scenario | validate(Json, options.get("replay", {}), "replay"), _ATTACHED)


def _search(trials: _TestTrials, options: Json) -> Explored:
    bounds = read_bounds(
        validate(str | list[str], options.get("mayFail", []), "mayFail"),
        options.get("vary", DEFAULT_VARY),
        validate(Count, options.get("maxFaults", 1), "maxFaults"),
        validate(PositiveCount | None, options.get("maxRuns"), "maxRuns"),
        processes=1,
    )
    found = searched(Search(trials, _ATTACHED, bounds, progress=False), _ATTACHED, _NO_COMMAND)
    found.stopped_by = trials.stopped_by or found.stopped_by
    has_start = "start" in trials.scenario
    finds = [f"{find.account}\n\n{_how_to_replay(find, has_start)}" for find in found.finds]
    failure = None if found.is_clean else found.told(finds, is_brief=True)
    return Explored(failure, bool(finds), found.runs, found.exhaustive, found.coverage)


def _how_to_replay(find: Find, has_start: bool) -> str:
    keys = ["actions", "behaviors", "shuffle", "seed", *(["start"] if has_start else [])]
    value = {key: find.scenario[key] for key in keys if find.scenario.get(key, []) != []}
    return f"To replay it, add to the options:\nreplay: {json.dumps(value)},"


def _replay(trials: _TestTrials) -> Explored:
    trial = trials.run(trials.scenario, Variation())
    if trial.verdict.cause is not None:
        find = find_of(trials, trials.scenario, Variation(), trial, 1, _NO_COMMAND)
        find.faults = ["the faults are replayed"]
        return Explored(find.account, is_find=True)
    check_points_reached(trials.last_run.world)
    return Explored(None, runs=1, coverage="Replayed one run, and made no search.")
