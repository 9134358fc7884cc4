"""flowsim against what real BullMQ was recorded doing."""

import json

import pytest
from helpers import RECORDED, assert_timeline_is_whole, run_json

from conformance.compare import differences
from conformance.oracle import run_real

each_case = pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.stem)


def differences_from_recording(path, result):
    real = json.loads((path.parent.parent / "results" / path.name).read_text())
    # Real times include network latency, which adds up along a chain.
    return differences(real, result, lambda time: 15 + 0.02 * time, only_getters=True)


@each_case
def test_matches_the_recording(path, engine):
    result = run_json(path, engine=engine)
    assert differences_from_recording(path, result) == []
    assert_timeline_is_whole(result)


@each_case
def test_matches_with_the_scripts_from_npm(path, npm_bullmq):
    result = run_json(path, bullmq=npm_bullmq)
    assert differences_from_recording(path, result) == []
    assert result["scripts"].endswith("(npm)")


@each_case
def test_the_real_client_matches_in_virtual_time(path, node_and_redis):
    assert differences_from_recording(path, json.loads(run_real(path).to_json())) == []


def test_the_comparison_notices_a_wrong_state_or_time():
    path = next(path for path in RECORDED if path.stem == "fan-in")
    result = run_json(path)
    result["jobs"][0]["state"] = "failed"
    result["events"][-1]["time"] += 100
    assert len(differences_from_recording(path, result)) == 2
