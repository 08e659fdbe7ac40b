# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.13,<2.15", "numpy>=2.4", "tyro>=1.0.17", "tensorboard>=2.22", "matplotlib", "filelock"]
# ///
"""Experience replay on a GridWorld small enough to solve exactly: the script to read first.

Q-learning uses each transition once. Experience replay stores transitions in a buffer and learns from random batches
of them, with a slowly updated target Q-function. Value iteration gives the true Q, to measure both against.

    python er_gridworld.py
    python er_gridworld.py --q-function deep --double
    python er_gridworld.py --no-replay

From the chapter "Experience replay" of Tim Miller's Mastering Reinforcement Learning.
Departures: the table's step size is 0.02, because at the book's 0.1 its values fluctuate by more than the gap between
two actions. The target update period is counted across episodes, and the step limit is not a terminal state.
"""

import contextlib
import dataclasses
import importlib.metadata
import itertools
import json
import math
import operator
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn

import filelock
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from matplotlib import colormaps
from matplotlib.figure import Figure
from torch import nn
from torch.utils.tensorboard import SummaryWriter

# Edit the world here. S is the start, # a wall, and a number a goal: leaving it gives that reward and terminates.
MAP = """
.  .  .  +1
.  #  .  -1
S  .  .  .
"""
MOVES = {"^": (-1, 0), ">": (0, 1), "v": (1, 0), "<": (0, -1)}  # clockwise, as (row offset, column offset)


@dataclasses.dataclass
class Args:
    seed: int = 1  # seed of all random number generators
    total_timesteps: int = 20_000  # environment steps
    exp_name: str = Path(__file__).stem  # method name in run directories and reports
    run_dir: str | None = None  # a new directory in runs/ if unset
    eval_frequency: int = 500  # steps between evaluations

    gamma: float = 0.9  # discount factor
    slip: float = 0.1  # probability of slipping to each side
    max_episode_steps: int = 100  # time limit of an episode
    q_function: Literal["table", "deep"] = "table"  # a table, or a neural network
    learning_rate: float | None = None  # step size; if unset, 0.02 for the table and 1e-3 for the network
    hidden_size: int = 128  # units in each of the network's two hidden layers
    epsilon: float = 0.1  # probability of a random action

    replay: bool = True  # without it, plain Q-learning: each transition is used once, with no target Q-function
    buffer_size: int = 10_000  # replay capacity in transitions
    batch_size: int = 64  # transitions per update
    learning_starts: int = 1_000  # steps before the first update
    target_network_frequency: int = 4  # steps between target updates
    tau: float = 0.05  # soft update coefficient of the target; 1 is a copy
    double: bool = False  # select the next action with the Q-function, and evaluate it with the target

    @property
    def step_size(self) -> float:
        return {"table": 0.02, "deep": 1e-3}[self.q_function] if self.learning_rate is None else self.learning_rate

    def __post_init__(self) -> None:
        self.learning_rate = self.step_size

    def validate(self) -> None:
        check_range(self, "total_timesteps", "eval_frequency", "max_episode_steps", at_least=1)
        check_range(self, "batch_size", "target_network_frequency", at_least=1)
        check_range(self, "hidden_size", at_least=1, at_most=16_384)
        check_range(self, "seed", "learning_starts", at_least=0)
        check_range(self, "learning_rate", "tau", above=0, at_most=1)
        check_range(self, "gamma", at_least=0, below=1)
        check_range(self, "slip", at_least=0, at_most=0.5)
        check_range(self, "epsilon", at_least=0, at_most=1)
        check_range(self, "buffer_size", at_least=self.batch_size)


