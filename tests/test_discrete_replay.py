"""The Storage that dqn_per.py and sac_discrete_perdp.py share, and the Replay of each."""

import itertools

import numpy as np
import pytest

import dqn_per
import sac_discrete_perdp
from dqn_per import Storage, Transition

ZERO_OBS = np.zeros(1, np.float32)


def make_transition(obs=ZERO_OBS, next_obs=ZERO_OBS, reward=0, truncated=False, step=1):
    return Transition(obs, 0, reward, next_obs, False, truncated, {}, step)


def make_storage(obs=ZERO_OBS, n_step=1):
    env_id = "ALE/Pong-v5" if obs.ndim > 1 else "CartPole-v1"  # only Atari has frame stacks
    return Storage(dqn_per.Args(env_id=env_id, device="cpu", buffer_size=8, gamma=0.5), obs, n_step)


def make_replay(module=dqn_per, rewards=(), **settings):
    defaults = {"device": "cpu", "buffer_size": 8, "batch_size": 4, "learning_starts": 0, "train_frequency": 1}
    args = module.Args(**defaults | settings)
    replay = module.Replay(args, module.Storage(args, ZERO_OBS), agent=None, env=None)
    for reward in rewards:
        replay.add(make_transition(reward=reward))
    list(replay.batches(1))  # inserts the new transitions into the tree
    return replay


def set_td_errors(replay, td_errors):
    replay.feedback(replay.storage.batch(np.arange(len(td_errors))), np.array(td_errors, np.float32))


def measure_frequencies(replay):
    indices = [batch.index for _ in range(1500) for batch in replay.batches(1)]
    return np.bincount(np.ravel(indices)) / np.size(indices)


@pytest.mark.parametrize("n_step", [1, 3, 8])
@pytest.mark.parametrize("stack_size", [1, 4])
def test_storage_matches_list_of_transitions(stack_size, n_step):
    rng = np.random.default_rng(n_step)
    frame_ids = itertools.count(1)

    def append_frame(obs):
        frame = np.full((1, 2), next(frame_ids), np.float32)
        return np.concatenate([obs[1:], frame]) if stack_size > 1 else frame[0]

    obs = append_frame(np.zeros((stack_size, 2), np.float32))
    storage = make_storage(obs, n_step)
    transitions = []
    events = []
    for count in range(1, 301):
        # A resume restarts the game without setting terminated or truncated.
        event = rng.choice(["", "life_loss", "game_over", "time_limit", "resume"], p=[0.7, 0.1, 0.07, 0.07, 0.06])
        terminated = event in ("life_loss", "game_over")
        next_obs = append_frame(obs)
        reward = float(rng.integers(9))
        transition = Transition(obs, rng.integers(9), reward, next_obs, terminated, event == "time_limit", {}, count)
        storage.add(transition)
        transitions.append(transition)
        events.append(event)
        obs = next_obs if event in ("", "life_loss") else append_frame(0 * obs)

        batch = storage.batch(np.arange(storage.size))
        for start in range(max(count - 8, 0), count):
            end = min(start + n_step, count)
            end = next((position + 1 for position in range(start, end) if events[position]), end)
            window = transitions[start:end]
            index = start % 8
            assert np.array_equal(batch.obs[index], window[0].obs)
            assert np.array_equal(batch.next_obs[index], window[-1].next_obs)
            assert batch.action[index] == window[0].action
            assert batch.reward[index] == sum(0.5**offset * item.reward for offset, item in enumerate(window))
            assert batch.discount[index] == (0 if window[-1].terminated else 0.5 ** len(window))
            assert storage.step[index] == window[0].step
        assert len(storage.final_frames) <= 8


def test_n_step_returns_stop_at_truncation():
    storage = make_storage(n_step=3)
    for reward, truncated in (1, False), (4, True), (100, False):
        storage.add(make_transition(reward=reward, truncated=truncated))
    batch = storage.batch(np.arange(3))
    assert batch.reward.tolist() == [3, 4, 100]
    assert batch.discount.tolist() == [0.25, 0.5, 0.5]


