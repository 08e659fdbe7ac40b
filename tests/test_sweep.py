import json
import os
import re
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import torch
from helpers import ROOT, SMALL_FLAGS, read_curve, read_scalars, run_command, start_script, wait_until
from report_helpers import analyze, write_run

from replay_tools.variants import parse_variant

SCRIPT = Path("it's mine.py")
MOCK = shlex.quote(str(SCRIPT))
MOCK_SOURCE = (ROOT / "tests/mock_script.py").read_text()
RUN_DIR = Path("my study/x/default/seed1")
ONE_JOB = "--variants", f"x={MOCK}", "--seeds", 1


@pytest.fixture
def run_sweep(run_main, monkeypatch):
    """Runs a sweep in this process, and returns its error message, or "" if it succeeds."""
    SCRIPT.write_text(MOCK_SOURCE)
    monkeypatch.setattr(signal, "signal", lambda number, handler: None)  # keeps pytest's handlers

    def run(*flags):
        try:
            run_main("sweep.py", "--out", "my study", *flags)
        except SystemExit as error:
            return error.code
        return ""

    return run


def read_calls(key):
    return [json.loads(line)[key] for line in Path("calls").read_text().splitlines()]


@pytest.mark.parametrize(
    ("text", "label", "flags"),
    [
        ("a_b.py", "a_b", []),
        ("a_b.py --tau=0.5", "a_b --tau=0.5", ["--tau=0.5"]),
        ("""it's "best"=a_b.py --env-kwargs '{"g": 1}'""", 'it\'s "best"', ["--env-kwargs", '{"g": 1}']),
        ("per = a_b.py --no-ere", "per", ["--no-ere"]),
        ("a b.py", "a b", []),
        ("'a b.py' --tau=1", "a b --tau=1", ["--tau=1"]),
    ],
)
def test_variants_are_split_as_by_a_shell(text, label, flags):
    for name in "a_b.py", "a b.py":
        Path(name).touch()
    variant = parse_variant(text, [])
    assert (variant.label, variant.flags) == (label, flags)


def test_every_job_runs_once_and_a_crash_does_not_stop_the_rest(run_sweep, capsys):
    label = "../a_b 'c' $HOME"
    flags = "--variants", f"bad={MOCK} --crash", f"{label}={MOCK}", "--env-ids", "ALE/A-v5", "B", "--seeds", 1, 2
    assert "4 of 8 runs failed" in run_sweep(*flags, "--", "--common=1")
    assert re.search("FAILED bad, B, seed 2.*\n +the mock crashed", capsys.readouterr().out)
    calls = zip(*map(read_calls, ("exp_name", "env_id", "seed")), strict=True)
    assert set(calls) == {(name, env, seed) for name in ("bad", label) for env in ("ALE/A-v5", "B") for seed in (1, 2)}
    assert read_calls("other_flags") == [["--common=1"]] * 8
    assert read_calls("OMP_NUM_THREADS") == ["1"] * 8
    assert all(Path(run_dir).parents[2].name == "my study" for run_dir in read_calls("run_dir"))
    run_sweep(*flags, "--", "--common=1")
    assert read_calls("exp_name")[8:] == ["bad"] * 4


