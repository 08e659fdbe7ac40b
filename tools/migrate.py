"""Upgrades the format 1 run directories below each path to format 2.

    python tools/migrate.py runs

Each file is replaced atomically, and a second call changes nothing. Format 1 stored trees of tagged tuples; format 2
stores one pickle, in which the scripts' classes and restore functions appear by name.
"""

import copy
import dataclasses
import io
import json
import os
import pickle
import re
import sys
import zipfile
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import ale_py
import filelock
import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor

gym.register_envs(ale_py)

RENAMED_ATTRIBUTES = {
    "episodes": "episode_count",
    "episode_return": "episodic_return",
    "released": "released_count",
    "sdp_fired": "is_prioritized",
    "episode_ended": "is_episode_done",
    "steps_owed": "pending_step_count",
    "prioritised": "prioritized_count",
    "updates_to_sort": "updates_until_sort",
    "sums": "criteria_sums",
    "rows_sampled": "sample_count",
    "stack": "stack_size",
    "episode_steps": "sequence_length",
    "open_rows": "pending_count",
    "last_frames": "final_frames",
    "span": "n_step_length",
    "ended": "has_final_frame",
    "high": "max_return",
    "latest": "recent_returns",
}


@dataclasses.dataclass
class Definition:
    """A class of the script or a method of its StateUnpickler, by name."""

    name: str

    def __call__(self) -> None:
        """pickle accepts only callables in a reduction."""


class Call:
    """Unpickles as the result of a method of the script's StateUnpickler."""

    def __init__(self, name: str, *arguments: Any) -> None:
        self.reduction = Definition(name), arguments

    def __reduce__(self) -> tuple:
        return self.reduction


@dataclasses.dataclass
class Instance:
    """An instance of a class of the script. With a path, it is restored into the object that the script creates."""

    class_name: str
    attributes: dict[str, Any]
    path: str = ""

    def __reduce__(self) -> tuple:
        arguments = self.path or None, Definition(self.class_name)
        return Definition("get_object"), arguments, self.attributes, None, None, Definition("restore_attributes")


@dataclasses.dataclass
class Array:
    """An array whose leading rows stay in the memory-mapped checkpoint, so that a buffer is never loaded."""

    shape: tuple[int, ...]
    rows: Tensor
    path: str | None = None


@dataclasses.dataclass
class InPlaceTensor:
    tensor: Tensor
    path: str


class Pickler(pickle.Pickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, protocol=4)
        self.tensors: list[Tensor] = []
        self.buffers: list[Tensor] = []

    def persistent_id(self, value: Any) -> int | str | None:
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return len(self.tensors) - 1
        return value.name if isinstance(value, Definition) else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Array):
            self.buffers.append(value.rows.reshape(-1))
            return Definition("restore_array"), (value.path, tuple(value.shape), len(self.buffers) - 1)
        if isinstance(value, InPlaceTensor):
            self.buffers.append(value.tensor)
            return Definition("restore_tensor"), (value.path, len(self.buffers) - 1)
        return NotImplemented


def decode(saved: Any, path: str = "") -> Any:
    """Converts a format 1 tree. path is its location in the run's state, such as "replay.storage"."""
    match saved:
        case "scalar", dtype, number:
            return np.dtype(dtype).type(number)
        case "tensor", tensor:
            return tensor
        case "array", shape, rows:
            return Array(shape, rows)
        case "rng", state:
            rng = np.random.default_rng(0)
            rng.bit_generator.state = state
            return rng
        case "state_dict", state:
            return Call("restore_state_dict", path, state)
        case "dict", pairs:
            return {decode(key): decode(item, f"{path}.{decode(key)}") for key, item in pairs}
        case "deque", items, maxlen:
            return deque(decode(items, path), maxlen)
        case "items", kind, items:
            values = [decode(item, f"{path}.{index}") for index, item in enumerate(items)]
            if kind == "Transition":
                values += [{}, 0]  # info and step
                values[5] = values[5] and not values[4]  # done -> truncated
            containers = {"list": list, "tuple": tuple, "set": set}
            return containers[kind](values) if kind in containers else Call(kind, *values)
        case "object", kind, fields:
            attributes = {name: decode(item, f"{path}.{name}") for name, item in fields.items()}
            return Instance(kind, attributes)
    return saved


