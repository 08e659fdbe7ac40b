# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.13,<2.15", "gymnasium[mujoco]>=1.4,<2", "mujoco>=4.2,<5", "numpy>=2.4", "tyro>=1.0.17",
#                 "tensorboard>=2.22", "tqdm", "imageio", "pygame-ce", "filelock"]
# ///
"""Soft Actor-Critic with uniform replay: the baseline to copy and to beat.

A stochastic policy maximises reward plus entropy, judged by the smaller of two critics. The temperature that prices
entropy is learned. To try a replay idea, copy this file and edit `Replay`.

    python sac_continuous.py --env-id InvertedPendulum-v5
    python sac_continuous.py --env-id HalfCheetah-v5 --batch-size 256 --learning-rate 3e-4 --tau 0.005

SAC: Haarnoja et al., arXiv 1812.05905. The defaults are Table I of Banerjee, Chen and Noman, arXiv 2109.11767.
Shapes: B rows in a batch, O numbers in an observation, A in an action.
"""

import contextlib
import copy
import ctypes
import dataclasses
import errno
import importlib.metadata
import itertools
import json
import math
import os
import platform
import random
import re
import shlex
import signal
import sys
import sysconfig
import time
import warnings
import zipfile
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, NoReturn, Self, SupportsFloat

import filelock
import gymnasium as gym
import imageio.v3 as imageio
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclasses.dataclass
class Args:
    env_id: str = "InvertedPendulum-v5"  # any Gymnasium id with bounded continuous actions, or my_module:MyEnv-v0
    env_kwargs: dict = dataclasses.field(default_factory=dict)  # a JSON object for the environment's constructor
    seed: int = 1  # fixes the whole run
    total_timesteps: int = 100_000  # environment steps
    exp_name: str = Path(__file__).stem  # the run's name in folders and reports
    run_dir: str | None = None  # a new folder in runs/ if unset; one that holds a checkpoint is resumed
    device: str = "auto"  # auto, or any torch device
    threads: int = 1  # one lets seeds run side by side
    compile: bool = True  # compile the update into one graph; needs a C++ compiler
    eval_frequency: int = 1_000  # steps between evaluations
    eval_episodes: int = 5  # episodes in an evaluation
    checkpoint_seconds: float = 120.0  # time between checkpoints
    capture_video: bool = False  # save a GIF of one evaluation episode at the end

    gamma: float = 0.99  # discount
    learning_rate: float = 5e-4  # Adam's, for the actor, the critics and the temperature
    tau: float = 0.01  # how far the target critics move toward the critics at each update
    hidden_size: int = 256  # units in each of the two hidden layers
    alpha: float = 1.0  # the temperature, or its first value if it is learned
    autotune: bool = True  # learn the temperature, for an entropy of -A

    buffer_size: int = 1_000_000  # transitions kept
    batch_size: int = 50  # transitions in an update
    learning_starts: int = 0  # steps of random actions, without updates
    updates_per_step: int = 1  # the replay ratio

    def __post_init__(self) -> None:
        check_run_flags(self)
        require(self, "at least 1", lambda x: x >= 1, "hidden_size", "batch_size", "updates_per_step")
        require(self, "above 0", lambda x: x > 0, "learning_rate", "alpha")
        require(self, "above 0 and at most 1", lambda x: 0 < x <= 1, "tau")
        require(self, "at least 0", lambda x: x >= 0, "learning_starts")
        require(self, f"at least --batch-size ({self.batch_size})", lambda x: x >= self.batch_size, "buffer_size")


class Batch(NamedTuple):
    obs: Tensor  # (B, O)
    action: Tensor  # (B, A), in [-1, 1]
    reward: Tensor  # (B,)
    next_obs: Tensor  # (B, O)
    terminated: Tensor  # (B,), 0 at a time limit: only a true end stops bootstrapping
    weight: Tensor  # (B,), each row's factor in the critics' loss
    index: np.ndarray  # type: ignore[assignment]  # (B,), where the transitions are in the storage


class Storage:
    """A ring of transitions: number n, counted from 0, is in row n % capacity."""

    def __init__(self, args: Args, obs_size: int, action_size: int) -> None:
        self.args, self.capacity = args, args.buffer_size
        self.count = 0  # transitions ever added
        check_memory(self.capacity * 4 * (2 * obs_size + action_size + 2))
        self.obs = np.zeros((self.capacity, obs_size), np.float32)
        self.action = np.zeros((self.capacity, action_size), np.float32)
        self.reward = np.zeros(self.capacity, np.float32)
        self.next_obs = np.zeros((self.capacity, obs_size), np.float32)
        self.terminated = np.zeros(self.capacity, np.float32)

    @property
    def size(self) -> int:
        return min(self.count, self.capacity)

    def add(self, step: "Transition") -> None:
        row = self.count % self.capacity
        self.obs[row], self.action[row], self.reward[row] = step.obs, step.action, step.reward
        self.next_obs[row], self.terminated[row] = step.next_obs, step.terminated
        self.count += 1

    def age(self, index: np.ndarray) -> np.ndarray:
        """Steps since these rows were written: 0 for the newest."""
        return (self.count - 1 - index) % self.capacity

    def batch(self, index: np.ndarray, weight: np.ndarray | None = None) -> Batch:
        columns = self.obs, self.action, self.reward, self.next_obs, self.terminated
        return make_batch([column.take(index, axis=0) for column in columns], index, weight, self.args.device)