@pytest.mark.parametrize(
    ("worker_count", "flags", "expected"),
    [
        (4, (), ["3", "3", "5", "5"]),
        (5, (), [""] * 5),
        (5, ("--env-ids", "ALE/Pong-v5"), ["3", "3", "3", "5", "5"]),
        (5, ("--", "--env-id", "PongNoFrameskip-v4"), ["3", "3", "3", "5", "5"]),
        (5, ("--", "--device", "cuda"), ["3", "3", "3", "5", "5"]),
        (2, ("--", "--device", "cpu"), ["", ""]),
        (2, ("--", "--device=cuda:1"), ["3,5", "3,5"]),
    ],
)
def test_jobs_are_spread_over_visible_gpus(run_sweep, monkeypatch, worker_count, flags, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    assert not run_sweep("--variants", f"x={MOCK}", "--workers", worker_count, "--seeds", *range(worker_count), *flags)
    assert sorted(read_calls("CUDA_VISIBLE_DEVICES")) == expected


def test_gpus_are_listed_by_nvidia_smi_and_a_script_can_default_to_atari(run_sweep, monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    Path("nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: NVIDIA H100 (UUID: GPU-1a-2b)'\n")
    Path("nvidia-smi").chmod(0o755)
    Path("atari.py").write_text(f'{MOCK_SOURCE}class Args:\n    env_id: str = "ALE/Pong-v5"\n')
    assert not run_sweep("--variants", f"x={MOCK}", "y=atari.py", "--workers", 3, "--seeds", 1, 2)
    calls = zip(read_calls("exp_name"), read_calls("CUDA_VISIBLE_DEVICES"), strict=True)
    assert set(calls) == {("x", ""), ("y", "GPU-1a-2b")}


def test_edits_and_other_flags_are_not_mixed_with_earlier_runs(run_sweep):
    assert "1 of 1 runs failed" in run_sweep(*ONE_JOB, "--", "--crash")
    torch.save({"step": 0}, RUN_DIR / "checkpoint.pt")
    assert not run_sweep(*ONE_JOB)  # the crash left no training to mix with
    assert "its flags were: none" in run_sweep(*ONE_JOB, "--", "--tau=1")
    SCRIPT.write_text(MOCK_SOURCE + "# edited")
    assert "its script has been edited" in run_sweep(*ONE_JOB)
    assert len(read_calls("seed")) == 2


@pytest.mark.parametrize("checkpoint", [{"step": 5}, {"format": 1}, None])
def test_a_checkpoint_past_step_0_is_never_deleted(run_sweep, checkpoint):
    run_sweep(*ONE_JOB, "--", "--crash")
    path = RUN_DIR / "checkpoint.pt"
    path.write_text("damaged")
    if checkpoint:
        torch.save(checkpoint, path)
    assert "its flags were: --crash" in run_sweep(*ONE_JOB)
    assert "runs failed" in run_sweep(*ONE_JOB, "--", "--device", "cpu", "--crash", "--no-compile", "--threads=2")
    assert read_calls("OMP_NUM_THREADS") == ["1", "2"]
    assert path.exists()


def test_finished_runs_are_resumed_only_for_more_steps_or_outputs(run_sweep):
    for flags in (
        [],
        ["--device", "cpu"],
        ["--total-timesteps", "10"],
        ["--total_timesteps=2e1"],
        ["--total-timesteps", "20", "--capture-video"],
        ["--capture-video", "--total-timesteps", "20"],
    ):
        assert not run_sweep(*ONE_JOB, "--", *flags)
    assert read_calls("total_timesteps") == [10, 20, 20]
    assert "--total-timesteps was 20, and can only increase" in run_sweep(*ONE_JOB, "--", "--total-timesteps", 15)
    assert "its flags were" in run_sweep(*ONE_JOB)


def test_a_run_whose_results_were_deleted_is_rerun(run_sweep):
    run_sweep(*ONE_JOB)
    (RUN_DIR / "eval.csv").unlink()
    assert not run_sweep(*ONE_JOB)
    assert read_curve(RUN_DIR) == [(10, 0)]


def test_a_run_without_evaluations_is_finished_by_its_checkpoint(run_sweep):
    flags = *ONE_JOB, "--", "--eval-episodes", 0
    run_sweep(*flags)
    torch.save({"step": 9}, RUN_DIR / "checkpoint.pt")
    assert "1 of 1 runs failed" in run_sweep(*flags)
    torch.save({"step": 10}, RUN_DIR / "checkpoint.pt")
    assert not run_sweep(*flags)
    assert len(read_calls("seed")) == 2


def test_a_sweep_from_version_0_1_0_resumes_with_its_snapshot_until_it_is_migrated(run_sweep):
    old_source = MOCK_SOURCE.replace('"format": 2', '"format": 1') + "class Run:\n    FORMAT = 1\n"
    SCRIPT.write_text(old_source)
    run_sweep(*ONE_JOB)
    SCRIPT.write_text(MOCK_SOURCE)
    assert not run_sweep(*ONE_JOB, "--", "--total-timesteps", 20)
    args_path = RUN_DIR / "args.json"
    args_path.write_text(args_path.read_text().replace('"format": 1', '"format": 2'))
    write_run(RUN_DIR.with_name("seed2"), "x", 2, [], steps=[20], format=1)  # unfinished, so the migration skips it
    assert not run_sweep(*ONE_JOB, 2, "--", "--total-timesteps", 20)
    assert not run_sweep(*ONE_JOB, "--", "--total-timesteps", 30)
    assert read_calls("source") == [old_source, old_source, old_source, MOCK_SOURCE]


def test_the_baseline_is_the_first_variant_of_the_latest_command_with_several(run_sweep):
    for labels, expected in (
        (["idea"], ["idea"]),
        (["sac", "idea"], ["sac", "idea"]),
        (["another"], ["sac", "idea", "another"]),
        (["idea", "another"], ["idea", "another", "sac"]),
    ):
        run_sweep("--seeds", 1, "--variants", *(f"{label}={MOCK}" for label in labels))
        assert analyze("my study")[0].methods == expected


def test_grid_expands_the_variants_that_have_the_flag(run_sweep):
    Path("plain.py").write_text(MOCK_SOURCE.replace('"--per-alpha",', '"--x", dest="per_alpha",'))
    variants = "--variants", "plain.py", f"fixed={MOCK} --per-alpha 0.9", f"per={MOCK}"
    assert not run_sweep(*variants, "--grid", "per-alpha=0.2, 0.4", "--seeds", 1)
    scores = {summary.method: summary.estimates["final"].mean for summary in analyze("my study")[0].summaries}
    assert list(scores.items()) == [
        ("plain", 0),
        ("fixed", 0.9),
        ("per per-alpha=0.2", 0.2),
        ("per per-alpha=0.4", 0.4),
    ]


def test_several_grids_form_a_product(run_sweep):
    assert not run_sweep(*ONE_JOB, "--workers", 1, "--grid", "per_alpha=1,2", "--grid", "per=true,false")
    assert read_calls("per_alpha") == [1, 1, 2, 2]
    assert read_calls("per") == [True, False, True, False]
    assert read_calls("exp_name")[1] == "x per-alpha=1 per=false"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["missing.py"], "the script missing.py of the variant 'missing.py' does not exist"),
        (["a.py 'open"], "cannot split"),
        (["x y=a.py", "X_y=a.py"], "would share a directory"),
        (["a.py --seed 3"], "which the sweep sets"),
        (["a.py --threads many"], "--threads of the variant 'a --threads many' must be an integer"),
        (["a.py", "--workers", 0], "one worker"),
        (["a.py", "--grid", "tau"], "--grid takes FLAG=VALUE"),
        ([ROOT / "sac_continuous.py", "--grid", "per-alpha=1,2"], "has no flag --per-alpha"),
        ([ROOT / "sac_continuous.py", "--grid", "seed=1,2"], "--seed, which the sweep sets"),
    ],
)
def test_invalid_arguments_start_nothing(get_error, flags, message):
    Path("a.py").touch()
    assert message in get_error("sweep.py", "--out", "study", "--variants", *flags)
    assert not Path("study").exists()


