"""What some tests need besides Python: how to get it, and what was skipped without it."""

import json
import os
import shutil
import subprocess
from collections import Counter

import pytest
from helpers import ROOT

HOW_TO_GET = {
    "Node": "install Node 20.16 or later, with npm",
    "the npm packages": "run `npm install` in this folder",
    "redis-server": "apt install redis-server, or brew install redis",
    "valkey-server": "conda install -c conda-forge valkey-server",
    "PostgreSQL": "apt install postgresql, or brew install postgresql",
    "MariaDB": "apt install mariadb-server, or brew install mariadb",
    "MongoDB": "conda install -c conda-forge mongodb",
    "openssl": "apt install openssl",
    "chromium": "apt install chromium chromium-driver",
    "firefox": "apt install firefox-esr, and put geckodriver on PATH",
    "webkit": "apt install webkit2gtk-driver xvfb",
    "a Chinese font": "apt install fontconfig fonts-wqy-microhei",
}


def require(present, what):
    """Skips a test for which something is missing. In CI, which has everything, it fails."""
    reason = f"needs {what}: {HOW_TO_GET[what]}"
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def install_npm_packages(reporter):
    """Runs `npm install` if Node is there and a package that the tests use is not."""
    wanted = json.loads((ROOT / "package.json").read_text("utf-8"))["devDependencies"]
    if not shutil.which("npm") or all((ROOT / "node_modules" / name).is_dir() for name in wanted):
        return
    reporter.write_line("Running `npm install` for the tests that use Node.")
    options = ["--no-audit", "--no-fund", "--ignore-scripts", "--loglevel=error"]
    subprocess.run(["npm", "install", *options], cwd=ROOT, check=False)


def list_skipped(reporter):
    """Ends the output with the number of tests that were skipped for each reason."""
    reasons = Counter(report.longrepr[2] for report in reporter.stats.get("skipped", []))
    if reasons:
        reporter.section("skipped")
    for reason, count in reasons.most_common():
        reporter.write_line(f"{count:>4}  {reason.removeprefix('Skipped: ')}")
