"""Messages of a search that a test makes. `js/exploring/` is the other side."""

from typing import Any, Literal

from flowsim.node.messages.bullmq import NodeError
from flowsim.node.messages.kinds import Event, NodeAction, Question

ProcessOrder = Literal["start", "crash", "close", "freeze", "thaw"]


class Explore(NodeAction):
    """Asks for a search. Until it is answered, the process takes turns in the search's runs."""

    processes: list[str]
    options: dict[str, Any]  # the user's, which have not been checked yet


class Explored(Event):
    failure: str | None  # the text with which the test fails
    is_find: bool = False  # then the last run was the one that it describes
    runs: int = 0
    is_exhaustive: bool = False
    coverage: str = ""


class BeginRun(Event):
    epoch: int
    seed: str


class RunEnded(NodeAction):
    """`run` has ended and the run has settled, or there is an error."""

    error: NodeError | None = None
    stops_search: str | None = None  # why no more runs can be made


class CloseRun(Event):
    """Whatever the run has started is to be stopped."""


class RunClosed(Question[None]):
    pass


class ProcessExited(NodeAction):
    name: str
    problem: str | None  # None if it gave the status 0


class ProcessesChanged(Event):
    """Tells Node that a fault is due on one of the test's `processes`, so it asks for orders."""


class TakeProcessOrders(Question[list[tuple[str, ProcessOrder]]]):
    pass
