"""What can be expected of a run, in a scenario's `expect` or from Python."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Required

from pydantic import Field
from typing_extensions import TypedDict

from flowsim.record import Outcome
from flowsim.times import Time
from flowsim.validation import closed, one_of

Count = Annotated[int, Field(ge=0)]
EndState = Literal[
    "waiting",
    "prioritized",
    "delayed",
    "waiting-children",
    "active",
    "completed",
    "failed",
    "removed",
]


@closed
class JobExpectation(TypedDict, total=False):
    state: EndState
    attemptsMade: Count
    failedReason: str | None
    returnValue: Any


@closed
class CallExpectation(TypedDict, total=False):
    """The last recorded call that fits, or the `nth`."""

    call: Required[str]
    target: str
    nth: Annotated[int, Field(ge=1)]
    result: Any
    error: str


if TYPE_CHECKING:
    Outcomes = Outcome | list[Outcome]
    ExpectedJob = EndState | JobExpectation
else:
    Outcomes = one_of(
        lambda value: "many" if isinstance(value, list) else "one",
        one=Outcome,
        many=Annotated[list[Outcome], Field(min_length=1)],
    )
    ExpectedJob = one_of(
        lambda value: "fields" if isinstance(value, dict) else "state",
        state=EndState,
        fields=JobExpectation,
    )


@closed
class Expect(TypedDict, total=False):
    """What must be true at the end."""

    outcome: Outcomes
    jobs: dict[str, ExpectedJob]
    order: list[str]
    within: Time
    counts: dict[EndState, Count]
    calls: list[CallExpectation]
    repeats: Annotated[Count, Field(description="At most this many jobs ran again after a stall.")]
    leftovers: Annotated[Count, Field(description="At most this many jobs are still in Redis.")]
