"""Intervals, tests and sample sizes. The unit is the seed, and each environment is a stratum."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import special, stats

ALPHA = 0.05
POWER = 0.8
MAX_SEED_COUNT = 1000
MAX_EXACT_PERMUTATIONS = 20_000  # per stratum; enough for 8 seeds per method
MAX_EXACT_SUMS = 2_000_000
TIE_DECIMALS = 11  # scores that agree to this many significant digits differ only by floating-point error
BATCH_SIZE = 1000  # resamples in memory at a time

Stratum = tuple[np.ndarray, np.ndarray]  # the scores of a method and of the baseline in one environment


def compute_half_width(samples: np.ndarray) -> np.ndarray:
    """Of Student's 95% interval for the mean over axis 0. It is NaN for one sample."""
    if len(samples) < 2:
        return samples[0] * np.nan
    return stats.t.isf(ALPHA / 2, len(samples) - 1) * samples.std(axis=0, ddof=1) / math.sqrt(len(samples))


def compute_difference_half_width(stratum: Stratum) -> float:
    """Of Welch's 95% interval. scipy.stats.ttest_ind warns or gives NaN for constant scores, as at a score ceiling."""
    counts = np.array([len(scores) for scores in stratum])
    if counts.min() < 2:
        return math.nan
    variances = np.array([scores.var(ddof=1) for scores in stratum]) / counts
    if not variances.any():
        return 0.0
    degrees_of_freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    return stats.t.isf(ALPHA / 2, degrees_of_freedom) * math.sqrt(variances.sum())


def compute_effect_size(stratum: Stratum) -> float:
    """Cohen's d, unsigned. It is NaN with one seed, and for equal constant scores."""
    scores, baseline = scale_scores(stratum)
    if min(len(scores), len(baseline)) < 2:
        return math.nan
    with np.errstate(divide="ignore", invalid="ignore"):
        difference = abs(subtract_means(scores, baseline)).round(TIE_DECIMALS)
        return difference / np.sqrt((scores.var(ddof=1) + baseline.var(ddof=1)) / 2)


def scale_scores(stratum: Stratum) -> Stratum:
    """Divides by a power of ten, so that TIE_DECIMALS counts significant digits."""
    magnitude = max(np.abs(scores).max() for scores in stratum)
    scale = 10.0 ** math.ceil(math.log10(magnitude or 1))
    return stratum[0] / scale, stratum[1] / scale


def subtract_means(scores: np.ndarray, baseline: np.ndarray, axis: int = -1) -> np.ndarray:
    return scores.mean(axis) - baseline.mean(axis)


def rank_scores(stratum: Stratum) -> Stratum:
    """Returns ranks / count, whose difference of means is P(score > baseline) + P(tie) / 2 - 0.5."""
    pooled = np.concatenate(scale_scores(stratum), axis=-1).round(TIE_DECIMALS)
    ranks = stats.rankdata(pooled, axis=-1) / pooled.shape[-1]
    count = stratum[0].shape[-1]
    return ranks[..., :count], ranks[..., count:]


def count_permutations(strata: Sequence[Stratum]) -> int:
    return math.prod(math.comb(len(scores) + len(baseline), len(scores)) for scores, baseline in strata)


def enumerate_p_value(strata: Sequence[Stratum]) -> float | None:
    """Convolves the strata's exact null distributions. Returns None if they are too large."""
    values = np.zeros(1)
    probabilities: np.ndarray = np.ones(1)
    for stratum in strata:
        count = count_permutations([stratum])
        if min(map(len, stratum)) < 2 or count > MAX_EXACT_PERMUTATIONS or count * len(values) > MAX_EXACT_SUMS:
            return None
        null = stats.permutation_test(stratum, subtract_means, n_resamples=np.inf).null_distribution
        sums = np.add.outer(values, null).ravel()
        _, first_indices, groups = np.unique(sums.round(TIE_DECIMALS), return_index=True, return_inverse=True)
        values = sums[first_indices]
        probabilities = np.bincount(groups, np.repeat(probabilities, count) / count)
    # SciPy's own tolerance for ties is relative to the statistic, which is too small near a score ceiling.
    excess = np.round(values - sum(subtract_means(*stratum) for stratum in strata), TIE_DECIMALS)
    return min(2 * probabilities[excess >= 0].sum(), 2 * probabilities[excess <= 0].sum(), 1)


