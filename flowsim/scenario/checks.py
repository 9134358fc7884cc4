"""Validates a scenario: each part alone, then the references between the parts."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple

from flowsim.client.backoff import BUILT_IN
from flowsim.client.codec import Json
from flowsim.client.connection import DEFAULT_PREFIX
from flowsim.client.javascript import stringify
from flowsim.client.job import Job
from flowsim.client.queue import Queue
from flowsim.client.refusals import check_options, check_size
from flowsim.client.schedulers import check_repeat
from flowsim.client.tree_validation import MAX_JOBS, check_data, validate_trees
from flowsim.record.format import EPOCH
from flowsim.record.selector import Selector
from flowsim.results.saving import FORMAT
from flowsim.scenario.arrivals import expected_jobs
from flowsim.scenario.calls import AttemptFaults, check_call, target_kind
from flowsim.scenario.copies import Declarations, Declared
from flowsim.scenario.counts import mean_of
from flowsim.scenario.lookalikes import check_behavior_names, check_queue_names
from flowsim.scenario.pools import Pool, pool_name, worker_names
from flowsim.scenario.schema import MAX_WORKERS, FlowTemplate, JobTemplate, Scenario
from flowsim.support.errors import BullMQError
from flowsim.support.globs import is_glob
from flowsim.support.times import start_text
from flowsim.support.validation import BadValue, combined, suggest, validate
from flowsim.timing.start import start_ms
from flowsim.timing.triggers import IN_CODE

FIXED_START = start_text(EPOCH)

_LISTS = ("flows", "workers", "behaviors", "actions")


@contextmanager
def _under(*place: str | int) -> Iterator[None]:
    try:
        yield
    except BadValue as invalid:
        raise invalid.under(*place) from None


class Attached(NamedTuple):
    """What a scenario is run with, as far as that decides which scenarios are valid."""

    processed_queues: Collection[str] = ()
    has_app: bool = False
    is_played: bool = False  # by a real client in Node, which refuses job options by its own rules
    start: str | None = None  # given as an option, in place of the scenario's own
    default_start: str = FIXED_START

    @property
    def has_code(self) -> bool:
        return bool(self.processed_queues) or self.has_app


def check_scenario(source: Any, attached: Attached) -> Json:
    """A validated copy, with times in milliseconds and every list present."""
    if isinstance(source, dict) and source.get("format") == FORMAT:
        raise BadValue((), "this is a saved result, and a scenario is needed here.")
    if _is_flow(source) or (isinstance(source, list) and source and _is_flow(source[0])):
        raise BadValue(
            (),
            "this is a flow by itself. Put it in a list under `flows`, and add `workers`, as in"
            " {flows: [FLOW], workers: [{queueName: QUEUE}]}.",
        )
    mistakes: list[BadValue] = []
    try:
        valid = validate(Scenario, source)
    except BadValue as invalid:
        if not isinstance(source, dict):
            raise
        mistakes.append(invalid)
        valid = _valid_parts(source)
    scenario: Json = {**{key: [] for key in _LISTS}, **valid}
    if attached.start:
        scenario["start"] = attached.start
    _Checks(scenario, attached, mistakes).run()
    if mistakes:
        raise combined(mistakes)
    return scenario


def _is_flow(value: Any) -> bool:
    keys = value.keys() if isinstance(value, dict) else ()
    return "flows" not in keys and ("queueName" in keys or "children" in keys)


def _valid_parts(source: Json) -> Json:
    """The top-level sections that are well formed, so that checking can go on with them."""
    valid: Json = {}
    for key, section in source.items():
        with suppress(BadValue):
            valid |= validate(Scenario, {key: section})
    return valid


class _Checks:
    """The checks that need more than one value. Each mistake is added to `mistakes`."""

    def __init__(self, scenario: Json, attached: Attached, mistakes: list[BadValue]) -> None:
        self._scenario = scenario
        self._mistakes = mistakes
        self._attached = attached
        self._epoch = start_ms(scenario.get("start", attached.default_start))
        self._all_workers: list[Json] = scenario["workers"]
        self._queues_options: Json = {}
        self._has_defaults = any(
            isinstance(root, dict) and "queuesOptions" in root for root in scenario["flows"]
        )
        self._used_queues: dict[str, None] = {}
        self._has_custom_backoff = any(
            "backoffStrategy" in workers.get("opts", {}).get("settings", {})
            for workers in scenario["workers"]
        )
        # Whether the scenario names every job that there will be. If the user's code or an action
        # can bring others, a reference to a job cannot be checked before the run.
        self._is_closed = not attached.has_code and not any(
            action["call"] in ("add", "addBulk", "upsertJobScheduler")
            for action in scenario["actions"]
        )

    @contextmanager
    def _noting(self, *place: str | int) -> Iterator[None]:
        """Records a mistake that is raised in the block, under this place, and goes on."""
        try:
            yield
        except BadValue as invalid:
            self._mistakes.append(invalid.under(*place))

    def run(self) -> None:
        scenario = self._scenario
        # If `workers` was left out for being malformed, it may have had a backoff strategy.
        self._has_custom_backoff |= bool(self._mistakes) and not scenario["workers"]
        if self._is_closed and not scenario["flows"] and not self._mistakes:
            raise BadValue(("flows",), "there is no job to run. Add a flow.")
        with self._noting("flows"):
            scenario["flows"], _ = validate_trees(
                scenario["flows"], FlowTemplate, JobTemplate, self._node, mean_of
            )
        self._queues_options = {}
        for index, behavior in enumerate(scenario["behaviors"]):
            with self._noting("behaviors", index):
                self._behavior(behavior)
        for index, action in enumerate(scenario["actions"]):
            with self._noting("actions", index):
                self._action_form(action)
        # While any part is malformed, a good reference to it would be reported as a mistake too.
        if not self._mistakes:
            self._references()

    def _references(self) -> None:
        scenario = self._scenario
        with self._noting():
            self._arrivals()
        self._workers()
        for index, root in enumerate(scenario["flows"]):
            if self._is_closed and "parent" in root.get("opts", ()):
                with self._noting("flows", index, "opts", "parent"):
                    self._parent(root["opts"]["parent"])
        served = dict.fromkeys(workers["queueName"] for workers in self._all_workers)
        with self._noting():
            check_queue_names(self._used_queues, served)
        if self._is_closed and any("match" in behavior for behavior in scenario["behaviors"]):
            with self._noting():
                check_behavior_names(scenario["behaviors"], self._jobs)
        for index, action in enumerate(scenario["actions"]):
            with self._noting("actions", index):
                self._action_targets(action)
        expect = scenario.get("expect", {})
        for reference in expect.get("jobs", {}):
            with self._noting("expect", "jobs", reference):
                self._some_job(reference)
        for index, reference in enumerate(expect.get("order", [])):
            with self._noting("expect", "order", index):
                self._some_job(reference)

    @cached_property
    def _jobs(self) -> Declarations:
        added_later = [n for b in self._scenario["behaviors"] for n in b.get("addChildren", ())]
        return Declarations([*self._scenario["flows"], *added_later])

    def _node(self, node: Json, is_root: bool) -> None:
        if is_root:
            self._queues_options = node.get("queuesOptions", {})
            if "every" in node and "count" not in node:
                raise BadValue(("every",), "this is the gap between copies. Add `count`.")
            if "weight" in node and not isinstance(node.get("arrivals"), str):
                problem = "this is a flow's share of a named stream. Name one in `arrivals`."
                raise BadValue(("weight",), problem)
            for key in ("at", "every", "count") if "arrivals" in node else ():
                if key in node:
                    problem = "the flow's `arrivals` say when and how often it is added."
                    raise BadValue((key,), f"{problem} Leave this out.")
        self._job(node, has_parent=not is_root)

    def _job(self, node: Json, has_parent: bool) -> None:
        self._used_queues[node["queueName"]] = None
        if "opts" not in node and not self._queues_options:
            return
        defaults = self._queues_options.get(node["queueName"], {}).get("defaultJobOptions", {})
        own = node.get("opts", {})
        opts = {name: value for name, value in (defaults | own).items() if value is not None}
        # With no defaults to cancel, null options mean nothing and are dropped.
        if not self._has_defaults and "opts" in node:
            node["opts"] = dict(opts)
        if opts.get("jobId") and ("count" in node or "chain" in node):
            opts["jobId"] += "-1"
        # Node refuses deduplication on a parent only if it is among the node's own options.
        has_children = "deduplication" in own and bool(
            node.get("children") or node.get("chain", 1) > 1
        )
        try:
            check_options(
                opts,
                has_parent=has_parent or "parent" in opts,
                has_children=has_children,
                now=self._epoch,
            )
            if "sizeLimit" in opts:
                check_size(node["name"], stringify(node.get("data", {})), opts["sizeLimit"])
        except BullMQError as error:
            problem = f"BullMQ refuses job {opts.get('jobId') or node['name']!r}: {error}."
            if not self._attached.is_played:
                raise BadValue(("opts",), f"{problem} Change its options.") from None
        backoff = opts.get("backoff")
        kind = backoff["type"] if isinstance(backoff, dict) else "fixed"
        if kind not in BUILT_IN and not self._has_custom_backoff:
            raise BadValue(
                ("opts", "backoff", "type"),
                f"unknown backoff {kind!r}. {suggest(kind, BUILT_IN)}"
                " A custom one needs a worker with opts.settings.backoffStrategy.",
            )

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

    def _workers(self) -> None:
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
        for queue in self._attached.processed_queues:
            if queue not in served:
                problem = f"a processor was given for {queue!r}, which no worker serves."
                raise BadValue(("workers",), f"{problem} {suggest(queue, served)}")

    def _behavior(self, behavior: Json) -> None:
        check_data(behavior, "returns")
        if self._attached.has_app and not self._all_workers:
            for key in filter(
                behavior.__contains__, ("calls", "timeout", "addChildren", "returns")
            ):
                raise BadValue((key,), "an application's own processor does this. Leave it out.")
        for index, name in enumerate(behavior.get("calls", ())):
            try:
                check_call(Job, name, [])
            except BadValue as invalid:
                raise BadValue(("calls", index), invalid.problem) from None
        if "addChildren" in behavior:
            with _under("addChildren"):
                behavior["addChildren"], _ = validate_trees(
                    behavior["addChildren"], JobTemplate, JobTemplate, self._added_child, mean_of
                )

    def _added_child(self, node: Json, _is_top: bool) -> None:
        if "parent" in node.get("opts", {}):
            raise BadValue(
                ("opts", "parent"), "the job that adds it is its parent. Leave this out."
            )
        self._job(node, has_parent=True)

    def _action_form(self, action: Json) -> None:
        kind = target_kind(action)
        action["args"] = check_call(kind, action["call"], action.get("args", []))
        if action["call"] == "upsertJobScheduler":
            self._scheduler(action)
        if "prefix" in action and kind is not Queue:
            raise BadValue(("prefix",), "only an action on a queue takes a prefix. Leave it out.")
        is_in_code = action.get("when", {}).get("becomes") in IN_CODE
        if (is_in_code or kind is AttemptFaults) and not self._attached.has_code:
            raise BadValue(
                ("when", "becomes") if is_in_code else ("call",),
                "this acts on a processor's code, and none is attached. Add --processor, --app or"
                " --node.",
            )
        if "when" in action and "at" in action:
            raise BadValue(("at",), "an action comes `at` a time or `when`, not both. Keep one.")

    def _scheduler(self, action: Json) -> None:
        self._used_queues[action["queue"]] = None
        scheduler, repeat, *template = action["args"]
        with _under("args", 2):
            check_data(next(iter(template), None) or {})
        try:
            check_repeat(repeat, self._epoch)
        except BullMQError as error:
            problem = f"BullMQ refuses scheduler {scheduler!r}: {error}. Change its options."
            raise BadValue(("args", 1), problem) from None

    def _action_targets(self, action: Json) -> None:
        kind = target_kind(action)
        if "when" in action:
            with _under("when"):
                self._when(action["when"])
        if "worker" in action:
            pools = list(filter(None, map(pool_name, self._all_workers)))
            names = pools if kind is Pool else self._worker_names
            if (name := action["worker"]) not in names and (
                kind is Pool or not self._attached.has_app
            ):
                hint = suggest(name, sorted(names))
                raise BadValue(("worker",), f"no entry of `workers` has the name {name!r}. {hint}")
        if kind is Queue:
            with _under("queue"):
                self._queue_target(action)
        for key in ("job", "workerOf"):
            if key in action and self._is_closed:
                with _under(key):
                    self._job_target(action[key], action.get("queue"))

    def _when(self, when: Json) -> None:
        for key in ("job", "parent"):
            if key in when:
                with _under(key):
                    self._some_job(when[key])
        if "queue" in when:
            with _under("queue"):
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
