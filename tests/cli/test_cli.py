import csv
import json
import subprocess
import sys

import pytest
from helpers import flowsim_command, job
from typer.testing import CliRunner

from flowsim.cli import app

REPORT = "scenarios/report.flow.yaml"


def write(path, **scenario):
    path.write_text(json.dumps({"flows": [job("x")], "workers": [{"queueName": "q"}], **scenario}))
    return path


def test_a_tree_and_a_summary():
    done = flowsim_command("run", REPORT)
    assert (done.returncode, done.stderr) == (0, "")
    assert (
        '└─ load-refunds #refunds [report-source]  completed at 400ms → {"count":3}' in done.stdout
    )
    assert "Outcome: completed at 700ms (4 completed)" in done.stdout


def test_exit_codes_and_one_line_a_file(tmp_path):
    unmet = write(tmp_path / "unmet.json", expect={"outcome": "stuck"})
    done = flowsim_command("run", unmet, REPORT, "--json", "--seed", 5)
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [(line["file"], line["seed"]) for line in lines] == [(str(unmet), 5), (REPORT, 5)]
    assert (done.returncode, "should be stuck" in done.stderr) == (1, True)

    done = flowsim_command("run", tmp_path / "missing.yaml", unmet, "--json")
    assert (done.returncode, done.stdout.count("\n")) == (2, 1)
    assert "Traceback" not in done.stderr


def test_an_endless_run_exits_1_but_a_stuck_or_stopped_one_does_not(tmp_path):
    forever = {"flows": [job("x", attempts=10**9)], "behaviors": [{"fail": "no", "duration": 1}]}
    endless = write(tmp_path / "endless.json", **forever, patience=0.01)
    assert flowsim_command("run", endless).returncode == 1
    stopped = write(tmp_path / "stopped.json", **forever, until=10)
    assert flowsim_command("run", stopped, write(tmp_path / "s.json", workers=[])).returncode == 0


def test_processors_from_a_file(tmp_path):
    option = "report-parent=scenarios/processors.py:add_up"
    assert flowsim_command("run", REPORT, "--processor", option).returncode == 0
    done = flowsim_command("run", REPORT, "--processor", option + "p")
    assert (done.returncode, "Did you mean 'add_up'?" in done.stderr) == (2, True)

    (tmp_path / "mine.py").write_text(
        "def noisy(job):\n    print('hello')\n\ndef strict(job):\n    assert job.id == 'y'\n"
    )
    path = write(tmp_path / "s.json")
    done = flowsim_command("run", path, "--json", "--processor", f"q={tmp_path}/mine.py:noisy")
    assert json.loads(done.stdout)["outcome"] == "completed"
    done = flowsim_command("run", path, "--processor", f"q={tmp_path}/mine.py:strict")
    assert (done.returncode, "assert job.id == 'y'" in done.stderr) == (1, True)


def test_csv_files_are_not_overwritten_unasked(tmp_path):
    assert flowsim_command("run", REPORT, "--csv", tmp_path).returncode == 0
    (tmp_path / "report.jobs.csv").write_text("mine")
    assert flowsim_command("run", REPORT, "--csv", tmp_path).returncode == 2
    assert (tmp_path / "report.jobs.csv").read_text() == "mine"
    assert flowsim_command("run", REPORT, "--csv", tmp_path, "--overwrite").returncode == 0
    assert "load-sales" in (tmp_path / "report.jobs.csv").read_text()


@pytest.mark.slow
def test_explain_compare_and_diff(tmp_path):
    hangs = "scenarios/default-policy-hangs.flow.yaml"
    done = flowsim_command("explain", hangs)
    assert (done.returncode, "Remedy: Give the child" in done.stdout) == (0, True)
    assert "- 'refunds' failed with" in flowsim_command("run", hangs).stdout

    done = flowsim_command(
        "compare", REPORT, "--child", "refunds", "--fail", "-o", tmp_path / "f.png"
    )
    assert [line.split()[1] for line in done.stdout.splitlines()[1:3]] == ["stuck", "failed"]
    assert (tmp_path / "f.png").read_bytes().startswith(b"\x89PNG")
    done = flowsim_command("compare", REPORT, "--child", "load-refund")
    assert (done.returncode, "Did you mean 'load-refunds'?" in done.stderr) == (2, True)

    assert flowsim_command("diff", REPORT, REPORT).returncode == 0
    assert flowsim_command("diff", REPORT, hangs).returncode == 1


