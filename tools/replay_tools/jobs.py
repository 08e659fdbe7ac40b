"""A job is the command that performs one run of one variant."""

import dataclasses
import itertools
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import filelock

from replay_tools.event_files import EVENT_FILES
from replay_tools.run_directory import OUTPUT_ARGS, read_args, read_last_step
from replay_tools.snapshots import format_directory_name, get_variant_directory
from replay_tools.variants import Variant, get_integer_flag, parse_flags


@dataclasses.dataclass
class Job:
    name: str
    variant: Variant
    env_id: str  # empty for the variant's own
    run_dir: Path
    command: list[str]
    environment: dict[str, str]
    thread_count: int
    total_timesteps: int  # 0 for the script's default
    outputs: set[str]  # the requested OUTPUT_ARGS

    def is_finished(self) -> bool:
        """Whether the script succeeded, and its results are present and cover the requested steps and outputs."""
        marker = self.run_dir / "finished"
        if not marker.exists() or not (self.run_dir / "eval.csv").exists():
            return False
        args = read_args(self.run_dir)
        if not args or not self.outputs <= set(marker.read_text().split()):
            return False
        return read_last_step(self.run_dir, args) >= max(args["total_timesteps"], self.total_timesteps)

    def clear_deleted_run(self) -> None:
        """If the user deleted a run's results, removes its remaining records, over which a script refuses to start."""
        if not any((self.run_dir / name).exists() for name in ("eval.csv", "checkpoint.pt")):
            for pattern in "finished", "args.json", "script*.py", EVENT_FILES:
                for path in self.run_dir.glob(pattern):
                    path.unlink()

    def start(self, preexec_fn: Callable[[], object] | None = None) -> subprocess.Popen:
        self.run_dir.mkdir(parents=True, exist_ok=True)
        self.clear_deleted_run()
        with (self.run_dir / "log.txt").open("ab") as log:
            return subprocess.Popen(
                self.command,
                env=os.environ | self.environment,
                preexec_fn=preexec_fn,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def record_exit(self, status: int) -> None:
        if status == 0:
            with (self.run_dir / "finished").open("a") as marker:
                marker.writelines(f"{name}\n" for name in self.outputs)


def is_running(run_dir: Path) -> bool:
    if not run_dir.exists():
        return False
    try:
        with filelock.FileLock(run_dir / ".lock", timeout=0):
            return False
    except filelock.Timeout:
        return True


def create_job(variant_directory: Path, variant: Variant, env_id: str, seed: int) -> Job:
    run_dir = variant_directory / format_directory_name(env_id or "default") / f"seed{seed}"
    flags = [f"--env-id={env_id}"] if env_id else []
    flags += [f"--seed={seed}", f"--exp-name={variant.label}", f"--run-dir={run_dir}"]
    thread_count = get_integer_flag(variant, "threads") or 1
    import_paths = filter(None, [str(variant.script.resolve().parent), os.environ.get("PYTHONPATH")])
    return Job(
        name=", ".join(filter(None, [variant.label, env_id, f"seed {seed}"])),
        variant=variant,
        env_id=env_id,
        run_dir=run_dir,
        command=[sys.executable, str(variant_directory / "script.py"), *variant.flags, *flags],
        environment={
            "OMP_NUM_THREADS": str(thread_count),
            "MKL_NUM_THREADS": str(thread_count),
            "PYTHONPATH": os.pathsep.join(import_paths),
        },
        thread_count=thread_count,
        total_timesteps=get_integer_flag(variant, "total_timesteps") or 0,
        outputs={name for name, values in parse_flags(variant.flags).items() if name in OUTPUT_ARGS and values == []},
    )


def create_jobs(output_directory: Path, variants: list[Variant], env_ids: list[str], seeds: list[int]) -> list[Job]:
    """Ordered by seed, so that the variants of an interrupted sweep can be compared."""
    return [
        create_job(get_variant_directory(output_directory, variant).resolve(), variant, env_id, seed)
        for seed, env_id, variant in itertools.product(dict.fromkeys(seeds), env_ids or [""], variants)
    ]
