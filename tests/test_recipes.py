"""Each recipe applies, follows its paper's formula, and resumes exactly."""

import signal
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import ROOT, is_equal, write_offline_data
from script_copies import ScriptCopy, append_code, apply_recipe

RECIPES = sorted(path.stem for path in ROOT.glob("recipes/*.patch"))
FLAGS = {
    "her": ("--env-id", "toy_envs:Reach-v0", "--eval-episodes", 0),
    "resets": ("--reset-frequency", 25),
    "droq": ("--updates-per-step", 2),
}
MARKER = "# ---- Infrastructure"


def read_base_script(recipe):
    first_line = (ROOT / f"recipes/{recipe}.patch").read_text().splitlines()[0]
    return (ROOT / first_line.removeprefix("--- a/")).read_text()


def create_replay(recipe, env=None, obs_dim=1, action_dim=1, **settings):
    module = ScriptCopy(apply_recipe(recipe)).module
    args = module.Args(**{"device": "cpu", "compile": False, "hidden_size": 8, "buffer_size": 100, **settings})
    torch.manual_seed(0)
    agent = module.Agent(args, obs_dim, action_dim)
    return module, module.Replay(args, module.Storage(args, obs_dim, action_dim), agent, env)


def set_q_values(critics, *q_values):
    with torch.no_grad():
        critics.net[-1].weight.zero_()
        critics.net[-1].bias[:, 0, 0] = torch.tensor(q_values)


def add_terminal_transitions(module, replay, rewards):
    """The TD target of each is its reward."""
    for index, reward in enumerate(rewards):
        replay.add(module.Transition([index], [0], reward, [0], True, False, {}, index + 1))
    return replay.storage.batch(np.arange(len(rewards)))


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipe_leaves_the_infrastructure_unchanged(recipe):
    source = apply_recipe(recipe).read_text()
    assert source.partition(MARKER)[2] == read_base_script(recipe).partition(MARKER)[2] != ""


def test_recipes_pass_ruff():
    paths = [apply_recipe(recipe) for recipe in RECIPES]
    for command in ["check"], ["format", "--diff"]:
        assert not subprocess.call(
            [sys.executable, "-m", "ruff", *command, "--config", "pyproject.toml", *paths], cwd=ROOT
        )


@pytest.mark.parametrize("recipe", RECIPES)
def test_docs_give_the_number_of_changed_lines(recipe):
    signs = [line[0] for line in (ROOT / f"recipes/{recipe}.patch").read_text().splitlines()[2:]]
    row = next(line for line in (ROOT / "docs/recipes.md").read_text().splitlines() if f"/{recipe}.patch)" in line)
    assert f"| +{signs.count('+')} -{signs.count('-')} |" in row


@pytest.mark.parametrize("recipe", RECIPES)
def test_stopped_run_resumes_exactly(recipe):
    write_offline_data("InvertedPendulum-v5", 260)  # leaves 40 indices, so that the online part wraps
    stop = f"    if step == 47 and args.run_dir == 'run':\n        signal.raise_signal({signal.SIGTERM.value})"
    script = ScriptCopy(apply_recipe(recipe), append_code("        for step in steps:\n", stop))
    flags = FLAGS.get(recipe, ())
    script.run(70, *flags, run_dir="whole")
    with pytest.raises(SystemExit):
        script.run(70, *flags)
    assert script.load_parts()["agent"].q_optimizer["state"][0]["step"] > 10
    script.run(70, *flags)
    assert is_equal(script.load_parts(), script.load_parts("whole"))


@pytest.mark.stress
@pytest.mark.parametrize("recipe", ["lap", "pal", "laber", "relo", "droq", "resets"])
def test_compiled_run_matches_eager_run(recipe):
    script = ScriptCopy(apply_recipe(recipe))
    expected = script.run(30, *FLAGS.get(recipe, ()), run_dir="eager")["agent"]
    agent = script.run_compiled(30, *FLAGS.get(recipe, ()))["agent"]
    for name in "actor", "critics", "target_critics":
        states = getattr(agent, name).state_dict(), getattr(expected, name).state_dict()
        torch.testing.assert_close(*states, atol=1e-4, rtol=1e-3)


