"""Expected values are from arithmetic, probability and queueing theory."""

import math
import os
import signal
import subprocess
import sys

import joblib
import pandas as pd
import pytest
import simpy
from helpers import ROOT, flowsim_command
from matplotlib.figure import Figure

import flowsim
from flowsim import trees

IMPORT = ROOT / "scenarios" / "import.flow.yaml"


def fan_out(count=12, flows=1, **behavior):
    leaf = {"name": "leaf", "queueName": "q", "count": count}
    return {
        "flows": [
            {"name": "root", "queueName": "top", "children": [leaf], "count": flows, "every": "1h"}
        ],
        "workers": [{"queueName": "q"}, {"queueName": "top"}],
        "behaviors": [{"match": {"name": "leaf"}, "duration": 100, **behavior}],
    }


@pytest.mark.parametrize(
    ("flow", "jobs", "depth", "leaves"),
    [
        (trees.wide(50), 51, 1, 50),
        (trees.chain(3000), 3000, 2999, 1),
        (trees.chain(1), 1, 0, 0),
        (trees.balanced(3, 4), 121, 4, 81),
    ],
    ids=["wide", "chain", "one", "balanced"],
)
def test_trees(flow, jobs, depth, leaves):
    table = flowsim.run({"flows": [flow], "workers": [{"queueName": "work"}]}).jobs
    assert (len(table), table.depth.max(), sum(table.name == "leaf")) == (jobs, depth, leaves)


def test_random_trees(sim):
    assert trees.random(50, 1) == trees.random(50, 1) != trees.random(50, 2)
    sim.add_flow(trees.random(2000, opts={"failParentOnFailure": True}))
    jobs = sim.result().jobs
    # In a random recursive tree, half the nodes are leaves and the mean depth is H(n) - 1.
    assert sum(jobs.name == "leaf") == pytest.approx(1000, abs=60)
    assert jobs.depth.mean() == pytest.approx(math.log(2000) + 0.577 - 1, abs=1.8)
    assert jobs.policy.isna().sum() == 1
    with pytest.raises(flowsim.InputError, match="over 5,000,000 jobs"):
        trees.balanced(10, 10**9)


def test_width_workers_and_concurrency():
    vary = {"width": [12, 25], "workers@q": [1, 3], "concurrency": [1, 2]}
    for row in flowsim.sweep(fan_out(), vary, seeds=1).table.to_dict("records"):
        slots = row["workers@q"] * row["concurrency"]
        end = math.ceil(row["width"] / slots) * 100
        assert (row["end_time"], row["latency_p95"]) == (end, end)
        assert row["throughput"] == pytest.approx(1000 * (row["width"] + 1) / end)
        all_slots = slots + row["concurrency"]
        assert row["utilisation"] == pytest.approx(row["width"] * 100 / (all_slots * end))


def test_depth_limiter_paths_and_functions():
    def ends(scenario, vary):
        return list(flowsim.sweep(scenario, vary, seeds=1).table.end_time)

    def chain(links):
        return {"flows": [trees.chain(links, queue="q")], "workers": [{"queueName": "q"}]} | {
            "behaviors": [{"duration": 7}]
        }

    assert ends(fan_out(1), {"depth@leaf": [1, 5]}) == [100, 500]
    assert ends(fan_out(), {"limiter@q": [None, "2/s"]}) == [1200, 5200]
    assert ends(fan_out(), {"behaviors[0].duration": [10, "1s"]}) == [120, 12_000]
    assert ends(chain, {"links": range(2, 4)}) == [14, 21]


def test_failure_rates_and_policies_share_their_draws():
    vary = {"policy": ["default", "failParentOnFailure"], "failure_rate": [0.05, 0.2]}
    found = flowsim.sweep(fan_out(5, flows=10), vary, seeds=30)
    default, failing = (found.table[found.table.policy == name] for name in vary["policy"])
    assert list(default.stuck) == list(failing.failed)
    for row in default.itertuples():
        assert row.stuck_low < 1 - (1 - row.failure_rate) ** 5 < row.stuck_high
    by_rate = found.runs.query("policy == 'default'").groupby("failure_rate").stuck
    assert all(map(float.__le__, *(list(shares) for _, shares in by_rate)))
    ax = found.plot("stuck", ax=Figure().add_subplot())
    assert list(ax.lines[0].get_ydata()) == [default.stuck.iloc[0], 0]


