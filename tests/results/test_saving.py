import json

import pytest
from helpers import EXAMPLES, ROOT, flowsim_command, job

import flowsim

CRASH = ROOT / "scenarios" / "crash.flow.yaml"


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_a_result_loads_whole(path, tmp_path):
    result = flowsim.run(path, seed=3)
    result.save(tmp_path / "r")
    loaded = flowsim.load_result(tmp_path / "r")
    assert loaded.record == result.record
    assert (loaded.scenario, str(loaded)) == (result.scenario, str(result))
    assert flowsim.run(loaded.scenario, seed=loaded.seed).to_json() == result.to_json()


def test_a_deep_flow_is_saved(tmp_path):
    flow = job("n0")
    for number in range(1, 3000):
        flow = job(f"n{number}", flow)
    flowsim.run({"flows": [flow]}).save(tmp_path / "r")
    assert len(flowsim.run(flowsim.load_result(tmp_path / "r").scenario).jobs) == 3000


def test_format_version_1_opens():
    """The file was saved once, from the compensation-race example, and must never be changed."""
    result = flowsim.load_result(ROOT / "tests" / "saved" / "version-1.result.json")
    result.expect()
    assert (result.outcome, result.scripts, len(result.timeline)) == (
        "failed",
        "bullmq 3.4.4 (PyPI)",
        10,
    )
    assert "'hotel' was still active" in repr(result.explain())


def test_format_version_2_opens_and_gains_no_findings():
    """The file must never be changed. Its run was stopped under a global concurrency limit."""
    result = flowsim.load_result(ROOT / "tests" / "saved" / "version-2.result.json")
    assert (result.outcome, result.start, len(result.jobs)) == ("unfinished", "2010-01-01", 7)
    failure, stall = result.explain().found
    assert (
        "'leaf' failed with \"no\", and failParentOnFailure took that up to 'top'"
        in failure.message
    )
    assert stall.kind == "stalled-too-often"
    assert result.flows.state.tolist() == ["failed", "failed", "open", "open", "open"]


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path, result = tmp_path / "r", flowsim.run(CRASH)
    path.write_text("old")
    with pytest.raises(flowsim.InputError, match="exists"):
        result.save(path)

    def disk_fills_up(self, data):
        self.write_text("half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(type(path), "write_bytes", disk_fills_up)
    with pytest.raises(flowsim.InputError, match="No space"):
        result.save(path, overwrite=True)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:200], "damaged"),
        (lambda text: text.replace('"seed":0', '"seed":5'), "edited"),
        (lambda text: "[]", "not a saved result"),
        (lambda text: text.replace('"version":3', '"version":4'), "version 4.*Upgrade"),
        (lambda text: text.replace('"transitions":[[0,0', '"transitions":[[0,7'), "damaged"),
        (lambda text: json.dumps({**json.loads(text), "record": {}}), "damaged"),
    ],
)
def test_a_spoilt_file_gets_a_message(tmp_path, spoil, message):
    path = tmp_path / "r"
    flowsim.run(CRASH).save(path)
    path.write_text(spoil(path.read_text()))
    with pytest.raises(flowsim.InputError, match=message):
        flowsim.load_result(path)


def test_commands_read_saved_results(tmp_path):
    assert flowsim_command("run", CRASH, "--save", tmp_path).returncode == 0
    saved = tmp_path / "crash.result.json"
    assert flowsim_command("explain", saved).stdout == flowsim_command("explain", CRASH).stdout
    assert flowsim_command("diff", saved, CRASH).returncode == 0


def test_a_reformatted_file_still_opens(tmp_path):
    result, path = flowsim.run(CRASH), tmp_path / "r"
    result.save(path)
    text = json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True)
    path.write_text(text, "utf-8-sig", newline="\r\n")
    assert flowsim.load_result(path).record == result.record


def test_half_an_emoji_and_a_huge_integer_are_saved_as_node_would_store_them(tmp_path):
    flow = {"name": "a", "queueName": "q", "data": [10**30, "a\ud83d"]}
    flowsim.run({"flows": [flow]}).save(tmp_path / "r")
    assert flowsim.load_result(tmp_path / "r").scenario["flows"][0]["data"] == [1e30, "a\ufffd"]
