import csv
import json
import os
import re
import subprocess
from pathlib import Path

import imageio.v3 as imageio
import numpy as np
import pytest
from helpers import make_command
from report_helpers import analyze, count_seeds, get_verdicts, load_study, write_curves, write_run, write_scores

from replay_tools import figures, report

SEEDS = range(1, 6)


def read_rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def get_cells(results, title, column):
    return report.create_tables(results, "final")[title][column].tolist()


def test_worked_measures():
    curves = {"base": [[0, 2, 4, 6], [0, 4, 8, 10]], "new": [[8, 8, 0, 0], [0, 2, 4, 6]], "single": [[0, 2, 4, 8]]}
    for name, seeds in curves.items():
        for seed, returns in enumerate(seeds):
            write_run(f"{name}{seed}", name, seed, returns)
    results, _ = analyze(".", final_steps=20)
    base = results.summaries[0]
    assert (base.seeds, base.peak, base.mean_std) == (2, 8, (0 + 1 + 2 + 2) / 4)
    assert base.estimates["final"].mean == 7  # the seeds' final scores are 5 and 9
    assert base.estimates["area"].mean == pytest.approx((90 + 170) / 2 / 30)
    assert (base.steps_to_target, base.steps_std, base.never_reached) == (35, 5, 1)  # 40 for never, and 30
    assert get_cells(results, "Curve shape", "Steps to baseline") == ["≥ 35 (1 never)", "≥ 25 (1 never)", "40"]
    assert get_cells(results, "Curve shape", "Mean std") == ["1.25", "3.00", "-"]


def test_steps_to_baseline_ignores_one_high_evaluation():
    returns = [0] * 60 + [10] * 40
    returns[5] = 12
    write_run("run", "sac", 1, returns, steps=range(1, 101))
    assert analyze(".")[0].summaries[0].steps_to_target == 63  # the center of the first five evaluations at 10


def test_cells_have_enough_digits_to_show_a_difference():
    scores = {"a": [999.9, 999.7, 999.8, 999.5, 999.9], "b": [1000, 1000, 1000, 1000, 999.8], "c": [100, 300, 500]}
    cells = get_cells(analyze(write_scores({"Task": scores}))[0], "Final score", "Final score")
    assert [cell.split()[0] for cell in cells] == ["999.76", "999.96", "300.00"]


@pytest.mark.parametrize(
    ("sparse_steps", "dense_steps", "expected_steps"),
    [
        ([100, 500, 900], range(50, 701, 50), [100, 500]),
        (range(500, 6001, 500), range(300, 6001, 300), [1500, 3000, 4500, 6000]),
        ([100, 200, 300], range(150, 301, 10), [200, 300]),
    ],
)
def test_equal_curves_at_different_steps_get_equal_scores(sparse_steps, dense_steps, expected_steps):
    steps = {"dense": dense_steps, "sparse": sparse_steps}
    rows = [(name, "T", seed, step, step**0.5 + seed / 1e3) for name in steps for seed in SEEDS for step in steps[name]]
    results, notes = analyze(write_curves(rows))
    assert results.environments[0].steps.tolist() == expected_steps
    assert [estimate.difference for estimate in results.summaries[1].estimates.values()] == [0, 0]
    assert get_verdicts(results) == ["not distinguishable"] * 2
    assert "cover different steps" in notes


def test_a_denser_curve_is_interpolated_if_no_steps_are_shared():
    rows = [("sparse", "T", 1, step, step) for step in (5, 15, 35, 55)]
    rows += [("dense", "T", 1, step, step) for step in (10, 20, 30, 40)]
    results, notes = analyze(write_curves(rows))
    assert [summary.estimates["area"].mean for summary in results.summaries] == [25, 25]
    assert "interpolated at the 2 steps" in notes


