"""Validates each part of a scenario. `references.py` then checks that the parts fit together."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

from flowsim.client.backoff import BUILT_IN
from flowsim.client.codec import Json
from flowsim.client.javascript import stringify
from flowsim.client.job import Job
from flowsim.client.queue import Queue
from flowsim.client.refusals import check_options, check_size
from flowsim.client.schedulers import check_repeat
from flowsim.client.tree_validation import check_data, validate_trees
from flowsim.record.format import EPOCH
from flowsim.results.saving import FORMAT
from flowsim.scenario.calls import AttemptFaults, check_call, target_kind
from flowsim.scenario.counts import mean_of
from flowsim.scenario.references import ReferenceChecks
from flowsim.scenario.schema import FlowTemplate, JobTemplate, Scenario
from flowsim.support.errors import BullMQError
from flowsim.support.times import start_text
from flowsim.support.validation import BadValue, Mistakes, combined, suggest, under, validate
from flowsim.timing.start import start_ms
from flowsim.timing.triggers import IN_CODE

FIXED_START = start_text(EPOCH)

_LISTS = ("flows", "workers", "behaviors", "actions")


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
    mistakes = Mistakes()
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

    def __init__(self, scenario: Json, attached: Attached, mistakes: Mistakes) -> None:
        self._scenario = scenario
        self._mistakes = mistakes
        self._attached = attached
        self._epoch = start_ms(scenario.get("start", attached.default_start))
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

    def run(self) -> None:
        scenario = self._scenario
        # If `workers` was left out for being malformed, it may have had a backoff strategy.
        self._has_custom_backoff |= bool(self._mistakes) and not scenario["workers"]
        if self._is_closed and not scenario["flows"] and not self._mistakes:
            raise BadValue(("flows",), "there is no job to run. Add a flow.")
        with self._mistakes.noting("flows"):
            scenario["flows"], _ = validate_trees(
                scenario["flows"], FlowTemplate, JobTemplate, self._node, mean_of
            )
        self._queues_options = {}
        for index, behavior in enumerate(scenario["behaviors"]):
            with self._mistakes.noting("behaviors", index):
                self._behavior(behavior)
        for index, action in enumerate(scenario["actions"]):
            with self._mistakes.noting("actions", index):
                self._action_form(action)
        # While any part is malformed, a good reference to it would be reported as a mistake too.
        if not self._mistakes:
            attached = self._attached
            references = ReferenceChecks(
                scenario, self._is_closed, attached.has_app, self._mistakes
            )
            references.run(self._used_queues, attached.processed_queues)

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

    def _behavior(self, behavior: Json) -> None:
        check_data(behavior, "returns")
        if self._attached.has_app and not self._scenario["workers"]:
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
            with under("addChildren"):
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
        with under("args", 2):
            check_data(next(iter(template), None) or {})
        try:
            check_repeat(repeat, self._epoch)
        except BullMQError as error:
            problem = f"BullMQ refuses scheduler {scheduler!r}: {error}. Change its options."
            raise BadValue(("args", 1), problem) from None