def rename_attributes(instance: Instance, path: str) -> dict[str, Any]:
    instance.path = path
    instance.attributes = {RENAMED_ATTRIBUTES.get(name, name): value for name, value in instance.attributes.items()}
    return instance.attributes


def convert_replay(saved: Any, args: dict[str, Any], step: int) -> Instance:
    replay = decode(saved, "replay")
    attributes = rename_attributes(replay, "replay")
    attributes |= {name: Call("get_object", name) for name in ("args", "agent", "env")}
    storage = rename_attributes(attributes["storage"], "replay.storage")
    storage["args"] = attributes["args"]
    for name, value in storage.items():
        if isinstance(value, Array):
            value.path = f"replay.storage.{name}"
    count, capacity = storage["count"], storage["capacity"]
    age = (count - 1 - torch.arange(min(count, capacity))) % capacity
    storage["step"] = Array((capacity,), step - age)
    if "terminated" in storage:
        storage["discount"] = Array((capacity,), args["gamma"] * (1 - storage.pop("terminated").rows))
        return replay
    storage["valid_frame_count"] = Array((capacity,), storage.pop("history").rows + 1)
    # Storage starts a new frame sequence when obs differs from last_obs, as it does in a restarted Atari game.
    frames = storage["frames"]
    is_continued = storage["sequence_length"] and storage["stack_size"] == 1
    storage["last_obs"] = frames.rows[count % frames.shape[0]].numpy().copy() if is_continued else None
    return replay


def to_ensemble_layout(name: str, tensor: Tensor, tensors: dict[str, Tensor]) -> Tensor:
    """Format 1 stored the weight of a layer with at most 16 outputs as (E, out, in), not (E, in, out)."""
    is_transposed = tensor.ndim == 3 and name.endswith("weight") and tensors[name[:-6] + "bias"].shape[2] <= 16
    return tensor.mT if is_transposed else tensor


def to_linear_layout(name: str, tensor: Tensor) -> Tensor:
    """From an ensemble of size 1 to nn.Linear."""
    if tensor.ndim != 3:
        return tensor
    return tensor[0].T if name.endswith("weight") else tensor[0, 0]


def convert_q_network(tensors: dict[str, Tensor], is_dueling: bool) -> dict[str, Tensor]:
    """Format 1's dueling network shared its last hidden layer, so both streams get a copy of it."""
    is_pixels = "net.cnns.0.layers.0.weight" in tensors
    old_encoder, new_encoder = ("net.cnns.0.", "encoder.") if is_pixels else ("net.head.0.", "encoder.0.")
    hidden, output = ("net.head.0", "net.head.2") if is_pixels else ("net.head.2", "net.head.4")
    converted = {name.replace(old_encoder, new_encoder): tensors[name] for name in tensors if old_encoder in name}
    heads = {"action_head": slice(1, None), "value_head": slice(1)} if is_dueling else {"action_head": slice(None)}
    for head, rows in heads.items():
        converted |= {f"{head}.0.{kind}": tensors[f"{hidden}.{kind}"] for kind in ("weight", "bias")}
        converted |= {f"{head}.2.{kind}": tensors[f"{output}.{kind}"][rows] for kind in ("weight", "bias")}
    return converted


def convert_network(name: str, tensors: dict[str, Tensor], args: dict[str, Any]) -> dict[str, Tensor]:
    """Converts a network's state dict, or an optimizer moment that has the same keys."""
    converted = {key: to_ensemble_layout(key, tensor, tensors) for key, tensor in tensors.items()}
    if name in ("q", "target_q", "net") or (name == "actor" and "net.0.weight" in tensors):
        converted = {key.replace("dense", "hidden"): to_linear_layout(key, value) for key, value in converted.items()}
    if name in ("q", "target_q"):
        converted = convert_q_network(converted, args["dueling"])
    return {
        key: tensor.contiguous().clone() if tensor.ndim != 4 else tensor.clone() for key, tensor in converted.items()
    }


