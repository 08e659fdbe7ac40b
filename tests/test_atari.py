"""The Atari protocol on the real emulator, and A2C's rollouts."""

import types

import gymnasium as gym
import imageio.v3 as imageio
import numpy as np
import pytest
import torch
from helpers import (
    DISCRETE_SCRIPTS,
    add_start_hook,
    is_equal,
    load_parts,
    make_small_command,
    read_curve,
    read_events,
    read_scalars,
)

import a2c_atari
import dqn_per


def make_args(env_id, **settings):
    return dqn_per.Args(env_id=env_id, device="cpu", threads=1, **settings)


def make_training_env(args):
    return dqn_per.EpisodicLifeEnv(dqn_per.make_env(args), seed=0)


def step_randomly(env):
    """Takes one step, and resets as the training loop does."""
    obs = env.obs
    action = env.action_space.sample()
    next_obs, reward, terminated, truncated, info = env.step(action)
    if terminated or truncated:
        env.reset()
    return dqn_per.Transition(obs, action, reward, next_obs, terminated, truncated, info, step=0)


class ThreeLivesEnv(gym.Env):
    """Each step has a reward of 10 and loses one of three lives."""

    observation_space = gym.spaces.Box(0, 3, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.lives = 3
        return np.float32([self.lives]), {"lives": self.lives}

    def step(self, action):
        self.lives -= 1
        return np.float32([self.lives]), 10, self.lives == 0, False, {"lives": self.lives}


@pytest.mark.parametrize(("env_id", "sticky_probability"), [("ALE/Pong-v5", 0.25), ("PongNoFrameskip-v4", 0)])
def test_step_is_four_frames(env_id, sticky_probability):
    assert dqn_per.get_atari_kwargs(make_args(env_id))["repeat_action_probability"] == sticky_probability
    envs = dqn_per.AtariVectorEnv(make_args(env_id), 1)
    envs.reset(seed=0)
    frame_numbers = [envs.step(np.zeros(1, int))[-1]["episode_frame_number"].item() for _ in range(2)]
    assert frame_numbers[1] - frame_numbers[0] == 4
    ram_env = make_training_env(make_args(env_id, env_kwargs={"obs_type": "ram"}))
    obs = ram_env.step(0)[0]
    assert obs.shape == (128,)
    assert obs.max() <= 1
    assert ram_env.unwrapped.ale.getEpisodeFrameNumber() == 4


def test_sampled_stacks_match_observations():
    args = make_args("BreakoutNoFrameskip-v4", buffer_size=300, env_kwargs={"max_num_frames_per_episode": 700})
    env = make_training_env(args)
    storage = dqn_per.Storage(args, env.obs)
    transitions = []
    for count in range(1, 1501):
        transitions.append(step_randomly(env))
        storage.add(transitions[-1])
        if count % 250 == 0:
            batch = storage.batch(np.arange(count - storage.size, count) % 300)
            expected = transitions[-storage.size :]
            assert np.array_equal(batch.obs, [transition.obs for transition in expected])
            assert np.array_equal(batch.next_obs, [transition.next_obs for transition in expected])
            assert (batch.discount == 0).tolist() == [transition.terminated for transition in expected]
    events = {(transition.terminated, "episode_statistics" in transition.info) for transition in transitions}
    assert len(events) == 4  # ordinary steps, lost lives, game overs and time limits


@pytest.mark.parametrize("env_kwargs", [{}, {"obs_type": "ram"}], ids=["pixels", "ram"])
def test_logged_returns_are_raw_and_span_whole_games(env_kwargs):
    env = make_training_env(make_args("MsPacmanNoFrameskip-v4", env_kwargs=env_kwargs))
    for _ in range(2):
        transitions = [step_randomly(env)]
        while "episode_statistics" not in transitions[-1].info:
            transitions.append(step_randomly(env))
        statistics = transitions[-1].info["episode_statistics"]
        rewards = [transition.reward for transition in transitions]
        assert sum(transition.terminated for transition in transitions) == 3  # lives
        assert set(rewards) == {0, 1}
        assert 10 * sum(rewards) <= statistics["r"] < 2000  # the raw reward of a dot is 10
        assert statistics["l"] == len(transitions)


def test_episodic_life_env_terminates_each_life_and_reports_whole_game(monkeypatch):
    monkeypatch.setattr(dqn_per, "load_atari_env", lambda *_: ThreeLivesEnv())
    env = make_training_env(make_args("ALE/Pong-v5"))
    transitions = [step_randomly(env) for _ in range(6)]
    assert [transition.obs.item() for transition in transitions] == [3, 2, 1] * 2
    assert {(item.reward, item.terminated, item.truncated) for item in transitions} == {(1, True, False)}
    returns = [transition.info.get("episode_statistics", {}).get("r") for transition in transitions]
    assert returns == [None, None, 30] * 2


def test_episodic_life_vector_env_terminates_each_life_and_reports_whole_game():
    args = a2c_atari.Args(env_id="MsPacmanNoFrameskip-v4", threads=1)
    envs = a2c_atari.EpisodicLifeVectorEnv(a2c_atari.make_env(args, 2), seed=0)
    rng = np.random.default_rng(0)
    returns = np.zeros(2)
    termination_counts = np.zeros(2)
    game_counts = np.zeros(2)
    for _ in range(2000):
        obs, reward, terminated, truncated, info = envs.step(rng.integers(9, size=2))
        returns += reward
        termination_counts += terminated
        is_game_over = info.get("_episode_statistics", np.zeros(2, bool))
        assert not truncated.any()
        assert obs[terminated & ~is_game_over, 0].any(axis=(1, 2)).all()  # a new game would have zero padding
        for index in np.flatnonzero(is_game_over):
            assert termination_counts[index] == 3
            assert info["episode_statistics"]["r"][index] == returns[index] > 0
            assert returns[index] % 10 == 0  # raw rewards
        game_counts += is_game_over
        returns[is_game_over] = 0
        termination_counts[is_game_over] = 0
    assert game_counts.min() >= 2


def test_action_out_of_range_raises():
    with pytest.raises(ValueError, match=r"not in Discrete\(6\)"):
        make_training_env(make_args("ALE/Pong-v5")).step(6)


def test_render_env_matches_eval_env():
    env = dqn_per.make_eval_env(make_args("ALE/MsPacman-v5"), render_mode="rgb_array")
    env.unwrapped.render_env = gym.wrappers.vector.RecordEpisodeStatistics(env.unwrapped.render_env)
    env.reset(seed=0)
    rng = np.random.default_rng(0)
    info = {}
    while "episode_statistics" not in info:
        assert env.render().shape == (210, 160, 3)
        info = env.step(rng.integers(9))[-1]
    assert list(env.unwrapped.render_env.return_queue) == [info["episode_statistics"]["r"]]
    assert list(env.unwrapped.render_env.length_queue) == [info["episode_statistics"]["l"]]
    assert info["episode_statistics"]["r"] > 0


@pytest.mark.parametrize(
    ("gae_lambda", "expected"),
    [
        (1, [[10, 1.9, 1.9, 10], [10, 1, 1, 10], [10, 10, 10, 10]]),
        (0, [[5.5, 5.5, 5.5, 5.5], [5.5, 1, 1, 10], [10, 10, 10, 10]]),
    ],
)
def test_a2c_returns(gae_lambda, expected):
    """Rewards clip to 1. At step 2, game 0 continues, 1 loses a life, 2 is terminated and truncated, 3 is truncated."""
    args = a2c_atari.Args(device="cpu", num_envs=4, num_steps=3, gamma=0.9, gae_lambda=gae_lambda)
    rollout = a2c_atari.Rollout(args)
    obs = np.full((4, 4, 84, 84), 5, np.uint8)
    reward = np.full(4, 7)
    info = {"final_obs": 2 * obs, "episode_statistics": {"r": np.arange(4)}, "_episode_statistics": np.arange(4) > 1}
    ordinary_step = obs, reward, np.zeros(4, bool), np.zeros(4, bool), {}
    final_step = obs, reward, np.array([0, 1, 1, 0], bool), np.array([0, 0, 1, 1], bool), info
    steps = iter([ordinary_step, final_step, ordinary_step])
    envs = types.SimpleNamespace(obs=obs, step=lambda actions: next(steps))
    agent = types.SimpleNamespace(get_value=lambda obs: obs[:, 0, 0, 0])  # the value is the pixel intensity
    agent.get_action_and_value = lambda obs: (np.zeros(4), agent.get_value(obs), torch.zeros(4, 3136))
    assert list(rollout.collect(envs, agent)) == [{"r": 2}, {"r": 3}]
    assert rollout.make_batch(np.full(4, 10)).returns.tolist() == pytest.approx(np.ravel(expected))


@pytest.mark.parametrize("script", DISCRETE_SCRIPTS)
def test_resume_restores_whole_buffer(run_main, script, monkeypatch, tmp_path):
    env_flags = "--env-id", "ALE/Pong-v5", "--env-kwargs", '{"max_num_frames_per_episode": 600}'
    flags = "--batch-size", 2, "--train-frequency", 8, "--eval-episodes", 1, "--eval-frequency", 400
    command = make_small_command(script, *env_flags, *flags)
    run_main(*command)
    saved_parts = load_parts("run")
    assert saved_parts["replay"].storage.reward.min() < 0
    assert not saved_parts["replay"].storage.has_final_frame[399 % 300]
    leaves = saved_parts["replay"].tree.leaves
    assert np.isfinite(leaves).all()
    assert leaves.min() > 0
    assert leaves.std() > 0

    add_start_hook(monkeypatch, script, lambda checkpointer: checkpointer.save(tmp_path / "checkpoint.pt"))
    run_main(*command, "--total-timesteps", 420, "--capture-video")
    restored_parts = load_parts(tmp_path)
    assert is_equal(restored_parts["agent"], saved_parts["agent"])
    for parts in saved_parts, restored_parts:
        del parts["replay"].env  # a resume starts a new game, which advances its generator
    assert is_equal(restored_parts["replay"], saved_parts["replay"])
    assert load_parts("run")["replay"].storage.has_final_frame[399 % 300]  # the game restarted
    assert [step for step, _ in read_curve("run")] == [400, 420]
    assert imageio.imread("run/video.gif").shape[1:3] == (210, 160)


def test_a2c_logs_and_resumes(run_main):
    command = make_small_command("a2c_atari.py", "--env-id", "MsPacmanNoFrameskip-v4")
    run_main(*command)
    run_main(*command, "--total-timesteps", 595, "--capture-video")
    tags = read_events("run").Tags()
    assert tags["images"] == ["charts/input_frames"]
    assert tags["histograms"] == ["charts/scores"]
    assert {"charts/high_score", "charts/mean_score", "losses/explained_variance"} <= set(tags["scalars"])
    assert read_scalars("run", "losses/entropy")[0][1] == pytest.approx(np.log(9), abs=0.01)
    assert [step for step, _ in read_curve("run")] == [400, 600]
    assert len(imageio.imread("run/video.gif")) > 1


@pytest.mark.parametrize(("flags", "fraction"), [(["--anneal-lr"], 0.51), ([], 1)])
def test_a2c_learning_rate(run_main, flags, fraction):
    run_main(*make_small_command("a2c_atari.py", *flags, "--total-timesteps", 500, "--eval-episodes", 0))
    step, learning_rate = read_scalars("run", "charts/learning_rate")[0]  # the mean over steps 0, 10, ..., 490
    assert step == 500
    assert learning_rate == pytest.approx(fraction * 7e-4, rel=1e-3)