def test_a_second_signal_kills_hung_jobs():
    SCRIPT.write_text(MOCK_SOURCE)
    with start_script("tools/sweep.py", "--out", "study", *ONE_JOB, "--", "--hang", stdout=subprocess.PIPE) as sweep:
        wait_until(lambda: Path("pids").exists() and Path("pids").read_text(), sweep)
        processes = [psutil.Process(int(pid)) for pid in Path("pids").read_text().split()]
        sweep.terminate()
        assert any(line.startswith("Waiting for 1 jobs") for line in sweep.stdout)
        sweep.terminate()
        assert sweep.wait(60) == 128 + signal.SIGTERM
        assert "NOT SAVED x, seed 1" in sweep.stdout.read()
    _, alive = psutil.wait_procs(processes, timeout=1)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def test_a_sweep_that_is_stopped_then_killed_gives_the_same_returns(run_main):
    flags = *SMALL_FLAGS["dqn_per.py"], "--total-timesteps", 4000, "--checkpoint-seconds", 0.1
    command = "tools/sweep.py", "--variants", ROOT / "dqn_per.py", "--seeds", 1, "--out", "study", "--", *flags
    run_dir = "study/dqn_per/default/seed1"
    with start_script(*command, start_new_session=True, stdout=subprocess.PIPE) as process:
        wait_until(lambda: read_curve(run_dir), process)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal sends Ctrl-C
        assert process.wait(60) == 130
        assert "\nsaved dqn_per, seed 1" in process.stdout.read()
        with pytest.raises(ProcessLookupError):
            os.killpg(process.pid, 0)
    row_count = len(read_curve(run_dir))
    with start_script(*command, "--device", "cpu", start_new_session=True) as process:
        wait_until(lambda: len(read_curve(run_dir)) > row_count + 3, process)
        os.killpg(process.pid, signal.SIGKILL)
    assert len(read_curve(run_dir)) < 40
    run_command(*command, check=True)
    run_main("dqn_per.py", *flags, "--run-dir", "uninterrupted")
    assert read_curve(run_dir) == read_curve("uninterrupted")


def test_the_own_idea_page(run_sweep):
    text = Path(shutil.copy(ROOT / "sac_continuous.py", "my_idea.py")).read_text()
    for diff in re.findall(r"```diff\n(.*?)```", (ROOT / "docs/your-own-idea.md").read_text(), re.DOTALL):
        lines = diff.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        assert text.count(old) == 1
        text = text.replace(old, new)
    Path("my_idea.py").write_text(text)
    variants = "--variants", ROOT / "sac_continuous.py", "idea=my_idea.py --recent-share 0.5 --recent-steps 5"
    assert not run_sweep(*variants, "--seeds", 1, "--workers", 1, "--", *SMALL_FLAGS["sac_continuous.py"])
    baseline_age, idea_age = (
        read_scalars(f"my study/{label}/default/seed1", "replay/sample_age")[0][1]
        for label in ("sac_continuous", "idea")
    )
    assert read_scalars("my study/idea/default/seed1", "replay/recent_error_ratio")[0][1] > 0
    assert idea_age == pytest.approx(baseline_age / 2, rel=0.25)
    results, _ = analyze("my study", tensorboard_tag="replay/sample_age")
    assert results.methods == ["sac_continuous", "idea"]
    assert results.summaries[1].estimates["final"].difference == pytest.approx(idea_age - baseline_age)