def convert_optimizer(saved: Instance, networks: dict[str, dict], args: dict[str, Any]) -> list[dict[str, Any]]:
    """Splits a format 1 optimizer into one torch.optim state dict for each of the networks that it updated."""
    fields = saved.attributes
    if saved.class_name == "Adam":
        moments = {"exp_avg": iter(fields["means"]), "exp_avg_sq": iter(fields["squares"])}
        settings = fields["settings"]
        betas = settings["beta1"], settings["beta2"]
        optimizer = torch.optim.Adam(
            [torch.zeros(())], settings["lr"], betas, settings["eps"], settings["weight_decay"]
        )
        group = optimizer.defaults
    else:
        moments = {"square_avg": iter(fields["squares"])}
        group = {"lr": args["learning_rate"], "alpha": 0.99, "eps": 1e-5}
    state_dicts = []
    for name, network in networks.items():
        state: dict[int, dict[str, Tensor]] = {}
        for moment, tensors in moments.items():
            converted = convert_network(name, {key: next(tensors) for key in network}, args)
            for index, tensor in enumerate(converted.values()):
                state.setdefault(index, {"step": fields["steps"][0].clone()} if "steps" in fields else {})
                state[index][moment] = tensor
        state_dicts.append({"state": state, "param_groups": [group | {"params": list(state)}]})
    return state_dicts


def convert_agent(saved: Any, args: dict[str, Any], update_count: int) -> Instance:
    agent = decode(saved, "agent")
    agent.path = "agent"
    attributes = agent.attributes
    attributes["args"] = Call("get_object", "args")
    attributes.pop("target_parameters", None)
    if "num_envs" not in args:
        attributes["normalizer"] = Call("get_object", "agent.normalizer")
    networks = {name: item[1] for name, item in saved[2].items() if isinstance(item, tuple) and item[0] == "state_dict"}
    state_dicts = {}
    new_names = {"q": "q_network", "target_q": "target_network", "net": "network"}
    for name in networks.keys() & {*new_names, "actor", "critics", "target_critics"}:
        del attributes[name]
        state_dicts[new_names.get(name, name)] = convert_network(name, networks[name], args)

    if "log_alpha" not in attributes:
        layouts = {"optimizer": {"q" if "q" in networks else "net": "optimizer"}}
    elif "optimizer" in attributes:
        layouts = {"optimizer": {"actor": "actor_optimizer", "critics": "q_optimizer", "log_alpha": "alpha_optimizer"}}
        is_pixels = "cnns.0.layers.0.bias" in networks["actor"]
        attributes.setdefault("background", torch.zeros((84, 84) if is_pixels else ()))
        attributes["needs_background"] = is_pixels and update_count == 0
    else:
        layouts = {"critic_optimizer": {"critics": "q_optimizer"}}
        layouts["actor_optimizer"] = {"actor": "actor_optimizer", "log_alpha": "alpha_optimizer"}
    for old_name, targets in layouts.items():
        updated = {name: networks.get(name, {name: None}) for name in targets}
        state_dicts |= zip(targets.values(), convert_optimizer(attributes.pop(old_name), updated, args), strict=True)

    for name, state_dict in state_dicts.items():
        attributes[name] = Call("restore_state_dict", f"agent.{name}", state_dict)
    for name, value in attributes.items():
        if isinstance(value, Tensor):
            attributes[name] = InPlaceTensor(value, f"agent.{name}")
    return agent


def convert_env(state: dict[str, Any]) -> Call:
    if "history" in state:
        state = {**state, "actions": state["history"].numpy().copy(), "obs": state["obs"].numpy().copy()}
        del state["history"]
    return Call("restore_state_dict", "env", state | {"start_states": {}, "states": {}, "rewards": []})


def convert_args(args: dict[str, Any]) -> dict[str, Any]:
    args = copy.deepcopy(args)
    if "num_envs" in args:
        args.setdefault("anneal_lr", True)  # A2C always annealed before it had the flag
    # The scripts refuse Atari ids with a random frame skip, such as Pong-v4, which they used to run as this id.
    fixed_skip_id = re.sub(r"^(?:ale_py:)?(\w+)(-v[04])$", r"\1NoFrameskip\2", args.get("env_id", ""))
    if fixed_skip_id in gym.registry and "frameskip" not in args["env_kwargs"]:
        args["env_id"] = fixed_skip_id
    if getattr(gym.registry.get(args.get("env_id", "")), "entry_point", None) == "ale_py.env:AtariEnv":
        for name in "reward_clipping", "life_loss_info", "autoreset_mode":  # had no effect, and are now refused
            args["env_kwargs"].pop(name, None)
    if "autotune" in args:
        args = {"policy_lr": None, "q_lr": None} | args
    return args


def convert_rngs(saved: Any, cuda_rng: Tensor | None) -> tuple:
    python_rng, (name, keys, *rest), torch_rng = decode(saved)
    return python_rng, (name, keys.rows.numpy().copy(), *rest), torch_rng, cuda_rng


