"""Spreads runs over processes, so that the answer is the same for any number of them."""

import gc
import multiprocessing
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, Generic, TypeVar

import cloudpickle
from joblib import Parallel, delayed, effective_n_jobs
from joblib.parallel import LokyBackend, get_active_backend

from flowsim.client.options import PositiveCount
from flowsim.support.errors import InputError
from flowsim.support.garbage import collecting_rarely
from flowsim.support.progress import progress_bar
from flowsim.support.validation import validate

T = TypeVar("T")
R = TypeVar("R")

# The position of an item, and what its run returned or else its error.
Ending = tuple[int, Any, str | None]
Endings = Generator[Ending, None, None]

INTERRUPTED = "Interrupted."

# In jobs simulated. Less work is over before the other processes would have started.
_WORTH_NEW_PROCESSES = 20_000
_WORTH_FORKING = 600
COST_OF_A_RUN = 10


@dataclass
class Batch(Generic[R]):
    """By the position of their items: what runs returned, and why others broke off."""

    results: dict[int, R]
    errors: dict[int, str]
    stopped_by: str | None  # what kept the rest from running


def run_all(
    function: Callable[[T], R],
    items: Sequence[T],
    jobs_per_run: int,
    processes: int | None,
    label: str | None,
    may_fork: bool = False,
) -> Batch[R]:
    """Neither an error in one run nor Ctrl-C loses the runs that have finished.

    `may_fork` promises that runs use nothing that this process has open, such as a socket.
    """
    work = len(items) * (jobs_per_run + COST_OF_A_RUN)
    processes = validate(PositiveCount | None, processes, "processes")
    done, stopped_by = [], None
    bar = progress_bar(len(items), f"runs ({label})", delay=1, disable=label is None)
    with bar, warnings.catch_warnings(), collecting_rarely():
        warnings.filterwarnings("ignore", ".* tasks .*", UserWarning)  # cancelled by Ctrl-C
        # Python counts the idle threads of numerical libraries, which are safe to fork.
        warnings.filterwarnings("ignore", ".* is multi-threaded", DeprecationWarning)
        try:
            with closing(_endings(function, items, work, processes, may_fork)) as endings:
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


def _endings(
    function: Callable[[T], R], items: Sequence[T], work: int, asked: int | None, may_fork: bool
) -> Endings:
    backend, configured = get_active_backend()
    is_local = isinstance(backend, LokyBackend)
    can_fork = may_fork and is_local and sys.platform == "linux" and _is_safe_to_fork()
    is_small = is_local and work < (_WORTH_FORKING if can_fork else _WORTH_NEW_PROCESSES)
    processes = asked or configured or (1 if is_small else -1)
    if processes != 1 and not can_fork:
        try:
            cloudpickle.dumps(function)
        except InputError:  # it holds something that cannot leave this process
            if asked or not is_local:
                raise
            processes = 1
    if can_fork and (count := min(effective_n_jobs(processes), len(items))) > 1:
        yield from _in_forks(function, items, count)
    else:
        tasks = (delayed(_guarded)(function, number, item) for number, item in enumerate(items))
        yield from Parallel(1 if can_fork else processes, return_as="generator_unordered")(tasks)


def _is_safe_to_fork() -> bool:
    return threading.active_count() == 1 and not multiprocessing.current_process().daemon


def _guarded(function: Callable[[T], R], number: int, item: T) -> Ending:
    try:
        return number, function(item), None
    except Exception as error:
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        return number, None, kind + str(error).partition("\n")[0]


def _in_forks(function: Callable[[T], R], items: Sequence[T], count: int) -> Endings:
    """A fork starts in milliseconds, where a new process needs a second to import flowsim."""
    context = multiprocessing.get_context("fork")
    taken = context.Value("q", 0)
    readers: list[Connection[Any, Any]] = []

    def work(writer: "Connection[Any, Any]") -> None:
        gc.freeze()  # the parent's garbage may have finalizers that clean up after it
        for reader in readers:
            reader.close()  # so that sending fails once the parent is gone
        with suppress(KeyboardInterrupt, BrokenPipeError):
            while True:
                with taken.get_lock():
                    number, taken.value = taken.value, taken.value + 1
                if number >= len(items):
                    return writer.send(None)
                writer.send(_guarded(function, number, items[number]))

    children = []
    try:
        for _ in range(count):
            reader, writer = context.Pipe(duplex=False)
            readers.append(reader)
            with writer:
                child = context.Process(target=work, args=[writer], daemon=True)
                child.start()
                children.append(child)
        sending = list(readers)
        while sending:
            for ready in wait(sending):
                assert isinstance(ready, Connection)
                try:
                    ending = ready.recv()
                except (EOFError, OSError):
                    raise BrokenExecutor from None
                if ending is None:
                    sending.remove(ready)
                else:
                    yield ending
    finally:
        for child in children:
            child.kill()
            child.join()
        for reader in readers:
            reader.close()
