"""Describes a job's own failure, what it did to the flow, and what would help."""

from functools import partial

from flowsim.results.flows import Flow
from flowsim.results.why.evidence import Evidence
from flowsim.results.why.findings import Advice, Finding, Findings, Kind
from flowsim.results.why.wording import FREE_THE_PARENT, error_pattern, listed, quoted, sentences
from flowsim.support.option_names import LISTED_POLICIES
from flowsim.support.times import readable


def note_failure(findings: Findings, origin: int, last: int, waiting: int | None) -> Finding:
    """Adds the finding for a failure that began at `origin`.

    `last` is the highest job that it failed through failParentOnFailure, or else `origin` itself.
    `waiting` is the parent of `last`, if that now waits for ever.
    """
    run = findings.run
    job = run.jobs[origin]
    kind: Kind = "stalled-too-often" if run.imposed_cause(origin) == "stalled" else "failure"
    kind = kind if waiting is None else "failed-child"
    climbed_to_attempts = origin != last and run.attempts(job.parent or 0) > 1
    circumstances = job.state, origin == last, climbed_to_attempts, _about_retries(run, origin)
    group = job.queue_key, error_pattern(job), circumstances

    def describe() -> Advice:
        message, remedy = _describe(run, origin, last, waiting)
        if run.imposed_cause(origin) == "stalled" and origin in findings.stall_causes:
            message += f" {findings.stall_causes[origin]()}"
        return message, remedy

    finding = findings.add(kind, group, origin if waiting is None else last, describe)
    finding.note_error(job.failed_reason)
    return finding


def find_earlier_failures(findings: Findings) -> None:
    """Finds the flows that failed, and whose root's id was then used for another flow."""
    run = findings.run

    def describe(flow: Flow, error: str | None) -> Advice:
        return (
            f"{run.name(flow.job)} failed at {readable(flow.finished_at or 0)} with"
            f" {quoted(error)}. It was removed and its id was used again, so Redis no longer shows"
            " that failure.",
            "Fix the error. To keep such failures in view, give each flow an id of its own.",
        )

    flows = run.history.flows if run.record.reuses else []
    latest = {flow.job: flow for flow in flows}
    for flow in flows:
        if flow.state == "failed" and flow is not latest[flow.job]:
            error, job = run.history.transition(flow.position).reason, run.jobs[flow.job]
            group = "earlier", job.queue_key, error_pattern(job._replace(failed_reason=error))
            finding = findings.add("failure", group, flow.job, partial(describe, flow, error))
            if run.record.outcome != "completed":
                finding.roots[flow.job] = None


def find_detached_failures(findings: Findings) -> None:
    """Finds children that failed with no policy, under a parent that completed without them."""
    jobs = findings.run.jobs
    for index, job in enumerate(jobs):
        if job.state == "failed" and not job.policy and job.parent is not None:
            parent = jobs[job.parent]
            if parent.last_finish == "completed" and parent.state in ("completed", "removed"):
                note_failure(findings, index, index, None)


def _describe(run: Evidence, origin: int, last: int, waiting: int | None) -> Advice:
    name = run.name
    climbed = [origin]
    while climbed[-1] != last:
        climbed.append(run.jobs[climbed[-1]].parent or 0)
    if run.jobs[origin].last_finish == "completed":
        return (
            f"{name(origin)} failed, and failParentOnFailure took that up to {name(last)}. It has"
            " completed since, but BullMQ does not bring a failed parent back.",
            _how_to_resume(run, climbed) or "Add the flow again.",
        )
    note, fix = _about_retries(run, origin)
    message = sentences(
        _what_happened(run, origin, last, waiting),
        note,
        _unused_attempts(run, climbed[1:]),
        _unannounced(run, climbed[1:]),
        "" if waiting is None else _misplaced_policy(run, waiting),
    )
    if waiting is not None:
        policies = listed([policy for policy in LISTED_POLICIES if run.version.has(policy)], "or")
        policy = (
            f"Give {'the child' if origin == last else name(last)} a failure policy: {policies}."
        )
        free = FREE_THE_PARENT if origin == last else _how_to_resume(run, climbed)
        return message, sentences(policy, fix, free)
    lenient = next(filter(run.version.has, LISTED_POLICIES[1:3]), None)
    optional = f"If the flow can do without it, give it {lenient} in place of failParentOnFailure."
    is_users_error = run.imposed(origin) is None
    return message, sentences(
        "Fix the error." if is_users_error else "",
        fix,
        optional if origin != last and lenient else "",
        _how_to_resume(run, climbed),
    )


