"""Faults and sizes that are too slow for the default suite: `pytest -m stress -s`."""

import contextlib
import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    SAC_SCRIPTS,
    assert_runs_equal,
    is_equal,
    load_checkpoint,
    make_command,
    read_curve,
    run_command,
    start_script,
    wait_until,
)

import dqn_per

pytestmark = pytest.mark.stress
KILLS_PER_SCRIPT = 6
ATARI_CAPACITY = 1_000_000
MEMORY_LIMIT_GB = 9
PIXEL_FIXTURE = ROOT / "tests/fixtures/format1/dqn_per-pixels"


@pytest.mark.parametrize("script", [*SAC_SCRIPTS, "dqn_per.py"])
def test_compiled_run_resumes_exactly_after_random_kills(script):
    total_timesteps = 3000 if script in SAC_SCRIPTS else 20_000
    command = script, "--total-timesteps", total_timesteps, "--eval-frequency", total_timesteps // 12
    rng = random.Random(script)
    partial_path = Path("run/checkpoint.pt.partial")

    def get_update_count():
        return load_checkpoint("run")["update_count"] if Path("run/checkpoint.pt").exists() else 0

    run_command(*command, "--run-dir", "reference", check=True)
    interrupted_save_count = 0
    for kill_index in range(KILLS_PER_SCRIPT):
        previous_count = get_update_count()
        with start_script(*command, "--run-dir", "run", "--checkpoint-seconds", 0.02) as process:
            wait_until(lambda previous_count=previous_count: get_update_count() > previous_count, process)
            time.sleep(rng.uniform(0, 0.15))
            if kill_index % 2:
                wait_until(partial_path.exists, process)
        assert load_checkpoint("run")["step"] < total_timesteps
        interrupted_save_count += partial_path.exists()
    print(f"\n{script}: {KILLS_PER_SCRIPT} kills, {interrupted_save_count} of them during a save")
    run_command(*command, "--run-dir", "run", check=True)
    assert_runs_equal("run", "reference")


def test_concurrent_runs_compile_once_with_cold_compiler_cache(tmp_path, monkeypatch):
    compiler = tmp_path / "g++"
    compiler.write_text(f'#!/bin/sh\necho "$*" >> "{tmp_path}/compiler_calls"\nexec g++ "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    cache_directory = tmp_path / "cache"
    cache_directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(cache_directory))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache_directory))
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(start_script("sac_continuous.py", "--total-timesteps", 100)) for _ in range(3)]
        assert [process.wait(600) for process in processes] == [0, 0, 0]
    assert len({tuple(read_curve(run_dir)) for run_dir in Path("runs").iterdir()}) == 1
    assert all(load_checkpoint(run_dir)["args"]["compile"] for run_dir in Path("runs").iterdir())  # no eager fallback
    sources = re.findall(r"\S+\.main\.cpp", Path("compiler_calls").read_text())
    assert len(sources) == len(set(sources)) >= 2  # the policy and the update


def read_anonymous_memory_gb(pid):
    """Returns RssAnon, which omits the reclaimable pages of mapped files. It is 0 for a process that has exited."""
    match = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) * 1024 / 1e9 if match else 0


def run_within_memory_limit(label, command):
    start_time = time.monotonic()
    peak_gb = 0
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            peak_gb = max(peak_gb, read_anonymous_memory_gb(process.pid))
            time.sleep(0.005)
    print(f"\n{label}: {time.monotonic() - start_time:.0f} s, peak anonymous memory {peak_gb:.2f} GB")
    assert process.returncode == 0
    assert 0 < peak_gb < MEMORY_LIMIT_GB


def make_call_command(function, capacity):
    """Returns a command that calls function(capacity) of this module in a new process."""
    code = f"import sys; sys.path[:0] = {sys.path!r}; import {__name__}; {__name__}.{function.__name__}({capacity})"
    return [sys.executable, "-c", code]


def make_atari_replay(capacity):
    args = dqn_per.AtariArgs(env_id="ALE/Pong-v5", device="cpu", buffer_size=capacity, learning_starts=0)
    replay = dqn_per.Replay(args, dqn_per.Storage(args, np.zeros((4, 84, 84), np.uint8)), agent=None, env=None)
    return replay, dqn_per.Checkpointer(args, lambda: {"replay": replay})


