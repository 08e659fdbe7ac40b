"""Invalid input gets a message of one or two lines, and creates no run directory."""

import dataclasses
import functools
import os
import re

import numpy as np
import pytest
from helpers import SAC_SCRIPTS, SMALL_FLAGS, import_script, make_toy_flags, run_command

import dqn_per
import sac_discrete_perdp

COMMON_CASES = [
    (["--learning-rate", "nan"], "--learning-rate must be"),
    (["--total-timesteps", "0"], "--total-timesteps must be at least 1"),
    (["--gamma", "1.5"], "--gamma must be"),
    (["--seed", "-1"], "--seed must be"),
    (["--run-dir", f"{os.devnull}/run"], "cannot use the run directory"),
    (["--hidden-size", "1e6"], "--hidden-size"),
]
BUFFER_CASES = [
    (["--batch-size", "0"], "--batch-size must be at least 1"),
    (["--buffer-size", "10", "--batch-size", "20"], "--buffer-size must be at least 20, not 10"),
]
ENV_ID_CASES = [
    (["--env-id", "Reacher-v2"], "use Reacher-v5"),
    (["--env-id", "Reachr-v5"], "Did you mean: `Reacher`"),
    (["--env-id", "ALE/Pongg-v5"], "cannot make ALE/Pongg-v5"),
    (["--env-id", "missing:Custom-v0"], "there is no module missing"),
]
ENVIRONMENT_CASES = [
    (["--env-kwargs", "{g: 1}"], "--env-kwargs must be a JSON object"),
    (["--env-kwargs", "[1]"], "--env-kwargs must be a JSON object"),
    (["--env-kwargs", '{"color": 1}'], "does not take these --env-kwargs"),
    (["--device", "cuda:99"], "--device cuda:99 is not available"),
    (["--device", "gpu"], "--device gpu is not available"),
    (["--eval-episodes", "1e7"], "--eval-episodes must be at least 0 and at most 100000"),
]
LEARNING_RATE_CASES = [
    (["--policy-lr", "0"], "--policy-lr must be above 0"),
    (["--q-lr", "-1"], "--q-lr must be above 0"),
]
VECTOR_CASES = COMMON_CASES + BUFFER_CASES + ENV_ID_CASES + ENVIRONMENT_CASES
CONTINUOUS_CASES = [
    *VECTOR_CASES,
    *LEARNING_RATE_CASES,
    (["--env-id", "CartPole-v1"], "use dqn_per.py"),
    (make_toy_flags(actions="unbounded"), "unbounded actions"),
    (make_toy_flags(actions="multi"), "needs a Box"),
    (make_toy_flags(obs="text"), "does not flatten"),
    ([*make_toy_flags(), "--capture-video"], "rgb_array"),
    (["--buffer-size", "1e12"], "the run needs 52,000.4 GB"),
]
DISCRETE_CASES = [
    *VECTOR_CASES,
    (["--env-id", "Pendulum-v1"], "use sac_continuous.py"),
    ([*make_toy_flags(actions="discrete", obs="image"), "--no-cnn"], "image observations"),
    ([*make_toy_flags(actions="discrete", obs="image"), "--normalize-observations"], "does not apply to large images"),
    (["--env-id", "ALE/Pong-v5", "--buffer-size", "1e9"], "the run needs 7,086.4 GB"),
    (["--env-id", "ALE/Pong-v5", "--env-kwargs", '{"stack_num": 2}'], "four 84 x 84"),
]
CASES = {
    **dict.fromkeys(SAC_SCRIPTS, CONTINUOUS_CASES),
    "sac_isac.py": [*CONTINUOUS_CASES, (["--sdp-batches", "1e5"], "--sdp-batches must be at least 2 and at most 1000")],
    "dqn_per.py": DISCRETE_CASES,
    "sac_discrete_perdp.py": [
        (["--env-id", "CartPole-v1", *flags], message) for flags, message in DISCRETE_CASES + LEARNING_RATE_CASES
    ],
    "a2c_atari.py": [
        *COMMON_CASES,
        *ENVIRONMENT_CASES,
        *((["--env-id", env_id], f"{env_id} is not an Atari game") for env_id in ("CartPole-v1", "ALE/Pongg-v5")),
        (["--num-envs", "1e6"], "lower --num-envs"),
    ],
    "er_gridworld.py": COMMON_CASES + BUFFER_CASES,
}
OVERSIZED_FLAGS = {"--hidden-size", "--sdp-batches", "--num-envs", "--eval-episodes"}


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [pytest.param(script, *case, id=f"{script} {' '.join(case[0])}") for script in CASES for case in CASES[script]],
)
def test_invalid_input_is_refused(get_error, monkeypatch, script, flags, message):
    if script != "er_gridworld.py":
        if OVERSIZED_FLAGS.intersection(flags):  # these must be refused before any allocation
            monkeypatch.setattr(import_script(script), "Evaluator", lambda *_: pytest.fail("validate accepted it"))
        flags = *flags, "--no-compile"
    assert message in get_error(script, *flags)
    assert os.listdir() == []