class World:
    """The map as a Markov decision process with S states, one for each cell that is not a wall."""

    def __init__(self, text: str, gamma: float, slip: float) -> None:
        self.grid = parse_map(text)
        self.gamma = gamma
        self.cells = [cell for cell, symbol in np.ndenumerate(self.grid) if symbol != "#"]
        symbols = [str(self.grid[cell]) for cell in self.cells]
        states = {cell: state for state, cell in enumerate(self.cells)}
        self.start = symbols.index("S")
        self.is_goal = np.array([symbol not in ("S", ".") for symbol in symbols])  # (S,)
        self.reward = np.array([0.0 if symbol in ("S", ".") else float(symbol) for symbol in symbols])  # for leaving
        self.transition = np.zeros((len(states), 4, len(states)))  # P(s' | s, a)
        turn_probabilities = {0: 1 - 2 * slip, -1: slip, 1: slip}
        for (row, column), state in states.items():
            for action, (turn, probability) in itertools.product(range(4), turn_probabilities.items()):
                row_offset, column_offset = list(MOVES.values())[(action + turn) % 4]
                next_state = states.get((row + row_offset, column + column_offset), state)
                self.transition[state, action, next_state] += probability

    def step(self, state: int, action: int, rng: np.random.Generator) -> tuple[float, int, bool]:
        next_state = rng.choice(len(self.cells), p=self.transition[state, action])
        return self.reward[state], next_state, self.is_goal[state]

    def run_value_iteration(self) -> np.ndarray:
        """Returns the optimal Q, (S, 4)."""
        q = np.zeros((len(self.cells), 4))
        residual = math.inf
        while residual > 1e-12 * np.abs(self.reward).max():
            new_q = self.reward[:, None] + self.gamma * ~self.is_goal[:, None] * (self.transition @ q.max(1))
            residual = np.abs(new_q - q).max()
            q = new_q
        return q

    def evaluate_policy(self, policy: np.ndarray) -> float:
        """Returns the exact discounted value of policy at the start: V = R + gamma P V, solved for V."""
        transition = ~self.is_goal[:, None] * self.transition[np.arange(len(policy)), policy]  # (S, S)
        return np.linalg.solve(np.eye(len(policy)) - self.gamma * transition, self.reward)[self.start]


class Batch(NamedTuple):
    state: np.ndarray  # (B,), as are the other fields
    action: np.ndarray
    reward: np.ndarray
    next_state: np.ndarray
    terminated: np.ndarray


class Replay:
    """A first-in, first-out buffer: once it is full, a new transition overwrites the oldest."""

    def __init__(self, capacity: int, rng: np.random.Generator) -> None:
        self.columns = Batch(*(np.zeros(capacity, dtype) for dtype in (int, int, float, int, bool)))
        self.capacity = capacity
        self.count = 0
        self.rng = rng

    def add(self, transition: tuple) -> None:
        for column, value in zip(self.columns, transition, strict=True):
            column[self.count % self.capacity] = value
        self.count += 1

    def sample(self, size: int) -> Batch:
        index = self.rng.integers(min(self.count, self.capacity), size=size)
        return Batch(*(column[index] for column in self.columns))


class QTable:
    def __init__(self, world: World, args: Args) -> None:
        self.values = np.zeros((len(world.cells), 4))
        self.step_size = args.step_size

    def update(self, state: np.ndarray, action: np.ndarray, target: np.ndarray) -> None:
        """Q(s, a) += step_size * delta. A pair that occurs several times in the batch moves by its mean delta."""
        deltas = np.zeros_like(self.values)
        counts = np.zeros_like(self.values)
        np.add.at(deltas, (state, action), target - self.values[state, action])
        np.add.at(counts, (state, action), 1)
        self.values += self.step_size * deltas / np.maximum(counts, 1)

    def soft_update(self, source: "QTable", tau: float) -> None:
        self.values += tau * (source.values - self.values)


class QNetwork:
    """Maps a cell's coordinates to its four Q-values. The world is small, so values caches the outputs of all cells."""

    def __init__(self, world: World, args: Args) -> None:
        self.inputs = torch.tensor(world.cells) - (torch.tensor(world.grid.shape) - 1) / 2
        self.net = nn.Sequential(
            nn.Linear(2, args.hidden_size),
            nn.ReLU(),
            nn.Linear(args.hidden_size, args.hidden_size),
            nn.ReLU(),
            nn.Linear(args.hidden_size, 4),
        )
        self.optimizer = torch.optim.Adam(self.net.parameters(), args.step_size, fused=True)
        self.refresh_q_values()

    def refresh_q_values(self) -> None:
        self.outputs = self.net(self.inputs)  # (S, 4)
        self.values = self.outputs.detach().numpy()

    def update(self, state: np.ndarray, action: np.ndarray, target: np.ndarray) -> None:
        loss = F.huber_loss(self.outputs[state, action], torch.from_numpy(target).float())
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.refresh_q_values()

    def soft_update(self, source: "QNetwork", tau: float) -> None:
        for target_param, param in zip(self.net.parameters(), source.net.parameters(), strict=True):
            target_param.detach().lerp_(param.detach(), tau)
        self.refresh_q_values()


