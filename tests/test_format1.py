"""Run directories of format 1 open through the migration. Never rewrite these fixtures.

Each fixture has the flags of its run, and outputs.json: its networks' outputs in the version that wrote it.
"""

import importlib
import json
import shutil
import sys
from pathlib import Path

import filelock
import migrate
import numpy as np
import pytest
import torch
from helpers import ROOT, is_equal, load_checkpoint, load_parts, read_curve, read_files

FORMAT_1 = ROOT / "tests/fixtures/format1"
UPGRADE_FLAGS = {  # as in CHANGELOG.md
    "a2c_atari": ["--anneal-lr"],
    "dqn_per": ["--target-network-frequency", 250],
}
# Written out again, so that a wrong entry in the migration's table fails a test.
NEW_NAMES = {
    "sac_isac": {
        "episodes": "episode_count",
        "episode_return": "episodic_return",
        "released": "released_count",
        "sdp_fired": "is_prioritized",
    },
    "sac_per_ere": {"episode_ended": "is_episode_done", "steps_owed": "pending_step_count"},
    "dqn_per": {"prioritised": "prioritized_count", "updates_to_sort": "updates_until_sort"},
    "sac_discrete_perdp": {"prioritised": "prioritized_count", "sums": "criteria_sums", "rows_sampled": "sample_count"},
    "a2c_atari": {"high": "max_return", "latest": "recent_returns"},
}
STORAGE_NAMES = {
    "stack": "stack_size",
    "episode_steps": "sequence_length",
    "open_rows": "pending_count",
    "last_frames": "final_frames",
    "span": "n_step_length",
    "ended": "has_final_frame",
}
each_fixture = pytest.mark.parametrize("name", sorted(path.name for path in FORMAT_1.iterdir()))


@pytest.fixture
def run_migrate(monkeypatch):
    def run(*paths):
        monkeypatch.setattr(sys, "argv", ["migrate.py", *paths])
        with pytest.raises(SystemExit) as stop:
            migrate.main()
        return stop.value.code

    return run


def get_command(name, run_dir="run", steps=80):
    flags = json.loads((FORMAT_1 / name / "flags.json").read_text())
    flags += [*UPGRADE_FLAGS.get(name, []), "--total-timesteps", steps, "--run-dir", run_dir]
    return f"{name.split('-')[0]}.py", *flags


@pytest.fixture
def resume(run_main, run_migrate, monkeypatch):
    """Migrates a fixture and resumes it for no step. Returns the live parts."""

    def run(name):
        shutil.copytree(FORMAT_1 / name, "run")
        assert not run_migrate("run")
        module = importlib.import_module(name.split("-")[0])
        open_run = module.open_run
        parts = {}

        def record_parts(args, get_parts, *rest):
            parts.update(get_parts())
            return open_run(args, get_parts, *rest)

        monkeypatch.setattr(module, "open_run", record_parts)
        run_main(*get_command(name, steps=load_checkpoint("run")["step"]))
        return parts

    return run


def assert_restored(live, saved, names=None):
    """Compares a live value with a format 1 tree, without the migration's decoder."""
    match saved:
        case "scalar", _, number:
            assert live == number
        case "array", shape, rows:
            assert (live.shape, live.dtype) == (shape, rows.numpy().dtype)
            assert np.array_equal(live[: len(rows)], rows) and not live[len(rows) :].any()
        case "rng", state:
            assert live.bit_generator.state == state
        case "dict", pairs:
            assert list(live) == [key for key, _ in pairs]
            for key, item in pairs:
                assert_restored(live[key], item)
        case ("deque", ("items", _, items), _) | ("items", _, items):
            for value, item in zip(live, items, strict=True):
                assert_restored(value, item)
        case "object", _, fields:
            fields = {(names or {}).get(key, key): item for key, item in fields.items()}
            if "terminated" in fields:
                _, shape, rows = fields.pop("terminated")
                fields["discount"] = "array", shape, torch.where(rows == 1, 0, 0.99)
            if "history" in fields:
                _, shape, rows = fields.pop("history")
                fields["valid_frame_count"] = "array", shape, rows + 1
            assert vars(live).keys() - {"args", "agent", "env", "step", "last_obs"} == fields.keys()
            for key, item in fields.items():
                assert_restored(getattr(live, key), item, STORAGE_NAMES)
        case _:
            assert live == saved


