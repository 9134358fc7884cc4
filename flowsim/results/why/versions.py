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


def first_release(feature: str) -> str:
    return "{}.{}".format(*FIRST_RELEASE.get(feature, (4, 0)))


class Version:
    """The version in `Record.scripts`. Scripts that are not from npm count as the newest."""

    def __init__(self, scripts: str) -> None:
        npm = re.fullmatch(r"bullmq (\d+)\.(\d+)\.?(\d*)\S* \(npm\)", scripts)
        self._release = tuple(int(part or 0) for part in npm.groups()) if npm else None

    def has(self, feature: str) -> bool:
        return self._release is None or self._release >= FIRST_RELEASE.get(feature, (0, 0))

    @property
    def resumes_failed_parents(self) -> bool:
        """Whether a parent that a child has failed can complete once both have been retried."""
        return self._release is None or not (5, 52, 3) <= self._release < (5, 58, 2)

    def __str__(self) -> str:
        return "BullMQ" if self._release is None else "BullMQ {}.{}".format(*self._release)
