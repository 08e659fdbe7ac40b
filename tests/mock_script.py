"""Replaces a training script in tests of the sweep: it records its flags, and writes one evaluation."""

import argparse
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--run-dir", type=Path)
parser.add_argument("--exp-name")
parser.add_argument("--env-id", default="Mock-v0")
parser.add_argument("--seed", type=int)
parser.add_argument("--total-timesteps", "--total_timesteps", type=float, default=10)
parser.add_argument("--eval-episodes", type=int, default=1)
parser.add_argument("--per-alpha", type=float, default=0)
parser.add_argument("--per", action=argparse.BooleanOptionalAction)
parser.add_argument("--crash", action="store_true")
parser.add_argument("--hang", action="store_true")
args, other_flags = parser.parse_known_args()

variables = "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES", "SLURM_CPUS_PER_TASK"
environment = {name: os.environ.get(name) for name in variables}
with open("calls", "a") as calls:
    call = vars(args) | environment | {"other_flags": other_flags, "source": Path(__file__).read_text()}
    print(json.dumps(call, default=str), file=calls)
if args.crash:
    sys.exit("the mock crashed")
if args.hang:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "120"])
    Path("pids").write_text(f"{os.getpid()} {child.pid}")
    child.wait()
if (args.run_dir / "args.json").exists() and not (args.run_dir / "eval.csv").exists():
    sys.exit("the directory has run files but no results")

total = int(args.total_timesteps)
recorded = {name: getattr(args, name) for name in ("exp_name", "env_id", "seed", "eval_episodes")}
recorded |= {"total_timesteps": total, "format": 2}
(args.run_dir / "args.json").write_text(json.dumps(recorded))
row = f"{total},{args.per_alpha},0,0\n" if args.eval_episodes else ""
(args.run_dir / "eval.csv").write_text(f"step,return_mean,return_std,seconds\n{row}")
