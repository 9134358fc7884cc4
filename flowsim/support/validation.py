"""Checks input against type annotations, and describes each mistake for the person who wrote it."""

import inspect
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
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

from flowsim.support.errors import InputError
from flowsim.support.markup import printable
from flowsim.support.option_names import STORED_NAMES
from flowsim.support.passwords import without_passwords

P = ParamSpec("P")
T = TypeVar("T")
Place = tuple[str | int, ...]

closed = with_config(ConfigDict(extra="forbid", allow_inf_nan=False))

_VARIANT = "variant:"
_REQUIRED = "this key is required."
_PLAIN_WORDS = {
    "string_type": "write text here (put a number or true/false in quotes)",
    "dict_type": "write a mapping of keys and values here",
    "list_type": "write a list here",
    "int_type": "write a whole number here",
    "float_type": "write a number here",
    "bool_type": "write true or false here",
}
# Options that could change a result, and so cannot be ignored.
NOT_MODELLED = {
    **dict.fromkeys(
        ["repeat", "repeatJobKey", "prevMillis"], "BullMQ 6 repeats jobs with upsertJobScheduler"
    ),
    **dict.fromkeys(["group", "batch"], "BullMQ Pro's features are not simulated"),
}
MOST_MISTAKES = 20


class _Brief(reprlib.Repr):
    """Quotes a user's value in a message, shortened and with no credential."""

    def repr_str(self, text: str, level: int) -> str:
        return super().repr_str(without_passwords(text), level)

    def repr_dict(self, mapping: dict[Any, Any], level: int) -> str:
        hidden = {key: "***" for key in mapping if key in ("password", "connection", "redis")}
        return super().repr_dict(mapping | hidden, level)


_brief = _Brief()
_brief.maxlevel, _brief.maxstring = 2, 60
brief = _brief.repr


class BadValue(InputError):
    """Bad input at a known place in a nested value, with any other mistakes found beside it."""

    def __init__(self, place: Place, problem: str, others: Sequence["BadValue"] = ()) -> None:
        super().__init__(place, problem)
        self.place = place
        self.problem = problem
        self.others = others

    @property
    def mistakes(self) -> list["BadValue"]:
        return [BadValue(self.place, self.problem), *self.others]

    def __str__(self) -> str:
        steps = [f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.place]
        if len(steps) > 16:
            steps[6:-6] = [f" (and {len(steps) - 12} more steps) "]
        first = f"{''.join(steps).removeprefix('.')}: {self.problem}" if steps else self.problem
        return "\n".join([printable(without_passwords(first)), *map(str, self.others)])

    def moved(self, move: Callable[[Place], Place]) -> "BadValue":
        """The same mistakes, each at the place that `move` gives for its old one."""
        return BadValue(move(self.place), self.problem, [each.moved(move) for each in self.others])

    def under(self, *outer: str | int) -> "BadValue":
        return self.moved(lambda place: (*outer, *place))


class Mistakes(list[BadValue]):
    """Collects mistakes, so that one error can name them all."""

    @contextmanager
    def noting(self, *place: str | int) -> Iterator[None]:
        """Keeps a BadValue that the block raises, under this place, and goes on."""
        try:
            yield
        except BadValue as invalid:
            self.append(invalid.under(*place))


@contextmanager
def under(*place: str | int) -> Iterator[None]:
    """Puts this place in front of that of a BadValue that the block raises."""
    try:
        yield
    except BadValue as invalid:
        raise invalid.under(*place) from None


def combined(found: Sequence[BadValue]) -> BadValue:
    """One BadValue for all of these."""
    first, *others = [mistake for each in found for mistake in each.mistakes][:MOST_MISTAKES]
    return BadValue(first.place, first.problem, others)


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
    raise combined(_mistakes(kind, errors[: 2 * MOST_MISTAKES], place))


def _mistakes(kind: Any, errors: Sequence[Mapping[str, Any]], outer: Place) -> list[BadValue]:
    problems: dict[Place, str] = {}
    for error in errors:
        place = tuple(step for step in error["loc"] if not str(step).startswith(_VARIANT))
        problems.setdefault(place, _describe(error, kind, place))
    # A misspelt key also shows as a missing one. The spelling is the better message.
    for place, problem in list(problems.items()):
        if meant := re.search(r"^unknown key .* Did you mean '(\w+)'\?$", problem):
            missing = (*place[:-1], meant[1])
            if problems.get(missing, "").startswith(_REQUIRED):
                del problems[missing]
    return [BadValue((*outer, *place), problem) for place, problem in problems.items()]


def _describe(error: Mapping[str, Any], kind: Any, place: Place) -> str:
    key = str(place[-1]) if place else ""
    if error["type"] == "missing":
        return f"{_REQUIRED} Add {key!r}."
    if error["type"] in ("extra_forbidden", "invalid_key"):
        if key in NOT_MODELLED:
            return f"flowsim does not model {key!r}: {NOT_MODELLED[key]}. Leave it out."
        known = [name for name in _keys_at(kind, place[:-1]) if name != key]
        for holder in ("opts", "defaultJobOptions"):
            if key in _keys_at(kind, (*place[:-1], holder)):
                return f"BullMQ would not see {key!r} here. Move it under {holder!r}."
        if len(place) > 1 and key in _keys_at(kind, place[:-2]):
            return f"{key!r} does nothing inside {place[-2]!r}. Move it one level up."
        return f"unknown key {key!r}. {suggest(STORED_NAMES.get(key, key), known)}"
    remedy = _PLAIN_WORDS.get(error["type"], error["msg"].removeprefix("Value error, "))
    return f"got {brief(error['input'])}; {remedy.replace('Input should', 'it should')}."


@cache
def _json_schema(kind: Any) -> dict[str, Any]:
    return adapter(kind).json_schema()


def _keys_at(kind: Any, place: Place) -> list[str]:
    root = _json_schema(kind)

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
    method: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], called: str = ""
) -> inspect.BoundArguments:
    """Validate a call of `method`, whose first argument is `self`, without making it."""
    signature, kinds = _parameters(method)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        usage = ", ".join(list(signature.parameters)[1:])
        raise BadValue((), f"{error}. The call is {called or method.__name__}({usage}).") from None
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
            name = method.__qualname__.removesuffix(".__init__").rpartition(".")[2]
            raise invalid.under(name) from None
        return method(*bound.args, **bound.kwargs)

    return call
