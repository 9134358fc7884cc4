"""What BullMQ refuses, in its own words: these texts end up in `failedReason`."""

import re
from collections.abc import Sequence
from typing import Any

from flowsim.client.connection import QueueLink
from flowsim.client.javascript import number
from flowsim.record.format import EPOCH
from flowsim.record.notes import PARENT_CANNOT_BE_REPLACED, PENDING_CHILDREN
from flowsim.store.base import Argument, Reply
from flowsim.support.errors import BullMQError, InputError, UnrecoverableError
from flowsim.support.option_names import POLICIES
from flowsim.support.times import YEAR, start_text

PRIORITY_LIMIT = 2**21 - 1
_FAILED_CHILDREN = -9

_MESSAGES = {
    -1: "Missing key for job {job}. {command}",
    -2: "Missing lock for job {job}. {command}",
    -3: "Job {job} is not in the {state} state. {command}",
    PENDING_CHILDREN: "Job {job} has pending dependencies. {command}",
    -5: "Missing key for parent job {parent}. {command}",
    -6: "Lock mismatch for job {job}. Cmd {command} from {state}",
    PARENT_CANNOT_BE_REPLACED: "The parent job {parent} cannot be replaced. {command}",
    -8: "Job {job} belongs to a job scheduler and cannot be removed directly. {command}",
    _FAILED_CHILDREN: (
        "Cannot complete job {job} because it has at least one failed child. {command}"
    ),
    -10: "Cannot create job scheduler iteration - job ID already exists. {command}",
    -11: (
        "Cannot create job scheduler iteration - current and next time slots already have jobs."
        " {command}"
    ),
}
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,20}")


def script_refusal(
    code: int, command: str, job: str = "", state: str = "active", parent: str | None = None
) -> BullMQError:
    template = _MESSAGES.get(code, "Unknown code {code} error for {job}. {command}")
    message = template.format(code=code, command=command, job=job, state=state, parent=parent)
    return UnrecoverableError(message) if code == _FAILED_CHILDREN else BullMQError(message)


def run_or_raise(
    link: QueueLink, script: str, args: Sequence[Argument | int], job: str, state: str = "active"
) -> Reply:
    """Run a script on a job that it expects in `state`, and raise if the script refuses."""
    reply = link.run(script, args, job, state)
    if type(reply) is int and reply < 0:
        raise script_refusal(reply, script, job, state)
    return reply


def check_job_id(job_id: str) -> None:
    # Node compares the id with its own parseInt, which rounds numbers past 2**53.
    is_integer = _INTEGER.fullmatch(job_id) and number(float(job_id)) == job_id
    if is_integer or job_id == "NaN":
        raise BullMQError("Custom Id cannot be integers")
    if job_id.count(":") not in (0, 2):
        raise BullMQError("Custom Id cannot contain :")


def check_size(name: str, data: str, limit: int) -> None:
    if limit and len(data.encode()) > limit:
        raise BullMQError(f"The size of job {name} exceeds the limit {limit} bytes")


def check_options(
    opts: dict[str, Any], *, has_parent: bool, has_children: bool, now: int = EPOCH
) -> None:
    """Raise what BullMQ raises for these job options. `now` is the virtual `Date.now()`."""
    deduplication = opts.get("deduplication")
    if deduplication and has_children:
        raise BullMQError("Deduplication options cannot be used on flow nodes with children")
    policies = [policy for policy in POLICIES if opts.get(policy)]
    if len(policies) > 1:
        raise BullMQError(f"The following options cannot be used together: {', '.join(policies)}")
    if opts.get("jobId"):
        check_job_id(opts["jobId"])
    if opts.get("timestamp", 0) > now + 10 * YEAR and opts.get("delay"):
        raise InputError(
            f"timestamp: {opts['timestamp']} is from the real clock, but the virtual one reads"
            f" {start_text(now)}, so the job's delay would last for years. Leave `timestamp` out,"
            " or set `start`."
        )
    if opts.get("priority", 0) > PRIORITY_LIMIT:
        raise BullMQError(f"Priority should be between 0 and {PRIORITY_LIMIT}")
    if deduplication and not deduplication["id"]:
        raise BullMQError("Deduplication id must be provided")
    if deduplication and has_parent:
        raise BullMQError("Deduplication and parent options cannot be used together")
    backoff = opts.get("backoff")
    if isinstance(backoff, dict) and not 0 <= backoff.get("jitter", 0) <= 1:
        raise BullMQError("Jitter should be between 0 and 1")
