"""Runs a sweep's jobs as processes on this machine."""

import contextlib
import signal
import subprocess
import time

import psutil

from replay_tools.gpus import assign_gpu, list_gpus
from replay_tools.jobs import Job, is_running
from replay_tools.progress import Progress, StopRequest, print_message

POLL_SECONDS = 0.05
# A script exits with 128 + signal after saving. A signal that it does not handle gives a negative status.
SAVED_STATUSES = 0, 128 + signal.SIGINT, 128 + signal.SIGTERM, 128 + signal.SIGHUP


def kill_process_tree(process: subprocess.Popen) -> None:
    """Includes the script's subprocesses, one of which may be the environment that hangs."""
    for member in [*psutil.Process(process.pid).children(recursive=True), process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()


def has_saved(job: Job, status: int, stop: StopRequest) -> bool:
    """Ctrl-C reaches the jobs too, so our SIGTERM may end one that has just saved and is exiting."""
    checkpoint = job.run_dir / "checkpoint.pt"
    return status in SAVED_STATUSES or (checkpoint.exists() and checkpoint.stat().st_mtime > stop.signal_time - 0.1)


def stop_jobs(running: dict[subprocess.Popen, Job], stop: StopRequest) -> None:
    for process in running:
        process.terminate()
    print_message(f"Waiting for {len(running)} jobs to save. Press Ctrl-C, or send SIGTERM, again to kill them.")
    while not stop.is_forced and any(process.poll() is None for process in running):
        time.sleep(POLL_SECONDS)
    for process, job in running.items():
        if process.poll() is None:
            kill_process_tree(process)
        job.record_exit(process.wait())
        if has_saved(job, process.returncode, stop):
            print_message(f"saved {job.name}")
        else:
            print_message(f"NOT SAVED {job.name}; it will resume from its last checkpoint, if it has one")


def run_local_jobs(jobs: list[Job], worker_count: int, progress: Progress, stop: StopRequest) -> None:
    pending = list(jobs)
    running: dict[subprocess.Popen, Job] = {}
    gpus = list_gpus()
    try:
        while (pending or running) and not stop.signal_number:
            for process in [process for process in running if process.poll() is not None]:
                job = running.pop(process)
                job.record_exit(process.returncode)
                progress.report_exit(job)
            # A job that outlived a killed sweep stays pending, and occupies a worker until it exits.
            for job in pending[: worker_count - len(running)]:
                if not is_running(job.run_dir):
                    pending.remove(job)
                    assign_gpu(job, list(running.values()), gpus, worker_count)
                    running[job.start()] = job
            progress.refresh_bar(list(running.values()))
            time.sleep(POLL_SECONDS)
    finally:
        if running:
            stop_jobs(running, stop)
