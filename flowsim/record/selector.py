"""Finds the jobs that a user's reference means: by id, else by name, else as a glob for either."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Generic, TypeVar

from flowsim.support.globs import glob, is_glob
from flowsim.support.validation import suggest

T = TypeVar("T")
_Fits = Callable[[str], object]

_MOST_JOBS_TO_SUGGEST_FROM = 2000


def _fixed_ends(pattern: str) -> tuple[str, str]:
    """The text that every match starts with, and the reverse of what every match ends with."""
    return re.split(r"[*?[]", pattern)[0], re.split(r"[*?\]]", pattern[::-1])[0]


class Selector(Generic[T]):
    """An index of jobs, for looking up many references. The list of jobs may grow.

    A job is anything with an `id` and a `name`, or for which `id_and_name` gives them.
    """

    def __init__(
        self,
        jobs: Sequence[T],
        id_and_name: Callable[[T], tuple[str, str]] = attrgetter("id", "name"),
    ) -> None:
        self._jobs = jobs
        self._id_and_name = id_and_name
        self._indexed = 0
        self._by_id: dict[str, list[int]] = defaultdict(list)
        self._by_name: dict[str, list[int]] = defaultdict(list)
        self._sorted: tuple[list[str], list[str]] | None = None  # all texts, and their reverses

    def positions(self, reference: str, where: Callable[[T], bool] | None = None) -> list[int]:
        """Where the jobs are in the list, in order. Only those that pass `where` are considered."""
        for position in range(self._indexed, len(self._jobs)):
            self.update(position)
        self._indexed = len(self._jobs)
        for found in self._matches(reference):
            if passed := sorted({p for p in found if where is None or where(self._jobs[p])}):
                return passed
        return []

    def select(self, reference: str, where: Callable[[T], bool] | None = None) -> list[T]:
        return [self._jobs[position] for position in self.positions(reference, where)]

    def update(self, position: int) -> None:
        """Index one job. Call it when a job's id is added again under another name."""
        job_id, name = self._id_and_name(self._jobs[position])
        self._by_id[job_id].append(position)
        self._by_name[name].append(position)
        self._sorted = None

    def suggestion(self, reference: str) -> str:
        """A sentence for the error when a reference finds nothing."""
        some = map(self._id_and_name, self._jobs[:_MOST_JOBS_TO_SUGGEST_FROM])
        return suggest(reference, [text for texts in some for text in texts if text])

    def _matches(self, reference: str) -> Iterator[Sequence[int]]:
        yield self._by_id.get(reference, ())
        yield self._named(reference)
        if is_glob(reference):
            texts = filter(glob(reference), self._candidates(reference))
            yield [p for text in texts for p in (*self._by_id.get(text, ()), *self._named(text))]

    def _named(self, name: str) -> list[int]:
        once_named = self._by_name.get(name, ())
        return [p for p in once_named if self._id_and_name(self._jobs[p])[1] == name]

    def _candidates(self, pattern: str) -> list[str]:
        """The ids and names that start like the glob, or that end like it if those are fewer."""
        if self._sorted is None:
            texts = self._by_id.keys() | self._by_name.keys()
            self._sorted = sorted(texts), sorted(text[::-1] for text in texts)
        (forwards, backwards), (start, end) = self._sorted, _fixed_ends(pattern)
        by_start, by_end = _starting_with(start, forwards), _starting_with(end, backwards)
        if len(by_start) <= len(by_end):
            return [forwards[index] for index in by_start]
        return [backwards[index][::-1] for index in by_end]


def _starting_with(start: str, ordered: list[str]) -> range:
    first = bisect_left(ordered, start)
    return range(first, bisect_left(ordered, True, first, key=lambda t: not t.startswith(start)))


def could_mean(reference: str, job_id: str, name: str) -> bool:
    """Whether a reference fits one job, without asking if it is another job's id."""
    if not is_glob(reference):
        return reference in (job_id, name)
    return any(map(glob(reference), (job_id, name)))


class References(Generic[T]):
    """A defaultdict keyed by references, which can find the references that fit a given job.

    Triggers use it for jobs that are yet to be added. Other jobs are unknown here, so a match by
    id, by name and by glob all count alike.
    """

    def __init__(self, new_value: Callable[[], T]) -> None:
        self._new_value = new_value
        self._values: dict[str, T] = {}
        # Globs by the lengths of their fixed start and end, and then by those two texts.
        self._globs: dict[tuple[int, int], dict[tuple[str, str], dict[str, _Fits]]] = {}

    def __getitem__(self, reference: str) -> T:
        if reference not in self._values:
            self._values[reference] = self._new_value()
            if is_glob(reference):
                start, end = _fixed_ends(reference)
                by_ends = self._globs.setdefault((len(start), len(end)), {})
                by_ends.setdefault((start, end), {})[reference] = glob(reference)
        return self._values[reference]

    def fitting(self, job_id: str, name: str) -> list[T]:
        """The value of each reference that fits, once."""
        found = [text for text in (job_id, name) if text in self._values]
        for (start, end), by_ends in self._globs.items():
            for text in (job_id, name):
                alike = by_ends.get((text[:start], text[::-1][:end]), {})
                found += (pattern for pattern, fits in alike.items() if fits(text))
        return [self._values[reference] for reference in dict.fromkeys(found)]
