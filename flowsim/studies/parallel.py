"""Spreads runs over processes, so that the answer is the same for any number of them."""

import pickle
import sys
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from typing import Any, Generic, TypeVar

import cloudpickle
from joblib import Parallel, delayed
from joblib.parallel import LokyBackend, get_active_backend

from flowsim.client.codec import Json
from flowsim.client.options import PositiveCount
from flowsim.errors import InputError
from flowsim.progress import progress_bar
from flowsim.scenario.running import Options, attached, check_option_names, staged
from flowsim.simulation.simulation import Simulation
from flowsim.validation import validate

T = TypeVar("T")
R = TypeVar("R")

INTERRUPTED = "Interrupted."

# In jobs simulated. Less work is over before other processes would have started.
_WORTH_PROCESSES = 20_000
_COST_OF_A_RUN = 10
_KEPT = {"host", "port", "db", "decode_responses", "encoding", "protocol", "socket_timeout"}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        """An application's clients hold locks but no state, so each run gets new ones."""
        kind: Any = type(obj)
        match kind.__module__, kind.__name__:
            case "bullmq.queue", "Queue":
                return kind, (obj.name, obj.opts)
            case "bullmq.flow_producer", "FlowProducer":
                return kind, (obj.opts,)
            case "redis.asyncio.client", "Redis":
                options = obj.connection_pool.connection_kwargs
                return partial(kind, **{key: options[key] for key in _KEPT & options.keys()}), ()
        return super().reducer_override(obj)


def freeze(functions: Sequence[Any], whole: object) -> bytes:
    """Pickle `whole` with the variables that its functions use, so each run gets a copy."""
    names = {getattr(getattr(each, "func", each), "__module__", None) for each in functions}
    names -= cloudpickle.list_registry_pickle_by_value()
    modules = [sys.modules[name] for name in names if name in sys.modules]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        _Pickler(file := BytesIO()).dump(whole)
        return file.getvalue()
    except Exception as error:
        raise InputError(
            f"each run needs its own copy of the functions and of what they use, but: {error}."
            " Make that object inside the function."
        ) from None
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


class Setup:
    """The options of a study's runs. Each run has its own copy of the user's functions."""

    def __init__(self, options: Options, check: Callable[..., object] | None = None) -> None:
        check_option_names(options)
        processors = dict(options.get("processors") or {})
        self.attached, app = attached(options), options.get("app")
        self._code = freeze([*processors.values(), app, check], (processors, app, check))
        self._options: Options = {**options, "seed": None, "processors": None, "app": None}

    def weigh(self, jobs: int) -> int:
        """The work of a run, in jobs of a scenario."""
        return 40 * (jobs + _COST_OF_A_RUN) if self.attached.has_app else jobs

    def stage(
        self, scenario: Json, engine: str | None = None, progress: bool = False
    ) -> tuple[Simulation, Any]:
        """The simulation, and the check that shares its processors' variables."""
        processors, app, check = pickle.loads(self._code)
        options: Options = {
            **self._options,
            "processors": processors,
            "app": app,
            "progress": progress,
        }
        return staged(scenario, {**options, "engine": engine} if engine else options), check


@dataclass
class Batch(Generic[R]):
    """By the position of their items: what runs returned, and why others broke off."""

    results: dict[int, R]
    errors: dict[int, str]
    stopped_by: str | None  # what kept the rest from running


def _guarded(function: Callable[[T], R], number: int, item: T) -> tuple[int, R | None, str | None]:
    try:
        return number, function(item), None
    except Exception as error:
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        return number, None, kind + str(error).partition("\n")[0]


def run_all(
    function: Callable[[T], R],
    items: Sequence[T],
    jobs_per_run: int,
    processes: int | None,
    label: str | None,
) -> Batch[R]:
    """Neither an error in one run nor Ctrl-C loses the runs that have finished."""
    if validate(PositiveCount | None, processes, "processes") is None:
        backend, chosen = get_active_backend()
        is_small = len(items) * (jobs_per_run + _COST_OF_A_RUN) < _WORTH_PROCESSES
        processes = chosen or (1 if is_small and isinstance(backend, LokyBackend) else -1)
    tasks = (delayed(_guarded)(function, number, item) for number, item in enumerate(items))
    done, stopped_by = [], None
    bar = progress_bar(len(items), f"runs ({label})", delay=1, disable=label is None)
    with bar, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* tasks .*", UserWarning)  # cancelled by Ctrl-C
        try:
            for ending in Parallel(processes, return_as="generator_unordered")(tasks):
                done.append(ending)
                bar.update()
        except KeyboardInterrupt:
            stopped_by = INTERRUPTED
        except BrokenExecutor:
            stopped_by = "A process died, perhaps for lack of memory; try fewer processes."
    done.sort()
    results = {number: result for number, result, error in done if error is None}
    return Batch(results, {number: error for number, _, error in done if error}, stopped_by)
