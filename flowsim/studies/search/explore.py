"""The search itself."""

import shlex
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, Literal, Unpack, get_args

from flowsim.client.codec import Json
from flowsim.client.options import Count, PositiveCount
from flowsim.errors import InputError
from flowsim.flat import flatten
from flowsim.results.expectations import NOT_STUCK
from flowsim.results.history import History
from flowsim.results.result import Result
from flowsim.scenario.running import Options, Source, read_scenario
from flowsim.selector import Selector
from flowsim.simulation.simulation import App
from flowsim.studies.parallel import INTERRUPTED, run_all
from flowsim.studies.search.exploration import Exploration, Find, Stage
from flowsim.studies.search.plan import Plan, kinds_of_job
from flowsim.studies.search.shrinking import Shrinker
from flowsim.studies.search.trials import Trials, Verdict, Way
from flowsim.studies.search.variations import Variation, varied, written_out
from flowsim.studies.setup import Setup
from flowsim.validation import brief, validate

Vary = Literal["failures", "durations", "order", "crashes"]

_MOST_FINDS = 5


def explore(
    scenario: Source | App,
    check: Callable[[Result], object] | None = None,
    *,
    may_fail: str | Sequence[str] = (),
    vary: Sequence[Vary] = get_args(Vary),
    max_faults: int = 3,
    max_runs: int = 1000,
    processes: int | None = None,
    **options: Unpack[Options],
) -> Exploration:
    """Look for a run that breaks `expect`, `check`, or else "no flow ends stuck", and shrink it.

    `check(result)` fails by returning false or by raising AssertionError. `may_fail` are globs
    for the ids or names of jobs that may fail; by default, all children. `scenario` may be the
    `main` of an application.
    """
    vary = validate(list[Vary], [vary] if isinstance(vary, str) else list(vary), "vary")
    validate(Count, max_faults, "max_faults")
    validate(PositiveCount, max_runs, "max_runs")
    if check is not None and not callable(check):
        raise InputError(f"`check` is a plain function of the result; got {brief(check)}.")
    if callable(scenario):
        options["app"], scenario = scenario, {}
    valid = read_scenario(scenario, options)
    if (seed := options.get("seed")) is not None:
        valid["seed"] = seed
    valid = written_out(valid)
    trials = Trials(flatten(valid), Setup(options, valid, check))
    search = _Search(trials, valid, max_runs, processes, options.get("progress", True))
    search.run([may_fail] if isinstance(may_fail, str) else may_fail, vary, max_faults)
    return search.conclude(options, check)


