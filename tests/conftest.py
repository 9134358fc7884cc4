import shutil
import signal
import subprocess
from pathlib import Path

import databases
import pytest
from hypothesis import HealthCheck, settings
from prerequisites import install_npm_packages, list_skipped, require

import flowsim
from flowsim.store.private_server import private_server

settings.register_profile(
    "repeatable", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("repeatable")


def pytest_sessionstart(session):
    # A shell's background job ignores Ctrl-C, which some tests send.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if not hasattr(session.config, "workerinput"):  # once, and not in each of xdist's workers
        install_npm_packages(session.config.pluginmanager.get_plugin("terminalreporter"))


def pytest_terminal_summary(terminalreporter):
    list_skipped(terminalreporter)


@pytest.fixture(scope="session")
def redis_program():
    require(shutil.which("redis-server"), "redis-server")


@pytest.fixture(scope="session")
def redis_url(redis_program):
    with private_server() as url:
        yield url


@pytest.fixture(scope="session")
def npm_bullmq():
    folder = Path(__file__).parent.parent / "node_modules" / "bullmq"
    require(shutil.which("node"), "Node")
    require(folder.is_dir(), "the npm packages")
    return folder


@pytest.fixture(scope="session")
def node_and_redis(npm_bullmq, redis_program):
    """Both are there, for a test that runs real BullMQ on a real Redis."""


@pytest.fixture(scope="session")
def postgres_port():
    require(databases.program("initdb"), "PostgreSQL")
    with databases.postgres() as port:
        yield port


@pytest.fixture(scope="session")
def mysql_port():
    require(databases.program("mariadbd"), "MariaDB")
    with databases.mysql() as port:
        yield port


@pytest.fixture(scope="session")
def mongodb_port():
    require(databases.program("mongod"), "MongoDB")
    with databases.mongodb() as port:
        yield port


BROWSER_PROGRAMS = {
    "chromium": ["chromium", "chromedriver"],
    "firefox": ["firefox-esr", "geckodriver"],
    "webkit": ["WebKitWebDriver", "Xvfb"],
}


@pytest.fixture(scope="module", params=list(BROWSER_PROGRAMS))
def browser_name(request):
    for program in BROWSER_PROGRAMS[request.param]:
        require(shutil.which(program), request.param)
    return request.param


@pytest.fixture(scope="session")
def cjk_font():
    listed = shutil.which("fc-list") and subprocess.check_output(["fc-list", ":lang=zh"])
    require(listed, "a Chinese font")


@pytest.fixture(params=["memory", "fakeredis", "server"])
def engine(request):
    return request.getfixturevalue("redis_url") if request.param == "server" else request.param


@pytest.fixture
def sim():
    with flowsim.Simulation(progress=False) as simulation:
        yield simulation


@pytest.fixture
def project(npm_bullmq, tmp_path, monkeypatch, capsys):
    """An empty Node project, which is the working directory."""
    from node_helpers import Project

    (tmp_path / "node_modules").symlink_to(npm_bullmq.parent)
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, capsys)


@pytest.fixture
def listener():
    from node_helpers import Listener

    server = Listener()
    with server.socket:
        yield server
