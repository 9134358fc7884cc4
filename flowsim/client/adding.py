"""Adds jobs and flows, in the order and with the effects that Node BullMQ has."""

from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b
from typing import Any

from flowsim.client.codec import POLICIES, Json, shorten, to_json
from flowsim.client.connection import Backend, Connection
from flowsim.client.refusals import PARENT_CANNOT_BE_REPLACED, check_job, script_refusal
from flowsim.engine.base import Packed, Reply

# A FlowJob that has been validated. Equal siblings may be one object, which saves work.
Node = Mapping[str, Any]


class Plan:
    """A job's script and arguments, apart from its id. Equal siblings share one."""

    __slots__ = (
        *("backend", "data", "id_stem", "name", "node", "opts", "packed_opts"),
        *("parent", "parent_key", "script", "timestamp"),
    )

    def __init__(self, backend: Backend, node: Node, opts: Json) -> None:
        self.backend = backend
        self.node = node
        self.timestamp = backend.connection.epoch_ms
        self.name: str = node["name"]
        self.data = to_json(node.get("data", {}))
        self.opts = opts = {"attempts": 0, **opts}
        parent, has_children = opts.get("parent"), bool(node.get("children"))
        check_job(self.name, self.data, opts, has_parent=bool(parent), has_children=has_children)
        if isinstance(opts.get("backoff"), int):
            opts["backoff"] = {"type": "fixed", "delay": opts["backoff"]}
        self.packed_opts = shorten(opts)
        self.parent_key = parent and f"{parent['queue']}:{parent['id']}"
        self.parent = parent and {
            "id": parent["id"],
            "queueKey": parent["queue"],
            **{flag: True for policy, flag in POLICIES.items() if opts.get(policy)},
        }
        self.id_stem = ""
        if has_children:
            self.script = "addParentJob"
        elif opts.get("delay"):
            self.script = "addDelayedJob"
        else:
            self.script = "addPrioritizedJob" if opts.get("priority") else "addStandardJob"

    def next_id(self) -> str:
        """The jobId, or in place of Node's UUID an id that follows from the job's place."""
        if job_id := self.opts.get("jobId"):
            return str(job_id)
        if not self.id_stem:
            place = f"{self.parent_key}\n{self.backend.base}\n{self.name}".encode()
            label = self.name[:40].replace(":", "-")
            self.id_stem = f"{label}-{blake2b(place, digest_size=4).hexdigest()}"
        uses = self.backend.connection.generated_ids
        use = uses[self.id_stem] = uses.get(self.id_stem, 0) + 1
        return self.id_stem if use == 1 else f"{self.id_stem}-{use}"


class Entry:
    """One job on its way in."""

    __slots__ = ("children", "id", "plan", "reply")

    def __init__(self, plan: Plan, job_id: str) -> None:
        self.plan = plan
        self.id = job_id
        self.children: Sequence[Entry] = ()
        self.reply: Reply = None

    def raise_if_refused(self) -> None:
        if isinstance(self.reply, int) and self.reply < 0:
            raise script_refusal(self.reply, "addJob", parent=self.plan.parent_key)


def send(entries: Iterable[Entry]) -> None:
    """Run each entry's script. A refusal stays in its `reply` and stops nothing."""
    plan = None
    for entry in entries:
        if entry.plan is not plan:
            plan = entry.plan
            backend, parent_key = plan.backend, plan.parent_key
            connection, base = backend.connection, backend.base
            opts = Packed(plan.packed_opts)
            parent = connection.tracker.job_at(parent_key) if parent_key else None
            deduplication = plan.opts.get("deduplication")
            shared = [
                *(plan.name, plan.timestamp),
                *(parent_key, parent_key and f"{parent_key}:dependencies"),
                plan.parent and Packed(plan.parent),
                None,
                deduplication and f"{base}de:{deduplication['id']}",
            ]
        if parent is not None and entry.id in backend.trace.jobs:
            _forget_missing_parent(backend, entry.id)
        reply = backend.run(plan.script, (Packed([base, entry.id, *shared]), plan.data, opts))
        entry.reply = reply
        if type(reply) is str:
            entry.id = backend.trace.jobs[reply].id  # differs if it was deduplicated
            if parent is not None:
                backend.trace.jobs[reply].attach_to(parent)


def add_flows(
    connection: Connection, prefix: str, flows: Sequence[Node], queues_options: Mapping[str, Any]
) -> list[Entry]:
    """Add validated flows level by level, and return their roots."""

    def plan_level(nodes: Sequence[Node], parent: Json | None) -> list[Entry]:
        level: list[Entry] = []
        for node in nodes:
            if level and level[-1].plan.node is node:
                plan = level[-1].plan
            else:
                queue = node["queueName"]
                defaults = queues_options.get(queue, {}).get("defaultJobOptions", {})
                opts = {**defaults, **node.get("opts", {})}
                if parent:
                    opts["parent"] = parent
                plan = Plan(connection.backend(queue, node.get("prefix", prefix)), node, opts)
            level.append(Entry(plan, plan.next_id()))
        return level

    roots = plan_level(flows, None)
    entries = list(roots)
    for entry in entries:  # grows as it goes
        if children := entry.plan.node.get("children"):
            parent = {"id": entry.id, "queue": entry.plan.backend.qualified_name}
            entry.children = plan_level(children, parent)
            entries += entry.children
    _send_holding_parents(connection, entries)
    return roots


# Node's scripts are ahead of the Python package's. The functions below give Node's results.


def _send_holding_parents(connection: Connection, entries: list[Entry]) -> None:
    """Release no parent until the whole flow is in, and none that was refused a child.

    Only a child that has already completed can release its parent, so those go last.
    """
    first: list[Entry] = []
    last: list[Entry] = []
    for entry in entries:
        known = entry.plan.backend.trace.jobs.get(entry.id)
        done = known is not None and known.state == "completed" and entry.plan.parent_key
        (last if done else first).append(entry)
    send(first)
    if not last:
        return
    refused = [e for e in first if e.reply == PARENT_CANNOT_BE_REPLACED]
    refused += [e for e in last if _other_parent(e)]
    held = [f"{entry.plan.parent_key}:dependencies" for entry in refused]
    connection.engine.commands(("SADD", key, "held") for key in held)
    send(last)
    connection.engine.commands(("SREM", key, "held") for key in held)


def _other_parent(entry: Entry) -> bool:
    backend = entry.plan.backend
    key = backend.command("HGET", entry.id, "parentKey")
    return key not in (None, entry.plan.parent_key) and _exists(backend, key)


def _forget_missing_parent(backend: Backend, job_id: str) -> None:
    """Let a job whose parent has been removed take a new one."""
    key = backend.command("HGET", job_id, "parentKey")
    if key is not None and not _exists(backend, key):
        backend.command("HDEL", job_id, "parentKey")


def _exists(backend: Backend, key: str) -> bool:
    return bool(backend.connection.engine.command("EXISTS", key))
