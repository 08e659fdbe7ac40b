"""Whole runs on a GPU. tests/test_updates.py checks the updates on it."""

import signal

import pytest
import torch
from helpers import (
    DISCRETE_SCRIPTS,
    SHORT_GAMES,
    VECTOR_SCRIPTS,
    add_step_hook,
    assert_runs_equal,
    is_equal,
    load_checkpoint,
    load_parts,
    make_small_command,
    read_curve,
    run_command,
)

pytestmark = pytest.mark.cuda


@pytest.fixture(params=["--no-compile", "--compile"])
def run_on_gpu(run_main, request):
    """Runs a script from a reset compiler, and checks that Inductor skipped no CUDA graph."""

    def run_script(script, run_dir, *flags):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        command = make_small_command(script, "--device", "cuda", *flags, run_dir=run_dir)
        run_main(*(request.param if word == "--no-compile" else word for word in command))
        assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
        args = load_checkpoint(run_dir)["args"]
        assert args["device"] == "cuda"
        assert args["compile"] == (request.param == "--compile")

    return run_script


@pytest.mark.parametrize("script", VECTOR_SCRIPTS)
def test_resume_is_exact(run_on_gpu, monkeypatch, script):
    def stop_at_150(checkpointer, logger, signals):
        if checkpointer.progress.step == 150:
            signals.append(signal.SIGTERM)

    run_on_gpu(script, "reference")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        add_step_hook(patch, script, stop_at_150)
        run_on_gpu(script, "run")
    assert load_checkpoint("run")["step"] == 150
    run_on_gpu(script, "run")
    assert_runs_equal("run", "reference")


@pytest.mark.parametrize("script", [*DISCRETE_SCRIPTS, "a2c_atari.py"])
def test_pixel_run_is_reproducible(run_on_gpu, script):
    for run_dir in "first", "second":
        run_on_gpu(script, run_dir, "--env-id", "ALE/Pong-v5", *SHORT_GAMES)
    assert is_equal(load_parts("first"), load_parts("second"))


def test_run_resumes_across_machines_with_and_without_gpu(monkeypatch):
    for total_timesteps, visible_devices in (100, "0"), (200, ""), (300, "0"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
        run_command(*make_small_command("sac_isac.py", "--total-timesteps", total_timesteps), check=True)
        assert load_checkpoint("run")["args"]["device"] == ("cuda" if visible_devices else "cpu")
    assert [step for step, _ in read_curve("run")] == [100, 200, 300]