def test_lap_clips_the_larger_error_and_uses_the_huber_loss():
    module, replay = create_replay("lap", batch_size=2)
    set_q_values(replay.agent.critics, 0.0, 1.0)
    batch = add_terminal_transitions(module, replay, [0.5, 32])  # TD errors (0.5, -0.5) and (32, 31)
    td_error, metrics = replay.agent.update(batch)
    assert metrics["losses/qf_loss"] == pytest.approx((0.125 + 0.125 + 31.5 + 30.5) / 2)
    replay.feedback(batch, td_error.numpy())
    assert replay.tree.leaves[:2] == pytest.approx([1, 4])  # 32^0.4
    batches = [batch for _ in range(500) for batch in replay.batches(step=2)]
    assert np.mean([batch.index for batch in batches]) == pytest.approx(0.8, abs=0.04)
    assert all(batch.weight.tolist() == [1, 1] for batch in batches)
    add_terminal_transitions(module, replay, [0])
    assert replay.tree.leaves[2] == pytest.approx(4)


def test_pal_loss():
    module, replay = create_replay("pal")
    set_q_values(replay.agent.critics, 0.0, 0.0)
    _, metrics = replay.agent.update(add_terminal_transitions(module, replay, [0, -0.5, 32]))
    assert metrics["losses/qf_loss"] == pytest.approx(2 * (0 + 0.125 + 128 / 1.4) / (1 + 1 + 4))  # 32^1.4 = 128
    gradient = replay.agent.critics.net[-1].bias.grad.flatten().tolist()
    assert gradient == pytest.approx([(0.5 * 1 - 1 * 4) / 6] * 2)  # LAP's Huber gradients, weighted by its priorities


def test_laber_subsamples_by_td_error_with_unbiased_weights():
    module, replay = create_replay("laber", batch_size=2, large_batch_factor=200)
    set_q_values(replay.agent.critics, 0.0, 2.0)
    add_terminal_transitions(module, replay, [1, -2])  # mean absolute TD errors 1 and 3
    batches = [batch for _ in range(400) for batch in replay.batches(step=2)]
    index = np.concatenate([batch.index for batch in batches])
    weight = np.concatenate([batch.weight for batch in batches])
    assert index.mean() == pytest.approx(0.75, abs=0.04)
    assert [weight[index == 0].mean(), weight[index == 1].mean()] == pytest.approx([2, 2 / 3], rel=0.01)
    assert torch.cat([batch.actor_obs for batch in batches]).mean() == pytest.approx(0.5, abs=0.05)
    _, metrics = replay.agent.update(batches[0]._replace(actor_obs=torch.full((2, 1), torch.nan)))
    assert metrics["losses/qf_loss"].isfinite() and metrics["losses/entropy"].isnan()


def test_relo_priority_is_the_reducible_loss():
    module, replay = create_replay("relo", batch_size=2)
    set_q_values(replay.agent.critics, 0.0, 1.0)
    set_q_values(replay.agent.target_critics, 2.0, 3.0)
    batch = add_terminal_transitions(module, replay, [3.75, 0])  # mean losses 10.8125 and 0.5; targets' 1.8125 and 6.5
    replay.feedback(batch, replay.agent.update(batch)[0].numpy())
    assert replay.tree.leaves[:2] == pytest.approx([(9 + 1e-5) ** 0.5, 1e-5**0.5])
    assert [len(batch.index) for batch in replay.batches(step=2)] == [2]


def test_her_relabels_with_later_goals():
    module, replay = create_replay("her", gym.make("Reach-v0"), obs_dim=8, action_dim=4, buffer_size=1000)
    for episode in range(30):
        for t in range(3):  # the position goes from 0 to 3, and the goal is 9
            obs, next_obs = np.repeat([[t, 9], [t + 1, 9]], 4, axis=1)
            replay.add(module.Transition(obs, [t] * 4, -1, next_obs, False, t == 2, {}, 3 * episode + t + 1))
    storage = replay.storage
    assert storage.size == 30 * 3 * 5
    assert (storage.obs[:, 4:] == storage.next_obs[:, 4:]).all()
    columns = storage.obs[:, 0], storage.action[:, 0], storage.next_obs[:, 0], storage.obs[:, 4], storage.reward
    rows = set(map(tuple, np.column_stack([*columns, storage.discount > 0])[: storage.size]))
    expected = [(t, goal, goal != t + 1) for t in range(3) for goal in [*range(t + 1, 4), 9]]
    assert rows == {(t, t, t + 1, goal, -is_missed, is_missed) for t, goal, is_missed in expected}


def test_her_refuses_an_environment_without_goals():
    assert "compute_reward" in ScriptCopy(apply_recipe("her")).get_error(1, "--env-id", "Pendulum-v1")


