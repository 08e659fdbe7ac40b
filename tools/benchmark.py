"""Times our scripts, as commands, against their peers, with equal settings and cores, in alternating runs. Linux only.

pip install ".[benchmark]"
python tools/benchmark.py --only headline
"""

import dataclasses
import itertools
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import harmonic_mean, median
from typing import NamedTuple

import numpy as np
import tyro

from replay_tools.errors import exit_with_error
from replay_tools.event_files import load_events
from time_slicing import measure_speeds

TOOLS = Path(__file__).resolve().parent


class Case(NamedTuple):
    group: str
    name: str
    command: str
    steps: int  # timed, after the warmup; a peer gets half as many, as it is slower
    peers: tuple[str, ...]
    core_count: int = 1
    warmup_steps: int = 500


SAC = "sac_continuous.py --learning-starts 100 --env-id"
# No peer has Double DQN, and all use one-step targets.
DQN = "dqn_per.py --no-double --n-step 1 --start-e 0.05 --end-e 0.05 --learning-starts 400 --env-id"
TARGETS = "--target-network-frequency 250"  # one-step targets need it on vector observations
DISCRETE_SAC = "sac_discrete_perdp.py --learning-starts 400 --env-id"
A2C = "a2c_atari.py --env-id"
RAM = """PongNoFrameskip-v4 --env-kwargs '{"obs_type": "ram", "frameskip": 4}'"""
SB3 = ("sb3",)
SBX = ("sbx",)
TIANSHOU = ("tianshou",)
BOTH = SBX + SB3
CASES = [
    Case("headline", "SAC, Swimmer, batch 50", f"{SAC} Swimmer-v5", 2000, BOTH),
    Case("headline", "SAC, Swimmer, batch 256", f"{SAC} Swimmer-v5 --batch-size 256", 500, SBX),
    Case("headline", "DQN+PER, CartPole", f"{DQN} CartPole-v1 {TARGETS}", 20_000, BOTH),
    Case("headline", "DQN+PER, Pong", f"{DQN} PongNoFrameskip-v4", 1000, SB3),
    Case("headline", "Discrete SAC+PERDP, MsPacman", f"{DISCRETE_SAC} MsPacmanNoFrameskip-v4", 500, TIANSHOU),
    Case("headline", "A2C, Breakout", f"{A2C} BreakoutNoFrameskip-v4", 4000, SB3),
    Case("headline", "A2C, Breakout, two cores", f"{A2C} BreakoutNoFrameskip-v4", 4000, SB3, 2),
    Case("wide", "SAC, Swimmer, uncompiled", f"{SAC} Swimmer-v5 --no-compile", 1000, SB3),
    Case("wide", "SAC, Pendulum, batch 32", f"{SAC} Pendulum-v1 --batch-size 32", 2000, SBX),
    Case("wide", "SAC, Ant, 4 updates a step", f"{SAC} Ant-v5 --updates-per-step 4", 500, SBX),
    Case("wide", "SAC, Humanoid, batch 256", f"{SAC} Humanoid-v5 --batch-size 256", 500, SBX),
    Case("wide", "SAC, Ant, batch 1,024, two cores", f"{SAC} Ant-v5 --batch-size 1024", 500, SBX, 2, 1500),
    Case("wide", "SAC, Swimmer, two cores", f"{SAC} Swimmer-v5", 2000, SBX, 2),
    Case(
        "wide",
        "PER+ERE, Pendulum, buffer 1e4",
        "sac_per_ere.py --env-id Pendulum-v1 --buffer-size 1e4",
        2000,
        SBX,
        1,
        1000,
    ),
    Case("wide", "ISAC, Reacher", "sac_isac.py --env-id Reacher-v5", 2000, SBX, 1, 1000),
    Case("wide", "DQN+rank, Acrobot", f"{DQN} Acrobot-v1 {TARGETS} --per-variant rank", 15_000, BOTH),
    Case("wide", "DQN+PER, CartPole, uncompiled", f"{DQN} CartPole-v1 {TARGETS} --no-compile", 10_000, BOTH),
    Case("wide", "DQN+PER, Pong RAM", f"{DQN} {RAM} {TARGETS}", 5000, BOTH),
    Case("wide", "DQN+PER, Seaquest, two cores", f"{DQN} SeaquestNoFrameskip-v4", 1000, SB3, 2),
    Case("wide", "DQN+PER, Qbert, uncompiled", f"{DQN} QbertNoFrameskip-v4 --no-compile", 500, SB3),
    Case("wide", "Discrete SAC+PERDP, Alien, two cores", f"{DISCRETE_SAC} AlienNoFrameskip-v4", 500, TIANSHOU, 2),
    Case("wide", "A2C, Seaquest, 8 games", f"{A2C} SeaquestNoFrameskip-v4 --num-envs 8", 4000, SB3),
    Case("wide", "A2C, Qbert, 64 games, two cores", f"{A2C} QbertNoFrameskip-v4 --num-envs 64", 6400, SB3, 2),
]