def test_disjoint_step_ranges_get_no_verdict():
    steps = {"a": (100, 200), "b": (1000, 2000), "c": (100, 200)}
    rows = [(name, "T", seed, step, step / 10 + seed) for name in steps for seed in SEEDS for step in steps[name]]
    results, notes = analyze(write_curves(rows))
    assert get_verdicts(results) == ["no verdict"] * 2 + ["not distinguishable"] * 2
    assert "No verdict for b on T: the step ranges do not overlap" in notes


@pytest.mark.parametrize("value", ["nan", "-inf", ""])
@pytest.mark.parametrize(("method", "step"), [("a", 200), ("b", 100), ("b", 150)])
def test_a_non_finite_return_prevents_a_verdict(method, step, value):
    returns = {(name, "T", seed, x): seed + 100 * (name == "b") for name in "ab" for seed in SEEDS for x in (100, 200)}
    returns[method, "T", 3, step] = value
    results, notes = analyze(write_curves((*key, value) for key, value in returns.items()))
    assert get_verdicts(results) == ["no verdict"] * 2
    assert re.search(f"No verdict for {method} on T: seed 3 .* at step {step} in input.csv", notes)


def test_runs_are_grouped_by_name_and_differing_settings():
    write_run("a", "sac", 1, [1] * 4, tau=0.1, device="cpu")
    write_run("b", "sac", 2, [1] * 4, tau=0.1, device="cuda", q_lr=None, save_model=True, eval_only=True, extensions=[])
    write_run("c", "sac", 1, [1] * 4, tau=0.5)
    write_run("d", "idea", 1, [1] * 4, script="one")
    write_run("e", "idea", 2, [1] * 4, script="two")
    expected = {"idea (script=7692c3)": 1, "idea (script=3fc4cc)": 1, "sac (tau=0.1)": 2, "sac (tau=0.5)": 1}
    assert count_seeds(".") == expected
    write_run("f", "sac", 1, [1] * 4, tau=0.1, env_id="Other-v0")
    assert list(load_study(".")[0]["Other-v0"]) == ["sac (tau=0.1)"]


def test_a_run_without_its_script_is_labelled_missing():
    write_run("a", "idea", 1, [1] * 4, script="one")
    write_run("b", "idea", 2, [1] * 4)
    Path("b/script.py").unlink()
    assert count_seeds(".") == {"idea (script=7692c3)": 1, "idea (script=missing)": 1}


@pytest.mark.parametrize(
    ("settings", "extensions"), [({}, []), ({"exploration_fraction": 0.1}, [{"step": 20, "total_timesteps": 20}])]
)
def test_an_extended_seed_stays_with_its_method(settings, extensions):
    write_run("1", "base", 1, [1, 1, 9, 9], extensions=extensions, **settings)
    write_run("2", "base", 2, [3, 3], steps=(10, 20), **settings)
    (summary,) = analyze(".")[0].summaries
    assert (summary.method, summary.seeds, summary.estimates["final"].mean) == ("base", 2, 2)


@pytest.mark.parametrize(("seed", "settings"), [(2, {"exploration_fraction": 0.1}), (1, {"custom_schedule": 0.1})])
def test_extended_and_straight_runs_with_a_schedule_are_different_methods(seed, settings):
    write_run("straight", "dqn", 1, [1] * 4, **settings)
    write_run("extended", "dqn", seed, [2] * 4, extensions=[{"step": 20, "total_timesteps": 20}], **settings)
    assert count_seeds(".") == {"dqn (total_timesteps=20 then 40 from step 20)": 1, "dqn (total_timesteps=40)": 1}


def test_extended_and_straight_runs_without_a_schedule_are_one_method():
    write_run("straight", "sac", 1, [1] * 4)
    write_run("extended", "sac", 2, [2] * 4, extensions=[{"step": 20, "total_timesteps": 20}])
    assert count_seeds(".") == {"sac": 2}