def _unused_attempts(run: Evidence, ancestors: list[int]) -> str:
    for job in ancestors:
        if run.attempts(job) > 1:
            return (
                f"{run.name(job)} has {run.attempts(job):,} attempts, but they go unused: BullMQ"
                " does not retry a parent that a child has failed."
            )
    return ""


def _unannounced(run: Evidence, ancestors: list[int]) -> str:
    """Says so if a parent was failed within its child's script, as older versions do."""
    if not run.record.transitions:  # as in a triage, which sees no timeline
        return ""
    for job in ancestors:
        if (row := run.imposed(job)) and run.history.transition(row.position).before != "active":
            return f"No worker took {run.name(job)}, so none emitted `failed` for it."
    return ""


def _misplaced_policy(run: Evidence, parent: int) -> str:
    for policy in LISTED_POLICIES:
        if run.options(parent).get(policy):
            return (
                f"{run.name(parent)} has {policy}, but that covers only its own failure: a policy"
                " belongs on the child."
            )
    return ""


def _what_happened(run: Evidence, origin: int, last: int, waiting: int | None) -> str:
    name, job = run.name, run.jobs[origin]
    tries = f" after {job.attempts_made:,} attempts" if job.attempts_made > 1 else ""
    failed = f"failed{tries if waiting is None else ''} with {quoted(job.failed_reason)}"
    if run.imposed_cause(origin) == "stalled":
        failed = "stalled more often than maxStalledCount allows"
    if waiting is None:
        if origin == last:
            return f"{name(origin)} {failed}."
        return f"{name(origin)} {failed}, and failParentOnFailure took that up to {name(last)}."
    result = f"has no failure policy, so {name(waiting)} waits for ever."
    if origin == last:
        return f"{name(origin)} {failed} and {result}"
    return f"{name(last)} failed because {name(origin)} {failed}. {name(last)} {result}"


def _about_retries(run: Evidence, index: int) -> tuple[str, str]:
    """A note on why retries did not save the job, and a remedy. Either may be empty."""
    job, options, attempts = run.jobs[index], run.options(index), run.attempts(index)
    if run.imposed_cause(index) == "stalled":
        note = "Its attempts do not cover stalls, which BullMQ counts separately."
        return (
            note if attempts > 1 else "",
            "Find what stops the worker while it runs this job, or raise the workers'"
            " maxStalledCount.",
        )
    if run.imposed_cause(index) == "started too often":
        return (
            "Every start counts towards maxStartedAttempts, even one that only resumes the job.",
            "Raise the workers' maxStartedAttempts.",
        )
    if run.imposed(index) is not None:
        return "", ""  # a child failed it, so attempts would not help
    if index in run.unrecoverable:
        note = "That was an UnrecoverableError, so it was not retried."
        return note if job.attempts_made < attempts else "", ""
    if job.attempts_made < attempts or (not options and job.attempts_made > 1):
        return "", ""  # its attempts did not run out, or the record does not say
    if attempts == 1 and options.get("backoff"):
        return (
            "It has a backoff but only one attempt, so it was not retried.",
            "To retry it, set attempts to 2 or more.",
        )
    if attempts == 1:
        return "", "If the error is temporary, set attempts and a backoff on the job that threw it."
    if options.get("backoff"):
        return "", "If the error is temporary, raise the job's attempts or its backoff's delay."
    return "", "If the error is temporary, add a backoff, so that retries do not come at once."


def _how_to_resume(run: Evidence, climbed: list[int]) -> str:
    """Says how to retry a job and the ancestors that it failed, if all still exist."""
    if len(climbed) > 1 and not run.version.resumes_failed_parents:
        return (
            f"{run.version} refuses to complete a parent that a child has failed, even after both"
            " are retried. Add the flow again, or upgrade to 5.58.2 or later."
        )
    failed = climbed[1:] if run.jobs[climbed[0]].last_finish == "completed" else climbed
    if not failed or any(run.jobs[job].state != "failed" for job in failed):
        return ""
    first = f"To resume this flow, retry {run.name(failed[0])}"
    if len(failed) == 1:
        return f"{first}."
    rest = f"retry {run.name(failed[1])}"
    if len(failed) > 2:
        rest = "do the same for each failed ancestor in turn"
    return f"{first}, wait until it has completed, and then {rest}."