@each_fixture
def test_replay_state_is_restored(resume, name):
    parts = resume(name)
    saved = load_checkpoint(FORMAT_1 / name)["parts"]
    names = NEW_NAMES.get(name.split("-")[0])
    if name == "a2c_atari":
        assert_restored(parts["statistics"], saved["scores"], names)
        return
    storage = parts["replay"].storage
    assert_restored(parts["replay"], saved["replay"], names)
    assert np.roll(storage.step[: storage.size], -storage.count).tolist() == list(range(61 - storage.size, 61))


def compute_outputs(agent, obs_shape):
    ramp = torch.arange(2 * np.prod(obs_shape)).reshape(2, *obs_shape)
    obs = (ramp * 7 % 251).to(torch.uint8) if len(obs_shape) > 1 else ramp / 4 - 1
    outputs = {}
    for name, network in vars(agent).items():
        if isinstance(network, torch.nn.Module):
            inputs = [obs - agent.background if hasattr(agent, "background") else obs]
            if type(network).__name__ == "Critics":
                inputs.append(torch.tensor([[-0.5], [0.5]]))
            output = network(*inputs)
            outputs[name] = torch.cat([x.flatten() for x in output]).tolist()
    return outputs


@each_fixture
def test_networks_give_the_same_outputs(resume, name):
    parts = resume(name)
    obs_shape = (4, 84, 84) if name == "a2c_atari" else parts["env"].obs.shape
    outputs = compute_outputs(parts["agent"], obs_shape)
    expected = json.loads((FORMAT_1 / name / "outputs.json").read_text())
    assert outputs == {key: pytest.approx(values, abs=1e-5) for key, values in expected.items()}


def get_records(params, *moments):
    """The set of (weight, moment, ...) tuples, which does not depend on the layers' layout."""
    columns = [torch.cat([tensor.detach().flatten() for tensor in tensors]).tolist() for tensors in (params, *moments)]
    return set(zip(*columns, strict=True))


@each_fixture
def test_each_weight_keeps_its_optimizer_state(resume, name):
    expected = set()
    expected_steps = set()
    for saved in load_checkpoint(FORMAT_1 / name)["parts"]["agent"][2].values():
        if isinstance(saved, tuple) and saved[0] == "object":
            lists = {key: [item[1] for item in value[2]] for key, value in saved[2].items() if is_list(value)}
            expected |= get_records(*(lists[key] for key in ("parameters", "means", "squares") if key in lists))
            expected_steps |= {step.item() for step in lists.get("steps", [])}
    records = set()
    steps = set()
    for optimizer in vars(resume(name)["agent"]).values():
        if isinstance(optimizer, torch.optim.Optimizer):
            params = optimizer.param_groups[0]["params"]
            states = [optimizer.state[param] for param in params]
            keys = ["square_avg"] if name == "a2c_atari" else ["exp_avg", "exp_avg_sq"]
            records |= get_records(params, *([state[key] for state in states] for key in keys))
            steps |= {state["step"].item() for state in states if "step" in state}
            assert all(state["exp_avg"].is_contiguous() for state in states if "exp_avg" in state)  # for fused Adam
    assert records == expected and steps == expected_steps and len(records) > 40


def is_list(saved):
    return isinstance(saved, tuple) and saved[0] == "items"


@each_fixture
def test_migrated_run_continues_training(run_main, run_migrate, name):
    shutil.copytree(FORMAT_1 / name, "run")
    run_migrate("run")
    before = load_parts("run")
    run_main(*get_command(name))
    assert read_curve("run")[:-1] == read_curve(FORMAT_1 / name) and read_curve("run")[-1][0] == 80
    assert load_checkpoint("run")["update_count"] > load_checkpoint(FORMAT_1 / name)["progress"][1]
    assert not is_equal(load_parts("run")["agent"], before["agent"])


def test_format_1_error_gives_the_migration_command(get_error):
    shutil.copytree(FORMAT_1 / "sac_isac", "my run")
    assert "python tools/migrate.py 'my run'" in get_error(*get_command("sac_isac", "my run"))