def fill_and_save_replay(capacity):
    replay, checkpointer = make_atari_replay(capacity)
    for index in range(capacity + capacity // 20):
        if index % 1000 == 0:
            obs = np.zeros((4, 84, 84), np.uint8)
        next_obs = np.concatenate([obs[1:], np.full((1, 84, 84), 1 + index % 251, np.uint8)])
        replay.add(dqn_per.Transition(obs, 0, 0.0, next_obs, False, index % 1000 == 999, {}, index + 1))
        obs = next_obs
    (batch,) = replay.batches(4)
    replay.feedback(batch, np.arange(32))
    checkpointer.save(Path("checkpoint.pt"))
    torch.save(next(replay.batches(8))[:-1], "expected_batch.pt")


def load_and_check_replay(capacity):
    replay, checkpointer = make_atari_replay(capacity)
    checkpointer.load(Path("checkpoint.pt"), is_edited=False)
    assert is_equal(next(replay.batches(8))[:-1], torch.load("expected_batch.pt"))


@pytest.fixture
def remove_checkpoints(tmp_path):
    """pytest keeps temporary directories, and each of these checkpoints takes 7 GB."""
    yield
    for path in tmp_path.rglob("checkpoint.pt*"):
        path.unlink()


@pytest.mark.usefixtures("remove_checkpoints")
def test_million_atari_transitions_save_and_resume_within_9_gb():
    run_within_memory_limit("fill and save", make_call_command(fill_and_save_replay, ATARI_CAPACITY))
    assert Path("checkpoint.pt").stat().st_size > 84 * 84 * ATARI_CAPACITY
    run_within_memory_limit("resume", make_call_command(load_and_check_replay, ATARI_CAPACITY))


def write_scaled_format_1_run(capacity):
    """Writes PIXEL_FIXTURE to run/, with its arrays tiled to a full buffer of capacity transitions."""

    def encode_array(array):
        return "array", array.shape, torch.from_numpy(array)

    def tile_array(saved, row_count):
        rows = saved[2].numpy()
        return rows[np.arange(row_count) % len(rows)]

    shutil.copytree(PIXEL_FIXTURE, "run")
    state = load_checkpoint("run")
    replay = state["parts"]["replay"][2]
    storage = replay["storage"][2]
    for name in "action", "reward", "discount", "span", "history":
        storage[name] = encode_array(tile_array(storage[name], capacity))
    storage["frames"] = encode_array(tile_array(storage["frames"], capacity + 4))
    ((first_index, final_frame),) = storage["last_frames"][1]
    storage["last_frames"] = "dict", [(index, final_frame) for index in range(first_index, capacity, 1000)]
    storage["ended"] = encode_array(np.arange(capacity) % 1000 == first_index)
    storage.update(capacity=capacity, count=capacity)
    priority = tile_array(replay["priority"], capacity)
    tree = dqn_per.SumTree(capacity)
    tree.update(np.arange(capacity), priority**0.6)
    replay["tree"][2]["levels"] = "items", "list", [encode_array(level) for level in tree.levels]
    replay.update(priority=encode_array(priority), prioritised=capacity)  # the spelling of format 1
    state["args"].update(buffer_size=capacity, total_timesteps=capacity)
    state["progress"] = capacity, *state["progress"][1:]
    torch.save(state, "run/checkpoint.pt")


@pytest.mark.usefixtures("remove_checkpoints")
def test_million_atari_transitions_migrate_and_resume_within_9_gb():
    subprocess.run(make_call_command(write_scaled_format_1_run, ATARI_CAPACITY), check=True)
    run_within_memory_limit("migrate", make_command("tools/migrate.py", "run"))
    flags = json.loads((PIXEL_FIXTURE / "flags.json").read_text())
    flags += ["--buffer-size", ATARI_CAPACITY, "--total-timesteps", ATARI_CAPACITY + 20, "--run-dir", "run"]
    run_within_memory_limit("resume, train and save", make_command("dqn_per.py", *flags))

    state = torch.load("run/checkpoint.pt", weights_only=True, mmap=True)
    fixture_state = load_checkpoint(PIXEL_FIXTURE)
    assert state["step"] == ATARI_CAPACITY + 20
    assert state["update_count"] == fixture_state["progress"][1] + 5
    storage = dqn_per.unpack(state["parts"]["replay"]).storage
    assert storage.count == ATARI_CAPACITY + 20
    fixture_frames = fixture_state["parts"]["replay"][2]["storage"][2]["frames"][2].numpy()
    index = np.arange(20, ATARI_CAPACITY, 997)  # frames that the 20 new transitions did not overwrite
    assert np.array_equal(storage.frames[index], fixture_frames[index % len(fixture_frames)])


@pytest.mark.parametrize("variant", ["proportional", "rank"])
def test_many_wraparounds_cause_no_drift_or_memory_growth(variant):
    args = dqn_per.Args(device="cpu", buffer_size=5000, per_variant=variant)
    rng = np.random.default_rng(0)
    replay = dqn_per.Replay(args, dqn_per.Storage(args, np.zeros(4, np.float32)), agent=None, env=None)
    measurements = []
    for step in range(1, 500_001):
        obs = np.full(4, step % 37, np.float32)  # each episode starts a new frame sequence
        replay.add(dqn_per.Transition(obs, 0, 0.0, obs + 1, False, step % 37 == 36, {}, step))
        for batch in replay.batches(step % args.total_timesteps):
            replay.feedback(batch, 10.0 ** rng.uniform(-8, 8, 64))
        if step % 100_000 == 0:
            measurements.append((time.process_time(), read_anonymous_memory_gb(os.getpid())))
    seconds, memory_gb = np.array(measurements).T
    print(f"\n{variant}: seconds per 20 wraparounds {np.diff(seconds).round(1)}, GB {memory_gb.round(3)}")
    assert replay.tree.total == pytest.approx(replay.tree.leaves.sum(), rel=1e-12)
    assert memory_gb[-1] - memory_gb[0] < 0.005
