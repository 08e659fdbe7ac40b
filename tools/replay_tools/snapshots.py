"""Keeps a snapshot of each variant's script and flags, so that runs with other settings are never mixed with it."""

import json
import re
import shlex
import shutil
from collections.abc import Callable
from pathlib import Path

from replay_tools.errors import exit_with_error
from replay_tools.run_directory import MUTABLE_ARGS, has_progress, read_args, read_last_step
from replay_tools.variants import Variant, get_integer_flag, parse_flags

FORMAT_1_SCRIPT = re.compile(rb"^    FORMAT = 1\s", re.MULTILINE)


def format_directory_name(text: str) -> str:
    return re.sub(r"[^\w-]", "_", text)[:100]


def get_variant_directory(output_directory: Path, variant: Variant) -> Path:
    return output_directory / format_directory_name(variant.label)


def list_run_directories(variant_directory: Path) -> list[Path]:
    return list(variant_directory.glob("*/seed*/"))


def read_record(variant_directory: Path) -> dict:
    return json.loads((variant_directory / "variant.json").read_bytes())


def is_upgrade(snapshot: bytes, source: bytes) -> bool:
    """Whether snapshot is from version 0.1.0 and source from a later one, which cannot resume its checkpoints."""
    return bool(FORMAT_1_SCRIPT.search(snapshot)) and not FORMAT_1_SCRIPT.search(source)


def select_immutable_flags(words: list[str]) -> dict[str, list[str] | None]:
    ignored = {*MUTABLE_ARGS, "total_timesteps"}
    return {name: values for name, values in parse_flags(words).items() if name not in ignored}


def describe_changes(variant: Variant, directory: Path) -> list[str]:
    """Returns the differences from the snapshot with which its runs cannot resume."""
    record = read_record(directory)
    snapshot = (directory / "script.py").read_bytes()
    source = variant.script.read_bytes()
    total = get_integer_flag(variant, "total_timesteps")
    changes = []
    if snapshot != source and not is_upgrade(snapshot, source):
        changes.append("its script has been edited")
    if record["label"] != variant.label:
        changes.append(f"its label was {record['label']!r}")
    omits_total = total is None and "total_timesteps" in parse_flags(record["flags"])
    if omits_total or select_immutable_flags(record["flags"]) != select_immutable_flags(variant.flags):
        changes.append(f"its flags were: {shlex.join(record['flags']) or 'none'}")
    elif total is not None:
        longest = max((read_args(run).get("total_timesteps", 0) for run in list_run_directories(directory)), default=0)
        if total < longest:
            changes.append(f"--total-timesteps was {longest}, and can only increase")
    return changes


def must_restart(variant: Variant, directory: Path, is_active: Callable[[Path], bool]) -> bool:
    """Whether the variant has changed. Exits unless its runs never trained, as after a crash at startup."""
    if not (directory / "variant.json").exists():
        if directory.exists() and any(directory.iterdir()):
            exit_with_error(f"{directory} was not created by a sweep; use another --out or label=")
        return False
    changes = describe_changes(variant, directory)
    if changes and any(is_active(run_dir) or has_progress(run_dir) for run_dir in list_run_directories(directory)):
        exit_with_error(
            f"{directory} has runs of {variant.label!r}, but {' and '.join(changes)}.\n"
            "Use a new label=, or delete that directory."
        )
    return bool(changes)


def needs_format_1_script(variant_directory: Path) -> bool:
    """Whether no run is migrated, or some run is still unfinished in format 1, which the migration skips."""
    runs = {run_dir: args for run_dir in list_run_directories(variant_directory) if (args := read_args(run_dir))}
    old_runs = {run_dir: args for run_dir, args in runs.items() if args.get("format") == 1}
    has_unfinished = any(read_last_step(run_dir, args) < args["total_timesteps"] for run_dir, args in old_runs.items())
    return has_unfinished or 0 < len(old_runs) == len(runs)


def snapshot_script(variant: Variant, directory: Path) -> None:
    """Jobs run this copy, so that an edit during the sweep does not affect them."""
    path = directory / "script.py"
    source = variant.script.read_bytes()
    snapshot = path.read_bytes() if path.exists() else b""
    if is_upgrade(snapshot, source) and needs_format_1_script(directory):
        print(f"{variant.label} resumes with its snapshot from version 0.1.0; a new label= runs {variant.script}.")
    elif snapshot != source:
        path.write_bytes(source)


def order_variants(output_directory: Path, directories: list[Path], reorder: bool) -> list[Path]:
    """The report's baseline is the first. Without reorder, new variants follow the earlier ones."""
    earlier = sorted(path.parent for path in output_directory.glob("*/variant.json"))
    earlier.sort(key=lambda directory: read_record(directory)["position"])
    return list(dict.fromkeys(directories + earlier if reorder else earlier + directories))


def update_snapshots(
    output_directory: Path, variants: list[Variant], reorder: bool, is_active: Callable[[Path], bool]
) -> None:
    """Checks all variants before it changes any file."""
    variants_by_directory = {get_variant_directory(output_directory, variant): variant for variant in variants}
    restarted = [path for path, variant in variants_by_directory.items() if must_restart(variant, path, is_active)]
    for directory in restarted:
        for run_dir in list_run_directories(directory):
            shutil.rmtree(run_dir)
    for position, directory in enumerate(order_variants(output_directory, list(variants_by_directory), reorder)):
        if variant := variants_by_directory.get(directory):
            directory.mkdir(exist_ok=True)
            snapshot_script(variant, directory)
            record = {"label": variant.label, "flags": variant.flags}
        else:
            record = read_record(directory)
        partial = directory / "variant.json.partial"
        partial.write_text(json.dumps(record | {"position": position}))
        partial.replace(directory / "variant.json")