def compute_td_target(batch: Batch, q: np.ndarray, target_q: np.ndarray, args: Args) -> np.ndarray:
    """r + gamma max_a' Q_target(s', a'). Replay reuses the transition, but recomputes its target."""
    next_action = (q if args.double else target_q)[batch.next_state].argmax(1)
    return batch.reward + args.gamma * ~batch.terminated * target_q[batch.next_state, next_action]


def train(args: Args) -> None:
    args.validate()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # optimizer moments decay into denormal numbers, which are slow
    torch.manual_seed(args.seed)
    rng = np.random.default_rng(args.seed)
    world = World(MAP, args.gamma, args.slip)
    true_q = world.run_value_iteration()
    q_class: Any = QTable if args.q_function == "table" else QNetwork
    q = q_class(world, args)
    target_q = q_class(world, args)
    target_q.soft_update(q, tau=1)
    replay = Replay(min(args.buffer_size, args.total_timesteps), rng)

    with open_logger(args) as logger:
        state = world.start
        rewards = []
        for step in range(1, args.total_timesteps + 1):
            greedy_actions = np.flatnonzero(q.values[state] == q.values[state].max())
            action = int(rng.integers(4) if rng.random() < args.epsilon else rng.choice(greedy_actions))
            reward, next_state, terminated = world.step(state, action, rng)
            transition = state, action, reward, next_state, terminated
            state = next_state
            rewards.append(reward)
            if terminated or len(rewards) == args.max_episode_steps:
                episodic_return = sum(args.gamma**t * reward for t, reward in enumerate(rewards))
                logger.log(step, {"charts/episodic_return": episodic_return, "charts/episodic_length": len(rewards)})
                state = world.start
                rewards = []

            if not args.replay:
                batch = Batch(*(np.array([value]) for value in transition))
                q.update(batch.state, batch.action, compute_td_target(batch, q.values, q.values, args))
            else:
                replay.add(transition)
                if step >= args.learning_starts:
                    batch = replay.sample(args.batch_size)
                    q.update(batch.state, batch.action, compute_td_target(batch, q.values, target_q.values, args))
                if step % args.target_network_frequency == 0:
                    target_q.soft_update(q, args.tau)

            if step % args.eval_frequency == 0 or step == args.total_timesteps:
                logger.log_evaluation(step, world.evaluate_policy(q.values.argmax(1)), np.abs(q.values - true_q))

        print(format_policy(world, q.values))
        policy_value = world.evaluate_policy(q.values.argmax(1))
        print(f"The greedy policy's value is {policy_value:.4f}; the optimum is {true_q[world.start].max():.4f}.")
        logger.save_figure("q_function", plot_q_function(world, q.values, as_policy=False))
        logger.save_figure("policy", plot_q_function(world, q.values, as_policy=True))


# ---- Infrastructure: nothing below is specific to the algorithm. ----


def parse_map(text: str) -> np.ndarray:
    rows = [line.split() for line in text.strip().splitlines()]
    for line_number, row in enumerate(rows, 1):
        location = f"line {line_number} of MAP, {' '.join(row)!r},"
        for symbol in row:
            if not re.fullmatch(r"[S.#]|[+-]?(\d+\.?\d*|\.\d+)", symbol):
                exit_with_error(f"{location} has {symbol!r}: a cell is S, ., # or a number, with spaces between cells")
        if len(row) != len(rows[0]):
            exit_with_error(f"{location} has {len(row)} cells, and line 1 has {len(rows[0])}")
        if sum(earlier.count("S") for earlier in rows[:line_number]) > 1:
            exit_with_error(f"{location} has a second start")
    if not any("S" in row for row in rows):
        exit_with_error("no line of MAP has a start: mark one cell S")
    return np.array(rows)


def format_policy(world: World, q: np.ndarray) -> str:
    labels = np.full(world.grid.shape, "#", object)
    for state, cell in enumerate(world.cells):
        labels[cell] = f"{'*' if world.is_goal[state] else list(MOVES)[q[state].argmax()]} {q[state].max():6.3f}"
    return "\n".join(" | ".join(f"{label:^8}" for label in row) for row in labels)


