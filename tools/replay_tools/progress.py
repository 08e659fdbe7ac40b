"""Shows a sweep's progress, and records requests to stop it."""

import contextlib
import math
import signal
import sys
import time

from tqdm import tqdm

from replay_tools.jobs import Job
from replay_tools.run_directory import read_args, read_evaluations


def print_message(message: str) -> None:
    with contextlib.suppress(OSError):  # the terminal is gone after SIGHUP, and the jobs must still be stopped
        tqdm.write(message)
        sys.stdout.flush()


def read_completed_fraction(job: Job) -> float:
    args = read_args(job.run_dir)
    return min(read_evaluations(job.run_dir)["step"].max(initial=0) / args["total_timesteps"], 1) if args else 0


class StopRequest:
    """The first signal asks the jobs to save and exit; a second SIGINT or SIGTERM asks to kill them."""

    def __init__(self) -> None:
        self.signal_number = 0
        self.signal_time = math.inf
        self.is_forced = False
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self.handle_signal)

    def handle_signal(self, number: int, frame: object) -> None:
        if self.signal_number and number != signal.SIGHUP:  # a closing terminal may send SIGHUP twice
            self.is_forced = True
        self.signal_number = self.signal_number or number
        self.signal_time = min(self.signal_time, time.time())


class Progress:
    """One bar for the sweep, and a line for each job that exits."""

    def __init__(self, job_count: int, finished_count: int) -> None:
        self.exited_count = finished_count
        self.failed_count = 0
        self.refreshed_at = 0.0
        print_message(f"{job_count} runs, {finished_count} of them finished already")
        bar_format = "{l_bar}{bar}| {n:.1f}/{total} runs [{elapsed}<{remaining}]"
        self.bar = tqdm(total=job_count, initial=finished_count, disable=None, bar_format=bar_format, smoothing=0)

    def refresh_bar(self, running: list[Job]) -> None:
        if not self.bar.disable and time.monotonic() - self.refreshed_at > 1:
            self.bar.n = min(self.exited_count + sum(map(read_completed_fraction, running)), self.bar.total)
            self.bar.refresh()
            self.refreshed_at = time.monotonic()

    def report_exit(self, job: Job) -> None:
        self.exited_count += 1
        self.bar.n = max(self.bar.n, self.exited_count)
        if job.is_finished():
            print_message(f"finished {job.name}")
            return
        self.failed_count += 1
        log = job.run_dir / "log.txt"
        last_lines = log.read_text(errors="replace").splitlines()[-8:] if log.exists() else []
        print_message("\n    ".join([f"FAILED {job.name}, without complete results; {log} ends with:", *last_lines]))
