"""Decides which jobs of a local sweep see a GPU, and which one."""

import os
import re
import shutil
import subprocess

from replay_tools.jobs import Job
from replay_tools.variants import parse_flags

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
MAX_WORKERS_PER_GPU = 2  # processes share a GPU by time slicing, so more MLP runs are faster on one core each


def list_gpus() -> list[str]:
    if VISIBLE_DEVICES in os.environ:
        return os.environ[VISIBLE_DEVICES].replace(",", " ").split()
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True).stdout
    return re.findall(r"UUID: (GPU-[\w-]+)", listing)


def get_flag_value(job: Job, name: str) -> str:
    """Returns the variant's value of a string flag, or else the default in its script's Args."""
    if values := parse_flags(job.variant.flags).get(name):
        return values[0]
    default = re.search(rf'^    {name}: str = "(.*?)"', job.variant.script.read_text(encoding="utf-8"), re.MULTILINE)
    return default[1] if default else ""


def assign_gpu(job: Job, running_jobs: list[Job], gpus: list[str], worker_count: int) -> None:
    """Shows job only the GPU with the fewest running jobs, or none if the CPU is faster."""
    device = get_flag_value(job, "device")
    if not gpus or ":" in device:  # as in cuda:1, which indexes the user's own list
        return
    is_atari = re.search("ALE/|NoFrameskip", job.env_id or get_flag_value(job, "env_id"))
    is_gpu_faster = is_atari or worker_count <= MAX_WORKERS_PER_GPU * len(gpus)
    uses_gpu = device == "cuda" or (device != "cpu" and is_gpu_faster)
    busy_gpus = [other.environment.get(VISIBLE_DEVICES) for other in running_jobs]
    job.environment[VISIBLE_DEVICES] = min(gpus, key=busy_gpus.count) if uses_gpu else ""
