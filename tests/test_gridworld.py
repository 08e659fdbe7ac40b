import imageio.v3 as imageio
import numpy as np
import pytest
from helpers import make_small_command, read_curve, read_events, read_scalars

import er_gridworld
from er_gridworld import MAP, Args, Batch, Replay, World


def test_value_iteration_matches_published_table():
    world = World(MAP, 0.9, 0.1)
    q_values = world.run_value_iteration()
    expected = [0.6450, 0.7444, 0.8478, 1, 0.5663, 0.5719, -1, 0.4907, 0.4308, 0.4755, 0.2773]
    assert q_values.max(1) == pytest.approx(expected, abs=1e-4)
    assert world.evaluate_policy(q_values.argmax(1)) == pytest.approx(0.4907, abs=1e-4)
    assert world.evaluate_policy(np.full(11, 3)) == 0  # always left


def test_transition_probabilities_and_goal_reward():
    world = World("S . 2", 0.9, 0.1)
    rng = np.random.default_rng(0)
    steps = [world.step(1, 0, rng) for _ in range(3000)]  # up, into the boundary
    assert np.bincount([next_state for _, next_state, _ in steps]) / 3000 == pytest.approx([0.1, 0.8, 0.1], abs=0.02)
    assert {(reward, terminated) for reward, _, terminated in steps} == {(0, False)}
    reward, _, terminated = world.step(2, 0, rng)
    assert reward == 2
    assert terminated


def test_buffer_is_first_in_first_out():
    replay = Replay(5, np.random.default_rng(0))
    for count in range(1, 13):
        replay.add((*[count - 1] * 4, True))
        batch = replay.sample(2000)
        size = min(count, 5)
        assert np.bincount(batch.state) / 2000 == pytest.approx([0] * (count - size) + [1 / size] * size, abs=0.04)
        assert (batch.state == batch.reward).all()


@pytest.mark.parametrize(("double", "next_value"), [(False, 10), (True, 5)])
def test_td_target(double, next_value):
    batch = Batch(*np.zeros((2, 2), int), np.ones(2), np.zeros(2, int), np.array([False, True]))
    target = er_gridworld.compute_td_target(batch, np.array([[1, 0]]), np.array([[5, 10]]), Args(double=double))
    assert target.tolist() == [1 + 0.9 * next_value, 1]


def test_time_limit_is_not_terminal_and_target_period_spans_episodes(run_main, monkeypatch):
    transitions = []
    update_steps = []
    monkeypatch.setattr(Replay, "add", lambda replay, transition: transitions.append(transition))
    monkeypatch.setattr(er_gridworld.QTable, "soft_update", lambda *_, **__: update_steps.append(len(transitions)))
    run_main("er_gridworld.py", "--total-timesteps", 15, "--max-episode-steps", 2, "--target-network-frequency", 7)
    assert update_steps == [0, 7, 14]
    assert not any(terminated for *_, terminated in transitions)


@pytest.mark.parametrize("flags", [[], ["--no-replay"], ["--q-function", "deep", "--double"]])
def test_run_learns_and_saves_figures(run_main, flags, capsys):
    run_main("er_gridworld.py", *flags, "--total-timesteps", 3000, "--learning-starts", 100, "--run-dir", "run")
    q_errors = [q_error for _, q_error in read_scalars("run", "eval/q_error_mean")]
    assert q_errors[-1] < q_errors[0]
    assert read_curve("run")[-1][1] > 0.3
    assert "the optimum is 0.4907" in capsys.readouterr().out
    assert sorted(read_events("run").Tags()["images"]) == ["charts/policy", "charts/q_function"]
    assert all(imageio.imread(f"run/{name}.png").std() > 0 for name in ("policy", "q_function"))


def test_run_directory_with_other_settings_is_not_overwritten(run_main, get_error):
    command = make_small_command("er_gridworld.py")
    run_main(*command)
    expected = read_curve("run")
    assert "another --seed" in get_error(*command, "--seed", 2)
    run_main(*command)
    assert read_curve("run") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nS .\n. x\n", "line 2 of MAP, '. x', has 'x'"),
        ("S . 1\n. .", "line 2 of MAP, '. .', has 2 cells"),
        ("S .\n. nan", "line 2"),
        ("S .\nS 1", "line 2 of MAP, 'S 1', has a second start"),
        (". 1", "no line of MAP has a start"),
        ("", "no line of MAP has a start"),
    ],
)
def test_malformed_map_error_names_line(get_error, monkeypatch, text, message):
    monkeypatch.setattr(er_gridworld, "MAP", text)
    assert message in get_error("er_gridworld.py")
