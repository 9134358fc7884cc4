"""The key and option `start`, from a file to a replay."""

import itertools
import json
import shlex
import time
from datetime import UTC, date, datetime

import jsonschema
import pytest
from helpers import job
from typer.testing import CliRunner

import flowsim
from flowsim.cli import app
from flowsim.scenario.schema import json_schema

ONE_JOB = {"flows": [job("root", job("child"))], "workers": [{"queueName": "q"}]}
SERVER = "db.invalid:5432"  # it is allowed, and never used


def unix_ms(*fields):
    return int(datetime(*fields, tzinfo=UTC).timestamp() * 1000)


def write(folder, line=""):
    path = folder / "s.flow.yaml"
    path.write_text(line + "".join(f"\n{key}: {json.dumps(ONE_JOB[key])}" for key in ONE_JOB))
    return path


@pytest.fixture
def days_pass(monkeypatch):
    """Each reading of the real clock is a day after the one before, from noon on 2026-03-01."""
    readings = itertools.count(unix_ms(2026, 3, 1, 12), 86_400_000)
    for module in "timing.start", "studies.setup":
        monkeypatch.setattr(f"flowsim.{module}.real_present", lambda: next(readings))


@pytest.mark.parametrize(
    ("written", "moment"),
    [
        ("2025-03-30", (2025, 3, 30)),
        ("'2025-03-30'", (2025, 3, 30)),
        ("2025-03-30T01:59:00+01:00", (2025, 3, 30, 0, 59)),
        ("2025-03-30 14:30", (2025, 3, 30, 14, 30)),
        ("2025-03-30t14:30:00.5Z", (2025, 3, 30, 14, 30, 0, 500_000)),
        ("2025-3-1 9:00:00 -5", (2025, 3, 1, 14)),
    ],
)
def test_a_file_gives_its_start_as_iso_or_yaml_does(tmp_path, written, moment):
    result = flowsim.run(
        write(tmp_path, f"start: {written}"), processors={"q": lambda job: job.timestamp}
    )
    assert result.record.start == result.jobs.return_value[0] == unix_ms(*moment)


@pytest.mark.parametrize("written", ["30/03/2025", "2025", "2025-02-30", "yesterday", "2100-01-01"])
def test_a_bad_start_is_refused_with_its_line(tmp_path, written):
    with pytest.raises(flowsim.InputError, match=f"line 1: start: got '?{written}"):
        flowsim.run(write(tmp_path, f"start: {written}"))


def test_the_option_replaces_the_key_and_the_default_is_fixed():
    dated = {**ONE_JOB, "start": date(2025, 3, 30)}
    assert flowsim.run(ONE_JOB).record.start == unix_ms(2010, 1, 1)
    assert flowsim.run(dated).record.start == unix_ms(2025, 3, 30)
    with flowsim.load(dated, start="2024-02-29") as simulation:
        assert simulation.result().record.start == unix_ms(2024, 2, 29)
    jsonschema.validate({**ONE_JOB, "start": "2025-03-30"}, json_schema())


def test_a_timestamp_is_judged_against_the_start():
    scenario = {**ONE_JOB, "flows": [job("x", timestamp=unix_ms(2025, 3, 30), delay=1000)]}
    assert flowsim.run(scenario, start="2025-03-30").end_time == 1000
    with pytest.raises(flowsim.InputError, match="set `start`"):
        flowsim.run(scenario)


def test_cron_follows_the_start():
    # 2025-03-30 is a Sunday, so the next Monday at 09:00 is 10 hours after 23:00.
    flow = {**job("x"), "arrivals": {"cron": "0 9 * * MON", "for": "2d"}}
    scenario = {**ONE_JOB, "flows": [flow], "start": "2025-03-30T23:00"}
    assert flowsim.run(scenario).end_time == 10 * 3_600_000
    assert not flowsim.explore(
        scenario, lambda r: r.end_time == 10 * 3_600_000, max_faults=0, max_runs=1
    )


@pytest.mark.parametrize(
    ("line", "options", "carried"),
    [
        ("", {}, ""),
        ("", {"start": "2025-03-30", "until": "1h"}, " --start 2025-03-30 --until 3600000"),
        ("start: 2025-03-30", {"start": "2010-01-01"}, " --start 2010-01-01"),
    ],
)
def test_a_replay_carries_the_start(tmp_path, line, options, carried):
    with pytest.raises(AssertionError) as failure:
        flowsim.run(write(tmp_path, line), **options).expect(outcome="stuck")
    assert str(failure.value).endswith(f"--seed 0{carried}")


def model(seed, policy=None):
    simulation = flowsim.Simulation(seed=seed, allow=[SERVER])
    simulation.add_flow(job("root", job("child")))
    simulation.add_worker("q", lambda job: time.time())
    return simulation


@pytest.mark.usefixtures("days_pass")
@pytest.mark.parametrize(("source", "options"), [(ONE_JOB, {"allow": [SERVER]}), (model, {})])
def test_a_study_reads_the_present_once(source, options):
    results = flowsim.compare(source, **options).results.values()
    (start,) = {result.record.start for result in results}
    assert start >= unix_ms(2026, 3, 1, 12)


@pytest.mark.parametrize("source", [ONE_JOB, model])
def test_every_study_takes_a_start(source):
    results = flowsim.compare(source, start="2025-03-30").results.values()
    assert {result.record.start for result in results} == {unix_ms(2025, 3, 30)}
    has_start = lambda result: result.record.start == unix_ms(2025, 3, 30)  # noqa: E731
    assert not flowsim.explore(source, has_start, start="2025-03-30", max_runs=3)


def test_a_sweep_can_vary_the_start():
    flow = {**job("x"), "arrivals": {"cron": "0 9 * * *", "for": "1d"}}
    starts = {"start": ["2025-03-30T08:00", "2025-03-30T07:00"]}
    found = flowsim.sweep({**ONE_JOB, "flows": [flow]}, starts, seeds=1, start="2020-01-01")
    assert list(found.table.end_time) == [3_600_000, 7_200_000]


def test_a_start_that_a_function_overrules_is_refused():
    with pytest.raises(flowsim.InputError, match="fixes the start at 2020-01-01"):
        flowsim.sweep(lambda: flowsim.Simulation(start="2020-01-01"), start="2025-03-30")


@pytest.mark.usefixtures("days_pass")
@pytest.mark.parametrize(("source", "options"), [(ONE_JOB, {"allow": [SERVER]}), (model, {})])
def test_a_find_replays_on_a_later_day_with_its_own_start(tmp_path, source, options):
    (find,) = flowsim.explore(source, vary="failures", max_runs=2, **options).finds
    find.save(tmp_path / "found.yaml")
    *words, option, start = shlex.split(repr(find).partition("To replay it: flowsim ")[2])
    assert (option, start[:7]) == ("--start", "2026-03")
    CliRunner().invoke(app, [*words, "--save", str(tmp_path)])  # the file alone has the start too
    replayed = flowsim.load_result(tmp_path / "found.result.json")
    assert (replayed.outcome, replayed.record.start) == ("stuck", find.result.record.start)


def test_every_command_that_runs_something_takes_start():
    commands = "run explain report diff compare explore sweep fewest-workers cost bench node-setup"
    for command in commands.split():
        assert "--start DATE" in CliRunner().invoke(app, [command, "--help"]).output
    done = CliRunner().invoke(app, ["run", "scenarios/car.flow.yaml", "--start", "soon"])
    assert (done.exit_code, "--start: got 'soon'; write an ISO date" in done.output) == (2, True)
