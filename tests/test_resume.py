"""Resuming after kills, signals, extensions and damaged files."""

import errno
import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    VECTOR_SCRIPTS,
    add_step_hook,
    assert_runs_equal,
    load_checkpoint,
    load_parts,
    make_small_command,
    read_curve,
    read_files,
    run_command,
    start_script,
    wait_until,
)

SAC_COMMAND = make_small_command("sac_continuous.py")
LONG_COMMAND = make_small_command("sac_continuous.py", "--total-timesteps", 10**6, run_dir="my run")


@pytest.mark.parametrize("script", VECTOR_SCRIPTS)
def test_kill_and_resume_is_exact(run_main, script):
    total_timesteps = 400 if script.startswith("sac") else 1500
    command = make_small_command(script, "--total-timesteps", total_timesteps)
    run_main(*command, "--run-dir", "reference")
    with start_script(*command, "--checkpoint-seconds", 0.02) as process:
        wait_until(lambda: len(read_curve("run")) >= 2, process)
    assert 0 < load_checkpoint("run")["step"] < total_timesteps
    run_main(*command)
    assert_runs_equal("run", "reference")


@pytest.mark.parametrize("command", [SAC_COMMAND, make_small_command("dqn_per.py", "--per-variant", "rank")])
def test_steps_after_last_checkpoint_are_logged_once(run_main, monkeypatch, command):
    def save_at_150_and_crash_at_250(checkpointer, logger, signals):
        if checkpointer.progress.step == 150:
            checkpointer.save(logger.run_dir / "checkpoint.pt")
        if checkpointer.progress.step == 250:
            raise ZeroDivisionError

    run_main(*command, "--run-dir", "reference")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        add_step_hook(patch, command[0], save_at_150_and_crash_at_250)
        run_main(*command)
    assert load_checkpoint("run")["step"] == 150
    with open("run/eval.csv", "a") as file:
        file.write("300,1")  # an incomplete row
    run_main(*command)
    assert_runs_equal("run", "reference")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda value: value.name)
def test_signal_saves_and_prints_resume_command(signal_number, get_error):
    # The tests themselves may run under nohup, and a child inherits an ignored signal.
    with start_script(*LONG_COMMAND, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)) as process:
        wait_until(lambda: read_curve("my run"), process)
        assert "another process is running" in get_error(*LONG_COMMAND)
        process.send_signal(signal_number)
        message = process.communicate(timeout=60)[1]
    step = load_checkpoint("my run")["step"]
    assert process.returncode == 128 + signal_number
    assert step >= 100
    assert "Traceback" not in message
    assert f"Stopped at step {step:,}; the checkpoint holds step {step:,}." in message
    assert "--run-dir 'my run'" in message


def test_sighup_stays_ignored_under_nohup(run_main, monkeypatch):
    add_step_hook(monkeypatch, "sac_continuous.py", lambda *_: signal.raise_signal(signal.SIGHUP))
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as nohup does
    try:
        run_main(*SAC_COMMAND, "--total-timesteps", 30)
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    assert load_checkpoint("run")["step"] == 30


def test_larger_total_timesteps_extends_finished_run(run_main):
    def read_extensions(run_dir):
        return json.loads(Path(run_dir, "args.json").read_text())["extensions"]

    run_main(*SAC_COMMAND, "--run-dir", "reference", "--total-timesteps", 300)
    for total_timesteps in 100, 200, 300, 300:
        run_main(*SAC_COMMAND, "--total-timesteps", total_timesteps)
    assert_runs_equal("run", "reference")
    seconds = np.loadtxt("run/eval.csv", delimiter=",", skiprows=1)[:, 3]
    assert (np.diff(seconds) > 0).all()
    assert read_extensions("reference") == []
    assert read_extensions("run") == [{"step": 100, "total_timesteps": 100}, {"step": 200, "total_timesteps": 200}]


def test_changed_settings_are_refused_by_name(run_main, get_error):
    run_main(*SAC_COMMAND, "--total-timesteps", 30)
    expected = read_files("run")
    assert "--seed was 1, not 2; --tau was 0.01, not 0.5" in get_error(*SAC_COMMAND, "--tau", 0.5, "--seed", 2)
    assert "--total-timesteps was 30, not 20" in get_error(*SAC_COMMAND, "--total-timesteps", 20)
    assert "--exp-name was sac_continuous" in get_error("sac_isac.py", *SAC_COMMAND[1:])
    assert read_files("run") == expected


@pytest.mark.parametrize("damage", ["truncated", "empty", "flipped bit", "missing"])
def test_damaged_checkpoint_is_reported_and_no_file_changes(run_main, get_error, damage):
    run_main(*SAC_COMMAND, "--total-timesteps", 30)
    path = Path("run/checkpoint.pt")
    data = bytearray(path.read_bytes())
    weight_bytes = load_parts("run")["agent"].actor["net.2.weight"].numpy().tobytes()
    data[data.index(weight_bytes)] ^= 1
    path.write_bytes({"truncated": data[:5000], "flipped bit": data}.get(damage, b""))
    if damage == "missing":
        path.unlink()
    expected = read_files("run")
    assert ("no checkpoint" if damage == "missing" else "is damaged") in get_error(*SAC_COMMAND)
    assert read_files("run") == expected


def test_partial_write_keeps_previous_checkpoint(run_main, get_error, monkeypatch):
    def save_to_full_disk(state, file):
        file.write(b"partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    run_main(*SAC_COMMAND, "--total-timesteps", 30)
    monkeypatch.setattr(torch, "save", save_to_full_disk)
    assert "No space left" in get_error(*SAC_COMMAND, "--total-timesteps", 40)
    assert load_checkpoint("run")["step"] == 30
    assert not list(Path("run").glob("*.partial"))


def test_edited_script_is_reported_and_recorded(tmp_path):
    script, *flags = SAC_COMMAND
    script_copy = shutil.copy(ROOT / script, tmp_path / "idea.py")
    original_source = script_copy.read_text()
    run_command(script_copy, *flags, "--total-timesteps", 30, check=True)
    script_copy.write_text(original_source + "# edited\n")
    assert "The script was edited" in run_command(script_copy, *flags, "--total-timesteps", 40, check=True).stderr
    assert Path("run/script.py").read_text() == original_source
    assert Path("run/script_from_step_0000000030.py").read_text() == script_copy.read_text()


def test_checkpoint_omits_unused_buffer_rows(run_main):
    run_main(*SAC_COMMAND, "--total-timesteps", 30, "--buffer-size", "1e6")
    assert Path("run/checkpoint.pt").stat().st_size < 200_000
