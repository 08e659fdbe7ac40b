"""Times training commands in short alternating slices of one core, so that drift in its speed affects all alike."""

import contextlib
import re
import signal
import subprocess
import time
from pathlib import Path

from replay_tools.errors import exit_with_error

SLICE_SECONDS = 0.25


def wait_for_step(process: subprocess.Popen, pattern: str) -> int:
    """Reads the stderr of process up to a line that matches pattern, and returns the step in its group."""
    lines = []
    for line in process.stderr or ():
        if match := re.match(pattern, line):
            return int(match[1].replace(",", ""))
        lines.append(line)
    exit_with_error(f"{process.args!r} failed:\n{''.join(lines)[-2000:]}")


def stop_process(process: subprocess.Popen) -> None:
    process.terminate()
    process.send_signal(signal.SIGCONT)  # a suspended process handles no signal


def measure_speeds(commands: list[list[str]], seconds: float, working_directory: Path) -> list[float]:
    """Returns each command's steps per second, over that many seconds of running after its first progress line."""
    processes = []
    first_steps = []
    running_seconds = [0.0] * len(commands)
    with contextlib.ExitStack() as stack:
        for command in commands:
            process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=working_directory)
            stack.enter_context(process)
            stack.callback(stop_process, process)
            processes.append(process)
            first_steps.append(wait_for_step(process, r"step ([\d,]+) of"))
            process.send_signal(signal.SIGSTOP)
        while min(running_seconds) < seconds:
            for index, process in enumerate(processes):
                start_time = time.monotonic()
                process.send_signal(signal.SIGCONT)
                time.sleep(SLICE_SECONDS)
                process.send_signal(signal.SIGSTOP)
                running_seconds[index] += time.monotonic() - start_time
        speeds = []
        for process, first_step, duration in zip(processes, first_steps, running_seconds, strict=True):
            stop_process(process)
            speeds.append((wait_for_step(process, r"Stopped at step ([\d,]+);") - first_step) / duration)
            process.wait()
    return speeds
