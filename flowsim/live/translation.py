"""Translates a live job into its parts of a scenario: a node of a flow, and a behavior."""

from collections import Counter
from collections.abc import Sequence
from statistics import median_low

from flowsim.client.backoff import BUILT_IN
from flowsim.client.codec import Json, lengthen
from flowsim.client.connection import DEFAULT_PREFIX
from flowsim.client.javascript import MAX_SAFE_INTEGER
from flowsim.client.options import DefaultJobOptions, JobOptions
from flowsim.client.refusals import check_job_id
from flowsim.live.live_queues import LiveQueue
from flowsim.live.reader import LiveJob, is_lost, read_json
from flowsim.record.format import ENDED, FINISHED
from flowsim.support.errors import BullMQError, InputError
from flowsim.support.globs import literally
from flowsim.support.option_names import POLICIES
from flowsim.support.times import LONGEST
from flowsim.support.validation import validate

# Options that the replay sets in another way, or that have no effect once a job has been added.
_NOT_COPIED = ("jobId", "parent", "timestamp", "deduplication", "sizeLimit", *POLICIES)


class Assumptions(Counter[str]):
    """What a capture had to assume. Maps each sentence to the number of jobs that it concerns."""

    def __init__(self) -> None:
        super().__init__()
        self._listed: dict[str, list[str]] = {}

    def note(self, sentence: str, about: str | None = None) -> None:
        """Adds a sentence once. Each `about`, such as a queue's name, is listed after it."""
        self.setdefault(sentence, 0)
        if about is not None:
            self._listed.setdefault(sentence, []).append(about)

    def sentences(self) -> list[str]:
        details = {text: ", ".join(each) for text, each in self._listed.items()}
        details |= {text: counted(n, "job") for text, n in self.items() if n}
        return [f"{text} ({details[text]})" if text in details else text for text in self]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def is_usable_id(job_id: str) -> bool:
    """Whether BullMQ accepts an id as a `jobId`. It refuses the integers that it assigns itself."""
    try:
        check_job_id(validate(JobOptions, {"jobId": job_id})["jobId"])
    except (BullMQError, InputError):
        return False
    return True


def run_time(job: LiveJob) -> int | None:
    if job.state not in FINISHED or "processedOn" not in job.fields:
        return None
    return max(job.number("finishedOn") - job.number("processedOn"), 0)


def has_run(job: LiveJob) -> bool:
    """Whether the job has started at least once, so that the replay must start it too."""
    return (job.state in (*ENDED, "active") and not is_lost(job)) or is_backing_off(job)


def is_backing_off(job: LiveJob) -> bool:
    made = job.attempts_made
    has_failed = "failedReason" in job.fields and 0 < made < (job.json("opts").get("attempts") or 0)
    return job.state == "delayed" and has_failed


def is_failed_by_a_child(job: LiveJob) -> bool:
    reason = job.fields.get("failedReason", "")
    return job.state == "failed" and any(reason == f"child {c.key} failed" for c in job.children)


def stored_options(job: LiveJob, assumed: Assumptions) -> Json:
    """The job's options that a scenario can give it, with their long names."""
    opts: Json = {}
    for name, value in {**lengthen(job.json("opts")), "priority": job.number("priority")}.items():
        is_default = value is None or (value == 0 and name in ("attempts", "delay", "priority"))
        if name in _NOT_COPIED or is_default:
            continue
        if name == "backoff" and isinstance(value, dict) and value.get("type") not in BUILT_IN:
            assumed["A custom backoff is fixed"] += 1
            value = {"type": "fixed", "delay": value.get("delay") or 0}
        if isinstance(value, int | float) and value > LONGEST:
            # Lua keeps 14 digits, which rounds Number.MAX_SAFE_INTEGER up and out of range.
            value = LONGEST if name in ("delay", "backoff") else int(min(value, MAX_SAFE_INTEGER))
        try:
            opts |= validate(DefaultJobOptions, {name: value})
        except InputError:
            assumed[f"The option {name!r} is left out, since flowsim does not take it"] += 1
    return opts | ({job.policy: True} if job.policy else {})


