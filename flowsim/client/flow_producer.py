"""BullMQ's FlowProducer."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Generic, NotRequired, TypeVar

from typing_extensions import TypedDict

from flowsim.client.adding import Entry, add_flows, parent_data
from flowsim.client.connection import Connection
from flowsim.client.dependencies import Dependencies
from flowsim.client.javascript import stringify
from flowsim.client.job_fields import J, read_job
from flowsim.client.missing import CONNECTIONS, EVENTS, Handle, NotModelled
from flowsim.client.options import FlowJob, FlowOptions, PositiveCount, Prefix, QueueName
from flowsim.client.tree_validation import validate_trees
from flowsim.support.validation import BadValue, checked, closed, under, validate

T = TypeVar("T")


@closed
class NodeOptions(TypedDict):
    id: str
    queueName: QueueName
    prefix: NotRequired[Prefix]
    depth: NotRequired[PositiveCount]
    maxChildren: NotRequired[PositiveCount]


class JobNode(Generic[T]):
    """A job and the nodes of its children, which are made when they are first read."""

    def __init__(self, job: T, children: Callable[[], "list[JobNode[T]]"]) -> None:
        self.job = job
        self._children = children

    @cached_property
    def children(self) -> "list[JobNode[T]]":
        return self._children()

    def __repr__(self) -> str:
        return f"<JobNode of {self.job!r} with {len(self.children)} children>"


def job_as_added(job_class: type[J], entry: Entry) -> J:
    """The Job that an add returns. As in Node, it is built from the request, not from Redis."""
    call = entry.call
    fields = {
        "name": entry.node["name"],
        "data": entry.data,
        "opts": stringify(call.opts),
        "timestamp": str(call.timestamp),
        "delay": str(call.opts.get("delay", 0)),
        "priority": str(call.opts.get("priority", 0)),
    }
    if call.parent_key:
        fields |= {"parentKey": call.parent_key, "parent": stringify(parent_data(call.opts))}
    if "deduplication" in call.opts:
        fields["deid"] = call.opts["deduplication"]["id"]
    return job_class(call.link, entry.id, fields)


class FlowProducer(Handle, Generic[J]):
    def __init__(self, connection: Connection, prefix: str, job_class: type[J]) -> None:
        self._shared_connection = connection
        self._prefix = prefix
        self._job_class = job_class

    @property
    def _connection(self) -> Connection:
        return self._shared_connection

    def _node_as_added(self, entry: Entry) -> JobNode[J]:
        job = job_as_added(self._job_class, entry)
        return JobNode(job, lambda: list(map(self._node_as_added, entry.children)))

    def add(self, flow: FlowJob, opts: FlowOptions | None = None) -> JobNode[J]:
        """Add a tree at one instant. As in BullMQ, only a refusal of the root raises."""
        queues_options = validate(FlowOptions, opts or {}, "opts").get("queuesOptions", {})
        try:
            flows, _ = validate_trees([flow], FlowJob, FlowJob)
        except BadValue as invalid:
            raise invalid.moved(lambda place: ("flow", *place[1:])) from None
        (root,) = add_flows(self._connection, self._prefix, flows, queues_options)
        root.raise_if_refused()
        return self._node_as_added(root)

    def addBulk(self, flows: Sequence[FlowJob]) -> list[JobNode[J]]:
        """Add trees at one instant. As in BullMQ, a refusal by Redis raises nothing."""
        with under("flows"):
            valid, _ = validate_trees(validate(list, flows), FlowJob, FlowJob)
        roots = add_flows(self._connection, self._prefix, valid, {})
        return list(map(self._node_as_added, roots))

    @checked
    def getFlow(self, opts: NodeOptions) -> JobNode[J] | None:
        """The tree under a job, to `depth` (10) and a page of `maxChildren` (20) of each kind."""
        connection = self._connection
        link = connection.link(opts["queueName"], opts.get("prefix", self._prefix))
        if (job := read_job(self._job_class, link, opts["id"])) is None:
            return None
        root = JobNode(job, list)
        count = opts.get("maxChildren", 20)
        pending = [(root, opts.get("depth", 10))]
        while pending:
            node, depth = pending.pop()
            if depth == 1:
                continue
            found = Dependencies(node.job._link, node.job.id).read(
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
                if known and (child := read_job(self._job_class, known, job_id)):
                    node.children.append(JobNode(child, list))
                    pending.append((node.children[-1], depth - 1))
        return root

    def waitUntilReady(self) -> None:
        """The simulated connection is always ready."""

    def close(self) -> None:
        """There is no connection to close, so the producer stays usable."""

    on = NotModelled(EVENTS)
    disconnect = NotModelled(CONNECTIONS)
    getBackend = NotModelled(CONNECTIONS)