def test_unfinished_and_duplicate_runs_are_listed():
    write_run("a", "sac", 1, [1] * 4)
    write_run("copy", "sac", 1, [1] * 4)
    write_run("truncated", "sac", 2, [1] * 3, tail="40,12")
    write_run("new", "sac", 3, [])
    results, notes = analyze(".", "a")
    assert results.summaries[0].seeds == 1
    assert sorted(notes.splitlines()) == [
        "Duplicate of a (seed 1), and excluded: copy",
        "Unfinished, at step 30 of 40, and excluded: truncated",
        "Unfinished, with no evaluation yet: new",
    ]
    assert analyze(".", include_unfinished=True)[0].environments[0].steps.tolist() == [10, 20, 30]


def test_settings_comparisons_are_linear_in_the_run_count():
    class CountedValue:
        comparison_count = 0

        def __ne__(self, other):
            CountedValue.comparison_count += 1
            return False

    for seed in range(100):
        write_run(str(seed), "sac", seed, [1] * 4)
    runs = load_study(".")[0]["Env_1-v0"]["sac"]
    for run in runs:
        run.settings["tau"] = CountedValue()
    report.group_runs(runs, [])
    assert 0 < CountedValue.comparison_count <= len(runs)


def test_labels_stay_text_in_every_format(run_main, capsys):
    labels = "=1+1", "_a_b|c", "$x^$ & 5% --y", '[it\'s "q"](z)\\', "1e3"
    for index, label in enumerate(labels):
        for seed in 1, 2:
            write_run(f"my runs/{index}-{seed}", label, seed, [seed / 3, 2, 3, index])
    run_main("report.py", "my runs", "--baseline", "=1+1")
    stdout = capsys.readouterr().out
    assert all(label in stdout for label in labels)
    out = Path("my runs")
    assert {row["method"] for row in read_rows(out / "report.csv")} == {"'=1+1", *labels[1:]}
    assert r"| \_a\_b\|c " in (out / "report.md").read_text()
    assert r"\](z)\\ " in (out / "report.md").read_text()
    assert r"\$x\textasciicircum \$ \& 5\% -{}-y" in (out / "report.tex").read_text()
    assert r"\_a\_b\textbar{}c" in (out / "report.tex").read_text()
    for name in "by_steps", "by_time":
        assert imageio.imread(out / f"{name}.png").std() > 0
        assert (out / f"{name}.pdf").read_bytes().startswith(b"%PDF")

    run_main("report.py", out / "curves.csv", "--baseline", "=1+1", "--out", "second")
    assert Path("second/report.csv").read_bytes() == (out / "report.csv").read_bytes()


def test_a_report_on_several_environments(run_main, capsys):
    methods = {"base": [1, 2, 3], "per alpha=0.2": [4, 5, 6], "per alpha=0.6": [7, 8, 9]}
    source = Path(write_scores({"A": methods, "B": methods, "C": methods})).read_text()
    source = re.sub(r",[^,\n]*$", "", source, flags=re.MULTILINE)  # removes seconds
    Path("curves.csv").write_text(source)
    run_main("report.py", "curves.csv", "--out", ".")
    assert capsys.readouterr().out.startswith("Final score, aggregated over 3 environments\n")
    assert Path("curves.csv").read_text() == source
    assert [row["verdict"] for row in read_rows("aggregate.csv")] == ["baseline", "better", "better"]
    assert re.findall(r"\]\((\w+)\.png\)", Path("report.md").read_text()) == ["by_steps", "profile", "grid_alpha"]
    assert {path.stem for path in Path().glob("*.png")} == {"by_steps", "profile", "grid_alpha"}
    assert ",".join(read_rows("report.csv")[0]).startswith(
        "env_id,method,seeds,peak,mean_std,steps_to_target,steps_std,never_reached,"
        "final_mean,final_low,final_high,final_p,final_verdict,area_mean,area_low,area_high,area_p,area_verdict,"
    )