def test_fewest_workers():
    # 100 jobs of 100 ms in ten rounds take ten workers; nine need twelve rounds.
    answer = flowsim.fewest_workers(fan_out(100), "1s", queue="q", seeds=2)
    assert answer.workers == 10
    assert "With 9, 0% are on time" in repr(answer)
    too_soon = flowsim.fewest_workers(fan_out(20), 99, queue="q", seeds=2)
    assert (too_soon.workers, "The best deadline is 100ms" in repr(too_soon)) == (None, True)
    lost = flowsim.fewest_workers(fan_out(failRate=0.2), "1h", seeds=10)
    assert (lost.workers, "has no failure policy" in repr(lost)) == (None, True)


def stream(rate):
    """Each worker does ten of these jobs a second."""
    return {
        "flows": [{"name": "j", "queueName": "q", "arrivals": {"rate": rate, "for": "4s"}}],
        "workers": [{"queueName": "q"}],
        "behaviors": [{"duration": 100}],
    }


def test_workers_that_meet_a_deadline_only_because_the_arrivals_stop():
    answer = flowsim.fewest_workers(stream("25/s"), "30s", seeds=4)
    assert answer.workers == 1
    assert "for longer takes at least 3 workers" in repr(answer)
    assert "Overloaded with workers=1" in repr(answer.tried)
    ax = answer.plot(ax=Figure().subplots())
    assert list(ax.lines[-1].get_ydata()) == [30_000] * 2
    assert ax.get_ylim()[1] > 30_000
    relaxed = flowsim.fewest_workers(stream("5/s"), "30s", seeds=4)
    assert "only because" not in repr(relaxed)
    assert "Overloaded" not in repr(relaxed.tried)


@pytest.mark.parametrize(("count", "seeds"), [(2, 20), (30, 5)])
def test_a_larger_scenario_gets_fewer_seeds(monkeypatch, count, seeds):
    monkeypatch.setattr("flowsim.studies.sweeps.runs._JOBS_FOR_A_VARIANT", 40)
    assert list(flowsim.fewest_workers(jobs(count), "1h").tried.table.runs) == [seeds]


def jobs(count=10, workers=({"queueName": "q"},), **rest):
    flows = [{"name": "j", "queueName": "q", "count": count}]
    return {"flows": flows, "workers": list(workers), "behaviors": [{"duration": 1000}], **rest}


def test_fewest_workers_for_one_queue_with_a_late_pool():
    idle = {"queueName": "idle", "opts": {"concurrency": 9}}
    answer = flowsim.fewest_workers(
        jobs(workers=[{"queueName": "q"}, idle]), "2s", queue="q", seeds=1
    )
    assert (answer.workers, answer.tried.table.utilisation[0]) == (5, 1)
    late = jobs(workers=[{"queueName": "q"}, {"queueName": "q", "at": "1h"}])
    assert flowsim.fewest_workers(late, "2s", seeds=1).workers == 5


@pytest.mark.parametrize("victim", ["w-2", "w-8"])
def test_fewest_workers_when_one_of_the_pool_is_lost(victim):
    pool = {"queueName": "q", "name": "w", "count": 8}
    scenario = jobs(workers=[pool], actions=[{"worker": victim, "call": "close"}])
    scenario["flows"][0]["at"] = 1
    assert flowsim.fewest_workers(scenario, "2s", seeds=1).workers == 5 + 1


def test_fewest_workers_when_round_trips_and_not_slots_are_the_limit():
    # A worker fetches one job in each round trip, however many slots it has.
    scenario = jobs(40, [{"queueName": "q", "opts": {"concurrency": 100}}], latency=100)
    ends = flowsim.sweep(scenario, {"workers": range(1, 13)}, seeds=1).table
    fewest = ends.workers[ends.end_time <= 1700].min()
    assert flowsim.fewest_workers(scenario, 1700, 1, seeds=1).workers == fewest > 4