@dataclasses.dataclass
class Args:
    # headline, wide, options, recipes, start-up, whole-run, full-sac, full-dqn, report, or part of a name
    only: list[str] = dataclasses.field(default_factory=list)
    repeats: int = 5  # alternating runs, of which medians are printed; for options and recipes it scales the duration
    device: str = "cpu"  # or cuda, for the cases that have peers


def make_python_command(arguments: list[str], core_count: int) -> list[str]:
    """Pins Python to core_count cores."""
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:core_count]))
    return ["env", f"OMP_NUM_THREADS={core_count}", "taskset", "-c", cores, sys.executable, *arguments]


def make_script_arguments(command: str, run_dir: Path, steps: int, core_count: int, device: str) -> list[str]:
    script, *overrides = shlex.split(command)
    flags = f"--total-timesteps {steps} --threads {core_count} --eval-frequency 1e9 --eval-episodes 1".split()
    return [str(TOOLS.parent / script), *flags, "--device", device, "--run-dir", str(run_dir), *overrides]


def run_python(arguments: list[str], core_count: int, **environment: str) -> tuple[str, float]:
    """Returns the stdout, and the peak resident memory in GB."""
    command = make_python_command(arguments, core_count)
    environment = os.environ | environment
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr, env=environment, cwd=tempfile.gettempdir())
        _, status, usage = os.wait4(process.pid, 0)
        stdout.seek(0)
        stderr.seek(0)
        if status:
            exit_with_error(f"{shlex.join(arguments)} failed:\n{stderr.read()[-2000:]}")
        return stdout.read(), usage.ru_maxrss * 1024 / 1e9


def run_script(
    command: str, run_dir: Path, steps: int, core_count: int = 1, device: str = "cpu", **environment: str
) -> float:
    """Returns the peak resident memory in GB."""
    arguments = make_script_arguments(command, run_dir, steps, core_count, device)
    return run_python(arguments, core_count, **environment)[1]


def read_script_speed(run_dir: Path, first_step: int) -> float:
    """From the events' wall times, up to the last event before the final evaluation."""
    first, *_, last = [event for event in load_events(run_dir).Scalars("charts/SPS") if event.step >= first_step][:-1]
    return (last.step - first.step) / (last.wall_time - first.wall_time)


def format_ratio(speeds: list[float], reference_speeds: list[float]) -> str:
    """The median and the range of the ratios within each pair of consecutive runs."""
    ratios = [speed / reference for speed, reference in zip(speeds, reference_speeds, strict=True)]
    return f"{median(ratios):.2f}x, {min(ratios):.2f} to {max(ratios):.2f}"


