"""Runs scenario files as tests, and gives tests a simulation.

pytest loads this in every project that has flowsim installed, so it imports nothing heavy.
"""

import hashlib
import inspect
import os
import re
import shlex
from collections.abc import Awaitable, Callable, Generator, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

import flowsim
from flowsim.support.passwords import without_passwords

if TYPE_CHECKING:
    from flowsim import Result, Simulation

_ENDINGS = (".flow.yaml", ".flow.yml", ".flow.json")
_SEED_IN_A_NAME = re.compile(r"\[seed-?\d+\]$|(?<=\[)seed-?\d+-|-seed-?\d+(?=\]$)")
_TEST = pytest.StashKey[Callable[[], Awaitable[Any]]]()
_SIMULATION = pytest.StashKey["Simulation"]()


class _Hooks:
    @pytest.hookspec(firstresult=True)
    def pytest_flowsim_processors(self, path: Path) -> Mapping[str, Any] | None:
        """Python processors for a scenario file, by queue name. Called for each run."""

    @pytest.hookspec(firstresult=True)
    def pytest_flowsim_node(self, path: Path) -> list[str] | None:
        """The Node commands to run with a scenario file, each as [NAME=]COMMAND."""


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(_Hooks)


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("flowsim").addoption
    add("--flowsim-engine", default="memory", help="memory, fakeredis, redis, or a Redis URL")
    add("--flowsim-bullmq", metavar="PATH", help="use the scripts in node_modules/bullmq")
    add("--flowsim-node", action="append", metavar="[NAME=]COMMAND", help="run this with scenarios")
    add("--flowsim-allow", action="append", metavar="HOST[:PORT]", help="let code use this server")
    add("--flowsim-start", metavar="DATE", help="start the clock at this ISO date or time")
    add("--flowsim-seed", type=int, metavar="N", help="use this seed, or start from it")
    add("--flowsim-seeds", type=int, metavar="N", help="run each test with this many seeds")
    add("--flowsim-reports", metavar="FOLDER", help="write an HTML report of each failure there")


def _seeds(config: pytest.Config) -> range | None:
    first, count = config.getoption("flowsim_seed") or 0, config.getoption("flowsim_seeds")
    if count is not None and count < 1:
        raise pytest.UsageError(f"--flowsim-seeds {count}: give 1 or more")
    return None if count is None else range(first, first + count)


def pytest_configure(config: pytest.Config) -> None:
    _seeds(config)
    if (start := config.getoption("flowsim_start")) is not None:
        from flowsim.support.times import start_text
        from flowsim.timing.start import DEFAULT_START, start_ms

        try:
            # This reaches the runs that tests make for themselves, so that their replays work too.
            token = DEFAULT_START.set(start_text(start_ms(start)))
        except ValueError as error:
            raise pytest.UsageError(f"--flowsim-start {start}: {error}") from None
        config.add_cleanup(lambda: DEFAULT_START.reset(token))
    config.addinivalue_line(
        "markers", "flowsim: run this async test as an application, on a simulated Redis"
    )


def _settings(config: pytest.Config) -> dict[str, Any]:
    chosen = {name: config.getoption(f"flowsim_{name}") for name in ("engine", "bullmq", "start")}
    return {**chosen, "allow": config.getoption("flowsim_allow") or [], "progress": False}


def _replay_and_report(item: pytest.Item, result: "Result") -> str:
    """The last lines of a failure: how to replay it, and where its HTML report is.

    The replay leaves out the engine, since all engines give the same result.
    """
    from flowsim.record.format import EPOCH
    from flowsim.support.times import start_text

    config = item.config
    test = _SEED_IN_A_NAME.sub("", item.nodeid.partition("::")[2])
    file = os.path.relpath(item.path, config.invocation_params.dir)
    words = ["pytest", f"{file}::{test}", f"--flowsim-seed={result.seed}"]
    if result.record.start != EPOCH or config.getoption("flowsim_start"):
        words.append(f"--flowsim-start={start_text(result.record.start)}")
    if bullmq := config.getoption("flowsim_bullmq"):
        words.append(f"--flowsim-bullmq={bullmq}")
    for name in ("node", "allow"):
        words += [f"--flowsim-{name}={each}" for each in config.getoption(f"flowsim_{name}") or ()]
    lines = f"Replay: {shlex.join(words)}"
    if folder := config.getoption("flowsim_reports"):
        digest = hashlib.sha256(item.nodeid.encode()).hexdigest()[:8]
        name = re.sub(r"[^\w.]+", "-", item.nodeid)[-60:].strip("-.")
        path = config.invocation_params.dir / folder / f"{name}-{digest}.html"
        try:
            result.report(item.nodeid).save(path)
            lines += f"\nReport: {path}"
        except flowsim.InputError as error:
            lines += f"\nNo report: {error}"
    return lines


# Scenario files


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> "ScenarioFile | None":
    if file_path.name.endswith(_ENDINGS):
        return ScenarioFile.from_parent(parent, path=file_path)
    return None


