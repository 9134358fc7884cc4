"""Makes a scenario that brings one live flow to the states that were seen.

Redis does not know the workers, or what else kept them busy. So each queue gets one worker, with as
many slots as were seen in use. Jobs that had not started are held back by a delay until all else
has happened. That time in the replay, called the moment, stands for the time of capture.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

from flowsim.client.codec import Json
from flowsim.client.connection import DEFAULT_PREFIX
from flowsim.live.events import most_at_once
from flowsim.live.health import Health
from flowsim.live.live_queues import LiveQueue
from flowsim.live.reader import LiveJob, by_queue, is_lost
from flowsim.live.translation import Assumptions, Translator, has_run, run_time
from flowsim.record.format import ENDED, Record
from flowsim.results.history import READY
from flowsim.scenario.running import run
from flowsim.support.globs import literally
from flowsim.support.times import YEAR, readable

_MOST_JOBS_TO_NAME = 200
_ADDED_LATER = 1000  # a child stamped this many ms after its parent was not added with it
_NEVER = 50 * YEAR
_NO_LIMIT = 1_000_000


class FlowReplay:
    def __init__(
        self, jobs: Sequence[LiveJob], health: Mapping[LiveQueue, Health], now: int | None
    ) -> None:
        """With the time of capture, `now`, each active job runs for as long as it really has."""
        self.assumed = Assumptions()
        self.moment = 0
        self._health, self._now = health, now
        self._jobs = [jobs[0]]
        self._order()
        self._by_queue = by_queue(self._jobs)
        self._translator = Translator(self._jobs, self.assumed)
        self.ids, self.match = self._translator.ids, self._translator.match
        self._behaviors = {job: self._translator.behavior(job) for job in self._jobs}
        self._slots = {queue: max(_most_at_once(its), 1) for queue, its in self._by_queue.items()}
        self._is_held = {queue: any(map(has_run, its)) for queue, its in self._by_queue.items()}
        self.scenario, self.differing = self._fit()
        self.scenario["expect"] = self._expect()

    def _order(self) -> None:
        """Lists the jobs level by level, with siblings in the order in which they started."""
        for job in self._jobs:  # grows as it goes
            job.children.sort(
                key=lambda child: (
                    not has_run(child),
                    child.state == "active",
                    child.number("processedOn"),
                    child.number("timestamp"),
                    child.id,
                )
            )
            self._jobs += job.children
            added = job.number("timestamp")
            if late := sum(c.number("timestamp") > added + _ADDED_LATER for c in job.children):
                self.assumed["A child that was added later is added with its parent"] += late
        if "parentKey" in self._jobs[0].fields:
            self.assumed.note("The root had a parent, which is gone and is left out")

    def _fit(self) -> tuple[Json, list[LiveJob]]:
        """Returns the scenario, and the jobs that it leaves in another state than was seen.

        It first runs a draft to learn how long the finished work takes, which gives the moment.
        """
        # BullMQ failed these jobs for completing while children were pending. Their behaviors
        # fail only if the draft shows that BullMQ does not do the same in the replay.
        refused = {
            job: {key: self._behaviors[job].pop(key) for key in ("fail", "failAttempts")}
            for job in self._jobs
            if job.state == "failed"
            and "pending dependencies" in job.fields.get("failedReason", "")
        }
        draft = self._draft()
        if any(self._is_wrong(job, draft) for job in self._jobs if has_run(job)):
            for job in refused:
                self._behaviors[job] |= refused[job] if self._is_wrong(job, draft) else {}
            # Try again with a spare slot in each queue, since active jobs may have taken them all.
            for queue, jobs in self._by_queue.items():
                active = sum(job.state == "active" for job in jobs)
                self._slots[queue] = max(self._slots[queue], active + 1)
            draft = self._draft()
        self.moment = max([draft.moment, *self._moments_at_real_ages(draft)])
        scenario = self._scenario(self.moment)
        is_over = all(job.state in ENDED for job in self._jobs)
        final = draft if is_over else _Rehearsal(scenario)
        return scenario, [job for job in self._jobs if self._is_wrong(job, final)]

    def _moments_at_real_ages(self, draft: "_Rehearsal") -> list[int]:
        """When, in the replay, each active job has run for as long as it really has."""
        if self._now is None:
            return []
        active = [j for j in self._jobs if j.state == "active" and "processedOn" in j.fields]
        starts = {job: draft.last_starts.get(job.queue.base + self.ids[job], 0) for job in active}
        return [start + self._now - job.number("processedOn") for job, start in starts.items()]

    def _draft(self) -> "_Rehearsal":
        return _Rehearsal(self._scenario(None))

    def _is_wrong(self, job: LiveJob, played: "_Rehearsal") -> bool:
        return played.states[job.queue.base + self.ids[job]] != job.state

    def _scenario(self, moment: int | None) -> Json:
        """Builds the scenario. With no `moment` it is a draft, in which open jobs never move on."""
        later = _NEVER if moment is None else moment + 2
        nodes: dict[LiveJob, Json] = {}
        behaviors = []
        for job in reversed(self._jobs):
            is_held = job.state == "delayed" or (job.state in READY and self._is_held[job.queue])
            children = [nodes[child] for child in job.children]
            nodes[job] = self._translator.node(job, children, later if is_held else None)
            behavior = self._behaviors[job]
            if job.state == "active":
                behavior = {**behavior, "duration": max(behavior["duration"], later)}
            if behavior.keys() - {"match", "duration"} or (
                behavior["duration"] != self._translator.typical.get(job.queue, 0)
            ):
                behaviors.append(behavior)
        behaviors.reverse()
        for queue, duration in self._translator.typical.items():
            behaviors.append({"match": {"queueName": literally(queue.name)}, "duration": duration})
        scenario: Json = {"flows": [nodes[self._jobs[0]]], "workers": [], "behaviors": behaviors}
        scenario["actions"] = [
            {"call": "evict", "args": [self.ids[job], job.queue.name]}
            for job in filter(is_lost, self._jobs)
        ]
        are_running = [self._serve(scenario, queue, moment) for queue in self._by_queue]
        if moment is None:
            scenario["until"] = _NEVER - 1
        elif any(are_running):
            scenario["until"] = moment
            self.assumed.note("The flow was still running; without `until`, its open jobs succeed")
        return scenario

    def _serve(self, scenario: Json, queue: LiveQueue, moment: int | None) -> bool:
        """Add a queue's worker and actions. Returns whether the queue had more to do."""
        jobs, actions = self._by_queue[queue], scenario["actions"]
        note = self.assumed.note if moment is not None else lambda _sentence: None
        target = {"queue": queue.name} | prefix_option(queue)
        states = {job.state for job in jobs}
        health = self._health[queue]
        is_live = health.trouble in (None, "paused", "no free slot")
        is_paused, has_ready = health.look.is_paused, bool(states.intersection(READY))
        actions += global_limits(queue)
        if moment is not None and health.is_rate_limited:
            actions += ({"at": moment, **target, **call} for call in self._spent_limit(health))
        if has_ready and not (self._is_held[queue] or is_live or is_paused):
            note(f"Queue {queue.name!r} has no worker, since none takes its jobs")
            return False
        note(f"Queue {queue.name!r} has one worker, with concurrency {self._slots[queue]:,}")
        name = f"{queue.title}-worker"
        opts = {"concurrency": self._slots[queue]} | prefix_option(queue)
        scenario["workers"].append({"queueName": queue.name, "name": name, "opts": opts})
        stop_at = moment if self._is_held[queue] else 0
        if stop_at is None:
            return False
        if is_paused:
            actions.append({"at": stop_at, **target, "call": "pause"})
        has_work = "active" in states or (has_ready and not is_paused)
        if has_work and not is_live:
            note(f"The worker on {queue.name!r} is gone, since none takes or holds its jobs")
            actions.append({"at": stop_at, "worker": name, "call": "crash"})
        elif has_ready and not is_paused:
            actions.append({"at": stop_at, "worker": name, "call": "pause"})
            if moment is not None:
                actions.append({"at": moment + 1, "worker": name, "call": "resume"})
        if has_ready and self._is_held[queue]:
            note("A job that was waiting has a `delay` to hold it back, and is then promoted")
            actions += ({"at": stop_at, **call} for call in self._promotions(jobs, target))
        return "delayed" in states or (is_live and has_work)

    def _spent_limit(self, health: Health) -> list[Json]:
        """Calls that hold a queue for the rest of its rate limiter's window."""
        look, hold = health.look, {"call": "rateLimit", "args": [health.look.limiter_ttl]}
        if "max" in look.meta:
            return [hold]
        # Queue.rateLimit sets the count to a huge number, which says nothing of the limit.
        most, window = min(look.limiter_count, _NO_LIMIT), health.limiter_window
        self.assumed.note(
            f"The workers on {health.queue.name!r} have a limit of {most:,} in {readable(window)}"
        )
        return [{"call": "setGlobalRateLimit", "args": [most, window]}, hold]

    def _promotions(self, jobs: Sequence[LiveJob], target: Json) -> list[Json]:
        # promoteJobs takes every delayed job, and ignores priorities.
        if all(job.state not in ("delayed", "prioritized") for job in jobs):
            return [{**target, "call": "promoteJobs"}]
        ready = (self.ids[job] for job in jobs if job.state in READY)
        return [{"job": job_id, "queue": target["queue"], "call": "promote"} for job_id in ready]

    def _expect(self) -> Json:
        counts = Counter(job.state for job in self._jobs)
        states: dict[str, set[str]] = {}
        for job in self._jobs:
            states.setdefault(self.ids[job], set()).add(job.state)
        named = {job_id: each.pop() for job_id, each in states.items() if len(each) == 1}
        if len(named) > _MOST_JOBS_TO_NAME:
            rarest = sorted(named, key=lambda job_id: counts[named[job_id]])[:_MOST_JOBS_TO_NAME]
            named = {job_id: named[job_id] for job_id in rarest}
        return {"counts": dict(counts), "jobs": named}


