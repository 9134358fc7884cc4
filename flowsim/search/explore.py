"""`explore`: reads what to search, runs the search, and shrinks what it finds."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, Unpack, get_args

from flowsim.client.codec import Json
from flowsim.client.options import Count, PositiveCount
from flowsim.results.expectations import NOT_STUCK
from flowsim.results.result import Result
from flowsim.scenario.checks import FIXED_START, Attached
from flowsim.scenario.running import Options, Source, with_script_attached
from flowsim.search.candidates import Vary
from flowsim.search.exploration import Exploration, Find
from flowsim.search.faults import Variation, with_faults
from flowsim.search.grouping import written_out
from flowsim.search.replaying import ReplayAdvice, how_to_replay
from flowsim.search.search import MOST_FINDS, Bounds, Search
from flowsim.search.shrinking import Shrinker
from flowsim.search.trials import FAILED_EXIT, Trials
from flowsim.simulation.simulation import App
from flowsim.studies.answers import caveats_of
from flowsim.studies.builders import is_builder
from flowsim.studies.parallel import INTERRUPTED
from flowsim.studies.setup import Builder, Setup, read_for_study
from flowsim.support.errors import InputError
from flowsim.support.garbage import collecting_rarely
from flowsim.support.validation import brief, validate
from flowsim.timing.triggers import AFTER_WAIT, BEFORE_WAIT

_DID_NOT_REPEAT = (
    "run {} went wrong, but the same run then passed, so these faults may not be the cause. Look"
    " for state or chance that a run cannot reset, such as a file or an allowed server"
)


def explore(
    scenario: Source | App | Builder,
    check: Callable[[Result], object] | None = None,
    *,
    may_fail: str | Sequence[str] = (),
    vary: Sequence[Vary] = get_args(Vary),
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
    bounds = Bounds(
        [may_fail] if isinstance(may_fail, str) else list(may_fail),
        validate(list[Vary], [vary] if isinstance(vary, str) else list(vary), "vary"),
        validate(Count, max_faults, "max_faults"),
        validate(PositiveCount | None, max_runs, "max_runs"),
        validate(PositiveCount | None, processes, "processes"),
    )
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
    with collecting_rarely():
        search.run()
        finds = _shrunk_finds(search, attached, how_to_replay(options, builder, check))
    more = max(len(search.causes) - MOST_FINDS, 0)
    return Exploration(
        finds,
        more,
        search.errors,
        search.stopped_by,
        search.coverage,
        search.failure_rows,
        caveats_of(valid),
    )


def _shrunk_finds(search: Search, attached: Attached, replay: ReplayAdvice) -> list[Find]:
    finds: dict[object, Find] = {}
    for cause, (variation, run) in islice(search.causes.items(), MOST_FINDS):
        shrinker = Shrinker(search.trials, attached, variation, cause, search.affordable_runs)
        try:
            if not search.stopped_by:
                shrinker.shrink()
        except KeyboardInterrupt:
            search.stopped_by = INTERRUPTED
        find = _find(search.trials, shrinker.scenario, shrinker.variation, run, replay)
        finds.setdefault((find.problem, *find.faults), find)
    return sorted(finds.values(), key=lambda find: (len(find.faults), find.size))


def _find(
    trials: Trials, scenario: Json, variation: Variation, run: int, replay: ReplayAdvice
) -> Find:
    """Runs a shrunken find once more, for its result and for the lines at which its faults hit."""
    at_waits = [fault for fault in variation.faults if fault.moment in (BEFORE_WAIT, AFTER_WAIT)]
    trial = trials.run(scenario, variation, lists_points=bool(at_waits))
    waits = {(p.job.id, p.job.queue.name, p.moment, p.nth): p.wait for p in trial.points}
    faults = (
        f._replace(wait=waits.get((f.job.id, f.job.queue, f.moment, f.nth)) or f.wait)
        for f in variation.faults
    )
    words = variation._replace(faults=tuple(faults)).describe()
    found = with_faults(scenario, variation)
    found["description"] = f"Found by a search: {'; '.join(words) or 'no fault needed'}."
    if trial.start != FIXED_START or "start" in found:
        found["start"], replay = trial.start, replay.starting(trial.start)
    is_exit = trial.verdict.cause is not None and trial.verdict.cause.broke == FAILED_EXIT
    if "expect" not in found and trials.setup.check is None and not is_exit:
        found["expect"] = {"outcome": NOT_STUCK}
    problem = trial.verdict.problem or _DID_NOT_REPEAT.format(run)
    return Find(problem, words, found, trial.result, run, trials.setup, replay)
