# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.13,<2.15", "gymnasium>=1.4,<2", "ale-py>=0.12.1,<0.13", "numpy>=2.4", "tyro>=1.0.17",
#                 "tensorboard>=2.22", "tqdm", "imageio", "filelock"]
# ///
"""Synchronous advantage actor-critic (A2C) on Atari: the on-policy baseline, without replay.

Several games run in parallel. Every few steps, one gradient step raises the probability of actions with a positive
advantage, and the experience is discarded.

    python a2c_atari.py --env-id ALE/Breakout-v5
    python a2c_atari.py --env-id MsPacmanNoFrameskip-v4 --num-envs 64 --total-timesteps 4e7

Mnih et al., arXiv 1602.01783, with synchronous actors. GAE: Schulman et al., arXiv 1506.02438.
Shapes: T steps in each of N environments make a batch of size B; A is the number of actions.
"""

import contextlib
import copy
import ctypes
import dataclasses
import errno
import functools
import gc
import importlib.metadata
import inspect
import io
import itertools
import json
import math
import operator
import os
import pickle
import platform
import random
import re
import shlex
import signal
import sys
import time
import types
import warnings
import zipfile
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, SupportsFloat

os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # before torch loads: its spinning threads would delay the emulators

import ale_py
import filelock
import gymnasium as gym
import imageio.v3 as imageio
import numpy as np
import torch
import torch._dynamo  # loads Triton, which crashes if an environment's renderer has loaded Mesa first
import tyro
from torch import Tensor, nn, optim
from torch.utils import _pytree as pytree
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm


@dataclasses.dataclass
class Args:
    env_id: str = "ALE/Breakout-v5"  # an Atari game: ALE/*-v5 or *NoFrameskip-v4
    env_kwargs: dict = dataclasses.field(default_factory=dict)  # keyword arguments of the emulator, as a JSON object
    seed: int = 1  # seed of all random number generators
    total_timesteps: int = 10_000_000  # environment steps, summed over the environments
    exp_name: str = Path(__file__).stem  # method name in run directories and reports
    run_dir: str | None = None  # a new directory in runs/ if unset; one with a checkpoint is resumed
    device: str = "auto"  # auto, or any torch device
    threads: int = torch.get_num_threads()  # threads of torch and of the emulators
    compile: bool = True  # compile the optimizer step; needs a C++ compiler
    eval_frequency: int = 200_000  # steps between evaluations
    eval_episodes: int = 5  # episodes per evaluation; 0 disables evaluation
    eval_only: bool = False  # evaluate the checkpoint in --run-dir, without training
    checkpoint_seconds: float = 120.0  # time between checkpoints
    capture_video: bool = False  # save a GIF of one evaluation episode at the end
    save_model: bool = False  # export the deterministic policy to policy.pt2 at the end

    gamma: float = 0.99  # discount factor
    learning_rate: float = 7e-4  # learning rate of RMSprop
    anneal_lr: bool = False  # decay the learning rate linearly to 1e-7
    hidden_size: int = 512  # units in the fully connected hidden layer
    num_envs: int = 16  # N: parallel environments
    num_steps: int = 5  # T: steps per environment between updates
    gae_lambda: float = 1.0  # lambda of GAE; 1 gives n-step returns
    ent_coef: float = 0.01  # coefficient of the entropy bonus
    vf_coef: float = 0.25  # coefficient of the value loss
    max_grad_norm: float = 0.5  # gradient norm at which to clip

    def validate(self) -> None:
        check_common_args(self)
        check_range(self, "num_envs", "num_steps", at_least=1)
        check_range(self, "learning_rate", "max_grad_norm", above=0)
        check_range(self, "ent_coef", "vf_coef", at_least=0)
        check_range(self, "gae_lambda", at_least=0, at_most=1)
        check_memory(64 * 3136 * self.hidden_size, "--hidden-size")
        check_memory(self.num_envs * (self.num_steps + 4) * 400_000, "--num-envs or --num-steps")  # mostly activations


def make_env(args: Args, num_envs: int) -> gym.vector.VectorEnv:
    """Creates training or evaluation environments. A finished game restarts within the same step."""
    envs: gym.vector.VectorEnv = AtariVectorEnv(args, num_envs, autoreset_mode="SameStep")
    envs = gym.wrappers.vector.RecordEpisodeStatistics(envs, stats_key="episode_statistics")
    # Add your own vector wrappers here. Logged returns are those of the environment above.
    return envs


class Batch(NamedTuple):
    features: Tensor  # (B, 3136), the CNN's output while acting, with its graph: the weights have not changed since
    action: Tensor  # (B,)
    returns: Tensor  # (B,)


class Rollout:
    """The latest T steps of the N environments."""

    def __init__(self, args: Args) -> None:
        shape = args.num_steps, args.num_envs
        self.args = args
        self.features: list[Tensor] = []
        self.action = np.zeros(shape, np.int64)
        self.value = np.zeros(shape, np.float32)
        self.reward = np.zeros(shape, np.float32)
        self.done = np.zeros(shape, bool)
        self.bootstrap_value = np.zeros(shape, np.float32)  # where done: the final observation's value if truncated

    def collect(self, envs: "EpisodicLifeVectorEnv", agent: "Agent") -> Iterator[dict[str, float]]:
        """Runs T steps, and yields the statistics of each finished game."""
        self.features.clear()
        for t in range(self.args.num_steps):
            self.action[t], self.value[t], features = agent.get_action_and_value(envs.obs)
            self.features.append(features)
            _, reward, terminated, truncated, info = envs.step(self.action[t])
            self.reward[t] = np.sign(reward)
            self.done[t] = terminated | truncated
            self.bootstrap_value[t] = 0
            if (is_timeout := truncated & ~terminated).any():  # elsewhere final_obs may be uninitialized memory
                self.bootstrap_value[t, is_timeout] = agent.get_value(info["final_obs"][is_timeout])
            for i in np.flatnonzero(info.get("_episode_statistics", False)):
                yield {key: values[i] for key, values in info["episode_statistics"].items()}

    def compute_returns(self, last_value: np.ndarray) -> np.ndarray:
        """(T, N) lambda-returns: G_t = r_t + gamma ((1 - lambda) V_t+1 + lambda G_t+1)."""
        returns = np.zeros_like(self.reward)
        next_return = last_value
        for t in reversed(range(len(returns))):
            returns[t] = self.reward[t] + self.args.gamma * np.where(self.done[t], self.bootstrap_value[t], next_return)
            next_return = (1 - self.args.gae_lambda) * self.value[t] + self.args.gae_lambda * returns[t]
        return returns

    def make_batch(self, last_value: np.ndarray) -> Batch:
        action, returns = to_tensors([self.action, self.compute_returns(last_value)], self.args.device)
        return Batch(torch.cat(self.features), action.flatten(), returns.flatten())


class NatureCNN(nn.Module):
    """(B, 4, 84, 84) uint8 -> (B, 3136) features (Mnih et al., Nature 518, 2015)."""

    out_features = 3136

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList([nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3, 1)])

    def forward(self, frames: Tensor) -> Tensor:
        x = frames.contiguous(memory_format=torch.channels_last) / 255  # the fastest layout for convolutions
        for layer in self.layers:
            x = layer(x).relu()
        return x.permute(0, 2, 3, 1).flatten(1)