def benchmark_case(case: Case, device: str, repeats: int, run_dir: Path) -> None:
    multiplier = 8 if device != "cpu" and "NoFrameskip" in case.command else 1  # or the run would last under a second
    steps = multiplier * case.steps
    speeds: dict[str, list[float]] = {name: [] for name in ("ours", *case.peers)}
    for _ in range(repeats):
        total_steps = case.warmup_steps + steps + 400 * case.command.startswith(A2C) + 1
        run_script(case.command, run_dir, total_steps, case.core_count, device)
        speeds["ours"].append(read_script_speed(run_dir, case.warmup_steps))
        for peer in case.peers:
            warmup_steps = 100 if peer == "tianshou" else 480
            arguments = [TOOLS / "peers.py", peer, run_dir / "args.json", warmup_steps, steps // 2]
            stdout = run_python(list(map(str, arguments)), case.core_count)[0]
            speeds[peer].append(float(stdout.split()[-1]))
        shutil.rmtree(run_dir)
    ours = speeds.pop("ours")
    ratios = [f"{peer} {median(samples):,.0f} ({format_ratio(ours, samples)})" for peer, samples in speeds.items()]
    print(f"{case.name}: {median(ours):,.0f} steps/s; {'; '.join(ratios)}", flush=True)


def compare_commands(commands: dict[str, str], seconds: float, directory: Path) -> None:
    """Prints the speed of each command, relative to the first."""
    python_commands = []
    for command in commands.values():
        arguments = make_script_arguments(command, Path(tempfile.mkdtemp(dir=directory)), 10**8, 1, "cpu")
        python_commands.append(make_python_command(arguments, 1))
    speeds = measure_speeds(python_commands, seconds, directory)
    for name, speed in zip(commands, speeds, strict=True):
        print(f"{name}: {speed:,.0f} steps/s ({speed / speeds[0]:.2f}x)", flush=True)


def benchmark_options(repeats: int, directory: Path) -> None:
    evaluation = "--eval-frequency 1000 --eval-episodes 5"
    own_class = """gymnasium.envs.mujoco.half_cheetah_v5:HalfCheetahEnv --env-kwargs '{"max_episode_steps": 1000}'"""
    sac = {
        "SAC, HalfCheetah": f"{SAC} HalfCheetah-v5",
        "with normalization": f"{SAC} HalfCheetah-v5 --normalize-observations",
        "with evaluation": f"{SAC} HalfCheetah-v5 {evaluation}",
        "with evaluation in subprocesses": f"{SAC} {own_class} {evaluation}",
    }
    compare_commands(sac, 8 * repeats, directory)  # longer, to span several evaluations
    dqn = {
        "DQN+PER, Acrobot": f"{DQN} Acrobot-v1",
        "with normalization": f"{DQN} Acrobot-v1 --normalize-observations",
        "on MinAtar Asterix": f"{DQN} MinAtar/Asterix-v1",
    }
    compare_commands(dqn, 3 * repeats, directory)


def benchmark_recipes(repeats: int, directory: Path) -> None:
    """All on PointMaze, which HER needs, with a dataset of zeros for RLPD."""
    obs = np.zeros((10_000, 8))
    columns: dict = {"actions": obs[:, :2], "rewards": obs[:, 0], "terminals": obs[:, 0]}
    np.savez(directory / "offline.npz", observations=obs, next_observations=obs, **columns)
    flags = {"rlpd": ["--offline-data", str(directory / "offline.npz")], "droq": ["--learning-starts", "490"]}
    common_flags = "--learning-starts 100 --env-id gymnasium_robotics:PointMaze_UMaze-v3"
    commands = dict.fromkeys(["SAC, PointMaze", "the same, as a control"], f"sac_continuous.py {common_flags}")
    for recipe in sorted(TOOLS.parent.glob("recipes/*.patch")):
        script = directory / f"{recipe.stem}.py"
        subprocess.run(["patch", "--silent", "-p1", "-o", script, "-i", recipe], cwd=TOOLS.parent, check=True)
        commands[recipe.stem] = shlex.join([str(script), *common_flags.split(), *flags.get(recipe.stem, [])])
    compare_commands(commands, 3 * repeats, directory)


def benchmark_whole_run(repeats: int, directory: Path) -> None:
    """One default SAC run, whatever repeats is, from the command to its exit, against its rate between evaluations."""
    start_time = time.monotonic()
    run_python([str(TOOLS.parent / "sac_continuous.py"), "--device=cpu", f"--run-dir={directory / 'whole'}"], 1)
    seconds = time.monotonic() - start_time
    events = load_events(directory / "whole").Scalars("charts/SPS")
    steady_speed = harmonic_mean(event.value for event in events[1:] if event.step % 1000)
    ratio = events[-1].step / seconds / steady_speed
    print(f"Whole run: {seconds:.0f} s; {ratio:.0%} of its steady {steady_speed:,.0f} steps/s", flush=True)


def benchmark_startup(repeats: int, directory: Path) -> None:
    """From the command to the first update, which is on step 50, and one evaluation episode."""
    seconds: dict[str, list[float]] = {"cold": [], "warm": []}
    for repeat in range(repeats):
        cache = directory / f"cache{repeat}"
        cache.mkdir()
        for state, samples in seconds.items():
            run_dir = cache / state
            start_time = time.time()
            run_script("sac_continuous.py", run_dir, 50, 2, TMPDIR=str(cache), TORCHINDUCTOR_CACHE_DIR=str(cache))
            samples.append(load_events(run_dir).Scalars("losses/qf_loss")[0].wall_time - start_time)
    results = [f"{state} cache {median(samples):.1f} s" for state, samples in seconds.items()]
    print(f"Start-up: {'; '.join(results)}", flush=True)


def compare_with_full_buffer(commands: list[str], flags: str, steps: int, repeats: int, directory: Path) -> None:
    """Each buffer is filled once with random steps, and its run is then extended for each timing."""
    capacity = 1_000_000
    flags = f"{flags} --buffer-size {capacity} --learning-starts {capacity}"
    speeds: dict[str, list[float]] = {command: [] for command in commands}
    peak_memory = dict.fromkeys(commands, 0.0)
    for command in commands:
        run_script(f"{command} {flags}", directory / command, capacity)
    for start in range(capacity, capacity + (steps + 2000) * repeats, steps + 2000):
        for command in commands:
            memory = run_script(f"{command} {flags}", directory / command, start + steps + 2000)
            peak_memory[command] = max(peak_memory[command], memory)
            times = {event.step: event.wall_time for event in load_events(directory / command).Scalars("charts/SPS")}
            speeds[command].append(steps / (times[start + 1000 + steps] - times[start + 1000]))
    for command, samples in speeds.items():
        ratio = format_ratio(samples, speeds[commands[0]])
        print(f"{command}, full, {peak_memory[command]:.2f} GB: {median(samples):,.0f} steps/s ({ratio})", flush=True)


def benchmark_full_sac_buffers(repeats: int, directory: Path) -> None:
    sac = ["sac_continuous.py", "sac_isac.py", "sac_per_ere.py"]
    compare_with_full_buffer(sac, "--env-id HalfCheetah-v5", 3000, repeats, directory)  # whole episodes, for ERE


def benchmark_full_dqn_buffers(repeats: int, directory: Path) -> None:
    dqn = ["dqn_per.py --no-per", "dqn_per.py", "dqn_per.py --per-variant rank"]
    flags = f"--n-step 1 {TARGETS} --start-e 0.05 --end-e 0.05"
    compare_with_full_buffer(dqn, flags, 40_000, repeats, directory)  # one interval between sorts of the ranks


def benchmark_report(repeats: int, directory: Path) -> None:
    """From the command to its exit, on 10 methods, 6 environments and 50 seeds, with 100 random evaluations each."""
    rng = np.random.default_rng(0)
    steps = np.arange(1, 101) * 1000
    for method, task, seed in itertools.product(range(10), range(6), range(50)):
        run_dir = directory / "study" / f"{method}_{task}_{seed}"
        run_dir.mkdir(parents=True)
        args = {"exp_name": f"method{method}", "env_id": f"Task{task}-v0", "seed": seed, "total_timesteps": 100_000}
        (run_dir / "args.json").write_text(json.dumps(args))
        rows = np.column_stack([steps, rng.random(100).cumsum(), np.zeros(100), steps / 200])
        np.savetxt(run_dir / "eval.csv", rows, "%g", ",", header="step,return_mean,return_std,seconds", comments="")
    seconds = []
    for _ in range(repeats):
        start_time = time.monotonic()
        run_python([str(TOOLS / "report.py"), str(directory / "study"), "--baseline", "method0"], 1)
        seconds.append(time.monotonic() - start_time)
    print(f"Report on 3,000 runs: {median(seconds):.1f} s", flush=True)


def main() -> None:
    args = tyro.cli(Args, description=__doc__)

    def is_selected(*names: str) -> bool:
        return not args.only or any(part in name for part in args.only for name in names)

    cases = [case for case in CASES if is_selected(case.group, case.name)]
    groups = {
        "options": benchmark_options,
        "recipes": benchmark_recipes,
        "start-up": benchmark_startup,
        "whole-run": benchmark_whole_run,
        "full-sac": benchmark_full_sac_buffers,
        "full-dqn": benchmark_full_dqn_buffers,
        "report": benchmark_report,
    }
    if args.repeats < 1 or not (cases or is_selected(*groups)):
        exit_with_error("--repeats must be at least 1, and --only must match a group or a case")
    with tempfile.TemporaryDirectory() as directory:
        for case in cases:
            benchmark_case(case, args.device, args.repeats, Path(directory, "run"))
        for name, run_benchmark in groups.items():
            if is_selected(name):
                run_benchmark(args.repeats, Path(directory))


if __name__ == "__main__":
    main()