def test_curve_figure_has_confidence_bands_one_legend_and_omits_the_initial_transient():
    steps = np.arange(1, 101)
    offsets = {"a": 0, "b": 1}
    rows = [
        (name, env_id, seed, step, offset + seed / 10 - 100 * (step < 4))
        for env_id in "AB"
        for name, offset in offsets.items()
        for seed in SEEDS
        for step in steps
    ]
    figure = report.create_figures(analyze(write_curves(rows))[0], report.Args([]))["by_steps"]
    assert [[text.get_text() for text in legend.texts] for legend in figure.legends] == [["a", "b"]]
    axes = figure.axes[0]
    assert axes.get_ylim() == pytest.approx((0.1, 1.5), abs=0.1)
    assert axes.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(0.3 + 0.1963, abs=1e-4)


def test_profile_and_grid_figures_show_the_scores():
    methods = {"base": [0, 2], "per alpha=10": [8, 10], "per alpha=2": [4, 6]}
    drawn = report.create_figures(analyze(write_scores({"A": methods, "B": methods}))[0], report.Args([]))
    profiles = [np.interp([0.1, 0.5, 0.9], *line.get_data()).tolist() for line in drawn["profile"].axes[0].lines]
    assert profiles == [[0.5, 0, 0], [1, 1, 0.5], [1, 0.5, 0]]
    baseline, series, *_ = drawn["grid_alpha"].axes[0].lines
    assert baseline.get_ydata() == [1, 1]
    assert series.get_xydata().tolist() == [[2, 5], [10, 9]]


@pytest.mark.parametrize(
    ("template", "series"),
    [
        ("per n=3 tau={}", "per n=3"),
        ("per tau={} n=3", "per n=3"),
        ("sac (n=3, tau={})", "sac (n=3)"),
        ("tau={}", "tau"),
    ],
)
def test_grids_are_found_in_labels(template, series):
    methods = {value: template.format(value) for value in ("0.1", "1e-3")}
    assert figures.find_grids(["base", *methods.values()]) == {"tau": {series: methods}}


def test_errors(get_error):
    assert "no run with an evaluation" in get_error("report.py", ".")
    assert "missing does not exist" in get_error("report.py", "missing")
    write_run("a", "sac", 1, [1])
    assert "--include-unfinished" in get_error("report.py", ".")
    assert "--smooth must be above 0, not 0" in get_error("report.py", ".", "--smooth", 0)
    assert "the methods are: sac" in get_error("report.py", ".", "--include-unfinished", "--baseline", "td3")
    Path("a/args.json").write_text("{")
    assert "a/args.json is not valid JSON" in get_error("report.py", ".")


def test_the_baseline_order_survives_curves_csv():
    for position, name in enumerate(["SAC", "PER", "ISAC"]):
        write_run(f"sweep/{name}/env/seed1", name, 1, [position] * 4)
        Path(f"sweep/{name}/variant.json").write_text(json.dumps({"position": position}))
    write_run("sweep/PER/other/seed1", "PER", 1, [0] * 4, env_id="A-v0")  # the first environment lacks SAC
    assert analyze("sweep")[0].methods == ["SAC", "PER", "ISAC"]
    Path("curves.csv").write_text(report.format_csv(report.create_curves_frame(load_study("sweep")[0])))
    write_run("mine", "An idea", 1, [0] * 4)
    assert analyze("mine", "curves.csv")[0].methods == ["SAC", "PER", "ISAC", "An idea"]


def test_files_are_written_when_stdout_is_a_closed_pipe():
    write_run("study/run", "base", 1, [0, 1, 2, 3])
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with open(write_descriptor, "w") as stdout:
        result = subprocess.run(make_command("tools/report.py", "study"), stdout=stdout, stderr=subprocess.PIPE)
    assert result.returncode == 0 and b"BrokenPipeError" not in result.stderr
    assert "base" in Path("study/report.md").read_text()