def test_new_sequence_is_detected_by_value_with_several_adds_per_step():
    storage = make_storage(n_step=3)
    for obs, next_obs, step in (1, 2, 1), (2, 3, 1), (7, 8, 1), (8, 9, 2):  # only 3 -> 7 is a discontinuity
        storage.add(make_transition(np.float32([obs]), np.float32([next_obs]), reward=1, step=step))
    batch = storage.batch(np.arange(4))
    assert batch.obs.flatten().tolist() == [1, 2, 7, 8]
    assert batch.next_obs.flatten().tolist() == [3, 3, 9, 9]
    assert batch.reward.tolist() == [1.5, 1, 1.5, 1]
    assert list(storage.final_frames) == [1]
    assert storage.step[:4].tolist() == [1, 1, 1, 2]


@pytest.mark.parametrize(
    ("obs", "next_obs"),
    [([0, 0, 0, 1], [0, 1, 2, 3]), ([0, 0, 0, 1], [0, 0, 0, 1]), ([1, 1, 1, 1], [1, 1, 1, 2])],
    ids=["shifted by two", "not shifted", "padded with first frame"],
)
def test_storage_refuses_stacks_that_it_cannot_reconstruct(obs, next_obs):
    obs = np.uint8(obs)[:, None]
    next_obs = np.uint8(next_obs)[:, None]
    with pytest.raises(SystemExit, match="start zero-padded and shift by one frame"):
        make_storage(obs).add(make_transition(obs, next_obs))


def test_atari_transition_takes_under_7500_bytes():
    args = dqn_per.AtariArgs(env_id="ALE/Pong-v5", buffer_size=20_000)
    replay = dqn_per.Replay(args, Storage(args, np.zeros((4, 84, 84), np.uint8)), agent=None, env=None)
    attributes = [*vars(replay.storage).values(), *vars(replay).values(), *replay.tree.levels]
    assert 84 * 84 < sum(getattr(value, "nbytes", 0) for value in attributes) / 20_000 < 7_500


@pytest.mark.parametrize(
    ("settings", "leaves", "beta"),
    [
        ({"per": False}, np.ones(5), 0),
        ({"per_alpha": 0}, np.ones(5), 0),
        ({"per_eps": 0.5}, np.array([0.5, 1.5, 4.5, 16.5, 2.5]) ** 0.6, 0.7),
        ({"per_variant": "rank"}, np.array([5.0, 4, 2, 1, 3]) ** -0.7, 0.75),
    ],
)
def test_dqn_frequencies_and_weights(settings, leaves, beta):
    replay = make_replay(rewards=[0] * 5, total_timesteps=100, **settings)
    set_td_errors(replay, [0, 1, 4, 16, 2])
    assert measure_frequencies(replay) == pytest.approx(leaves / leaves.sum(), abs=0.015)
    (batch,) = replay.batches(50)
    weight = leaves[batch.index] ** -beta
    assert batch.weight.numpy() == pytest.approx(weight / weight.max())


def test_priority_between_sorts_uses_rank_in_last_sort():
    replay = make_replay(rewards=[0] * 500, buffer_size=500, per_variant="rank", per_alpha=1)
    set_td_errors(replay, np.arange(500))
    replay.updates_until_sort = 0
    list(replay.batches(1))
    set_td_errors(replay, [1000, 489.5])
    assert replay.tree.leaves[[0, 1, 499]] == pytest.approx([1, 1 / 11, 1])


@pytest.mark.parametrize(("module", "settings"), [(dqn_per, {}), (sac_discrete_perdp, {"priority": "td"})])
def test_new_transitions_get_max_priority_across_wraparound(module, settings):
    replay = make_replay(module, [0] * 7, per_alpha=0.5, **settings)
    set_td_errors(replay, [1, 1, 16, 1, 1, 1, 1])
    for _ in range(2):
        replay.add(make_transition())
    list(replay.batches(1))
    assert replay.tree.leaves == pytest.approx([4, 1, 4, 1, 1, 1, 1, 4], abs=1e-5)


