"""Checks that the jobs, queues, workers and streams that a scenario refers to are there."""

from collections.abc import Collection
from functools import cached_property

from flowsim.client.codec import Json
from flowsim.client.connection import DEFAULT_PREFIX
from flowsim.client.queue import Queue
from flowsim.client.tree_validation import MAX_JOBS
from flowsim.record.selector import Selector
from flowsim.scenario.arrivals import expected_jobs
from flowsim.scenario.calls import target_kind
from flowsim.scenario.copies import Declarations, Declared
from flowsim.scenario.lookalikes import check_behavior_names, check_queue_names
from flowsim.scenario.pools import Pool, pool_name, worker_names
from flowsim.scenario.schema import MAX_WORKERS
from flowsim.support.globs import is_glob
from flowsim.support.validation import BadValue, Mistakes, suggest, under


class ReferenceChecks:
    """Checks a scenario whose parts are each well formed, and adds to `mistakes`.

    `is_closed` says that the scenario names every job that there will be.
    """

    def __init__(self, scenario: Json, is_closed: bool, has_app: bool, mistakes: Mistakes) -> None:
        self._scenario = scenario
        self._is_closed = is_closed
        self._has_app = has_app
        self._mistakes = mistakes
        self._all_workers: list[Json] = scenario["workers"]

    def run(self, used_queues: dict[str, None], processed_queues: Collection[str]) -> None:
        scenario = self._scenario
        with self._mistakes.noting():
            self._arrivals()
        self._workers(processed_queues)
        for index, root in enumerate(scenario["flows"]):
            if self._is_closed and "parent" in root.get("opts", ()):
                with self._mistakes.noting("flows", index, "opts", "parent"):
                    self._parent(root["opts"]["parent"])
        served = dict.fromkeys(workers["queueName"] for workers in self._all_workers)
        with self._mistakes.noting():
            check_queue_names(used_queues, served)
        if self._is_closed and any("match" in behavior for behavior in scenario["behaviors"]):
            with self._mistakes.noting():
                check_behavior_names(scenario["behaviors"], self._jobs)
        for index, action in enumerate(scenario["actions"]):
            with self._mistakes.noting("actions", index):
                self._action_targets(action)
        expect = scenario.get("expect", {})
        for reference in expect.get("jobs", {}):
            with self._mistakes.noting("expect", "jobs", reference):
                self._some_job(reference)
        for index, reference in enumerate(expect.get("order", [])):
            with self._mistakes.noting("expect", "order", index):
                self._some_job(reference)

    @cached_property
    def _jobs(self) -> Declarations:
        added_later = [n for b in self._scenario["behaviors"] for n in b.get("addChildren", ())]
        return Declarations([*self._scenario["flows"], *added_later])

    def _arrivals(self) -> None:
        scenario, used = self._scenario, set()
        streams = scenario.get("arrivals", {})
        for index, root in enumerate(scenario["flows"]):
            if isinstance(name := root.get("arrivals"), str):
                used.add(name)
                if name not in streams:
                    problem = (
                        f"the scenario's `arrivals` have no {name!r}. {suggest(name, streams)}"
                    )
                    raise BadValue(("flows", index, "arrivals"), problem)
        for name in streams:
            if name not in used:
                problem = f"no flow uses this stream. Give one `arrivals: {name}`."
                raise BadValue(("arrivals", name), problem)
        if "load" in scenario and not scenario["flows"]:
            raise BadValue(("load",), "this multiplies `flows`, and there are none. Leave it out.")
        is_multiplied = "load" in scenario or any("arrivals" in r for r in scenario["flows"])
        if is_multiplied and (jobs := expected_jobs(scenario)) > MAX_JOBS:
            problem = f"this makes about {jobs:,} jobs, and the limit is {MAX_JOBS:,}."
            raise BadValue(("flows",), f"{problem} Use a lower rate or `load`, or a shorter time.")

    def _parent(self, parent: Json) -> None:
        queues = [f"{job.prefix}:{job.queue}" for job in self._jobs.with_id(parent["id"])]
        if not queues:
            raise self._never_added(parent["id"]).under("id")
        if parent["queue"] not in queues:
            raise BadValue(
                ("queue",), f"got {parent['queue']!r}; that job's queue is {queues[0]!r}."
            )

    def _workers(self, processed_queues: Collection[str]) -> None:
        names: set[str] = set()
        total = 0
        for index, workers in enumerate(self._scenario["workers"]):
            total += workers.get("autoscale", {}).get("max", workers.get("count", 1))
            if total > MAX_WORKERS:
                problem = f"this makes {total:,} workers, and the limit is {MAX_WORKERS:,}."
                raise BadValue(("workers", index), f"{problem} Raise `concurrency` instead.")
            for name in filter(None, dict.fromkeys([pool_name(workers), *worker_names(workers)])):
                if name in names:
                    raise BadValue(
                        ("workers", index, "name"), f"{name!r} is taken. Choose another."
                    )
                names.add(name)
        self._worker_names = names
        served = [workers["queueName"] for workers in self._all_workers]
        for queue in processed_queues:
            if queue not in served:
                problem = f"a processor was given for {queue!r}, which no worker serves."
                raise BadValue(("workers",), f"{problem} {suggest(queue, served)}")

    def _action_targets(self, action: Json) -> None:
        kind = target_kind(action)
        if "when" in action:
            with under("when"):
                self._when(action["when"])
        if "worker" in action:
            pools = list(filter(None, map(pool_name, self._all_workers)))
            names = pools if kind is Pool else self._worker_names
            if (name := action["worker"]) not in names and (kind is Pool or not self._has_app):
                hint = suggest(name, sorted(names))
                raise BadValue(("worker",), f"no entry of `workers` has the name {name!r}. {hint}")
        if kind is Queue:
            with under("queue"):
                self._queue_target(action)
        for key in ("job", "workerOf"):
            if key in action and self._is_closed:
                with under(key):
                    self._job_target(action[key], action.get("queue"))

    def _when(self, when: Json) -> None:
        for key in ("job", "parent"):
            if key in when:
                with under(key):
                    self._some_job(when[key])
        if "queue" in when:
            with under("queue"):
                self._queue_target(dict(when))

    def _queue_target(self, action: Json) -> None:
        name = action["queue"]
        served = [
            (workers.get("opts", {}).get("prefix", DEFAULT_PREFIX), workers["queueName"])
            for workers in self._all_workers
        ]
        queues = dict.fromkeys([*self._jobs.queues, *served])
        prefixes = [prefix for prefix, queue in queues if queue == name]
        if not prefixes and self._is_closed:
            hint = suggest(name, [queue for _, queue in queues])
            raise BadValue((), f"no job or worker uses the queue {name!r}. {hint}")
        if "prefix" not in action and len(prefixes) == 1:
            action["prefix"] = prefixes[0]

    def _job_target(self, reference: str, queue: str | None) -> None:
        by_id = [job for job in self._jobs.with_id(reference) if queue in (None, job.queue)]
        by_name = [j for j in self._jobs.by_name.get(reference, ()) if queue in (None, j.queue)]
        if len({(job.prefix, job.queue) for job in by_id}) > 1:
            raise BadValue(
                (), f"several queues have a job {reference!r}. Add `queue` to the action."
            )
        if not by_id and not by_name:
            raise self._never_added(reference)
        if not by_id and (len(by_name) > 1 or not by_name[0].is_single):
            example = by_name[0].first_id
            remedy = f"Use an id, such as {example!r}." if example else "Give the one a jobId."
            raise BadValue((), f"several jobs are named {reference!r}. {remedy}")

    def _some_job(self, reference: str) -> None:
        jobs = self._jobs
        if not self._is_closed or reference in jobs.by_name or jobs.with_id(reference):
            return
        selector, has_numbered_ids = self._declared
        # Copies get numbered ids, which are not listed here, so with those any glob may fit.
        if not is_glob(reference) or not (has_numbered_ids or selector.positions(reference)):
            raise self._never_added(reference)

    @cached_property
    def _declared(self) -> tuple[Selector[Declared], bool]:
        jobs = [job for named in self._jobs.by_name.values() for job in named]
        selector = Selector(jobs, lambda job: (job.job_id or job.name, job.name))
        return selector, any(job.job_id and job.counts for job in jobs)

    def _never_added(self, reference: str) -> BadValue:
        hint = suggest(reference, self._jobs.examples())
        return BadValue((), f"the scenario never adds a job {reference!r}. {hint}")
