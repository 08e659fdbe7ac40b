"""Compares each method with the baseline, in each environment and across them."""

import dataclasses
import math

import numpy as np

from replay_tools import inference
from replay_tools.curves import SCORE_TITLES, Curves, ScoreName, smooth_curves
from replay_tools.inference import ALPHA, Stratum

TOO_FEW_SEEDS = "too few seeds"


@dataclasses.dataclass
class Estimate:
    """One method's score, and its comparison with the baseline. Unknown values are NaN."""

    mean: float = math.nan  # in the aggregate, the interquartile mean
    low: float = math.nan
    high: float = math.nan
    p: float = math.nan
    verdict: str = "no verdict"
    p_holm: float = math.nan
    difference: float = math.nan  # in the aggregate, the probability of improvement
    difference_low: float = math.nan
    difference_high: float = math.nan
    seeds_needed: float = math.nan


@dataclasses.dataclass
class Hypothesis:
    """A comparison that awaits its verdict, which depends on all the others."""

    estimate: Estimate
    strata: list[Stratum]
    effect_size: float


@dataclasses.dataclass
class Summary:
    """One method in one environment."""

    env_id: str
    method: str
    seeds: int
    peak: float  # of the mean curve
    mean_std: float  # over seeds, averaged over the curve
    steps_to_target: float  # a seed that never reaches it counts with the last step, which makes this a lower bound
    steps_std: float
    never_reached: int
    estimates: dict[ScoreName, Estimate]


def estimate_score(scores: dict[str, np.ndarray], method: str, baseline: str, hypotheses: list[Hypothesis]) -> Estimate:
    mean = scores[method].mean()
    half_width = float(inference.compute_half_width(scores[method]))
    estimate = Estimate(mean, mean - half_width, mean + half_width)
    stratum = scores[method], scores[baseline]
    if method == baseline:
        estimate.verdict = "baseline"
    elif np.isfinite(np.concatenate(stratum)).all():
        half_width = inference.compute_difference_half_width(stratum)
        estimate.difference = mean - scores[baseline].mean()
        estimate.difference_low = estimate.difference - half_width
        estimate.difference_high = estimate.difference + half_width
        hypotheses.append(
            Hypothesis(estimate, [inference.scale_scores(stratum)], inference.compute_effect_size(stratum))
        )
    return estimate


def summarize_environment(curves: Curves, hypotheses: list[Hypothesis]) -> list[Summary]:
    target = curves.scores["final"][curves.baseline].mean()
    summaries = []
    for method, returns in curves.returns.items():
        smoothed = smooth_curves(returns, curves.smoothing_window)  # or one lucky evaluation would reach the target
        reached = (smoothed >= target) | np.isclose(smoothed, target, rtol=1e-12, atol=0)
        never_reached = ~reached.any(axis=1)
        first_steps = np.where(never_reached, curves.steps[-1], curves.steps[reached.argmax(axis=1)])
        if np.isnan(target) or np.isnan(returns).any():
            first_steps[:] = np.nan
            never_reached[:] = False
        summary = Summary(
            env_id=curves.env_id,
            method=method,
            seeds=len(returns),
            peak=returns.mean(axis=0).max(),
            mean_std=returns.std(axis=0).mean(),
            steps_to_target=first_steps.mean(),
            steps_std=first_steps.std(),
            never_reached=int(never_reached.sum()),
            estimates={
                name: estimate_score(curves.scores[name], method, curves.baseline, hypotheses) for name in SCORE_TITLES
            },
        )
        summaries.append(summary)
    return summaries


def estimate_aggregate(
    scores: dict[str, list[np.ndarray]], method: str, baseline: str, hypotheses: list[Hypothesis]
) -> Estimate:
    """scores maps each method to its normalized scores in each environment (Agarwal et al., arXiv 2108.13264)."""
    estimate = Estimate(verdict="baseline") if method == baseline else Estimate()
    if np.isnan(np.concatenate(scores[method])).any():
        return estimate
    estimate.mean = float(inference.compute_iqm(*scores[method]))
    estimate.low, estimate.high = inference.bootstrap_interval(inference.compute_iqm, scores[method])
    if method != baseline and np.isfinite(np.concatenate(scores[baseline])).all():
        strata = list(zip(scores[method], scores[baseline], strict=True))
        samples = [sample for stratum in strata for sample in stratum]
        statistic = inference.compute_improvement_probability
        estimate.difference = float(statistic(*samples))
        estimate.difference_low, estimate.difference_high = inference.bootstrap_interval(statistic, samples)
        effect_size = math.sqrt(12) * abs(estimate.difference - 0.5)  # ranks / count have variance 1 / 12
        hypotheses.append(Hypothesis(estimate, [inference.rank_scores(stratum) for stratum in strata], effect_size))
    return estimate


def assign_verdicts(hypotheses: list[Hypothesis], holm: bool, is_return: bool, notes: list[str]) -> None:
    """All hypotheses form one family, so the probability of any false verdict in a report is at most ALPHA."""
    p_values = np.array([inference.compute_p_value(hypothesis.strata, len(hypotheses)) for hypothesis in hypotheses])
    holm_p_values = inference.adjust_holm(p_values)
    is_significant = (holm_p_values if holm else p_values) < ALPHA
    threshold = ALPHA / max((~is_significant).sum(), 1) if holm else ALPHA  # for the next rejection
    positive, negative = ("better", "worse") if is_return else ("higher", "lower")
    for index, hypothesis in enumerate(hypotheses):
        estimate = hypothesis.estimate
        strata = hypothesis.strata
        estimate.p = p_values[index]
        estimate.p_holm = holm_p_values[index]
        if is_significant[index]:
            is_positive = sum(inference.subtract_means(*stratum) for stratum in strata) > 0
            estimate.verdict = positive if is_positive else negative
            continue
        can_reject = not math.isnan(estimate.p) and 2 / inference.count_permutations(strata) < threshold
        estimate.verdict = "not distinguishable" if can_reject else TOO_FEW_SEEDS
        seed_count = min(len(scores) for stratum in strata for scores in stratum)
        seeds_needed = inference.estimate_seed_count(hypothesis.effect_size, threshold, len(strata))
        estimate.seeds_needed = np.maximum(seeds_needed, seed_count + 1)
    if any(hypothesis.estimate.verdict == TOO_FEW_SEEDS for hypothesis in hypotheses):
        notes.append(
            f"Too few seeds: a verdict needs p < {threshold:.2g} in this report, which no result in one environment "
            f"can reach with fewer than {inference.estimate_seed_count(math.inf, threshold)} seeds per method."
        )
