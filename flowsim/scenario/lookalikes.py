"""Catches misspelt names of queues and jobs, which BullMQ would silently take as other names."""

import re
import unicodedata
from collections.abc import Collection
from difflib import get_close_matches

from flowsim.client.codec import Json
from flowsim.scenario.copies import Declarations
from flowsim.support.globs import is_glob
from flowsim.support.validation import BadValue

_MOST_NAMES_TO_COMPARE = 2000


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().strip().removesuffix(".")


def _both(one: str, other: str) -> str:
    """Quotes two names, with escapes if they would otherwise look the same."""
    same_to_the_eye = unicodedata.normalize("NFC", one) == unicodedata.normalize("NFC", other)
    return f"{one!a} and {other!a}" if same_to_the_eye else f"{one!r} and {other!r}"


def check_queue_names(used: Collection[str], served: Collection[str]) -> None:
    spellings: dict[str, str] = {}
    for name in [*served, *used]:
        first = spellings.setdefault(_folded(name), name)
        if first != name and not all(each in used and each in served for each in (first, name)):
            problem = f"{_both(first, name)} are two queues to BullMQ. Spell them alike."
            raise BadValue(("workers",), problem)


def check_behavior_names(behaviors: list[Json], jobs: Declarations) -> None:
    """Refuses a `match` that fits no job, if it nearly spells a job that has no behavior."""
    known: dict[str, Collection[str]] = {
        "name": jobs.by_name,
        "queueName": dict.fromkeys(queue for _, queue in jobs.queues),
    }
    for key, names in known.items():
        patterns = [behavior.get("match", {}).get(key) for behavior in behaviors]
        taken = set(patterns)
        free = [name for name in names if name not in taken][:_MOST_NAMES_TO_COMPARE]
        unmatched = [p for p in patterns if p and p not in names and not is_glob(p)]
        for pattern in unmatched[:20]:
            # Names that differ just in a number are more likely different jobs.
            others = {
                _folded(n): n for n in free if re.sub(r"\d", "", n) != re.sub(r"\d", "", pattern)
            }
            if near := get_close_matches(_folded(pattern), others, 1, 0.85):
                problem = f"this fits no job: {_both(pattern, others[near[0]])} differ. Correct it."
                raise BadValue(("behaviors", patterns.index(pattern), "match", key), problem)
