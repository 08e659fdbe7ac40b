"""Reads the files that a script writes into its run directory."""

import hashlib
import itertools
import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from replay_tools.csv_files import CsvFile
from replay_tools.errors import exit_with_error
from replay_tools.event_files import EVENT_FILES, get_last_step, load_events, read_hyperparameters

# Flags that only add an output to a run, and all the flags that a resumed run may change.
OUTPUT_ARGS = {"capture_video", "eval_only", "save_model"}
MUTABLE_ARGS = {"run_dir", "device", "threads", "compile", "checkpoint_seconds", *OUTPUT_ARGS}
EVAL_COLUMNS = "step", "return_mean", "seconds"


def read_args(run_dir: Path) -> dict[str, Any]:
    """Returns the contents of args.json, or {} if the run has not started."""
    path = run_dir / "args.json"
    try:
        args = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        exit_with_error(f"{path} is not valid JSON ({error}); restore it, or move {run_dir} elsewhere")
    for key in "exp_name", "seed", "total_timesteps":
        if key not in args:
            exit_with_error(f"{path} lacks {key}; restore it, or move {run_dir} elsewhere")
    return args


def read_evaluations(run_dir: Path) -> dict[str, np.ndarray]:
    """Returns the EVAL_COLUMNS of eval.csv, which are empty if there is no evaluation."""
    path = run_dir / "eval.csv"
    if not path.exists() or not path.stat().st_size:
        return {column: np.empty(0) for column in EVAL_COLUMNS}
    file = CsvFile(path, EVAL_COLUMNS)
    if not file.text.endswith("\n") and "" in file.cells["seconds"][-1:]:  # a write in progress, or a killed one
        file.drop_last_row()
    evaluations = file.parse_numbers(EVAL_COLUMNS)
    file.reject_rows(~(np.diff(evaluations["step"], prepend=-1) > 0), "step", "but steps must increase")
    return evaluations


def read_checkpoint_step(run_dir: Path) -> float:
    """Returns 0 if there is no checkpoint, and NaN if its step is unknown, as in format 1."""
    import torch  # takes seconds, and most commands read no checkpoint

    try:
        return torch.load(run_dir / "checkpoint.pt", map_location="cpu", weights_only=True, mmap=True)["step"]
    except FileNotFoundError:
        return 0
    except Exception:  # torch.load raises many types for a damaged file
        return math.nan


def read_last_step(run_dir: Path, args: dict[str, Any]) -> float:
    """Returns the step that the run has reached. A run with evaluations always evaluates its final step."""
    if args.get("eval_episodes") != 0:
        return read_evaluations(run_dir)["step"].max(initial=0)
    if (run_dir / "checkpoint.pt").exists():
        return read_checkpoint_step(run_dir)
    return get_last_step(load_events(run_dir))  # the checkpoint was deleted to free disk space


def has_progress(run_dir: Path) -> bool:
    """Whether deleting run_dir could lose any training."""
    if read_last_step(run_dir, read_args(run_dir)) != 0:
        return True
    return (run_dir / "checkpoint.pt").exists() and read_checkpoint_step(run_dir) != 0


def read_planned_lengths(run_dir: Path, args: dict[str, Any]) -> list[tuple[int, int]]:
    """Returns (step, total_timesteps in force from that step), for the start and for each extension."""
    recorded = {(entry["step"], entry["total_timesteps"]) for entry in args.get("extensions", [])}
    if len(list(run_dir.glob(EVENT_FILES))) > 1:  # format 1 recorded extensions only in its event files
        totals = [(step, table.get("total_timesteps")) for step, table in read_hyperparameters(run_dir)]
        pairs = itertools.pairwise((step, int(total)) for step, total in totals if total)
        recorded |= {(step, previous) for (_, previous), (step, total) in pairs if total > previous}
    extensions = sorted(recorded)
    steps = [0, *(step for step, _ in extensions)]
    lengths = [*(total for _, total in extensions), args["total_timesteps"]]
    return list(dict(zip(steps, lengths, strict=True)).items())  # at equal steps, the last length is the one that ran


def hash_scripts(run_dir: Path) -> str:
    source = b"".join(path.read_bytes() for path in sorted(run_dir.glob("script*.py")))
    return hashlib.sha256(source).hexdigest()[:6] if source else "missing"