class ScenarioFile(pytest.File):
    def collect(self) -> Iterator["ScenarioTest"]:
        if (seeds := _seeds(self.config)) is None:
            seed = self.config.getoption("flowsim_seed")
            yield ScenarioTest.from_parent(self, name="scenario", seed=seed)
        for seed in seeds or ():
            yield ScenarioTest.from_parent(self, name=f"scenario[seed{seed}]", seed=seed)


class ScenarioTest(pytest.Item):
    def __init__(self, *, seed: int | None, **place: Any) -> None:
        super().__init__(**place)
        self._seed = seed

    def runtest(self) -> None:
        from flowsim.results.result import failure_of

        processors = self.ihook.pytest_flowsim_processors(path=self.path)
        node = self.ihook.pytest_flowsim_node(path=self.path)
        settings = {**_settings(self.config), "node": node or self.config.getoption("flowsim_node")}
        result = flowsim.run(self.path, seed=self._seed, processors=processors, **settings)
        if failure := failure_of(result, (result.scenario or {}).get("expect", {})):
            pytest.fail(f"{failure}\n\n{_replay_and_report(self, result)}", pytrace=False)

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, flowsim.InputError | pytest.fail.Exception):
            return " ".join([str(excinfo.value), *getattr(excinfo.value, "__notes__", ())])
        own = {"flowsim", "simpy", "_pytest", "pluggy"}
        users = excinfo.traceback.filter(lambda entry: not own & set(Path(entry.path).parts[-3:-1]))
        excinfo.traceback = users or excinfo.traceback
        return super().repr_failure(excinfo, "short")

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.path.name}::{self.name}"


# Tests in Python


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Module | pytest.Class, obj: object) -> None:
    """Gives the `simulation` fixture to each test with the marker, whether it asks or not."""
    marks = (
        [*collector.iter_markers(), *getattr(obj, "pytestmark", ())]
        if inspect.isfunction(obj)
        else ()
    )
    if any(mark.name == "flowsim" for mark in marks):
        pytest.mark.usefixtures("simulation")(obj)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "flowsim_seed" in metafunc.fixturenames and (seeds := _seeds(metafunc.config)):
        metafunc.parametrize("flowsim_seed", seeds, ids=[f"seed{seed}" for seed in seeds])


@pytest.fixture
def flowsim_seed(pytestconfig: pytest.Config) -> int:
    """The seed that the command line chose for this test, or 0."""
    return int(pytestconfig.getoption("flowsim_seed") or 0)


@pytest.fixture
def simulation(request: pytest.FixtureRequest, flowsim_seed: int) -> Iterator["Simulation"]:
    """A fresh flowsim Simulation, on the engine and seed that the command line chose."""

    async def test() -> None:
        await request.node.stash[_TEST]()

    is_app = request.node.get_closest_marker("flowsim")
    settings = _settings(request.config)
    if is_app:  # an application brings its own scripts, and runs on the memory engine
        settings |= {"app": test, "engine": "memory", "bullmq": None}
    with flowsim.Simulation(seed=flowsim_seed, **settings) as fresh:
        request.node.stash[_SIMULATION] = fresh
        yield fresh
    del request.node.stash[_SIMULATION]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    if not pyfuncitem.get_closest_marker("flowsim"):
        return None
    __tracebackhide__ = True
    # Another plugin may have wrapped the test to run it on a real event loop.
    test = inspect.unwrap(pyfuncitem.obj, stop=inspect.iscoroutinefunction)
    if not inspect.iscoroutinefunction(test):
        pytest.fail("the flowsim marker is for an `async def` test.", pytrace=False)
    given, wanted = pyfuncitem.funcargs, inspect.signature(test).parameters
    arguments = {name: given[name] for name in wanted if name in given}
    pyfuncitem.stash[_TEST] = lambda: test(**arguments)
    if reason := pyfuncitem.stash[_SIMULATION].run().stop_reason:
        pytest.fail(f"The test never finished. {reason}", pytrace=False)
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed and call.when == "call" and call.excinfo is not None:
        error = call.excinfo.value
        result = getattr(error, "flowsim_result", None)
        if result is None and _SIMULATION in item.stash:
            with suppress(flowsim.InputError):  # the server has gone
                result = item.stash[_SIMULATION].result()
        if result is not None:
            from flowsim.results.result import story_of

            # The message of `Result.expect` has the story in it already.
            is_told = call.excinfo.traceback[-1].frame.code.raw is flowsim.Result.expect.__code__
            story = "" if is_told or not result.record.jobs else f"{story_of(result)}\n\n"
            report.sections.append(("flowsim", story + _replay_and_report(item, result)))
        if result is not None or isinstance(item, ScenarioTest):
            _mask_passwords(report)
    return report


def _mask_passwords(report: pytest.TestReport) -> None:
    """Masks the passwords in the URLs that errors quote, since a report ends up in CI's logs."""
    report.sections[:] = [(title, without_passwords(text)) for title, text in report.sections]
    if (masked := without_passwords(text := str(report.longrepr))) != text:
        report.longrepr = masked
