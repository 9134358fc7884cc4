"""Options that did not do what they seem to say."""

from bisect import bisect_right
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from functools import partial
from operator import attrgetter

from flowsim.record.format import HoldRow
from flowsim.results.history import grouped
from flowsim.results.why.evidence import Evidence, Options
from flowsim.results.why.findings import Advice, Findings
from flowsim.results.why.versions import first_release
from flowsim.results.why.wording import error_pattern, listed, quoted
from flowsim.support.markup import clipped
from flowsim.support.option_names import (
    JOB_OPTIONS,
    POLICIES,
    WORKER_OPTIONS,
    ignored_job_options,
    ignored_worker_options,
)
from flowsim.support.times import readable

_TIME_LIMIT = "Enforce the time limit inside the processor, and throw an error when it passes."
_GIVE_A_LIMITER = (
    "Give every worker on the queue the limiter option, even if you only set the limit by hand with"
    " rateLimit."
)
_ABOUT_RETRIES = ("attempts", "backoff")


def find_option_mistakes(findings: Findings) -> None:
    _ignored_options(findings)
    _ignored_removals(findings)
    _unused_defaults(findings)
    _missing_limiters(findings)
    _overtaking(findings)


def _ignored_options(findings: Findings) -> None:
    run = findings.run

    def ignored(options: str, unknown_among: Callable[[Options], list[str]]) -> list[str]:
        given = run.parsed(options)
        return unknown_among(given) + [n for n in given if given[n] and not run.version.has(n)]

    def describe_job(job: int, option: str) -> Advice:
        return _describe_ignored(run, run.name(job), option)

    by_options = {o: ignored(o, ignored_job_options) for o in run.distinct_options}
    affected = [index for index, job in enumerate(run.jobs) if by_options[job.options]]
    for index in affected:
        job = run.jobs[index]
        for option in by_options[job.options]:
            describe = partial(describe_job, index, option)
            finding = findings.add("ignored-option", option, index, describe)
            if option in POLICIES and job.state == "failed" and job.parent is not None:
                findings.first_mistakes.setdefault(index, finding)
    for worker in run.record.workers:
        for option in ignored(worker.options, ignored_worker_options):
            owner = f"The worker '{clipped(worker.name)}'"
            describe = partial(_describe_ignored, run, owner, option, is_worker=True)
            findings.add("ignored-option", ("worker", option), None, describe)


def _describe_ignored(run: Evidence, owner: str, option: str, is_worker: bool = False) -> Advice:
    has = f"{owner} has the option `{clipped(option)}`"
    if not run.version.has(option):
        return (
            f"{has}, which {run.version} does not have yet and silently ignores.",
            f"Upgrade to BullMQ {first_release(option)} or later.",
        )
    message, name = f"{has}, which BullMQ silently ignores.", option.removeprefix("settings.")
    if option == "timeout":
        return f"{message} Only Bull, its predecessor, has it.", f"Remove it. {_TIME_LIMIT}"
    if name in WORKER_OPTIONS and (name != option or not is_worker) and run.version.has(name):
        return message, f"Move it to the top level of the worker's options, as `{name}`."
    if is_worker and option in JOB_OPTIONS:
        return message, "Move it to the options of each job."
    return message, "Remove it, and check that nothing relies on it."


def _ignored_removals(findings: Findings) -> None:
    """Finds jobs that BullMQ failed by itself, and kept although they have `removeOnFail: true`."""
    run = findings.run

    def describe(job: int) -> Advice:
        return (
            f"{run.name(job)} has removeOnFail, but is still in Redis. BullMQ failed it at"
            f" {readable(run.history.last_change(job).time)} without running it.",
            "Upgrade BullMQ, or remove such jobs yourself with remove() or clean().",
        )

    for _, job, _, _ in run.record.imposed_failures:
        is_kept = run.jobs[job].state == "failed" and run.options(job).get("removeOnFail") is True
        if is_kept and run.imposed(job):
            findings.add("ignored-option", "removeOnFail", job, partial(describe, job))


