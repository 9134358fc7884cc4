"""`explore`: reads what to search, runs the search, and shrinks what it finds."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, Unpack

from flowsim.client.codec import Json
from flowsim.client.options import Count, PositiveCount
from flowsim.node.spares import starting_ahead
from flowsim.results.expectations import NOT_STUCK
from flowsim.results.result import Result
from flowsim.scenario.checks import FIXED_START, Attached
from flowsim.scenario.running import Options, Source, with_script_attached
from flowsim.search.exploration import Exploration, Find
from flowsim.search.faults import Variation, Vary, with_faults
from flowsim.search.grouping import written_out
from flowsim.search.places import places_of
from flowsim.search.replaying import ReplayAdvice, how_to_replay
from flowsim.search.search import DEFAULT_VARY, MOST_FINDS, Bounds, Search
from flowsim.search.shrinking import Shrinker
from flowsim.search.trials import FAILED_EXIT, Trial, Trials
from flowsim.simulation.simulation import App
from flowsim.studies.answers import caveats_of
from flowsim.studies.builders import is_builder
from flowsim.studies.parallel import INTERRUPTED
from flowsim.studies.setup import Builder, Setup, read_for_study
from flowsim.support.errors import InputError
from flowsim.support.garbage import collecting_rarely
from flowsim.support.validation import brief, validate

_DID_NOT_REPEAT = (
    "Run {run} went wrong, but did not when it was repeated, so it is no find. If {faults}:"
    " {problem}. Look for chance, or for state that outlives a run, as in a file or a server."
)


def explore(
    scenario: Source | App | Builder,
    check: Callable[[Result], object] | None = None,
    *,
    may_fail: str | Sequence[str] = (),
    vary: Sequence[Vary] = DEFAULT_VARY,
    max_faults: int = 3,
    max_runs: int | None = None,
    processes: int | None = None,
    **options: Unpack[Options],
) -> Exploration:
    """Look for a run that breaks `expect`, `check`, or else "no flow ends stuck", and shrink it.

    `check(result)` fails by returning false or by raising AssertionError. `may_fail` are globs
    for the ids or names of jobs that may fail; by default, all children. `max_runs` is by default
    1,000, and fewer where runs are costly. In place of a scenario, give the `main` of an
    application, a JavaScript file, or a function that builds a Simulation.
    """
    bounds = read_bounds(may_fail, vary, max_faults, max_runs, processes)
    if check is not None and not callable(check):
        raise InputError(f"`check` is a plain function of the result; got {brief(check)}.")
    builder: Any = None
    if not callable(scenario):
        scenario, options = with_script_attached(scenario, options)
    elif is_builder(scenario):
        builder, scenario = scenario, {}
    else:
        options["app"], scenario = scenario, {}  # type: ignore[typeddict-item]
    valid = read_for_study(scenario, options, builder)
    setup = Setup(options, valid, check, builder)
    valid = written_out(valid, setup.attached.default_start)
    trials = Trials(valid, setup, is_node=setup.attached.is_played or bool(options.get("node")))
    attached = setup.attached._replace(has_app=True) if builder else setup.attached
    search = Search(trials, attached, bounds, options.get("progress", True))
    return searched(search, attached, how_to_replay(options, builder, check))


def read_bounds(
    may_fail: str | Sequence[str],
    vary: Sequence[Vary],
    max_faults: int,
    max_runs: int | None,
    processes: int | None,
) -> Bounds:
    return Bounds(
        [may_fail] if isinstance(may_fail, str) else list(may_fail),
        validate(list[Vary], [vary] if isinstance(vary, str) else list(vary), "vary"),
        validate(Count, max_faults, "max_faults"),
        validate(PositiveCount | None, max_runs, "max_runs"),
        validate(PositiveCount | None, processes, "processes"),
    )


def searched(search: Search, attached: Attached, replay: ReplayAdvice) -> Exploration:
    """Runs a search. Each of its finds is then repeated, and shrunk."""
    caveats = caveats_of(search.trials.scenario)
    with collecting_rarely(), starting_ahead():
        search.run()
        finds, unrepeated = _confirmed_finds(search, attached, replay)
    return Exploration(
        finds,
        0 if search.has_leaked else max(len(search.causes) - MOST_FINDS, 0),
        search.errors,
        unrepeated,
        search.stopped_by,
        search.coverage,
        search.failure_rows,
        caveats,
    )


def _confirmed_finds(
    search: Search, attached: Attached, replay: ReplayAdvice
) -> tuple[list[Find], list[str]]:
    """The finds that repeat, simplest first, and a sentence on each that does not."""
    finds: dict[object, Find] = {}
    unrepeated, trials = [], search.trials
    causes = {} if search.has_leaked else search.causes
    for cause, (variation, run, problem) in islice(causes.items(), MOST_FINDS):
        shrinker = Shrinker(trials, attached, variation, cause, search.affordable_runs)
        try:
            if not search.stopped_by:
                shrinker.shrink()
        except KeyboardInterrupt:
            search.stopped_by = INTERRUPTED
        try:
            trial = trials.run(shrinker.scenario, shrinker.variation, lists_points=True)
        except InputError:  # the run broke off this time, which must not lose the other finds
            trial = None
        if trial is None or trial.verdict.cause is None:
            faults = " and ".join(variation.describe()) or "there is no fault"
            sentence = _DID_NOT_REPEAT.format(run=run, faults=faults, problem=problem)
            unrepeated.append(sentence)
            search.coverage.gaps.append(f"run {run}, which did not repeat")
        else:
            find = find_of(trials, shrinker.scenario, shrinker.variation, trial, run, replay)
            finds.setdefault((find.problem, *find.faults), find)
    return sorted(finds.values(), key=lambda find: (len(find.faults), find.size)), unrepeated


def find_of(
    trials: Trials,
    scenario: Json,
    variation: Variation,
    trial: Trial,
    run: int,
    replay: ReplayAdvice,
) -> Find:
    # In a mix, a fault may hit another line than it did alone.
    places = [place for place in places_of(trial.points, trials.by_name) if place.point.wait]
    faults = tuple(
        fault._replace(wait=next((p.point.wait for p in places if p.has(fault)), fault.wait))
        if fault.is_at_wait
        else fault
        for fault in variation.faults
    )
    words = variation._replace(faults=faults).describe()
    found = with_faults(scenario, variation)
    found["description"] = f"Found by a search: {'; '.join(words) or 'no fault needed'}."
    if trial.start != FIXED_START or "start" in found:
        found["start"], replay = trial.start, replay.starting(trial.start)
    is_exit = trial.verdict.cause is not None and trial.verdict.cause.broke == FAILED_EXIT
    if "expect" not in found and trials.setup.check is None and not is_exit:
        found["expect"] = {"outcome": NOT_STUCK}
    waits = [fault.wait for fault in faults if fault.wait]
    lines = {
        line: text for wait in waits for line, text in zip(wait.lines, wait.sources, strict=True)
    }
    problem = trial.verdict.problem or ""
    return Find(problem, words, found, trial.result, run, lines, trials.setup, replay)
