"""The date at which a run starts."""

import time
from datetime import UTC, date, datetime, timedelta, timezone

import pytest

from flowsim import InputError, Simulation
from flowsim.support.times import start_text
from flowsim.timing.start import default_start, start_ms

DAY = 86_400_000
NEW_YEAR_2024 = 1_704_067_200_000  # `date -ud 2024-01-01 +%s`


@pytest.mark.parametrize(
    ("start", "offset"),
    [
        ("2024-01-01", 0),
        (date(2024, 1, 1), 0),
        ("2024-01-01T00:00:01.250Z", 1250),
        ("2024-01-01 01:00", 3_600_000),
        ("2024-01-01T02:00+02:00", 0),
        (datetime(2024, 1, 1, 0, 1), 60_000),
        (datetime(2023, 12, 31, 19, tzinfo=timezone(timedelta(hours=-5))), 0),
    ],
)
def test_a_start_sets_the_timestamps_and_is_recorded(start, offset):
    with Simulation(start=start) as sim:
        job = sim.queue("q").add("a", {})
        assert job.timestamp == sim.result().record.start == NEW_YEAR_2024 + offset
    assert start_ms(start_text(job.timestamp)) == job.timestamp


@pytest.mark.parametrize(
    ("start", "remedy"),
    [
        ("tomorrow", "ISO date"),
        ("", "ISO date"),
        ("2024-02-30", "ISO date"),
        (NEW_YEAR_2024, "ISO date"),
        ("1970-01-01", "from 1970-01-02"),
        ("0001-01-01T00:00+05:00", "from 1970-01-02"),
        ("2039-09-07", "before 2039-09-07"),
    ],
)
def test_an_unusable_start_is_refused(start, remedy):
    with pytest.raises(InputError, match=f"start: got .*{remedy}"):
        Simulation(start=start)


@pytest.mark.parametrize("start", ["1970-01-02", "2024-03-10T01:59:59.999Z", "2039-09-06"])
def test_the_start_does_not_change_how_long_things_take(start):
    def fail(job):
        raise ValueError("no")

    with Simulation(start=start) as sim:
        sim.add_worker("q", fail, duration=10)
        sim.queue("q").add("a", {}, {"delay": "1h", "attempts": 2, "backoff": 500})
        record = sim.run().record
    assert [row[0] for row in record.transitions if row[3] == "active"] == [3_600_000, 3_600_510]
    assert [due for _, _, due in record.delays] == [3_600_000, 3_600_510]


def test_the_default_start_depends_on_what_runs():
    before = time.time_ns() // 1_000_000
    present = start_ms(default_start(False, ["localhost:5432"]))
    midnight = start_ms(default_start(True, ["subprocess"]))
    after = time.time_ns() // 1_000_000
    assert before <= present <= after
    assert midnight in (before - before % DAY, after - after % DAY)
    assert default_start(False, []) == "2010-01-01"


def test_a_timestamp_from_the_real_clock_is_usable_when_the_run_starts_near_it():
    opts = {"timestamp": NEW_YEAR_2024 + 1000, "delay": 500}
    with Simulation() as sim, pytest.raises(InputError, match="reads 2010-01-01"):
        sim.queue("q").add("a", {}, opts)
    with Simulation(start=datetime(2024, 1, 1, tzinfo=UTC)) as sim:
        sim.add_worker("q")
        sim.queue("q").add("a", {}, opts)
        assert sim.run().record.end_time == 1500


@pytest.mark.parametrize(
    ("start", "has_job", "address", "steps"),
    [
        (None, False, "localhost:5432", True),
        (None, True, "localhost:5432", False),
        (None, False, "subprocess", False),
        ("2010-01-01", False, "localhost:5432", False),
    ],
)
def test_allowing_a_server_steps_a_default_start_to_the_present(start, has_job, address, steps):
    with Simulation(start=start) as sim:
        sim.add_worker("q")
        if has_job:
            sim.queue("q").add("early", {})
        sim.run_until("1m")
        before = time.time_ns() // 1_000_000
        sim.allow(address)
        job = sim.queue("q").add("a", {}, {"delay": 500})
        record = sim.run().record
    assert (job.timestamp >= before) == steps
    assert (record.start + 60_000, record.end_time) == (job.timestamp, 60_500)
