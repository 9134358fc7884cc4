"""BullMQ's FlowProducer."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Generic, NotRequired, TypeVar

from typing_extensions import TypedDict

from flowsim.client.adding import Entry, add_flows, parent_data
from flowsim.client.codec import to_json
from flowsim.client.connection import Connection
from flowsim.client.job import Job
from flowsim.client.options import FlowJob, FlowOptions, PositiveCount, Prefix, QueueName
from flowsim.client.trees import validate_trees
from flowsim.validation import BadValue, checked, closed, validate

J = TypeVar("J")


@closed
class NodeOptions(TypedDict):
    id: str
    queueName: QueueName
    prefix: NotRequired[Prefix]
    depth: NotRequired[PositiveCount]
    maxChildren: NotRequired[PositiveCount]


class JobNode(Generic[J]):
    """A job and the nodes of its children, which are made when they are first read."""

    def __init__(self, job: J, children: Callable[[], "list[JobNode[J]]"]) -> None:
        self.job = job
        self._children = children

    @cached_property
    def children(self) -> "list[JobNode[J]]":
        return self._children()

    def __repr__(self) -> str:
        return f"<JobNode of {self.job!r} with {len(self.children)} children>"


def job_as_added(entry: Entry) -> Job:
    """As in Node, the job that was asked for, whatever Redis made of it."""
    call = entry.call
    fields = {
        "name": entry.node["name"],
        "data": entry.data,
        "opts": to_json(call.opts),
        "timestamp": str(call.timestamp),
        "delay": str(call.opts.get("delay", 0)),
        "priority": str(call.opts.get("priority", 0)),
    }
    if call.parent_key:
        fields |= {"parentKey": call.parent_key, "parent": to_json(parent_data(call.opts))}
    if "deduplication" in call.opts:
        fields["deid"] = call.opts["deduplication"]["id"]
    return Job(call.link, entry.id, fields)


def _node_as_added(entry: Entry) -> JobNode[Job]:
    return JobNode(job_as_added(entry), lambda: list(map(_node_as_added, entry.children)))


class FlowProducer:
    def __init__(self, connection: Connection, prefix: str) -> None:
        self._connection = connection
        self._prefix = prefix

    def add(self, flow: FlowJob, opts: FlowOptions | None = None) -> JobNode[Job]:
        """Add a tree at one instant. As in BullMQ, only a refusal of the root raises."""
        queues_options = validate(FlowOptions, opts or {}, "opts").get("queuesOptions", {})
        try:
            flows, _ = validate_trees([flow], FlowJob, FlowJob)
        except BadValue as invalid:
            raise BadValue(("flow", *invalid.place[1:]), invalid.problem) from None
        (root,) = add_flows(self._connection, self._prefix, flows, queues_options)
        root.raise_if_refused()
        return _node_as_added(root)

    def addBulk(self, flows: Sequence[FlowJob]) -> list[JobNode[Job]]:
        """Add trees at one instant. As in BullMQ, a refusal by Redis raises nothing."""
        try:
            valid, _ = validate_trees(validate(list, flows), FlowJob, FlowJob)
        except BadValue as invalid:
            raise invalid.under("flows") from None
        return list(map(_node_as_added, add_flows(self._connection, self._prefix, valid, {})))

    @checked
    def getFlow(self, opts: NodeOptions) -> JobNode[Job] | None:
        """The tree under a job, to `depth` (10) and a page of `maxChildren` (20) of each kind."""
        connection = self._connection
        link = connection.link(opts["queueName"], opts.get("prefix", self._prefix))
        if (job := Job._read(link, opts["id"])) is None:
            return None
        root = JobNode(job, list)
        count = opts.get("maxChildren", 20)
        pending = [(root, opts.get("depth", 10))]
        while pending:
            node, depth = pending.pop()
            if depth == 1:
                continue
            found = node.job.getDependencies(
                {
                    "processed": {"count": count},
                    "unprocessed": {"count": count},
                    "failed": {"count": count},
                    "ignored": {"count": count},
                }
            )
            keys = [*found["processed"], *found["unprocessed"], *found["failed"], *found["ignored"]]
            for key in keys:
                prefix, queue, job_id = key.rsplit(":", 2)
                known = connection.queues.get((prefix, queue))
                if known and (child := Job._read(known, job_id)):
                    node.children.append(JobNode(child, list))
                    pending.append((node.children[-1], depth - 1))
        return root