def test_figures_by_queue_and_by_kind_of_flow_after_a_warm_up():
    scenario = {
        "flows": [
            {"name": "early", "queueName": "fast", "count": 5},
            {"name": "small", "queueName": "fast", "count": 10, "every": "1s", "at": "10s"},
            {"name": "big", "queueName": "slow", "count": 10, "every": "1s", "at": "10s"},
        ],
        "workers": [{"queueName": "fast"}, {"queueName": "slow"}],
        "behaviors": [{"match": {"name": "big"}, "duration": "2s"}, {"duration": 500}],
        "until": "20s",
    }
    found = flowsim.sweep(scenario, {"workers@slow": [1, 4]}, seeds=2, warmup="10s")
    assert found.flows[["name", "flows", "latency_p95", "open"]].values.tolist() == [
        ["small", 20, 500, 0],
        ["big", 20, 6000, 0.5],
        ["small", 20, 500, 0],
        ["big", 20, 2000, 0.1],
    ]
    assert found.queues[["queue_name", "utilisation", "backlog"]].values.tolist()[:2] == [
        ["fast", 0.5, 0],
        ["slow", 1, 4],
    ]
    assert "Up to 25% of flows were still open" in repr(found)
    ax = found.plot("latency_p95", ax=Figure().add_subplot())
    assert list(ax.lines[1].get_xdata()) == [1]  # marked as too low


def test_load_multiplies_the_arrivals():
    flow = {"name": "j", "queueName": "q", "arrivals": {"rate": "2/s", "for": "100s"}}
    scenario = {**jobs(), "flows": [flow], "behaviors": [{"duration": 100}]}
    found = flowsim.sweep(scenario, {"load": [1, 4]}, seeds=2).table
    assert list(found.utilisation) == pytest.approx([0.2, 0.8], rel=0.12)
    steady = jobs()
    steady["flows"][0]["every"] = "1s"
    assert flowsim.fewest_workers(steady, "1s", load=4, seeds=1).workers == 4


def test_fewest_workers_finds_an_autoscalers_maximum():
    def answer(deadline, backlog_per_worker):
        rule = {"min": 1, "max": 2, "backlogPerWorker": backlog_per_worker, "every": 100}
        pool = {"queueName": "q", "autoscale": rule}
        return flowsim.fewest_workers(jobs(12, [pool]), deadline, 1, seeds=1)

    # Three rounds of a second each, after the autoscaler has first looked.
    assert repr(answer("3.5s", 1)).startswith("A maximum of 4 workers on 'q' completes")
    timid = answer("3.5s", 6)  # it never asks for more than two
    assert (timid.workers, timid.tried.table.workers.max()) == (None, 4)


def test_a_process_that_dies_is_reported():
    code = (
        "import os; from flowsim.studies.parallel import run_all\n"
        "run = lambda n: os._exit(1) if n == 9 else n * n\n"
        "print(run_all(run, range(4), 0, 2, None))\n"
        "print(run_all(run, range(10), 0, 2, None).stopped_by)"
    )
    lines = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert "{0: 0, 1: 1, 2: 4, 3: 9}" in lines[0]
    assert lines[1].startswith("A process died")


