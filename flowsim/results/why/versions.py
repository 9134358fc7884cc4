"""Which options and methods a version of BullMQ has, so that no remedy names one that it lacks."""

import re

# The first Node release with each, from BullMQ's changelog. All else that a remedy names is in 4.0.
FIRST_RELEASE = {
    "removeDependencyOnFailure": (4, 4),
    "ignoreDependencyOnFailure": (5, 2),
    "setGlobalConcurrency": (5, 9),
    "removeJobScheduler": (5, 16),
    "deduplication": (5, 17),
    "continueParentOnFailure": (5, 47),
    "removeUnprocessedChildren": (5, 48),
    "WaitingError": (5, 55),
    "maxStartedAttempts": (5, 59),
}


class Version:
    """The version in `Record.scripts`. Scripts that are not from npm count as the newest."""

    def __init__(self, scripts: str) -> None:
        npm = re.fullmatch(r"bullmq (\d+)\.(\d+)\S* \(npm\)", scripts)
        self._release = (int(npm[1]), int(npm[2])) if npm else None

    def has(self, feature: str) -> bool:
        return self._release is None or self._release >= FIRST_RELEASE.get(feature, (0, 0))

    def __str__(self) -> str:
        return "BullMQ" if self._release is None else "BullMQ {}.{}".format(*self._release)
