"""Folds a tree until it fits in a given number of rows, for text, figures and the report.

Similar siblings share a row, and so do the levels of a long chain. Jobs that failed, stalled or
were retried never share a row with jobs that did not, unless the row counts them.
"""

import re
from collections import Counter, deque
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile
from string import digits

from flowsim.record.format import Record
from flowsim.results.history import History, label, setback_of
from flowsim.support.markup import shortened

_MOST_KINDS_OF_SIBLING = 8
_LONGEST_UNFOLDED_CHAIN = 9
_MOST_FAILURES_APART = 5

# What can go wrong for a job, each with its bit.
SETBACKS = {"failed": 1, "stalled": 2, "retried": 4, "rolled back": 8, "lost": 16}


@dataclass
class Group:
    """A row of a folded tree: one job, or several that are shown as one."""

    jobs: list[int]
    label: str
    policy: str | None = None
    setbacks: Counter[str] = field(default_factory=Counter)  # how many of the jobs had each
    depth: int = 0
    below: "list[Group]" = field(default_factory=list)


def fold(
    history: History, most_rows: int, jobs: Collection[int] | None = None, apart: Iterable[int] = ()
) -> list[Group]:
    """Folds `jobs` (by default, every job) into rows, listed from top to bottom.

    The jobs in `apart` get rows of their own as far as there is room.
    """
    top = _Folder(history, most_rows, jobs, set(apart)).tree()
    rows, stack = [], top[::-1]
    while stack:
        rows.append(group := stack.pop())
        for child in group.below:
            child.depth = group.depth + 1
        stack += group.below[::-1]
    return rows


def folding_note(rows: list[Group]) -> str:
    jobs = sum(len(row.jobs) for row in rows)
    return "" if jobs == len(rows) else f"{jobs:,} jobs folded into {len(rows):,} rows"


def stem(name: str) -> str:
    """A name without its numbers, so that `part-1` and `part-2` count as similar."""
    return re.sub(r"\d+", "#", name)


def setbacks(record: Record) -> list[int]:
    """For each job, a bit mask of the SETBACKS that it ever had."""
    found = [0] * len(record.jobs)
    for row in record.transitions:
        if (setback := setback_of(row)) is not None:
            found[row[1]] |= SETBACKS[setback]
    return found


def kinds(history: History, job_setbacks: list[int]) -> list[int]:
    """A number for each job. Siblings with the same number may be folded into one row."""
    numbers: dict[Hashable, int] = {}
    stem_of = cache(stem)
    return [
        numbers.setdefault(
            (stem_of(job.name), job.queue, job.policy, job.state, troubled, bits), len(numbers)
        )
        for job, troubled, bits in zip(history.jobs, history.troubled, job_setbacks, strict=True)
    ]


def shared_name(names: Collection[str]) -> str:
    """The name that all of them have, or else their common start and a star."""
    if len(names) == 1:
        return shortened(next(iter(names)), 32)
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(min(names), max(names), strict=False))
    start = "".join(letter for letter, _ in pairs)
    return shortened(start.rstrip(digits), 31) + "*"


