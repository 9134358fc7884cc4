"""Folds like siblings, long chains and whatever is left over, until a tree fits in a picture."""

import re
from collections import deque
from dataclasses import dataclass, field
from os.path import commonprefix
from string import digits

from flowsim.markup import clipped, printable
from flowsim.results.history import History, label

_MOST_KINDS_OF_SIBLING = 8
_LONGEST_UNFOLDED_CHAIN = 9


@dataclass
class Group:
    """A row of a picture: one job, or several that are drawn as one."""

    jobs: list[int]
    label: str
    policy: str | None = None
    depth: int = 0
    below: "list[Group]" = field(default_factory=list)


def fold(history: History, most_rows: int) -> list[Group]:
    """Rows from top to bottom, which hold each job once."""
    top = _Folder(history, most_rows).tree()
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
    return re.sub(r"\d+", "#", name)


class _Folder:
    def __init__(self, history: History, most_rows: int) -> None:
        self._history = history
        self._jobs = history.jobs
        self._children = history.forest.children
        self._rows_left = most_rows
        self._fits = len(self._jobs) <= most_rows

    def tree(self) -> list[Group]:
        top = Group([], "")
        # Each group waiting here has a row set aside for all that is below it.
        pending = deque([(top, self._history.forest.roots)])
        self._rows_left -= 1
        while pending:
            parent, jobs = pending.popleft()
            self._rows_left += 1
            skipped, kinds = (
                self._skip_chain(jobs) if parent is not top else ([], self._kinds(jobs))
            )
            kinds, others = self._choose(kinds)
            needed = bool(skipped) + bool(others) + sum(1 + bool(self._under(k)) for k in kinds)
            if needed > self._rows_left and not self._fits:
                parent.below.append(self._with_subtrees(jobs, "below"))
                self._rows_left -= 1
                continue
            self._rows_left -= needed
            if skipped:
                chain = [job for level in skipped for job in level]
                parent.below.append(self._group(chain, f" in {len(skipped):,} levels"))
                parent = parent.below[0]
            for kind in kinds:
                parent.below.append(group := self._group(kind))
                if under := self._under(kind):
                    urgent = self._history.troubled[kind[0]]
                    (pending.appendleft if urgent else pending.append)((group, under))
            if others:
                parent.below.append(self._with_subtrees(others, "others"))
        return top.below

    def _under(self, jobs: list[int]) -> list[int]:
        return [child for job in jobs for child in self._children.get(job, ())]

    def _kinds(self, jobs: list[int]) -> list[list[int]]:
        if self._fits or len(jobs) == 1:
            return [[job] for job in jobs]
        kinds: dict[object, list[int]] = {}
        for index in jobs:
            job = self._jobs[index]
            kind = stem(job.name), job.queue, job.policy, job.state, self._history.troubled[index]
            kinds.setdefault(kind, []).append(index)
        return list(kinds.values())

    def _skip_chain(self, jobs: list[int]) -> tuple[list[list[int]], list[list[int]]]:
        """The levels that merely lead on to one more kind, and the kinds that follow them."""
        levels = [self._kinds(jobs)]
        while not self._fits and len(levels[-1]) == 1 and (under := self._under(levels[-1][0])):
            levels.append(self._kinds(under))
        if len(levels) <= _LONGEST_UNFOLDED_CHAIN:
            return [], levels[0]
        return [kinds[0] for kinds in levels[:-1]], levels[-1]

    def _choose(self, kinds: list[list[int]]) -> tuple[list[list[int]], list[int]]:
        if self._fits or len(kinds) <= _MOST_KINDS_OF_SIBLING:
            return kinds, []
        ranked = sorted(kinds, key=lambda kind: (not self._history.troubled[kind[0]], -len(kind)))
        shown, rest = ranked[: _MOST_KINDS_OF_SIBLING - 1], ranked[_MOST_KINDS_OF_SIBLING - 1 :]
        return sorted(shown), [job for kind in rest for job in kind]

    def _group(self, jobs: list[int], extra: str = "") -> Group:
        rows = [self._jobs[job] for job in jobs]
        policies = {row.policy for row in rows}
        policy = policies.pop() if len(policies) == 1 else "mixed"
        if len(jobs) == 1:
            return Group(jobs, label(rows[0]), policy)
        names = {row.name for row in rows}
        shared = commonprefix(sorted(names))  # noqa: RUF071 (names, not paths)
        name = (
            clipped(shared, 32) if len(names) == 1 else f"{printable(shared[:24].rstrip(digits))}*"
        )
        return Group(jobs, f"{name} \N{MULTIPLICATION SIGN}{len(jobs):,}{extra}", policy)

    def _with_subtrees(self, jobs: list[int], word: str) -> Group:
        everything = list(jobs)
        for job in everything:  # grows as it goes
            everything += self._children.get(job, ())
        group = self._group(everything)
        if len(everything) > 1:
            group.label = f"{len(everything):,} {word}"
        return group