def sample_p_value(strata: Sequence[Stratum], resample_count: int) -> float:
    rng = np.random.default_rng(0)
    pooled = [np.concatenate(stratum) for stratum in strata]
    # The statistic is linear in the pooled scores.
    weights = np.concatenate(
        [np.full(len(x), sign / len(x)) for pair in strata for x, sign in zip(pair, (1, -1), strict=True)]
    )

    def permute_within_strata(size: tuple[int, int]) -> np.ndarray:
        return np.hstack([rng.permuted(np.tile(scores, (size[0], 1)), axis=1) for scores in pooled])

    def compute_statistic(scores: np.ndarray, axis: int) -> np.ndarray:
        return np.round(scores @ weights, TIE_DECIMALS)

    return stats.monte_carlo_test(
        np.concatenate(pooled), permute_within_strata, compute_statistic, n_resamples=resample_count, batch=BATCH_SIZE
    ).pvalue


def compute_p_value(strata: Sequence[Stratum], test_count: int = 1) -> float:
    """Two-sided permutation test of the sum of the strata's differences of means. Scores must be at most 1 in size."""
    if len(strata) == 1 and min(map(len, strata[0])) < 2:
        return math.nan
    if exact_p_value := enumerate_p_value(strata):
        return exact_p_value
    p_value = sample_p_value(strata, 4999)
    if p_value < 2 * ALPHA:  # it may decide a verdict, so resolve it well below ALPHA / test_count
        p_value = sample_p_value(strata, max(50_000, 100 * test_count) - 1)
    return max(p_value, 2 / count_permutations(strata))


def adjust_holm(p_values: np.ndarray) -> np.ndarray:
    """Holm's step-down correction. A NaN counts as a test that cannot reject, and stays NaN."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(p_values), 0, -1))
    return np.minimum(adjusted, 1)


def estimate_seed_count(effect_size: float, alpha: float, stratum_count: int = 1) -> float:
    """Returns the seeds per method and environment that detect effect_size at level alpha with probability POWER."""
    if math.isnan(effect_size):
        return math.nan
    counts = np.arange(2, MAX_SEED_COUNT + 1)
    degrees_of_freedom = stratum_count * (2 * counts - 2)
    quantiles = stats.t.isf(alpha / 2, degrees_of_freedom) + stats.t.ppf(POWER, degrees_of_freedom)
    has_power = effect_size * np.sqrt(stratum_count * counts / 2) >= quantiles
    can_reject = 2 * special.comb(2 * counts, counts) ** -stratum_count < alpha  # the smallest possible p-value
    return min(counts[has_power & can_reject], default=math.inf)


def compute_iqm(*scores: np.ndarray, axis: int = -1) -> np.ndarray:
    """The interquartile mean over environments, each of equal weight. For equal seed counts it is stats.trim_mean."""
    pooled = np.concatenate(scores, axis=-1)
    weights = np.concatenate([np.full(x.shape[-1], 1 / x.shape[-1] / len(scores)) for x in scores])
    order = np.argsort(pooled, axis=-1)
    trimmed_fraction = len(weights) // 4 / len(weights)
    cumulative = np.cumsum(weights[order], axis=-1).clip(trimmed_fraction, 1 - trimmed_fraction)
    kept_weights = np.diff(cumulative, prepend=trimmed_fraction, axis=-1)
    return np.average(np.take_along_axis(pooled, order, axis=-1), weights=kept_weights, axis=-1)


def compute_improvement_probability(*scores: np.ndarray, axis: int = -1) -> np.ndarray:
    """The mean over environments of P(score > baseline) + P(tie) / 2. The arguments alternate: method, baseline."""
    strata = zip(scores[::2], scores[1::2], strict=True)
    return 0.5 + np.mean([subtract_means(*rank_scores(stratum)) for stratum in strata], axis=0)


def bootstrap_interval(statistic: Callable[..., np.ndarray], samples: Sequence[np.ndarray]) -> tuple:
    """The 95% percentile interval. SciPy resamples each sample separately, which stratifies by environment."""
    if min(map(len, samples)) < 2:
        unknown = statistic(*samples, axis=-1) * np.nan
        return unknown, unknown
    result = stats.bootstrap(samples, statistic, n_resamples=2000, batch=BATCH_SIZE, method="percentile", rng=0)
    return result.confidence_interval
