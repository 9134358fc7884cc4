"""Spreads runs over processes, so that the answer is the same for any number of them."""

import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import cloudpickle
from joblib import Parallel, delayed
from joblib.parallel import LokyBackend, get_active_backend

from flowsim.client.options import PositiveCount
from flowsim.support.errors import InputError
from flowsim.support.garbage import collecting_rarely
from flowsim.support.progress import progress_bar
from flowsim.support.validation import validate

T = TypeVar("T")
R = TypeVar("R")

INTERRUPTED = "Interrupted."

# Work is counted in simulated jobs.
COST_OF_A_RUN = 10
_COST_OF_STARTING_PROCESSES = 20_000
_COST_OF_USING_PROCESSES = 600

# joblib keeps its processes for later batches, so many small batches repay starting them too.
_work_without_user_code = 0


@dataclass
class Batch(Generic[R]):
    """What each run returned, or the error that it broke off with, by its item's position."""

    results: dict[int, R]
    errors: dict[int, str]
    stopped_by: str | None  # why the other items were not run


def run_all(
    function: Callable[[T], R],
    items: Sequence[T],
    jobs_per_run: int,
    processes: int | None,
    label: str | None,
    code_id: object = None,
) -> Batch[R]:
    """Calls `function` on each item. Neither an error nor Ctrl-C loses the runs that finished.

    `label` names the progress bar. With None, there is no bar. `code_id` stands for the user's code
    in one study, and is None if there is none.
    """
    work = len(items) * (jobs_per_run + COST_OF_A_RUN)
    asked = validate(PositiveCount | None, processes, "processes")
    parallel = Parallel(
        _process_count(function, asked, _is_worth_spreading(work, code_id is not None)),
        return_as="generator_unordered",
        **_options_for_processes(code_id),
    )
    tasks = (delayed(_guarded)(function, *numbered) for numbered in enumerate(items))
    done, stopped_by = [], None
    bar = progress_bar(len(items), f"runs ({label})", delay=1, disable=label is None)
    with bar, warnings.catch_warnings(), collecting_rarely():
        warnings.filterwarnings("ignore", ".* tasks .*", UserWarning)  # that Ctrl-C cancelled
        try:
            with closing(parallel(tasks)) as endings:
                for ending in endings:
                    done.append(ending)
                    bar.update()
        except KeyboardInterrupt:
            stopped_by = INTERRUPTED
        except BrokenExecutor:
            stopped_by = "A process died, perhaps for lack of memory; try fewer processes."
    done.sort()
    results = {number: result for number, result, error in done if error is None}
    errors = {number: error for number, _, error in done if error is not None}
    return Batch(results, errors, stopped_by)


def _is_worth_spreading(work: int, has_user_code: bool) -> bool:
    """Whether a batch is likely to end sooner in several processes than in this one.

    Small batches add up, since joblib keeps its processes. But users' code can tell where it runs,
    so with such code the answer depends on this batch alone.
    """
    global _work_without_user_code
    if has_user_code:
        return work >= _COST_OF_STARTING_PROCESSES
    _work_without_user_code += work
    is_repaid = _work_without_user_code >= _COST_OF_STARTING_PROCESSES
    return is_repaid and work >= _COST_OF_USING_PROCESSES


def _process_count(function: object, asked: int | None, is_worth_spreading: bool) -> int:
    """joblib's `n_jobs`, in which -1 means all cores."""
    backend, configured = get_active_backend()
    is_local = isinstance(backend, LokyBackend)
    count: int = asked or configured or (-1 if is_worth_spreading or not is_local else 1)
    if count != 1:
        try:
            cloudpickle.dumps(function)
        except InputError:  # it holds something that cannot leave this process
            if asked or not is_local:
                raise
            return 1
    return count


def _options_for_processes(code_id: object) -> dict[str, Any]:
    """joblib's options for the processes that it starts on this machine.

    It keeps those processes for as long as the options are the same. So they include all that a
    process takes from this one as it starts, and a study never gets an earlier study's imports.
    """
    if not isinstance(get_active_backend()[0], LokyBackend):
        return {}
    inherited = code_id, list(sys.path), os.getcwd(), dict(os.environ)
    return {"initializer": _exit_with, "initargs": (os.getpid(), inherited)}


def _exit_with(study: int, _inherited: object) -> None:
    """Ends this worker process if the study's process is killed. joblib would leave it running."""

    def watch() -> None:
        while os.getppid() == study:
            time.sleep(1)
        os._exit(1)

    if os.getppid() == study:
        threading.Thread(target=watch, daemon=True).start()


def _guarded(function: Callable[[T], R], number: int, item: T) -> tuple[int, R | None, str | None]:
    """The item's position, with what its run returned or else the first line of its error."""
    try:
        return number, function(item), None
    except Exception as error:
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        return number, None, kind + str(error).partition("\n")[0]
