"""Runs a sweep's jobs as Slurm arrays, through submitit."""

import dataclasses
import os
import signal
import subprocess
import time
from pathlib import Path

import cloudpickle
import submitit

import replay_tools
from replay_tools.errors import exit_with_error
from replay_tools.jobs import Job
from replay_tools.progress import Progress, StopRequest, print_message

POLL_SECONDS = 5


@dataclasses.dataclass
class SlurmOptions:
    log_directory: Path
    partition: str | None
    minutes: int
    memory_gb: int
    gpu_count: int
    array_parallelism: int


@dataclasses.dataclass
class Task:
    """A job on its node. At the time limit, submitit calls checkpoint, then requeues it."""

    job: Job
    pid: int = 0

    def __call__(self) -> None:
        # Slurm sends its warning, SIGUSR2, to every process of the job, and it would kill the script without a save.
        process = self.job.start(lambda: signal.signal(signal.SIGUSR2, signal.SIG_IGN))
        self.pid = process.pid
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])  # Popen.wait's lock would block checkpoint
        self.pid = 0
        self.job.record_exit(status)
        if status in (128 + signal.SIGTERM, -signal.SIGTERM):
            time.sleep(600)  # preempted: Slurm would not requeue a job that exits by itself now
        if status:
            raise RuntimeError(f"the script exited with status {status}; see {self.job.run_dir / 'log.txt'}")

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        if self.pid:
            os.kill(self.pid, signal.SIGTERM)
            os.waitpid(self.pid, 0)
        return submitit.helpers.DelayedSubmission(Task(self.job))


def list_queued_ids() -> set[str] | None:
    """Returns the ids of the user's pending and running jobs, or None if squeue fails."""
    listing = subprocess.run(["squeue", "--me", "--array", "--noheader", "--format=%i"], capture_output=True, text=True)
    return None if listing.returncode else set(listing.stdout.split())


def submit_array(jobs: list[Job], options: SlurmOptions) -> None:
    """The jobs have one thread_count, as an array has one --cpus-per-task."""
    cloudpickle.register_pickle_by_value(replay_tools)  # in a checkout, the node does not have it on sys.path
    executor = submitit.SlurmExecutor(options.log_directory, max_num_timeout=10_000)
    executor.update_parameters(
        job_name="replay-sweep",
        partition=options.partition,
        time=options.minutes,
        mem=f"{options.memory_gb}G",
        gpus_per_node=options.gpu_count or None,
        cpus_per_task=jobs[0].thread_count,
        srun_args=[f"--cpus-per-task={jobs[0].thread_count}"],  # in Slurm 22.05, srun does not inherit it
        array_parallelism=options.array_parallelism,
        additional_parameters={"requeue": True},  # a cluster with JobRequeue=0 requeues only on request
    )
    try:
        submitted = executor.submit_array([Task(job) for job in jobs])
    except submitit.core.utils.FailedJobError as error:
        exit_with_error(f"sbatch rejected the jobs: {str(error).strip()}")
    for job, slurm_job in zip(jobs, submitted, strict=True):
        job.run_dir.mkdir(parents=True, exist_ok=True)
        (job.run_dir / "slurm_id").write_text(slurm_job.job_id)
    print_message(f"Submitted {len(jobs)} jobs; Slurm's logs are in {executor.folder}")


def read_slurm_id(run_dir: Path) -> str:
    path = run_dir / "slurm_id"
    return path.read_text() if path.exists() else ""


def submit_jobs(jobs: list[Job], options: SlurmOptions, queued_ids: set[str]) -> None:
    """Skips the jobs that an earlier command left in the queue."""
    new_jobs = [job for job in jobs if read_slurm_id(job.run_dir) not in queued_ids]
    for thread_count in sorted({job.thread_count for job in new_jobs}, reverse=True):  # the likeliest rejection first
        submit_array([job for job in new_jobs if job.thread_count == thread_count], options)


def cancel_jobs(job_ids: set[str], stop: StopRequest) -> None:
    if subprocess.run(["scancel", *job_ids]).returncode:
        exit_with_error("scancel failed, so the jobs may still be running; see squeue --me")
    print_message(
        "Canceled the jobs. Slurm kills any that does not save in time; it will resume from its last checkpoint."
    )
    while not stop.is_forced and job_ids & (list_queued_ids() or set()):
        time.sleep(1)


def wait_for_jobs(jobs: list[Job], progress: Progress, stop: StopRequest) -> None:
    watched = {read_slurm_id(job.run_dir): job for job in jobs}
    while watched and not stop.signal_number:
        queued_ids = list_queued_ids()
        if queued_ids is not None:
            for job_id in watched.keys() - queued_ids:
                progress.report_exit(watched.pop(job_id))
        progress.refresh_bar(list(watched.values()))
        time.sleep(POLL_SECONDS if watched else 0)
    if watched and stop.signal_number == signal.SIGHUP:
        print_message("The terminal has closed. The jobs stay in the queue.")
    elif watched:
        cancel_jobs(set(watched), stop)
