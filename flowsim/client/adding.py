"""Adds jobs and flows, in the order and with the effects that Node BullMQ has."""

from collections.abc import Iterable, Sequence
from typing import Final

from flowsim.client.codec import Json, pack, shorten
from flowsim.client.connection import Connection, QueueLink
from flowsim.client.javascript import stringify, well_formed
from flowsim.client.refusals import check_options, check_size, script_refusal
from flowsim.client.scripts import RELEASE_PARENT
from flowsim.record.notes import PARENT_CANNOT_BE_REPLACED
from flowsim.store.base import Reply
from flowsim.store.catalog import ABORTED
from flowsim.support.errors import BullMQError, DeniedError, InputError
from flowsim.support.option_names import POLICIES

# A FlowJob that has been validated.
Node = Json

_NO_OPTIONS: Final[Json] = {}


class AddCall:
    """The script and the arguments that siblings with the same queue and options share."""

    __slots__ = (
        "base_ids",
        "link",
        "opts",
        "packed_opts",
        "parent_key",
        "script",
        "shared",
        "timestamp",
    )

    def __init__(self, link: QueueLink, opts: Json, has_children: bool) -> None:
        self.link = link
        # None stands for `undefined`. It has already overridden any default, and is now dropped.
        self.opts = opts = {"attempts": 0, **{k: v for k, v in opts.items() if v is not None}}
        parent, deduplication = opts.get("parent"), opts.get("deduplication")
        now = link.connection.epoch_ms
        check_options(opts, has_parent=bool(parent), has_children=False, now=now)
        scripts = link.connection.scripts
        if _wants_reschedule(opts) and not (scripts.can_reschedule or scripts.stand_in_for_node):
            raise InputError(
                f"the scripts of {scripts.origin} lack deduplication's `reschedule`. Leave it"
                " out, or use the scripts of a newer Node package (the `bullmq` option)."
            )
        if isinstance(opts.get("backoff"), int):
            opts["backoff"] = {"type": "fixed", "delay": opts["backoff"]}
        self.packed_opts = pack(shorten(opts))
        self.parent_key = parent and well_formed(f"{parent['queue']}:{parent['id']}")
        self.timestamp = opts.get("timestamp") or now
        self.shared = (
            self.timestamp,
            self.parent_key,
            parent and f"{self.parent_key}:dependencies",
            parent and parent_data(opts),
            None,
            deduplication and f"{link.base}de:{deduplication['id']}",
        )
        if deduplication:
            link.uses_deduplication = True
        self.base_ids: dict[str, str] = {}
        if has_children:
            self.script = "addParentJob"
        elif opts.get("delay", 0) > 0:
            self.script = "addDelayedJob"
        else:
            self.script = "addPrioritizedJob" if opts.get("priority") else "addStandardJob"

    def generate_id(self, name: str) -> str:
        ids = self.link.connection.ids
        if (base_id := self.base_ids.get(name)) is None:
            base_id = self.base_ids[name] = ids.base_id(self.parent_key, self.link.base, name)
        return ids.next(base_id)


def parent_data(opts: Json) -> Json:
    """The `parent` field of a child's hash: the parent's id and queue, and failure policies."""
    data = {"id": opts["parent"]["id"], "queueKey": opts["parent"]["queue"]}
    for policy, flag in POLICIES.items():
        if opts.get(policy):
            data[flag] = True
    return data


class Entry:
    """One job that is to be added, and the script's reply if it was refused."""

    __slots__ = ("call", "children", "data", "id", "node", "reply")

    def __init__(self, call: AddCall, node: Node, job_id: str) -> None:
        self.call = call
        self.node = node
        self.id = well_formed(job_id)
        self.data = stringify(node["data"]) if "data" in node else "{}"
        self.children: Sequence[Entry] = ()
        self.reply: Reply = None
        if "sizeLimit" in call.opts:
            check_size(node["name"], self.data, call.opts["sizeLimit"])

    def raise_if_refused(self) -> None:
        if isinstance(self.reply, DeniedError):
            raise self.reply
        if isinstance(self.reply, int) and self.reply < 0:
            raise script_refusal(self.reply, "addJob", parent=self.call.parent_key)


def send(entries: Iterable[Entry], hold_parents: bool = False) -> None:
    """Runs each entry's script. A refusal is kept in its `reply`, and the rest are still sent."""
    for entry in entries:
        call, link = entry.call, entry.call.link
        connection, jobs = link.connection, link.trace.jobs
        if entry.id in jobs and call.parent_key and connection.scripts.stand_in_for_node:
            _forget_missing_parent(link, entry.id, call.parent_key)
        shared = (*call.shared, 1) if hold_parents else call.shared
        args = pack((link.base, entry.id, entry.node["name"], *shared))
        added = connection.recorder.added_jobs
        reply = link.call(call.script, "", ("", args, entry.data, call.packed_opts))
        if connection.recorder.added_jobs == added:
            _reschedule(entry, reply)
        if type(reply) is str:
            entry.id = jobs[reply].id  # another job's, if this one was deduplicated
        else:
            entry.reply = reply
            label = entry.id or well_formed(entry.node["name"])
            connection.notes.refused_add(link.trace, label, call.parent_key, reply)


