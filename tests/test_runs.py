"""The run directory, logging, device selection and reproducibility."""

import contextlib
import json
import re
import shutil
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import (
    CHECKPOINT_SCRIPTS,
    ROOT,
    SMALL_FLAGS,
    add_start_hook,
    import_script,
    is_equal,
    load_checkpoint,
    load_parts,
    make_small_command,
    read_curve,
    read_events,
    read_scalars,
    run_command,
)

import dqn_per
import sac_continuous


@pytest.mark.parametrize("script", SMALL_FLAGS)
def test_script_copy_runs_standalone_and_updates(script, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    script_copy = shutil.copy(ROOT / script, tmp_path / "my idea.py")
    result = run_command(script_copy, *SMALL_FLAGS[script], "--total-timesteps", "4e2")
    assert result.returncode == 0, result.stderr
    (run_dir,) = tmp_path.glob("runs/*")
    assert re.fullmatch(r"[\w.-]+__my_idea__1__[\d-]+", run_dir.name)
    args = json.loads((run_dir / "args.json").read_text())
    assert args["exp_name"] == "my idea"
    assert args["total_timesteps"] == 400
    assert args["format"] == 2
    assert "torch" in args["versions"]
    assert (run_dir / "script.py").read_bytes() == (ROOT / script).read_bytes()
    assert (run_dir / "eval.csv").read_text().startswith("step,return_mean,return_std,seconds\n")
    assert read_curve(run_dir)[-1][0] == 400
    tags = read_events(run_dir).Tags()
    assert {"charts/episodic_return", "charts/SPS", "eval/episodic_return"} <= set(tags["scalars"])
    assert tags["tensors"] == ["hyperparameters/text_summary"]
    if script == "er_gridworld.py":
        assert read_scalars(run_dir, "eval/q_error_mean")[-1][1] < 0.5
        return
    assert any(tag.startswith("losses/") for tag in tags["scalars"])
    assert ("replay/sample_age" in tags["scalars"]) == (script != "a2c_atari.py")


@pytest.mark.parametrize("script", CHECKPOINT_SCRIPTS)
def test_every_parameter_changes(run_main, script, monkeypatch):
    initial_values = {}

    def record_parameters(checkpointer):
        for value in vars(checkpointer.get_parts()["agent"]).values():
            if isinstance(value, torch.nn.Module):
                initial_values.update({param: param.detach().clone() for param in value.parameters()})

    add_start_hook(monkeypatch, script, record_parameters)
    run_main(*make_small_command(script, "--total-timesteps", 110))
    assert initial_values
    assert not any(param.equal(initial_value) for param, initial_value in initial_values.items())


@pytest.mark.parametrize("script", ["sac_per_ere.py", "dqn_per.py", "sac_discrete_perdp.py", "a2c_atari.py"])
def test_training_depends_on_seed_and_not_on_evaluation(run_main, script):
    def train(run_dir, *flags):
        run_main(*make_small_command(script, "--total-timesteps", 120, *flags, run_dir=run_dir))
        return load_parts(run_dir)

    reference = train("reference")
    assert is_equal(train("other_evaluation", "--eval-frequency", 50, "--eval-episodes", 1), reference)
    other_seed = train("other_seed", "--seed", 2)
    for name in reference.keys() - {"statistics"}:  # no game ends in 120 steps
        assert not is_equal(other_seed[name], reference[name]), name


def test_seed_changes_first_observation_and_random_action(run_main):
    for seed in "1", "2":
        run_main(*make_small_command("sac_continuous.py", "--total-timesteps", 1, "--seed", seed, run_dir=seed))
    first_storage = load_parts("1")["replay"].storage
    second_storage = load_parts("2")["replay"].storage
    assert (first_storage.obs[0] != second_storage.obs[0]).all()
    assert (first_storage.action[0] != second_storage.action[0]).all()


def test_variants_with_features_disabled_equal_plain_sac(run_main):
    def train(script, *flags):
        run_main(*make_small_command(script, *flags, "--total-timesteps", 80, run_dir=script))
        return load_parts(script)["agent"]

    reference = train("sac_continuous.py")
    assert is_equal(train("sac_isac.py", "--no-sdp", "--no-mix-on-policy", "--delay-episodes", 0), reference)
    assert is_equal(train("sac_per_ere.py", "--no-per", "--no-ere"), reference)


@pytest.mark.parametrize("script", ["sac_continuous.py", "sac_discrete_perdp.py"])
@pytest.mark.parametrize(
    ("flags", "policy_lr", "q_lr"),
    [([], 0.01, 0.01), (["--policy-lr", 0.02], 0.02, 0.01), (["--q-lr", 0.03], 0.01, 0.03)],
)
def test_policy_lr_and_q_lr_default_to_learning_rate(run_main, script, flags, policy_lr, q_lr):
    run_main(*make_small_command(script, "--learning-rate", 0.01, *flags, "--total-timesteps", 24))
    agent = load_parts("run")["agent"]
    assert agent.actor_optimizer["param_groups"][0]["lr"] == policy_lr
    assert agent.q_optimizer["param_groups"][0]["lr"] == q_lr
    assert agent.alpha_optimizer["param_groups"][0]["lr"] == q_lr


def test_target_update_period_counts_environment_steps(run_main, monkeypatch):
    checkpointers = []
    update_steps = []
    add_start_hook(monkeypatch, "dqn_per.py", checkpointers.append)
    monkeypatch.setattr(dqn_per, "soft_update", lambda *_: update_steps.append(checkpointers[0].progress.step))
    flags = "--train-frequency", 10, "--target-network-frequency", 501, "--total-timesteps", 1100
    run_main(*make_small_command("dqn_per.py", *flags))
    assert update_steps == [501, 1002]
    assert load_checkpoint("run")["update_count"] == 108  # at steps 30 to 1,100


def test_evaluation_cost_is_independent_of_earlier_rows(run_main, monkeypatch):
    """With --eval-frequency 1, the training loop only appends, both to eval.csv and to Progress.eval_rows."""
    eval_rows = mock.Mock(spec=["append"])  # any other use, such as iterating or indexing, raises
    initial_text = "text that a rewrite would remove\n"
    path = Path("run/eval.csv")
    iterate_steps = sac_continuous.iterate_steps

    def iterate_with_guards(checkpointer, *arguments):
        checkpointer.progress.eval_rows = eval_rows
        path.write_text(initial_text)
        with mock.patch("io.open", wraps=open) as open_spy, mock.patch("builtins.open", open_spy):
            yield from iterate_steps(checkpointer, *arguments)
        modes = [call.args[1] for call in open_spy.call_args_list if "eval.csv" in str(call.args[0])]
        assert modes == ["a"] * 30

    monkeypatch.setattr(sac_continuous, "iterate_steps", iterate_with_guards)
    monkeypatch.setattr(sac_continuous.Checkpointer, "serialize", mock.Mock(return_value={}))  # reads every row
    run_main(*make_small_command("sac_continuous.py", "--eval-frequency", 1, "--total-timesteps", 30))
    rows = [call.args[0] for call in eval_rows.append.call_args_list]
    assert [int(row.split(",")[0]) for row in rows] == list(range(1, 31))
    assert path.read_text() == initial_text + "".join(rows)
    assert sac_continuous.Checkpointer.serialize.call_count == 5  # three checks, the first save and the last


def test_runs_started_in_same_second_get_separate_directories(monkeypatch):
    monkeypatch.setattr(time, "strftime", lambda _: "now")
    run_dirs = [sac_continuous.create_run_directory("a:ALE/Pong-v5", sac_continuous.Args()) for _ in range(2)]
    assert run_dirs == [Path(f"runs/a_ALE_Pong-v5__sac_continuous__1__now{suffix}") for suffix in ("", "-2")]


@pytest.mark.parametrize(
    ("script", "env_id", "device"),
    [
        ("sac_isac.py", "Reacher-v5", "cuda"),
        ("dqn_per.py", "CartPole-v1", "cpu"),
        ("dqn_per.py", "ALE/Pong-v5", "cuda"),
        ("a2c_atari.py", "ALE/Pong-v5", "cuda"),
    ],
)
def test_auto_selects_faster_device(monkeypatch, script, env_id, device):
    module = import_script(script)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(module, "seed_everything", mock.Mock(side_effect=SystemExit))  # follows configure_torch
    args = module.Args(env_id=env_id)
    with contextlib.suppress(SystemExit):  # also raised if the mocked GPU does not exist
        module.train(args)
    assert args.device == device
