"""User-defined environments, and what the scripts store from them."""

import os
import subprocess
import sys

import gymnasium as gym
import imageio.v3 as imageio
import numpy as np
import pytest
import toy_envs
from helpers import (
    DISCRETE_SCRIPTS,
    SMALL_FLAGS,
    VECTOR_SCRIPTS,
    import_script,
    load_checkpoint,
    load_parts,
    make_small_command,
    make_toy_flags,
    read_curve,
    read_scalars,
    run_command,
)

import dqn_per
import sac_continuous
import sac_isac

MUJOCO_VIDEO_COMMAND = make_small_command("sac_continuous.py", "--total-timesteps", 30, "--capture-video")


def make_toy_command(script, **env_kwargs):
    if script in DISCRETE_SCRIPTS:
        env_kwargs["actions"] = "discrete"
    return make_small_command(script, *make_toy_flags(**env_kwargs))


def make_normalized_env(low, high):
    env = toy_envs.Toy()
    env.action_space = gym.spaces.Box(low, high)
    return sac_continuous.NormalizeAction(env)


@pytest.mark.parametrize("truncate", [False, True])
def test_two_episodes_give_six_transitions(run_main, truncate):
    run_main(*make_toy_command("sac_continuous.py", truncate=truncate), "--total-timesteps", 6, "--learning-starts", 3)
    storage = load_parts("run")["replay"].storage
    assert storage.count == 6
    assert storage.obs[:6, 0].tolist() == [0, 1, 2] * 2
    assert storage.next_obs[:6, 0].tolist() == [1, 2, 3] * 2
    assert storage.discount[:6] == pytest.approx([0.99, 0.99, 0.99 if truncate else 0] * 2)
    assert storage.step[:6].tolist() == [1, 2, 3, 4, 5, 6]
    assert 0 < np.abs(storage.action).max() <= 1  # both random and policy actions, although the bounds reach 10
    assert read_scalars("run", "charts/episodic_return") == [(3, 3), (6, 3)]


def test_actions_scale_to_asymmetric_bounds():
    env = make_normalized_env(np.float32([0, -3]), np.float32([10, 1]))
    assert [env.action(np.full(2, action)).tolist() for action in (0, -1, 1)] == [[5, -1], [0, -3], [10, 1]]


def test_actions_stay_within_bounds():
    env = make_normalized_env(*np.sort(np.random.default_rng(0).normal(0, 10, (2, 1000)).astype(np.float32), axis=0))
    for action in -1, 1:
        assert env.unwrapped.action_space.contains(env.action(np.full(1000, action, np.float32)))


def test_learning_is_independent_of_action_bounds(run_main, monkeypatch):
    for bound in 0.1, 1, 100:
        monkeypatch.setitem(toy_envs.ACTION_SPACES, "box", gym.spaces.Box(-bound, bound, (2,)))
        run_main(*make_toy_command("sac_continuous.py"), "--total-timesteps", 60, "--run-dir", bound)
    for run_dir in "0.1", "100":
        assert read_scalars(run_dir, "losses/entropy") == read_scalars("1", "losses/entropy")
    assert 0.9 < read_scalars("100", "losses/alpha")[0][1] < 1


@pytest.mark.parametrize(
    ("script", "env_kwargs"),
    [
        *(("sac_continuous.py", {"obs": obs}) for obs in ("int", "discrete", "dict")),
        *(("sac_continuous.py", {"actions": actions}) for actions in ("scalar", "matrix")),
        *(("dqn_per.py", {"obs": obs}) for obs in ("float64", "int", "discrete", "dict")),
        *((script, {"length": 1}) for script in VECTOR_SCRIPTS),
    ],
)
def test_unusual_environment_trains(run_main, script, env_kwargs):
    run_main(*make_toy_command(script, **env_kwargs), "--total-timesteps", 40)
    assert read_curve("run") == [(40, env_kwargs.get("length", 3))]
    assert load_checkpoint("run")["update_count"] > 0


@pytest.mark.parametrize("script", ["sac_continuous.py", "sac_per_ere.py", "dqn_per.py"])
def test_infinite_episode_trains_resumes_and_is_truncated_in_evaluation(run_main, monkeypatch, script):
    monkeypatch.setattr(import_script(script), "MAX_EVAL_STEPS", 70)
    with pytest.warns(UserWarning, match="evaluation truncates at 70 steps"):
        for total_timesteps in 100, 150:
            run_main(*make_toy_command(script, length=10**9), "--total-timesteps", total_timesteps)
    assert read_curve("run") == [(100, 70), (150, 70)]
    assert load_parts("run")["env"]["obs"].item() == 150
    assert load_checkpoint("run")["update_count"] > 0


def test_irreproducible_environment_resumes_with_new_episode(run_main, capsys):
    for total_timesteps in 31, 40:
        run_main(*make_toy_command("sac_continuous.py", reproducible=False), "--total-timesteps", total_timesteps)
    assert "the current episode restarts" in capsys.readouterr().err
    assert read_scalars("run", "charts/episodic_length")[-3:] == [(34, 3), (37, 3), (40, 3)]