class ActorCritic(nn.Module):
    def __init__(self, num_actions: int, hidden_size: int) -> None:
        super().__init__()
        self.cnn = NatureCNN()
        self.hidden = nn.Linear(self.cnn.out_features, hidden_size)
        self.actor = nn.Linear(hidden_size, num_actions)
        self.critic = nn.Linear(hidden_size, 1)
        self.reset_parameters()
        self.cnn.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        gains = {self.actor: 0.01, self.critic: 1.0}  # the actor's small gain makes the initial policy uniform
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                weight = nn.init.orthogonal_(torch.empty(layer.weight.shape), gains.get(layer, math.sqrt(2)))  # type: ignore[arg-type]
                layer.weight.copy_(weight)  # orthogonal_ cannot write into a channels-last tensor
                nn.init.zeros_(layer.bias)  # type: ignore[arg-type]

    def apply_heads(self, features: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.hidden(features).relu()
        return self.actor(hidden), self.critic(hidden).flatten()  # (B, A) logits, (B,) values

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        return self.apply_heads(self.cnn(obs))


class TensorFlowRMSprop(optim.Optimizer):
    """Published A2C scores use this variant: eps is inside the root, and the mean square starts at 1."""

    def __init__(self, params: Any, lr: float, alpha: float = 0.99, eps: float = 1e-5) -> None:
        super().__init__(params, {"lr": lr, "alpha": alpha, "eps": eps})
        for group in self.param_groups:
            for param in group["params"]:
                self.state[param]["square_avg"] = fixed(torch.ones_like(param))

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    square_avg = self.state[param]["square_avg"]
                    square_avg.lerp_(param.grad.square(), 1 - group["alpha"])
                    param.sub_(group["lr"] * param.grad * (square_avg + group["eps"]).rsqrt())


class Agent:
    def __init__(self, args: Args, num_actions: int) -> None:
        self.args = args
        self.network = ActorCritic(num_actions, args.hidden_size).to(args.device)
        self.initialize_training_state()

    def initialize_training_state(self) -> None:
        self.optimizer = TensorFlowRMSprop(self.network.parameters(), lr=self.args.learning_rate)

    def reset_parameters(self) -> None:
        reset_networks(self)
        self.initialize_training_state()

    def get_action_and_value(self, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray, Tensor]:
        """Also returns the CNN's features, which save the update a second forward pass."""
        features = self.network.cnn(to_tensor(obs, self.args.device))
        with torch.no_grad():
            logits, value = self.network.apply_heads(features)
        action, value = to_cpu((sample_categorical(logits), value), self.args.device)
        return action.numpy(), value.numpy(), features

    @torch.no_grad()
    def get_value(self, obs: np.ndarray) -> np.ndarray:
        return self.network(to_tensor(obs, self.args.device))[1].numpy(force=True)

    @torch.no_grad()
    def get_deterministic_action(self, obs: Tensor) -> Tensor:
        return self.network(obs)[0].argmax(1)

    def update(self, batch: Batch) -> dict[str, Tensor]:
        """One step of Algorithm S3 for all environments together. Returns the metrics."""
        logits, value = self.network.apply_heads(batch.features)
        log_pi = logits.log_softmax(1)
        advantage = batch.returns - value
        policy_loss = -(advantage.detach() * gather_action_values(log_pi, batch.action)).mean()
        value_loss = advantage.square().mean()
        entropy = -(log_pi.exp() * log_pi).sum(1).mean()
        compute_gradients(policy_loss + self.args.vf_coef * value_loss - self.args.ent_coef * entropy, self.optimizer)
        run_update(self.step_optimizer)
        variance_ratio = advantage.detach().var(correction=0) / batch.returns.var(correction=0).clamp(min=1e-8)
        return {
            "losses/policy_loss": policy_loss.detach(),
            "losses/value_loss": value_loss.detach(),
            "losses/entropy": entropy.detach(),
            "losses/explained_variance": (1 - variance_ratio).clamp(min=-1),  # unbounded below for equal returns
        }

    def step_optimizer(self) -> None:
        nn.utils.clip_grad_norm_(self.network.parameters(), self.args.max_grad_norm)
        apply_gradients(self.optimizer)


def sample_categorical(logits: Tensor) -> Tensor:
    """Samples from softmax(logits) by the Gumbel-max trick: (B, A) -> (B,)."""
    return (logits - torch.rand_like(logits).log().neg().log()).argmax(1)


def gather_action_values(values: Tensor, action: Tensor) -> Tensor:
    """(..., B, A) -> (..., B). Unlike gather, a mask has a gradient that fuses and is deterministic on CUDA."""
    return (values * (action[:, None] == torch.arange(values.shape[-1], device=values.device))).sum(-1)


def linear_schedule(start: float, end: float, duration: float, step: int) -> float:
    return start + (end - start) * min(step / duration, 1)


class EpisodeStatistics:
    def __init__(self) -> None:
        self.max_return = -math.inf
        self.recent_returns: deque[float] = deque(maxlen=100)

    def add(self, episodic_return: float) -> dict[str, float]:
        self.max_return = max(self.max_return, episodic_return)
        self.recent_returns.append(episodic_return)
        mean_return = sum(self.recent_returns) / len(self.recent_returns)
        return {"charts/high_score": self.max_return, "charts/mean_score": mean_return}


def train(args: Args) -> None:
    args.validate()
    check_atari(args)
    evaluator = Evaluator(args, make_eval_env)
    configure_torch(args, prefer_gpu=True)
    seed_everything(args.seed)
    envs = EpisodicLifeVectorEnv(make_env(args, args.num_envs), args.seed)
    agent = Agent(args, gym.spaces.flatdim(envs.single_action_space))
    rollout = Rollout(args)
    statistics = EpisodeStatistics()
    stride = args.num_steps * args.num_envs

    with open_run(args, lambda: {"agent": agent, "statistics": statistics, "env": envs}, stride) as (steps, logger):
        for step in steps:
            for episode in rollout.collect(envs, agent):
                logger.log_episode({"episode_statistics": episode})
                logger.log(statistics.add(episode["r"]))
            if args.anneal_lr:
                learning_rate = linear_schedule(args.learning_rate, 1e-7, args.total_timesteps, step - stride)
                agent.optimizer.param_groups[0]["lr"] = learning_rate
            metrics = agent.update(rollout.make_batch(last_value=agent.get_value(envs.obs)))
            logger.log_update(to_cpu(metrics, args.device))
            logger.log({"charts/learning_rate": agent.optimizer.param_groups[0]["lr"]})

            if logger.progress.is_due(args.eval_frequency):
                logger.log_evaluation(*evaluator.evaluate(agent.get_deterministic_action, envs, step))
                logger.writer.add_image("charts/input_frames", np.hstack(envs.obs[0]), step, dataformats="HW")
                if statistics.recent_returns:
                    logger.writer.add_histogram("charts/scores", np.array(statistics.recent_returns), step)
    evaluator.finish(agent.get_deterministic_action, envs)


# ---- Infrastructure: nothing below is specific to the algorithm. ----


def print_message(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def exit_with_error(message: str) -> NoReturn:
    sys.exit(f"error: {message}")


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_range(args: Args, *names: str, **bounds: float) -> None:
    comparisons = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}
    for name in names:
        value = getattr(args, name)
        if value is None:
            continue
        if not math.isfinite(value) or not all(comparisons[kind](value, bound) for kind, bound in bounds.items()):
            expected = " and ".join(f"{kind.replace('_', ' ')} {bound}" for kind, bound in bounds.items())
            exit_with_error(f"{format_flag(name)} must be {expected or 'finite'}, not {value}")


def check_common_args(args: Args) -> None:
    check_range(args, "total_timesteps", "eval_frequency", "hidden_size", at_least=1)
    check_range(args, "eval_episodes", at_least=int(args.eval_only), at_most=100_000)
    check_range(args, "threads", at_least=1, at_most=1024)
    check_range(args, "checkpoint_seconds", at_least=0)
    check_range(args, "seed", at_least=0, below=2**32)
    check_range(args, "gamma", at_least=0, at_most=1)


def check_memory(byte_count: int, flags: str, root: Path = Path("/")) -> None:
    """Compares byte_count with the physical memory and the cgroup limits that Slurm and containers set."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf]
    cgroups = "".join(path.read_text() for path in root.glob("proc/self/cgroup"))
    for controller, group in re.findall(r":(memory|):/(.*)", cgroups):  # the controller is empty in cgroup v2
        for directory in Path(group), *Path(group).parents:
            path = root / "sys/fs/cgroup" / controller / directory
            path /= "memory.limit_in_bytes" if controller else "memory.max"
            with contextlib.suppress(OSError, ValueError):  # no limit
                limits.append(int(path.read_text()))
    required = byte_count + 0.4e9  # with Python and torch
    if required > min(limits):
        exit_with_error(f"the run needs {required / 1e9:,.1f} GB of memory, of {min(limits) / 1e9:.1f}: lower {flags}")


def configure_torch(args: Args, prefer_gpu: bool) -> None:
    if args.device == "auto":
        args.device = "cuda" if prefer_gpu and torch.cuda.is_available() else "cpu"
    try:
        torch.zeros(1, device=args.device).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        exit_with_error(f"--device {args.device} is not available ({str(error).splitlines()[0][:100]}): use cpu")
    args.compile &= torch.device(args.device).type in ("cpu", "cuda")
    torch.set_num_threads(args.threads)
    torch.set_flush_denormal(True)  # optimizer moments decay into denormal numbers, which are slow
    if platform.libc_ver()[0] == "glibc":
        # M_TRIM_THRESHOLD and M_MMAP_THRESHOLD avoid page faults in every update; M_MXFAST = 0 speeds up small ones.
        for parameter, value in {-1: 2**30, -3: 2**25, 1: 0}.items():
            ctypes.CDLL(None).mallopt(parameter, value)
    cpu = torch.cpu.get_capabilities()
    if "AMD" in cpu["cpu_name"] and cpu.get("avx512_f") and not cpu.get("amx_bf16"):
        # Selects oneDNN, which is twice as fast as MKL on these CPUs. Without AMX it stays in float32.
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"  # type: ignore[attr-defined]
    torch.backends.cudnn.deterministic = True
    # Inductor suggests lower precision, and schedulers do not see the step in apply_gradients.
    warnings.filterwarnings("ignore", "TensorFloat32|Detected call of `lr_scheduler")


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def get_rng_states(device: str) -> tuple:
    cuda_state = torch.cuda.get_rng_state(device) if "cuda" in device else None
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), cuda_state


def set_rng_states(states: tuple, device: str) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
    if "cuda" in device and states[3] is not None:
        torch.cuda.set_rng_state(states[3], device)


def to_tensor(array: np.ndarray, device: str) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor if device == "cpu" else tensor.to(device, non_blocking=True)  # `to` is slow even as a no-op


def to_tensors(arrays: list[np.ndarray], device: str) -> list[Tensor]:
    """Moves arrays to device in one transfer, without a synchronization."""
    tensors = [torch.from_numpy(array) for array in arrays]
    if device == "cpu":
        return tensors
    sizes = [8 * math.ceil(array.nbytes / 8) for array in arrays]  # keeps every dtype aligned
    packed = bytearray().join(array.tobytes().ljust(size) for array, size in zip(arrays, sizes, strict=True))
    chunks = to_tensor(np.frombuffer(packed, np.uint8), device).split(sizes)
    pairs = zip(chunks, tensors, strict=True)
    return [chunk[: tensor.nbytes].view(tensor.dtype).view(tensor.shape) for chunk, tensor in pairs]


def to_cpu(outputs: Any, device: str) -> Any:
    """Moves nested tensors from device in one transfer, and so with one synchronization."""
    if device == "cpu" or outputs is None:
        return outputs
    tensors, structure = pytree.tree_flatten(outputs)
    chunks = torch.cat([tensor.flatten() for tensor in tensors]).cpu().split([tensor.numel() for tensor in tensors])
    moved = [chunk.view(tensor.shape).to(tensor.dtype) for chunk, tensor in zip(chunks, tensors, strict=True)]
    return pytree.tree_unflatten(moved, structure)


def reset_networks(agent: Agent) -> None:
    """Calls reset_parameters on every layer of agent, on children before their parent."""
    networks = nn.ModuleList(value for value in vars(agent).values() if isinstance(value, nn.Module))
    for module in reversed(list(networks.modules())):
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()  # type: ignore[operator]


def fixed(tensor: Tensor) -> Tensor:
    """Marks a tensor that the update modifies in place, which a CUDA graph allows only for a Parameter."""
    return nn.Parameter(tensor, requires_grad=False)


def compute_gradients(loss: Tensor, optimizer: optim.Optimizer) -> None:
    """optimizer.zero_grad() and loss.backward(), for that optimizer's parameters and without a graph break."""
    params = [param for group in optimizer.param_groups for param in group["params"] if param.requires_grad]
    if all(isinstance(param.grad, nn.Parameter) for param in params):  # allocated for a graph by prepare_optimizer
        for param, gradient in zip(params, torch.autograd.grad(loss, params), strict=True):
            param.grad.copy_(gradient)
    else:
        for param in params:
            param.grad = None
        loss.backward(inputs=params)


@torch.no_grad()
def apply_gradients(optimizer: optim.Optimizer) -> None:
    """optimizer.step(), without the decorators that break a compiled graph."""
    inspect.unwrap(type(optimizer).step)(optimizer)


def prepare_optimizer(optimizer: optim.Optimizer, args: Args) -> None:
    """Allocates what a graph cannot, and refuses hooks that would be skipped."""
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        exit_with_error("apply_gradients skips optimizer hooks: call the hook in Agent.update")
    for group in optimizer.param_groups:
        if isinstance(optimizer, optim.Adam):
            group["fused"] = not args.compile  # the fastest eager kernel, which cannot be traced
        if args.compile and not isinstance(group["lr"], Tensor):
            # A float would recompile at every change, and a tensor of shape () would be traced twice.
            group["lr"] = torch.tensor([group["lr"]], dtype=torch.float64, device=args.device)
        for param in group["params"]:
            if param._post_accumulate_grad_hooks or (param._backward_hooks and args.compile):
                exit_with_error("gradient hooks run only with Tensor.register_hook and --no-compile")
            if not param.requires_grad:
                param.grad = None
            elif args.compile and not isinstance(param.grad, nn.Parameter):
                param.grad = fixed(torch.zeros_like(param) if param.grad is None else param.grad)


def call_function(function: Callable, inputs: tuple) -> Any:
    return function(*inputs)


@functools.cache
def compile_function(function: Callable, device: str) -> tuple[types.CodeType, Callable]:
    """Returns the code object on which Dynamo caches the graphs of function, and the compiled call_function."""
    torch._dynamo.config.trace_autograd_ops = True  # traces torch.autograd.grad
    torch._dynamo.config.skip_nnmodule_hook_guards = False  # recompiles when a module hook is added
    torch._dynamo.config.use_lamba_guard_for_object_aliasing = False  # the same guards in C++
    torch._dynamo.config.record_runtime_overhead = False  # no profiler annotation in every call
    options: dict[str, Any] = {"fallback_random": True}  # the same random numbers as in eager mode
    if torch.device(device).type == "cpu":
        options["cpp_wrapper"] = True  # calls the kernels from C++
        options["size_asserts"] = False  # Dynamo's guards have already checked the inputs
        if function.__name__ == "get_action":  # fuses products at batch size 1; it would slow down an update
            options["post_grad_fusion_options"] = {"decompose_mm_pass": {}}
        options["realize_opcount_threshold"] = 8  # computes Adam's bias correction outside the element loop
    else:
        options["triton.cudagraphs"] = True
        options["deterministic"] = True  # no autotuning among kernels that round differently
    code = call_function.__code__.replace()  # a copy, so that each function has its own cache and recompile limit
    return code, torch.compile(types.FunctionType(code, globals()), fullgraph=True, dynamic=False, options=options)


def call_compiled(method: Any, *inputs: Any) -> Any:
    """Calls a method of Agent as one compiled graph. A changed Python value or tensor shape recompiles it."""
    agent = method.__self__
    if not agent.args.compile:
        return method(*inputs)
    code, compiled = compile_function(method.__func__, agent.args.device)
    arguments = {"function": method.__func__, "inputs": (agent, *inputs)}
    if agent.args.device == "cpu":  # skips the slow wrapper of torch.compile, but none of its guards
        for entry in torch._dynamo.eval_frame._debug_get_cache_entry_list(code):
            if entry.code and entry.guard_manager.check(arguments):
                return types.FunctionType(entry.code, globals())(**arguments)
    try:
        return compiled(**arguments)
    except torch._dynamo.exc.ShortenTraceback as error:  # the backend failed, before any part of the graph ran
        reason = " ".join(str(error).split())[:100]
        print_message(f"Running uncompiled ({reason}): see the compiler requirements in docs/editing.md.")
        agent.args.compile = False
        return run_update(method, *inputs)
    except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
        details = re.sub(r"(?m)^( *(Hint|Developer|For more|Set TORCH).*|\s*)\n", "", f"{error}\n")
        exit_with_error(f"{details}{method.__qualname__} cannot be compiled: fix the above, or use --no-compile.")


def run_update(method: Any, *inputs: Any) -> Any:
    """Calls a method of Agent that steps optimizers, and returns its outputs on the CPU."""
    args = method.__self__.args
    for optimizer in vars(method.__self__).values():
        if isinstance(optimizer, optim.Optimizer):
            prepare_optimizer(optimizer, args)
            if args.compile and "is_traced" not in vars(optimizer):
                vars(optimizer)["is_traced"] = True
                code, _ = compile_function(method.__func__, args.device)
                torch._dynamo.reset_code(code)  # or each reset would count toward the recompile limit
    return to_cpu(call_compiled(method, *inputs), args.device)


OPEN_ENVS = contextlib.ExitStack()  # main closes them, also after an error or a signal


def convert_observation(obs: Any) -> np.ndarray:
    """Returns a copy, because an environment may reuse its array. Vectors and floats become float32."""
    obs = np.asarray(obs)
    obs = obs.astype(np.float32 if obs.ndim == 1 or obs.dtype.kind == "f" else obs.dtype)
    if obs.dtype.kind == "f" and not np.isfinite(obs).all():
        exit_with_error("the environment returned an observation that is not finite")
    return obs


def get_atari_kwargs(args: Args) -> dict[str, Any] | None:
    """Returns the emulator's settings for --env-id and --env-kwargs, or None if the id is not an Atari game."""
    name = args.env_id.removeprefix("ale_py:")
    spec = gym.registry.get(name) or gym.registry.get(f"{name}-v5") or gym.registry.get(f"{name}-v4")
    if spec is None or spec.entry_point != "ale_py.env:AtariEnv":
        return None
    if not isinstance(args.env_kwargs.get("frameskip", spec.kwargs["frameskip"]), int):
        game = spec.name
        exit_with_error(f"{spec.id} has a random frame skip: use ALE/{game}-v5 or {game}NoFrameskip-v{spec.version}")
    for key in args.env_kwargs.keys() & {"reward_clipping", "life_loss_info", "episodic_life", "autoreset_mode"}:
        exit_with_error(f"--env-kwargs cannot set {key}: the script clips rewards and ends episodes itself")
    if args.env_kwargs.get("max_num_frames_per_episode", 1) < 1:
        exit_with_error("max_num_frames_per_episode in --env-kwargs must be at least 1")
    return {"obs_type": "rgb"} | spec.kwargs | {"frameskip": 4} | args.env_kwargs


def has_atari_pixels(args: Args) -> bool:
    kwargs = get_atari_kwargs(args)
    return kwargs is not None and kwargs["obs_type"] != "ram"


def check_atari(args: Args) -> None:
    if not has_atari_pixels(args):
        remedy = "use an id such as ALE/Breakout-v5, or dqn_per.py or sac_continuous.py for other environments"
        exit_with_error(f"{args.env_id} is not an Atari game with pixel observations: {remedy}")


class AtariVectorEnv(ale_py.AtariVectorEnv):
    """Whole games with raw rewards, preprocessed by ALE into stacks of four 84 x 84 grayscale frames."""

    def __init__(self, args: Args, num_envs: int, **overrides: Any) -> None:
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # no banner for each emulator
        self.metadata = {}  # ALE would otherwise write into the metadata of all vector environments
        kwargs: dict = (get_atari_kwargs(args) or {}) | overrides | {"reward_clipping": False}
        del kwargs["obs_type"]
        try:
            super().__init__(num_envs=num_envs, num_threads=min(num_envs, args.threads), **kwargs)
        except (TypeError, gym.error.Error) as error:
            exit_with_error(f"{args.env_id} does not take these --env-kwargs: {str(error).splitlines()[0]}")
        OPEN_ENVS.callback(self.close)
        if "grayscale" not in overrides and self.single_observation_space.shape != (4, 84, 84):
            exit_with_error("the network takes four 84 x 84 grayscale frames: remove the --env-kwargs that change them")

    def send(self, actions: np.ndarray) -> None:
        num_actions = gym.spaces.flatdim(self.single_action_space)
        if not 0 <= actions.min() <= actions.max() < num_actions:  # the emulator would hang
            raise ValueError(f"actions {actions} are not in {self.single_action_space}")
        super().send(actions)


class AtariVectorEnvAdapter(gym.Env):
    """A vector environment of one game as a gym.Env."""

    def __init__(self, args: Args, vector_env: gym.vector.VectorEnv, render_mode: str | None) -> None:
        self.vector_env = vector_env
        self.observation_space = vector_env.single_observation_space
        self.action_space = vector_env.single_action_space
        # The vector emulator cannot render, so a second one with RGB observations takes the same actions.
        rgb = {"grayscale": False, "img_height": 210, "img_width": 160, "stack_num": 1}
        self.render_env = AtariVectorEnv(args, 1, **rgb) if render_mode else None

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        if self.render_env:
            self.frame = self.render_env.reset(seed=seed)[0][0, 0]
        obs, info = self.vector_env.reset(seed=seed)
        return obs[0], {"lives": info["lives"][0]}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        if self.render_env:
            self.frame = self.render_env.step(np.array([action]))[0][0, 0]
        obs, reward, terminated, truncated, self.info = self.vector_env.step(np.array([action]))
        return obs[0], float(reward[0]), bool(terminated[0]), bool(truncated[0]), {"lives": self.info["lives"][0]}

    def render(self) -> Any:
        return self.frame


class EpisodicLifeVectorEnv(gym.vector.VectorWrapper):
    """Reports a lost life as terminated, while the game continues. A resume starts new games."""

    def __init__(self, envs: gym.vector.VectorEnv, seed: int) -> None:
        super().__init__(envs)
        self.rng = np.random.default_rng(seed)
        self.start_games()

    def start_games(self) -> None:
        # An integer seed would give environment i the seed + i, so consecutive seeds would share games.
        seeds: Any = self.rng.integers(2**31, size=self.num_envs, dtype=np.int32)
        self.obs, info = self.env.reset(seed=seeds)
        self.lives = info["lives"]

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict]:
        self.obs, reward, terminated, truncated, info = self.env.step(actions)
        is_life_lost = (info["lives"] > 0) & (info["lives"] < self.lives) & ~truncated
        self.lives = info["lives"]
        return self.obs, reward, terminated | is_life_lost, truncated, info

    def state_dict(self) -> dict[str, Any]:
        return {"rng": self.rng.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rng.bit_generator.state = state["rng"]
        self.start_games()


class RandomActions(gym.ActionWrapper):
    """Replaces 1% of the actions, because a greedy Atari agent can stall, as when it never presses FIRE."""

    def action(self, action: Any) -> Any:
        rng = self.np_random
        return rng.integers(gym.spaces.flatdim(self.action_space)) if rng.random() < 0.01 else action


def make_eval_env(args: Args, render_mode: str | None = None) -> gym.Env:
    return RandomActions(AtariVectorEnvAdapter(args, make_env(args, 1), render_mode))


class EvaluationEnv(gym.Wrapper):
    """Reports the return that make_env recorded, which later reward wrappers do not change."""

    has_time_limit = True
    last_success = None

    @property
    def episode_returns(self) -> float:
        return self.get_wrapper_attr("info")["episode_statistics"]["r"][0]


def create_eval_envs(args: Args, create_env: Callable[[], gym.Env]) -> list[gym.Env]:
    return [create_env() for _ in range(min(args.eval_episodes, 10))]


def get_reset_options(train_env: gym.vector.VectorEnv) -> dict[str, Any]:
    return {}


class ExportedPolicy(nn.Module):
    def __init__(self, policy: Callable, envs: Any) -> None:
        super().__init__()
        self.policy = policy
        self.example_obs = envs.obs[0]

    def forward(self, obs: Tensor) -> Tensor:
        return self.policy(obs)


MAX_EVAL_STEPS = 27_000  # time limit in evaluation, for an environment without one


def run_episodes(args: Args, policy: Callable, envs: list, train_env: Any, rng: np.random.Generator) -> Iterator[int]:
    """Runs one episode in each environment, with one forward pass for all of them. Yields before each step."""
    options = get_reset_options(train_env)
    observations = {env: env.reset(seed=int(rng.integers(2**31)), options=options)[0] for env in envs}
    for step in itertools.count() if envs[0].get_wrapper_attr("has_time_limit") else range(MAX_EVAL_STEPS):
        yield step
        obs = np.array([convert_observation(obs) for obs in observations.values()])
        actions = policy(to_tensor(obs, args.device)).numpy(force=True)
        results = {env: env.step(action) for env, action in zip(observations, actions, strict=True)}
        for env, result in results.items():
            observations[env], _, terminated, truncated, _ = result
            if terminated or truncated:
                del observations[env]
        if not observations:
            return
    warnings.warn(f"evaluation truncates at {MAX_EVAL_STEPS:,} steps: set max_episode_steps", stacklevel=1)


@torch.no_grad()
def export_policy(args: Args, policy: ExportedPolicy, path: Path) -> None:
    from torch.export.passes import move_to_device_pass

    example = to_tensor(np.array([policy.example_obs] * 2), args.device)
    program = torch.export.export(policy, (example,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    program.example_inputs = (example.cpu(),), {}
    warnings.filterwarnings("ignore", "No complete tensor")  # a false alarm for channels-last weights
    torch.export.save(move_to_device_pass(program, "cpu"), path)
    print_message(f"Saved {path}")


class Evaluator:
    """Evaluates, records and exports a policy. It must be created before the training environment."""

    def __init__(self, args: Args, make_eval_env: Callable[..., gym.Env]) -> None:
        self.args = args
        self.create_env = lambda **kwargs: EvaluationEnv(make_eval_env(args, **kwargs))
        if args.capture_video:
            self.check_rendering()
        self.envs = create_eval_envs(args, self.create_env)

    def evaluate(self, policy: Callable, train_env: Any, step: int) -> tuple[list[float], list[bool]]:
        """Returns each episode's return, and info["is_success"] at its last step where that exists."""
        rng = np.random.default_rng([self.args.seed, step, 2])
        rng_states = get_rng_states(self.args.device)
        returns: list[float] = []
        successes = []
        while envs := self.envs[: self.args.eval_episodes - len(returns)]:
            list(run_episodes(self.args, policy, envs, train_env, rng))
            returns += [np.asarray(env.get_wrapper_attr("episode_returns")).item() for env in envs]
            successes += [env.get_wrapper_attr("last_success") for env in envs]
        set_rng_states(rng_states, self.args.device)
        if not np.isfinite(returns).all():
            exit_with_error(f"an evaluation episode has a return of {sum(returns)}")
        return returns, [bool(success) for success in successes if success is not None]

    def check_rendering(self) -> None:
        if sys.platform == "linux" and "DISPLAY" not in os.environ:
            os.environ.setdefault("MUJOCO_GL", "egl")
        try:
            with self.create_env(render_mode="rgb_array") as env:
                env.reset(seed=0)
                if np.ndim(env.render()) != 3:  # type: ignore[arg-type]
                    raise ValueError("render() returned no image")
        except Exception as error:
            remedy = "It needs the render mode rgb_array. Without a display, MuJoCo needs MUJOCO_GL=egl or osmesa."
            exit_with_error(f"--capture-video cannot render {self.args.env_id}: {error!r}\n{remedy}")

    def record_video(self, policy: Callable, train_env: Any, path: Path) -> None:
        frames = []
        stride = 1
        with self.create_env(render_mode="rgb_array") as env:
            for step in run_episodes(self.args, policy, [env], train_env, np.random.default_rng(self.args.seed)):
                if step % stride == 0:
                    frames.append(np.array(env.render()))
                if len(frames) > 600:  # bounds the memory of a long episode
                    frames = frames[::2]
                    stride *= 2
        imageio.imwrite(path, frames, duration=40, loop=0)
        print_message(f"Saved {path}")

    def finish(self, policy: Callable, train_env: Any) -> None:
        """Carries out --eval-only, --save-model and --capture-video."""
        run_dir = Path(str(self.args.run_dir))
        if self.args.eval_only:
            returns, successes = self.evaluate(policy, train_env, step=0)
            rng = np.random.default_rng(0)
            low, high = np.quantile([rng.choice(returns, len(returns)).mean() for _ in range(2000)], [0.025, 0.975])
            interval = f"95% bootstrap interval [{low:.6g}, {high:.6g}]"
            success_rate = f", success rate {np.mean(successes):.3g}" if successes else ""
            print(f"Mean return {np.mean(returns):.6g}, {interval}, {len(returns)} episodes{success_rate}")
        if self.args.save_model:
            export_policy(self.args, ExportedPolicy(policy, train_env), run_dir / "policy.pt2")
        if self.args.capture_video:
            OPEN_ENVS.close()  # the simulator may allow only one instance
            self.record_video(policy, train_env, run_dir / "video.gif")


@dataclasses.dataclass
class Progress:
    total_timesteps: int
    step: int = 0
    previous_step: int = 0
    update_count: int = 0
    seconds: float = 0.0  # summed over resumes
    eval_rows: list[str] = dataclasses.field(default_factory=list)
    extensions: list[dict[str, int]] = dataclasses.field(default_factory=list)  # resumes that raised total_timesteps

    @property
    def is_finished(self) -> bool:
        return self.step >= self.total_timesteps

    def is_due(self, period: int) -> bool:
        return self.step // period > self.previous_step // period or self.is_finished


class Logger:
    """Writes TensorBoard events, eval.csv and the progress bar."""

    def __init__(self, args: Args, run_dir: Path, progress: Progress) -> None:
        self.run_dir = run_dir
        self.progress = progress
        self.values: defaultdict[str, list[float]] = defaultdict(list)
        self.start_time = time.monotonic() - progress.seconds
        self.flush_time = self.print_time = time.monotonic()
        self.flush_step = progress.step
        write_file(run_dir / "eval.csv", "".join(["step,return_mean,return_std,seconds\n", *progress.eval_rows]))
        while any(run_dir.glob(f"events.*.{int(time.time())}.*")):  # TensorBoard orders its files by this second
            time.sleep(0.1)
        self.writer = SummaryWriter(str(run_dir), purge_step=progress.step and progress.step + 1)
        self.writer.add_text("hyperparameters", format_args_table(args), progress.step)
        self.bar = tqdm(total=args.total_timesteps, initial=progress.step, unit="step", disable=None, smoothing=0.1)
        self.status = ""

    def log(self, values: Mapping[str, SupportsFloat]) -> None:
        """Adds values to the means that flush writes."""
        for tag, value in values.items():
            self.values[tag].append(float(value))

    def log_update(self, metrics: Mapping[str, Tensor]) -> None:
        self.progress.update_count += 1
        for tag, metric in metrics.items():
            if not math.isfinite(value := metric.item()):
                exit_with_error(f"{tag} is {value}: lower --learning-rate, or scale rewards and observations down")
            self.values[tag].append(value)

    def log_episode(self, info: dict[str, Any]) -> None:
        if episode := info.get("episode_statistics"):
            self.writer.add_scalar("charts/episodic_return", np.sum(episode["r"]), self.progress.step)
            self.writer.add_scalar("charts/episodic_length", episode["l"], self.progress.step)
            if "is_success" in info:
                self.log({"charts/success_rate": bool(info["is_success"])})

    def log_evaluation(self, returns: list[float], successes: list[bool]) -> None:
        if not returns:
            return
        step = self.progress.step
        if successes:
            self.writer.add_scalar("eval/success_rate", np.mean(successes), step)
        row = f"{step},{np.mean(returns)},{np.std(returns)},{time.monotonic() - self.start_time:.2f}\n"
        self.progress.eval_rows.append(row)
        with (self.run_dir / "eval.csv").open("a", newline="") as file:
            file.write(row)
        self.writer.add_scalar("eval/episodic_return", np.mean(returns), step)
        self.status = f"evaluation return {np.mean(returns):,.1f}"

    def flush(self) -> None:
        step = self.progress.step
        now = time.monotonic()
        self.log({"charts/SPS": (step - self.flush_step) / max(now - self.flush_time, 1e-6)})
        for tag, values in self.values.items():
            self.writer.add_scalar(tag, sum(values) / len(values), step)
        self.values.clear()
        self.bar.set_postfix_str(self.status, refresh=False)
        self.bar.update(step - self.flush_step)
        self.flush_time = now
        self.flush_step = step
        if self.bar.disable and (self.progress.is_finished or now - self.print_time > 10):  # not a terminal
            print_message(f"step {step:,} of {self.progress.total_timesteps:,}, {self.status}".rstrip(", "))
            self.print_time = now

    def close(self) -> None:
        self.bar.close()
        with contextlib.suppress(OSError):  # a full disk has already been reported
            self.writer.close()


# A checkpoint may refer to these and to this script's classes only, so that loading it runs no foreign code.
ALLOWED_GLOBALS = {
    "builtins": "bool complex dict float frozenset int list range set slice str tuple",
    "collections": "Counter OrderedDict defaultdict deque",
    "numpy": "dtype ndarray",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy.random._generator": "Generator",
    "numpy.random._pcg64": "PCG64",
    "numpy.random._pickle": "__bit_generator_ctor __generator_ctor",
    "numpy.random.bit_generator": "SeedSequence __pyx_unpickle_SeedSequence",
    "random": "Random",
    "torch": "Size device",
    "torch._C": "Generator",
}


def is_script_class(value: Any) -> bool:
    return isinstance(value, type) and value.__module__ == __name__ and globals().get(value.__name__) is value


def is_stateless_function(value: Any) -> bool:
    """A bound method qualifies only if its object is restored in place, unlike the append of a list."""
    owner = getattr(value, "__self__", None)
    is_restored = isinstance(owner, gym.Env | nn.Module) or is_script_class(type(owner))
    return inspect.isroutine(value) and (owner is None or inspect.ismodule(owner) or is_restored)


def find_objects(parts: dict[str, Any]) -> dict[str, Any]:
    """Returns the objects that are reachable from parts, by paths such as "replay.storage.obs", breadth first."""
    objects = {}
    visited = set()
    queue = deque(parts.items())
    while queue:
        path, value = queue.popleft()
        objects[path] = value
        children: Any = ()
        if id(value) in visited or isinstance(value, Args | gym.Env | gym.vector.VectorEnv):
            continue
        if isinstance(value, nn.Module):
            children = value.named_parameters()
        elif isinstance(value, optim.Optimizer):
            children = enumerate(group | {"params": None} for group in value.param_groups)
        elif isinstance(value, dict):
            children = itertools.chain([("default_factory", getattr(value, "default_factory", None))], value.items())
        elif isinstance(value, list | tuple | deque):
            children = enumerate(value)
        elif is_script_class(type(value)) or isinstance(value, optim.lr_scheduler.LRScheduler):
            children = getattr(value, "__dict__", {}).items()
        visited.add(id(value))
        queue.extend((f"{path}.{key}", child) for key, child in itertools.islice(children, 1000))
    return objects


def describe_object(value: Any) -> str:
    if isinstance(value, np.ndarray | Tensor):
        is_constant = math.prod(value.shape) <= 16 and not isinstance(value, nn.Parameter)
        return str(value.tolist()) if is_constant else f"{value.dtype} of shape {tuple(value.shape)}"
    if isinstance(value, list | tuple | deque | dict):
        return f"{type(value).__name__} of length {getattr(value, 'maxlen', None) or len(value)}"
    return repr(value) if value is None or np.isscalar(value) else type(value).__name__


def trim_zeros(array: np.ndarray) -> np.ndarray:
    """Returns a flat view of array without most of its trailing zeros, such as the unused part of a buffer."""
    flat = array.reshape(-1)
    for block_size in 2**18, 2**8:
        while len(flat) and not np.count_nonzero(flat[-block_size:].view(np.uint8)):
            flat = flat[:-block_size]
    return flat


class StateUnpickler(pickle.Unpickler):
    """Restores the objects that the script constructed in place, which keeps their devices and shared memory."""

    def __init__(self, packed: dict[str, Any], objects: dict[str, Any]) -> None:
        super().__init__(io.BytesIO(packed["pickle"].numpy()))
        self.objects = objects
        self.buffers = packed["buffers"]
        self.tensors = copy.deepcopy(packed["tensors"])  # detached from the memory-mapped file

    def find_class(self, module: str, name: str) -> Any:
        if name not in ALLOWED_GLOBALS.get(module, "").split():
            raise pickle.UnpicklingError(f"{module}.{name} is not in ALLOWED_GLOBALS")
        return super().find_class(module, name)

    def persistent_load(self, key: int | str) -> Any:
        if isinstance(key, int):
            return self.tensors[key]
        if key in ("get_object", "restore_attributes", "restore_array", "restore_tensor", "restore_state_dict"):
            return getattr(self, key)
        if not is_script_class(globals().get(key)):
            raise pickle.UnpicklingError(f"the script has no class {key}")
        return globals()[key]

    def get_object(self, path: Any, cls: Any = None) -> Any:
        if path and self.objects and path not in self.objects:
            raise pickle.UnpicklingError(f"the script does not create {path}")
        return self.objects.get(path, cls and cls.__new__(cls))

    def restore_attributes(self, target: Any, attributes: dict[str, Any]) -> None:
        if missing := sorted(vars(target).keys() - attributes.keys()):
            raise pickle.UnpicklingError(f"it has no {type(target).__name__}.{missing[0]}")
        vars(target).update(attributes)

    def restore_array(self, path: str | None, shape: tuple[int, ...], index: int) -> np.ndarray:
        data = self.buffers[index].numpy()
        array = self.get_object(path) if path and self.objects else np.zeros(shape, data.dtype)
        if (array.shape, array.dtype) != (shape, data.dtype):
            raise pickle.UnpicklingError(f"{path} was {data.dtype} of shape {shape}, not {describe_object(array)}")
        trim_zeros(array)[:] = 0  # leaves unused pages untouched
        array.reshape(-1)[: len(data)] = data
        return array

    def restore_tensor(self, path: str, index: int) -> Tensor:
        if not self.objects:
            return self.buffers[index]
        self.get_object(path).detach().copy_(self.buffers[index])
        return self.get_object(path)

    def restore_state_dict(self, path: str, state: dict[str, Any]) -> Any:
        target = self.get_object(path)
        if target is None:
            return state
        if isinstance(target, optim.Adam):
            for group in state["param_groups"]:
                group.update(fused=True, capturable=False)  # moves step counts to a changed --device
        target.load_state_dict(state)
        return target


class StatePickler(pickle.Pickler):
    """Keeps tensors and large arrays outside the pickle, where torch.save writes them without a copy."""

    def __init__(self, file: io.BytesIO, objects: dict[str, Any], initial_objects: dict[str, Any]) -> None:
        super().__init__(file, protocol=4)
        self.objects = objects
        self.buffers: list[Tensor] = []
        self.tensors: list[Tensor] = []
        self.paths = {}  # by id, for the objects that are restored in place
        for path, initial in reversed(initial_objects.items()):
            is_replaceable = "." not in path or isinstance(initial, nn.Parameter) or hasattr(initial, "state_dict")
            value = objects.get(path) if is_replaceable else initial
            if type(value) is type(initial):
                self.paths[id(value)] = path
            elif "." not in path:
                exit_with_error(f"{path} cannot be saved: its class changed from {type(initial).__name__}")

    def persistent_id(self, value: Any) -> int | str | None:
        if isinstance(value, Tensor) and id(value) not in self.paths:
            self.tensors.append(value)
            return len(self.tensors) - 1
        if is_script_class(value) or (inspect.isfunction(value) and value in vars(StateUnpickler).values()):
            return value.__name__
        return None

    def reducer_override(self, value: Any) -> Any:
        path = self.paths.get(id(value))
        if type(value) is np.ndarray:
            if type(value.base) is np.ndarray and value.base.flags.forc and not value.dtype.hasobject:  # a view
                offset = value.ctypes.data - value.base.ctypes.data
                return np.ndarray, (value.shape, value.dtype, value.base, offset, value.strides)
            if (path or value.nbytes > 4096) and value.flags.carray and value.dtype.kind in "biuf":
                self.buffers.append(torch.from_numpy(trim_zeros(value)))
                return StateUnpickler.restore_array, (path, value.shape, len(self.buffers) - 1)
        elif isinstance(value, Tensor):
            self.buffers.append(value.detach())
            return StateUnpickler.restore_tensor, (path, len(self.buffers) - 1)
        elif path and hasattr(value, "state_dict") and not isinstance(value, type):
            return StateUnpickler.restore_state_dict, (path, value.state_dict())
        elif path and (is_stateless_function(value) or isinstance(value, Args | gym.Env)):
            return StateUnpickler.get_object, (path,)
        elif path and is_script_class(type(value)) and hasattr(value, "__dict__"):
            set_state = StateUnpickler.restore_attributes
            return StateUnpickler.get_object, (path, type(value)), vars(value), None, None, set_state
        definition = value if hasattr(value, "__qualname__") else type(value)
        is_allowed = definition.__qualname__ in ALLOWED_GLOBALS.get(definition.__module__, "").split()
        if not (is_allowed or is_script_class(definition) or isinstance(value, np.generic | np.dtype)):
            path = next((path for path, item in self.objects.items() if item is value), "an attribute")
            remedy = "use numbers, arrays, tensors, containers and this script's classes; create modules in __init__"
            exit_with_error(f"{path}, a {definition.__name__}, cannot be saved: {remedy}")
        return NotImplemented


def unpack(part: dict[str, Any]) -> Any:
    """Returns an entry of a checkpoint's "parts", with state dicts in place of networks and optimizers."""
    return StateUnpickler(part, {}).load()[part["name"]]


FORMAT = 2


MUTABLE_ARGS = "run_dir device threads compile checkpoint_seconds capture_video save_model eval_only"


class Checkpointer:
    """Saves and restores the parts of a run, its progress and the global random number generators."""

    def __init__(self, args: Args, get_parts: Callable[[], dict[str, Any]]) -> None:
        self.args = args
        self.get_parts = get_parts
        self.progress = Progress(args.total_timesteps)
        self.saved_step = 0
        self.initial_objects = find_objects(get_parts() | {"args": args})
        self.initial_state = {path: describe_object(value) for path, value in self.initial_objects.items()}

    def serialize(self) -> dict[str, Any]:
        parts = self.get_parts() | {"rng": get_rng_states(self.args.device)}
        file = io.BytesIO()
        pickler = StatePickler(file, find_objects(parts | {"args": self.args}), self.initial_objects)
        pickler.dump(parts)
        data = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
        packed = {"pickle": data, "buffers": pickler.buffers, "tensors": pickler.tensors}
        return vars(self.progress) | {
            "format": FORMAT,
            "args": json.loads(json.dumps(vars(self.args), default=str)),
            "initial_state": self.initial_state,
            "parts": {name: packed | {"name": name} for name in parts},  # one pickle keeps references between parts
        }

    def save(self, path: Path) -> None:
        write_file(path, self.serialize())
        self.saved_step = self.progress.step

    def read(self, path: Path) -> dict[str, Any]:
        def map_location(storage: Any, location: str) -> Any:
            return storage if location == "cpu" else storage.to(device=torch.device(self.args.device))

        try:
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # torch.load ignores the checksums
                    raise zipfile.BadZipFile
            state = torch.load(path, map_location, weights_only=True, mmap=True)
            saved_format = state["format"]
        except Exception as error:
            exit_with_error(f"{path} is damaged ({type(error).__name__}): restore a copy, or use another --run-dir")
        if saved_format != FORMAT:
            command = f"python tools/migrate.py {shlex.quote(str(path.parent))}"
            remedy = f"upgrade it with: {command}" if saved_format < FORMAT else "use a newer version of this script"
            exit_with_error(f"{path} has format {saved_format}; {remedy}")
        return state

    def load(self, path: Path, is_edited: bool) -> None:
        state = self.read(path)
        self.progress = Progress(**{name: state[name] for name in vars(self.progress)})
        args = json.loads(json.dumps(vars(self.args), default=str))
        is_extended = self.args.total_timesteps > self.progress.total_timesteps
        ignored = {*MUTABLE_ARGS.split(), is_extended and "total_timesteps", self.args.eval_only and "eval_episodes"}
        old = {format_flag(name): value for name, value in state["args"].items() if name not in ignored}
        new = {format_flag(name): value for name, value in args.items()}
        check_unchanged(old, new, f"{path.parent} has other settings")
        if is_edited or is_extended:  # the checkpoint would overwrite a value that a constructor now sets differently
            check_unchanged(state["initial_state"], self.initial_state, f"{path.parent} had another initial state")
        if is_extended:
            self.progress.extensions.append({name: state[name] for name in ("step", "total_timesteps")})
            self.progress.total_timesteps = self.args.total_timesteps
        try:
            rng_states = StateUnpickler(state["parts"]["rng"], self.initial_objects).load()["rng"]
        except (pickle.UnpicklingError, RuntimeError, ValueError) as error:
            exit_with_error(f"cannot resume from {path}: {' '.join(str(error).split())}")
        set_rng_states(rng_states, self.args.device)
        self.saved_step = self.progress.step


def check_unchanged(old: dict[str, Any], new: dict[str, Any], message: str) -> None:
    changes = [f"{key} was {old[key]}, not {new.get(key, 'absent')}" for key in old if old[key] != new.get(key)]
    if changes:
        exit_with_error(f"{message}: {'; '.join(changes[:5])}\nRevert the change, or use another --run-dir.")


def write_file(path: Path, content: str | dict[str, Any]) -> None:
    """Replaces path atomically, with text or with a checkpoint."""
    partial_path = path.with_name(f"{path.name}.partial")
    try:
        with partial_path.open("wb") as file:
            if isinstance(content, str):
                file.write(content.encode())
            else:
                torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    except (OSError, RuntimeError) as error:
        partial_path.unlink(missing_ok=True)
        exit_with_error(f"cannot write {path} ({getattr(error, 'strerror', error)}): free disk space, then resume")


def create_run_directory(env_id: str, args: Args) -> Path:
    name = re.sub(r"[^\w.-]", "_", f"{env_id}__{args.exp_name}__{args.seed}__{time.strftime('%Y%m%d-%H%M%S')}")
    for attempt in itertools.count(1):
        run_dir = Path("runs", name if attempt == 1 else f"{name}-{attempt}")
        with contextlib.suppress(FileExistsError):
            run_dir.mkdir(parents=True)
            break
    return run_dir


@contextlib.contextmanager
def lock_run_directory(env_id: str, args: Args) -> Iterator[Path]:
    try:
        run_dir = Path(args.run_dir).expanduser() if args.run_dir else create_run_directory(env_id, args)
        run_dir.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(run_dir / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        exit_with_error(f"another process is running in {run_dir}: stop it, or use another --run-dir")
    except OSError as error:
        exit_with_error(f"cannot use the run directory ({error}): use another --run-dir")
    with lock:
        yield run_dir


def format_args_json(args: Args, **metadata: Any) -> str:
    names = "torch", "numpy", "gymnasium", "mujoco", "ale-py"
    versions = {name: package.version for name in names for package in importlib.metadata.distributions(name=name)}
    return json.dumps({**vars(args), "versions": versions, **metadata}, indent=2, default=str) + "\n"


def format_args_table(args: Args) -> str:
    cells = {name: str(value).replace("|", r"\|") for name, value in vars(args).items()}
    return "|param|value|\n|-|-|\n" + "\n".join(f"|{name}|`{value}`|" for name, value in cells.items())


def start_or_resume(args: Args, run_dir: Path, checkpointer: Checkpointer) -> None:
    source = Path(__file__).read_text(encoding="utf-8")
    scripts = sorted(run_dir.glob("script*.py"))
    is_edited = not scripts or scripts[-1].read_text(encoding="utf-8") != source
    if (run_dir / "checkpoint.pt").exists():
        checkpointer.load(run_dir / "checkpoint.pt", is_edited)
    elif any((run_dir / name).exists() for name in ("args.json", "eval.csv", "script.py")):
        exit_with_error(f"{run_dir} has run files but no checkpoint.pt: use another --run-dir")
    else:
        checkpointer.save(run_dir / "checkpoint.pt")
    progress = checkpointer.progress
    print_message(f"Resuming at step {progress.step:,} in {run_dir}" if progress.step else f"Logging to {run_dir}")
    if progress.is_finished:  # args.json and script.py record only what ran
        return
    write_file(run_dir / "args.json", format_args_json(args, format=FORMAT, extensions=progress.extensions))
    if not scripts:
        write_file(run_dir / "script.py", source)
    elif is_edited:
        name = f"script_from_step_{progress.step:010}.py"
        write_file(run_dir / name, source)
        print_message(f"The script was edited after this run started. The new source is recorded as {name}.")


@contextlib.contextmanager
def catch_stop_signals() -> Iterator[list[int]]:
    """Collects stop signals in the yielded list, so that the run can save between two steps."""

    def handle_signal(number: int, frame: object) -> None:
        received.append(number)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C exits immediately

    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        numbers.append(signal.SIGHUP)
    with contextlib.ExitStack() as stack:
        for number in numbers:
            stack.callback(signal.signal, number, signal.signal(number, handle_signal))
        yield received


def iterate_steps(checkpointer: Checkpointer, logger: Logger, signals: list[int], stride: int) -> Iterator[int]:
    """Yields environment steps. It logs, saves and stops between them, where the state is consistent."""
    progress = checkpointer.progress
    save_time = time.monotonic()
    while not progress.is_finished:
        progress.previous_step = progress.step
        progress.step += stride
        update_count = progress.update_count
        yield progress.step
        if progress.step == stride or update_count == 0 < progress.update_count:
            checkpointer.serialize()  # fails early on an attribute that cannot be saved
        if progress.is_due(500):
            logger.flush()
        if progress.is_finished or signals or time.monotonic() - save_time >= checkpointer.args.checkpoint_seconds:
            progress.seconds = time.monotonic() - logger.start_time
            logger.writer.flush()
            checkpointer.save(logger.run_dir / "checkpoint.pt")
            save_time = time.monotonic()
            if signals and not progress.is_finished:
                raise KeyboardInterrupt
    if not progress.update_count:
        print_message("The run ended before its first update: raise --total-timesteps.")


@contextlib.contextmanager
def open_run(args: Args, get_parts: Callable[[], dict], stride: int = 1) -> Iterator[tuple[Iterator[int], Any]]:
    """Starts or resumes a run that checkpoints get_parts(). Yields its remaining steps and its logger."""
    checkpointer = Checkpointer(args, get_parts)
    if args.eval_only:
        checkpointer.load(Path(str(args.run_dir), "checkpoint.pt"), is_edited=False)
        print_message(f"Evaluating step {checkpointer.progress.step:,} of {args.run_dir}")
        yield iter(()), None
        return
    checkpointer.serialize()  # fails before the run directory exists
    with lock_run_directory(args.env_id, args) as run_dir:
        args.run_dir = str(run_dir)
        start_or_resume(args, run_dir, checkpointer)
        progress = checkpointer.progress
        with contextlib.closing(Logger(args, run_dir, progress)) as logger, catch_stop_signals() as signals:
            try:
                yield iterate_steps(checkpointer, logger, signals, stride), logger
            except BaseException as error:
                status = f"Stopped at step {progress.step:,}; the checkpoint holds step {checkpointer.saved_step:,}."
                if isinstance(error, OSError) and error.errno == errno.ENOSPC:
                    exit_with_error(f"the disk is full: free disk space, then resume\n{status}")
                if isinstance(error, SystemExit) and isinstance(error.code, str):
                    sys.exit(f"{error.code} {status}" if "\n" in error.code else f"{error.code}\n{status}")
                if not signals:
                    raise
                print_message(f"{status} To resume, run the same command with --run-dir {shlex.quote(str(run_dir))}")
                sys.exit(128 + signals[0])


def parse_integer(words: list[str]) -> int:
    number = float(words[0])  # accepts 1e6
    if not number.is_integer():
        raise ValueError(f"{words[0]} is not an integer")
    return int(number)


def parse_json_object(words: list[str]) -> dict:
    try:
        return {**json.loads(words[0])}
    except (TypeError, ValueError):
        exit_with_error(f"""--env-kwargs must be a JSON object such as '{{"g": 9.8}}', not {words[0]}""")


def parse_args(args_class: type[Args], description: str) -> Args:
    Spec = tyro.constructors.PrimitiveConstructorSpec
    specs: dict = {
        int: Spec(1, "INT", parse_integer, lambda value: isinstance(value, int), lambda value: [str(value)]),
        dict: Spec(1, "JSON", parse_json_object, lambda value: isinstance(value, dict), lambda value: [str(value)]),
    }
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda field: specs.get(field.type))
    args = tyro.cli(args_class, description=description, registry=registry)
    if not args.eval_only:
        return args
    run_dir = Path(args.run_dir or "").expanduser()
    if not (run_dir / "checkpoint.pt").exists():
        exit_with_error(f"--eval-only needs a --run-dir with a checkpoint.pt, not {args.run_dir}")
    saved = json.loads((run_dir / "args.json").read_bytes())
    defaults = {name: saved[name] for name in saved.keys() & vars(args) if name not in MUTABLE_ARGS.split()}
    defaults["eval_episodes"] = saved["eval_episodes"] or args_class.eval_episodes
    args = tyro.cli(args_class, default=args_class(**defaults), registry=registry)
    return dataclasses.replace(args, run_dir=str(run_dir))


def main() -> None:
    with OPEN_ENVS:
        train(parse_args(Args, __doc__))


if __name__ == "__main__":
    gc.freeze()  # keeps the imported modules out of garbage collections, which speeds up tracing and exit
    main()