@pytest.mark.slow
def test_worker_processes_end_when_the_study_is_killed():
    code = (
        "import os, time; from flowsim.studies.parallel import run_all\n"
        "run = lambda n: (print(os.getpid(), flush=True), time.sleep(100))\n"
        "run_all(run, range(2), 0, 2, None)"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as study:
        try:
            assert all(study.stdout.readline() for _ in range(2))
        finally:
            study.kill()
        study.communicate(timeout=30)  # the workers hold the pipe open for as long as they live


def model(workers=1, policy=None, seed=0):
    sim = flowsim.Simulation(seed=seed)
    leaves = [{"name": "leaf", "queueName": "q", "opts": policy or {}}] * 12
    sim.add_flow({"name": "root", "queueName": "top", "children": leaves})
    sim.add_worker("top")
    for _ in range(workers):
        sim.add_worker("q", lambda job: 1 / (policy is None), duration=100)
    return sim


def test_every_study_takes_a_function_that_builds_a_simulation():
    assert list(flowsim.sweep(model, {"workers": [1, 5]}, seeds=2).table.end_time) == [1200, 300]
    assert flowsim.fewest_workers(model, 400, seeds=2).workers == 3
    assert "best deadline is 100ms" in repr(flowsim.fewest_workers(model, 99, seeds=2))
    outcomes = list(flowsim.compare(model).table.outcome)
    assert outcomes[:4] == ["stuck", "failed", "completed", "completed"]
    with pytest.raises(flowsim.InputError, match="Give it a parameter for each"):
        flowsim.sweep(model, {"slots": [1]})
    with pytest.raises(flowsim.InputError, match="leave them out"):
        flowsim.sweep(model, engine="fakeredis")


def test_a_simpy_model_is_swept():
    def build(connections):
        sim = flowsim.Simulation()
        database = simpy.Resource(sim.env, connections)

        async def query(job):
            with database.request() as turn:
                await turn
                await sim.env.timeout(100)

        sim.queue("q").addBulk([{"name": "j", "data": {}}] * 12)
        sim.add_worker("q", query, {"concurrency": 12})
        return sim

    found = flowsim.sweep(build, {"connections": [1, 5]}, seeds=2)
    assert list(found.table.end_time) == [1200, 300]


def test_a_function_gets_each_seed_and_may_run_its_model_itself():
    duration = {"distribution": "exponential", "mean": "1s"}

    def build(seed):
        sim = flowsim.Simulation(seed=seed)
        sim.queue("q").add("j", {})
        sim.add_worker("q", duration=duration)
        return sim.run()

    expected = [build(seed).end_time for seed in (7, 8, 9)]
    for function in build, lambda: build(None):
        assert list(flowsim.sweep(function, seeds=3, seed=7).runs.end_time) == expected
    with pytest.raises(flowsim.InputError, match="fixes the seed at 3"):
        flowsim.sweep(lambda: build(3))


def test_the_same_on_any_number_of_processes_and_on_dask():
    from distributed import Client, LocalCluster

    def runs(**options):
        return flowsim.sweep(IMPORT, {"width": [2, 5]}, seeds=4, **options).runs

    alone = runs(processes=1)
    assert alone.end_time.nunique() >= 4
    pd.testing.assert_frame_equal(runs(processes=2), alone)
    local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, processes=False, **local) as cluster, Client(cluster) as client:
        with joblib.parallel_config(backend="dask"):
            pd.testing.assert_frame_equal(runs(), alone)
        assert client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks) > 0


def test_an_error_or_ctrl_c_keeps_the_finished_runs():
    def breaks_on_the_third(job):
        assert len(job.getChildrenValues()) != 3, "unlucky"

    def interrupts_the_third(job):
        if len(job.getChildrenValues()) == 3:
            os.kill(os.getpid(), signal.SIGINT)

    def sweep(processor):
        options = {"seeds": 1, "processes": 1, "processors": {"top": processor}}
        return flowsim.sweep(fan_out(), {"width": [1, 2, 3, 4]}, **options)

    broken = sweep(breaks_on_the_third)
    assert list(broken.table.runs) == [1, 1, 0, 1]
    assert list(broken.runs.error.dropna()) == ["AssertionError: unlucky"]
    stopped = sweep(interrupts_the_third)
    assert (list(stopped.runs.end_time), stopped.stopped_by) == ([100, 200], "Interrupted.")


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ({"widht": [1]}, "Did you mean 'width'"),
        ({"depth": [1]}, "`chain`, which no child has"),
        ({"workers": [1, -1]}, r"with workers=-1: workers\[0\].count"),
        ({"workers@qq": [1]}, "no worker serves 'qq'"),
        ({"policy": ["failParent"]}, "Did you mean 'failParentOnFailure'"),
        ({"flows[3].at": [1]}, "no '3' in a list of 1"),
        ({"failed": [1]}, "a column of the answer"),
        ({"width": 3}, "give a list"),
        ({"width": range(2000), "workers": range(2000)}, "over 1,000,000 runs"),
    ],
)
def test_bad_parameters(vary, message):
    with pytest.raises(flowsim.InputError, match=message):
        flowsim.sweep(fan_out(), vary)