def _unused_defaults(findings: Findings) -> None:
    run = findings.run

    def describe(index: int, names: list[str], is_fatal: bool) -> Advice:
        job = run.jobs[index]
        is_awaited = job.parent is not None and index in run.record.pending.get(job.parent, ())
        message = (
            f"{run.name(index)} did not get {listed(names)} from the defaultJobOptions of"
            f" {run.queue(index)}, because those apply only to jobs that are added through that"
            " Queue object, and a FlowProducer does not read them."
        )
        if is_fatal:
            message += f" It failed with {quoted(job.failed_reason)}."
        if is_fatal and is_awaited:
            message += f" {run.name(job.parent or 0)} waits for it for ever."
        return (
            message,
            "Pass the defaults to FlowProducer.add as queuesOptions, under the queue's name, or"
            " put them in the job's own opts.",
        )

    if not run.record.queue_defaults:
        return
    for index, job in enumerate(run.jobs):
        defaults, options = run.record.queue_defaults.get(job.queue_key), run.options(index)
        if not defaults or not options or "repeat" in options:
            continue
        # BullMQ fills in `attempts: 0` and, in some clients, `delay: 0`.
        unset = [
            n
            for n in defaults
            if n not in options or (n in ("attempts", "delay") and not options[n])
        ]
        if names := [n for n in unset if defaults[n] and _would_have_mattered(run, index, n)]:
            is_fatal = "attempts" in names or any(name in POLICIES for name in names)
            group = job.queue_key, tuple(names), error_pattern(job) if is_fatal else None
            describe_job = partial(describe, index, names, is_fatal)
            finding = findings.add("unused-defaults", group, index, describe_job)
            if is_fatal:
                findings.first_mistakes.setdefault(index, finding)


def _would_have_mattered(run: Evidence, index: int, option: str) -> bool:
    job = run.jobs[index]
    if option in _ABOUT_RETRIES:
        failed = job.last_finish == "failed" and run.imposed(index) is None
        return (failed and index not in run.unrecoverable) or job.attempts_made > 1
    if option in POLICIES:
        return job.last_finish == "failed" and job.parent is not None and not job.policy
    if option in ("removeOnComplete", "removeOnFail"):
        return job.state == ("completed" if option == "removeOnComplete" else "failed")
    return option in ("delay", "priority", "lifo")


def _missing_limiters(findings: Findings) -> None:
    run = findings.run

    def describe(job: int, worker: str, time: int, hold: HoldRow) -> Advice:
        return (
            f"'{clipped(worker)}' started {run.name(job)} at {readable(time)}, although"
            f" {run.queue(job)} had been rate limited at {readable(hold.start)}. A worker without a"
            " limiter does not obey a limit that another worker has hit or set.",
            _GIVE_A_LIMITER,
        )

    limits = (hold for hold in run.record.holds if hold.cause == "rate limit")
    holds = grouped(limits, attrgetter("queue_key"))
    options = ((w.name, run.parsed(w.options)) for queue in holds for w in run.workers[queue])
    unlimited = {name for name, known in options if known and not known.get("limiter")}
    # Every worker obeys a global rate limit. Older saved results show one only among their calls.
    is_global = any(row.name == "max" for row in run.record.settings)
    if not unlimited or is_global or any(c.call == "setGlobalRateLimit" for c in run.record.calls):
        return
    set_by: dict[tuple[str, int], str | None] = {}  # who threw RateLimitError, by queue and time
    for time, job, before, state, worker, _, _, script in run.record.transitions:
        queue = run.jobs[job].queue_key
        if before == "active" and script == "moveJobFromActiveToWait":
            set_by[queue, time] = worker
        elif state == "active" and worker is not None and worker in unlimited:
            begun = bisect_right(holds[queue], time, key=lambda hold: hold.start)
            if not begun:
                continue
            hold = holds[queue][begun - 1]
            # The recorder ends a hold when any worker fetches a job despite it, so a hold that
            # ends exactly now was cut short by this worker.
            cut_short = time == hold.end and set_by.get((queue, hold.start), worker) != worker
            if cut_short or hold.start < time < (hold.end or 0):
                findings.add("no-limiter", queue, job, partial(describe, job, worker, time, hold))


def _overtaking(findings: Findings) -> None:
    """Finds jobs with priority 1, which looks like the highest, that later jobs overtook."""
    run = findings.run

    def describe(job: int, other: int, time: int) -> Advice:
        return (
            f"{run.name(job)} has priority 1, but {run.name(other)}, which came later and has no"
            f" priority, started ahead of it at {readable(time)}. BullMQ runs jobs without a"
            " priority before all jobs that have one.",
            "Give every job in the queue a priority, with a larger number for the less urgent.",
        )

    if not any(run.parsed(options).get("priority") == 1 for options in run.distinct_options):
        return
    # For each queue, its waiting jobs with priority 1, and when each began to wait.
    urgent: dict[str, OrderedDict[int, int]] = defaultdict(OrderedDict)
    added: dict[int, int] = {}
    for time, job, before, state, *_ in run.record.transitions:
        queue, priority = run.jobs[job].queue_key, run.options(job).get("priority")
        waiting = urgent[queue]
        if before is None:
            added[job] = time
        if priority == 1 and state == "prioritized":
            waiting[job] = time
        elif priority == 1:
            waiting.pop(job, None)
        elif state == "active" and not priority:
            while waiting and waiting[first := next(iter(waiting))] < added.get(job, 0):
                del waiting[first]
                findings.add("overtaken", queue, first, partial(describe, first, job, time))