def plot_q_function(world: World, q: np.ndarray, as_policy: bool) -> Figure:
    """Plots each cell as a square with the greedy arrow, or as four triangles with the four values."""
    height, width = world.grid.shape
    figure = Figure(figsize=(1.7 * width, 1.7 * height + 0.4), layout="constrained")
    axes = figure.add_subplot(xlim=(-0.5, width - 0.5), ylim=(height - 0.5, -0.5), xticks=[], yticks=[], fc="0.35")
    axes.set(aspect="equal", title="Greedy policy and its estimated values" if as_policy else "Q-function")

    def fill_polygon(x: list[float], y: list[float], value: float) -> None:
        axes.fill(x, y, fc=colormaps["RdBu"](0.5 + 0.3 * value / (np.abs(q).max() or 1)), ec="white")

    for state, (y, x) in enumerate(world.cells):
        if as_policy or world.is_goal[state]:
            fill_polygon([x - 0.5, x + 0.5, x + 0.5, x - 0.5], [y - 0.5, y - 0.5, y + 0.5, y + 0.5], q[state].max())
            axes.text(x, y, "goal" if world.is_goal[state] else "↑→↓←"[q[state].argmax()], size=24, ha="center")
            axes.text(x, y + 0.25, f"{q[state].max():.3f}", size=12, ha="center")
            continue
        for value, (dy, dx) in zip(q[state], MOVES.values(), strict=True):
            fill_polygon([x, x + (dx + dy) / 2, x + (dx - dy) / 2], [y, y + (dy + dx) / 2, y + (dy - dx) / 2], value)
            axes.text(x + 0.31 * dx, y + 0.33 * dy, f"{value:.2f}", ha="center", va="center")
    return figure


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


FORMAT = 2


def record_run(args: Args, run_dir: Path) -> None:
    """Writes args.json and script.py. A run takes seconds, so an interrupted one restarts."""
    args_path = run_dir / "args.json"
    script_path = run_dir / "script.py"
    source = Path(__file__).read_bytes()
    if any(path.exists() for path in (args_path, script_path, run_dir / "eval.csv")):
        saved = json.loads(args_path.read_bytes()) if args_path.exists() else {}
        changed = [format_flag(name) for name in vars(args).keys() - {"run_dir"} if saved.get(name) != vars(args)[name]]
        if script_path.exists() and script_path.read_bytes() != source:
            changed.append("script")
        if changed:
            exit_with_error(f"{run_dir} has a run with another {', '.join(sorted(changed))}: use another --run-dir")
    args_path.write_text(format_args_json(args, format=FORMAT))
    script_path.write_bytes(source)


class Logger:
    """Writes TensorBoard events, eval.csv and figures."""

    def __init__(self, args: Args, run_dir: Path) -> None:
        self.args = args
        self.run_dir = run_dir
        self.start_time = time.monotonic()
        self.eval_file = (run_dir / "eval.csv").open("w", buffering=1, newline="")
        self.eval_file.write("step,return_mean,return_std,seconds\n")
        self.writer = SummaryWriter(str(run_dir), purge_step=0)
        self.writer.add_text("hyperparameters", format_args_table(args))

    def log(self, step: int, values: dict[str, float]) -> None:
        for tag, value in values.items():
            self.writer.add_scalar(tag, value, step)

    def log_evaluation(self, step: int, policy_value: float, q_error: np.ndarray) -> None:
        seconds = time.monotonic() - self.start_time
        self.eval_file.write(f"{step},{policy_value},0.0,{seconds:.2f}\n")
        self.log(step, {"eval/episodic_return": policy_value, "charts/SPS": step / max(seconds, 1e-6)})
        self.log(step, {"eval/q_error_mean": q_error.mean(), "eval/q_error_max": q_error.max()})

    def save_figure(self, name: str, figure: Figure) -> None:
        figure.savefig(self.run_dir / f"{name}.png")
        self.writer.add_figure(f"charts/{name}", figure, self.args.total_timesteps)

    def close(self) -> None:
        self.eval_file.close()
        self.writer.close()


@contextlib.contextmanager
def open_logger(args: Args) -> Iterator[Logger]:
    with lock_run_directory("GridWorld", args) as run_dir:
        record_run(args, run_dir)
        print(f"Logging to {run_dir}", file=sys.stderr)
        with contextlib.closing(Logger(args, run_dir)) as logger:
            yield logger


def parse_integer(words: list[str]) -> int:
    number = float(words[0])  # accepts 1e6
    if not number.is_integer():
        raise ValueError(f"{words[0]} is not an integer")
    return int(number)


def parse_args() -> Args:
    Spec = tyro.constructors.PrimitiveConstructorSpec
    spec = Spec(1, "INT", parse_integer, lambda value: isinstance(value, int), lambda value: [str(value)])
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda field: spec if field.type is int else None)
    return tyro.cli(Args, description=__doc__, registry=registry)


def main() -> None:
    train(parse_args())


if __name__ == "__main__":
    main()
