"""The trees that the jobs of a record form through their parents."""

from collections.abc import Collection

from flowsim.record.format import Record


class Forest:
    """Each job's children, depth and root. `top_down` lists every parent before its children."""

    def __init__(self, record: Record) -> None:
        count = len(record.jobs)
        self.roots: list[int] = []
        self.children: dict[int, list[int]] = {}
        for index, job in enumerate(record.jobs):
            if job.parent is None:
                self.roots.append(index)
            else:
                self.children.setdefault(job.parent, []).append(index)
        self.depth = [-1] * count
        self.root = [0] * count
        self.top_down: list[int] = []
        for root in self.roots:
            self._descend(root)
        # BullMQ lets a job be added again under its own descendant, which makes a cycle.
        # Its first job is taken as a root.
        for index in range(count):
            if self.depth[index] < 0:
                self.roots.append(index)
                self._descend(index)

    def restricted_to(self, jobs: Collection[int]) -> tuple[list[int], dict[int, list[int]]]:
        """The roots and children among some jobs. One whose parent is left out is a root."""
        chosen = set(jobs)
        children = {
            job: below
            for job in chosen & self.children.keys()
            if (below := [child for child in self.children[job] if child in chosen])
        }
        return sorted(chosen.difference(*children.values())), children

    def with_descendants(self, job: int) -> list[int]:
        jobs = [job]
        for each in jobs:  # grows as it goes
            jobs += self.children.get(each, ())
        return jobs

    def _descend(self, root: int) -> None:
        self.depth[root], self.root[root] = 0, root
        reached = [root]
        for index in reached:  # grows as it goes
            if index in self.children:
                below = self.children[index] = [
                    c for c in self.children[index] if self.depth[c] < 0
                ]
                for child in below:
                    self.depth[child], self.root[child] = self.depth[index] + 1, root
                reached += below
        self.top_down += reached