def make_cliffwalk_transitions(state_count):
    """Schaul et al., Section 3.1: one action of two advances, and only the last transition has a reward."""
    transitions = []
    for actions in itertools.product([0, 1], repeat=state_count):
        for state, action in enumerate(actions):
            is_correct = action == state % 2
            is_last = state == state_count - 1
            terminated = is_last or not is_correct
            obs = np.float32([state])
            transitions.append(Transition(obs, action, is_correct and is_last, obs + 1, terminated, False, {}, 1))
            if terminated:
                break
    return transitions


def count_cliffwalk_updates(state_count, seed, **settings):
    transitions = make_cliffwalk_transitions(state_count)
    gamma = 1 - 1 / state_count
    replay = make_replay(buffer_size=len(transitions), batch_size=1, gamma=gamma, per_eps=1e-4, **settings)
    replay.rng = np.random.default_rng(seed)
    for transition in transitions:
        replay.add(transition)
    q_values = replay.rng.normal(0, 0.1, (state_count + 1, 2))
    states = np.arange(state_count)
    true_q_values = np.zeros((state_count, 2))
    true_q_values[states, states % 2] = gamma ** states[::-1]
    for update_count in itertools.count(1):
        (batch,) = replay.batches(1)
        state_action = int(batch.obs), int(batch.action)
        target = float(batch.reward) + float(batch.discount) * q_values[int(batch.next_obs)].max()
        td_error = target - q_values[state_action]
        q_values[state_action] += td_error / 4
        replay.feedback(batch, np.abs([td_error]))
        if np.mean((q_values[:-1] - true_q_values) ** 2) < 1e-3:
            return update_count


def test_per_solves_blind_cliffwalk_three_times_faster():
    def get_median_update_count(**settings):
        return np.median([count_cliffwalk_updates(9, seed, **settings) for seed in range(3)])

    uniform_count = get_median_update_count(per=False)
    for variant in "proportional", "rank":
        assert uniform_count > 3 * get_median_update_count(per_variant=variant)


def test_perdp_worked_example():
    replay = make_replay(sac_discrete_perdp, [0, 0, 0, -1], per_alpha=1)
    replay.criteria_sums = np.array([2.0, 1.0])  # means of 0.5 and 0.25
    replay.sample_count = 4
    td_errors = [1, 0.2, 0.7, 0.1]
    set_td_errors(replay, td_errors)
    assert replay.weights == pytest.approx([0.6955, 0.3045], abs=1e-4)
    assert replay.tree.leaves[:4] == pytest.approx(np.dot([0.6955, 0.3045], [td_errors, [0, 0, 0, 1]]), abs=1e-4)
    assert replay.criteria_means == pytest.approx([0.5, 0.25])
    assert measure_frequencies(replay) == pytest.approx(replay.tree.leaves[:4] / replay.tree.total, abs=0.01)


def test_perdp_keeps_weights_when_no_criterion_reaches_its_mean():
    last_weights = np.array([0.3, 0.7])
    assert sac_discrete_perdp.compute_perdp_weights(np.zeros((2, 4)), np.ones(2), 1, last_weights) is last_weights


@pytest.mark.parametrize("reward", [0, -0.1])
def test_perdp_with_equal_rewards_and_zero_td_errors(reward):
    replay = make_replay(sac_discrete_perdp, [reward] * 4)
    for _ in range(50):
        set_td_errors(replay, [0] * 4)
        assert replay.weights.tolist() == [0.5, 0.5]
    assert (replay.tree.leaves[:4] > 0).all()


@pytest.mark.parametrize(("priority", "leaves"), [("rt", [1, 1.25, 1.5, 1.75]), ("td", [4, 2, 0, 1])])
def test_fixed_priority_weights(priority, leaves):
    replay = make_replay(sac_discrete_perdp, [0, -1, 2, 2], priority=priority, rt_td_weight=0.25, per_alpha=1)
    for _ in range(2):
        set_td_errors(replay, [4, 2, 0, 1])
    assert replay.tree.leaves[:4] == pytest.approx(leaves, abs=1e-5)


def test_uniform_priority_ignores_td_errors():
    replay = make_replay(sac_discrete_perdp, [0, 0, 0, 9], priority="uniform")
    set_td_errors(replay, [9, 0, 0, 0])
    assert measure_frequencies(replay) == pytest.approx([0.25] * 4, abs=0.02)
