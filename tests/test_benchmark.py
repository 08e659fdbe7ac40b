"""The benchmark's commands and arithmetic. Nothing here is timed."""

import sys

import benchmark
import pytest
from helpers import import_script
from torch.utils.tensorboard import SummaryWriter


@pytest.mark.parametrize("case", benchmark.CASES, ids=lambda case: case.name)
def test_case_has_valid_flags_and_times_only_learning_steps(case, monkeypatch, tmp_path):
    arguments = benchmark.make_script_arguments(case.command, tmp_path, case.steps, case.core_count, "cpu")
    monkeypatch.setattr(sys, "argv", arguments)
    script = import_script(case.command.split()[0])
    args = script.parse_args(script.Args, "")
    args.validate()
    assert vars(args).get("learning_starts", 0) < case.warmup_steps
    assert vars(args).get("batch_size", 0) < case.warmup_steps


def test_speed_excludes_warmup_and_final_evaluation(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        for step, seconds in {100: 1, 200: 50, 300: 51, 400: 54, 401: 90}.items():
            writer.add_scalar("charts/SPS", 0, step, walltime=seconds)
    assert benchmark.read_script_speed(tmp_path, first_step=200) == 50


def test_ratios_are_taken_within_pairs_of_runs():
    assert benchmark.format_ratio([10, 20, 90], [5, 40, 30]) == "2.00x, 0.50 to 3.00"
