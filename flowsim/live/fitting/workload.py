"""Fits a scenario to a server's whole workload, over the period that its history covers."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from math import ceil

from flowsim.client.codec import Json
from flowsim.live.fitting.arrival_fit import fit_arrivals, mean_arrivals
from flowsim.live.fitting.behavior_fit import fit_behavior, fit_options
from flowsim.live.fitting.linking import Parentage
from flowsim.live.fitting.past_jobs import Kind, PastJob, past_jobs
from flowsim.live.fitting.shapes import Shapes, descendants, split_by_shape
from flowsim.live.fitting.sources import Source, read_sources
from flowsim.live.fitting.worker_fit import fit_workers
from flowsim.live.live_queues import LiveQueues
from flowsim.live.live_server import LiveServer
from flowsim.live.reader import JobReader
from flowsim.live.replay import global_limits
from flowsim.live.translation import Assumptions
from flowsim.support.errors import InputError
from flowsim.support.times import readable

_ENOUGH_FLOWS = 200
_WHAT_TO_KEEP = (
    "To have more, watch the server with --watch 10m, keep finished jobs with removeOnComplete:"
    " {age: 86400} and the same for removeOnFail, or raise the queues' streams.events.maxLen."
)


def read_model(
    server: LiveServer, prefix: str | None, since: int | None, watch: int
) -> "WorkloadModel":
    queues = LiveQueues(server)
    chosen = [queue for queue in queues.found if prefix in (None, queue.prefix)]
    if not chosen:
        prefixes = ", ".join(map(repr, sorted({queue.prefix for queue in queues.found})))
        which = (
            f" with the prefix {prefix!r}. It has {prefixes}"
            if prefixes
            else ". Check the URL's database"
        )
        raise InputError(f"{server.label} has no queue{which}.")
    reader = JobReader(server, queues)
    start = 0 if since is None else max(server.now() - since, 0)
    return WorkloadModel(reader, read_sources(reader, chosen, start, watch))


class WorkloadModel:
    """The fitted `scenario`, and the observed flows that it was fitted to."""

    def __init__(self, reader: JobReader, sources: Sequence[Source]) -> None:
        self.assumed = Assumptions()
        self._sources = {source.queue: source for source in sources}
        self._now = reader.server.now()
        self._by_queue = {source.queue: past_jobs(source, self.assumed) for source in sources}
        self._by_kind: dict[Kind, list[PastJob]] = defaultdict(list)
        for jobs in self._by_queue.values():
            for job in jobs:
                self._by_kind[job.kind].append(job)
        self._covered = {kind: self._covered_from(kind) for kind in self._by_kind}
        self._links = Parentage(
            reader, [j for js in self._by_queue.values() for j in js], self.assumed
        )
        # The roots of each kind, over the period in which none is missing.
        self.roots: dict[Kind, list[PastJob]] = defaultdict(list)
        for root in self._links.roots():
            if self._covered[root.kind] <= root.added <= self._now:
                self.roots[root.kind].append(root)
        if not self.roots:
            raise InputError(
                f"{reader.server.label} has no trace of a flow in that period. {_WHAT_TO_KEEP}"
            )
        self._older = {kind: self._older_roots(kind) for kind in self.roots}
        last = max(roots[-1].added for roots in self.roots.values())
        self.start = self._start(last)
        self.span = max(ceil((last - self.start) / 1000), 1) * 1000
        self.roots = {k: roots for k, roots in self.roots.items() if roots[-1].added >= self.start}
        self._whole_flows = 0
        self.scenario = self._scenario()

    def title(self) -> str:
        flows = sum(map(len, self.roots.values()))
        start = datetime.fromtimestamp(self.start / 1000, UTC)
        title = (
            f"A model of {readable(self.span)} of traffic from {start:%F %T} UTC, which is the"
            f" period that the history covers. It is fitted to {flows:,} flows."
        )
        if self._whole_flows < _ENOUGH_FLOWS:
            title += (
                f"\nA good fit takes a few hundred whole flows, and this has {self._whole_flows:,}."
                f" {_WHAT_TO_KEEP}"
            )
        return title

    def _first_arrival(self, kind: Kind) -> int:
        return self._older[kind][0][0] if self._older[kind] else self.roots[kind][0].added

    def _known_from(self, kind: Kind) -> int:
        return self._older[kind][0][0] if self._older[kind] else self._covered[kind]

    def _start(self, end: int) -> int:
        """Chooses when the modelled period starts.

        A quiet queue's history may go back months, and a busy one's minutes. The period is the
        longest in which fewer flows have to be extrapolated than were seen.
        """
        seen = {k: len(rs) + sum(n for _, n in self._older[k]) for k, rs in self.roots.items()}

        def guessed(start: int) -> float:
            known = ((self._known_from(kind), count) for kind, count in seen.items())
            return sum(n * max(since - start, 0) / max(end - since, 1000) for since, n in known)

        starts = sorted(map(self._first_arrival, self.roots))
        return next(start for start in starts if guessed(start) <= sum(seen.values()))

    def _covered_from(self, kind: Kind) -> int:
        """Since when every job of this kind is known. Retention removes the oldest first."""
        source, jobs = self._sources[kind.queue], self._by_kind[kind]
        start = self._now if source.events_from is None else source.events_from
        if any(job.live and job.live.state == "completed" for job in jobs):
            return min(start, source.kept_from["completed"])
        return start

    def _with_all_failures(self, jobs: list[PastJob]) -> list[PastJob]:
        """The jobs from the period in which `removeOnFail` has left a trace of every failure."""
        source = self._sources[jobs[0].kind.queue]
        if not any(job.live.json("opts").get("removeOnFail") for job in jobs[-20:] if job.live):
            return jobs
        start = source.kept_from.get("failed", self._now)
        return [job for job in jobs if job.position is not None or job.added >= start] or jobs

    def _older_roots(self, kind: Kind) -> list[tuple[int, float]]:
        """Times and counts of this kind's roots among the jobs that were counted but not read."""
        source = self._sources[kind.queue]
        if not source.older or self._covered[kind] > source.kept_from["completed"]:
            return []
        start = self._covered[kind]
        completed = sum(
            job.added >= start and job.live is not None and job.live.state == "completed"
            for job in self._by_queue[kind.queue]
        )
        self.assumed.note(f"The older jobs of {kind.queue.title!r} have the same mix as the newest")
        share = len(self.roots[kind]) / max(completed, 1)
        return [(time, count * share) for time, count in source.older if time < start]

    def _scenario(self) -> Json:
        known = {
            kind: [job for job in jobs if job.added >= self._covered[kind]] or jobs
            for kind, jobs in self._by_kind.items()
        }
        options = {kind: fit_options(jobs, self.assumed) for kind, jobs in known.items()}
        shapes = Shapes(options, self.assumed)
        scenario: Json = {
            "arrivals": {},
            "flows": [],
            "workers": [],
            "behaviors": [],
            "actions": [],
        }
        names = Counter(kind.name for kind in self.roots)
        for kind in sorted(self.roots, key=lambda kind: -len(self.roots[kind])):
            stream = (
                kind.name
                if kind.name and names[kind.name] == 1
                else f"{kind.queue.title}/{kind.name}"
            )
            scenario["arrivals"][stream] = self._arrivals(kind)
            groups = split_by_shape(whole := self._whole(kind))
            for group in groups:
                weight = {"weight": round(len(group) / len(whole), 4)} if len(groups) > 1 else {}
                tree = shapes.tree(group)
                children = {"children": tree.pop("children")} if "children" in tree else {}
                scenario["flows"].append({**tree, "arrivals": stream, **weight, **children})
        for kind in shapes.kinds:
            behavior = fit_behavior(
                known[kind], self._with_all_failures(known[kind]), options[kind], self.assumed
            )
            added = {"addChildren": shapes.added_by[kind]} if kind in shapes.added_by else {}
            scenario["behaviors"].append(behavior | added)
        for queue in dict.fromkeys(kind.queue for kind in shapes.kinds):
            workers = fit_workers(self._sources[queue], self._by_queue[queue], self.assumed)
            scenario["workers"] += [workers] if workers else []
            scenario["actions"] += global_limits(queue)
            if self._sources[queue].missed_events:
                self.assumed.note(
                    f"Queue {queue.title!r} outran the watch, so only its last events count"
                )
        for kind in known.keys() - shapes.kinds.keys():
            self.assumed["A job that is in no flow of the period is left out"] += len(known[kind])
        self.assumed.note("Durations and failures do not depend on the load, or on each other")
        return scenario

    def _arrivals(self, kind: Kind) -> Json:
        times = [root.added - self.start for root in self.roots[kind]]
        if times[0] < 0 and sum(time >= 0 for time in times) < _ENOUGH_FLOWS:
            self.assumed.note("A rare flow has its mean rate over a longer time", repr(kind.name))
            return mean_arrivals(times, self.span)
        older = [(time - self.start, n) for time, n in self._older[kind] if time >= self.start]
        covered = min(self._known_from(kind) - self.start, self.span - 1000)
        if covered < 0.02 * self.span:
            covered = 0
        else:
            self.assumed.note(
                f"{kind.name!r} is known only for the last {readable(self.span - covered)}, and has"
                " the mean rate of that time before it"
            )
        return fit_arrivals([time for time in times if time >= 0], older, covered, self.span)

    def _whole(self, kind: Kind) -> list[PastJob]:
        """The roots of this kind whose whole tree is known, or else the best that there are."""
        trees = {root: descendants(root) for root in self.roots[kind]}
        kinds = {job.kind for jobs in trees.values() for job in jobs}
        start = max(self._covered[each] for each in kinds)
        parent_kinds = {job.kind for jobs in trees.values() for job in jobs if job.is_parent}

        def is_whole(root: PastJob) -> bool:
            parents = [job for job in trees[root] if job.kind in parent_kinds]
            if parents and all(job in self._links.listed for job in parents):
                return True
            # An open flow may have children that are yet to be added or were not read.
            return root.added >= start and (root.finished is not None or not parents)

        whole = list(filter(is_whole, trees))
        self._whole_flows += len(whole)
        if any(job.is_parent and not job.children for root in whole for job in trees[root]):
            self.assumed.note("A parent whose children were not found has none", repr(kind.name))
        if not whole:
            self.assumed.note(
                "A flow that was never seen whole has the shape of what was seen", repr(kind.name)
            )
        return whole or [root for root in trees if root.added >= start] or list(trees)[-1:]