def convert_checkpoint(old: dict[str, Any]) -> dict[str, Any]:
    args = convert_args(old["args"])
    step, update_count, eval_csv, seconds = old["progress"]
    parts: dict[str, Any] = {"rng": convert_rngs(old["rngs"], old.get("cuda_rng"))}
    for name, saved in old["parts"].items():
        if name == "replay":
            parts[name] = convert_replay(saved, args, step)
        elif name == "agent":
            parts[name] = convert_agent(saved, args, update_count)
        elif name in ("env", "games"):
            parts["env"] = convert_env(saved[1])
        elif name == "scores":
            parts["statistics"] = Instance("EpisodeStatistics", rename_attributes(decode(saved), ""), "statistics")
        else:
            raise ValueError(f"it has the unknown part {name}")
    file = io.BytesIO()
    pickler = Pickler(file)
    pickler.dump(parts)
    data = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    packed = {"pickle": data, "buffers": pickler.buffers, "tensors": pickler.tensors}
    constants = parts["agent"].attributes.keys() & {"target_entropy"}
    return {
        "format": 2,
        "args": args,
        "total_timesteps": args["total_timesteps"],
        "step": step,
        "previous_step": step,
        "update_count": update_count,
        "seconds": seconds,
        "eval_rows": eval_csv.splitlines(keepends=True)[1:],
        "extensions": [],
        "initial_state": {f"agent.{name}": repr(parts["agent"].attributes[name]) for name in constants},
        "parts": {name: packed | {"name": name} for name in parts},
    }


def replace_file(path: Path, write: Callable[[BinaryIO], Any]) -> None:
    partial_path = path.with_name(f"{path.name}.partial")
    try:
        with partial_path.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


def migrate_checkpoint(path: Path) -> bool:
    old = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    if old["format"] != 1:
        return False
    with zipfile.ZipFile(path) as archive:
        if archive.testzip():  # the new file would have valid checksums
            raise ValueError("checkpoint.pt has a wrong checksum")
    new = convert_checkpoint(old)
    replace_file(path, lambda file: torch.save(new, file))
    return True


def migrate_args(path: Path) -> bool:
    args = json.loads(path.read_bytes())
    if args.get("format") != 1:
        return False
    text = json.dumps(convert_args(args) | {"format": 2}, indent=2) + "\n"
    replace_file(path, lambda file: file.write(text.encode()))
    return True


def migrate_run(run_dir: Path) -> bool:
    """Returns whether anything changed. The checkpoint is first: a script reads its format, not that of args.json."""
    with filelock.FileLock(run_dir / ".lock").acquire(timeout=0):
        is_changed = (run_dir / "checkpoint.pt").exists() and migrate_checkpoint(run_dir / "checkpoint.pt")
        return migrate_args(run_dir / "args.json") or is_changed


def is_run_directory(path: Path) -> bool:
    """Other programs also write files named args.json."""
    try:
        return {"format", "versions", "exp_name"} <= json.loads((path / "args.json").read_bytes()).keys()
    except (AttributeError, ValueError):
        return False


def is_needed_by_sweep(run_dir: Path) -> bool:
    path = run_dir / "checkpoint.pt"
    if not (run_dir.resolve().parent.parent / "variant.json").exists() or not path.exists():
        return False
    state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    return state["format"] == 1 and state["progress"][0] < state["args"]["total_timesteps"]


def main() -> None:
    paths = tyro.cli(tyro.conf.Positional[list[Path]], description=__doc__)  # type: ignore[call-overload]
    if not paths or not all(path.is_dir() for path in paths):
        sys.exit(f"error: expected one or more directories, not {[str(path) for path in paths if not path.is_dir()]}")
    migrated_count = 0
    has_failed = False
    for run_dir in filter(
        is_run_directory, sorted({file.parent for path in paths for file in path.rglob("args.json")})
    ):
        try:
            if run_dir not in paths and is_needed_by_sweep(run_dir):
                print(f"Skipped {run_dir}: its sweep resumes it with a copy of the old script. Finish the sweep first.")
                continue
            migrated_count += migrate_run(run_dir)
        except Exception as error:
            reason = "another process is running in it" if isinstance(error, filelock.Timeout) else repr(error)
            print(f"error: cannot migrate {run_dir}: {reason}", file=sys.stderr)
            has_failed = True
    print(f"Run directories migrated: {migrated_count}")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