def test_a_report_replaces_only_a_report(tmp_path):
    page = tmp_path / "page.html"
    assert [flowsim_command("report", REPORT, "-o", page).returncode for _ in range(2)] == [0, 0]
    page.write_text("mine")
    assert flowsim_command("report", REPORT, "-o", page).returncode == 2
    assert page.read_text() == "mine"


def test_help_and_plain_runs_import_no_pandas():
    for args, needs_lua in ((["--help"], False), (["run", REPORT], True)):
        imports = flowsim_command(*args, python_options=["-X", "importtime"]).stderr
        assert ("pandas" in imports, "lupa" in imports) == (False, needs_lua)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_run_shows_progress_on_a_terminal_only(sim, monkeypatch, capsys, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr("flowsim.hosts.run_progress._QUIET_SECONDS", 0)
    sim.world._progress = True
    sim.queue("q").addBulk([{"name": "x"}] * 2000)
    sim.add_worker("q")
    sim.run()
    assert ("of 2,000 jobs finished" in capsys.readouterr().err) == is_terminal


@pytest.mark.parametrize(
    "words", [["cost", "--node", "app.js"], ["fewest-workers", "--deadline", "1s", "--until", "1s"]]
)
def test_a_command_offers_no_option_that_it_cannot_use(words):
    done = CliRunner().invoke(app, [*words, REPORT])
    assert (done.exit_code, "No such option" in done.output) == (2, True)


def test_the_list_of_commands_cuts_no_summary_short():
    assert "...\n" not in CliRunner().invoke(app, ["--help"]).output.partition("Commands:")[2]


def test_an_address_without_a_scheme_gets_the_url_to_write():
    done = CliRunner().invoke(app, ["explain", "redis.invalid:6379"])
    assert (done.exit_code, "write redis://redis.invalid:6379" in done.output) == (2, True)


@pytest.mark.slow
def test_a_loop_over_a_set_repeats_even_in_worker_processes(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    (tmp_path / "mine.py").write_text(
        "import time\ndef slow(job):\n    time.sleep(hash('text') % 10**6)\n"
    )
    code = "print(hash('text') % 10**6 * 1000)"
    fixed = subprocess.check_output([sys.executable, "-c", code], env={"PYTHONHASHSEED": "0"})
    words = [write(tmp_path / "s.json"), "--processor", f"q={tmp_path}/mine.py:slow"]
    words += ["--seeds", 2, "--processes", 2, "--runs", tmp_path / "runs.csv"]
    assert flowsim_command("sweep", *words, python_options=["-E"]).returncode == 0
    with open(tmp_path / "runs.csv", encoding="utf-8-sig") as runs:
        assert [float(row["end_time"]) for row in csv.DictReader(runs)] == [int(fixed)] * 2


def test_a_plain_function_is_called_once_and_inside_the_run(tmp_path):
    (tmp_path / "plain_functions.py").write_text(
        "import asyncio, time, flowsim\n"
        "def main():\n    print('called', time.gmtime().tm_year)\n    return asyncio.sleep(1)\n"
        "def build():\n    print('called')\n    return flowsim.Simulation()\n"
    )
    for name, printed in ("main", "called 2001\n"), ("build", "called\n"):
        function = f"{tmp_path}/plain_functions.py:{name}"
        done = CliRunner().invoke(app, ["run", function, "--start", "2001-01-01"])
        assert (done.exit_code, done.stderr) == (0, printed)
