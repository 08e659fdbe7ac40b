"""The scripts learn at their defaults. Run with `pytest -m learning -s`, which prints the returns."""

import itertools
import math
from statistics import mean

import pytest
from helpers import (
    ROOT,
    SAC_SCRIPTS,
    read_curve,
    read_scalars,
    run_command,
    start_script,
    wait_until,
    write_offline_data,
)
from script_copies import apply_recipe

pytestmark = pytest.mark.learning


def train_until(run_dir, script, *flags, max_steps, threshold=math.inf):
    """Returns the curve up to max_steps or threshold. The process is killed, so it keeps its default schedules."""

    def is_finished():
        return any(step >= max_steps or mean_return >= threshold for step, mean_return in read_curve(run_dir))

    with start_script(script, *flags, "--run-dir", run_dir) as process:
        wait_until(is_finished, process, timeout=4 * 3600)
    return [(step, mean_return) for step, mean_return in read_curve(run_dir) if step <= max_steps]


def reaches_threshold(threshold, run_dir, script, *flags, max_steps):
    curve = train_until(run_dir, script, *flags, max_steps=max_steps, threshold=threshold)
    first_step = next((step for step, mean_return in curve if mean_return >= threshold), None)
    best_return = max(mean_return for _, mean_return in curve)
    print(f"\n{script} {flags}: first reached {threshold} at step {first_step}; best return {best_return:.1f}")
    return first_step is not None


@pytest.mark.parametrize("script", SAC_SCRIPTS)
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_inverted_pendulum(tmp_path, script, seed):
    assert reaches_threshold(1000, tmp_path, script, "--seed", seed, max_steps=30_000)


@pytest.mark.parametrize("script", SAC_SCRIPTS)
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_reacher(tmp_path, script, seed):
    curve = train_until(tmp_path, script, "--env-id", "Reacher-v5", "--seed", seed, max_steps=40_000)
    final_return = mean(mean_return for step, mean_return in curve if step >= 30_000)
    print(f"\n{script} seed {seed}: mean return on Reacher {final_return:.2f}")
    assert final_return > -5.5


def test_half_cheetah(tmp_path):
    assert reaches_threshold(3000, tmp_path, "sac_continuous.py", "--env-id", "HalfCheetah-v5", max_steps=100_000)


@pytest.mark.parametrize("recipe", ["lap", "pal", "laber", "relo", "n_step", "rlpd", "resets", "droq"])
def test_recipe_on_pendulum(tmp_path, recipe):
    write_offline_data("Pendulum-v1", 5000)
    flags = ["--env-id", "Pendulum-v1", "--eval-episodes", 20] + ["--reset-frequency", 2000] * (recipe == "resets")
    assert reaches_threshold(-250, tmp_path / "run", apply_recipe(recipe), *flags, max_steps=15_000)


def test_her_solves_a_sparse_task_that_sac_does_not(tmp_path):
    success_rates = {}
    for script in apply_recipe("her"), ROOT / "sac_continuous.py":
        flags = "--total-timesteps", 15_000, "--eval-frequency", 5000, "--eval-episodes", 100
        run_command(script, "--env-id", "toy_envs:Reach-v0", *flags, "--run-dir", tmp_path / script.stem, check=True)
        success_rates[script.stem] = [rate for _, rate in read_scalars(tmp_path / script.stem, "eval/success_rate")]
    print(f"\nsuccess rates: {success_rates}")
    assert success_rates["my_her"][-1] >= 0.9
    assert max(success_rates["sac_continuous"]) <= 0.2


@pytest.mark.parametrize("mode", ["--no-per", "--per-variant=proportional", "--per-variant=rank"])
@pytest.mark.parametrize(("env_id", "threshold"), [("CartPole-v1", 475), ("Acrobot-v1", -100)])
def test_dqn(tmp_path, env_id, threshold, mode):
    command = "dqn_per.py", "--env-id", env_id, mode, "--seed"
    results = [reaches_threshold(threshold, tmp_path / seed, *command, seed, max_steps=100_000) for seed in "12345"]
    assert sum(results) >= 4


@pytest.mark.parametrize("priority", ["perdp", "rt", "td", "uniform"])
def test_discrete_sac_on_cart_pole(tmp_path, priority):
    command = "sac_discrete_perdp.py", "--env-id", "CartPole-v1", "--priority", priority, "--seed"
    passing_seeds = (
        seed for seed in "123" if reaches_threshold(450, tmp_path / seed, *command, seed, max_steps=60_000)
    )
    assert len(list(itertools.islice(passing_seeds, 2))) == 2


def test_discrete_sac_keeps_alpha_bounded(tmp_path):
    run_command("sac_discrete_perdp.py", "--env-id", "CartPole-v1", "--run-dir", tmp_path, check=True)
    alphas = [alpha for _, alpha in read_scalars(tmp_path, "losses/alpha")]
    print(f"\nalpha: maximum {max(alphas):.3f}, last {alphas[-1]:.3f}")
    assert max(alphas) < 5


def test_discrete_sac_on_ms_pacman(tmp_path):
    curve = train_until(tmp_path, "sac_discrete_perdp.py", max_steps=100_000)
    final_return = mean(mean_return for step, mean_return in curve if step > 50_000)
    print(f"\nmean return on MsPacman {final_return:.0f}")
    assert final_return > 450  # a random policy scores 307


def test_a2c_on_ms_pacman(tmp_path):
    train_until(tmp_path, "a2c_atari.py", "--env-id", "MsPacmanNoFrameskip-v4", max_steps=1_000_000)
    assert read_scalars(tmp_path, "charts/mean_score")[-1][1] >= 600


@pytest.mark.parametrize("q_function", ["table", "deep"])
def test_gridworld(tmp_path, q_function):
    policy_values = []
    for seed in range(1, 11):
        run_dir = tmp_path / str(seed)
        run_command("er_gridworld.py", "--q-function", q_function, "--seed", seed, "--run-dir", run_dir, check=True)
        policy_values.append(read_curve(run_dir)[-1][1])
    print(f"\nGridWorld, {q_function}: {[round(value, 4) for value in policy_values]}")
    assert sum(value >= 0.47 for value in policy_values) >= 9


MINATAR_FLAGS = """--optimizer rmsprop --learning-rate 2.5e-4 --batch-size 32 --train-frequency 1 --learning-starts 5000
--end-e 0.1 --n-step 1 --no-double --no-per --total-timesteps 1e6 --eval-frequency 25000 --eval-episodes 50"""


@pytest.mark.parametrize(("game", "threshold"), [("Breakout", 6), ("SpaceInvaders", 20)])
def test_minatar(tmp_path, game, threshold):
    flags = "--env-id", f"MinAtar/{game}-v1", *MINATAR_FLAGS.split()
    assert reaches_threshold(threshold, tmp_path, "dqn_per.py", *flags, max_steps=1_000_000)


def test_minigrid(tmp_path):
    assert reaches_threshold(
        0.9, tmp_path, "dqn_per.py", "--env-id", "minigrid:MiniGrid-Empty-5x5-v0", max_steps=100_000
    )
