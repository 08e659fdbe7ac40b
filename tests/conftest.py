import sys

import pytest
import torch
import toy_envs  # noqa: F401  (registers Toy-v0)
from helpers import ROOT, import_script

torch.set_num_threads(1)  # before the scripts are imported, because it is the default of --threads


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch, request):
    """Each test runs in an empty directory, on one thread, and its subprocesses can import toy_envs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    if not request.node.get_closest_marker("cuda"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # `--device auto` then selects the CPU on every machine


@pytest.fixture
def run_main(monkeypatch):
    """Runs a script's command line in this process, which avoids the import time."""

    def run_script(script, *flags):
        monkeypatch.setattr(sys, "argv", [script, *map(str, flags)])
        import_script(script).main()

    return run_script


@pytest.fixture
def get_error(run_main):
    """Runs a command that must exit with an error of at most two lines, and returns the message."""

    def run_failing_script(script, *flags):
        with pytest.raises(SystemExit) as exit_info:
            run_main(script, *flags)
        message = exit_info.value.code
        assert str(message).startswith("error: "), message
        assert len(message.splitlines()) <= 2, message
        return message

    return run_failing_script
