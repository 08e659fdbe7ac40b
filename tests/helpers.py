"""Functions that run a script and read its run directory."""

import contextlib
import csv
import importlib
import json
import re
import subprocess
import sys
import time
from collections import deque
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).parent.parent
SAC_SCRIPTS = "sac_continuous.py", "sac_isac.py", "sac_per_ere.py"
DISCRETE_SCRIPTS = "dqn_per.py", "sac_discrete_perdp.py"
VECTOR_SCRIPTS = *SAC_SCRIPTS, *DISCRETE_SCRIPTS
CHECKPOINT_SCRIPTS = *VECTOR_SCRIPTS, "a2c_atari.py"
SHORT_GAMES = "--env-kwargs", '{"max_num_frames_per_episode": 400}'

# For each script, flags for a run of a second or two that updates, wraps its buffer and evaluates.
_COMMON_FLAGS = "--no-compile --hidden-size 20 --eval-episodes 2 --total-timesteps 400 --eval-frequency 100"
_REPLAY_FLAGS = f"{_COMMON_FLAGS} --batch-size 8 --buffer-size 300 --learning-starts 20"
SMALL_FLAGS = {
    "sac_continuous.py": _REPLAY_FLAGS.split(),
    "sac_isac.py": f"{_REPLAY_FLAGS} --delay-episodes 2 --sdp-threshold 0.9".split(),
    "sac_per_ere.py": f"{_REPLAY_FLAGS} --ere-min-window 30".split(),
    "dqn_per.py": f"{_REPLAY_FLAGS} --n-step 3 --target-network-frequency 50".split(),
    "sac_discrete_perdp.py": f"{_REPLAY_FLAGS} --env-id CartPole-v1".split(),
    "a2c_atari.py": [*f"{_COMMON_FLAGS} --num-envs 2 --eval-frequency 400 --eval-episodes 1".split(), *SHORT_GAMES],
    "er_gridworld.py": ["--total-timesteps", "400", "--learning-starts", "100"],
}

# The first of these arguments that a checkpoint has identifies its script.
DISTINCTIVE_ARGS = {
    "sac_isac": "sdp",
    "sac_per_ere": "ere",
    "dqn_per": "dueling",
    "sac_discrete_perdp": "priority",
    "a2c_atari": "num_envs",
    "sac_continuous": "updates_per_step",
}


def import_script(script):
    return importlib.import_module(script.removesuffix(".py"))


def make_small_command(script, *flags, run_dir="run"):
    """Returns script and the flags of a short run in run_dir. flags override SMALL_FLAGS."""
    return script, *SMALL_FLAGS[script], "--run-dir", run_dir, *flags


def make_toy_flags(**env_kwargs):
    return "--env-id", "toy_envs:Toy-v0", "--env-kwargs", json.dumps(env_kwargs)


def make_obs_space(shape):
    return gym.spaces.Box(0, 255, shape, np.uint8) if len(shape) > 1 else gym.spaces.Box(-np.inf, np.inf, shape)


def write_offline_data(env_id, size):
    """Writes size transitions of a random policy to offline.npz, with the program in docs/recipes.md."""
    program = re.search(r"```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL)[1]
    exec(program.replace("Pendulum-v1", env_id).replace("range(5000)", f"range({size})"), {})


def skip_if_torch_cannot_compile():
    if " " in torch.__file__ and torch.__version__ < "2.14":
        pytest.skip("torch 2.13 cannot compile under a path that contains a space")


def make_command(script, *flags):
    return [sys.executable, str(ROOT / script), *map(str, flags)]


def run_command(script, *flags, **options):
    return subprocess.run(make_command(script, *flags), capture_output=True, text=True, timeout=600, **options)


@contextlib.contextmanager
def start_script(script, *flags, **options):
    with subprocess.Popen(make_command(script, *flags), stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, process=None, timeout=120):
    deadline = time.monotonic() + timeout
    while True:
        is_running = process is None or process.poll() is None
        if condition():
            return
        assert is_running, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.02 if timeout <= 120 else 0.5)


def read_curve(run_dir):
    """Returns (step, mean return) for each complete row of eval.csv."""
    path = Path(run_dir, "eval.csv")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [(int(row["step"]), float(row["return_mean"])) for row in csv.DictReader(lines)]


def read_events(run_dir):
    return EventAccumulator(str(run_dir), size_guidance={"scalars": 0}).Reload()


def read_scalars(run_dir, tag):
    return [(event.step, event.value) for event in read_events(run_dir).Scalars(tag)]


def load_checkpoint(run_dir):
    return torch.load(Path(run_dir, "checkpoint.pt"), weights_only=True)


def load_parts(run_dir):
    """Returns the parts of a checkpoint, unpacked by the script that wrote it."""
    checkpoint = load_checkpoint(run_dir)
    script = next(script for script, flag in DISTINCTIVE_ARGS.items() if flag in checkpoint["args"])
    return {name: import_script(script).unpack(part) for name, part in checkpoint["parts"].items()}


def is_equal(a, b, visited=None):
    """Returns whether two unpacked states are equal, bit for bit."""
    visited = set() if visited is None else visited
    if isinstance(a, torch.Tensor):
        return a.dtype == b.dtype and torch.equal(a.cpu(), b.cpu())
    if isinstance(a, np.ndarray):
        return a.dtype == b.dtype and np.array_equal(a, b)
    if isinstance(a, np.random.Generator):
        return a.bit_generator.state == b.bit_generator.state
    if isinstance(a, dict):
        # On CUDA, Dynamo traces every optimizer as capturable, but stores that flag only in one that has no state yet.
        return a.keys() == b.keys() and all(is_equal(a[key], b[key], visited) for key in a if key != "capturable")
    if isinstance(a, list | tuple | deque):
        return len(a) == len(b) and all(is_equal(x, y, visited) for x, y in zip(a, b, strict=True))
    if hasattr(a, "__dict__"):
        is_visited = id(a) in visited
        visited.add(id(a))
        return is_visited or is_equal(vars(a), vars(b), visited)
    return a == b


def read_files(run_dir):
    return {path.name: path.read_bytes() for path in Path(run_dir).iterdir()}


def assert_runs_equal(run_dir, reference_dir):
    assert read_curve(run_dir) == read_curve(reference_dir)
    assert is_equal(load_parts(run_dir), load_parts(reference_dir))
    for tag in "eval/episodic_return", "charts/episodic_return":
        assert read_scalars(run_dir, tag) == read_scalars(reference_dir, tag)


def add_step_hook(monkeypatch, script, hook):
    """Calls hook(checkpointer, logger, signals) after each step of script's training loop."""
    module = import_script(script)
    iterate_steps = module.iterate_steps

    def iterate_with_hook(checkpointer, logger, signals, stride):
        for step in iterate_steps(checkpointer, logger, signals, stride):
            yield step
            hook(checkpointer, logger, signals)

    monkeypatch.setattr(module, "iterate_steps", iterate_with_hook)


def add_start_hook(monkeypatch, script, hook):
    """Calls hook(checkpointer) once script has started or resumed a run, before its first step."""
    module = import_script(script)
    start_or_resume = module.start_or_resume

    def start_with_hook(args, run_dir, checkpointer):
        start_or_resume(args, run_dir, checkpointer)
        hook(checkpointer)

    monkeypatch.setattr(module, "start_or_resume", start_with_hook)
