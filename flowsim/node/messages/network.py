"""Messages about sockets and servers. A Unix socket has its path for a host, and no port."""

from typing import Literal, TypedDict

from flowsim.node.messages.kinds import Event, NodeAction, Question

Place = int | str  # where a server listens: a port, or the path of a Unix socket


class Destination(TypedDict):
    # "launcher" is a real Unix socket that another process of the same command listens on.
    to: Literal["redis", "server", "real", "launcher"]
    socket: int


class Route(Question[Destination]):
    host: str
    port: int | None
    is_redis: bool  # whether the client is known to be one of Redis
    process: str | None = None  # in a test's search, the one of its `processes` that asks


class MayReach(Question[str | None]):
    """Asks to use a real address. The answer is the reason for a refusal, or None."""

    host: str
    port: int | None
    use: Literal["connect", "redis", "look-up"]
    # Set by a process that stays outside the run.
    outsider: Literal["launcher", "child"] | None = None
    script: str = ""


class Serving(Question[None]):
    """A process that stays outside the run has opened a real server."""

    place: Place
    pid: int


class IsRedisHost(Question[bool]):
    host: str


class UsesCluster(Question[None]):
    pass


class Listen(Question[Place | None]):
    """Opens a server inside the run. Port 0 gets a free one, and a taken place gets None."""

    place: Place


class Unlisten(Question[None]):
    place: Place


class Connect(NodeAction):
    socket: int


class Write(NodeAction):
    socket: int
    data: str


class End(NodeAction):
    """The process has finished writing, and may still read."""

    socket: int


class Close(NodeAction):
    socket: int


class Accepted(Event):
    place: Place
    socket: int


class Connected(Event):
    socket: int


class Refused(Event):
    socket: int


class Data(Event):
    socket: int
    parts: list[str]


class Ended(Event):
    socket: int
