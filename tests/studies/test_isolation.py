"""Each run of a study starts from the same state of the user's code, wherever that is kept."""

import sys
import threading
from importlib import import_module

import joblib
import pytest
from helpers import job

import flowsim

SCENARIO = {"flows": [job("root", job("child", queue="c"))], "workers": [{"queueName": "c"}]}

HELPER = """
import collections, functools, itertools, os, queue, random, threading, unittest.mock
from os import environ
import numpy

LOCK, MISSING = threading.Lock(), object()
calls, count, limit = [], 0, 0
nested = {"deep": [collections.Counter()]}
numbers, array, chance = itertools.count(1), numpy.zeros(1), random.Random(1)
next_number = itertools.count(1).__next__
pipe, mock = queue.Queue(), unittest.mock.Mock()

class Ledger:
    __slots__ = ("total",)
    made = 0
    shared = set()

ledger = Ledger()

def bump(step=MISSING):
    global count
    with LOCK:
        count += 1 if step is MISSING else 100
    return count

def remembering(seen=[], ids=itertools.count(1)):
    seen.append(1)
    return len(seen) * next(ids)

def make_counter():
    n = 0
    def counter():
        nonlocal n
        return (n := n + 1)
    return counter

closure = make_counter()

@functools.lru_cache
def cached():
    return []
"""

# Each of these is 1 the first time that it is evaluated.
PROCESSOR = """
import helper
from helper import Ledger, calls, ledger

own = 0

def process(job):
    global own
    import lazy
    own += 1
    for held in calls, lazy.calls, helper.cached():
        held.append(1)
    helper.nested["deep"][0]["n"] += 1
    helper.array[0] += 1
    helper.pipe.put(1)
    helper.mock.charge()
    helper.added = getattr(helper, "added", 0) + 1
    ledger.total = getattr(ledger, "total", 0) + 1
    Ledger.made += 1
    Ledger.shared.add(len(Ledger.shared))
    found = {
        "own global": own,
        "a list under two names": len(helper.calls),
        "a module imported in the function": len(lazy.calls),
        "global": helper.bump() * helper.count,
        "new global": helper.added,
        "nested": helper.nested["deep"][0]["n"],
        "iterator": next(helper.numbers),
        "bound method": helper.next_number(),
        "array": helper.array[0],
        "random": helper.chance.random() == helper.random.Random(1).random(),
        "queue": helper.pipe.qsize(),
        "mock": helper.mock.charge.call_count,
        "slot": ledger.total,
        "class": Ledger.made * len(Ledger.shared),
        "default argument": helper.remembering(),
        "closure": helper.closure(),
        "cache": len(helper.cached()),
        "set before the study": helper.limit,
        "a library's own": helper.environ is helper.os.environ,
    }
    assert not [name for name in found if found[name] != 1], found
"""


@pytest.fixture
def modules(tmp_path, monkeypatch):
    sources = {"helper": HELPER, "lazy": "calls = []", "processor": PROCESSOR}
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    helper, processor = import_module("helper"), import_module("processor")
    helper.limit = 1
    yield helper, {"c": processor.process}
    for name in sources:
        sys.modules.pop(name, None)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_sweep(modules, processes):
    helper, processors = modules
    runs = flowsim.sweep(SCENARIO, seeds=6, processes=processes, processors=processors).runs
    assert (list(runs.error.dropna()), list(runs.failed)) == ([], [0] * 6)
    assert (helper.calls, helper.count, next(helper.numbers)) == ([], 0, 1)
    assert not hasattr(helper, "added")


def test_processes_do_not_keep_what_an_earlier_study_imported(tmp_path, monkeypatch):
    def process(job):
        import limits

        assert limits.MOST == 2

    for most, failed in (1, 1), (2, 0):
        (folder := tmp_path / str(most)).mkdir()
        (folder / "limits.py").write_text(f"MOST = {most}")
        monkeypatch.syspath_prepend(folder)
        runs = flowsim.sweep(SCENARIO, seeds=2, processes=2, processors={"c": process}).runs
        assert len(runs.error.dropna()) == 2 * failed
        assert len(runs) == 2


def test_a_comparison_and_a_search(modules):
    helper, processors = modules
    results = flowsim.compare(SCENARIO, processors=processors).results.values()
    assert [result.jobs.state[1] for result in results] == ["completed"] * 5
    options = {"vary": "durations", "max_runs": 5, "processors": processors}
    found = flowsim.explore(SCENARIO, lambda _: len(helper.calls) == 1, **options)
    assert (found.finds, found.errors, found.runs > 1) == ([], [], True)


def test_what_cannot_be_reset_is_refused():
    numbers = (n for n in range(9))
    with pytest.raises(flowsim.InputError, match="generator object cannot be copied"):
        flowsim.compare(SCENARIO, processors={"c": lambda job: next(numbers)})


def test_a_backoff_strategy_in_a_scenario():
    delays = [3000, 2000, 1000]
    worker = {"queueName": "q", "opts": {"settings": {"backoffStrategy": lambda *_: delays.pop()}}}
    scenario = {
        "flows": [job("j", attempts=2, backoff={"type": "own"})],
        "workers": [worker],
        "behaviors": [{"failAttempts": 1}],
    }
    for source in scenario, lambda: scenario:
        assert list(flowsim.sweep(source, seeds=3).runs.end_time) == [1000] * 3


def test_a_lock_keeps_a_study_in_one_process():
    lock = threading.Lock()
    options = {"seeds": 2, "processors": {"c": lambda job: lock.locked()}}
    with joblib.parallel_config(n_jobs=2):
        assert flowsim.sweep(SCENARIO, **options).table.runs[0] == 2
    with pytest.raises(flowsim.InputError, match="use one process"):
        flowsim.sweep(SCENARIO, processes=2, **options)
