"""Puts the scores of several environments on one scale."""

from pathlib import Path

import numpy as np
import pandas as pd

from replay_tools.csv_files import CsvFile
from replay_tools.curves import Curves, ScoreName
from replay_tools.errors import exit_with_error
from replay_tools.inference import TIE_DECIMALS

ScoreRanges = dict[str, tuple[float, float]]  # environment -> the scores that map to 0 and 1


def read_reference_scores(path: Path, env_ids: list[str]) -> ScoreRanges:
    file = CsvFile(path, ["env_id", "low", "high"])
    labels = file.get_labels("env_id")
    numbers = file.parse_numbers(["low", "high"])
    file.reject_rows(pd.Index(labels).duplicated(), "env_id", "a duplicate of an earlier row")
    for column, values in numbers.items():
        file.reject_rows(~np.isfinite(values), column, "which is not a finite number")
    file.reject_rows(numbers["high"] <= numbers["low"], "high", "but it must be above low")
    ranges = dict(zip(labels, zip(numbers["low"], numbers["high"], strict=True), strict=True))
    if missing := [env_id for env_id in env_ids if env_id not in ranges]:
        exit_with_error(f"--reference-scores {path} has no row for {', '.join(missing)}")
    return {env_id: ranges[env_id] for env_id in env_ids}


def find_score_ranges(environments: list[Curves], score: ScoreName) -> ScoreRanges:
    """From the lowest to the highest score of any run. If all are equal, the range is centered on them."""
    ranges = {}
    for curves in environments:
        scores = pd.Series(np.concatenate(list(curves.scores[score].values())))
        margin = 0.5 if np.isclose(scores.min(), scores.max(), rtol=10.0**-TIE_DECIMALS, atol=0) else 0
        ranges[curves.env_id] = scores.min() - margin, scores.max() + margin
    return ranges


def select_aggregate(environments: list[Curves], baseline: str, notes: list[str]) -> tuple[list[Curves], list[str]]:
    """Returns environments, and methods that have runs in all of them. Both are empty for one environment."""
    methods = list(dict.fromkeys(method for curves in environments for method in curves.returns))
    selected = [curves for curves in environments if len(curves.returns) == len(methods)]
    if len(selected) < 2:
        selected = [curves for curves in environments if baseline in curves.returns]
    if len(selected) < 2:
        return [], []
    complete = [method for method in methods if all(method in curves.returns for curves in selected)]
    excluded = [method for method in methods if method not in complete]
    excluded += sorted({curves.env_id for curves in environments} - {curves.env_id for curves in selected})
    if excluded:
        notes.append(f"Excluded from the aggregate, which needs each method in each environment: {'; '.join(excluded)}")
    return selected, complete


def normalize_scores(
    environments: list[Curves], method: str, score: ScoreName, ranges: ScoreRanges
) -> list[np.ndarray]:
    normalized = []
    for curves in environments:
        low, high = ranges[curves.env_id]
        normalized.append((curves.scores[score][method] - low) / (high - low))
    return normalized
