"""Storage and Replay of the three continuous scripts. Transition n has the reward n, which identifies it in a batch."""

import types
from collections import deque

import numpy as np
import pytest
import torch

import sac_continuous
import sac_isac
import sac_per_ere


def make_replay(module, **settings):
    args = module.Args(**{"device": "cpu", "batch_size": 4, "buffer_size": 8} | settings)
    return module.Replay(args, module.Storage(args, 2, 1), agent=None, env=None)


def make_transition(transition_id, step, terminated=False, truncated=False):
    obs = np.array([transition_id, -transition_id])
    action = np.array([transition_id / 2])
    next_obs = np.array([transition_id + 1, 0])
    return sac_continuous.Transition(obs, action, transition_id, next_obs, terminated, truncated, {}, step)


def add_transitions(replay, count=1, terminated=False, truncated=False):
    for _ in range(count):
        replay.add(make_transition(replay.storage.count, replay.storage.count + 1, terminated, truncated))


def get_transition_ids(batch):
    return batch.reward.int().tolist()


def measure_frequencies(replay, step=1):
    batches = [batch for _ in range(1500) for batch in replay.batches(step)]
    transition_ids = np.ravel([get_transition_ids(batch) for batch in batches])
    return np.bincount(transition_ids, minlength=replay.storage.count) / len(transition_ids)


def test_storage_matches_deque():
    replay = make_replay(sac_continuous, gamma=0.5)
    storage = replay.storage
    reference = deque(maxlen=8)
    rng = np.random.default_rng(1)
    for _ in range(30):
        for _ in range(rng.integers(1, 6)):
            reference.append(storage.count)
            add_transitions(replay, terminated=storage.count % 2 == 1, truncated=storage.count % 3 == 0)
        index = np.arange(storage.size)
        batch = storage.batch(index, np.ones(len(index), np.float64))
        ids = batch.reward
        assert sorted(get_transition_ids(batch)) == list(reference)
        assert storage.step[index].tolist() == (ids + 1).tolist()
        expected = torch.stack([ids, -ids, ids / 2, ids + 1, 0 * ids], 1)
        assert torch.equal(torch.cat([batch.obs, batch.action, batch.next_obs], 1), expected)
        assert torch.equal(batch.discount, torch.where(ids % 2 == 1, 0, 0.5))  # truncation has no effect
        assert {column.dtype for column in batch[:-1]} == {torch.float32}


def test_sample_age_counts_environment_steps_with_several_adds_and_with_write():
    replay = make_replay(sac_continuous)
    for step in 1, 1, 1, 2, 2, 2:
        replay.add(make_transition(0, step))
    replay.storage.write(1, make_transition(7, step=9))
    assert replay.storage.count == 6
    assert replay.storage.step[:6].tolist() == [1, 9, 1, 2, 2, 2]
    batch = replay.storage.batch(np.array([0, 1, 4]))
    assert get_transition_ids(batch) == [0, 7, 0]
    scalars = {}
    logger = types.SimpleNamespace(progress=sac_continuous.Progress(10, step=10, update_count=1), log=scalars.update)
    sac_continuous.log_diagnostics(logger, replay, batch)
    assert scalars == {"replay/sample_age": (9 + 1 + 8) / 3, "replay/effective_sample_size": 3}


def test_uniform_replay_waits_for_full_batch_then_samples_uniformly():
    replay = make_replay(sac_continuous, updates_per_step=3, learning_starts=5)
    add_transitions(replay, 3)
    assert not list(replay.batches(6))
    add_transitions(replay, 9)
    assert [len(list(replay.batches(step))) for step in (5, 6)] == [0, 3]
    assert measure_frequencies(replay, step=6) == pytest.approx([0] * 4 + [1 / 8] * 8, abs=0.01)


@pytest.mark.parametrize(
    ("scores", "cosine", "expected"),
    [
        ([[10, 0, 0], [0, 5, 1]], 0, [0, 4, 5]),
        ([[9, 10, 11], [10, 10, 10]], 0.9967, [0, 1, 2]),
        ([[0, 0, 0], [0, 0, 0]], 1, [0, 1, 2]),
        ([[0, 0, 0], [3, 2, 1]], 0, [3, 4, 5]),
        ([[2, 0, 0], [3, 0, 0], [0, 1, 0]], 1 / 3, [3, 0, 7]),
    ],
)
def test_sdp_selection(scores, cosine, expected):
    scores = np.array(scores, float)
    assert sac_isac.compute_similarity(scores, "cosine") == pytest.approx(cosine, abs=1e-4)
    candidates = np.arange(scores.size).reshape(scores.shape)
    index, is_prioritized = sac_isac.select_by_sdp(candidates, scores, 0.5, "cosine")
    assert index.tolist() == expected
    assert is_prioritized == (cosine <= 0.5)


def test_arccos_similarity_prioritizes_in_opposite_regime():
    candidates = np.arange(4).reshape(2, 2)
    orthogonal_scores = np.eye(2)
    parallel_scores = np.full((2, 2), 0.1)
    assert sac_isac.compute_similarity(orthogonal_scores, "arccos") == pytest.approx(np.pi / 2)
    assert not sac_isac.select_by_sdp(candidates, orthogonal_scores, 0.5, "arccos")[1]
    assert sac_isac.select_by_sdp(candidates, parallel_scores, 0.5, "arccos")[1]


