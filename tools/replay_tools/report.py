"""Compares methods: prints tables, and writes them as Markdown, CSV and LaTeX, with figures.

python tools/report.py runs/study
"""

import dataclasses
import os
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import tyro
from matplotlib.figure import Figure

from replay_tools import comparison, figures, normalization, tables
from replay_tools.csv_files import format_csv
from replay_tools.curves import SCORE_TITLES, Curves, ScoreName, align_curves
from replay_tools.errors import exit_with_error
from replay_tools.grouping import Study, group_runs, list_methods, select_finished
from replay_tools.runs import load_runs

DEFINITIONS = [
    "Final score: the mean over the last {final_window}. Area: the mean height of the whole curve. Brackets: 95% "
    "intervals over seeds, Student's for a score and Welch's for its difference from the baseline; they are not "
    "corrected for multiple comparisons.",
    "p: from a two-sided permutation test over seeds. Holm p: corrected for all {test_count} tests in this report. "
    "Verdict: a direction if {criterion} < 0.05; too few seeds if no result could reach that with these seed counts; "
    "otherwise not distinguishable, which does not show that the methods are equal. Seeds needed: a rough estimate of "
    "the seeds per method and environment that detect the observed difference with 80% power.",
    "Peak: the maximum of the mean curve. Mean std: the standard deviation over seeds, averaged over the curve. Steps "
    "to baseline: until a seed's moving average, over about a twentieth of its curve, first reaches the baseline's "
    "final score; a seed that never does counts with the last step.",
]
AGGREGATE_DEFINITION = (
    "IQM: the interquartile mean of the normalized scores. P(improvement): the probability that a run scores above a "
    "run of the baseline, averaged over environments. Both have 95% stratified bootstrap intervals (Agarwal et al., "
    "arXiv 2108.13264). The aggregate verdict tests P(improvement), with seeds permuted within each environment."
)


@dataclasses.dataclass
class Args:
    paths: tyro.conf.Positional[list[Path]]  # directories with runs at any depth, or CSV files of curves
    baseline: str | None = None  # a method's label; if unset, a sweep's first, sac_continuous or a CSV's first
    final_steps: float | None = None  # the final score is the mean over this many last steps; if unset, a tenth
    score: ScoreName = "final"  # the score in the aggregate table, the performance profile and the grid figures
    reference_scores: Path | None = None  # a CSV of env_id,low,high: the scores that normalize to 0 and 1
    holm: bool = True  # base verdicts on Holm-corrected p-values; --no-holm tests each comparison separately
    tensorboard_tag: str | None = None  # read this scalar from the event files, instead of eval.csv
    env_id: str = "unnamed"  # for event directories that do not name theirs
    smooth: int | None = None  # points in the figures' moving average; if unset, about a twentieth of the curve
    include_unfinished: bool = False  # also use unfinished runs, which truncates all curves to the shortest
    out: Path | None = None  # the output directory; if unset, the first directory in paths


@dataclasses.dataclass
class Results:
    methods: list[str]
    environments: list[Curves]
    summaries: list[comparison.Summary]
    normalized_scores: dict[str, list[np.ndarray]]  # method -> (seeds,) for each environment of the aggregate
    aggregate: dict[str, comparison.Estimate]  # empty for one environment
    test_count: int


def load_study(args: Args, notes: list[str]) -> Study:
    runs = load_runs(args.paths, args.tensorboard_tag, args.env_id, notes)
    selected_runs = select_finished(runs, args.include_unfinished, notes)
    if not selected_runs:
        exit_with_error(f"none of the {len(runs)} runs has finished; wait, or pass --include-unfinished")
    return group_runs(selected_runs, notes)


def align_study(study: Study, baseline: str, final_steps: float | None, notes: list[str]) -> list[Curves]:
    environments = []
    for env_id, methods in study.items():
        local_baseline = baseline if baseline in methods else next(iter(methods))
        if local_baseline != baseline:
            notes.append(f"{env_id} has no run of {baseline}, so its baseline is {local_baseline}.")
        environments.append(align_curves(env_id, methods, local_baseline, final_steps, notes))
    return environments


def compute_normalized_scores(
    environments: list[Curves], baseline: str, args: Args, notes: list[str]
) -> dict[str, list[np.ndarray]]:
    selected, methods = normalization.select_aggregate(environments, baseline, notes)
    if args.reference_scores:
        ranges = normalization.read_reference_scores(args.reference_scores, [curves.env_id for curves in selected])
        origin = f"from {args.reference_scores}"
    else:
        ranges = normalization.find_score_ranges(selected, args.score)
        origin = "the lowest and highest score of any run"
    if selected:
        listing = "; ".join(f"{env_id} {low:,.6g} and {high:,.6g}" for env_id, (low, high) in ranges.items())
        notes.insert(0, f"Normalized score = (score - low) / (high - low), with low and high {origin}: {listing}.")
    return {method: normalization.normalize_scores(selected, method, args.score, ranges) for method in methods}


