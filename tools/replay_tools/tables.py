"""Formats a report's tables as text, Markdown, LaTeX and CSV."""

import dataclasses
import itertools
import math
import re

import pandas as pd

from replay_tools.comparison import Estimate, Summary
from replay_tools.curves import SCORE_TITLES, ScoreName
from replay_tools.inference import MAX_SEED_COUNT, TIE_DECIMALS

Tables = dict[str, pd.DataFrame]  # title -> cells as text

TEXT_COLUMNS = "Environment", "Method", "Verdict"
# What pandas' LaTeX escaping omits. The braces keep [ and * from joining a preceding \\, and -- from becoming a dash.
LATEX_REPLACEMENTS = {
    r"<": r"\\textless{}",
    r">": r"\\textgreater{}",
    r"\|": r"\\textbar{}",
    r"^(?=[\[*])|(?<=-)(?=-)": "{}",
    r"(^|(?<=[\[ ]))-(?=\d)": "$-$",
    r"±": r"$\\pm$",
    r"≥": r"$\\geq$",
}


def count_decimals(estimates: list[Estimate]) -> int:
    """Enough for three digits of the scores, and two of each difference or of its uncertainty if that is larger."""
    frame = pd.DataFrame(estimates)
    magnitude = frame["mean"].abs().max()
    differences = pd.concat([frame["difference"].abs(), frame["difference_high"] - frame["difference"]], axis=1)
    scales = [magnitude / 10, (frame["high"] - frame["mean"]).max(), *differences.max(axis=1)]
    scale = min((scale for scale in scales if scale > magnitude * 10.0**-TIE_DECIMALS), default=1)
    return max(0, 1 - math.floor(math.log10(scale)))


def format_number(value: float, decimals: int = 0, sign: str = "") -> str:
    return "-" if math.isnan(value) else f"{value:{sign}z,.{decimals}f}"


def format_interval(value: float, low: float, high: float, decimals: int, sign: str = "") -> str:
    text = format_number(value, decimals, sign)
    return text if math.isnan(low) else f"{text} [{format_number(low, decimals)}, {format_number(high, decimals)}]"


def format_p_value(p_value: float) -> str:
    return "<0.001" if p_value < 0.001 else format_number(p_value, 3)


def format_estimate(estimate: Estimate, titles: tuple[str, str], decimals: int, sign: str) -> dict[str, str]:
    difference = estimate.difference, estimate.difference_low, estimate.difference_high
    seeds_needed = estimate.seeds_needed
    return {
        titles[0]: format_interval(estimate.mean, estimate.low, estimate.high, decimals),
        titles[1]: format_interval(*difference, decimals, sign),
        "p": format_p_value(estimate.p),
        "Holm p": format_p_value(estimate.p_holm),
        "Verdict": estimate.verdict,
        "Seeds needed": f">{MAX_SEED_COUNT:,}" if math.isinf(seeds_needed) else format_number(seeds_needed),
    }


def format_curve_shape(summary: Summary, decimals: int) -> dict[str, str]:
    steps = format_number(summary.steps_to_target)
    has_spread = summary.seeds > 1  # one seed's standard deviation of 0 would read as perfect agreement
    if summary.never_reached:
        steps = f"≥ {steps} ({summary.never_reached} never)"
    elif has_spread and not math.isnan(summary.steps_std):
        steps += f" ± {format_number(summary.steps_std)}"
    return {
        "Peak": format_number(summary.peak, decimals),
        "Mean std": format_number(summary.mean_std, decimals) if has_spread else "-",
        "Steps to baseline": steps,
    }


def create_aggregate_table(aggregate: dict[str, Estimate]) -> pd.DataFrame:
    titles = "IQM", "P(improvement)"
    decimals = max(2, count_decimals([Estimate(row.mean, row.low, row.high) for row in aggregate.values()]))
    return pd.DataFrame(
        {"Method": method} | format_estimate(row, titles, decimals, "") for method, row in aggregate.items()
    )


def create_environment_tables(summaries: list[Summary]) -> Tables:
    rows: dict[str, list[dict[str, str]]] = {title: [] for title in (*SCORE_TITLES.values(), "Curve shape")}
    for env_id, group in itertools.groupby(summaries, lambda summary: summary.env_id):
        methods = list(group)
        decimals = {name: count_decimals([summary.estimates[name] for summary in methods]) for name in SCORE_TITLES}
        for summary in methods:
            identity = {"Environment": env_id, "Method": summary.method, "Seeds": str(summary.seeds)}
            for name, title in SCORE_TITLES.items():
                cells = format_estimate(summary.estimates[name], (title, "Difference"), decimals[name], "+")
                rows[title].append(identity | cells)
            rows["Curve shape"].append(identity | format_curve_shape(summary, decimals["final"]))
    return {title: pd.DataFrame(table) for title, table in rows.items()}


def render_table(table: pd.DataFrame, table_format: str) -> str:
    alignment = ["left" if column in TEXT_COLUMNS else "right" for column in table]
    return table.to_markdown(index=False, tablefmt=table_format, disable_numparse=True, colalign=alignment)


def format_text(tables: Tables) -> str:
    return "".join(f"{title}\n{render_table(table, 'simple')}\n\n" for title, table in tables.items())


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_|<>&$~#]|\](?=\())", r"\\\1", " ".join(text.split()))


def format_markdown(tables: Tables, paragraphs: list[str], notes: list[str], figure_names: list[str]) -> str:
    blocks = ["# Report"]
    for title, table in tables.items():
        blocks += [f"## {title}", render_table(table.map(escape_markdown), "pipe")]
    if notes:
        blocks += ["## Notes", "\n".join(f"- {escape_markdown(note)}" for note in notes)]
    blocks += ["## Figures", *(f"![{name}]({name}.png)" for name in figure_names)]
    blocks += ["## Definitions", *map(escape_markdown, paragraphs)]
    return "\n\n".join(blocks) + "\n"


def finish_latex_cell(escaped: str) -> str:
    for pattern, replacement in LATEX_REPLACEMENTS.items():
        escaped = re.sub(pattern, replacement, escaped)
    return " ".join(escaped.split())


def format_latex(tables: Tables) -> str:
    blocks = [r"% Needs \usepackage{booktabs}"]
    for title, table in tables.items():
        styler = table.style.hide(axis="index").format(finish_latex_cell, escape="latex")
        alignment = "".join("l" if column in TEXT_COLUMNS else "r" for column in table)
        with pd.option_context("styler.render.max_elements", table.size + 1):
            blocks.append(f"% {title}\n{styler.to_latex(column_format=alignment, hrules=True)}")
    return "\n".join(blocks)


def create_report_frame(summaries: list[Summary]) -> pd.DataFrame:
    """The unrounded values. Users' programs may read the first 18 columns by position."""
    frame = pd.DataFrame(map(vars, summaries)).drop(columns="estimates")
    fields = [field.name for field in dataclasses.fields(Estimate)]
    name: ScoreName
    for field_group in fields[:5], fields[5:]:
        for name, field in itertools.product(SCORE_TITLES, field_group):
            frame[f"{name}_{field}"] = [getattr(summary.estimates[name], field) for summary in summaries]
    return frame


def create_aggregate_frame(aggregate: dict[str, Estimate]) -> pd.DataFrame:
    frame = pd.DataFrame({"method": method} | vars(estimate) for method, estimate in aggregate.items())
    frame = frame.rename(columns={"mean": "iqm", "low": "iqm_low", "high": "iqm_high"})
    return frame.rename(columns=lambda column: column.replace("difference", "improvement_probability"))