@pytest.mark.parametrize("mix_on_policy", [False, True])
def test_isac_matches_reference_with_second_buffer(mix_on_policy):
    replay = make_replay(sac_isac, buffer_size=40, delay_episodes=3, mix_on_policy=mix_on_policy)
    rng = np.random.default_rng(2)
    released_returns = {}  # by transition id
    pending_episodes = []
    current_episode = []
    for latest_id in range(400):
        current_episode.append(latest_id)
        done = len(current_episode) == 6 or rng.random() < 0.3
        add_transitions(replay, terminated=done and latest_id % 2 == 1, truncated=done and latest_id % 2 == 0)
        if done:
            pending_episodes.append(current_episode)
            current_episode = []
        if len(pending_episodes) == 3:
            for episode in pending_episodes:
                released_returns |= dict.fromkeys(episode, sum(episode))
            pending_episodes.clear()
        released_returns.pop(latest_id - 40, None)
        batches = list(replay.batches(latest_id + 1))
        assert len(batches) == (len(released_returns) >= 4)
        for batch in batches:
            sampled_ids = get_transition_ids(batch)
            if mix_on_policy:
                sampled_ids.remove(latest_id)
            for transition_id in sampled_ids:
                assert replay.score[transition_id % 40] == released_returns[transition_id]


def test_isac_samples_uniformly_from_released_transitions():
    replay = make_replay(sac_isac, buffer_size=10, delay_episodes=1, sdp=False, mix_on_policy=False)
    add_transitions(replay, 9, truncated=True)
    add_transitions(replay, 4)
    assert measure_frequencies(replay) == pytest.approx([0] * 3 + [1 / 6] * 6 + [0] * 4, abs=0.015)


@pytest.mark.parametrize(("k", "window"), [(500, 13_479), (1000, 5_000)])
def test_ere_window(k, window):
    assert sac_per_ere.compute_ere_window(100_000, 0.996, k, 1000, 5000) == window


@pytest.mark.parametrize("per", [False, True])
@pytest.mark.parametrize("count", [5, 8, 9, 10, 12, 19])
def test_ere_samples_inside_window_by_priority(count, per):
    replay = make_replay(sac_per_ere, per=per, per_alpha=0.5, ere_eta=0.5, ere_min_window=3)
    add_transitions(replay, count, truncated=True)
    full_batch = replay.storage.batch(np.arange(replay.storage.size))
    replay.feedback(full_batch, full_batch.reward.numpy() ** 2)
    expected = np.zeros(count)
    expected[-3:] = np.arange(count - 3, count) if per else 1
    frequencies = measure_frequencies(replay)
    assert frequencies == pytest.approx(expected / expected.sum(), abs=0.02)
    assert not frequencies[:-3].any()


@pytest.mark.parametrize(("base", "window"), [("stored", 37), ("capacity", 100)])
def test_ere_base(base, window):
    replay = make_replay(sac_per_ere, buffer_size=1000, ere_base=base, ere_eta=0.999, ere_min_window=1)
    add_transitions(replay, 100, truncated=True)
    list(replay.batches(1))
    assert replay.window == window


@pytest.mark.parametrize("ere", [False, True])
def test_update_count_is_independent_of_ere(ere):
    replay = make_replay(sac_per_ere, ere=ere, updates_per_step=2, total_timesteps=25)
    update_counts = []
    for step in range(1, 26):
        add_transitions(replay, terminated=step == 10, truncated=step == 20)
        update_counts.append(len(list(replay.batches(step))))
    assert sum(update_counts) == 2 * 22
    update_steps = [step for step, count in enumerate(update_counts, 1) if count]
    assert update_steps == ([10, 20, 25] if ere else list(range(4, 26)))
    assert replay.beta == 1


@pytest.mark.parametrize("alpha", [0, 0.6, 1])
def test_per_frequencies_and_weights(alpha):
    replay = make_replay(sac_per_ere, ere=False, per_alpha=alpha, per_eps=0.5)
    td_errors = np.array([0, 1, 4, 16, 2])
    add_transitions(replay, 5)
    replay.feedback(replay.storage.batch(np.arange(5)), td_errors)
    probability = (td_errors + 0.5) ** alpha / ((td_errors + 0.5) ** alpha).sum()
    assert measure_frequencies(replay) == pytest.approx(probability, abs=0.01)
    (batch,) = replay.batches(50_000)
    weight = (5 * probability[batch.index]) ** -0.7
    assert batch.weight.numpy() == pytest.approx(weight / weight.max())


def test_new_transition_gets_max_priority():
    replay = make_replay(sac_per_ere, per_alpha=0.5)
    add_transitions(replay, 2)
    replay.feedback(replay.storage.batch(np.arange(2)), np.array([16, 0]))
    add_transitions(replay)
    assert replay.tree.leaves[:3] == pytest.approx([4, 1e-3, 4])