def analyze_study(study: Study, args: Args, notes: list[str]) -> Results:
    methods = list_methods(study)
    baseline = args.baseline or methods[0]
    if baseline not in methods:
        exit_with_error(f"--baseline {baseline!r} is not a method; the methods are: {'; '.join(methods)}")
    environments = align_study(study, baseline, args.final_steps, notes)
    scores = compute_normalized_scores(environments, baseline, args, notes)
    hypotheses: list[comparison.Hypothesis] = []
    aggregate = {method: comparison.estimate_aggregate(scores, method, baseline, hypotheses) for method in scores}
    summaries = [row for curves in environments for row in comparison.summarize_environment(curves, hypotheses)]
    # For a scalar such as a loss, higher is not better.
    is_return = bool(re.search(r"return|rew|score|success", args.tensorboard_tag or "return", re.IGNORECASE))
    comparison.assign_verdicts(hypotheses, args.holm, is_return, notes)
    return Results(methods, environments, summaries, scores, aggregate, len(hypotheses))


def create_tables(results: Results, score: ScoreName) -> tables.Tables:
    created = {}
    if results.aggregate:
        environment_count = len(next(iter(results.normalized_scores.values())))
        title = f"{SCORE_TITLES[score]}, aggregated over {environment_count} environments"
        created[title] = tables.create_aggregate_table(results.aggregate)
    return created | tables.create_environment_tables(results.summaries)


def create_figures(results: Results, args: Args) -> dict[str, Figure]:
    environments = results.environments
    styles = figures.create_styles(results.methods)
    y_label = args.tensorboard_tag or "Return"
    created = {"by_steps": figures.draw_curves(environments, styles, y_label, args.smooth, by_time=False)}
    if timed := [curves for curves in environments if any(np.isfinite(x).any() for x in curves.seconds.values())]:
        created["by_time"] = figures.draw_curves(timed, styles, y_label, args.smooth, by_time=True)
    finite_methods = [method for method, estimate in results.aggregate.items() if np.isfinite(estimate.mean)]
    if finite_methods:
        scores = {method: results.normalized_scores[method] for method in finite_methods}
        created["profile"] = figures.draw_profiles(scores, styles, args.score)
    for parameter, grid in figures.find_grids(results.methods).items():
        created[f"grid_{parameter}"] = figures.draw_grid(environments, parameter, grid, args.score)
    return created


def create_curves_frame(study: Study) -> pd.DataFrame:
    """Ordered by method, as a CSV's first method is the baseline."""
    rows = [
        (method, run.env_id, run.seed, run.steps.astype(int), run.returns, run.seconds)
        for method in list_methods(study)
        for methods in study.values()
        for run in methods.get(method, [])
    ]
    frame = pd.DataFrame(rows, columns=["method", "env_id", "seed", "step", "return_mean", "seconds"])
    return frame.explode(["step", "return_mean", "seconds"]).infer_objects().reset_index(drop=True)


def format_definitions(results: Results, args: Args) -> list[str]:
    fields = {
        "final_window": f"{args.final_steps:,.0f} steps" if args.final_steps else "tenth of the steps",
        "test_count": results.test_count,
        "criterion": "Holm p" if args.holm else "the uncorrected p",
    }
    paragraphs = [f"Values: {args.tensorboard_tag}."] if args.tensorboard_tag else []
    paragraphs += [AGGREGATE_DEFINITION] if results.aggregate else []
    return paragraphs + [paragraph.format(**fields) for paragraph in DEFINITIONS]


def write_report(directory: Path, texts: dict[str, str], drawn: dict[str, Figure], inputs: list[Path]) -> None:
    input_paths = {path.resolve() for path in inputs}
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            if (directory / name).resolve() in input_paths:
                print(f"{directory / name} is an input, so it is not overwritten.")
            else:
                (directory / name).write_text(text, encoding="utf-8")
        for name, figure in drawn.items():
            figures.save_figure(figure, directory, name)
    except OSError as error:
        exit_with_error(f"cannot write the report ({error}); choose another --out")


def print_output(text: str) -> None:
    """Discards text once stdout is a closed pipe, as in `report | head`, so that the files are still written."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main() -> None:
    args = tyro.cli(Args, description=__doc__)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # the locale may lack ± or ≥
    for flag, value in ("--smooth", args.smooth), ("--final-steps", args.final_steps):
        if value is not None and not value > 0:
            exit_with_error(f"{flag} must be above 0, not {value}")
    notes: list[str] = []
    study = load_study(args, notes)
    output_directory = args.out or next((path for path in args.paths if path.is_dir()), None)
    if output_directory is None:
        exit_with_error("--out, the output directory, is required when all paths are files")
    results = analyze_study(study, args, notes)
    report_tables = create_tables(results, args.score)
    print_output("\n".join([tables.format_text(report_tables).removesuffix("\n"), *notes]))

    drawn = create_figures(results, args)
    texts = {
        "report.md": tables.format_markdown(report_tables, format_definitions(results, args), notes, list(drawn)),
        "report.tex": tables.format_latex(report_tables),
        "report.csv": format_csv(tables.create_report_frame(results.summaries)),
        "curves.csv": format_csv(create_curves_frame(study)),
    }
    if results.aggregate:
        texts["aggregate.csv"] = format_csv(tables.create_aggregate_frame(results.aggregate))
    write_report(output_directory, texts, drawn, [*args.paths, *filter(None, [args.reference_scores])])
    report_path = output_directory / "report.md"
    print_output(f"Wrote {report_path}, which defines the columns, with the other formats and the figures.")
