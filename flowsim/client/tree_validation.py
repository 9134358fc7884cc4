"""Validates flow trees of any depth, without recursion."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final

from flowsim.client.codec import Json, to_json
from flowsim.support.validation import MOST_MISTAKES, BadValue, Place, combined, validate

MAX_JOBS = 5_000_000

_PLAIN_KEYS: Final = frozenset(["name", "queueName", "data", "children"])


def check_data(node: Any, key: str = "data") -> None:
    if key in node:
        try:
            to_json(node[key])
        except TypeError as error:
            raise BadValue((key,), f"this cannot be stored as JSON: {error}.") from None


class _NodeValidator:
    """Validates nodes, and remembers those that have only names, data and children.

    Most of a large flow is such nodes, with a few names between them.
    """

    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self._valid: set[tuple[str, str]] = set()

    def copy_of(self, source: Any) -> Json:
        if type(source) is not dict or not _PLAIN_KEYS.issuperset(source):
            return self._validated(source)
        node: Json = source
        name, queue, data = node.get("name"), node.get("queueName"), node.get("data", 0)
        is_plain = type(node.get("children", [])) is list and data is not None
        if not (is_plain and type(name) is str and type(queue) is str):
            return self._validated(source)
        if (name, queue) in self._valid:
            return node.copy()
        copy = self._validated(source)
        if (copy["name"], copy["queueName"]) == (name, queue):
            self._valid.add((name, queue))
        return copy

    def _validated(self, source: Any) -> Json:
        copy: Json = validate(self._kind, source)
        return copy


def validate_trees(
    roots: Sequence[Any],
    root_kind: Any,
    child_kind: Any,
    check: Callable[[Json, bool], None] | None = None,
    mean_count: Callable[[Any], float] = float,
) -> tuple[list[Json], int]:
    """Validated copies of the trees, and the number of jobs in them.

    A BadValue names the mistakes of every node. `check` sees each copy, and whether it is a root.
    A subtree that stands in several places is visited once, so the cost follows the size of the
    input and not that of the flow. `mean_count` says how many copies a node's `count` makes.
    """
    done: dict[tuple[int, bool], tuple[Json, float]] = {}
    top: Json = {"children": []}
    # For each node on the way down: its source, its copy, and its children that are left.
    path: list[tuple[Any, Json, Iterator[Any]]] = [(None, top, iter(roots))]
    sizes = [0.0]
    open_ids: set[int] = set()
    mistakes: list[BadValue] = []
    roots_checked, children_checked = _NodeValidator(root_kind), _NodeValidator(child_kind)

    def note(invalid: BadValue, is_last: bool = False) -> None:
        place: Place = tuple(s for _, up, _ in path for s in ("children", len(up["children"])))
        mistakes.append(invalid.under(*place[1:]))
        if is_last or len(mistakes) == MOST_MISTAKES:
            raise combined(mistakes) from None

    def copies_of(copy: Json) -> float:
        return mean_count(copy["count"]) if "count" in copy else 1.0

    def adopt(copy: Json, size: float) -> None:
        sizes[-1] += size
        if sizes[-1] > MAX_JOBS:
            problem = f"this makes at least {sizes[-1]:,.0f} jobs, and the limit is {MAX_JOBS:,}."
            note(BadValue((), f"{problem} Use fewer copies."), is_last=True)
        path[-1][1]["children"].append(copy)

    while True:
        for source in path[-1][2]:
            is_root = len(path) == 1
            if known := done.get((id(source), is_root)):
                adopt(*known)
                continue
            if id(source) in open_ids:
                problem = "this job is its own ancestor. A flow must be a tree."
                note(BadValue((), problem), is_last=True)
            try:
                copy = (roots_checked if is_root else children_checked).copy_of(source)
                check_data(copy)
                if not is_root and "parent" in copy.get("opts", ()):
                    problem = "only a flow's root takes a parent; a child's is the job above it."
                    raise BadValue(("opts", "parent"), problem)
                if check:
                    check(copy, is_root)
            except BadValue as invalid:
                note(invalid)
                children = source.get("children") if isinstance(source, dict) else None
                copy = {"children": children if isinstance(children, list) else []}
            if not copy.get("children"):
                copy["children"], size = [], copies_of(copy) * copy.get("chain", 1)
                done[id(source), is_root] = copy, size
                adopt(copy, size)
                continue
            path.append((source, copy, iter(copy["children"])))
            copy["children"] = []
            sizes.append(0)
            open_ids.add(id(source))
            break
        else:
            if len(path) == 1:
                if mistakes:
                    raise combined(mistakes)
                done.clear()  # compiled closures form a cycle, which would keep it for long
                return top["children"], round(sizes[0])
            source, copy, _ = path.pop()
            open_ids.remove(id(source))
            size = copies_of(copy) * (copy.get("chain", 1) + sizes.pop())
            done[id(source), len(path) == 1] = copy, size
            adopt(copy, size)
