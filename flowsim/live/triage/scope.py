"""Which queues a triage reports on."""

from collections.abc import Sequence

from flowsim.live.live_queues import LiveQueue
from flowsim.support.errors import InputError
from flowsim.support.globs import glob
from flowsim.support.markup import clipped

_MOST_TO_NAME = 10


class Scope:
    """The queues that fit `prefix` and any of `wanted`, less those that fit any of `ignored`.

    Each pattern is a glob for a queue's name, or for PREFIX:NAME.
    """

    def __init__(self, wanted: Sequence[str], prefix: str | None, ignored: Sequence[str]) -> None:
        self._wanted, self._prefix, self._ignored = wanted, prefix, ignored
        self._answers: dict[LiveQueue, bool] = {}
        self.is_everything = not (wanted or prefix or ignored)

    def __contains__(self, queue: LiveQueue) -> bool:
        if queue not in self._answers:
            self._answers[queue] = (
                self._prefix in (None, queue.prefix)
                and (not self._wanted or any(_fits(queue, each) for each in self._wanted))
                and not any(_fits(queue, each) for each in self._ignored)
            )
        return self._answers[queue]

    def check(self, queues: Sequence[LiveQueue], server: str) -> None:
        """Refuses a name or prefix that fits no queue, since a typo would hide every problem."""
        prefixed = [queue for queue in queues if self._prefix in (None, queue.prefix)]
        if self._prefix is not None and not prefixed:
            known = _some([queue.prefix for queue in queues])
            raise InputError(f"{server} has no queue with the prefix {self._prefix!r}. {known}")
        for pattern in self._wanted:
            if not any(_fits(queue, pattern) for queue in prefixed):
                known = _some([queue.title for queue in prefixed])
                raise InputError(f"{server} has no queue {pattern!r}. {known}")


def _fits(queue: LiveQueue, pattern: str) -> bool:
    return any(map(glob(pattern), (queue.name, queue.key)))


def _some(names: Sequence[str]) -> str:
    first = [f"'{clipped(name)}'" for name in sorted(set(names))[:_MOST_TO_NAME]]
    return f"It has, for example, {', '.join(first)}." if first else "Check the URL's database."
