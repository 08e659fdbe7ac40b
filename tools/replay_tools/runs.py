"""Loads runs from run directories, curve CSV files and other tools' TensorBoard logs."""

import dataclasses
import itertools
import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from replay_tools import event_files, run_directory
from replay_tools.csv_files import CsvFile
from replay_tools.errors import exit_with_error

# Settings that do not make a run another method.
INCIDENTAL_ARGS = {
    *run_directory.MUTABLE_ARGS,
    *("env_id", "exp_name", "seed", "total_timesteps", "extensions", "versions", "format"),
    *("cuda", "torch_deterministic", "track", "wandb_project_name", "wandb_entity", "upload_model", "hf_entity"),
}
CLEANRL_NAME = re.compile(r"(?P<env_id>.+?)__(?P<method>.+)__(?P<seed>\d+)__\d+")
TAG_HINT = "--tensorboard-tag charts/episodic_return"


@dataclasses.dataclass
class Run:
    source: str
    name: str
    env_id: str
    seed: int | str
    steps: np.ndarray  # increasing
    returns: np.ndarray
    seconds: np.ndarray  # NaN if unknown
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # empty if unknown
    planned_lengths: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # see read_planned_lengths
    unfinished_status: str = ""  # how far it got, if it is unfinished
    variant_index: float = math.inf  # in its sweep
    input_index: float = math.inf  # among the CSV files' runs and the other tools' directories


def parse_seed(text: str) -> int | str:
    """Spreadsheets and pandas may write 1 as 1.0."""
    match = re.fullmatch(r"([+-]?\d+)([.,]0{1,2})?", text)
    return int(match[1]) if match else text


def reject_misspelled_labels(file: CsvFile, frame: pd.DataFrame) -> None:
    """Two spellings whose rows complement each other are one run, which would otherwise be split in two."""
    keys = frame[["seed", "step"]].copy()
    for column in "method", "env_id":
        keys[column] = frame[column].str.normalize("NFKC").str.casefold().str.rstrip(".")
    identity = [keys["method"], keys["env_id"], keys["seed"]]
    is_one_run = ~keys.duplicated().groupby(identity, sort=False).transform("any")
    for column in "method", "env_id":
        differs = frame[column] != frame[column].groupby(identity, sort=False).transform("first")
        file.reject_rows(
            (differs & is_one_run).to_numpy(), column, "but an earlier row of this run spells it otherwise"
        )


def read_curves_csv(path: Path) -> list[Run]:
    file = CsvFile(path, ["method", "env_id", "seed", "step", "return_mean"], optional=["seconds"])
    if not len(file.line_numbers):
        exit_with_error(f"{path} has no rows below its header")
    numbers = file.parse_numbers(file.columns[3:])
    steps = numbers["step"]
    file.reject_rows(~np.isfinite(steps) | (steps < 0) | (steps != steps.round()), "step", "not a step count")
    frame = pd.DataFrame({"seconds": np.nan} | numbers)
    frame["method"] = file.get_labels("method")
    frame["env_id"] = file.get_labels("env_id")
    frame["seed"] = pd.Series(map(parse_seed, file.get_labels("seed")), dtype=object)
    is_duplicate = frame.duplicated(["method", "env_id", "seed", "step"]).to_numpy()
    file.reject_rows(is_duplicate, "step", "a duplicate of an earlier row with the same method, env_id and seed")
    reject_misspelled_labels(file, frame)
    runs = []
    for identity, rows in frame.groupby(["method", "env_id", "seed"], sort=False):
        curve = rows.sort_values("step")[list(run_directory.EVAL_COLUMNS)].to_numpy().T
        runs.append(Run(str(path), *identity, *curve))
    return runs


def read_tag(directory: Path, tag: str, notes: list[str], found_tags: set[str]) -> list[np.ndarray]:
    """Returns the steps, values and seconds of a scalar, which are empty if the directory lacks it."""
    events = event_files.load_events(directory)
    tags = event_files.get_scalar_tags(events)
    found_tags.update(tags)
    if tag not in tags:
        return [np.empty(0)] * 3
    scalars = event_files.get_scalars(events, tag)
    is_current = scalars["step"] <= scalars["step"][::-1].cummin()[::-1]
    if not is_current.all():
        notes.append(f"{directory} restarts at an earlier step, so {(~is_current).sum()} older values are excluded.")
    scalars = scalars[is_current].fillna(np.inf)  # mean would skip NaN
    curve = scalars.groupby("step").mean()  # parallel episodes can end on the same step
    seconds = curve["wall_time"] - events.FirstEventTimestamp()
    return [curve.index.to_numpy(float), curve["value"].to_numpy(), seconds.to_numpy()]


def select_settings(args: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in args.items() if name not in INCIDENTAL_ARGS}


