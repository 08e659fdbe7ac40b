"""Users' own environments: isolation of evaluation, state across episodes, spaces, and the old Gym API."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    SMALL_FLAGS,
    is_equal,
    load_checkpoint,
    load_parts,
    read_curve,
    read_scalars,
    start_script,
    wait_until,
)
from script_copies import ScriptCopy, append_code
from user_envs import EPISODE_LENGTH

SAC = "sac_continuous.py"
DQN = "dqn_per.py"


def get_command(script, name, steps=100, run_dir="run", **env_kwargs):
    env_flags = "--env-id", f"user_envs:{name}", "--env-kwargs", json.dumps(env_kwargs)
    return script, *SMALL_FLAGS[script], *env_flags, "--total-timesteps", steps, "--run-dir", run_dir


def assert_all_closed(process_count):
    opened = Path("opened.txt").read_text().split()
    assert sorted(opened) == sorted(Path("closed.txt").read_text().split())
    assert len(set(opened)) == process_count


def test_evaluation_does_not_disturb_a_shared_simulator(run_main):
    run_main(*get_command(DQN, "SharedState", 50), "--eval-frequency", 25)
    assert read_curve("run") == [(25, EPISODE_LENGTH), (50, EPISODE_LENGTH)]
    assert read_scalars("run", "charts/episodic_length") == [(step, EPISODE_LENGTH) for step in range(10, 51, 10)]


def test_global_random_numbers_of_evaluation_do_not_change_training(run_main):
    for frequency in 15, 100:
        run_main(*get_command(DQN, "GlobalNoise", run_dir=frequency), "--eval-frequency", frequency)
    assert is_equal(load_parts("15"), load_parts("100"))
    assert read_curve("15")[-1] == read_curve("100")[-1]


def test_global_random_numbers_in_a_wrapper_do_not_change_training():
    wrapper = "env = gym.wrappers.TransformReward(env, lambda reward: np.random.normal())"
    script = ScriptCopy(DQN, append_code("    check_spaces(args, env)\n", wrapper))
    for frequency in "15", "100":
        script.run(100, "--eval-frequency", frequency, run_dir=frequency)
    assert is_equal(script.load_parts("15"), script.load_parts("100"))


def test_environments_are_closed_after_a_run(run_main):
    run_main(*get_command(DQN, "SingleInstance"))
    assert read_curve("run") == [(100, EPISODE_LENGTH)]
    assert_all_closed(process_count=3)


def test_environments_are_closed_after_an_error(get_error):
    assert "reward of nan" in get_error(*get_command(DQN, "SingleInstance", failing_step=3))
    assert_all_closed(process_count=3)


def test_signal_to_the_process_group_saves_and_closes():
    command = *get_command(DQN, "SingleInstance", 10**6), "--eval-frequency", 5
    with start_script(*command, start_new_session=True) as process:
        wait_until(lambda: read_curve("run"), process)
        os.killpg(process.pid, signal.SIGINT)
        stderr = process.communicate(timeout=60)[1]
    assert process.returncode == 130 and "Traceback" not in stderr
    assert load_checkpoint("run")["step"] >= 5
    assert_all_closed(process_count=3)


def test_run_without_evaluation_opens_one_instance_and_resumes(run_main):
    run_main(*get_command(DQN, "SingleInstance", 35), "--eval-episodes", 0)
    assert len(Path("opened.txt").read_text().split()) == 1
    run_main(*get_command(DQN, "SingleInstance", 50), "--eval-episodes", 0)
    assert read_curve("run") == [] and load_checkpoint("run")["step"] == 50
    assert len(read_scalars("run", "charts/episodic_return")) == 5


@pytest.mark.parametrize("name", ["NormalizedObs-v0", "NormalizedReward-v0"])
def test_wrapper_statistics_resume_exactly(run_main, name):
    run_main(*get_command(SAC, name, 70, "whole"))
    for steps in 33, 70:
        run_main(*get_command(SAC, name, steps))
    assert is_equal(load_parts("run"), load_parts("whole"))
    assert read_curve("run")[-1] == read_curve("whole")[-1]


def test_evaluation_reports_raw_returns(run_main):
    for name in "Regulator-v0", "NormalizedReward-v0":
        run_main(*get_command(SAC, name, 15, name))  # before the first update, so the policies are equal
    assert read_curve("NormalizedReward-v0") == read_curve("Regulator-v0")


def test_evaluation_uses_the_frozen_training_statistics():
    record = "Path('observations.txt').open('a').write(f'{obs[0, 1]}\\n')"
    script = ScriptCopy(
        SAC, {"        return self.actor(obs)[0].tanh()": f"        {record}\n        return obs[:, :1] * 0"}
    )
    for name in "NormalizedObs-v0", "Regulator-v0":
        kwargs = {"offset": 50} if name == "Regulator-v0" else {}
        script.run(15, *get_command(SAC, name, 15, name, **kwargs)[1:], run_dir=name)
    normalized, raw = np.loadtxt("observations.txt").reshape(2, -1)
    statistics = script.load_parts("NormalizedObs-v0")["env"]["states"]["0:NormalizeObservation"]
    assert statistics["count"] == pytest.approx(16, abs=0.01)
    assert normalized == pytest.approx((raw - statistics["mean"][1]) / np.sqrt(statistics["var"][1]), abs=1e-4)


def test_state_dict_of_an_environment_is_restored(run_main):
    for steps in 35, 60:
        run_main(*get_command(DQN, "Curriculum", steps))
    assert [value for _, value in read_scalars("run", "charts/episodic_return")] == [10, 20, 30, 40, 50, 60]


def test_replayed_rewards_are_checked(run_main, capsys):
    for steps in 35, 60:
        run_main(*get_command(DQN, "UnsavedCurriculum", steps))
    assert "the current episode restarts" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("script", "name", "env_kwargs", "expected"),
    [
        (DQN, "OldResetSignature", {}, "has reset(), expected reset(*, seed=None, options=None)"),
        (DQN, "OldResetResult", {}, "reset must return (obs, info), not one ndarray"),
        (DQN, "OldStepResult-v0", {}, "step must return (obs, reward, terminated, truncated, info), not 4 values"),
        (DQN, "WrongShape", {}, "observation of shape (1,), expected (2,)"),
        (DQN, "MultiBinaryActions", {"size": 13}, "8,192 combinations, and the limit is 4,096"),
        (DQN, "ImageInDict", {}, "obs['camera'] of shape (64, 64, 3)"),
        (SAC, "ContinuousImageInDict", {}, "obs['camera'] of shape (64, 64, 3)"),
    ],
)
def test_unsupported_environment_is_refused_by_name(get_error, script, name, env_kwargs, expected):
    assert expected in get_error(*get_command(script, name, **env_kwargs))


LEARNING_FLAGS = "--gamma", 0, "--train-frequency", 1, "--learning-rate", 3e-3, "--eval-frequency", 1000


@pytest.mark.parametrize(
    ("script", "name", "env_kwargs"),
    [
        (DQN, "MultiDiscreteActions", {}),
        (DQN, "MultiBinaryActions", {}),
        (DQN, "Brightness", {"shape": [36, 40, 3]}),
        (DQN, "Brightness", {"shape": [2, 36, 36], "dtype": "float32"}),
        (DQN, "Brightness", {"shape": [40, 40]}),
        (DQN, "Brightness", {"shape": [5, 5, 8], "dtype": "bool"}),
        ("sac_discrete_perdp.py", "Brightness", {"shape": [3, 6, 6], "dtype": "bool"}),
    ],
)
def test_discrete_scripts_solve_other_spaces(run_main, script, name, env_kwargs):
    run_main(*get_command(script, name, 150, **env_kwargs), *LEARNING_FLAGS, "--learning-starts", 60)
    assert read_curve("run") == [(150, EPISODE_LENGTH)]
    if name == "Brightness":
        frames = load_parts("run")["replay"].storage.frames
        assert frames.dtype == env_kwargs.get("dtype", "uint8") and frames.shape == (301, np.prod(env_kwargs["shape"]))


@pytest.mark.parametrize(
    ("env_id", "weight_shape"),
    [("MinAtar/Breakout-v1", (16, 4, 3, 3)), ("minigrid:MiniGrid-Empty-5x5-v0", (16, 3, 3, 3))],
)
def test_optional_suites_get_the_small_cnn(run_main, env_id, weight_shape):
    run_main(
        DQN,
        *SMALL_FLAGS[DQN],
        "--env-id",
        env_id,
        "--total-timesteps",
        40,
        "--optimizer",
        "rmsprop",
        "--run-dir",
        "run",
    )
    assert load_parts("run")["agent"].q_network["encoder.layers.0.weight"].shape == weight_shape
    assert load_checkpoint("run")["update_count"] == 5 and len(read_curve("run")) == 1


@pytest.mark.parametrize("script", [DQN, "a2c_atari.py"])
@pytest.mark.parametrize(
    ("env_id", "env_kwargs", "expected"),
    [
        ("Breakout-v4", {}, "use ALE/Breakout-v5 or BreakoutNoFrameskip-v4"),
        ("Breakout-v0", {}, "use ALE/Breakout-v5 or BreakoutNoFrameskip-v0"),
        ("ALE/Pong-v5", {"reward_clipping": False}, "cannot set reward_clipping"),
        ("ALE/Pong-v5", {"life_loss_info": False}, "cannot set life_loss_info"),
        ("ALE/Pong-v5", {"episodic_life": True}, "cannot set episodic_life"),
        ("ALE/Pong-v5", {"max_num_frames_per_episode": 0}, "max_num_frames_per_episode in --env-kwargs"),
    ],
)
def test_atari_settings_that_cannot_be_honored_are_refused(get_error, script, env_id, env_kwargs, expected):
    assert expected in get_error(script, "--env-id", env_id, "--env-kwargs", json.dumps(env_kwargs))


def test_a2c_evaluation_ignores_reward_wrappers():
    line = '    envs = gym.wrappers.vector.RecordEpisodeStatistics(envs, stats_key="episode_statistics")\n'
    script = ScriptCopy("a2c_atari.py", append_code(line, "envs = gym.wrappers.vector.ClipReward(envs, 0, 0)"))
    script.run(10, "--env-id", "ALE/Pong-v5")
    assert read_curve("run")[0][1] < 0


def test_success_rate_is_logged(run_main):
    run_main(
        *get_command(SAC, "Regulator-v0", 400), "--learning-starts", 400, "--eval-episodes", 20, "--eval-frequency", 400
    )
    for tag in "charts/success_rate", "eval/success_rate":
        ((_, rate),) = read_scalars("run", tag)
        assert 0 < rate < 0.7  # the expected value is about 0.3


@pytest.mark.parametrize("script", [SAC, DQN, "sac_discrete_perdp.py"])
def test_normalizer_has_the_statistics_of_the_raw_buffer(script):
    copy = ScriptCopy(script)
    copy.run(40, "--normalize-observations")
    parts = copy.run(80, "--normalize-observations")
    obs = parts["replay"].storage.batch(np.arange(80)).obs
    normalized = parts["agent"].normalizer(obs).numpy()
    assert obs.std(0).min() < 0.2
    assert normalized.mean(0) == pytest.approx(0, abs=1e-5) and normalized.std(0) == pytest.approx(1, abs=1e-4)
    networks = [value for value in vars(parts["agent"]).values() if hasattr(value, "normalize")]
    assert len(networks) >= 2 and all(network.normalize is parts["agent"].normalizer for network in networks)


def test_normalized_training_does_not_depend_on_the_units(run_main):
    for scale, offset in (1, 1), (1000, 1e6):
        run_main(*get_command(SAC, "Regulator-v0", 60, scale, scale=scale, offset=offset), "--normalize-observations")
    assert read_curve("1")[0][1] == pytest.approx(read_curve("1000")[0][1], rel=1e-3)


@pytest.mark.learning
@pytest.mark.parametrize("env_kwargs", [{}, {"scale": 1000}, {"offset": 1e6}])
def test_normalized_sac_solves_the_regulator(run_main, env_kwargs):
    flags = "--env-id", "user_envs:Regulator-v0", "--env-kwargs", json.dumps(env_kwargs), "--total-timesteps", 3000
    run_main(SAC, *flags, "--normalize-observations", "--run-dir", "run")
    print(f"\n{env_kwargs}: final return {read_curve('run')[-1][1]:.2f}")
    assert read_curve("run")[-1][1] > -1
