"""--eval-only and --save-model."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import SMALL_FLAGS, read_files
from script_copies import ScriptCopy

LOADER = """
import json, sys, torch
actions = {}
for name in sys.argv[1:]:
    policy = torch.export.load(f"{name}/policy.pt2").module()
    obs = torch.load(f"{name}/obs.pt")
    actions[name] = policy(obs[:1]).tolist() + policy(obs[1:]).tolist()
assert "gymnasium" not in sys.modules
print(json.dumps(actions))
"""
GRID = "--env-id", "user_envs:Brightness", "--env-kwargs", '{"shape": [5, 5, 2], "dtype": "bool"}'
CASES = {
    "wrapper": ("sac_continuous.py", "--env-id", "user_envs:NormalizedObs-v0"),
    "normalizer": ("sac_isac.py", "--normalize-observations"),
    "plain": ("sac_per_ere.py",),
    "multi_discrete": ("dqn_per.py", "--env-id", "user_envs:MultiDiscreteActions", "--normalize-observations"),
    "grid": ("sac_discrete_perdp.py", *GRID),
    "atari": ("a2c_atari.py",),
}


def compute_env_actions(parts, raw_obs):
    """The actions that the simulator would receive in evaluation."""
    env = parts["env"]
    obs = raw_obs
    if hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr("obs_rms"):
        statistics = env.get_wrapper_attr("obs_rms")
        obs = np.float32((raw_obs - statistics.mean) / np.sqrt(statistics.var + 1e-8))
    agent = parts["agent"]
    actions = getattr(agent, "get_deterministic_action", None) or agent.get_action
    convert = getattr(env.env, "action", lambda action: action)
    return np.array([convert(action) for action in actions(torch.from_numpy(obs)).numpy()])


def test_exported_policies_give_the_actions_of_the_scripts():
    expected = {}
    rng = np.random.default_rng(0)
    for name, (script, *flags) in CASES.items():
        parts = ScriptCopy(script).run(60, *flags, "--save-model", run_dir=name)
        example = parts["env"].obs[0] if name == "atari" else parts["env"].obs
        high = {"atari": 256, "grid": 2, "wrapper": 60}.get(name, 1)
        obs = rng.uniform(0, high, (20, *example.shape))
        obs = (obs if example.dtype.kind == "f" else obs.astype(int)).astype(example.dtype)
        torch.save(torch.from_numpy(obs), f"{name}/obs.pt")
        expected[name] = compute_env_actions(parts, obs)
    result = subprocess.run([sys.executable, "-I", "-c", LOADER, *CASES], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    for name, actions in json.loads(result.stdout).items():
        assert np.array(actions) == pytest.approx(expected[name], abs=1e-5), name
    assert expected["wrapper"].min() > 2 and expected["multi_discrete"][:, 1].min() >= 5


@pytest.mark.parametrize("script", ["sac_isac.py", "dqn_per.py", "sac_discrete_perdp.py", "a2c_atari.py"])
def test_eval_only_needs_only_the_run_directory_and_changes_nothing(run_main, capsys, script):
    run_main(script, *SMALL_FLAGS[script], "--total-timesteps", 60, "--run-dir", "run")
    before = read_files("run")
    episode_count = 2 if script == "a2c_atari.py" else 25
    run_main(script, "--run-dir", "run", "--eval-only", "--eval-episodes", episode_count)
    pattern = rf"Mean return (.+), 95% bootstrap interval \[(.+), (.+)\], {episode_count} episodes\n"
    mean, low, high = map(float, re.fullmatch(pattern, capsys.readouterr().out).groups())
    assert low <= mean <= high and (low < high or script == "a2c_atari.py")
    assert read_files("run") == before


def test_eval_only_uses_the_trained_weights(run_main, capsys):
    flags = "--env-id", "user_envs:MultiBinaryActions", "--gamma", 0, "--learning-rate", 0.01, "--eval-episodes", 0
    run_main("dqn_per.py", *SMALL_FLAGS["dqn_per.py"], *flags, "--learning-starts", 100, "--run-dir", "run")
    run_main("dqn_per.py", "--run-dir", "run", "--eval-only")
    assert capsys.readouterr().out == "Mean return 10, 95% bootstrap interval [10, 10], 5 episodes\n"


def test_eval_only_without_a_checkpoint_is_refused(get_error):
    assert "needs a --run-dir with a checkpoint.pt" in get_error("sac_continuous.py", "--eval-only")
