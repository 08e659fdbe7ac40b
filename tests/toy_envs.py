"""Small environments: Toy has a keyword argument for each edge case, and Reach is goal-conditioned."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

ACTION_SPACES = {
    "box": spaces.Box(np.float32([0, -3]), np.float32([10, 1])),
    "scalar": spaces.Box(-2, 2, ()),
    "matrix": spaces.Box(-1, 1, (2, 3), np.float64),
    "unbounded": spaces.Box(-np.inf, np.inf, (1,)),
    "discrete": spaces.Discrete(3, start=-1),
    "multi": spaces.MultiDiscrete([2, 2]),
}
# Each value is an observation space and the function that encodes the count in it.
OBSERVATIONS = {
    "float64": (spaces.Box(0, np.inf, (1,), np.float64), lambda count: count),  # one array, modified in place
    "int": (spaces.Box(0, 10**6, (1,), np.int64), lambda count: count.astype(int)),
    "discrete": (spaces.Discrete(9, start=1), lambda count: int(count[0]) + 1),
    "dict": (spaces.Dict(a=spaces.Box(0, 9, (1,)), b=spaces.Discrete(2)), lambda count: {"a": count, "b": 1}),
    "image": (spaces.Box(0, 255, (64, 64, 3), np.uint8), lambda count: np.zeros((64, 64, 3), np.uint8)),
    "text": (spaces.Sequence(spaces.Discrete(2)), lambda count: ()),
}
FAULT_STEP = 90


class Toy(gym.Env):
    """Counts from 0 to length, with a reward of 1 per step. fault selects an error at FAULT_STEP."""

    def __init__(self, actions="box", obs="float64", length=3, truncate=False, fault=None, reproducible=True):
        self.action_space = ACTION_SPACES[actions]
        self.observation_space, self.encode_count = OBSERVATIONS[obs]
        self.length = length
        self.truncate = truncate
        self.fault = fault
        self.reproducible = reproducible
        self.count = np.zeros(1)
        self.step_count = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count[0] = 0 if self.reproducible else np.random.default_rng().random() / 2
        return self.encode_count(self.count), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.count += 1
        self.step_count += 1
        fault = self.fault if self.step_count == FAULT_STEP else None
        if fault == "bug":
            raise KeyError("a bug in the environment")
        obs = self.count * np.inf if fault == "obs" else self.encode_count(self.count)
        done = self.count[0] >= self.length
        reward = {"reward": float("nan"), "huge": 1e30}.get(fault, 1)
        return obs, reward, done and not self.truncate, done and self.truncate, {}


class Reach(gym.Env):
    """Moves a point toward a goal in four dimensions. The reward is -1 until it is within 0.1 of the goal."""

    action_space = spaces.Box(-1, 1, (4,))
    observation_space = spaces.Dict(achieved_goal=action_space, desired_goal=action_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-1, 1, (2, 4)).astype(np.float32)
        return {"achieved_goal": self.position, "desired_goal": self.goal}, {}

    def step(self, action):
        self.position = np.clip(self.position + action / 4, -1, 1)
        is_success = self.compute_terminated(self.position, self.goal, {})
        obs = {"achieved_goal": self.position, "desired_goal": self.goal}
        return obs, self.compute_reward(self.position, self.goal, {}), is_success, False, {"is_success": is_success}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) < 0.1)


gym.register("Toy-v0", Toy)
gym.register("Reach-v0", Reach, max_episode_steps=20)
