"""The sweep on a real Slurm cluster: see start_slurm.sh."""

import json
import re
import signal
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT, SMALL_FLAGS, read_curve, run_command, start_script, wait_until

from replay_tools.run_directory import read_checkpoint_step

pytestmark = pytest.mark.slurm
FLAGS = *SMALL_FLAGS["sac_per_ere.py"], "--eval-episodes", 1, "--env-id", "slow_env:Slow-v0"
SWEEP = "tools/sweep.py", "--slurm", "--out", "my study", "--memory-gb", 2, "--variants", f"per={ROOT}/sac_per_ere.py"
RUN_DIRS = [Path(f"my study/per/default/seed{seed}") for seed in (1, 2)]
SLOW_ENV = """
import os, time
import gymnasium as gym
from gymnasium.envs.classic_control import PendulumEnv

class SlowEnv(PendulumEnv):
    def step(self, action):
        time.sleep(0.05 if "SLURM_JOB_ID" in os.environ else 0)
        return super().step(action)

gym.register("Slow-v0", SlowEnv, max_episode_steps=20)
"""


@pytest.fixture(autouse=True)
def write_slow_env():
    """On the cluster a step takes at least 0.05 s, so that a job's duration does not depend on the CPU."""
    Path("slow_env.py").write_text(SLOW_ENV)


def check_resumed_run(run_dir, *flags):
    assert "Resuming at step" in (run_dir / "log.txt").read_text()
    run_command("sac_per_ere.py", *flags, "--run-dir", run_dir.name, check=True)
    assert read_curve(run_dir) == read_curve(run_dir.name)


def test_a_job_that_reaches_its_time_limit_resumes():
    flags = *FLAGS, "--total-timesteps", 1700  # over 100 s, and a 3-minute job is signaled within 90 s
    result = run_command(*SWEEP, "--seeds", 1, "--minutes", 3, "--", *flags)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "this job is timed-out" in "".join(path.read_text() for path in Path("my study/.slurm").glob("*log.*"))
    check_resumed_run(RUN_DIRS[0], *flags)


def test_requeued_array_jobs_give_the_same_returns():
    with start_script(*SWEEP, "--seeds", 1, 2, "--partition", "test", "--", *FLAGS) as sweep:
        # What Slurm does to a job at its time limit, and to a preempted one.
        for run_dir, command in zip(RUN_DIRS, (["scancel", "--signal=USR2"], ["scontrol", "requeue"]), strict=True):
            wait_until(lambda run_dir=run_dir: read_curve(run_dir), sweep)
            subprocess.run([*command, (run_dir / "slurm_id").read_text()], check=True)
        assert sweep.wait(600) == 0, sweep.stderr.read()
    for seed, run_dir in enumerate(RUN_DIRS, 1):
        check_resumed_run(run_dir, *FLAGS, "--seed", seed)


def test_a_second_command_attaches_and_ctrl_c_cancels():
    flags = "--seeds", 1, "--", *FLAGS, "--total-timesteps", "1e6"
    assert "Submitted 1 jobs" in run_command(*SWEEP, "--no-wait", *flags, check=True).stdout
    job_id = (RUN_DIRS[0] / "slurm_id").read_text()
    assert "its flags were" in run_command(*SWEEP, *flags, "--tau", 0.5).stderr  # a queued job is not replaced
    with start_script(*SWEEP, *flags, stdout=subprocess.PIPE) as sweep:
        assert "0 of them finished" in sweep.stdout.readline()
        wait_until(lambda: read_curve(RUN_DIRS[0]), sweep)
        sweep.send_signal(signal.SIGINT)
        assert sweep.wait(120) == 130
    assert (RUN_DIRS[0] / "slurm_id").read_text() == job_id
    assert read_checkpoint_step(RUN_DIRS[0]) >= 100
    assert subprocess.check_output(["squeue", "--noheader"]) == b""


def test_each_job_gets_a_cpu_per_thread():
    variants = [f"{count}={ROOT}/tests/mock_script.py --threads {count}" for count in (1, 8)]
    run_command(*SWEEP[:-1], *variants, "--seeds", 1, check=True)
    calls = map(json.loads, Path("calls").read_text().splitlines())
    assert {call["exp_name"]: call["SLURM_CPUS_PER_TASK"] for call in calls} == {"1": "1", "8": "8"}


def test_failures_are_reported():
    result = run_command(*SWEEP, "--seeds", 1, "--", "--env-id", "Reacher-v2")
    assert result.returncode == 1
    assert re.search("FAILED per, seed 1.*Reacher-v5", result.stdout, re.DOTALL)
    result = run_command(*SWEEP, "--seeds", 1, "--partition", "missing")
    assert result.returncode == 1
    assert "invalid partition" in result.stderr
    assert "Traceback" not in result.stderr