class Translator:
    """Turns each job of one flow into a node and a behavior."""

    def __init__(self, jobs: Sequence[LiveJob], assumed: Assumptions) -> None:
        self._assumed = assumed
        self.ids = {job: self._usable_id(job) for job in jobs}
        self._opts = {job: self._options(job) for job in jobs}
        times: dict[LiveQueue, list[int]] = {}
        for job in jobs:
            if (time := run_time(job)) is not None and not is_failed_by_a_child(job):
                times.setdefault(job.queue, []).append(time)
        self.typical = {queue: median_low(each) for queue, each in times.items()}

    def node(self, job: LiveJob, children: list[Json], held_for: int | None) -> Json:
        """The job's node. With `held_for`, it gets a delay or backoff at least that long."""
        opts = {"jobId": self.ids[job], **self._opts[job]}
        if held_for is not None:
            delay = min(max(held_for, job.number("delay")), LONGEST)
            opts["backoff" if is_backing_off(job) else "delay"] = delay
        node: Json = {"name": job.fields.get("name", "removed"), "queueName": job.queue.name}
        if job.queue.prefix != DEFAULT_PREFIX:
            node["prefix"] = job.queue.prefix
        if job.fields.get("data", "{}") != "{}":
            node["data"] = read_json(job.fields["data"])
        return {**node, "opts": opts, "children": children}

    def failures(self, job: LiveJob) -> int:
        """How many attempts fail in the replay."""
        if job.state == "removed":
            return int(job.listed_in not in ("processed", "dependencies"))
        made, allowed = job.attempts_made, self._opts[job].get("attempts") or 1
        if job.state == "failed":
            return allowed if made >= allowed else 1
        if job.state == "completed":
            return max(min(made, allowed) - 1, 0)
        return int(is_backing_off(job))

    def match(self, job: LiveJob) -> Json:
        """The `match` of a behavior that is for this job alone."""
        return {"jobId": literally(self.ids[job]), "queueName": literally(job.queue.name)}

    def behavior(self, job: LiveJob) -> Json:
        match = self.match(job)
        if is_failed_by_a_child(job) or is_lost(job):
            return {"match": match, "duration": self.typical.get(job.queue, 0)}
        if (duration := run_time(job)) is None:
            self._assumed["A job with no recorded duration takes the median of its queue"] += 1
            duration = self.typical.get(job.queue, 0)
        behavior: Json = {"match": match, "duration": duration}
        if failures := self.failures(job):
            behavior |= self._failure(job, failures)
        if job.state not in ENDED and job.attempts_made > failures:
            self._assumed["Earlier attempts of a job that has not finished are left out"] += 1
        if job.number("stc"):
            self._assumed["Stalls are left out; add a crash to see one"] += 1
        value = job.fields.get("returnvalue") or (job.listed_in == "processed" and job.listed_with)
        if value and value != "null":
            behavior["returns"] = read_json(value)
        return behavior

    def _failure(self, job: LiveJob, failures: int) -> Json:
        made, allowed = job.attempts_made, self._opts[job].get("attempts") or 1
        reason = job.fields.get("failedReason") or job.listed_with
        failure = {"fail": reason or "failed for a reason that is gone"}
        if made > 1 or job.state not in ("failed", "removed"):
            self._assumed["Earlier attempts took as long as the last, and had the last error"] += 1
        if made > allowed:
            self._assumed["Retries by an operator are left out"] += 1
        if job.state == "failed":
            self._assumed["A failed job succeeds if you retry it (see `failAttempts`)"] += 1
        ended_early = {"unrecoverable": True} if job.state == "failed" and made < allowed else {}
        return {**failure, "failAttempts": failures, **ended_early}

    def _usable_id(self, job: LiveJob) -> str:
        """The job's id, changed if BullMQ would refuse it as a `jobId`."""
        if is_usable_id(job.id):
            return job.id
        self._assumed["An id that a flow cannot be given has `job-` put before it"] += 1
        return f"job-{job.id.replace(':', '-')}"

    def _options(self, job: LiveJob) -> Json:
        if job.state == "removed":
            return self._options_of_removed(job)
        opts = stored_options(job, self._assumed)
        if "delay" in opts and job.state != "waiting-children":  # it may have been promoted
            waited = job.number("processedOn") - job.number("timestamp")
            opts["delay"] = max(min(opts["delay"], waited), 0)
        return {name: value for name, value in opts.items() if value or name != "delay"}

    def _options_of_removed(self, job: LiveJob) -> Json:
        if job.listed_in == "dependencies":
            self._assumed["A pending child that is gone from Redis is evicted at once"] += 1
            return {"delay": 1}
        self._assumed["A removed child is named `removed`, and had no children or retries"] += 1
        if job.listed_in == "processed":
            return {"removeOnComplete": True}
        policy = "ignoreDependencyOnFailure" if job.listed_in == "failed" else "failParentOnFailure"
        return {"removeOnFail": True, policy: True}
