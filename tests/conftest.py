import os
import shutil
import subprocess
from pathlib import Path

import databases
import pytest
from hypothesis import HealthCheck, settings

import flowsim
from flowsim.store.private_server import private_server

settings.register_profile(
    "repeatable", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("repeatable")


def require(present, what):
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")


@pytest.fixture(scope="session")
def redis_program():
    require(shutil.which("redis-server"), "redis-server on PATH")


@pytest.fixture(scope="session")
def redis_url(redis_program):
    with private_server() as url:
        yield url


@pytest.fixture(scope="session")
def npm_bullmq():
    folder = Path(__file__).parent.parent / "node_modules" / "bullmq"
    require(folder.is_dir(), "`npm install`")
    return folder


@pytest.fixture(scope="session")
def node_and_redis(npm_bullmq, redis_program):
    require(shutil.which("node"), "node on PATH")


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
    require(databases.program("mongod"), "mongod on PATH")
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
        require(shutil.which(program), f"{program} on PATH")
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

    require(shutil.which("node"), "node on PATH")
    (tmp_path / "node_modules").symlink_to(npm_bullmq.parent)
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, capsys)


@pytest.fixture
def listener():
    from node_helpers import Listener

    server = Listener()
    with server.socket:
        yield server