class _Folder:
    def __init__(
        self, history: History, most_rows: int, jobs: Collection[int] | None, apart: set[int]
    ) -> None:
        self._history = history
        self._jobs = history.jobs
        self._roots, self._children = history.forest.roots, history.forest.children
        if jobs is not None and len(jobs) < len(self._jobs):
            self._roots, self._children = history.forest.restricted_to(jobs)
        self._rows_left = most_rows
        self._fits = len(self._jobs if jobs is None else jobs) <= most_rows
        self._apart = apart
        self._setbacks = setbacks(history.record)
        self._kind = kinds(history, self._setbacks)

    def tree(self) -> list[Group]:
        top = Group([], "")
        # Each pending group has one row reserved, so that its descendants can at least be counted.
        pending = deque([(top, self._roots)])
        self._rows_left -= 1
        while pending:
            parent, jobs = pending.popleft()
            self._rows_left += 1
            chain, by_kind = ([], self._by_kind(jobs)) if parent is top else self._skip_chain(jobs)
            chain_rows = 1 if chain else 0
            shown, others = self._choose(by_kind, self._rows_left - chain_rows)
            needed = chain_rows + self._rows_for(shown, others)
            if not self._fits and (not shown or needed > self._rows_left):
                parent.below.append(self._with_subtrees(jobs))
                self._rows_left -= 1
                continue
            self._rows_left -= needed
            if chain:
                links = [job for level in chain for job in level]
                parent.below.append(self._group(links, f" in {len(chain):,} levels"))
                parent = parent.below[0]
            for kind in shown:
                parent.below.append(group := self._group(kind))
                if under := self._under(kind):
                    if self._history.troubled[kind[0]]:  # these get their rows first
                        pending.appendleft((group, under))
                    else:
                        pending.append((group, under))
            if others:
                parent.below.append(self._with_subtrees(others))
        return top.below

    def _under(self, jobs: list[int]) -> list[int]:
        return [child for job in jobs for child in self._children.get(job, ())]

    def _by_kind(self, jobs: list[int]) -> list[list[int]]:
        if self._fits or len(jobs) == 1:
            return [[job] for job in jobs]
        groups: dict[Hashable, list[int]] = {}
        for job in jobs:
            key = ("apart", job) if job in self._apart else self._kind[job]
            groups.setdefault(key, []).append(job)
        split: list[list[int]] = []
        for group in groups.values():
            few_failed = len(group) <= _MOST_FAILURES_APART and self._has_failed(group[0])
            split += [[job] for job in group] if few_failed else [group]
        return split

    def _has_failed(self, job: int) -> bool:
        return self._jobs[job].last_finish == "failed"

    def _skip_chain(self, jobs: list[int]) -> tuple[list[list[int]], list[list[int]]]:
        """The levels of a long chain that starts with these jobs, and the kinds that follow it."""
        levels = [self._by_kind(jobs)]
        while not self._fits and len(levels[-1]) == 1 and (under := self._under(levels[-1][0])):
            levels.append(self._by_kind(under))
        if len(levels) <= _LONGEST_UNFOLDED_CHAIN:
            return [], levels[0]
        return [level[0] for level in levels[:-1]], levels[-1]

    def _choose(self, groups: list[list[int]], room: int) -> tuple[list[list[int]], list[int]]:
        """The groups that get a row each, and the jobs that are left to share one."""
        if self._fits:
            return groups, []
        ranked = sorted(groups, key=self._dullness)
        count = len(ranked) if len(ranked) <= _MOST_KINDS_OF_SIBLING else _MOST_KINDS_OF_SIBLING - 1
        while count and self._rows_for(ranked[:count], ranked[count : count + 1]) > room:
            count -= 1
        by_name: dict[str, list[list[int]]] = {}
        for group in sorted(ranked[:count]):
            by_name.setdefault(stem(self._jobs[group[0]].name), []).append(group)
        shown = [group for alike in by_name.values() for group in alike]
        return shown, [job for group in ranked[count:] for job in group]

    def _dullness(self, group: list[int]) -> tuple[bool, bool, bool, int]:
        """A sort key that puts failures first, then other trouble, then the largest groups."""
        job = group[0]
        notable = job in self._apart or self._setbacks[job]
        return not self._has_failed(job), not self._history.troubled[job], not notable, -len(group)

    def _rows_for(self, groups: list[list[int]], others: Collection[object]) -> int:
        """Counts a row for each group, one for its children, and one for all the others."""
        with_children = [group for group in groups if any(map(self._children.get, group))]
        return len(groups) + len(with_children) + (1 if others else 0)

    def _group(self, jobs: list[int], extra: str = "") -> Group:
        rows = [self._jobs[job] for job in jobs]
        policies = {row.policy for row in rows}
        policy = policies.pop() if len(policies) == 1 else "mixed"
        if len(jobs) == 1:
            return Group(jobs, label(rows[0]), policy)
        name = shared_name({row.name for row in rows})
        text = f"{name} \N{MULTIPLICATION SIGN}{len(jobs):,}{extra}"
        return Group(jobs, text, policy, self._count_setbacks(jobs))

    def _count_setbacks(self, jobs: list[int]) -> Counter[str]:
        had = filter(None, map(self._setbacks.__getitem__, jobs))
        return Counter(word for bits in had for word, bit in SETBACKS.items() if bits & bit)

    def _with_subtrees(self, jobs: list[int]) -> Group:
        everything = list(jobs)
        for job in everything:  # grows as it goes
            everything += self._children.get(job, ())
        group = self._group(everything)
        if len(everything) > 1:
            group.label = f"{len(everything):,} more"
        return group
