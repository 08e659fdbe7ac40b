"""Draws a report's figures: learning curves, performance profiles, and scores against a grid's values."""

import itertools
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from replay_tools.curves import SCORE_TITLES, Curves, ScoreName, smooth_curves
from replay_tools.inference import bootstrap_interval, compute_half_width

# Okabe and Ito's palette suits color-blind readers; line styles and markers distinguish the lines in grayscale.
COLORS = "#000000", "#E69F00", "#0072B2", "#009E73", "#CC79A7", "#D55E00", "#56B4E9"
LINE_STYLES = "-", "--", "-.", ":"
MARKERS = "os^DvP*X<"
RC_PARAMS: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a label is a dollar sign
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.alpha": 0.25,
    "lines.linewidth": 1.4,
    "lines.markersize": 4,
}
ASSIGNMENT = re.compile(r"(?<![\w-])-*(?P<name>\w[\w-]*)=(?P<value>[^\s,()]+)(?=$|[,)]| \S+=)")

Styles = dict[str, dict[str, Any]]  # label -> keyword arguments for Axes.plot
Grid = dict[str, dict[str, str]]  # series label -> value -> method


def create_styles(labels: list[str]) -> Styles:
    cycles = zip(labels, *map(itertools.cycle, (COLORS, LINE_STYLES, MARKERS)), strict=False)
    return {label: {"color": color, "linestyle": line, "marker": marker} for label, color, line, marker in cycles}


def create_panels(titles: list[str], x_label: str, y_label: str) -> tuple[Figure, list[Axes]]:
    row_count = math.ceil(len(titles) / max(3, math.isqrt(len(titles))))
    column_count = math.ceil(len(titles) / row_count)
    figure = Figure(figsize=(max(3.6 * column_count, 5.5), 3 * row_count), layout="constrained")
    panels = []
    for index, title in enumerate(titles):
        axes = figure.add_subplot(row_count, column_count, index + 1, title=title)
        axes.set_xlabel(x_label if index >= len(titles) - column_count else "")
        axes.set_ylabel(y_label if index % column_count == 0 else "")
        panels.append(axes)
    return figure, panels


def add_legend(figure: Figure, handles: dict[str, Any], title: str) -> None:
    """One legend below all panels. The figure grows to hold it."""
    entry_width = 0.65 + 0.08 * max(map(len, handles), default=0)  # inches
    figure.set_figwidth(max(figure.get_figwidth(), entry_width))
    row_count = max(1, math.ceil(len(handles) / int(figure.get_figwidth() / entry_width)))
    figure.set_figheight(figure.get_figheight() + 0.35 + 0.22 * row_count)
    column_count = max(1, math.ceil(len(handles) / row_count))
    options: dict[str, Any] = {"loc": "outside lower center", "frameon": False, "title_fontsize": "small"}
    figure.legend(handles.values(), handles, ncols=column_count, title=title, **options)


