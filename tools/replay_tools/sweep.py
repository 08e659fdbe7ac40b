"""Runs every variant on every environment and seed, locally or on a Slurm cluster. The same command resumes a sweep.

    python tools/sweep.py --variants sac_continuous.py "per=sac_per_ere.py --no-ere" my_idea.py --out runs/study

Flags after a separate -- are passed to every variant.
"""

import dataclasses
import itertools
import os
import shlex
import shutil
import sys
from pathlib import Path

import filelock
import tyro

from replay_tools import slurm_jobs
from replay_tools.errors import exit_with_error
from replay_tools.jobs import create_jobs, is_running
from replay_tools.local_jobs import run_local_jobs
from replay_tools.progress import Progress, StopRequest, print_message
from replay_tools.snapshots import format_directory_name, update_snapshots
from replay_tools.variants import Variant, expand_grid, format_flag, get_integer_flag, parse_flags, parse_variant

CORE_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclasses.dataclass
class Args:
    variants: list[str]  # each is "[label=]script.py [flags]"; the first is the report's baseline
    out: Path  # the output directory
    # FLAG=VALUE,VALUE,... such as per-alpha=0.2,0.4: one variant per value, for each variant whose script has the flag
    grid: tyro.conf.UseAppendAction[list[list[str]]] = dataclasses.field(default_factory=list)
    env_ids: list[str] = dataclasses.field(default_factory=list)  # if unset, each script's default
    seeds: list[int] = dataclasses.field(default_factory=lambda: [1, 2, 3, 4, 5])  # one run per seed
    workers: int | None = None  # concurrent jobs; if unset, one per core, or 256 on Slurm
    slurm: bool = False  # submit the jobs as a Slurm array
    partition: str | None = None  # Slurm's partition
    minutes: int = 240  # Slurm's time limit; a job that reaches it is requeued
    memory_gb: int = 4  # Slurm's memory per job
    gpus: int = 0  # Slurm's GPUs per job
    wait: bool = True  # with --no-wait, return after submitting to Slurm


def check_args(args: Args, variants: list[Variant]) -> None:
    if not variants or not args.seeds or (args.workers is not None and args.workers < 1):
        exit_with_error("a sweep needs at least one variant, one seed and one worker")
    for flag, names in ("--variants", [variant.label for variant in variants]), ("--env-ids", args.env_ids):
        for first, second in itertools.combinations(names, 2):
            if format_directory_name(first).casefold() == format_directory_name(second).casefold():
                exit_with_error(f"{flag} {first!r} and {second!r} would share a directory; remove one, or use a label=")
    reserved = {"seed", "run_dir", "exp_name"} | ({"env_id"} if args.env_ids else set())
    for variant in variants:
        if conflicts := reserved & parse_flags(variant.flags).keys():
            exit_with_error(f"the variant {variant.label!r} has {format_flag(min(conflicts))}, which the sweep sets")
        for name in "threads", "total_timesteps":
            value = get_integer_flag(variant, name)
            if value is not None and value < 1:
                exit_with_error(f"{format_flag(name)} of the variant {variant.label!r} must be at least 1, not {value}")
    if args.slurm and not shutil.which("sbatch"):
        exit_with_error("--slurm needs sbatch; run the sweep on a cluster's login node")
    if args.slurm and args.minutes < 3:
        exit_with_error("--minutes must be at least 3, as a job is signaled to save up to 150 seconds before its limit")


def lock_output_directory(directory: Path) -> filelock.BaseFileLock:
    lock = filelock.FileLock(directory / ".lock")
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except filelock.Timeout:
        exit_with_error(f"another sweep is running in {directory}")
    except OSError as error:
        exit_with_error(f"cannot use --out: {error}")
    return lock


def format_report_command(output_directory: Path) -> str:
    program = Path(sys.argv[0])
    command = ["python", str(program.with_name("report.py"))] if program.suffix == ".py" else ["replay-report"]
    return shlex.join([*command, str(output_directory)])


def run_sweep(args: Args, variants: list[Variant]) -> None:
    queued_ids = slurm_jobs.list_queued_ids() if args.slurm else set()
    if queued_ids is None:
        exit_with_error("squeue failed; check that the cluster is up")

    def is_active(run_dir: Path) -> bool:
        return slurm_jobs.read_slurm_id(run_dir) in queued_ids or is_running(run_dir)

    update_snapshots(args.out, variants, reorder=len(args.variants) > 1, is_active=is_active)
    jobs = create_jobs(args.out, variants, args.env_ids, args.seeds)
    unfinished = [job for job in jobs if not job.is_finished()]
    stop = StopRequest()
    progress = Progress(len(jobs), len(jobs) - len(unfinished))
    if args.slurm:
        options = slurm_jobs.SlurmOptions(
            args.out / ".slurm", args.partition, args.minutes, args.memory_gb, args.gpus, args.workers or 256
        )
        slurm_jobs.submit_jobs(unfinished, options, queued_ids)
        if args.wait or stop.signal_number:
            slurm_jobs.wait_for_jobs(unfinished, progress, stop)
    else:
        worker_count = min(args.workers or CORE_COUNT, len(jobs))  # finished jobs count, so a resume keeps its devices
        run_local_jobs(unfinished, worker_count, progress, stop)
    progress.bar.close()
    if stop.signal_number:
        print_message("Stopped. To resume, run the same command.")
        sys.exit(128 + stop.signal_number)
    if progress.failed_count:
        exit_with_error(f"{progress.failed_count} of {len(jobs)} runs failed; the same command retries them")
    print_message(f"For the tables and figures: {format_report_command(args.out)}")


def main() -> None:
    words = sys.argv[1:]
    separator_index = words.index("--") if "--" in words else len(words)
    args = tyro.cli(Args, args=words[:separator_index], description=__doc__)
    args.out = args.out.expanduser()
    variants = [parse_variant(text, words[separator_index + 1 :]) for text in args.variants]
    variants = expand_grid(variants, list(itertools.chain.from_iterable(args.grid)))
    check_args(args, variants)
    lock = lock_output_directory(args.out)
    try:
        run_sweep(args, variants)
    finally:
        lock.release()
