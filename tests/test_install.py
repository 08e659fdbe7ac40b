"""The installed commands, outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

pytestmark = pytest.mark.stress  # pip downloads setuptools for the build


def test_installed_commands_work_outside_the_checkout():
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "tests", "*.egg-info"))
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", "./source"], check=True)
    shutil.rmtree("source")
    shutil.copytree(ROOT / "tests/fixtures/format1/dqn_per", "old run")

    def run_installed(name, *flags):
        environment = os.environ | {"PYTHONPATH": str(Path("site").resolve())}
        return subprocess.check_output([f"site/bin/{name}", *flags], env=environment, text=True)

    flags = "--variants", "er_gridworld.py", "--seeds", "1", "--out", "study", "--", "--total-timesteps", "400"
    assert "replay-report study" in run_installed("replay-sweep", *flags)
    assert "er_gridworld" in run_installed("replay-report", "study")
    assert "migrated: 1" in run_installed("replay-migrate", "old run")
