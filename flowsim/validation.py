"""Checks input against type annotations, and words the first fault for the person who wrote it."""

import inspect
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import cache, wraps
from typing import Annotated, Any, ParamSpec, TypeVar, get_type_hints

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Tag,
    TypeAdapter,
    ValidationError,
    with_config,
)

from flowsim.errors import InputError

P = ParamSpec("P")
T = TypeVar("T")
Place = tuple[str | int, ...]

closed = with_config(ConfigDict(extra="forbid", allow_inf_nan=False))

_VARIANT = "variant:"
_PLAIN_WORDS = {
    "string_type": "write text here (put a number or true/false in quotes)",
    "dict_type": "write a mapping of keys and values here",
    "list_type": "write a list here",
    "int_type": "write a whole number here",
    "float_type": "write a number here",
    "bool_type": "write true or false here",
}
_NOT_MODELLED = {
    "connection": "simulated clients need no connection",
    "debounce": "BullMQ has replaced it with deduplication",
    "repeat": "job schedulers are not simulated",
    "group": "BullMQ Pro's groups are not simulated",
    "timestamp": "jobs are stamped by the virtual clock",
    **dict.fromkeys(["metrics", "telemetry", "useWorkerThreads"], "it has no bearing on a flow"),
    **dict.fromkeys(["repeatJobKey", "prevMillis"], "job schedulers are not simulated"),
    "runRetryDelay": "calls wait out an outage, as under BullMQ's default connection",
}

_brief = reprlib.Repr()
_brief.maxlevel, _brief.maxstring = 2, 60
brief = _brief.repr


class BadValue(InputError):
    """Bad input at a known place in a nested value."""

    def __init__(self, place: Place, problem: str) -> None:
        super().__init__(place, problem)
        self.place = place
        self.problem = problem

    def __str__(self) -> str:
        steps = [f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.place]
        if len(steps) > 16:
            steps[6:-6] = [f" (and {len(steps) - 12} more steps) "]
        return f"{''.join(steps).removeprefix('.')}: {self.problem}" if steps else self.problem

    def under(self, *place: str | int) -> "BadValue":
        return BadValue((*place, *self.place), self.problem)


def suggest(word: str, choices: Iterable[str]) -> str:
    """The nearest of the choices, or else a list of them."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    starting_alike = [choice for choice in by_lowercase if choice.startswith(word.lower())]
    if near := get_close_matches(word.lower(), by_lowercase, 1, 0.7) or starting_alike:
        return f"Did you mean {by_lowercase[near[0]]!r}?"
    listed = list(by_lowercase.values())
    if not listed:
        return "There are none."
    return f"Choose from: {', '.join(listed[:40])}{', ...' if len(listed) > 40 else '.'}"


def one_of(pick: Callable[[Any], str], **variants: Any) -> Any:
    """A union that reports faults only for the variant that `pick` names."""
    tagged = [Annotated[kind, Tag(_VARIANT + name)] for name, kind in variants.items()]
    union = tagged[0]
    for kind in tagged[1:]:
        union |= kind

    def variant(value: Any) -> str:
        return _VARIANT + pick(value)

    def check(value: Any) -> Any:
        pick(value)  # pydantic reports a ValueError from here, but not from a discriminator
        return value

    return Annotated[union, Discriminator(variant), BeforeValidator(check)]


@cache
def adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def validate(kind: Any, value: object, *place: str | int) -> Any:
    """A copy of `value` with times in milliseconds, or a BadValue."""
    try:
        return adapter(kind).validate_python(value, strict=True)
    except ValidationError as invalid:
        errors = invalid.errors(include_url=False)
    # A misspelt key also shows as a missing one; the spelling is the better message.
    error = min(errors, key=lambda error: error["type"] not in ("extra_forbidden", "invalid_key"))
    inner = tuple(step for step in error["loc"] if not str(step).startswith(_VARIANT))
    raise BadValue((*place, *inner), _describe(error, kind, inner))


def _describe(error: Mapping[str, Any], kind: Any, place: Place) -> str:
    key = str(place[-1]) if place else ""
    if error["type"] == "missing":
        return f"this key is required. Add {key!r}."
    if error["type"] in ("extra_forbidden", "invalid_key"):
        if key in _NOT_MODELLED:
            return f"flowsim does not model {key!r}: {_NOT_MODELLED[key]}. Leave it out."
        known = [name for name in _keys_at(kind, place[:-1]) if name != key]
        return f"unknown key {key!r}. {suggest(key, known)}"
    remedy = _PLAIN_WORDS.get(error["type"], error["msg"].removeprefix("Value error, "))
    return f"got {brief(error['input'])}; {remedy.replace('Input should', 'it should')}."


def _keys_at(kind: Any, place: Place) -> list[str]:
    root = adapter(kind).json_schema()

    def branches(schema: Any) -> list[dict[str, Any]]:
        if not isinstance(schema, dict):
            return []
        if "$ref" in schema:
            return branches(root["$defs"][schema["$ref"].rpartition("/")[2]])
        options = schema.get("anyOf") or schema.get("oneOf")
        return [leaf for option in options for leaf in branches(option)] if options else [schema]

    def inside(schema: dict[str, Any], step: str | int) -> Any:
        if isinstance(step, int):
            return schema.get("items")
        return schema.get("properties", {}).get(step, schema.get("additionalProperties"))

    schemas = branches(root)
    for step in place:
        schemas = [leaf for schema in schemas for leaf in branches(inside(schema, step))]
    return [key for schema in schemas for key in schema.get("properties", ())]


@cache
def _parameters(method: Callable[..., Any]) -> tuple[inspect.Signature, dict[str, Any]]:
    method = inspect.unwrap(method)
    return inspect.signature(method), get_type_hints(method, include_extras=True)


def check_arguments(
    method: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> inspect.BoundArguments:
    """Validate a call of `method`, whose first argument is `self`, without making it."""
    signature, kinds = _parameters(method)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        usage = ", ".join(list(signature.parameters)[1:])
        raise BadValue((), f"{error}. The call is {method.__name__}({usage}).") from None
    for name, value in list(bound.arguments.items())[1:]:
        if signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL:
            bound.arguments[name] = tuple(validate(kinds[name], item, name) for item in value)
        elif value is not signature.parameters[name].default:
            bound.arguments[name] = validate(kinds[name], value, name)
    return bound


def checked(method: Callable[P, T]) -> Callable[P, T]:
    """Validate a method's arguments against its annotations on each call."""

    @wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            bound = check_arguments(method, args, kwargs)
        except BadValue as invalid:
            raise invalid.under(method.__name__) from None
        return method(*bound.args, **bound.kwargs)

    return call
