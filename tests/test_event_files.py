"""The report on TensorBoard logs, ours and other tools'."""

from pathlib import Path

import pytest
import torch
from report_helpers import analyze, count_seeds, get_verdicts, load_study, write_run
from torch.utils.tensorboard import SummaryWriter

TAG = "charts/episodic_return"
POINTS = [(10, 1), (20, 2)]


def write_events(directory, points=POINTS, tag=TAG, args=None, start=0, new_style=False, **options):
    with SummaryWriter(str(directory), **options) as writer:
        if args:
            rows = "\n".join(f"|{name}|{value}|" for name, value in args.items())
            writer.add_text("hyperparameters", f"|param|value|\n|-|-|\n{rows}", start)
        for step, value in points:
            writer.add_scalar(tag, value, step, new_style=new_style)


def load_only_run(path):
    study, notes = load_study(path, tensorboard_tag=TAG)
    return study.popitem()[1].popitem()[1][0], notes


def test_cleanrl_names_and_hyperparameters_identify_runs():
    write_events("runs/CartPole-v1__dqn__1__1700000000")
    write_events("runs/CartPole-v1__dqn__2__1700000001")
    for seed, tau, track in (1, 1, True), (2, 1, False), (1, 0.5, False):
        args = {"env_id": "ALE/Pong-v5", "seed": seed, "tau": tau, "track": track}
        write_events(f"runs/ALE/Pong-v5__my__idea__{seed}__17000000{int(10 * tau)}", args=args)
    study, _ = load_study("runs", tensorboard_tag=TAG)
    seeds = {(env, label): [run.seed for run in runs] for env in study for label, runs in study[env].items()}
    assert seeds == {
        ("CartPole-v1", "dqn"): [1, 2],
        ("ALE/Pong-v5", "my__idea (tau=1)"): [1, 2],
        ("ALE/Pong-v5", "my__idea (tau=0.5)"): [1],
    }


@pytest.mark.parametrize(("tag", "verdict"), [("rollout/ep_rew_mean", "better"), ("train/loss", "higher")])
def test_each_path_is_a_method_and_each_event_directory_a_seed(tag, verdict):
    for seed in range(5):
        write_events(f"ppo/PPO_{seed}", [(10, seed), (20, seed)], tag)
        write_events(f"a2c/{seed}/A2C_1", [(10, 10 + seed), (20, 10 + seed)], tag)
    write_events("a2c/crashed", [(10, 0)], tag)
    results, notes = analyze("ppo", "a2c", tensorboard_tag=tag, env_id="Mine-v0")
    assert [(row.env_id, row.method, row.seeds) for row in results.summaries] == [
        ("Mine-v0", "ppo", 5),
        ("Mine-v0", "a2c", 5),
    ]
    assert get_verdicts(results) == [verdict, verdict]
    assert notes == "Unfinished, at step 10 where its method's median is 20, and excluded: a2c/crashed"


def test_paths_with_one_name_are_different_methods():
    write_events("a/logs/run")
    write_events("b/logs/run")
    assert count_seeds("a/logs", "b/logs", tensorboard_tag=TAG) == {"a/logs": 1, "b/logs": 1}


@pytest.mark.parametrize("new_style", [False, True])
def test_equal_steps_are_averaged_and_a_restart_replaces_later_values(new_style):
    write_events("run", [(10, 1), (10, 3), (30, 99), (20, 4), (40, 5)], new_style=new_style)
    run, notes = load_only_run("run")
    assert list(zip(run.steps, run.returns, strict=True)) == [(10, 2), (20, 4), (40, 5)]
    assert "restarts at an earlier step" in notes[0]


def test_long_logs_are_not_subsampled():
    write_events("run", [(step, 0) for step in range(10_010)])
    assert len(load_only_run("run")[0].steps) == 10_010


def test_runs_without_evaluations_are_read_by_tag(get_error):
    for seed, step in (1, 40), (2, 30):
        write_run(f"runs/{seed}", "sac", seed, [], eval_episodes=0)
        write_events(f"runs/{seed}")
        torch.save({"step": step}, f"runs/{seed}/checkpoint.pt")
    assert f"--tensorboard-tag {TAG}" in get_error("report.py", "runs")
    assert f"the scalar tags are: {TAG}" in get_error("report.py", "runs", "--tensorboard-tag", "return")
    run, notes = load_only_run("runs")
    assert (run.name, run.env_id, run.seed) == ("sac", "Env_1-v0", 1)
    assert notes == ["Unfinished, at step 20 of 40, and excluded: runs/2"]

    Path("runs/1/checkpoint.pt").unlink()
    write_events("runs/1", [(40, 1)], "charts/SPS")
    assert load_only_run("runs")[0].seed == 1
    write_run("runs/3", "sac", 3, [1] * 4)
    assert f"read it with --tensorboard-tag {TAG}: runs/1" in analyze("runs")[1]


def test_format_1_extensions_are_read_from_event_files():
    write_run("straight", "dqn", 1, [1] * 4, exploration_fraction=0.1)
    write_run("extended", "dqn", 2, [1] * 4, exploration_fraction=0.1, extensions=[{"step": 30, "total_timesteps": 30}])
    write_events("extended", args={"total_timesteps": "`20`"})
    for index, path in enumerate(Path("extended").glob("events*")):
        path.rename(f"extended/events.out.tfevents.{index}")  # so that it sorts before the next file
    write_events("extended", [], args={"total_timesteps": "`30`"}, start=20, purge_step=21)
    lengths = "20 then 30 from step 20 then 40 from step 30"  # the last extension followed a migration
    assert count_seeds(".") == {f"dqn (total_timesteps={lengths})": 1, "dqn (total_timesteps=40)": 1}
