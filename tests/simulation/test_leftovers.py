"""What a run may not leave behind: passwords, keys, processes and spoilt files."""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import redis
from helpers import job
from typer.testing import CliRunner

import flowsim
from flowsim.cli import app, invocation
from flowsim.store.private_server import private_server
from flowsim.support.markup import clipped, shortened

SCENARIO = {"flows": [job("a")], "workers": [{"queueName": "q"}]}
URL = "redis://reader:hun/ter2@127.0.0.1:1"  # always given where nothing connects to it


@pytest.fixture(scope="module")
def result():
    return flowsim.run(SCENARIO)


@pytest.fixture
def command(tmp_path, monkeypatch, result):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(invocation, "interrupt_on_stop_signals", lambda: None)
    Path("s.json").write_text(json.dumps(SCENARIO))
    result.save("a.result.json")
    return lambda line: CliRunner().invoke(app, line.split())


@pytest.mark.parametrize(
    "line",
    [
        "URL",
        "run URL",
        "run URL --csv out",
        "run reader:hunter2@127.0.0.1:1",
        "run s.json --seed URL",
        "run s.json --bullmq URL",
        "run s.json --save URL",
        "run s.json --processor URL",
        "run s.json --app URL",
        "report s.json -o URL",
        "diff s.json s.json URL",
        "sweep s.json --vary URL",
        "fewest-workers s.json --deadline URL",
    ],
)
def test_a_misplaced_url_keeps_its_password(command, line):
    done = command(line.replace("URL", URL))
    assert done.exit_code == 2
    assert "ter2" not in done.output
    assert sorted(os.listdir()) == ["a.result.json", "s.json"]


def test_a_url_in_an_error_stays_out_of_tables_and_findings():
    error = f"cannot reach {URL}"

    def connect(_job):
        raise ConnectionError(error)

    result = flowsim.run(SCENARIO, processors={"q": connect})
    result.expect(jobs={result.jobs.job_id[0]: {"failedReason": error}})
    tables = result.timeline, result.jobs, result.errors, result.explain().findings
    for text in (*(table.to_csv() for table in tables), str(result), result.timeline_text()):
        assert "reader:***@" in text
        assert "ter2" not in text


@pytest.mark.parametrize("cut", [clipped, shortened])
def test_cutting_a_text_short_does_not_uncover_a_password(cut):
    assert not any("ter2" in cut(URL + " is down" * 9, width) for width in range(3, 99))


def test_a_url_in_an_error_stays_out_of_saved_files(tmp_path):
    def connect(_job):
        raise ConnectionError(f"cannot reach {URL} or unix:///s?password=hunter2")

    result = flowsim.run(SCENARIO, processors={"q": connect})
    result.to_csv(tmp_path)
    result.save(tmp_path / "a.result.json")
    assert "ter2" not in "".join([result.to_json(), *map(Path.read_text, tmp_path.iterdir())])
    reason = flowsim.load_result(tmp_path / "a.result.json").record.jobs[0].failed_reason
    assert reason == "cannot reach redis://reader:***@127.0.0.1:1 or unix:///s?password=***"


@pytest.mark.parametrize(
    "option", ["--seed 1", "--engine fakeredis", "--bullmq x", "--app os:nice"]
)
def test_an_option_that_cannot_apply_to_a_saved_result(command, option):
    done = command(f"explain a.result.json {option}")
    assert (done.exit_code, f"Leave out {option.split()[0]}" in done.output) == (2, True)


def test_replacing_keeps_a_link_and_permissions(tmp_path, result):
    kept, link = tmp_path / "kept", tmp_path / "latest"
    kept.write_text("old")
    kept.chmod(0o640)
    link.symlink_to(kept.name)
    result.save(link, overwrite=True)
    assert (link.is_symlink(), kept.stat().st_mode & 0o777) == (True, 0o640)
    assert flowsim.load_result(kept).outcome == "completed"


def test_saving_to_a_named_pipe(tmp_path, result):
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        read = pool.submit(pipe.read_text)
        result.save(pipe)
        assert json.loads(read.result())["record"]["outcome"] == "completed"
    assert pipe.is_fifo()


@pytest.mark.parametrize(("step", "is_replaced"), [("write", False), ("replace", True)])
def test_an_interrupt_leaves_the_tables_of_one_run(
    tmp_path, monkeypatch, result, step, is_replaced
):
    result.to_csv(tmp_path)
    for path in tmp_path.iterdir():
        path.write_text("old")
    owner, name = (type(result.jobs), "to_csv") if step == "write" else (Path, "replace")
    original = getattr(owner, name)

    def then_interrupt(*args, **options):
        original(*args, **options)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(owner, name, then_interrupt)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's & ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            result.to_csv(tmp_path, overwrite=True)
    finally:
        signal.signal(signal.SIGINT, before)
    assert {path.read_text() != "old" for path in tmp_path.iterdir()} == {is_replaced}


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_killed_program_leaves_no_server(redis_program):
    code = "import flowsim; sim = flowsim.Simulation(engine='redis'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as program:
        program.stdout.readline()
        (server,) = psutil.Process(program.pid).children()
        folder = Path(server.cwd())
        program.terminate()
    assert eventually(lambda: has_ended(server) and not folder.exists())


def test_a_killed_program_leaves_no_keys(redis_program):
    code = (
        "import flowsim; sim = flowsim.Simulation(engine=input()); sim.queue('q').add('a');"
        " print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with private_server() as url, redis.Redis.from_url(url) as server:
        with subprocess.Popen([sys.executable, "-c", code], **pipes) as program:
            print(url, file=program.stdin, flush=True)
            program.stdout.readline()
            assert server.dbsize() > 0
            program.kill()
        assert eventually(lambda: server.dbsize() == 0)
