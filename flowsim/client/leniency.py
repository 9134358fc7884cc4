"""Decorators that let an option type accept what BullMQ accepts, apart from likely misspellings."""

from collections.abc import Callable, Collection
from difflib import get_close_matches
from functools import lru_cache
from typing import Annotated, Any, TypeVar, get_type_hints

from pydantic_core.core_schema import (
    CoreSchema,
    no_info_after_validator_function,
    no_info_wrap_validator_function,
)

from flowsim.client.codec import Json, to_json
from flowsim.support.option_names import STORED_NAMES
from flowsim.support.validation import NOT_MODELLED, closed

T = TypeVar("T")

# An option that cannot change a result. It is dropped, since it may hold a credential.
Unused = Annotated[Any, "unused"]

# These belong beside `opts`. Inside it they would do nothing, which nobody intends.
_MISPLACED = {"children", "count", "chain", "at", "every", "arrivals", "weight", "autoscale"}
_CONNECTIONS = {"connection", "redis", "createClient"}
_SIMILAR_ENOUGH = 0.78


@lru_cache(maxsize=1024)
def _is_ignored(key: object, known: tuple[str, ...]) -> bool:
    """Whether an unknown key is probably meant as written, and does nothing in BullMQ."""
    # A key such as `attempts:3` or `// note attempts` is JavaScript that YAML has misread.
    if not isinstance(key, str) or not key.isidentifier():
        return False
    if key in _MISPLACED or key in NOT_MODELLED or key in STORED_NAMES:
        return False
    word, names = key.lower().replace("_", ""), [name.lower() for name in known]
    has_letters_swapped = any(sorted(word) == sorted(name) for name in names)
    return not (has_letters_swapped or get_close_matches(word, names, 1, _SIMILAR_ENOUGH))


def as_stored(key: str, value: Any) -> Any:
    """The value to keep for an unknown job option, which BullMQ stores for processors to read.

    A connection, which may hold a credential, and a value that is not JSON are replaced by True.
    """
    if key in _CONNECTIONS:
        return True
    try:
        to_json(value)
    except TypeError:
        return True
    return value


def name_only(_key: str, _value: Any) -> bool:
    """Replaces an unknown option's value, which nothing reads and which may hold a credential."""
    return True


def lenient(
    ignored: Callable[[str, Any], Any] | None = None,
    keep_null: Collection[str] = (),
    then: Callable[[Json], Json] | None = None,
    misplaced: Collection[str] = (),
) -> Callable[[T], T]:
    """Decorates an option type like `closed`, but nulls and `Unused` options are dropped.

    If `ignored` is given, unknown keys that BullMQ ignores are accepted, and `ignored` gives the
    value to keep for each. Keys in `misplaced` are still refused. Keys in `keep_null` stay in the
    result when they are null. `then` adjusts the result.
    """

    def decorate(kind: Any) -> Any:
        hints = get_type_hints(kind, include_extras=True)
        known = (*hints, *misplaced)
        unused = {name for name, hint in hints.items() if hint == Unused}
        used = hints.keys() - unused

        def check(given: Any, validate: Callable[[Any], Any]) -> Any:
            if not isinstance(given, dict):
                return validate(given)
            if given.keys() <= used and all(value is not None for value in given.values()):
                return validate(given)
            checked: Json = {}
            unchecked: Json = {}
            for key, value in given.items():
                if value is None and key in keep_null:
                    unchecked[key] = None
                elif key in unused or (value is None and (key in used or key in NOT_MODELLED)):
                    continue
                elif ignored is None or key in used or not _is_ignored(key, known):
                    checked[key] = value
                elif value is not None:
                    unchecked[key] = ignored(key, value)
            return validate(checked) | unchecked

        def schema(source: Any, handler: Callable[[Any], CoreSchema]) -> CoreSchema:
            checking = no_info_wrap_validator_function(check, handler(source))
            return no_info_after_validator_function(then, checking) if then else checking

        kind.__get_pydantic_core_schema__ = staticmethod(schema)
        return closed(kind)

    return decorate