@pytest.mark.parametrize(
    ("ending", "discounts"),
    [
        ("terminated", [0.125, 0, 0, 0]),
        ("truncated", [0.125, 0.125, 0.25, 0.5]),
        ("restart", [0.125, 0.125, 0.25, 0.5]),
    ],
)
def test_n_step_returns(ending, discounts):
    module, replay = create_replay("n_step", gamma=0.5)
    for t, reward in enumerate([8, 16, 32, 64]):
        flags = t == 3 and ending == "terminated", t == 3 and ending == "truncated"
        replay.add(module.Transition([t], [t], reward, [t + 1], *flags, {}, t + 1))
    replay.add(module.Transition([0], [0], 1000, [1], False, False, {}, 5))
    batch = replay.storage.batch(np.arange(replay.storage.size))
    assert batch.obs.flatten().tolist() == batch.action.flatten().tolist() == [0, 1, 2, 3]
    assert batch.reward.tolist() == [8 + 8 + 8, 16 + 16 + 16, 32 + 32, 64]
    assert batch.next_obs.flatten().tolist() == [3, 4, 4, 4]
    assert batch.discount.tolist() == discounts


@pytest.mark.parametrize(("steps", "update_count"), [(50, 25), (51, 1)])
def test_resets_follow_each_period_and_keep_the_buffer(steps, update_count):
    parts = ScriptCopy(apply_recipe("resets")).run(steps, *FLAGS["resets"])
    assert parts["agent"].q_optimizer.state_dict()["state"][0]["step"] == update_count
    assert parts["replay"].storage.size == steps


def test_droq_critics_match_separate_networks():
    _, replay = create_replay("droq", dropout=0.25)
    critics = replay.agent.critics
    for param in critics.parameters():
        param.detach().normal_()
    obs, action = torch.randn(2, 5, 1)
    assert not torch.equal(critics(obs, action), critics(obs, action))
    critics.eval()
    for i in range(2):
        x = torch.cat([obs, action], 1)
        for linear, (dropout, norm), _ in critics.net[:3], critics.net[3:6]:
            assert dropout.p == 0.25
            x = torch.layer_norm(x @ linear.weight[i] + linear.bias[i], [8], norm.weight[i, 0], norm.bias[i, 0]).relu()
        torch.testing.assert_close(
            critics(obs, action)[i], (x @ critics.net[6].weight[i] + critics.net[6].bias[i])[:, 0]
        )


def test_droq_actor_maximizes_the_mean_once_per_step():
    module, replay = create_replay("droq", learning_rate=1e-12, alpha=1e-12)
    set_q_values(replay.agent.critics, 1.0, 5.0)
    _, metrics = replay.agent.update(add_terminal_transitions(module, replay, [0]))
    assert metrics["losses/actor_loss"] == pytest.approx(-3)
    agent = ScriptCopy(apply_recipe("droq")).run(23)["agent"]  # three steps with updates
    optimizers = agent.q_optimizer, agent.actor_optimizer, agent.alpha_optimizer
    assert [optimizer.state_dict()["state"][0]["step"] for optimizer in optimizers] == [60, 3, 3]


def test_rlpd_samples_half_offline_and_never_evicts_the_dataset():
    write_offline_data("Pendulum-v1", 260)
    data = np.load("offline.npz")
    replay = ScriptCopy(apply_recipe("rlpd")).run(90, "--env-id", "Pendulum-v1", "--eval-episodes", 0)["replay"]
    storage = replay.storage
    assert np.array_equal(storage.obs[:260], data["observations"])
    assert np.array_equal(storage.next_obs[:260], data["next_observations"])
    assert np.array_equal(storage.action[:260], data["actions"] / 2)  # the torque is in [-2, 2]
    assert storage.reward[:260] == pytest.approx(data["rewards"])
    assert sorted(storage.step[260:]) == list(range(51, 91))
    index = np.array([batch.index for _ in range(1000) for batch in replay.batches(step=90)])
    assert ((index < 260).sum(1) == 4).all()
    assert len(np.unique(index)) == 300


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--offline-data", "missing.npz"), "missing.npz is not a file"),
        (("--buffer-size", 100), "--buffer-size must be at least 108"),
        (("--env-id", "Pendulum-v1"), "sizes (4, 1), expected (3, 1)"),
    ],
)
def test_rlpd_refuses_an_unusable_dataset(flags, message):
    write_offline_data("InvertedPendulum-v5", 100)
    assert message in ScriptCopy(apply_recipe("rlpd")).get_error(1, *flags)
