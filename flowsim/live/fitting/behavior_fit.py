"""Fits what the jobs of one name do: their options, durations and failures."""

from collections import Counter
from collections.abc import Sequence
from statistics import median_low

from flowsim.client.codec import Json, from_json, to_json
from flowsim.live.fitting.censoring import Running, with_the_running
from flowsim.live.fitting.distributions import fit_times
from flowsim.live.fitting.past_jobs import Kind, PastJob
from flowsim.live.translation import Assumptions, stored_options
from flowsim.support.globs import literally
from flowsim.support.option_names import POLICIES

_TIMING_OPTIONS = ("attempts", "backoff", "priority", "delay", "lifo", *POLICIES)
_MOST_HASHES_TO_COMPARE = 200
_FEW_ATTEMPTS = 10
_ROUNDS_TO_CONVERGE = 50
_HIGHEST_CHANCE = 0.99
_FAILURES = ("retried", "failed")


def fit_options(jobs: Sequence[PastJob], assumed: Assumptions) -> Json:
    """The options that most of these jobs had, among those that affect timing."""
    kept = [job.live for job in jobs if job.live][-_MOST_HASHES_TO_COMPARE:]
    if not kept:
        assumed["Where no job of a name was kept, its options are inferred from events"] += len(
            jobs
        )
        return _inferred_options(jobs)
    left_out = Assumptions()
    stored = [stored_options(live, left_out) for live in kept]
    opts: Json = {}
    for name in _TIMING_OPTIONS:
        values = Counter(to_json(each.get(name)) for each in stored)
        # The stored `delay` of a scheduler's job is its period, which `job.delay` leaves out.
        if name == "delay":
            values = Counter(to_json(job.delay or None) for job in jobs if job.live)
        value, count = values.most_common(1)[0]
        if count < 0.9 * values.total():
            assumed.note(f"Where `{name}` varied, every job has the usual one", _title(jobs))
            if name == "delay":
                value = to_json(median_low(job.delay for job in jobs) or None)
        if value != "null":
            opts[name] = from_json(value)
    if any("backoff" in sentence for sentence in left_out) and (seen := _inferred_backoff(jobs)):
        assumed.note("A custom backoff is fitted to the first two retries", _title(jobs))
        opts["backoff"] = seen
    return opts


def _inferred_options(jobs: Sequence[PastJob]) -> Json:
    """Infers the options from events alone, for jobs whose hashes are all gone."""
    opts: Json = {}
    if (most := max(sum(a.ending == "retried" for a in job.attempts) for job in jobs)) > 0:
        # If no job ran out of attempts, there were more than any of them needed.
        opts["attempts"] = most + (1 if any(job.has_failed for job in jobs) else 3)
    if backoff := _inferred_backoff(jobs):
        opts["backoff"] = backoff
    if delay := median_low(job.delay for job in jobs):
        opts["delay"] = delay
    parents = [job.parent for job in jobs if job.has_failed and job.parent]
    if any(parent.is_failed_by_child for parent in parents):
        opts["failParentOnFailure"] = True
    elif any(parent.released for parent in parents):
        opts["ignoreDependencyOnFailure"] = True
    return opts


def _inferred_backoff(jobs: Sequence[PastJob]) -> int | Json:
    waits = [[a.backoff for a in job.attempts if a.ending == "retried"] for job in jobs]
    first, second = (
        median_low([each[n] for each in waits if len(each) > n] or [0]) for n in (0, 1)
    )
    return {"type": "exponential", "delay": first} if second > 1.5 * first > 0 else first


