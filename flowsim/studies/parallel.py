"""Spreads runs over processes, so that the answer is the same for any number of them."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import cloudpickle
from joblib import Parallel, delayed

from flowsim.errors import InputError
from flowsim.simulation.progress import progress_bar

T = TypeVar("T")
R = TypeVar("R")

# In jobs simulated. Less work is over before other processes would have started.
_WORTH_PROCESSES = 20_000
_JOBS_PER_BATCH = 2000


def freeze(functions: Sequence[Any], whole: object) -> bytes:
    """Pickle `whole` with the variables that its functions use, so each run gets a copy."""
    names = {getattr(getattr(each, "func", each), "__module__", None) for each in functions}
    names -= cloudpickle.list_registry_pickle_by_value()
    modules = [sys.modules[name] for name in names if name in sys.modules]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(whole))
    except Exception as error:
        raise InputError(
            f"each run needs its own copy of the functions and of what they use, but: {error}."
            " Make that object inside the function."
        ) from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _each(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    return [function(item) for item in items]


def run_all(
    function: Callable[[T], R],
    items: Sequence[T],
    jobs_per_run: int,
    processes: int | None,
    label: str | None,
) -> list[R]:
    """The results in order. After Ctrl-C, those that were finished."""
    size = max(_JOBS_PER_BATCH // (jobs_per_run + 10), 1)
    if processes is None:
        processes = -1 if len(items) * (jobs_per_run + 10) > _WORTH_PROCESSES else 1
    batches = (delayed(_each)(function, items[at : at + size]) for at in range(0, len(items), size))
    results: list[R] = []
    bar = progress_bar(len(items), f"runs ({label})", delay=1, disable=label is None)
    with bar, suppress(KeyboardInterrupt):
        for finished in Parallel(processes, return_as="generator")(batches):
            results += finished
            bar.update(len(finished))
    return results
