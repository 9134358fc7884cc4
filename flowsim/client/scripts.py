"""Finds BullMQ's Lua scripts and says which keys each one takes."""

from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from flowsim.engine.base import Script
from flowsim.errors import InputError

# Each word is a key's name after "prefix:queue:". {base} is that stem alone.
KEYS = {
    "addDelayedJob": "marker meta id delayed completed events",
    "addLog": "{job} {job}:logs",
    "addParentJob": "meta id delayed waiting-children completed events",
    "addPrioritizedJob": "marker meta id prioritized delayed completed active events pc",
    "addStandardJob": "wait paused meta id completed delayed active events marker",
    "changeDelay": "delayed meta marker events",
    "changePriority": "wait paused meta prioritized active pc marker",
    "cleanJobsInSet": "{state} events repeat",
    "drain": "wait paused delayed prioritized repeat",
    "extendLock": "{job}:lock stalled",
    "extendLocks": "stalled",
    "getCounts": "{base}",
    "getCountsPerPriority": "wait prioritized",
    "getDependencyCounts": "{job}:processed {job}:dependencies {job}:failed {job}:unsuccessful",
    "getRanges": "{base}",
    "getRateLimitTtl": "limiter meta",
    "getStateV2": "completed failed delayed active wait paused waiting-children prioritized",
    "isMaxed": "meta active",
    "moveJobFromActiveToWait": "active wait stalled paused meta limiter prioritized marker events",
    "moveJobsToWait": "{base} events {state} wait paused meta active marker",
    "moveStalledJobsToWait": "stalled wait active stalled-check meta paused marker events repeat",
    "moveToActive": "wait active prioritized events stalled limiter delayed paused meta pc marker",
    "moveToDelayed": "marker active prioritized delayed {job} events meta stalled wait limiter pc",
    "moveToFinished": (
        "wait active prioritized events stalled limiter delayed paused meta pc"
        " {state} {job} metrics:{state} marker"
    ),
    "moveToWaitingChildren": (
        "active waiting-children {job} {job}:dependencies {job}:unsuccessful stalled events"
    ),
    "obliterate": "meta {base}",
    "pause": "paused wait meta prioritized events delayed marker",
    "promote": "delayed wait paused meta prioritized active pc events marker",
    "removeChildDependency": "{base}",
    "removeDeduplicationKey": "de:{job}",
    "removeJob": "{job} repeat",
    "removeUnprocessedChildren": "{job} meta",
    "reprocessJob": "{job} events {state} wait meta active marker prioritized pc",
    "retryJob": "active wait paused {job} meta events delayed prioritized pc marker stalled",
    "updateData": "{job}",
    "updateProgress": "{job} events meta",
}

# These walk up or down a flow by recursion.
_RECURSIVE = {"cleanJobsInSet", "drain", "obliterate", "removeJob", "removeUnprocessedChildren"}
_FETCHING = {"moveToActive", "moveToDelayed", "moveToFinished"}

# A job with one of these ids would share a key with its queue.
QUEUE_KEY_NAMES = frozenset(
    word for words in KEYS.values() for word in words.split() if "{" not in word
)


def read_scripts(folder: Path, origin: str) -> dict[str, Script]:
    """Read the `NAME-KEYCOUNT.lua` files that flowsim calls."""
    scripts = {}
    for name, keys in KEYS.items():
        path = folder / f"{name}-{len(keys.split())}.lua"
        if not path.is_file():
            found = ", ".join(sorted(other.name for other in folder.glob(f"{name}-*"))) or "none"
            raise InputError(
                f"flowsim cannot drive {origin}: it needs the script {path.name} and found"
                f" {found}. Install the version of bullmq that flowsim asks for."
            )
        scripts[name] = Script(name, path.read_text("utf-8"), name in _RECURSIVE, name in _FETCHING)
    return scripts


@cache
def installed_scripts() -> dict[str, Script]:
    # Importing bullmq would load redis-py, which takes longer than most runs.
    package = distribution("bullmq")
    folder = Path(str(package.locate_file("bullmq/commands")))
    return read_scripts(folder, f"bullmq {package.version}")