def add_flows(
    connection: Connection, prefix: str, flows: Sequence[Node], queues_options: Json
) -> list[Entry]:
    """Add validated flows level by level, and return their roots."""
    roots = _entries_for(connection, prefix, flows, {}, queues_options)
    entries = list(roots)
    for entry in entries:  # grows as it goes
        if children := entry.node.get("children"):
            parent = {"id": entry.id, "queue": entry.call.link.qualified_name}
            entry.children = _entries_for(
                connection, prefix, children, {"parent": parent}, queues_options
            )
            entries += entry.children
    connection.transaction_after = connection.scripts_run
    try:
        if connection.scripts.stand_in_for_node:
            _send_holding_parents(connection, entries)
        elif RELEASE_PARENT in connection.scripts.by_name:
            send(entries, hold_parents=True)
            _release_parents(connection, entries)
        else:
            send(entries)
    except DeniedError as error:
        if str(error) == ABORTED:
            raise
        # As in Node, `add` then raises its root's error, and `addBulk` ignores it.
        for root in roots:
            root.reply = error
    finally:
        connection.transaction_after = None
    return roots


def _entries_for(
    connection: Connection, prefix: str, nodes: Sequence[Node], parent: Json, queues_options: Json
) -> list[Entry]:
    level: list[Entry] = []
    previous = None
    for node in nodes:
        kind = (
            node["queueName"],
            node.get("prefix", prefix),
            node.get("opts", _NO_OPTIONS),
            bool(node.get("children")),
        )
        # Siblings of one kind share a call. Equal options are also compared packed, since in
        # Python `removeOnComplete: True` equals `removeOnComplete: 1`.
        if kind != previous or (kind[2] is not previous[2] and pack(kind) != pack(previous)):
            queue, its_prefix, opts, has_children = previous = kind
            defaults = queues_options.get(queue, _NO_OPTIONS).get("defaultJobOptions", ())
            opts = dict(defaults, **opts, **parent)
            if opts.get("deduplication"):
                _check_deduplication(node, opts)
            call = AddCall(connection.link(queue, its_prefix), opts, has_children)
        level.append(Entry(call, node, opts.get("jobId") or call.generate_id(node["name"])))
    return level


def _check_deduplication(node: Node, opts: Json) -> None:
    """Raises what Node's FlowProducer raises for deduplication on a node of a flow."""
    # Like Node, this first check reads the node's own options and not `queuesOptions`.
    if node.get("children") and node.get("opts", _NO_OPTIONS).get("deduplication"):
        check_options(opts, has_parent=False, has_children=True)
    if opts.get("parent") and opts["deduplication"].get("keepLastIfActive"):
        raise BullMQError(
            "keepLastIfActive deduplication cannot be used on flow nodes with a parent"
        )


def _wants_reschedule(opts: Json) -> bool:
    deduplication = opts.get("deduplication") or _NO_OPTIONS
    return bool(deduplication.get("reschedule") and not deduplication.get("replace"))


def _release_parents(connection: Connection, entries: list[Entry]) -> None:
    for key in dict.fromkeys(entry.call.parent_key for entry in entries):
        if key and (parent := connection.recorder.job_at(key)):
            link = connection.link(parent.queue.name, parent.queue.prefix)
            args = link.qualified_name, parent.id, connection.timestamp
            link.run(RELEASE_PARENT, args, parent.id)


# The Python package's scripts lack some of Node's fixes. The functions below make up for that.


def _send_holding_parents(connection: Connection, entries: list[Entry]) -> None:
    """Adds a flow so that no parent is released until all of its children have been sent.

    Adding a child releases its parent only if that child already exists and has completed, so such
    children are sent last. The parent of a refused child must not be released at all, so it gets a
    placeholder dependency meanwhile.
    """
    first: list[Entry] = []
    last: list[Entry] = []
    for entry in entries:
        known = entry.call.link.trace.jobs.get(entry.id)
        done = known is not None and known.state == "completed" and entry.call.parent_key
        (last if done else first).append(entry)
    send(first)
    if not last:
        return
    refused = [e for e in first if e.reply == PARENT_CANNOT_BE_REPLACED]
    refused += [e for e in last if _has_other_parent(e)]
    held = [f"{entry.call.parent_key}:dependencies" for entry in refused]
    connection.engine.commands(("SADD", key, "held") for key in held)
    send(last)
    connection.engine.commands(("SREM", key, "held") for key in held)


def _reschedule(entry: Entry, reply: Reply) -> None:
    """Applies deduplication's `reschedule`: the existing job gets the dropped job's delay."""
    call, link = entry.call, entry.call.link
    if not _wants_reschedule(call.opts) or link.connection.scripts.can_reschedule:
        return
    if reply != entry.id and link.command("ZSCORE", "delayed", reply) is not None:
        args = call.opts.get("delay", 0), call.timestamp, reply, link.base + reply
        link.run("changeDelay", args)


def _has_other_parent(entry: Entry) -> bool:
    link = entry.call.link
    key = link.command("HGET", entry.id, "parentKey")
    return key not in (None, entry.call.parent_key) and _exists(link, key)


def _forget_missing_parent(link: QueueLink, job_id: str, new_parent: str) -> None:
    """Let a job whose parent has been removed take a new one."""
    key = link.command("HGET", job_id, "parentKey")
    if key is not None and not _exists(link, key) and _exists(link, new_parent):
        link.command("HDEL", job_id, "parentKey")


def _exists(link: QueueLink, key: str) -> bool:
    return bool(link.connection.engine.command("EXISTS", key))
