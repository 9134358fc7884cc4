"""Spends the runs of a search: each fault alone, then pairs, then random mixes."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple, get_args

from flowsim.patching.drivers import unseen_drivers
from flowsim.record.format import Record
from flowsim.record.selector import Selector
from flowsim.results.history import History
from flowsim.scenario.checks import Attached, check_scenario
from flowsim.search.candidates import Candidates, Faults
from flowsim.search.exploration import PAIRS, RANDOM, SINGLES, Coverage, StageCount
from flowsim.search.faults import InjectedFault, Target, Variation, Vary
from flowsim.search.grouping import SIBLINGS_KEPT, JobGroup, group_jobs, with_few_siblings
from flowsim.search.places import outline
from flowsim.search.ranking import priority
from flowsim.search.roles import find_roles
from flowsim.search.trials import Cause, Trial, Trials, Verdict
from flowsim.studies.parallel import COST_OF_A_RUN, run_all
from flowsim.support.errors import InputError
from flowsim.support.markup import clipped
from flowsim.support.progress import progress_bar

MOST_FINDS = 5
DEFAULT_VARY: tuple[Vary, ...] = tuple(kind for kind in get_args(Vary) if kind != "data-loss")

# The default number of runs comes from an estimate of their work. A limit on real time would make
# the search differ from one machine to the next.
_MOST_RUNS, _FEWEST_RUNS, _RUNS_OF_NODE = 1000, 20, 100
_WORK = 60_000  # for a whole search, in jobs of a scenario
_POINTS_PER_JOB = 4  # a run with more points than this for each job is weighed by its points
_COST_IN_AN_APPLICATION = 3
_LARGE_TREE = 300  # jobs, above which a smaller tree of the same shape is searched
# Node is slow to start, so its runs go in small batches, and the first find ends the search.
_NODE_BATCH = 4
_WORK_OF_NODE = 10_000
_OTHER_ORDERS = 5  # the runs that vary only the order and the seed, in a search of single faults
_RESET = "Reset it as each run begins."


class Bounds(NamedTuple):
    """The arguments of `explore` that limit a search."""

    may_fail: Sequence[str]
    vary: Sequence[Vary]
    max_faults: int
    max_runs: int | None
    processes: int | None


class Search:
    """One search. `run` fills in `causes` and `coverage`, and shrinks nothing."""

    def __init__(self, trials: Trials, attached: Attached, bounds: Bounds, progress: bool) -> None:
        self.trials = trials
        # For each cause, the first variation that showed it, that run's number and its problem.
        self.causes: dict[Cause, tuple[Variation, int, str | None]] = {}
        self.coverage = Coverage()
        self.errors: list[str] = []
        self.stopped_by: str | None = None
        self.failure_rows: list[tuple[Any, ...]] = []
        self.affordable_runs = _MOST_RUNS
        self.has_leaked = False  # the run with no fault was different after the search
        self._attached = attached
        self._bounds = bounds
        self._progress = progress
        self._runs = 1
        self._max_runs = 1
        self._jobs = 0
        self._doubts = Counter[str]()  # the runs that show less than they should, by the reason
        self._processes = bounds.processes
        self._equivalents: dict[Target, list[Target]] = {}  # from before any trimming
        self._is_trimmed = False

    def run(self) -> None:
        base, coverage, bounds = self._first_run(), self.coverage, self._bounds
        if left_out := [kind for kind in get_args(Vary) if kind not in bounds.vary]:
            coverage.notes.append(f"Not asked for in `vary`: {', '.join(left_out)}.")
        coverage.gaps += base.blind_spots
        if self.trials.setup.has_code:
            coverage.gaps += [
                f"any statements of {name}, which is compiled code" for name in unseen_drivers()
            ]
        self._note_doubts(base.verdict)
        if base.verdict.cause is not None:
            self.causes[base.verdict.cause] = Variation(), 1, base.verdict.problem
            coverage.gaps.append("the faults, since it goes wrong with none")
        if base.result is None:
            return
        groups = self._groups(base)
        self._equivalents = {group.members[0]: group.members for group in groups}
        jobs = len(base.result.record.jobs)
        if any(len(set(group.members)) > 1 for group in groups):
            coverage.notes.append(f"{jobs:,} jobs were taken as {len(groups):,} kinds.")
        if jobs > _LARGE_TREE and (smaller := self._trim(base, groups)):
            base, groups = smaller, self._groups(smaller)
        assert base.result is not None
        record = base.result.record
        self._set_budget(len(record.jobs), len(base.points))
        # An application may go on long after its last job, and a slowed job should not outlast it.
        longest = (record.transitions[-1][0] if record.transitions else 0) + 1000
        roles, by_name = find_roles(self.trials, base), self.trials.by_name
        candidates = Candidates(
            groups, bounds.vary, bounds.may_fail, longest, roles, by_name, bool(base.applications)
        )
        self._note_limits(base, record, candidates)
        self._try_faults(candidates, candidates.after(None, record, base.points))
        self._check_for_leaks(base)
        if self.errors:
            self._doubts["that broke off"] = len(self.errors)
        for reason, runs in self._doubts.items():
            coverage.gaps.append(f"{runs:,} {'run' if runs == 1 else 'runs'} {reason}")

    def _first_run(self) -> Trial:
        """Runs the scenario with no fault. The user's code runs twice, to see that it repeats."""
        trials = self.trials
        base = trials.run(trials.scenario, Variation(), lists_points=True)
        if not trials.has_code:
            return base
        again = trials.run(trials.scenario, Variation(), lists_points=True)
        is_shared = bool(base.shared) or any(
            p.wait and p.wait.medium == "file" for p in base.points
        )
        if is_shared:  # runs would overlap in a database or a file
            self._processes = self._processes or 1
        # A real server makes its own ids and takes its own time, so there only the outline counts.
        is_exact = not (is_shared or trials.declares_services)
        differ = base.result and again.result and base.result.diff(again.result)
        if (difference := _difference(base, again)) or (is_exact and differ):
            raise InputError(
                f"two runs of the scenario differed{difference and ': '}{difference}. Your code"
                " uses unseeded chance, or state that outlives a run, such as in a file or an"
                f" allowed server. {_RESET}"
            )
        if base.result and again.result and base.applications and not trials.scenario["flows"]:
            jobs = base.result.record.jobs
            has_other_ids = [job.id for job in jobs] != [job.id for job in again.result.record.jobs]
            # A name says more than an id that the application made up, and outlasts an edit.
            are_apart = trials.is_node and len({(job.name, job.queue) for job in jobs}) == len(jobs)
            trials.by_name = has_other_ids or are_apart or trials.declares_services
        return base

    def _check_for_leaks(self, base: Trial) -> None:
        """Makes the run with no fault again. If it differs now, the runs left state behind."""
        trials = self.trials
        for name in trials.setup.shared_objects:
            self.coverage.gaps.append(
                f"what runs leave for each other in a {name} object, which cannot be copied"
            )
        if trials.has_code and self._runs > 1 and not self.stopped_by:
            try:
                difference = _difference(base, trials.run(trials.scenario, Variation(), True))
            except Exception as error:
                difference = f"the later one raised {error!r}"
            if difference:
                self.has_leaked = True
                self.errors.append(
                    f"with no fault, which differed from the first run: {difference}. So state"
                    f" leaks between runs, and no verdict on them holds. {_RESET}"
                )

    def _note_limits(self, base: Trial, record: Record, candidates: Candidates) -> None:
        """Says which code was spared some faults by design."""
        notes, hit = self.coverage.notes, (*candidates.roles.scripts, *candidates.roles.services)
        if outside := [name for name in base.applications if name not in hit]:
            notes.append(f"Never hit, since it adds and runs no job: {', '.join(outside)}.")
        waiting = {point.job.index for point in base.points if point.job and point.wait}
        spared = [record.jobs[index] for index in sorted(waiting)]
        names = dict.fromkeys(
            repr(job.name) for job in spared if not candidates.may_get_errors(job)
        )
        if names and "failures" in self._bounds.vary:
            listed = clipped(", ".join(names), 100)
            notes.append(f"No errors were put in jobs that have only one attempt: {listed}.")

    def _groups(self, trial: Trial) -> list[JobGroup]:
        assert trial.result is not None
        history = trial.result.history
        may_fail = _fallible(history, self._bounds.may_fail, has_all_jobs=not self._is_trimmed)
        return group_jobs(
            self.trials.scenario, history, trial.points, may_fail, self.trials.by_name
        )

    def _trim(self, base: Trial, groups: list[JobGroup]) -> Trial | None:
        """Switches to a smaller tree of the same shape, if it passes too, and returns its run."""
        scenario = self.trials.scenario
        if base.verdict.cause or scenario["actions"] or "until" in scenario:
            return None
        smaller = with_few_siblings(scenario, groups)
        try:
            check_scenario(smaller, self._attached)
            trial = self.trials.run(smaller, Variation(), lists_points=True)
        except (InputError, LookupError):  # something refers to a job that is gone
            return None
        assert base.result is not None
        if trial.verdict.cause or trial.result is None:
            return None
        if (jobs := len(trial.result.record.jobs)) == len(base.result.record.jobs):
            return None
        self.trials, self._is_trimmed = replace(self.trials, scenario=smaller), True
        self.coverage.gaps.append(
            f"the whole tree. Faults were tried on a tree of {jobs:,} jobs, with {SIBLINGS_KEPT}"
            " siblings of a kind"
        )
        return trial

    def _set_budget(self, jobs: int, points: int) -> None:
        self._jobs = jobs
        work = max(jobs, points // _POINTS_PER_JOB)
        work *= _COST_IN_AN_APPLICATION if self.trials.setup.attached.has_app else 1
        starts_node = self.trials.is_node and not self.trials.declares_services
        most = _RUNS_OF_NODE if starts_node else _MOST_RUNS
        self.affordable_runs = min(max(_WORK // (work + COST_OF_A_RUN), _FEWEST_RUNS), most)
        default = _MOST_RUNS if self.trials.declares_services else self.affordable_runs
        self._max_runs = self._bounds.max_runs or default

    @property
    def _runs_left(self) -> int:
        return self._max_runs - self._runs

    @property
    def _has_enough(self) -> bool:
        return len(self.causes) >= (1 if self.trials.is_node else MOST_FINDS)

    def _try_faults(self, candidates: Candidates, faults: Faults) -> None:
        coverage, most_faults = self.coverage, self._bounds.max_faults
        is_broken = bool(self.causes)  # it goes wrong with no fault, so any run would
        possible = [*faults.main, *faults.repeats]
        coverage.possible.update(fault.kind for fault in possible)
        if any(fault.spares_process for fault in possible):
            coverage.notes.append(
                "A process that adds its own jobs kept its memory when its worker crashed."
            )
        spare = max(self._runs_left - len(faults.main), 0)
        singles = [*faults.main, *faults.repeats[: spare // 2 if most_faults > 1 else spare]]
        if is_broken:
            singles = list(filter(_always_fails, singles))
        if not most_faults:
            singles = []
            coverage.gaps.append("every fault, since none was allowed")
        has_pairs = most_faults > 1 and not is_broken
        lists_further = candidates if has_pairs and spare else None
        variations = [Variation((fault,)) for fault in singles]
        verdicts = self._stage(SINGLES, variations, len(possible), lists_further)
        tried = {singles[number]: verdict for number, verdict in verdicts.items()}
        coverage.tried.update(fault.kind for fault in tried)
        self._tabulate(tried)
        for each in filter(None, [faults, *(verdict.further for verdict in tried.values())]):
            coverage.gaps += each.left_out
        if is_broken:
            return
        coverage.has_harmful_singles = bool(self.causes)
        if has_pairs and (not spare or self._has_enough):
            self._note_shortfall()
        elif has_pairs:
            pairs, is_all = _pairs(candidates, faults, tried)
            if not is_all:
                coverage.gaps.append("pairs in the middle rounds of loops")
            # Only random runs vary the order and the seed, so they keep a share.
            share = len(pairs) if len(pairs) <= self._runs_left else self._runs_left * 3 // 4
            self._stage(PAIRS, pairs[:share], len(pairs))
        # A random run is worth making only if it can differ from those that have been made.
        if not self._has_enough and (most_faults > 2 or "order" in self._bounds.vary):
            harmless = [fault for fault, verdict in tried.items() if verdict.cause is None]
            runs = self._runs_left
            if most_faults <= 1:
                harmless, runs = [], min(runs, _OTHER_ORDERS)
            # Another seed would give an application's jobs other ids, which faults would miss.
            seed, keeps_seed = self.trials.scenario.get("seed", 0), self._attached.has_app
            mixes = candidates.at_random(harmless, most_faults, seed, keeps_seed)
            self._stage(RANDOM, list(islice(mixes, runs)), 0)

    def _stage(
        self, name: str, wanted: list[Variation], total: int, candidates: Candidates | None = None
    ) -> dict[int, Verdict]:
        """Run as many of them as the budget allows. The verdicts are by position."""
        chosen, verdicts = wanted[: self._runs_left], dict[int, Verdict]()
        trials = replace(self.trials, candidates=candidates)
        setup, is_node = trials.setup, trials.is_node
        size = max(len(chosen), 1)
        if is_node:
            size = 1 if self._processes == 1 else _NODE_BATCH
        work = _WORK_OF_NODE if is_node else setup.weigh(self._jobs)
        label = name if self._progress and not is_node else None
        with progress_bar(len(chosen), name, disable=not (self._progress and is_node)) as bar:
            for first in range(0, len(chosen), size):
                if self.stopped_by or (is_node and self._has_enough):
                    break
                some = chosen[first : first + size]
                batch = run_all(trials, some, work, self._processes, label, setup.code_id)
                self.stopped_by = batch.stopped_by
                for number, error in batch.errors.items():
                    self.errors.append(f"if {' and '.join(some[number].describe())}: {error}")
                for number, verdict in batch.results.items():
                    verdicts[first + number] = verdict
                    self._note_doubts(verdict)
                    if verdict.cause is not None:
                        run = self._runs + number + 1
                        self.causes.setdefault(verdict.cause, (some[number], run, verdict.problem))
                self._runs += len(batch.results) + len(batch.errors)
                bar.update(len(some))
        self.coverage.stages[name] = StageCount(len(verdicts), total)
        if len(verdicts) + len(self.errors) < total:
            self._note_shortfall()
        return verdicts

    def _note_doubts(self, verdict: Verdict) -> None:
        if verdict.is_inconclusive:
            self._doubts["in which the application ended before the fault had played out"] += 1
        elif verdict.missed_its_fault:
            self._doubts["that never reached the point of the fault, so runs do not repeat"] += 1
        elif verdict.cut_short_by:
            self._doubts[f"cut short: {verdict.cut_short_by}"] += 1

    def _note_shortfall(self) -> None:
        """Adds to the coverage the reason why some runs were not made."""
        if not self._bounds.max_faults or any(run == 1 for _, run, _ in self.causes.values()):
            return  # the coverage has that reason already
        if self.stopped_by:
            reason = "the search was stopped"
        elif self._has_enough:
            reason = f"it stops at {'its first find' if self.trials.is_node else 'five finds'}"
        else:
            reason = f"{self._max_runs:,} runs are too few. Raise the limit on runs"
        self.coverage.gaps.append(f"the other faults, since {reason}")

    def _tabulate(self, tried: dict[InjectedFault, Verdict]) -> None:
        """Fills in `failure_rows`. A job's verdict also stands for the jobs equivalent to it."""
        for fault in filter(_always_fails, tried):
            verdict = tried[fault]
            for job in self._equivalents.get(fault.job, [fault.job]):
                end_time = verdict.end_time if job == fault.job and not self._is_trimmed else None
                row = *job, fault.job.reference, verdict.outcome, end_time, verdict.problem
                self.failure_rows.append(row)


def _difference(first: Trial, later: Trial) -> str:
    """How two runs with no fault differ, or nothing if they are alike."""
    if first.verdict.cause != later.verdict.cause:
        return f"only one went wrong ({first.verdict.problem or later.verdict.problem})"
    one, other = outline(first.points), outline(later.points)
    if any(trial.result and trial.result.record.slowed_by for trial in (first, later)):
        one, other = Counter(one.keys()), Counter(other.keys())  # real time decides how often
    for who, moment, code in (one - other) + (other - one):
        times = f"{one[who, moment, code]} and then {other[who, moment, code]} times"
        return f"{who!r} {f'reached {code!r}' if code else f'became {moment}'} {times}"
    return ""


def _always_fails(fault: InjectedFault) -> bool:
    return fault.kind == "failure" and not fault.amount


def _pairs(
    candidates: Candidates, singles: Faults, tried: dict[InjectedFault, Verdict]
) -> tuple[list[Variation], bool]:
    """Pairs each harmless fault with the faults of its own run. Also says if that is every pair.

    First come second faults at lines that only a fault leads to, such as those of recovery code.
    Then come the pairs whose first fault led to a state that no other had led to.
    """
    harmful = {candidates.signature(fault) for fault in tried if tried[fault].cause is not None}
    known_waits = {fault.wait for fault in singles.main}
    states, ranked = Counter[int](), dict[object, tuple[tuple[int, ...], Variation]]()
    is_all = not singles.repeats
    for first in filter(tried.__contains__, singles.main):
        if (further := tried[first].further) is None:
            continue
        seen_before = bool(states[tried[first].state])
        states[tried[first].state] += 1
        is_all &= not further.repeats
        for second in further.main:
            if candidates.signature(second) not in harmful:
                is_known = second.wait is None or second.wait in known_waits
                rank = is_known, seen_before, priority(first) + priority(second)
                ranked.setdefault(frozenset([first, second]), (rank, Variation((first, second))))
    return [pair for _, pair in sorted(ranked.values(), key=lambda item: item[0])], is_all


def _fallible(
    history: History, patterns: Sequence[str], has_all_jobs: bool
) -> Callable[[int], bool]:
    """A test of whether the job with an index may be made to fail."""
    jobs = history.jobs
    if not patterns:
        return lambda index: jobs[index].parent is not None
    chosen: set[int] = set()
    selector = Selector(jobs)
    for pattern in patterns:
        if not (found := selector.positions(pattern)) and has_all_jobs:
            hint = selector.suggestion(pattern)
            raise InputError(f"no job has the id or name {pattern!r}, so it cannot fail. {hint}")
        chosen.update(found)
    return chosen.__contains__