class Replay:
    """Which transitions are replayed, when, and with what weight. Every attribute is saved in checkpoints."""

    def __init__(self, args: Args, storage: Storage, rng: np.random.Generator) -> None:
        self.args, self.storage, self.rng = args, storage, rng

    def add(self, transition: "Transition") -> None:
        self.storage.add(transition)

    def batches(self, step: int) -> Iterator[Batch]:
        """The batches to learn from after this environment step: none, one or many."""
        args, storage = self.args, self.storage
        if step <= args.learning_starts or storage.size < args.batch_size:
            return
        for _ in range(args.updates_per_step):
            index = self.rng.integers(storage.size, size=args.batch_size)
            yield storage.batch(index)

    def feedback(self, batch: Batch, td_error: np.ndarray) -> None:
        """Hears the absolute TD error of each row, after the update on `batch`."""

    def diagnostics(self, batch: Batch) -> dict[str, float]:
        return batch_diagnostics(self.storage, batch)


class Linear(nn.Module):
    """C independent linear layers as one product: (C, B, inputs) -> (C, B, outputs)."""

    def __init__(self, copies: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.few_outputs = outputs <= 16  # then the inputs run along memory, where the compiler can vectorise them
        shape = (copies, outputs, inputs) if self.few_outputs else (copies, inputs, outputs)
        bound = inputs**-0.5  # as in nn.Linear
        self.weight = nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(copies, 1, outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.mT if self.few_outputs else self.weight  # (C, inputs, outputs)
        if not torch.compiler.is_compiling():
            return torch.baddbmm(self.bias, x, weight)
        # Spelt out, a thin product is fused with its neighbours, which beats a call to the matrix library.
        if self.few_outputs:
            return (x[:, :, None] * self.weight[:, None]).sum(3) + self.bias
        if x.shape[2] <= 16:
            return (x[..., None] * weight[:, None]).sum(2) + self.bias
        return x @ weight + self.bias


def mlp(copies: int, inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    first, second = Linear(copies, inputs, hidden), Linear(copies, hidden, hidden)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), Linear(copies, hidden, outputs))


def tanh_log_slope(u: Tensor) -> Tensor:
    """log(1 - tanh(u)^2), in a form that stays finite where tanh rounds to 1."""
    return 2 * (math.log(2) - u - F.softplus(-2 * u))


class Actor(nn.Module):
    """A Gaussian, squashed by tanh into [-1, 1]."""

    def __init__(self, obs_size: int, action_size: int, hidden: int) -> None:
        super().__init__()
        self.net = mlp(1, obs_size, hidden, 2 * action_size)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.net(obs[None]).squeeze(0).chunk(2, dim=1)  # (B, A) each
        return mean, log_std.clamp(-20, 2)

    def sample(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self(obs)
        noise = torch.randn_like(mean)
        u = mean + log_std.exp() * noise
        log_gaussian = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
        return u.tanh(), (log_gaussian - tanh_log_slope(u)).sum(1)  # (B, A) action, (B,) log pi by Eq. 26


class Critics(nn.Module):
    def __init__(self, obs_size: int, action_size: int, hidden: int) -> None:
        super().__init__()
        self.net = mlp(2, obs_size + action_size, hidden, 1)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.net(torch.cat([obs, action], dim=1).expand(2, -1, -1)).squeeze(2)  # (2, B)


def fixed(tensor: Tensor) -> Tensor:
    """State that the update writes to. A CUDA graph can do that only to a `Parameter`, whose address is fixed."""
    return nn.Parameter(tensor, requires_grad=False)


class Adam:
    """Adam as a function of the loss: `backward()` and `torch.optim.Adam` would break the compiled graph."""

    def __init__(self, parameters: Iterable[Tensor], learning_rate: float) -> None:
        self.parameters = list(parameters)
        self.settings: dict = {"lr": learning_rate, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}
        self.means = [fixed(torch.zeros_like(parameter)) for parameter in self.parameters]
        self.squares = [fixed(torch.zeros_like(parameter)) for parameter in self.parameters]
        self.steps = [fixed(parameter.new_zeros(())) for parameter in self.parameters]

    @torch.no_grad()
    def minimise(self, loss: Tensor) -> None:
        gradients = [gradient.contiguous() for gradient in torch.autograd.grad(loss, self.parameters)]  # for `fused`
        state = self.parameters, gradients, self.means, self.squares
        if not torch.compiler.is_compiling():
            return adam(*state, [], self.steps, fused=True, amsgrad=False, maximize=False, **self.settings)
        # The same step spelt out, with exp in place of a power, so that the compiler corrects for bias only once.
        lr, beta1, beta2, eps, decay = (self.settings[key] for key in ("lr", "beta1", "beta2", "eps", "weight_decay"))
        step, *_ = [step.add_(1) for step in self.steps]
        bias1, bias2 = 1 - (step * math.log(beta1 or 1e-30)).exp(), (1 - (step * math.log(beta2)).exp()).sqrt()
        for parameter, gradient, mean, square in zip(*state, strict=True):
            mean.lerp_(gradient := gradient + decay * parameter, 1 - beta1)
            square.lerp_(gradient.square(), 1 - beta2)
            parameter.sub_(lr * bias2 / bias1 * mean / (square.sqrt() + eps * bias2))


class Agent:
    def __init__(self, args: Args, obs_size: int, action_size: int) -> None:
        self.args, self.target_entropy = args, -action_size
        self.actor = Actor(obs_size, action_size, args.hidden_size).to(args.device)
        self.critics = Critics(obs_size, action_size, args.hidden_size).to(args.device)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.target_parameters = list(self.target_critics.parameters())
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.alpha), device=args.device))
        self.critic_optimizer = Adam(self.critics.parameters(), args.learning_rate)
        self.actor_optimizer = Adam([*self.actor.parameters(), self.log_alpha], args.learning_rate)

    def act(self, obs: Tensor) -> Tensor:
        with torch.no_grad():
            mean, log_std = self.actor(obs)
            return (mean + log_std.exp() * torch.randn_like(mean)).tanh()

    def act_greedily(self, obs: Tensor) -> Tensor:
        with torch.no_grad():
            return self.actor(obs)[0].tanh()

    def update(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """One step of Algorithm 1. Returns each row's absolute TD error, averaged over the critics, and the losses."""
        with torch.no_grad():
            alpha = self.log_alpha.exp()
            next_action, next_log_pi = self.actor.sample(batch.next_obs)
            next_value = self.target_critics(batch.next_obs, next_action).amin(0) - alpha * next_log_pi  # Eq. 3
            target = batch.reward + self.args.gamma * (1 - batch.terminated) * next_value  # (B,)
        q = self.critics(batch.obs, batch.action)  # (2, B)
        td_error = target - q
        critic_loss = (batch.weight * td_error.square()).mean()  # Eq. 5, half of each critic's
        self.critic_optimizer.minimise(critic_loss)

        action, log_pi = self.actor.sample(batch.obs)
        actor_loss = (alpha * log_pi - self.critics(batch.obs, action).amin(0)).mean()  # Eq. 7
        entropy = -log_pi.detach().mean()
        alpha_loss = self.log_alpha * (entropy - self.target_entropy)  # Eq. 18, in log alpha
        self.actor_optimizer.minimise(actor_loss + self.args.autotune * alpha_loss)

        with torch.no_grad():
            for slow, fast in zip(self.target_parameters, self.critic_optimizer.parameters, strict=True):
                slow.lerp_(fast, self.args.tau)
            return td_error.abs().mean(0), {
                "losses/qf_loss": critic_loss.detach(),
                "losses/qf_values": q.mean(),
                "losses/actor_loss": actor_loss.detach(),
                "losses/alpha": alpha,
                "losses/entropy": entropy,
            }


def train(args: Args) -> None:
    check_rendering(args)
    env_rng, replay_rng = set_up(args).spawn(2)
    env, eval_envs = Env(args, env_rng), [Env(args) for _ in range(args.eval_episodes)]
    obs_size, action_size = env.obs.size, env.actions.size
    agent = Agent(args, obs_size, action_size)
    replay = Replay(args, Storage(args, obs_size, action_size), replay_rng)
    act, update = compiled(args, agent.act, agent.update)
    policy, greedy_policy = on_arrays(act, args.device), on_arrays(agent.act_greedily, args.device)

    with Run(args, agent=agent, replay=replay, env=env) as run:
        for step in run.steps():
            action = env.actions.random(env_rng) if step <= args.learning_starts else policy(env.obs[None])[0]
            transition = env.step(action)
            replay.add(transition)
            if transition.ended:
                run.log_episode(env.score, env.length)
                env.reset()

            for batch in replay.batches(step):
                td_error, losses = update(batch)
                run.log_update(losses)
                replay.feedback(batch, td_error.numpy(force=True))
                if run.updates % 10 == 1:  # a sample is enough for a curve
                    run.log(replay.diagnostics(batch))

            if run.is_due(args.eval_frequency):
                run.log_evaluation(evaluate(greedy_policy, eval_envs, run.evaluation_rng()))
        if args.capture_video:
            run.save_video(film(greedy_policy, Env(args, render_mode="rgb_array"), run.evaluation_rng()))


# ---- Plumbing: nothing below is particular to the algorithm. ----

Policy = Callable[[np.ndarray], np.ndarray]  # a row of observations for each environment -> their actions
LONGEST_EPISODE = 27_000  # where an evaluation episode is cut if the environment has no time limit


class Transition(NamedTuple):
    obs: np.ndarray
    action: Any
    reward: float
    next_obs: np.ndarray
    terminated: bool  # nothing follows, so `next_obs` is worth 0
    ended: bool  # the episode is over, by termination or at a time limit


def make_batch(columns: list[np.ndarray], index: np.ndarray, weight: np.ndarray | None, device: str) -> Batch:
    weight = np.ones(len(index), np.float32) if weight is None else np.array(weight, np.float32).reshape(len(index))
    return Batch._make([*(torch.from_numpy(column).to(device) for column in (*columns, weight)), index])


def batch_diagnostics(storage: Storage, batch: Batch) -> dict[str, float]:
    weight = batch.weight.numpy(force=True)
    return {
        "replay/sample_age": storage.age(batch.index).mean(),
        "replay/effective_sample_size": weight.sum() ** 2 / (weight @ weight),
    }


def on_arrays(act: Callable[[Tensor], Tensor], device: str) -> Policy:
    return lambda obs: act(torch.from_numpy(obs).to(device)).numpy(force=True)


class Actions:
    """Turns the agent's flat actions in [-1, 1] into the environment's."""

    def __init__(self, env_id: str, space: gym.Space) -> None:
        if isinstance(space, gym.spaces.Discrete):
            fail(f"{env_id} has discrete actions: use dqn_per.py or sac_discrete_perdp.py")
        if not isinstance(space, gym.spaces.Box) or not np.issubdtype(space.dtype, np.floating):
            fail(f"{env_id} has the actions {space}, and SAC needs a Box of floats")
        if not space.is_bounded():
            fail(f"{env_id} has unbounded actions, {space}: give its action space finite bounds")
        self.space, self.size = space, space.low.size
        self.centre, self.radius = space.high / 2 + space.low / 2, space.high / 2 - space.low / 2

    def random(self, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(-1, 1, self.size).astype(np.float32)

    def decode(self, action: np.ndarray) -> np.ndarray:
        scaled = self.centre + self.radius * action.reshape(self.space.shape)
        inside = np.minimum(np.maximum(scaled, self.space.low), self.space.high)  # rounding can leave the box
        return np.asarray(inside, self.space.dtype)


def make_env(args: Args, **kwargs: Any) -> gym.Env:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is out of date")
            return gym.make(args.env_id, **{"disable_env_checker": True, **kwargs, **args.env_kwargs})
    except gym.error.Error as error:
        fail(f"cannot make {args.env_id}: {error}")
    except ImportError as error:
        if "gymnasium-robotics" in str(error):
            fail(f"{args.env_id} no longer installs: use {re.sub(r'-v[0-9]+$', '-v5', args.env_id)}")
        module = args.env_id.rpartition(":")[0]
        if module and f"No module named '{module.split('.')[0]}" in str(error):
            fail(f"cannot make {args.env_id}: there is no module {module} in {Path.cwd()} or among the packages")
        raise
    except TypeError as error:
        if any(f"unexpected keyword argument '{name}'" in str(error) for name in args.env_kwargs):
            fail(f"{args.env_id} does not take these --env-kwargs: {str(error).partition(' was raised')[0]}")
        raise


class Env:
    """An environment with flat float32 observations, which counts its score and can be saved in mid-episode.

    Simulators do not survive pickling, so each episode has a seed, and a resumed run plays its actions again.
    """

    def __init__(self, args: Args, rng: np.random.Generator | None = None, **kwargs: Any) -> None:
        """Without an `rng` for its episodes' seeds, the environment is one for evaluation."""
        self.env = make_env(args, **kwargs)
        self.render, self.close = self.env.render, self.env.close
        self.actions = Actions(args.env_id, self.env.action_space)
        self.space = self.env.observation_space
        if not self.space.is_np_flattenable:
            fail(f"{args.env_id} has the observations {self.space}, which do not flatten into a vector")
        if isinstance(self.space, gym.spaces.Box) and self.space.low.ndim > 1 and np.all(self.space.high == 255):
            fail(f"{args.env_id} has image observations, {self.space.shape}: give it a vector of features instead")
        unlimited = self.env.spec is None or self.env.spec.max_episode_steps is None
        self.evaluation, self.rng = rng is None, rng or np.random.default_rng(0)
        self.step_limit = LONGEST_EPISODE if self.evaluation and unlimited else math.inf
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        self.seed = int(self.rng.integers(2**31)) if seed is None else seed
        self.obs = self.flatten(self.env.reset(seed=self.seed)[0])
        self.score, self.length = 0.0, 0
        self.history: list[Any] = []

    def flatten(self, obs: Any) -> np.ndarray:
        flat = obs if isinstance(self.space, gym.spaces.Box) else gym.spaces.flatten(self.space, obs)
        flat = np.array(flat, np.float32).ravel()  # a copy, as the environment may reuse its array
        if not np.isfinite(flat).all():
            fail("the environment returned an observation that is not finite")
        return flat

    def step(self, action: Any) -> Transition:
        next_obs, reward, terminated, truncated, _ = self.env.step(self.actions.decode(action))
        obs, self.obs, reward = self.obs, self.flatten(next_obs), np.asarray(reward, float).item()
        if not math.isfinite(reward):
            fail(f"the environment returned a reward of {reward}")
        self.score, self.length = self.score + reward, self.length + 1
        self.history.append(np.array(action))
        if self.length == self.step_limit:
            truncated = True
            advice = "to change that, set max_episode_steps in --env-kwargs"
            warnings.warn(f"evaluation cuts episodes at {self.length:,} steps: {advice}", stacklevel=1)
        return Transition(obs, action, reward, self.obs, bool(terminated), bool(terminated or truncated))

    def state_dict(self) -> dict[str, Any]:
        history, obs = torch.from_numpy(np.array(self.history)), torch.from_numpy(self.obs)
        return {"rng": self.rng.bit_generator.state, "seed": self.seed, "history": history, "obs": obs}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state["rng"]
        self.reset(state["seed"])
        ended = any(self.step(action).ended for action in state["history"].numpy())
        if ended or not np.array_equal(self.obs, state["obs"].numpy()):
            say("The environment does not repeat itself from a seed, so the episode in progress starts anew.")
            self.reset()


def evaluate(policy: Policy, envs: list, rng: np.random.Generator) -> list[float]:
    """Plays one episode in each environment, side by side, so that one pass of the network serves them all."""
    for env in envs:
        env.reset(int(rng.integers(2**31)))
    playing = envs
    while playing:
        actions = policy(np.array([env.obs for env in playing]))
        playing = [env for env, action in zip(playing, actions, strict=True) if not env.step(action).ended]
    return [env.score for env in envs]


def film(policy: Policy, env: Any, rng: np.random.Generator) -> Iterator[Callable[[], Any]]:
    """Plays one episode, and at each step yields a function that draws it."""
    env.reset(int(rng.integers(2**31)))
    yield env.render
    while not env.step(policy(env.obs[None])[0]).ended:
        yield env.render
    env.close()


def check_rendering(args: Args) -> None:
    if not args.capture_video:
        return
    if sys.platform == "linux" and "DISPLAY" not in os.environ:
        os.environ.setdefault("MUJOCO_GL", "egl")
    try:
        with make_env(args, render_mode="rgb_array") as env:
            env.reset()
            if np.ndim(env.render()) != 3:  # type: ignore[arg-type]
                raise ValueError("render() gave no picture")
    except Exception as error:
        advice = "It needs the render mode rgb_array. Without a display, MuJoCo needs MUJOCO_GL=egl or osmesa to work."
        fail(f"--capture-video cannot draw {args.env_id}: {error!r}\n{advice}")


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def fail(message: str) -> NoReturn:
    sys.exit(f"error: {message}")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require(args: Args, wanted: str, holds: Callable[[float], bool], *names: str) -> None:
    for name in names:
        value = getattr(args, name)
        if not (math.isfinite(value) and holds(value)):
            fail(f"{flag(name)} must be {wanted}, not {value}")


def check_run_flags(args: Args) -> None:
    require(args, "at least 1", lambda x: x >= 1, "total_timesteps", "threads", "eval_frequency", "eval_episodes")
    require(args, "at least 0", lambda x: x >= 0, "checkpoint_seconds")
    require(args, "from 0 to 2**32 - 1", lambda x: 0 <= x < 2**32, "seed")
    require(args, "from 0 to 1", lambda x: 0 <= x <= 1, "gamma")


def check_memory(needed: int, flags: str = "--buffer-size") -> None:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    if needed > memory:
        fail(f"the buffer needs {needed / 1e9:,.1f} GB and this machine has {memory / 1e9:.1f}: lower {flags}")


def gpu_is_faster(args: Args) -> bool:
    """Runs take turns on a GPU, so a sweep of more than two at a time does better with a core each."""
    return int(os.environ.get("SWEEP_WORKERS", 1)) <= 2


def set_up(args: Args) -> np.random.Generator:
    """Settles the device, tunes it and seeds everything."""
    if args.device == "auto":
        args.device = "cuda" if gpu_is_faster(args) and torch.cuda.is_available() else "cpu"
    try:
        torch.zeros(1, device=args.device).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        fail(f"--device {args.device} is not available ({str(error).splitlines()[0][:100]}): try --device cpu")
    torch.set_num_threads(args.threads)
    torch.set_flush_denormal(True)  # Adam's averages decay into denormal numbers, which are slow
    if platform.libc_ver()[0] == "glibc":
        # Keep freed memory, or every update on pixels faults its pages in again. Fast bins slow small updates down.
        trim_threshold, mmap_threshold, largest_fast_bin = -1, -3, 1
        for setting, size in (trim_threshold, 2**30), (mmap_threshold, 2**25), (largest_fast_bin, 0):
            ctypes.CDLL(None).mallopt(setting, size)
    cpu = torch.cpu.get_capabilities()
    if "AMD" in cpu["cpu_name"] and cpu.get("avx512_f") and not cpu.get("amx_bf16"):
        # MKL multiplies at half speed on these chips. This hands the products to oneDNN, which can lower their
        # precision only on AMX, so they stay float32.
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"  # type: ignore[attr-defined]
    torch.backends.cudnn.deterministic = True  # or the seed would not fix a run on a GPU
    random.seed(args.seed)
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)
    return np.random.default_rng(args.seed)


def compiled(args: Args, *functions: Callable) -> tuple[Callable, ...]:
    """Each function as one graph, of C++ or of CUDA. A changed Python value or tensor shape compiles it again."""
    if not args.compile:
        return functions
    from torch._inductor import cpp_builder, exc  # takes a second, which an uncompiled run is spared
    from torch.utils._triton import has_triton

    device = torch.device(args.device).type
    if device != "cpu" and not (device == "cuda" and has_triton()):
        say(f"Running uncompiled on {args.device}: compiling needs the CPU, or CUDA with Triton.")
        return functions
    try:
        cpp_builder.get_cpp_compiler()
        Path(sysconfig.get_path("include"), "Python.h").stat()
    except (exc.InvalidCxxCompiler, RuntimeError, FileNotFoundError):
        say("Running uncompiled, at about half the speed: compiling needs a C++ compiler and Python's headers.")
        return functions
    torch._dynamo.config.trace_autograd_ops = True  # lets torch.autograd.grad into the graph
    options: dict[str, Any] = {"fallback_random": True}  # draws the same random numbers as an uncompiled run
    if device == "cpu":
        options["cpp_wrapper"] = True  # calls the kernels from C++, not from Python
    else:
        options["triton.cudagraphs"] = True  # launches all the kernels at once
        options["deterministic"] = True  # does not choose between kernels that round differently by timing them
        warnings.filterwarnings("ignore", "TensorFloat32")  # torch's advice to multiply less precisely
    return tuple(torch.compile(function, fullgraph=True, dynamic=False, options=options) for function in functions)


def pack(value: Any, name: str, unused_rows: int = 0) -> Any:
    """`value` as plain data, tagged with its kind, that loads with `weights_only=True`."""
    match value:
        case np.generic():
            return "scalar", value.dtype.str, value.item()
        case None | bool() | int() | float() | str() | bytes():
            return value
        case Tensor():
            return "tensor", value.detach()
        case np.ndarray() if value.dtype.kind in "biuf":
            rows = np.atleast_1d(value)
            return "array", value.shape, torch.from_numpy(np.ascontiguousarray(rows[: len(rows) - unused_rows]))
        case np.random.Generator():
            return "rng", value.bit_generator.state
        case _ if hasattr(value, "state_dict"):
            return "state_dict", value.state_dict()
        case dict():
            return "dict", [(pack(key, name), pack(item, f"{name}[{key!r}]")) for key, item in value.items()]
        case deque():
            return "deque", pack(list(value), name), value.maxlen
        case list() | tuple() | set():
            return "items", type(value).__name__, [pack(item, f"{name}[]") for item in value]
        case _ if type(value).__module__ == __name__:
            capacity, fields = getattr(value, "capacity", 0), {}
            for key, item in vars(value).items():
                is_column = type(value).__name__ == "Storage" and isinstance(item, np.ndarray) and item.ndim > 0
                unused = capacity - value.size if is_column and len(item) >= capacity else 0
                if not isinstance(item, Args):
                    fields[key] = pack(item, f"{name}.{key}", unused)
            return "object", type(value).__name__, fields
    fail(f"{name}, a {type(value).__name__}, cannot be saved: use numbers, arrays, tensors, containers or own classes")


def unpack(saved: Any, live: Any = None) -> Any:
    """Undoes `pack`, into `live` where it can, so that shared objects stay shared and a buffer is not held twice."""
    match saved:
        case "scalar", dtype, number:
            return np.dtype(dtype).type(number)
        case "tensor", tensor:
            if not isinstance(live, Tensor) or (live.shape, live.dtype) != (tensor.shape, tensor.dtype):
                return tensor.to(getattr(live, "device", "cpu"), copy=True)
            live.detach().copy_(tensor)
        case "array", shape, rows:
            if not isinstance(live, np.ndarray) or (live.shape, live.dtype) != (shape, rows.numpy().dtype):
                live = np.zeros(shape, rows.numpy().dtype)
            np.atleast_1d(live)[: len(rows)] = rows.numpy()
        case "rng", state:
            live = live or np.random.default_rng()
            live.bit_generator.state = state
        case "state_dict", state:
            live.load_state_dict(state)
        case "dict", pairs:
            live = {} if live is None else live
            restored = {(key := unpack(packed_key)): unpack(item, live.get(key)) for packed_key, item in pairs}
            live.clear()
            live.update(restored)
        case "deque", items, maxlen:
            return deque(unpack(items, live), maxlen)
        case "items", kind, items:
            build = {"list": list, "tuple": tuple, "set": set}.get(kind) or globals()[kind]._make
            return build(map(unpack, items, itertools.chain(live or (), itertools.repeat(None))))
        case "object", kind, fields:
            live = live if type(live).__name__ == kind else object.__new__(globals()[kind])
            vars(live).update({key: unpack(item, vars(live).get(key)) for key, item in fields.items()})
        case _:
            return saved
    return live


class Run:
    """The run folder: settings, logs, progress, and a checkpoint of `parts` from which the run goes on exactly."""

    FORMAT = 1
    LOG_PERIOD = 500  # steps over which logged values are averaged
    FREE_SETTINGS = ("run_dir", "device", "threads", "compile", "checkpoint_seconds", "capture_video")
    UNRECORDED: ClassVar[dict[str, Any]] = {}  # for a flag that is newer than a checkpoint: the value it ran with

    def __init__(self, args: Args, **parts: Any) -> None:
        self.args, self.parts = args, parts
        self.step = self.previous_step = self.saved_step = self.updates = self.stop_signal = 0
        self.eval_csv = "step,return_mean,return_std,seconds\n"
        self.logged: defaultdict[str, list[float]] = defaultdict(list)
        self.started = time.monotonic()
        self.state()  # what cannot be saved fails now, before there is a folder
        self.folder, self.lock = open_folder(args.env_id, args)
        self.checkpoint = self.folder / "checkpoint.pt"
        if self.checkpoint.exists():
            self.resume()
        elif any((self.folder / name).exists() for name in ("args.json", "eval.csv", "script.py")):
            fail(f"{self.folder} holds files of a run but no checkpoint to go on from: choose another --run-dir")
        else:
            self.save()

    def __enter__(self) -> Self:
        source, recorded = Path(__file__).read_bytes(), sorted(self.folder.glob("script*.py"))
        if not recorded:
            self.write("script.py", source)
        elif recorded[-1].read_bytes() != source and self.step < self.args.total_timesteps:
            self.write(name := f"script_from_step_{self.step:010}.py", source)
            say(f"The script has been edited since this run began. Going on with the new text, recorded as {name}.")
        self.write("args.json", describe(self.args, self.FORMAT).encode())
        self.write("eval.csv", self.eval_csv.encode())
        while any(self.folder.glob(f"events.*.{int(time.time())}.*")):  # TensorBoard orders its files by this second
            time.sleep(0.1)
        self.writer = SummaryWriter(str(self.folder), purge_step=self.step and self.step + 1)
        self.writer.add_text("hyperparameters", settings_table(self.args), self.step)
        say(f"{f'Resuming at step {self.step:,} in' if self.step else 'Logging to'} {self.folder}")
        self.bar = tqdm(total=self.args.total_timesteps, initial=self.step, unit="step", disable=None, smoothing=0.1)
        self.handlers = {number: signal.signal(number, self.on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)
        self.bar.close()
        kept = f"Stopped at step {self.step:,}; the checkpoint holds step {self.saved_step:,}."
        with contextlib.suppress(OSError):
            self.writer.close()
        self.lock.release()
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            fail(f"the disk is full: make room, then run again.\n{kept}")
        if isinstance(error, SystemExit) and isinstance(error.code, str):
            sys.exit(f"{error.code}\n{kept}")
        if self.stop_signal and error:  # which may be the compiler's, as it gets the Ctrl-C too
            say(f"{kept} To go on, run the same command with --run-dir {shlex.quote(str(self.folder))}")
            sys.exit(128 + self.stop_signal)

    def on_signal(self, number: int, frame: object) -> None:
        self.stop_signal = number
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C ends the run at once

    def steps(self, stride: int = 1) -> Iterator[int]:
        """Counts environment steps. Between two of them, where the state is whole, it logs, saves and stops."""
        saved_at = logged_at = reported_at = time.monotonic()
        logged_step = self.step
        while self.step < self.args.total_timesteps:
            self.previous_step, self.step = self.step, self.step + stride
            yield self.step
            now, finished = time.monotonic(), self.step >= self.args.total_timesteps
            if self.is_due(self.LOG_PERIOD):
                self.log({"charts/SPS": (self.step - logged_step) / max(now - logged_at, 1e-6)})
                for tag, values in self.logged.items():
                    self.writer.add_scalar(tag, sum(values) / len(values), self.step)
                self.logged.clear()
                self.bar.update(self.step - self.bar.n)
                logged_at, logged_step = now, self.step
                if self.bar.disable and (finished or now - reported_at > 10):
                    say(f"step {self.step:,} of {self.args.total_timesteps:,}{self.latest_evaluation()}")
                    reported_at = now
            if finished or self.stop_signal or now - saved_at >= self.args.checkpoint_seconds:
                self.writer.flush()
                self.save()
                saved_at = time.monotonic()
                if self.stop_signal and not finished:
                    raise KeyboardInterrupt
        if not self.updates:
            say("No update took place: the run ended before learning began. Raise --total-timesteps.")

    def is_due(self, period: int) -> bool:
        return self.step // period > self.previous_step // period or self.step >= self.args.total_timesteps

    def log(self, values: Mapping[str, SupportsFloat]) -> None:
        for tag, value in values.items():
            self.logged[tag].append(float(value))

    def log_update(self, losses: Mapping[str, Tensor]) -> None:
        self.updates += 1
        for tag, loss in losses.items():
            if not math.isfinite(value := loss.item()):
                fail(f"{tag} became {value}: try a lower --learning-rate, or smaller rewards and observations")
            self.logged[tag].append(value)

    def log_episode(self, score: float, length: float) -> None:
        self.writer.add_scalar("charts/episodic_return", score, self.step)
        self.writer.add_scalar("charts/episodic_length", length, self.step)

    def evaluation_rng(self) -> np.random.Generator:
        return np.random.default_rng([self.args.seed, self.step])

    def log_evaluation(self, returns: list[float]) -> None:
        row = f"{self.step},{np.mean(returns)},{np.std(returns)},{time.monotonic() - self.started:.2f}\n"
        self.eval_csv += row
        with (self.folder / "eval.csv").open("ab") as file:
            file.write(row.encode())
        self.writer.add_scalar("eval/episodic_return", np.mean(returns), self.step)
        self.bar.set_postfix_str(self.latest_evaluation().lstrip(", "), refresh=False)

    def latest_evaluation(self) -> str:
        rows = self.eval_csv.splitlines()[1:]
        return f", evaluation return {float(rows[-1].split(',')[1]):,.1f}" if rows else ""

    def save_video(self, scenes: Iterable[Callable[[], Any]]) -> None:
        frames, stride = [], 1
        for step, draw in enumerate(scenes):
            if step % stride == 0:
                frames.append(np.array(draw()))
            if len(frames) > 600:  # a long episode is thinned out, so that memory stays bounded
                frames, stride = frames[::2], stride * 2
        imageio.imwrite(self.folder / "video.gif", frames, duration=40, loop=0)
        say(f"Saved {self.folder / 'video.gif'}")

    def write(self, name: str, content: bytes | dict[str, Any]) -> None:
        """Replaces a file whole or not at all."""
        partial = self.folder / f"{name}.partial"
        try:
            with partial.open("wb") as file:
                file.write(content) if isinstance(content, bytes) else torch.save(content, file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.folder / name)
        except (OSError, RuntimeError) as error:
            partial.unlink(missing_ok=True)
            reason = getattr(error, "strerror", "the disk seems to be full")  # torch's own message does not say
            fail(f"cannot write {self.folder / name} ({reason}): make room, then run again")

    def state(self) -> dict[str, Any]:
        return {
            "format": self.FORMAT,
            "args": json.loads(json.dumps(vars(self.args), default=str)),
            "progress": (self.step, self.updates, self.eval_csv, time.monotonic() - self.started),
            "parts": {name: pack(part, name) for name, part in self.parts.items()},
            "rngs": pack((random.getstate(), np.random.get_state(), torch.get_rng_state()), "rngs"),
            "cuda_rng": torch.cuda.get_rng_state(self.args.device) if self.args.device.startswith("cuda") else None,
        }

    def save(self) -> None:
        self.write(self.checkpoint.name, self.state())
        self.saved_step = self.step

    def resume(self) -> None:
        try:
            with zipfile.ZipFile(self.checkpoint) as archive:
                if archive.testzip():  # torch.load does not look at the checksums
                    raise zipfile.BadZipFile("wrong checksum")
            state = torch.load(self.checkpoint, map_location="cpu", weights_only=True, mmap=True)
            saved_format, before, now = state["format"], self.UNRECORDED | state["args"], self.state()["args"]
        except Exception as error:
            fail(f"{self.checkpoint} is damaged ({type(error).__name__}): restore a copy, or choose another --run-dir")
        if saved_format > self.FORMAT:
            fail(f"{self.checkpoint} has format {saved_format}: it needs a newer version of this script")
        before["total_timesteps"] = max(before["total_timesteps"], now["total_timesteps"])  # a run may be extended
        changed = [name for name in before if name not in self.FREE_SETTINGS and before[name] != now.get(name)]
        if changed:
            differences = "; ".join(f"{flag(name)} was {before[name]}, not {now.get(name)}" for name in changed)
            fail(f"{self.folder} has other settings: {differences}\nUse those, or choose another --run-dir.")
        for name, part in self.parts.items():
            unpack(state["parts"][name], part)
        python_rng, numpy_rng, torch_rng = unpack(state["rngs"])
        random.setstate(python_rng)
        np.random.set_state(numpy_rng)
        torch.set_rng_state(torch_rng)
        if self.args.device.startswith("cuda") and state.get("cuda_rng") is not None:
            torch.cuda.set_rng_state(state["cuda_rng"], self.args.device)
        self.step, self.updates, self.eval_csv, seconds = state["progress"]
        self.saved_step, self.started = self.step, self.started - seconds


def new_folder(env_id: str, args: Args) -> Path:
    name = re.sub(r"[^\w.-]", "_", f"{env_id}__{args.exp_name}__{args.seed}__{time.strftime('%Y%m%d-%H%M%S')}")
    folder = Path("runs", name)
    for twin in itertools.count(2):
        try:
            folder.mkdir(parents=True)
            break
        except FileExistsError:
            folder = Path("runs", f"{name}-{twin}")
    return folder


def open_folder(env_id: str, args: Args) -> tuple[Path, filelock.BaseFileLock]:
    try:
        folder = Path(args.run_dir).expanduser() if args.run_dir else new_folder(env_id, args)
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / ".lock")
        lock.acquire(timeout=0)
    except filelock.Timeout:
        fail(f"another process is running in {folder}: stop it, or choose another --run-dir")
    except OSError as error:
        fail(f"cannot use the run folder ({error}): choose another --run-dir")
    return folder, lock


def describe(args: Args, folder_format: int) -> str:
    installed = importlib.metadata.distributions
    names = "torch", "numpy", "gymnasium", "mujoco", "ale-py"
    versions = {name: package.version for name in names for package in installed(name=name)}
    return json.dumps({**vars(args), "versions": versions, "format": folder_format}, indent=2, default=str) + "\n"


def settings_table(args: Args) -> str:
    cells = {name: str(value).replace("|", r"\|") for name, value in vars(args).items()}
    return "|param|value|\n|-|-|\n" + "\n".join(f"|{name}|`{value}`|" for name, value in cells.items())


def parse_args() -> Args:
    def whole_number(words: list[str]) -> int:
        if not (number := float(words[0])).is_integer():  # through float, so that 1e6 is taken
            raise ValueError(f"{words[0]} is not a whole number")
        return int(number)

    def json_object(words: list[str]) -> dict:
        try:
            return {**json.loads(words[0])}
        except (TypeError, ValueError):
            fail(f"""--env-kwargs must be a JSON object such as '{{"max_episode_steps": 200}}', not {words[0]}""")

    Spec, registry = tyro.constructors.PrimitiveConstructorSpec, tyro.constructors.ConstructorRegistry()
    specs: dict = {
        int: Spec(1, "INT", whole_number, lambda value: isinstance(value, int), lambda value: [str(value)]),
        dict: Spec(1, "JSON", json_object, lambda value: isinstance(value, dict), lambda value: [json.dumps(value)]),
    }
    registry.primitive_rule(lambda field: specs.get(field.type))
    return tyro.cli(Args, description=__doc__, registry=registry)


def main() -> None:
    sys.path.append(os.getcwd())  # for --env-id my_module:MyEnv-v0
    train(parse_args())


if __name__ == "__main__":
    main()
