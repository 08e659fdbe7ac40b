import numpy as np
import pytest

from sac_per_ere import SumTree, compute_importance_weights, sample_stratified


def make_tree(*leaves, capacity=None):
    tree = SumTree(capacity or len(leaves))
    tree.update(np.arange(len(leaves)), np.array(leaves, float))
    return tree


@pytest.mark.parametrize("capacity", [1, 3, 4096, 4097, 8192, 140_001, 1_000_000])
def test_tree_matches_cumulative_sum(capacity):
    rng = np.random.default_rng(capacity)
    tree = make_tree(1, capacity=capacity)
    leaves = np.zeros(capacity)
    leaves[0] = 1
    for size in [50] * 40 + [*np.geomspace(1, capacity, 10).astype(int)] + [50] * 10:  # a rank sort updates all leaves
        index = rng.integers(capacity, size=size)
        values = rng.integers(0, 9, size).astype(float)  # integers have exact sums
        values[-1] = 1
        tree.update(index, values)
        leaves[index] = values
        prefix_sums = rng.integers(2 * leaves.sum(), size=64) / 2
        end_index = rng.integers(capacity)
        assert tree.total == leaves.sum()
        assert tree.compute_prefix_sum(end_index) == leaves[:end_index].sum()
        expected = leaves.cumsum().searchsorted(prefix_sums, side="right")
        assert tree.find_prefix_sum_index(prefix_sums).tolist() == expected.tolist()


@pytest.mark.parametrize(("capacity", "filled_count"), [(8, 5), (200_000, 1_057)])
def test_extreme_priorities_cause_no_drift_and_select_no_empty_leaf(capacity, filled_count):
    rng = np.random.default_rng(0)
    tree = make_tree(*[1] * filled_count, capacity=capacity)
    for _ in range(1000):
        tree.update(rng.integers(filled_count, size=4), 10.0 ** rng.uniform(-8, 8, 4))
        assert tree.find_prefix_sum_index(np.array([0, tree.total, tree.total * (1 + 1e-12)])).max() < filled_count
    tree.update(np.arange(filled_count), 1e-8)
    assert tree.total == pytest.approx(filled_count * 1e-8, rel=1e-12)


def test_equal_leaves_are_sampled_equally():
    tree = make_tree(1, 1, 1)
    assert tree.find_prefix_sum_index(np.array([0.5, 1.5, 2.5])).tolist() == [0, 1, 2]
    index = tree.find_prefix_sum_index(3 * sample_stratified(np.random.default_rng(0), 300))
    assert np.bincount(index).tolist() == [100, 100, 100]


def test_duplicate_index_counts_once():
    tree = make_tree(1, 1, 1, 1, capacity=5000)
    tree.update(np.array([2, 2]), np.array([5.0, 5.0]))
    assert tree.total == 8


@pytest.mark.parametrize("priority", [np.nan, np.inf, -1])
def test_invalid_priority_leaves_tree_unchanged(priority):
    tree = make_tree(1, 2)
    with pytest.raises(ValueError, match="finite"):
        tree.update(np.array([0, 1]), np.array([7, priority]))
    assert tree.leaves.tolist() == [1, 2]


def test_importance_weights_are_normalized_over_batch():
    assert compute_importance_weights(make_tree(1, 4, 16).leaves[[1, 2]], beta=1).tolist() == [1, 0.25]
