import asyncio
import gc
import os
import random
import subprocess
import sys
import threading

from helpers import EXAMPLES, RECORDED, ROOT, job

import flowsim

RANDOM_LOAD = ROOT / "scenarios" / "random-load.flow.yaml"


def test_the_same_bytes_in_every_process():
    command = [sys.executable, "-m", "flowsim", "run", "--json", *EXAMPLES, *RECORDED]
    outputs = {
        subprocess.check_output(command, env={**os.environ, "PYTHONHASHSEED": seed})
        for seed in ("0", "1", "4242")
    }
    assert len(outputs) == 1
    assert outputs.pop().count(b"\n") == len(EXAMPLES) + len(RECORDED)


def test_the_seed_matters():
    assert flowsim.run(RANDOM_LOAD, seed=1).end_time != flowsim.run(RANDOM_LOAD, seed=2).end_time


def test_an_edit_leaves_other_jobs_ids_and_draws_alone():
    def run_times(names, concurrency):
        children = [{"name": name, "queueName": "q", "count": 3} for name in names]
        result = flowsim.run(
            {
                "flows": [{"name": "root", "queueName": "q", "children": children}],
                "workers": [{"queueName": "q", "opts": {"concurrency": concurrency}}],
                "behaviors": [{"duration": {"distribution": "exponential", "mean": "1h"}}],
            }
        )
        return set(zip(result.jobs.job_id, result.jobs.run_time, strict=True))

    assert run_times(["a", "b"], 1) < run_times(["new", "a", "b"], 4)


def test_a_run_leaves_no_global_state_changed():
    def state():
        return (
            *(random.getstate(), gc.get_threshold(), gc.isenabled(), sys.getrecursionlimit()),
            *(threading.active_count(), asyncio._get_running_loop()),
        )

    async def process(job):
        await asyncio.sleep(1)

    before = state()
    flowsim.run(RANDOM_LOAD, processors={"steps": process})
    assert state() == before


def test_simulations_side_by_side_do_not_meet():
    one, two = flowsim.Simulation(), flowsim.Simulation()
    for sim, duration in ((one, 100), (two, 300)):
        sim.add_flow(job("parent", job("child")))
        sim.add_worker("q", duration=duration)
    one.run_until(150)
    assert (two.run().end_time, one.run().end_time) == (600, 200)


def test_many_runs_in_one_process_agree():
    """The interpreters are shared, and their collectors run at any point."""
    rounds = [[flowsim.run(path).to_json() for path in RECORDED] for _ in range(6)]
    assert all(each == rounds[0] for each in rounds)