def test_command_prints_only_error_message():
    result = run_command("sac_isac.py", "--env-id", "Reacher-v2")
    assert result.returncode == 1
    assert result.stderr == "error: Reacher-v2 no longer installs: use Reacher-v5\n"


@pytest.mark.parametrize("limited_group", ["slurm/job/step", "slurm/job", ""], ids=["own", "parent", "root"])
@pytest.mark.parametrize(
    ("membership", "limit_path", "unlimited"),
    [
        ("5:cpu,cpuacct:/other\n4:memory:/slurm/job/step\n", "memory/{}/memory.limit_in_bytes", 2**63 - 4096),
        ("0::/slurm/job/step\n", "./{}/memory.max", "max"),
    ],
    ids=["v1", "v2"],
)
def test_buffer_above_cgroup_limit_is_refused(tmp_path, monkeypatch, membership, limit_path, unlimited, limited_group):
    def write_file(relative_path, content):
        path = tmp_path / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")

    write_file("proc/self/cgroup", membership)
    limits = dict.fromkeys(["slurm/job/step", "slurm/job", "slurm", ""], unlimited)
    limits |= {limited_group: 4 * 10**9, "other": 1}
    for group, limit in limits.items():
        write_file("sys/fs/cgroup/" + limit_path.format(group), limit)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 2**24, "SC_PAGE_SIZE": 4096}.get)  # 64 GiB
    monkeypatch.setattr(dqn_per, "check_memory", functools.partial(dqn_per.check_memory, root=tmp_path))
    obs = np.zeros((4, 84, 84), np.uint8)
    assert dqn_per.Storage(dqn_per.AtariArgs(env_id="ALE/Pong-v5", buffer_size=100_000), obs).capacity == 100_000
    with pytest.raises(SystemExit, match=r"needs 7\.5 GB of memory, of 4\.0: lower --buffer-size"):
        dqn_per.Storage(dqn_per.AtariArgs(env_id="ALE/Pong-v5", buffer_size=10**6), obs)


@pytest.fixture
def get_help(run_main, capsys, monkeypatch):
    def run_help(script):
        monkeypatch.setenv("COLUMNS", "300")
        with pytest.raises(SystemExit):
            run_main(script, "--help")
        return capsys.readouterr().out

    return run_help


@pytest.mark.parametrize("script", SMALL_FLAGS)
def test_every_flag_has_help(get_help, script):
    text = get_help(script)
    assert "seed of all random number generators" in text
    assert "  (default" not in text
    assert "INT (default" not in text


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("dqn_per.py", ["on Atari pixels", "--total-timesteps 1000000", "--n-step 1", "--learning-starts 20000"]),
        ("sac_discrete_perdp.py", ["other than Atari pixels", "--total-timesteps 60000", "--train-frequency 2"]),
    ],
)
def test_help_lists_environment_specific_defaults(get_help, script, expected):
    text = " ".join(get_help(script).split())
    for phrase in expected:
        assert re.search(rf"{phrase}\b", text), phrase


@pytest.mark.parametrize(
    ("script", "flags", "args_class", "hidden_size"),
    [
        ("dqn_per.py", [], dqn_per.Args, 128),
        ("dqn_per.py", ["--env-id", "ALE/Pong-v5"], dqn_per.AtariArgs, 512),
        ("dqn_per.py", ["--env-id", "PongNoFrameskip-v4"], dqn_per.AtariArgs, 512),
        ("dqn_per.py", ["--env-id", "ALE/Pong-v5", "--env-kwargs", '{"obs_type": "ram"}'], dqn_per.Args, 128),
        ("sac_discrete_perdp.py", [], sac_discrete_perdp.Args, 512),
        ("sac_discrete_perdp.py", ["--env-id", "CartPole-v1"], sac_discrete_perdp.VectorArgs, 128),
    ],
)
def test_defaults_follow_observation_type(run_main, monkeypatch, script, flags, args_class, hidden_size):
    module = import_script(script)
    parsed = []
    monkeypatch.setattr(module, "train", parsed.append)
    batch_size = module.Args.batch_size  # an explicit flag overrides a subclass even if it equals the base default
    run_main(script, *flags, "--batch-size", batch_size)
    (args,) = parsed
    assert args == args_class(env_id=args.env_id, env_kwargs=args.env_kwargs, batch_size=batch_size)
    assert args.hidden_size == hidden_size


@pytest.mark.parametrize(
    ("namespace", "name"),
    [({"hiden_size": 5, "__annotations__": {"hiden_size": int}}, "hiden_size"), ({"gamma": 0.5}, "gamma")],
    ids=["misspelled", "not annotated"],
)
def test_ineffective_default_override_is_refused(get_error, monkeypatch, namespace, name):
    monkeypatch.setattr(dqn_per, "AtariArgs", dataclasses.dataclass(type("AtariArgs", (dqn_per.Args,), namespace)))
    assert f"AtariArgs.{name} must be a field of Args" in get_error("dqn_per.py")
