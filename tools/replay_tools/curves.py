"""Aligns the learning curves of one environment on common steps, and reduces each to scores."""

import dataclasses
import functools
from typing import Literal

import numpy as np
from scipy.ndimage import convolve1d

from replay_tools.runs import Run

ScoreName = Literal["final", "area"]
SCORE_TITLES: dict[ScoreName, str] = {"final": "Final score", "area": "Area"}


@dataclasses.dataclass
class Curves:
    env_id: str
    baseline: str
    steps: np.ndarray  # (T,)
    returns: dict[str, np.ndarray]  # method -> (seeds, T); NaN where a run has no finite value
    seconds: dict[str, np.ndarray]  # method -> (seeds, T)
    scores: dict[ScoreName, dict[str, np.ndarray]]  # score -> method -> (seeds,); NaN if the run's curve has a NaN

    @property
    def smoothing_window(self) -> int:
        """An odd number of evaluations, about a twentieth of the curve."""
        return 1 if len(self.steps) < 10 else 2 * max(len(self.steps) // 40, 1) + 1


def smooth_curves(returns: np.ndarray, window: int) -> np.ndarray:
    return convolve1d(returns, np.full(window, 1 / window), axis=-1, mode="nearest")


def find_common_steps(runs: list[Run]) -> np.ndarray:
    """Returns steps at which the sparsest run has data, within every run's range. There may be none."""
    first = max(run.steps[0] for run in runs)
    last = min(run.steps[-1] for run in runs)
    sparsest = min((run.steps[(run.steps >= first) & (run.steps <= last)] for run in runs), key=len)
    shared = functools.reduce(np.intersect1d, (run.steps for run in runs))
    # Interpolation lowers a concave curve, so avoid it unless the runs share too few steps to describe the curves.
    return shared if len(shared) >= max(2, len(sparsest) / 5) else sparsest


def select_overlapping_methods(methods: dict[str, list[Run]], baseline: str) -> dict[str, list[Run]]:
    if len(find_common_steps([run for runs in methods.values() for run in runs])):
        return methods
    selected: dict[str, list[Run]] = {}
    for method in dict.fromkeys([baseline, *methods]):
        candidates = selected | {method: methods[method]}
        if len(find_common_steps([run for runs in candidates.values() for run in runs])):
            selected = candidates
    return selected


def interpolate_returns(method: str, run: Run, steps: np.ndarray, notes: list[str]) -> np.ndarray:
    is_finite = np.isfinite(run.returns)
    returns = np.interp(steps, run.steps, np.where(is_finite, run.returns, np.nan))
    index = is_finite.argmin()
    if not is_finite[index] and (run.steps[index] <= steps[-1] or np.isnan(returns).any()):
        returns[min(np.searchsorted(steps, run.steps[index]), len(steps) - 1)] = np.nan  # even between common steps
        notes.append(
            f"No verdict for {method} on {run.env_id}: seed {run.seed} has the value {run.returns[index]} "
            f"at step {run.steps[index]:,.0f} in {run.source}"
        )
    return returns


def compute_scores(steps: np.ndarray, returns: np.ndarray, final_steps: float | None) -> dict[ScoreName, np.ndarray]:
    area = np.trapezoid(returns, steps) / np.ptp(steps) if len(steps) > 1 else returns[:, 0]
    is_final = steps > steps[-1] - (final_steps or steps[-1] / 10)
    is_final[-1] = True
    return {"final": np.where(np.isnan(area), np.nan, returns[:, is_final].mean(axis=1)), "area": area}


def describe_alignment(env_id: str, runs: list[Run], steps: np.ndarray) -> list[str]:
    notes = []
    if any(run.steps[0] < steps[0] or run.steps[-1] > steps[-1] for run in runs):
        shortest = min(runs, key=lambda run: run.steps[-1])
        notes.append(
            f"The runs on {env_id} cover different steps, and are compared from {steps[0]:,.0f} to {steps[-1]:,.0f}. "
            f"The shortest is seed {shortest.seed} of {shortest.name} in {shortest.source}"
        )
    if not all(np.isin(steps, run.steps).all() for run in runs):
        notes.append(f"The runs on {env_id} are interpolated at the {len(steps):,} steps of the sparsest.")
    return notes


def align_curves(
    env_id: str, methods: dict[str, list[Run]], baseline: str, final_steps: float | None, notes: list[str]
) -> Curves:
    overlapping = select_overlapping_methods(methods, baseline)
    steps = np.zeros(1)
    if overlapping:
        all_runs = [run for runs in overlapping.values() for run in runs]
        steps = find_common_steps(all_runs)
        notes += describe_alignment(env_id, all_runs, steps)
    curves = Curves(env_id, baseline, steps, {}, {}, {name: {} for name in SCORE_TITLES})
    for method, runs in methods.items():
        if method in overlapping:
            curves.returns[method] = np.array([interpolate_returns(method, run, steps, notes) for run in runs])
            curves.seconds[method] = np.array([np.interp(steps, run.steps, run.seconds) for run in runs])
        else:
            curves.returns[method] = np.full((len(runs), len(steps)), np.nan)
            curves.seconds[method] = curves.returns[method]
            ranges = ", ".join(dict.fromkeys(f"{run.steps[0]:,.0f} to {run.steps[-1]:,.0f}" for run in runs))
            notes.append(
                f"No verdict for {method} on {env_id}: the step ranges do not overlap at any evaluation. "
                f"Its runs cover {ranges}."
            )
        for name, scores in compute_scores(steps, curves.returns[method], final_steps).items():
            curves.scores[name][method] = scores
    return curves