def draw_band(axes: Axes, x: np.ndarray, y: np.ndarray, band: tuple, style: dict[str, Any], phase: float) -> Any:
    """phase, in [0, 1), staggers the markers of different lines."""
    interval = max(len(x) // 8, 1)
    axes.fill_between(x, *band, color=style["color"], alpha=0.13, linewidth=0)
    return axes.plot(x, y, markevery=(int(phase * interval), interval), **style)[0]


def find_y_limits(means: np.ndarray, half_widths: np.ndarray) -> tuple[float, float] | None:
    """For (methods, T) curves. An initial transient that would flatten the rest is cut, and so are very wide bands."""
    if not np.isfinite(means).any():
        return None
    start = means.shape[1] // 10
    late_means = pd.Series(means[:, start:].ravel())
    gaps = pd.DataFrame(means).max() - pd.DataFrame(means).min()
    differs_early = gaps[:start].sum() > gaps.sum() / 3
    if differs_early or not late_means.max() - late_means.min() < 0.6 * (np.nanmax(means) - np.nanmin(means)):
        start = 0
    means = means[:, start:]
    half_widths = np.nan_to_num(half_widths[:, start:])
    span = np.nanmax(means) - np.nanmin(means)
    low = max(np.nanmin(means - half_widths), np.nanmin(means) - 0.15 * span)
    high = min(np.nanmax(means + half_widths), np.nanmax(means) + 0.15 * span)
    is_constant = np.isclose(low, high, rtol=1e-9, atol=0)
    return None if is_constant else (low - 0.04 * span, high + 0.04 * span)


@matplotlib.rc_context(RC_PARAMS)
def draw_curves(environments: list[Curves], styles: Styles, y_label: str, smooth: int | None, by_time: bool) -> Figure:
    x_label = "Wall time (minutes)" if by_time else "Environment steps"
    figure, panels = create_panels([curves.env_id for curves in environments], x_label, y_label)
    windows = [smooth or curves.smoothing_window for curves in environments]
    handles = {}
    for axes, curves, window in zip(panels, environments, windows, strict=True):
        smoothed = [smooth_curves(returns, window) for returns in curves.returns.values()]
        means = np.array([returns.mean(axis=0) for returns in smoothed])
        half_widths = np.array([compute_half_width(returns) for returns in smoothed])
        for index, method in enumerate(curves.returns):
            x = curves.seconds[method].mean(axis=0) / 60 if by_time else curves.steps
            if np.isfinite(x + means[index]).any():
                band = means[index] - half_widths[index], means[index] + half_widths[index]
                handles[method] = draw_band(axes, x, means[index], band, styles[method], index / len(means))
        axes.set_ylim(find_y_limits(means, half_widths))
        axes.margins(x=0.02)
        if not by_time:
            axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    has_bands = any(len(returns) > 1 for curves in environments for returns in curves.returns.values())
    title = "Mean and 95% confidence band over seeds" if has_bands else "One seed"
    if max(windows) > 1:
        title += f"; moving average of {' to '.join(map(str, sorted({min(windows), max(windows)})))} points"
    add_legend(figure, {method: handles[method] for method in styles if method in handles}, title)
    return figure


@matplotlib.rc_context(RC_PARAMS)
def draw_profiles(scores: dict[str, list[np.ndarray]], styles: Styles, score: ScoreName) -> Figure:
    """The run-score distribution of Agarwal et al., with pointwise stratified bootstrap bands."""
    x_label = f"Normalized {SCORE_TITLES[score].lower()} τ"
    figure, (axes,) = create_panels(["Performance profile"], x_label, "Fraction of runs with score > τ")
    pooled = np.concatenate([sample for samples in scores.values() for sample in samples])
    margin = 0.02 * (np.ptp(pooled) or 1)
    thresholds = np.linspace(pooled.min() - margin, pooled.max() + margin, 161)

    def compute_profile(*samples: np.ndarray, axis: int = -1) -> np.ndarray:
        return np.mean([np.less.outer(thresholds, sample).mean(axis=-1) for sample in samples], axis=0)

    handles = {}
    for index, (method, samples) in enumerate(scores.items()):
        band = bootstrap_interval(compute_profile, samples)
        profile = compute_profile(*samples)
        handles[method] = draw_band(axes, thresholds, profile, band, styles[method], index / len(scores))
    axes.margins(x=0, y=0.02)
    add_legend(figure, handles, "With 95% stratified bootstrap bands")
    return figure


def find_grids(methods: list[str]) -> dict[str, Grid]:
    """Finds, for each parameter, the methods whose labels differ only in its name=value."""
    grids: dict[str, Grid] = defaultdict(lambda: defaultdict(dict))
    for method in methods:
        for match in ASSIGNMENT.finditer(method):
            remainder = method[: match.start()] + method[match.end() :]
            series = " ".join(re.sub(r"\(\)|(?<=\(), |, (?=[,)])", "", remainder).split())
            grids[match["name"]][series or match["name"]][match["value"]] = method
    grids.pop("script", None)  # a hash
    return {name: grid for name, grid in grids.items() if any(len(series) > 1 for series in grid.values())}


@matplotlib.rc_context(RC_PARAMS)
def draw_grid(environments: list[Curves], parameter: str, grid: Grid, score: ScoreName) -> Figure:
    """A baseline outside the grid is a horizontal line."""
    figure, panels = create_panels([curves.env_id for curves in environments], parameter, SCORE_TITLES[score])
    values = list(dict.fromkeys(value for series in grid.values() for value in series))
    positions = pd.to_numeric(pd.Series(values, index=values), errors="coerce")
    is_numeric = np.isfinite(positions).all()
    if not is_numeric:
        positions = pd.Series(range(len(values)), index=values)
    grid_methods = {method for series in grid.values() for method in series.values()}
    styles = create_styles(["", *grid])  # the first style is the baseline's
    handles: dict[str, Any] = {}
    for axes, curves in zip(panels, environments, strict=True):
        scores = curves.scores[score]
        if curves.baseline not in grid_methods:
            mean = scores[curves.baseline].mean()
            half_width = compute_half_width(scores[curves.baseline])
            handles[curves.baseline] = axes.axhline(mean, color=COLORS[0])
            axes.axhspan(mean - half_width, mean + half_width, color=COLORS[0], alpha=0.1, linewidth=0)
        for label, series in grid.items():
            points = {positions[value]: scores[method] for value, method in series.items() if method in scores}
            x = sorted(points)
            means = [points[position].mean() for position in x]
            half_widths = [compute_half_width(points[position]) for position in x]
            style: dict[str, Any] = styles[label] | ({} if is_numeric else {"linestyle": ""})
            handles[label] = axes.errorbar(x, means, half_widths, capsize=3, **style)
        if is_numeric and 0 < 10 * positions.min() <= positions.max():
            axes.set_xscale("log")
        axes.set_xticks(positions, values)
        axes.minorticks_off()
    add_legend(figure, handles, "Mean and 95% confidence interval over seeds")
    return figure


@matplotlib.rc_context(RC_PARAMS)
def save_figure(figure: Figure, directory: Path, name: str) -> None:
    for suffix in "png", "pdf":
        figure.savefig(directory / f"{name}.{suffix}", dpi=150)
        figure.set_layout_engine(None)  # the layout takes longer than the drawing, so reuse it