class _Rehearsal:
    """What a run of a scenario came to: each job's state and last start, and the end."""

    def __init__(self, scenario: Json) -> None:
        record: Record = run(scenario, progress=False).record
        keys = [f"{job.queue_key}:{job.id}" for job in record.jobs]
        self.states = {key: job.state for key, job in zip(keys, record.jobs, strict=True)}
        self.moment = record.transitions[-1][0] + 1
        self.last_starts = {keys[r[1]]: r[0] for r in record.transitions if r[3] == "active"}


def prefix_option(queue: LiveQueue) -> Json:
    return {} if queue.prefix == DEFAULT_PREFIX else {"prefix": queue.prefix}


def global_limits(queue: LiveQueue) -> list[Json]:
    """The actions that set the limits which are kept in a queue's `meta`."""
    target, setting = {"queue": queue.name} | prefix_option(queue), queue.seen.setting
    calls = {
        "setGlobalConcurrency": [setting("concurrency")],
        "setGlobalRateLimit": [setting("max"), setting("duration")],
    }
    return [{**target, "call": c, "args": args} for c, args in calls.items() if None not in args]


def _most_at_once(jobs: Sequence[LiveJob]) -> int:
    spans = [(j.number("processedOn"), j.number("finishedOn")) for j in jobs if run_time(j)]
    never = 2**63
    return most_at_once(
        spans + [(j.number("processedOn"), never) for j in jobs if j.state == "active"]
    )