@pytest.mark.slow
def test_the_commands(tmp_path):
    files = ["--csv", tmp_path / "t.csv", "-o", tmp_path / "f.png"]
    sweep = ["sweep", IMPORT, "--vary", "limiter@shards=none,5/s", "--seeds=2", *files]
    assert flowsim_command(*sweep).returncode == 0
    assert list(pd.read_csv(tmp_path / "t.csv")["limiter@shards"]) == ["none", "5/s"]
    assert "exists" in flowsim_command(*sweep).stderr
    (tmp_path / "model.py").write_text(
        "from flowsim import Simulation\n"
        "def build(slots, seed):\n"
        "    sim = Simulation(seed=seed)\n"
        "    sim.queue('mail').add('j', {})\n"
        "    sim.add_worker('mail', None, {'concurrency': slots}, duration='1s')\n"
        "    return sim\n"
    )
    built = flowsim_command("sweep", f"{tmp_path}/model.py:build", "--vary=slots=4", "--by=queue")
    assert built.stdout.splitlines()[-1].split()[:3] == ["4", "mail", "25%"]
    hopeless = flowsim_command("fewest-workers", IMPORT, "--deadline=400", "--seeds=2")
    assert (hopeless.returncode, "No number of workers" in hopeless.stdout) == (1, True)


def test_fewest_workers_refuses_an_until_that_it_would_ignore():
    with pytest.raises(flowsim.InputError, match="Leave out `until`"):
        flowsim.fewest_workers({"flows": [flowsim.trees.wide(1)]}, "1s", until="1s")


@pytest.mark.parametrize(
    "study",
    [
        lambda scenario: flowsim.sweep(scenario, seeds=2),
        lambda scenario: flowsim.sweep(lambda seed: scenario, seeds=2),
        lambda scenario: flowsim.fewest_workers(scenario, "1s", seeds=2),
        lambda scenario: flowsim.explore(scenario, max_runs=2),
        flowsim.compare,
        flowsim.redis_cost,
    ],
)
def test_every_study_repeats_the_caveats_as_text(study):
    scenario = {"flows": [flowsim.trees.wide(1)], "workers": [{"queueName": "work"}]}
    answer = study({**scenario, "caveats": ["It does not fit <b>\x1b."]})
    assert repr(answer).count("It does not fit <b>\\x1b.") == 1
    assert "It does not fit &lt;b&gt;" in answer._repr_html_()


def test_an_answer_with_an_interval_says_what_that_covers():
    random = jobs(behaviors=[{"duration": {"distribution": "exponential", "mean": "1s"}}])
    for scenario, has_interval in (random, True), (jobs(), False):
        answer = repr(flowsim.fewest_workers(scenario, "4s", seeds=3))
        assert ("95% interval" in answer) == ("Intervals cover only" in answer) == has_interval


def test_load_multiplies_streams_and_not_schedulers():
    flow = {"name": "j", "queueName": "q", "arrivals": {"every": "1s", "for": "5s"}}
    upsert = {"queue": "q", "call": "upsertJobScheduler", "args": ["s", {"every": 9, "limit": 2}]}
    scenario = {"flows": [flow], "workers": [{"queueName": "q"}], "actions": [upsert]}
    assert list(flowsim.sweep(scenario, {"load": [1, 3]}, seeds=1).runs.jobs) == [7, 17]


def test_studies_report_a_lost_job():
    scenario = {
        "flows": [{"name": "x", "queueName": "q", "opts": {"jobId": "x", "delay": 100}}],
        "workers": [{"queueName": "q"}],
        "actions": [{"at": 50, "call": "evict", "args": ["x"]}],
    }
    found = flowsim.sweep(scenario, seeds=2)
    assert (list(found.runs.outcome), "2 runs lost jobs" in repr(found)) == (["lost"] * 2, True)
    assert found.table[["lost", "stuck", "failed"]].values.tolist() == [[1, 0, 0]]
    assert flowsim.fewest_workers(scenario, "1s", seeds=1).workers is None
    assert flowsim.explore(scenario, max_runs=1).finds[0].result.outcome == "lost"
