"""How time_slicing.py reads and stops its processes. A mock clock replaces the timing."""

import itertools
import sys
from types import SimpleNamespace

import pytest

import time_slicing

MOCK_TRAINING = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("step 1,000 of 100,000", file=sys.stderr)
signal.sigwait([signal.SIGTERM])
print(f"Stopped at step {sys.argv[1]}; resume later", file=sys.stderr)
"""


@pytest.fixture(autouse=True)
def install_mock_clock(monkeypatch):
    """Makes every slice last 1 s."""
    clock = SimpleNamespace(monotonic=itertools.count().__next__, sleep=lambda seconds: None)
    monkeypatch.setattr(time_slicing, "time", clock)


def test_speed_counts_only_the_slices_and_steps_of_its_process(tmp_path):
    commands = [[sys.executable, "-c", MOCK_TRAINING, last_step] for last_step in ("4,000", "13,000")]
    assert time_slicing.measure_speeds(commands, 3, tmp_path) == [1000, 4000]


def test_failed_command_reports_its_stderr_and_stops_the_suspended_one(tmp_path):
    commands = [[sys.executable, "-c", MOCK_TRAINING, "1"], [sys.executable, "-c", "import missing_module"]]
    with pytest.raises(SystemExit, match="No module named 'missing_module'"):
        time_slicing.measure_speeds(commands, 1, tmp_path)