def fit_behavior(
    jobs: Sequence[PastJob],
    with_all_failures: Sequence[PastJob],
    running: Running,
    nameless_runs: Sequence[int],
    opts: Json,
    assumed: Assumptions,
) -> Json:
    """`nameless_runs` are the durations of the queue's jobs whose names have been trimmed away."""
    behavior: Json = {"match": match_of(jobs[0].kind)}
    attempts = [a for job in jobs for a in job.attempts if a.ending != "cut"]
    if len(attempts) < _FEW_ATTEMPTS < len(nameless_runs) and not running.older:
        # Few were seen to run, since they wait in a backlog or a delay longer than the history.
        note = "A job that was seldom seen to run takes as long as the others of its queue"
        assumed.note(note, _title(jobs))
        return behavior | {"duration": fit_times(nameless_runs)}
    if not attempts and not running.ages and not running.older:
        assumed.note("A job that was never seen to run takes no time", _title(jobs))
        return behavior
    rate = _failure_rate(with_all_failures)
    # A hash keeps only the last attempt, so failures are reweighted to the true failure rate.
    failures = sum(a.ending in _FAILURES for a in attempts)
    weights = [1.0] * len(attempts)
    if 0 < failures < len(attempts) and 0 < rate < 1:
        each = {True: rate / failures, False: (1 - rate) / (len(attempts) - failures)}
        weights = [each[a.ending in _FAILURES] for a in attempts]
    durations = [a.end - a.start for a in attempts]
    behavior["duration"] = fit_times(*with_the_running(durations, weights, running))
    if running.older:
        note = "Jobs that are still running from before the history began are as common as now"
        assumed.note(note, _title(jobs))
    elif max(running.ages, default=0) > max(durations, default=0):
        note = "The longest job, which is still running, takes only as long as it has so far"
        assumed.note(note, _title(jobs))
    if rate:
        behavior["failRate"] = float(f"{rate:.3g}")
        _fit_lost_jobs(with_all_failures, rate, opts.get("attempts", 1), behavior)
    return behavior


def match_of(kind: Kind) -> Json:
    return {"name": literally(kind.name), "queueName": literally(kind.queue.name)}


def _failure_rate(jobs: Sequence[PastJob]) -> float:
    """The share of attempts that fail."""
    failures = attempts = 0
    for job in jobs:
        if job.position is not None:
            endings = [a.ending for a in job.attempts if a.ending not in ("cut", "parked")]
            failures += sum(ending in _FAILURES for ending in endings)
            attempts += len(endings)
        elif job.attempts and job.live:
            attempts += (made := max(job.live.attempts_made, 1))
            failures += made - (not job.has_failed)
    return failures / attempts if attempts else 0


def _fit_lost_jobs(jobs: Sequence[PastJob], rate: float, allowed: int, behavior: Json) -> None:
    """Sets `unrecoverable` or `poisonRate` if more jobs failed for good than chance explains."""
    done = [job for job in jobs if job.finished and job.attempts and not job.is_failed_by_child]
    lost = sum(job.has_failed for job in done)
    made = [
        job.live.attempts_made if job.position is None and job.live else len(job.attempts)
        for job in done
    ]
    by_chance = len(done) * rate**allowed
    if allowed > 1 and lost and max(made) == 1:
        behavior["unrecoverable"] = True
    elif allowed > 1 and lost > 3 + by_chance + 3 * by_chance**0.5:
        stumbled = sum(job.has_failed or _failure_rate([job]) > 0 for job in done)
        poison, chance = _split_failures(stumbled / len(done), lost / len(done), allowed)
        behavior |= {"failRate": float(f"{chance:.3g}"), "poisonRate": float(f"{poison:.3g}")}


def _split_failures(first: float, every: float, allowed: int) -> tuple[float, float]:
    """The share of poison jobs, and the chance that an attempt of any other job fails.

    `first` is the share of jobs whose first attempt failed, and `every` of those whose all did.
    """
    poison, chance = every, 0.0
    for _ in range(_ROUNDS_TO_CONVERGE if every < 1 else 0):
        chance = min((first - poison) / (1 - poison), _HIGHEST_CHANCE)
        poison = max((every - chance**allowed) / (1 - chance**allowed), 0)
    return poison, chance


def _title(jobs: Sequence[PastJob]) -> str:
    return f"{jobs[0].kind.name!r} in {jobs[0].kind.queue.title!r}"