@pytest.mark.parametrize(
    ("length", "flags", "message"),
    [
        (200, ["--total-timesteps", 250], "only after 2 episodes, and 1 ended in 250 steps"),
        (10**9, [], "and 0 ended in 71 steps"),
        (60, ["--buffer-size", 100], "raise --buffer-size"),
    ],
)
def test_isac_reports_when_it_cannot_release_episodes(get_error, monkeypatch, length, flags, message):
    monkeypatch.setattr(sac_isac, "MAX_EVAL_STEPS", 70 if length > 200 else 1000)
    assert message in get_error(*make_toy_command("sac_isac.py", length=length), *flags)


@pytest.mark.parametrize(
    ("fault", "expected"), [("reward", "reward of nan"), ("obs", "observation that is not finite"), ("huge", "qf_loss")]
)
def test_non_finite_value_stops_run_and_keeps_checkpoint(get_error, fault, expected):
    command = make_toy_command("sac_continuous.py", fault=fault)
    message = get_error(*command, "--checkpoint-seconds", 0, "--batch-size", 60)
    saved_step = load_checkpoint("run")["step"]
    assert expected in message
    assert f"Stopped at step {saved_step + 1}; the checkpoint holds step {saved_step}." in message
    assert saved_step == toy_envs.FAULT_STEP - 1 or fault == "huge"  # the loss overflows once the reward is sampled


def test_exception_in_environment_propagates(run_main):
    with pytest.raises(KeyError, match="a bug in the environment"):
        run_main(*make_toy_command("sac_continuous.py", fault="bug"))


def test_module_in_working_directory_is_imported(tmp_path):
    (tmp_path / "custom.py").write_text("import gymnasium, toy_envs\ngymnasium.register('Custom-v0', toy_envs.Toy)\n")
    result = run_command("sac_continuous.py", *SMALL_FLAGS["sac_continuous.py"], "--env-id", "custom:Custom-v0")
    assert result.returncode == 0, result.stderr
    assert len(list(tmp_path.glob("runs/custom_Custom-v0__sac_continuous__1__*/eval.csv"))) == 1


def test_capture_video_on_finished_run_does_not_train(run_main, monkeypatch, tmp_path):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    run_main(*make_small_command("dqn_per.py"))
    expected = (tmp_path / "run/checkpoint.pt").read_bytes()
    run_main(*make_small_command("dqn_per.py", "--capture-video"))
    assert (tmp_path / "run/checkpoint.pt").read_bytes() == expected
    assert imageio.imread("run/video.gif").std(axis=0).max() > 0  # the frames differ


def test_mujoco_video_without_display_has_real_frames(monkeypatch):
    for name in "DISPLAY", "MUJOCO_GL", "PYOPENGL_PLATFORM":
        monkeypatch.delenv(name, raising=False)
    code = "import gymnasium\nwith gymnasium.make('InvertedPendulum-v5', render_mode='rgb_array') as env:\n"
    code += "    env.reset()\n    assert env.render().std() > 0"
    variables = os.environ | ({"MUJOCO_GL": "egl"} if sys.platform == "linux" else {})
    probe = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True, text=True, timeout=120)
    if probe.returncode:
        pytest.skip(f"Gymnasium itself cannot render MuJoCo without a display: {probe.stderr[-200:]}")
    result = run_command(*MUJOCO_VIDEO_COMMAND)
    assert result.returncode == 0, result.stderr
    frames = imageio.imread("run/video.gif")
    assert frames[0].std() > 0
    assert frames.std(axis=0).max() > 0  # the frames differ


@pytest.mark.skipif(sys.platform != "linux", reason="GLFW needs DISPLAY only on Linux")
def test_broken_mujoco_backend_names_mujoco_gl_before_training(monkeypatch, tmp_path):
    for name in "DISPLAY", "WAYLAND_DISPLAY":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MUJOCO_GL", "glfw")
    result = run_command(*MUJOCO_VIDEO_COMMAND)
    assert result.returncode == 1
    assert "error: --capture-video cannot render InvertedPendulum-v5" in result.stderr
    assert "MUJOCO_GL=egl or osmesa" in result.stderr
    assert not (tmp_path / "run").exists()


def test_long_video_is_subsampled_evenly(tmp_path, monkeypatch):
    def make_counting_env(args, render_mode=None):
        env = toy_envs.Toy(actions="discrete", length=20_000)
        env.render = lambda: env.step_count
        return env

    saved_frames = []
    monkeypatch.setattr(dqn_per.imageio, "imwrite", lambda path, frames, **_: saved_frames.extend(frames))
    evaluator = dqn_per.Evaluator(dqn_per.Args(device="cpu"), make_counting_env)
    evaluator.record_video(lambda obs: obs.argmax(1), toy_envs.Toy(), tmp_path / "video.gif")
    assert saved_frames == list(range(0, 20_000, 64))
