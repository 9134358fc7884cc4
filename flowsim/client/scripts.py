"""Finds BullMQ's Lua scripts and says which keys each one takes."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import NoReturn

from flowsim.store.base import Script
from flowsim.store.commands import COMMANDS
from flowsim.support.errors import InputError

_CLIENT = "dist/cjs/classes/worker.js"
_OLDEST_PLAYED = 4, 0  # the oldest version whose own Node client can run a scenario
_FOLLOWED = (6, 0), (6, 9)  # the first and last versions that flowsim's own client follows

RELEASE_PARENT = "releaseParentIfNoPendingDependencies"  # only in newer Node packages

# The keys that each script takes, without "prefix:queue:". {base} is that prefix alone.
KEYS = {
    "addDelayedJob": "marker meta id delayed completed events",
    "addJobScheduler": "repeat delayed wait paused meta prioritized marker id events pc active",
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
    "getJobScheduler": "repeat",
    "getJobs": "{base}",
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
    RELEASE_PARENT: "{job} {job}:dependencies",
    "removeChildDependency": "{base}",
    "removeDeduplicationKey": "de:{job}",
    "removeJob": "{job} repeat",
    "removeJobScheduler": "repeat delayed events",
    "removeUnprocessedChildren": "{job} meta",
    "reprocessJob": "{job} events {state} wait meta active marker prioritized pc",
    "retryJob": "active wait paused {job} meta events delayed prioritized pc marker stalled",
    "updateData": "{job}",
    "updateJobScheduler": (
        "repeat delayed wait paused meta prioritized marker id events pc {job} active"
    ),
    "updateProgress": "{job} events meta",
}

# As in earlier releases of Node BullMQ 6. The number of keys tells the layouts apart.
_OLDER_KEYS = {
    "getCountsPerPriority": ["wait paused meta prioritized"],
    "moveToDelayed": [
        "marker active prioritized delayed {job} events meta stalled wait limiter paused pc"
    ],
    "reprocessJob": [
        "{job} events {state} wait meta active marker",
        "{job} events {state} wait meta paused active marker",
    ],
}

# These walk up or down a flow by recursion.
RECURSIVE = {"cleanJobsInSet", "drain", "obliterate", "removeJob", "removeUnprocessedChildren"}

# A job with one of these ids would share a key with its queue.
QUEUE_KEY_NAMES = frozenset(
    word for words in KEYS.values() for word in words.split() if "{" not in word
)


@dataclass(frozen=True)
class Scripts:
    """The scripts of one copy of BullMQ."""

    origin: str
    by_name: dict[str, tuple[Script, str]]  # with its keys
    # The Python package's scripts trail Node's, and the client makes up the difference.
    stand_in_for_node: bool
    # The npm package's folder, if its version is one that only its own Node client can run.
    played_by: Path | None = None

    @property
    def can_reschedule(self) -> bool:
        return "reschedule" in self.by_name["addStandardJob"][0].source


class _NoScripts(dict[str, tuple[Script, str]]):
    """Refuses every script, for a version that flowsim's own client does not follow."""

    def __init__(self, origin: str) -> None:
        self._origin = origin

    def __missing__(self, name: str) -> NoReturn:
        raise InputError(
            f"flowsim's Python classes follow BullMQ 6, and cannot drive {self._origin}. Put the"
            " flows, workers and calls in a scenario, which that version's own client then plays."
        )


def _collect(
    origin: str, folder: Path, ending: str, lua: Callable[[str], str], remedy: str
) -> dict[str, tuple[Script, str]]:
    """Read the `NAME-KEYCOUNT` files that flowsim calls."""
    found = {}
    for name, newest in KEYS.items():
        layouts = [newest, *_OLDER_KEYS.get(name, ())]
        paths = {folder / f"{name}-{len(keys.split())}{ending}": keys for keys in layouts}
        path = next(filter(Path.is_file, paths), None)
        if path is None:
            others = ", ".join(sorted(other.name for other in folder.glob(f"{name}-*{ending}")))
            if name == RELEASE_PARENT and not others:
                continue
            raise InputError(
                f"flowsim cannot drive {origin}: it needs the script {next(iter(paths)).name} and"
                f" found {others or 'none'}. {remedy}"
            )
        source = lua(path.read_text("utf-8"))
        if unknown := sorted(commands_in(source) - set(COMMANDS)):
            raise InputError(
                f"flowsim cannot drive {origin}: {path.name} uses {', '.join(unknown)}. {remedy}"
            )
        found[name] = Script(name, source, name in RECURSIVE), paths[path]
    return found


def commands_in(source: str) -> set[str]:
    return {name.upper() for name in re.findall(r"""call\(\s*["'](\w+)""", source)}


def installed_folder() -> Path:
    # Importing bullmq would load redis-py, which takes longer than most runs.
    return Path(str(distribution("bullmq").locate_file("bullmq/commands")))


@cache
def installed_scripts() -> Scripts:
    folder, origin = installed_folder(), f"bullmq {distribution('bullmq').version} (PyPI)"
    remedy = "Install the version of bullmq that flowsim asks for."
    return Scripts(origin, _collect(origin, folder, ".lua", str, remedy), True)


def node_scripts(path: Path) -> Scripts:
    """The scripts of an npm package, given its folder or that of a project that has it."""
    for folder in (path / "node_modules" / "bullmq", path / "bullmq", path):
        if (folder / _CLIENT).is_file() or (folder / "dist/esm/scripts").is_dir():
            try:
                version = str(json.loads((folder / "package.json").read_bytes())["version"])
                return _node_scripts(folder.resolve(), version)
            except InputError:
                raise
            except (OSError, ValueError, KeyError, IndexError) as error:
                raise InputError(f"{folder} is damaged ({error!r}). Install it again.") from None
    raise InputError(f"{path} is not a copy of BullMQ. Give the path of node_modules/bullmq.")


@cache
def _node_scripts(folder: Path, version: str) -> Scripts:
    origin = f"bullmq {version} (npm)"
    major, minor = map(int, version.split(".")[:2])
    if (major, minor) < _OLDEST_PLAYED:
        raise InputError(f"flowsim cannot drive {origin}. Use version 4 or later.")
    if not _FOLLOWED[0] <= (major, minor) <= _FOLLOWED[1]:
        if not (folder / _CLIENT).is_file():
            raise InputError(f"{origin} in {folder} has no {_CLIENT}. Install it again.")
        return Scripts(origin, _NoScripts(origin), False, played_by=folder)
    remedy = "Install it again, or use flowsim's own scripts."

    def lua(module: str) -> str:
        return module.split("`", 1)[1].rsplit("`", 1)[0]

    return Scripts(origin, _collect(origin, folder / "dist/esm/scripts", ".js", lua, remedy), False)