def create_own_run(run_dir: Path, args: dict[str, Any], curve: list[np.ndarray], last_step: float) -> Run:
    steps, returns, seconds = curve
    run = Run(str(run_dir), args["exp_name"], args.get("env_id", "GridWorld"), args["seed"], steps, returns, seconds)
    run.settings = select_settings(args) | {"script": run_directory.hash_scripts(run_dir)}
    run.planned_lengths = run_directory.read_planned_lengths(run_dir, args)
    if not last_step >= args["total_timesteps"]:
        run.unfinished_status = f"at step {steps[-1]:,.0f} of {args['total_timesteps']:,}"
    variant_path = run_dir.resolve().parent.parent / "variant.json"
    if variant_path.exists():
        run.variant_index = json.loads(variant_path.read_bytes())["position"]
    return run


def create_external_run(directory: Path, root: Path, method: str, env_id: str, curve: list[np.ndarray]) -> Run:
    """Unless the directory has a CleanRL name, it is one seed of method."""
    steps, returns, seconds = curve
    run = Run(str(directory), method, env_id, directory.relative_to(root).as_posix(), steps, returns, seconds)
    if match := CLEANRL_NAME.fullmatch(directory.resolve().name):
        args = next((table for _, table in event_files.read_hyperparameters(directory)), {})
        run.name = match["method"]
        run.env_id = args.get("env_id", match["env_id"])  # the name loses a namespace such as ALE/
        run.seed = int(match["seed"])
        run.settings = select_settings(args) | {"total_timesteps": args.get("total_timesteps")}
    return run


def mark_short_runs(runs: list[Run]) -> None:
    """Other tools' logs do not say whether a run finished, so compare its length with its method's median."""
    lengths = pd.Series([run.steps[-1] for run in runs], dtype=float)
    methods = [str((run.env_id, run.name, run.settings)) for run in runs]
    for run, median in zip(runs, lengths.groupby(methods).transform("median"), strict=True):
        if run.steps[-1] < 0.8 * median:
            run.unfinished_status = f"at step {run.steps[-1]:,.0f} where its method's median is {median:,.0f}"


def find_directories(roots: Iterable[Path], patterns: list[str]) -> list[tuple[Path, Path]]:
    """Returns (root, directory) once for each directory below a root with a file that matches a pattern."""
    found: dict[Path, tuple[Path, Path]] = {}
    for root in roots:
        for path in sorted(itertools.chain.from_iterable(map(root.rglob, patterns))):
            found.setdefault(path.parent.resolve(), (root, path.parent))
    return list(found.values())


def load_evaluated_runs(roots: list[Path], notes: list[str]) -> list[Run]:
    runs = []
    for _, run_dir in find_directories(roots, ["eval.csv", "seed*/log.txt"]):  # a crash at startup leaves only a log
        args = run_directory.read_args(run_dir)
        if args.get("eval_episodes") == 0:
            notes.append(f"No evaluations (--eval-episodes 0); read it with {TAG_HINT}: {run_dir}")
            continue
        curve = list(run_directory.read_evaluations(run_dir).values()) if args else [np.empty(0)]
        if len(curve[0]):
            runs.append(create_own_run(run_dir, args, curve, last_step=curve[0][-1]))
        else:
            notes.append(f"Unfinished, with no evaluation yet: {run_dir}")
    return runs


def load_tensorboard_runs(roots: list[Path], tag: str, env_id: str, notes: list[str]) -> list[Run]:
    own_runs = []
    external_runs = []
    found_tags: set[str] = set()
    root_names = [root.resolve().name for root in roots]
    for root, directory in find_directories(roots, [event_files.EVENT_FILES]):
        curve = read_tag(directory, tag, notes, found_tags)
        if not len(curve[0]):
            notes.append(f"No value of {tag}, and excluded: {directory}")
        elif (directory / "args.json").exists() and (directory / "script.py").exists():
            args = run_directory.read_args(directory)
            own_runs.append(create_own_run(directory, args, curve, run_directory.read_last_step(directory, args)))
        else:
            name = root.resolve().name
            run = create_external_run(
                directory, root, name if root_names.count(name) == 1 else str(root), env_id, curve
            )
            run.input_index = roots.index(root)
            external_runs.append(run)
    if tag not in found_tags:
        tags = ", ".join(sorted(found_tags)) or "none"
        exit_with_error(f"no event file has --tensorboard-tag {tag}; the scalar tags are: {tags}")
    mark_short_runs(external_runs)
    return own_runs + external_runs


def load_runs(paths: list[Path], tag: str | None, env_id: str, notes: list[str]) -> list[Run]:
    for path in paths:
        if not path.exists():
            exit_with_error(f"{path} does not exist")
    runs = [run for path in paths if not path.is_dir() for run in read_curves_csv(path)]
    for index, run in enumerate(runs):
        run.input_index = index - len(runs)  # before the directories
    roots = [path for path in paths if path.is_dir()]
    runs += load_tensorboard_runs(roots, tag, env_id, notes) if tag else load_evaluated_runs(roots, notes)
    if not runs:
        exit_with_error(
            f"no run with an evaluation in {', '.join(map(str, paths))}\n"
            f"For runs with --eval-episodes 0, or another tool's, name a scalar, as in {TAG_HINT}"
        )
    return runs
