"""What can be expected of a run, in a scenario's `expect` or from Python."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Required

from pydantic import AfterValidator, Field
from typing_extensions import TypedDict

from flowsim.record.format import Outcome
from flowsim.support.times import Time
from flowsim.support.validation import closed, one_of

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
    """What a call gave. It is about the last call that matches, or the `nth`."""

    call: Required[str]
    target: str
    nth: Annotated[int, Field(ge=1)]
    result: Any
    error: str


@closed
class LatencyExpectation(TypedDict, total=False):
    """The most time from add to completion. `of` selects roots by id, name or glob."""

    of: str
    p50: Time
    p75: Time
    p90: Time
    p95: Time
    p99: Time
    p999: Time
    max: Time


def _has_bound(latency: LatencyExpectation) -> LatencyExpectation:
    if not latency.keys() - {"of"}:
        raise ValueError("give a bound, such as `p95: 2s`")
    return latency


def _one_or_many(value: object) -> str:
    return "many" if isinstance(value, list) else "one"


if TYPE_CHECKING:
    Latencies = LatencyExpectation | list[LatencyExpectation]
    Outcomes = Outcome | list[Outcome]
    ExpectedJob = EndState | JobExpectation
else:
    _Bounded = Annotated[LatencyExpectation, AfterValidator(_has_bound)]
    Latencies = one_of(_one_or_many, one=_Bounded, many=list[_Bounded])
    Outcomes = one_of(
        _one_or_many,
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
    latency: Latencies
    counts: dict[EndState, Count]
    calls: list[CallExpectation]
    repeats: Annotated[Count, Field(description="At most this many jobs ran again after a stall.")]
    leftovers: Annotated[Count, Field(description="At most this many jobs are still in Redis.")]