class _Search:
    def __init__(
        self, trials: Trials, scenario: Json, max_runs: int, processes: int | None, progress: bool
    ) -> None:
        self._trials = trials
        self._scenario = scenario
        self._runs_left = max_runs - 1
        self._processes = processes
        self._progress = progress
        self._ways: dict[Way, Variation] = {}
        self._stages: list[Stage] = []
        self._rows: list[tuple[Any, ...]] = []
        self._stopped_by: str | None = None
        self._errors: list[str] = []
        self._jobs = self._kinds = 0

    def run(self, may_fail: Sequence[str], vary: Sequence[str], max_faults: int) -> None:
        verdict, result = self._trials.run(self._scenario)
        again, repeat = self._trials.run(self._scenario)
        if again != verdict or (result and repeat and result.diff(repeat)):
            raise InputError(
                "two runs of the scenario differed. A processor uses the real clock, unseeded"
                " chance, or state outside Python, such as a file. Use a variable instead."
            )
        self._note(Variation(), verdict)
        if result is None:
            self._stages.append(Stage("single faults", 0, False))
            return
        history = result.history
        kinds = kinds_of_job(self._scenario, history, _fallible(history, may_fail))
        self._jobs, self._kinds = len(history.jobs), len(kinds)
        # Another seed would give an application's jobs other ids, which faults would miss.
        plan = Plan(kinds, vary, result.end_time, keeps_seed=self._trials.setup.attached.has_app)
        singles = list(plan.singles) if max_faults else []
        verdicts = self._stage("single faults", (Variation((fault,)) for fault in singles))
        harmless = []
        for number, (outcome, end_time, way, problem) in verdicts.items():
            fault = singles[number]
            harmless += [fault] * (way is None)
            if fault.kind == "failure" and not fault.amount:
                self._rows += [
                    (*job, fault.job.id, outcome, end_time if job == fault.job else None, problem)
                    for job in plan.singles[fault].members
                ]
        if verdict.way is not None:
            return  # every other run would go wrong for the same reason
        if len(self._ways) >= _MOST_FINDS:  # no simpler one is to come
            self._stages += [Stage("pairs", 0, False)] * (max_faults > 1)
            return
        if max_faults > 1:
            self._stage("pairs", plan.pairs(harmless))
        self._stage("random", plan.at_random(harmless, max_faults, self._scenario.get("seed", 0)))

    def _stage(self, name: str, variations: Iterable[Variation]) -> dict[int, Verdict]:
        wanted = list(islice(variations, self._runs_left + 1))
        chosen = [] if self._stopped_by else wanted[: self._runs_left]
        if name == "pairs" and len(chosen) < len(wanted):  # only random runs vary order and seed
            chosen = chosen[: len(chosen) * 3 // 4]
        label = name if self._progress else None
        setup = self._trials.setup
        work = setup.weigh(self._jobs)
        batch = run_all(self._trials, chosen, work, self._processes, label, setup.may_fork)
        self._stopped_by = self._stopped_by or batch.stopped_by
        self._runs_left -= len(chosen)
        self._stages.append(Stage(name, len(batch.results), len(batch.results) == len(wanted)))
        for number, error in batch.errors.items():
            self._errors.append(f"if {' and '.join(chosen[number].describe())}: {error}")
        for number, verdict in batch.results.items():
            self._note(chosen[number], verdict)
        return batch.results

    def _note(self, variation: Variation, verdict: Verdict) -> None:
        if verdict.way is not None:
            self._ways.setdefault(verdict.way, variation)

    def conclude(self, options: Options, check: object) -> Exploration:
        finds = []
        for way, variation in islice(self._ways.items(), _MOST_FINDS):
            shrinker = Shrinker(self._trials, self._scenario, variation, way)
            try:
                if not self._stopped_by:
                    shrinker.shrink()
            except KeyboardInterrupt:
                self._stopped_by = INTERRUPTED
            scenario = varied(shrinker.scenario, shrinker.variation)
            verdict, result = self._trials.run(scenario)
            faults = shrinker.variation.describe()
            attach = _how_to_attach(options, way)
            title = f"Found by a search: {'; '.join(faults) or 'no fault needed'}."
            scenario["description"] = f"{title}\n{attach}".strip()
            if "expect" not in scenario and check is None:
                scenario["expect"] = {"outcome": NOT_STUCK}
            finds.append(Find(verdict.problem or "", faults, scenario, result, attach))
        finds.sort(key=lambda find: (len(find.faults), find.size))
        more = len(self._ways) - len(finds)
        covered = self._stages, self._jobs, self._kinds, self._rows
        return Exploration(finds, more, self._errors, self._stopped_by, *covered)


def _fallible(history: History, patterns: Sequence[str]) -> Callable[[int], bool]:
    jobs = history.jobs
    if not patterns:
        return lambda index: jobs[index].parent is not None
    chosen: set[int] = set()
    selector = Selector(jobs)
    for pattern in patterns:
        if not (found := selector.positions(pattern)):
            hint = selector.suggestion(pattern)
            raise InputError(f"no job has the id or name {pattern!r}, so it cannot fail. {hint}")
        chosen.update(found)
    return chosen.__contains__


def _how_to_attach(options: Options, way: Way) -> str:
    def place(function: Any) -> str:
        module, name = (getattr(function, key, "") for key in ("__module__", "__qualname__"))
        is_importable = module != "__main__" and name.isidentifier()
        return f"{module}:{name}" if is_importable else "FILE.py:FUNCTION"

    words = []
    if app := options.get("app"):
        words.append(
            f"To replay this, attach the application: flowsim run FILE --app {place(app)}; or in"
            " Python, flowsim.run_app(main, FILE)."
        )
    if processors := options.get("processors"):
        pairs = (shlex.quote(f"{queue}={place(each)}") for queue, each in processors.items())
        words.append(
            f"To replay this, attach the processors: flowsim run FILE --processor"
            f" {' --processor '.join(pairs)}; or in Python, processors=; or in pytest, the hook"
            " pytest_flowsim_processors."
        )
    if way.broke[0] == "check":
        words.append("A file cannot hold the Python check, so call that on the replay's result.")
    return " ".join(words)
