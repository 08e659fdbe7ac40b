"""Writes inputs for the report, and analyzes them without drawing figures."""

import json
from pathlib import Path

from replay_tools import report

CURVE_HEADER = "method,env_id,seed,step,return_mean,seconds\n"


def write_run(run_dir, name, seed, returns, steps=(10, 20, 30, 40), tail="", script="", **settings):
    run_dir = Path(run_dir)
    run_dir.mkdir(parents=True)
    args = {"exp_name": name, "seed": seed, "env_id": "Env_1-v0", "total_timesteps": steps[-1]} | settings
    (run_dir / "args.json").write_text(json.dumps(args))
    (run_dir / "script.py").write_text(script)
    rows = "".join(f"{step},{value},0,{step / 2}\n" for step, value in zip(steps, returns, strict=False))
    (run_dir / "eval.csv").write_text(f"step,return_mean,return_std,seconds\n{rows}{tail}")


def write_curves(rows, path="input.csv"):
    """Each row is (method, env_id, seed, step, return_mean)."""
    Path(path).write_text(CURVE_HEADER + "".join(f"{','.join(map(str, row))},1\n" for row in rows))
    return path


def write_scores(scores):
    """scores maps environment -> method -> the one evaluation of each seed."""
    return write_curves(
        (method, env_id, seed, 100, value)
        for env_id, methods in scores.items()
        for method, values in methods.items()
        for seed, value in enumerate(values, 1)
    )


def load_study(*paths, **flags):
    notes = []
    return report.load_study(report.Args(list(map(Path, paths)), **flags), notes), notes


def count_seeds(*paths, **flags):
    study, _ = load_study(*paths, **flags)
    return {label: len(runs) for methods in study.values() for label, runs in methods.items()}


def analyze(*paths, **flags):
    """Returns the results, and the notes as one string."""
    study, notes = load_study(*paths, **flags)
    results = report.analyze_study(study, report.Args([], **flags), notes)
    return results, "\n".join(notes)


def get_verdicts(results):
    """Of every comparison with the baseline."""
    estimates = [estimate for summary in results.summaries for estimate in summary.estimates.values()]
    return [row.verdict for row in [*results.aggregate.values(), *estimates] if row.verdict != "baseline"]
