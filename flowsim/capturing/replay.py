"""Makes a scenario that comes to the states that were seen.

Redis does not know the workers, or what else kept them busy. So each queue gets one worker with
as many slots as were seen in use, which is stopped once it has made the starts that were seen.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from flowsim.capturing.jobs import Assumptions, Translator, run_time
from flowsim.capturing.reader import LiveJob, LiveQueue
from flowsim.client.codec import Json
from flowsim.client.connection import DEFAULT_PREFIX
from flowsim.record import ENDED, Record
from flowsim.scenario.running import run
from flowsim.times import YEAR

_READY = ("waiting", "prioritized")
_MOST_JOBS_TO_NAME = 200
_ADDED_LATER = 1000  # milliseconds after its parent; one flow's jobs are stamped closer


class Replay:
    def __init__(self, jobs: Sequence[LiveJob], description: str) -> None:
        self.assumed = Assumptions()
        self._jobs = jobs
        self._by_queue: dict[LiveQueue, list[LiveJob]] = {}
        self._translator = Translator(jobs, self.assumed)
        self._behaviors = {job: self._translator.behavior(job) for job in jobs}
        self.scenario: Json = {"description": description, "flows": [self._tree()]}
        self.scenario |= {"workers": [], "behaviors": list(self._behaviors.values()), "actions": []}
        self._later: list[Json] = []  # actions for when the moment of capture is known
        for queue in self._by_queue:
            self._serve(queue)
        self.differing = self._fit()
        self.scenario["expect"] = self._expect()

    def _tree(self) -> Json:
        """Children are in the order in which they started. Queues fill level by level."""
        level_by_level = [self._jobs[0]]
        for job in level_by_level:  # grows as it goes
            job.children.sort(key=self._start_order)
            level_by_level += job.children
            self._by_queue.setdefault(job.queue, []).append(job)
            added = job.number("timestamp")
            if late := sum(c.number("timestamp") > added + _ADDED_LATER for c in job.children):
                self.assumed["A child that was added later is added with its parent"] += late
        if "parentKey" in self._jobs[0].fields:
            self.assumed["The root had a parent, which is gone and is left out"] += 0
        nodes: dict[LiveJob, Json] = {}
        for job in reversed(level_by_level):
            nodes[job] = self._translator.node(job, [nodes[child] for child in job.children])
        return nodes[self._jobs[0]]

    def _start_order(self, job: LiveJob) -> tuple[bool, int, int, str]:
        # A job that was retried started first at some time that is no longer known.
        started = 0 if self._translator.starts(job) > 1 else job.number("processedOn")
        return not self._translator.starts(job), started, job.number("timestamp"), job.id

    def _serve(self, queue: LiveQueue) -> None:
        jobs, actions = self._by_queue[queue], self.scenario["actions"]
        target = {"queue": queue.name, "prefix": queue.prefix}
        starts = sum(map(self._translator.starts, jobs))
        active = [job for job in jobs if job.state == "active"]
        is_live = queue.has_live_worker or any(job.is_locked for job in active)
        is_paused, has_waiting = "paused" in queue.meta, any(job.state in _READY for job in jobs)
        if "concurrency" in queue.meta:
            limit = [int(queue.meta["concurrency"])]
            actions.append({**target, "call": "setGlobalConcurrency", "args": limit})
        if "max" in queue.meta and "duration" in queue.meta:
            limit = [int(queue.meta["max"]), int(queue.meta["duration"])]
            actions.append({**target, "call": "setGlobalRateLimit", "args": limit})
        last_start = {"when": {"queue": queue.name, "becomes": "active", "nth": starts}}
        stop = last_start if starts else {}
        if is_paused:
            actions.append({**stop, **target, "call": "pause"})
        elif has_waiting and not starts and not is_live:
            self.assumed[
                f"Queue {queue.name!r} has no worker, since none has been seen lately"
            ] += 0
            return
        slots = max(_most_at_once(jobs), 1)
        self.assumed[f"Queue {queue.name!r} has one worker, with concurrency {slots:,}"] += 0
        opts: Json = {"concurrency": slots}
        if queue.prefix != DEFAULT_PREFIX:
            opts["prefix"] = queue.prefix
        name = queue.base.removeprefix(f"{DEFAULT_PREFIX}:")[:-1] + "-worker"
        self.scenario["workers"].append({"queueName": queue.name, "name": name, "opts": opts})
        if has_waiting:
            self._put_started_jobs_first(jobs)
        if has_waiting and not is_paused:
            actions.append({**stop, "worker": name, "call": "pause" if is_live else "close"})
            self._later += [{"worker": name, "call": "resume"}] * is_live
        if not is_live and (active or (has_waiting and not is_paused)):
            self.assumed[f"The worker on {queue.name!r} is gone, since none was seen lately"] += 0
            self._later += [{"worker": name, "call": "crash"}] * bool(active)

    def _put_started_jobs_first(self, jobs: Sequence[LiveJob]) -> None:
        """The Python client adds a flow depth first, and so fills a queue in another order."""
        has_passed_one = False
        for job in jobs:
            if job.children or job.number("priority") or job.json("opts").get("delay"):
                continue
            if not self._translator.starts(job):
                has_passed_one = True
            elif has_passed_one:
                target = {"job": self._translator.ids[job], "queue": job.queue.name}
                front = {"call": "changePriority", "args": [{"lifo": True}]}
                self.scenario["actions"].append({**target, **front})

    def _fit(self) -> list[LiveJob]:
        """Settle when the replay stops. Returns the jobs that it leaves in another state."""
        scenario = self.scenario
        active = [job for job in self._jobs if job.state == "active"]
        # BullMQ should refuse these by itself, so that the cause shows.
        refused = {
            job: {key: self._behaviors[job].pop(key) for key in ("fail", "failAttempts")}
            for job in self._jobs
            if job.state == "failed"
            and "pending dependencies" in job.fields.get("failedReason", "")
        }
        usual = {job: self._behaviors[job]["duration"] for job in active}
        for job in active:
            self._behaviors[job]["duration"] = YEAR
            if self._behaviors[job].pop("failAttempts", None):
                del self._behaviors[job]["fail"]
                self._skip_starts(job)
        record = self._run()
        if not_refused := set(refused) & set(self._differing(record)):
            for job in not_refused:
                self._behaviors[job] |= refused[job]
            record = self._run()
        if not (active or self._later or any(job.state == "delayed" for job in self._jobs)):
            return self._differing(record)
        moment, started = self._moment_of_capture(record)
        for job in active:
            left = moment - started.get(job, moment)
            self._behaviors[job]["duration"] = max(usual[job], left + 2)
        scenario["actions"] += [{"at": moment + 1, **action} for action in self._later]
        has_ended = all(action["call"] == "crash" for action in self._later)
        if (
            not has_ended
            or any(job.is_locked or job.state == "delayed" for job in self._jobs)
            or not self._later
        ):
            scenario["until"] = moment
            self.assumed["The flow was still running; without `until`, its open jobs succeed"] += 0
        return self._differing(self._run())

    def _skip_starts(self, job: LiveJob) -> None:
        """A job has one duration, so one that must stay active cannot fail first."""
        self.assumed["Failed attempts of a job that is active now are left out"] += 1
        for action in self.scenario["actions"]:
            if action.get("when", {}).get("queue") == job.queue.name:
                action["when"] = {**action["when"]}
                action["when"]["nth"] -= self._translator.failures(job)

    def _run(self) -> Record:
        return run(self.scenario, progress=False)._record

    def _as_replayed(self, record: Record) -> dict[int, LiveJob]:
        ids = self._translator.ids
        by_key = {job.queue.base + ids[job]: job for job in self._jobs}
        return {n: by_key[f"{row.queue_key}:{row.id}"] for n, row in enumerate(record.jobs)}

    def _moment_of_capture(self, record: Record) -> tuple[int, dict[LiveJob, int]]:
        """When the last job comes to its state, and when each does."""
        jobs, arrived = self._as_replayed(record), dict[LiveJob, int]()
        starts = Counter[int]()
        for time, index, _, state, *_ in record.transitions:
            job = jobs[index]
            starts[index] += state == "active"
            is_due = state == "active" or starts[index] >= self._translator.starts(job)
            if state == _state_to_expect(job) and is_due and time < YEAR:
                arrived.setdefault(job, time)
        return max(arrived.values(), default=0), arrived

    def _differing(self, record: Record) -> list[LiveJob]:
        jobs = self._as_replayed(record)
        return [job for n, job in jobs.items() if record.jobs[n].state != _state_to_expect(job)]

    def _expect(self) -> Json:
        counts = Counter(map(_state_to_expect, self._jobs))
        states: dict[str, set[str]] = {}
        for job in self._jobs:
            states.setdefault(self._translator.ids[job], set()).add(_state_to_expect(job))
        named = {job_id: each.pop() for job_id, each in states.items() if len(each) == 1}
        if len(named) > _MOST_JOBS_TO_NAME:
            rarest = sorted(named, key=lambda job_id: counts[named[job_id]])[:_MOST_JOBS_TO_NAME]
            named = {job_id: named[job_id] for job_id in rarest}
        return {"counts": dict(counts), "jobs": named}


def _state_to_expect(job: LiveJob) -> str:
    return "failed" if job.state == "removed" and job.listed_in == "dependencies" else job.state


def _most_at_once(jobs: Sequence[LiveJob]) -> int:
    changes = []
    for job in jobs:
        if job.state == "active":
            changes.append((job.number("processedOn"), 1))
        elif job.state in ENDED and run_time(job):
            changes += [(job.number("processedOn"), 1), (job.number("finishedOn"), -1)]
    return max(accumulate(step for _, step in sorted(changes)), default=0)
