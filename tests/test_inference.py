"""The report's statistics: worked numbers, naive references, and error rates in simulated studies."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest
from report_helpers import analyze, get_verdicts, write_scores
from scipy import stats

from replay_tools import inference, report
from replay_tools.runs import Run

BASELINE = [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("scores", "baseline", "p_value", "verdict"),
    [
        ([6, 7, 8, 9, 10], BASELINE, 2 / 252, "better"),  # the most extreme of 252 splits, on either side
        (BASELINE, [6, 7, 8, 9, 10], 2 / 252, "worse"),
        ([4.5, 6, 7, 8, 9], BASELINE, 4 / 252, "better"),
        ([2.5, 6, 7, 8, 9], BASELINE, 10 / 252, "not distinguishable"),  # Holm's correction doubles it
        ([1000] * 5, [1000] * 5, 1, "not distinguishable"),
        ([1000, 1000, 1000, 1000, 999.8], [999.9, 999.7, 999.8, 999.5, 999.9], 16 / 252, "not distinguishable"),
        ([6e-12, 7e-12, 8e-12, 9e-12, 1e-11], [1e-12, 2e-12, 3e-12, 4e-12, 5e-12], 2 / 252, "better"),
        ([5, 6, 7, 8], [1, 2, 3, 4], 2 / 70, "too few seeds"),
        ([9], [1], np.nan, "too few seeds"),
    ],
)
def test_verdicts(scores, baseline, p_value, verdict):
    results, notes = analyze(write_scores({"Task": {"base": baseline, "new": scores}}))
    estimate = results.summaries[1].estimates["final"]
    assert estimate.p == pytest.approx(p_value, nan_ok=True)
    assert estimate.p_holm == pytest.approx(np.minimum(2 * p_value, 1), nan_ok=True)
    assert estimate.verdict == verdict
    assert ("fewer than 5 seeds per method" in notes) == (verdict == "too few seeds")


@pytest.mark.parametrize("ceiling", [1e3, 1e6])
def test_ties_near_a_score_ceiling_match_integer_arithmetic(ceiling):
    for tenths in np.random.default_rng(0).integers(-5, 1, (20, 8)):
        sums = np.sum(list(itertools.combinations(tenths, 4)), axis=1)
        expected = min(2 * (sums >= sums[0]).mean(), 2 * (sums <= sums[0]).mean(), 1)
        stratum = inference.scale_scores(np.split(ceiling + tenths / 10, 2))
        assert inference.compute_p_value([stratum]) == pytest.approx(expected)


def test_no_holm_uses_uncorrected_p_values():
    path = write_scores({"Task": {"base": [1, 2, 3, 4], "new": [5, 6, 7, 8]}})
    assert get_verdicts(analyze(path, holm=False)[0]) == ["better", "better"]


def test_holm_worked_example():
    adjusted = inference.adjust_holm(np.array([0.04, 0.005, np.nan, 0.01, 0.011]))
    assert adjusted == pytest.approx([0.08, 0.025, np.nan, 0.04, 0.04], nan_ok=True)


def test_intervals_match_scipy():
    scores = [3, 9, 4, 12]
    estimate = analyze(write_scores({"Task": {"base": BASELINE, "new": scores}}))[0].summaries[1].estimates["final"]
    welch = stats.ttest_ind(scores, BASELINE, equal_var=False).confidence_interval()
    assert (estimate.low, estimate.high) == pytest.approx(stats.ttest_1samp(scores, 0).confidence_interval())
    assert (estimate.difference, estimate.difference_low, estimate.difference_high) == pytest.approx((4, *welch))


@pytest.mark.parametrize(
    ("effect_size", "seed_count"),
    [(1, 17), (0.8, 26), (0.5, 64), (100, 4), (0, math.inf)],  # the first three are in Cohen's (1988) tables
)
def test_seed_count_estimate(effect_size, seed_count):
    assert inference.estimate_seed_count(effect_size, alpha=0.05) == seed_count


def test_seeds_needed_uses_the_observed_difference_and_corrected_level():
    results, _ = analyze(write_scores({"Task": {"base": [0, 1, 2], "new": [1, 2, 3]}}))
    assert results.summaries[1].estimates["final"].seeds_needed == 21  # d = 1 at level 0.025


def test_aggregate_worked_example():
    scores = {
        "A": {"base": [0, 10, 20, 30], "new": [10, 40, 50, 100]},
        "B": {"base": [-10, -8, -6, -4], "new": [-9, -7, -2, 0]},
    }
    results, notes = analyze(write_scores(scores))
    base, new = results.aggregate.values()
    assert "A 0 and 100; B -10 and 0" in notes
    assert base.mean == pytest.approx((0.1 + 0.2 + 0.2 + 0.3) / 4)
    assert new.mean == pytest.approx((0.3 + 0.4 + 0.5 + 0.8) / 4)
    assert new.difference == pytest.approx((13.5 / 16 + 11 / 16) / 2)  # wins, with half a win for the tie at 10

    Path("reference.csv").write_text("env_id,low,high\nB,-10,10\nA,0,200\nUnused,0,1\n")
    results, notes = analyze("input.csv", reference_scores=Path("reference.csv"))
    assert results.aggregate["new"].mean == pytest.approx(new.mean / 2)
    assert results.aggregate["new"].p == new.p
    assert "from reference.csv: A 0 and 200; B -10 and 10" in notes


def test_iqm_matches_trim_mean_and_weights_environments_equally():
    scores = np.random.default_rng(0).normal(size=(3, 5))
    assert inference.compute_iqm(*scores) == pytest.approx(stats.trim_mean(scores.ravel(), 0.25))
    assert inference.compute_iqm(np.zeros(2), np.ones(10)) == pytest.approx(0.5)


def test_bootstrap_and_permutations_stay_within_environments():
    low, high = inference.bootstrap_interval(inference.compute_iqm, [np.zeros(4), np.ones(4)])
    assert (low, high) == pytest.approx((0.5, 0.5))

    scores = {"A": {"base": [1, 2, 4], "new": [3, 5, 6]}, "B": {"base": [10, 30], "new": [20, 40, 50]}}
    null_values = []
    for methods in scores.values():
        pooled = {*methods["base"], *methods["new"]}
        splits = itertools.combinations(pooled, len(methods["new"]))
        null_values.append([np.greater.outer(new, list(pooled - set(new))).mean() for new in splits])
    expected = 2 * (np.add.outer(*null_values) >= 8 / 9 + 5 / 6 - 1e-9).mean()
    assert analyze(write_scores(scores))[0].aggregate["new"].p == pytest.approx(expected)
    strata = [inference.rank_scores((np.array(row["new"]), np.array(row["base"]))) for row in scores.values()]
    assert inference.sample_p_value(strata, 50_000) == pytest.approx(expected, abs=0.004)


def test_aggregate_needs_each_method_in_each_environment():
    complete = {"base": BASELINE, "new": BASELINE}
    results, notes = analyze(write_scores({"A": complete, "B": complete, "C": {"base": BASELINE}}))
    assert len(results.normalized_scores["base"]) == 2
    assert "each environment: C" in notes
    results, notes = analyze(write_scores({"A": complete | {"partial": BASELINE}, "B": complete}))
    assert list(results.aggregate) == ["base", "new"]
    assert "each environment: partial" in notes


def test_a_diverged_run_prevents_an_aggregate_verdict():
    winning = {"base": BASELINE, "new": [6, 7, 8, 9, 10]}
    results, _ = analyze(write_scores({"A": winning, "B": winning, "C": {"base": [1, 2], "new": [3, "nan"]}}))
    assert results.aggregate["new"].verdict == "no verdict"


def simulate_study(rng, shifts, seed_count):
    """Three tasks of different scales. Method i's scores are shifts[i] standard deviations above the task's mean."""
    steps = np.arange(1.0, 21)
    study = {}
    for env_id, scale in ("A", 1), ("B", 30), ("C", 1000):
        study[env_id] = {}
        for index, shift in enumerate(shifts):
            # The final score averages two evaluations, so its variance is 0.5 from the seed and 0.5 from the noise.
            noise = rng.normal(0, 0.5**0.5, (seed_count, 1)) + rng.normal(size=(seed_count, len(steps)))
            curves = scale * (np.log(steps) + shift + noise)
            runs = [Run("", f"m{index}", env_id, seed, steps, curve, steps) for seed, curve in enumerate(curves)]
            study[env_id][f"m{index}"] = runs
    return report.analyze_study(study, report.Args([]), [])


@pytest.mark.parametrize(
    ("study_count", "method_count", "seed_count"),
    [(20, 3, 6), pytest.param(200, 6, 6, marks=pytest.mark.stress), pytest.param(200, 2, 10, marks=pytest.mark.stress)],
)
def test_equal_methods_rarely_get_any_verdict(study_count, method_count, seed_count):
    rng = np.random.default_rng(0)
    studies = (simulate_study(rng, [0] * method_count, seed_count) for _ in range(study_count))
    false_count = sum(bool({"better", "worse"} & set(get_verdicts(results))) for results in studies)
    print(f"{false_count} of {study_count} studies have a false verdict")
    assert false_count <= stats.binom.isf(0.05, study_count, 0.05)


@pytest.mark.parametrize(
    ("study_count", "method_count"),
    [(10, 2), pytest.param(200, 2, marks=pytest.mark.stress), pytest.param(50, 6, marks=pytest.mark.stress)],
)
def test_a_difference_of_one_standard_deviation_is_usually_found(study_count, method_count):
    rng = np.random.default_rng(0)
    studies = (simulate_study(rng, [0, 1] + [0] * (method_count - 2), seed_count=10) for _ in range(study_count))
    found_count = sum(results.aggregate["m1"].verdict == "better" for results in studies)
    print(f"found in {found_count} of {study_count} studies")
    assert found_count > study_count / 2