def test_second_migration_changes_nothing(run_migrate, capsys):
    shutil.copytree(FORMAT_1 / "dqn_per", "runs/a")
    shutil.copytree(FORMAT_1 / "sac_isac", "runs/b/c")
    Path("runs/args.json").write_text('{"format": 1}')  # another program's
    assert not run_migrate("runs")
    before = read_files("runs/a"), read_files("runs/b/c")
    assert not run_migrate("runs")
    assert (read_files("runs/a"), read_files("runs/b/c")) == before
    assert capsys.readouterr().out == "Run directories migrated: 2\nRun directories migrated: 0\n"
    assert json.loads(before[0]["args.json"])["format"] == 2 and Path("runs/args.json").read_text() == '{"format": 1}'


@pytest.mark.parametrize("fault", ["full disk", "flipped bit", "locked"])
def test_failed_migration_leaves_the_run_unchanged(run_migrate, monkeypatch, fault):
    def write_half(state, file):
        file.write(b"half")
        raise OSError("No space left on device")

    shutil.copytree(FORMAT_1 / "dqn_per-pixels", "run")
    lock = filelock.FileLock("run/.lock")
    if fault == "full disk":
        monkeypatch.setattr(torch, "save", write_half)
    elif fault == "flipped bit":
        data = bytearray(Path("run/checkpoint.pt").read_bytes())
        data[len(data) // 2] ^= 1
        Path("run/checkpoint.pt").write_bytes(data)
    else:
        lock.acquire()
    before = read_files("run") | {".lock": b""}
    assert run_migrate("run")
    assert read_files("run") | {".lock": b""} == before


def test_unfinished_run_of_a_sweep_is_skipped_unless_named(run_migrate):
    run_dir = shutil.copytree(FORMAT_1 / "sac_isac", "study/isac/Task-v0/seed1")
    Path("study/isac/variant.json").touch()
    state = load_checkpoint(run_dir)
    state["args"]["total_timesteps"] = 100
    torch.save(state, f"{run_dir}/checkpoint.pt")
    run_migrate("study")
    assert load_checkpoint(run_dir)["format"] == 1
    run_migrate(run_dir)
    assert load_checkpoint(run_dir)["format"] == 2


def test_renamed_attribute_is_refused_after_migration(get_error, run_migrate, monkeypatch):
    shutil.copytree(FORMAT_1 / "sac_isac", "run")
    monkeypatch.setitem(migrate.RENAMED_ATTRIBUTES, "score", "old_score")
    run_migrate("run")
    assert "Replay.score" in get_error(*get_command("sac_isac"))


def test_discrete_sac_saved_without_a_background_resumes_without_one(run_main, run_migrate):
    shutil.copytree(FORMAT_1 / "sac_discrete_perdp-pixels", "run")
    state = load_checkpoint("run")
    assert state["parts"]["agent"][2].pop("background")[1].min() > 0
    torch.save(state, "run/checkpoint.pt")
    run_migrate("run")
    run_main(*get_command("sac_discrete_perdp-pixels"))
    assert not load_parts("run")["agent"].background.any()


def test_a2c_saved_before_the_anneal_flag_keeps_its_schedule(get_error, run_migrate):
    shutil.copytree(FORMAT_1 / "a2c_atari", "run")
    assert "anneal_lr" not in load_checkpoint("run")["args"]
    run_migrate("run")
    assert "--anneal-lr was True, not False" in get_error(*get_command("a2c_atari"), "--no-anneal-lr")


def test_atari_settings_that_are_now_refused_are_replaced_by_what_ran(run_main, run_migrate):
    shutil.copytree(FORMAT_1 / "dqn_per-pixels", "run")
    state = load_checkpoint("run")
    state["args"]["env_id"] = "Pong-v4"
    state["args"]["env_kwargs"]["reward_clipping"] = False
    torch.save(state, "run/checkpoint.pt")
    run_migrate("run")
    run_main(*get_command("dqn_per-pixels"), "--env-id", "PongNoFrameskip-v4")
    assert load_checkpoint("run")["step"] == 80


def test_newer_format_is_refused(get_error, run_migrate, monkeypatch):
    shutil.copytree(FORMAT_1 / "sac_continuous", "run")
    run_migrate("run")
    monkeypatch.setattr("sac_continuous.FORMAT", 1)
    assert "use a newer version" in get_error(*get_command("sac_continuous"))
