"""Fits a scenario to a server's whole workload, over the period that its history covers."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import ceil

from flowsim.client.codec import Json
from flowsim.live.events import runs
from flowsim.live.fitting.arrival_fit import (
    fit_arrivals,
    mean_arrivals,
    repeated,
    without_the_first,
    written,
)
from flowsim.live.fitting.behavior_fit import fit_behavior, fit_options, match_of
from flowsim.live.fitting.censoring import Running
from flowsim.live.fitting.linking import Parentage
from flowsim.live.fitting.past_jobs import Kind, PastJob, past_jobs
from flowsim.live.fitting.schedules import FittedScheduler, fit_schedules
from flowsim.live.fitting.shapes import Shapes, descendants, split_by_shape
from flowsim.live.fitting.sources import Source, read_sources
from flowsim.live.fitting.window import Window, date_of
from flowsim.live.fitting.worker_fit import fit_workers
from flowsim.live.live_queues import LiveQueue, LiveQueues
from flowsim.live.live_server import LiveServer
from flowsim.live.reader import JobReader
from flowsim.live.replay import global_limits, prefix_option
from flowsim.live.translation import Assumptions
from flowsim.support.errors import InputError
from flowsim.support.times import readable, start_text

_ENOUGH_FLOWS = 200
_LIFETIMES_TO_SETTLE = 10
# Traffic counts as steady if its arrivals span this share of the history.
_STEADY = 0.75
_MOST_JOBS = 50_000  # the most jobs that a lengthened model may have
_WHAT_TO_KEEP = (
    "To have more, watch the server with --watch 10m, keep finished jobs with removeOnComplete:"
    " {age: 86400} and the same for removeOnFail, or raise the queues' streams.events.maxLen."
)


def read_model(
    server: LiveServer, prefix: str | None, window: Window, watch: int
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
    return WorkloadModel(reader, read_sources(reader, chosen, window, watch), window)


class WorkloadModel:
    """The fitted `scenario`, and the observed flows that it was fitted to.

    The period starts at `start`. Flows arrive for `span`, and are followed until `now`.
    """

    def __init__(self, reader: JobReader, sources: Sequence[Source], window: Window) -> None:
        self.assumed = Assumptions()
        self.sources = {source.queue: source for source in sources}
        self.now = reader.server.now()
        self.end = window.until or self.now
        self.by_queue = {source.queue: past_jobs(source, self.assumed) for source in sources}
        self._by_kind: dict[Kind, list[PastJob]] = defaultdict(list)
        for jobs in self.by_queue.values():
            for job in jobs:
                self._by_kind[job.kind].append(job)
        self._covered = {kind: self._covered_from(kind) for kind in self._by_kind}
        self._links = Parentage(
            reader, [j for js in self.by_queue.values() for j in js], self.assumed
        )
        # The roots of each kind, from the time since which none of them has been removed.
        self.roots: dict[Kind, list[PastJob]] = defaultdict(list)
        for root in self._links.roots():
            if self._covered[root.kind] <= root.added <= self.end:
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
        self.slots: dict[LiveQueue, int] = {}  # the total concurrency of each queue's workers
        self._schedules: list[FittedScheduler] = []
        self._unscheduled = self._scenario()
        self.scenario = self._with(self._unscheduled["arrivals"], self.start)
        self._note_what_was_not_read()

    def lengthened(self) -> Json:
        """The scenario, with its arrivals repeated if jobs outlast the history.

        Such jobs fill their slots only gradually, so a short run would need too few workers.
        """
        running = (job.running_since for jobs in self._by_kind.values() for job in jobs)
        ages = [self.now - since for since in running if since and since < self.start]
        commonest = max(self.roots, key=lambda kind: len(self.roots[kind]))
        # One such job alone may well be hung, and a single burst is no pattern to repeat.
        if len(ages) < 2 or self.span < _STEADY * (self.end - self._covered[commonest]):
            return self.scenario
        jobs = sum(job.added >= self.start for jobs in self._by_kind.values() for job in jobs)
        times = min(ceil(_LIFETIMES_TO_SETTLE * max(ages) / self.span), _MOST_JOBS // max(jobs, 1))
        if times < 2:
            return self.scenario
        self.assumed.note(f"The traffic repeats {times:,} times, since some jobs outlast it")
        streams = self.scenario["arrivals"].items()
        arrivals = {name: repeated(stream, self.span, times) for name, stream in streams}
        return self._with(arrivals, self.start, longer_by=(times - 1) * self.span)

    def shortened(self, skipped: int) -> Json:
        """The scenario without the first part of its period."""
        streams = self.scenario["arrivals"].items()
        arrivals = {name: without_the_first(skipped, stream) for name, stream in streams}
        return self._with(arrivals, self.start + skipped)

    def _with(self, arrivals: Json, start: int, longer_by: int = 0) -> Json:
        """The scenario with these streams, and with the schedulers of a run from `start`."""
        scenario: Json = self._unscheduled | {"arrivals": arrivals}
        upserts = [call for each in self._schedules if (call := each.upsert(start, longer_by))]
        if not upserts:
            return scenario
        return {"start": start_text(start), **scenario, "actions": scenario["actions"] + upserts}

    def _note_what_was_not_read(self) -> None:
        for queue, source in self.sources.items():
            if source.missed_events:
                self.assumed.note(
                    f"Queue {queue.title!r} outran the watch, so only its last events count"
                )
            if source.read_to:
                self.assumed.note(
                    f"No job of the window in {queue.title!r} finished more than"
                    f" {readable(source.read_to - self.end)} after it"
                )
        if self.end < self.now:
            self.assumed.note("The workers and global limits of the window were those of now")

    def title(self) -> str:
        flows = sum(map(len, self.roots.values()))
        title = (
            f"A model of {readable(self.span)} of traffic from {date_of(self.start)}, which is"
            f" the period that the history covers. It is fitted to {flows:,} flows."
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
        source, jobs = self.sources[kind.queue], self._by_kind[kind]
        start = self.now if source.events_from is None else source.events_from
        if any(job.live and job.live.state == "completed" for job in jobs):
            return min(start, source.kept_from["completed"])
        return start

    def _with_all_failures(self, jobs: list[PastJob]) -> list[PastJob]:
        """The jobs from the period in which `removeOnFail` has left a trace of every failure."""
        source = self.sources[jobs[0].kind.queue]
        if not any(job.live.json("opts").get("removeOnFail") for job in jobs[-20:] if job.live):
            return jobs
        start = source.kept_from.get("failed", self.now)
        return [job for job in jobs if job.position is not None or job.added >= start] or jobs

    def _older_roots(self, kind: Kind) -> list[tuple[int, float]]:
        """Estimates this kind's roots among the jobs that were only counted, as (time, count)."""
        source = self.sources[kind.queue]
        if not source.older or self._covered[kind] > source.kept_from["completed"]:
            return []
        start = self._covered[kind]
        completed = sum(
            job.added >= start and job.live is not None and job.live.state == "completed"
            for job in self.by_queue[kind.queue]
        )
        self.assumed.note(f"The older jobs of {kind.queue.title!r} have the same mix as the newest")
        share = len(self.roots[kind]) / max(completed, 1)
        return [(time, count * share) for time, count in source.older if time < start]

    def _scenario(self) -> Json:
        known = {
            kind: [job for job in jobs if self._covered[kind] <= job.added <= self.end] or jobs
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
            if self.roots[kind][0].is_scheduled:
                self._add_schedulers(kind, shapes)
                continue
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
        nameless = {queue: self._nameless_runs(queue) for queue in self.sources}
        for kind in shapes.kinds:
            jobs, running = known[kind], self._running(kind, known[kind])
            evidence = jobs, self._with_all_failures(jobs), running, nameless[kind.queue]
            behavior = fit_behavior(*evidence, options[kind], self.assumed)
            added = {"addChildren": shapes.added_by[kind]} if kind in shapes.added_by else {}
            scenario["behaviors"].append(behavior | added)
        modelled = list(shapes.kinds)
        for kind in (kind for kind in known if kind not in shapes.kinds):
            if self._add_long_jobs(scenario, kind):
                modelled.append(kind)
            elif count := sum(job.added <= self.end for job in known[kind]):
                self.assumed["A job that is in no flow of the period is left out"] += count
        for queue in dict.fromkeys(kind.queue for kind in modelled):
            workers = fit_workers(self.sources[queue], self.by_queue[queue], self.assumed)
            if workers:
                scenario["workers"].append(workers)
                self.slots[queue] = workers["count"] * workers["opts"]["concurrency"]
            scenario["actions"] += global_limits(queue)
        self.assumed.note("Durations and failures do not depend on the load, or on each other")
        return scenario

    def _add_schedulers(self, kind: Kind, shapes: Shapes) -> None:
        tree = shapes.tree(self._whole(kind))
        if "children" in tree:  # a scheduler adds one job, so that job must have added the rest
            shapes.added_by.setdefault(kind, tree["children"])
        is_older = self._covered[kind] > self.start
        opts = tree.get("opts", {})
        self._schedules += fit_schedules(self.roots[kind], opts, is_older, self.assumed)

    def _running(self, kind: Kind, known: Sequence[PastJob]) -> Running:
        """The unfinished attempts among a kind's known jobs, and those from before its history."""
        now, covered = kind.queue.seen.time, self._covered[kind]
        starts = (job.running_since for job in known if job.added >= covered)
        ages = [max(now - start, 0) for start in starts if start]
        older = sum(0 < (job.running_since or 0) < covered for job in self._by_kind[kind])
        return Running(ages, older, max(self.end - covered, 1))

    def _nameless_runs(self, queue: LiveQueue) -> list[int]:
        """The durations of the runs of jobs whose `added` events have been trimmed."""
        named = {job.id for job in self.by_queue[queue] if job.position is not None}
        every = runs(self.sources[queue].events)
        return [run.end.time - run.start for run in every if run.job not in named]

    def _add_long_jobs(self, scenario: Json, kind: Kind) -> bool:
        """Models a kind of job that is known only by attempts which began before the period.

        On average an attempt is found half way through, and Little's law then gives the rate.
        """
        jobs = [job for job in self._by_kind[kind] if 0 < (job.running_since or 0) < self.start]
        if not jobs:
            return False
        duration = 2 * sum(self.now - (job.running_since or 0) for job in jobs) // len(jobs)
        if jobs[0].is_scheduled:
            repeat, end = {"every": max(duration // len(jobs), 1)}, self.start + self.span
            self._schedules.append(FittedScheduler(kind, kind.name, repeat, {}, self.start, end))
        else:
            name, rate = f"{kind.queue.title}/{kind.name}", f"{len(jobs)}/{written(duration)}"
            scenario["arrivals"][name] = {"rate": rate, "for": written(self.span)}
            node = {"name": kind.name, "queueName": kind.queue.name, **prefix_option(kind.queue)}
            scenario["flows"].append({**node, "arrivals": name})
        scenario["behaviors"].append({"match": match_of(kind), "duration": duration})
        note = "A job that was seen only while still running takes twice as long as it has so far"
        self.assumed.note(note, repr(kind.name))
        return True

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
        """The roots of this kind whose whole tree is known, or else the most complete ones."""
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
