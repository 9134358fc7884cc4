"""The options that BullMQ reads. It silently ignores any other, and results point those out."""

from collections.abc import Mapping
from typing import Any

# Each option, with the keys that BullMQ reads inside it if it may be a mapping.
_Names = Mapping[str, tuple[str, ...]]

# The options that say what a child's failure does to its parent, with their stored names.
POLICIES = {
    "removeDependencyOnFailure": "rdof",
    "failParentOnFailure": "fpof",
    "continueParentOnFailure": "cpof",
    "ignoreDependencyOnFailure": "idof",
}
# The same options, in the order in which advice and tables list them.
LISTED_POLICIES = (
    *("failParentOnFailure", "ignoreDependencyOnFailure"),
    *("removeDependencyOnFailure", "continueParentOnFailure"),
)

# How a job's hash abbreviates some options.
STORED_NAMES = {
    **{short: name for name, short in POLICIES.items()},
    "de": "deduplication",
    "kl": "keepLogs",
    "tm": "telemetry",
    "omc": "telemetry",
}

_KEEP_JOBS = ("age", "count", "limit")
_DEDUPLICATION = ("id", "ttl", "extend", "replace", "reschedule", "keepLastIfActive")

JOB_OPTIONS: _Names = {
    **dict.fromkeys(("jobId", "attempts", "delay", "priority", "lifo", "timestamp"), ()),
    **dict.fromkeys(("stackTraceLimit", "sizeLimit", "repeat", "repeatJobKey", "prevMillis"), ()),
    **dict.fromkeys(STORED_NAMES.values(), ()),
    "parent": ("id", "queue"),
    "backoff": ("type", "delay", "jitter"),
    "removeOnComplete": _KEEP_JOBS,
    "removeOnFail": _KEEP_JOBS,
    "deduplication": _DEDUPLICATION,
    "debounce": _DEDUPLICATION,
}

WORKER_OPTIONS: _Names = {
    **dict.fromkeys(("name", "prefix", "autorun", "concurrency", "drainDelay"), ()),
    **dict.fromkeys(("maximumRateLimitDelay", "maxStartedAttempts", "maxStalledCount"), ()),
    **dict.fromkeys(("stalledInterval", "lockDuration", "lockRenewTime", "runRetryDelay"), ()),
    **dict.fromkeys(("skipStalledCheck", "skipLockRenewal", "metrics", "telemetry"), ()),
    **dict.fromkeys(("connection", "blockingConnection", "sharedConnection"), ()),
    **dict.fromkeys(("skipVersionCheck", "skipWaitingForReady", "useWorkerThreads"), ()),
    **dict.fromkeys(("workerForkOptions", "workerThreadsOptions"), ()),
    "limiter": ("max", "duration"),
    "removeOnComplete": _KEEP_JOBS,
    "removeOnFail": _KEEP_JOBS,
    "settings": ("backoffStrategy", "repeatStrategy", "repeatKeyHashAlgorithm"),
}


def ignored_job_options(opts: Mapping[str, Any]) -> list[str]:
    """The options that BullMQ ignores, such as `backoff.maxDelay`. Stored names are accepted."""
    return _ignored({STORED_NAMES.get(name, name): opts[name] for name in opts}, JOB_OPTIONS)


def ignored_worker_options(opts: Mapping[str, Any]) -> list[str]:
    return _ignored(opts, WORKER_OPTIONS)


def _ignored(opts: Mapping[str, Any], known: _Names) -> list[str]:
    names = []
    for name, value in opts.items():
        if name not in known:
            names.append(name)
        elif known[name] and isinstance(value, Mapping):
            names += [f"{name}.{key}" for key in value if key not in known[name]]
    return names
