"""Groups runs into methods. A method is a name, with the settings that distinguish it from others of that name."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np

from replay_tools.runs import Run

Study = dict[str, dict[str, list[Run]]]  # environment -> method label -> one run per seed

# A run with one of these settings has a schedule that depends on total_timesteps.
SCHEDULE_ARGS = "exploration_fraction", "per_beta", "anneal_lr"


def get_sort_key(run: Run) -> tuple:
    """The first method in this order is the default baseline."""
    return run.variant_index, run.name != "sac_continuous", run.input_index, run.name, run.env_id


def format_planned_lengths(run: Run, last_step: float) -> str:
    """An extension at or after last_step does not affect the compared part of the curve, so it is omitted."""
    (_, first_length), *extensions = run.planned_lengths
    return str(first_length) + "".join(
        f" then {total} from step {step}" for step, total in extensions if step < last_step
    )


def depends_on_length(runs: list[Run]) -> bool:
    """Whether total_timesteps affects these runs: by a known schedule, or as two runs of one seed show."""
    first_runs: dict[str, Run] = {}
    for run in runs:
        if any(run.settings.get(name) for name in SCHEDULE_ARGS):
            return True
        first = first_runs.setdefault(str((run.seed, run.settings)), run)
        if first.planned_lengths != run.planned_lengths:
            _, first_indices, indices = np.intersect1d(first.steps, run.steps, return_indices=True)
            if not np.array_equal(first.returns[first_indices], run.returns[indices], equal_nan=True):
                return True
    return False


def find_differing_settings(runs: list[Run]) -> set[str]:
    """A missing setting equals null, the value of a newer flag that is unset."""
    known = [run.settings for run in runs if run.settings]
    names = set().union(*known)
    return {name for name in names if any(settings.get(name) != known[0].get(name) for settings in known)}


def format_label(run: Run, differing_settings: set[str]) -> str:
    values = {name: run.settings[name] for name in sorted(differing_settings) if name in run.settings}
    detail = ", ".join(
        f"{name}={json.dumps(value) if isinstance(value, dict) else value}" for name, value in values.items()
    )
    return f"{run.name} ({detail})" if detail else run.name


def select_finished(runs: list[Run], include_unfinished: bool, notes: list[str]) -> list[Run]:
    status = "included" if include_unfinished else "excluded"
    notes += [
        f"Unfinished, {run.unfinished_status}, and {status}: {run.source}" for run in runs if run.unfinished_status
    ]
    return [run for run in runs if include_unfinished or not run.unfinished_status]


def select_one_run_per_seed(runs: list[Run], notes: list[str]) -> list[Run]:
    selected: dict[int | str, Run] = {}
    for run in sorted(runs, key=lambda run: (bool(run.unfinished_status), -run.steps[-1])):
        first = selected.setdefault(run.seed, run)
        if first is not run:
            notes.append(f"Duplicate of {first.source} (seed {run.seed}), and excluded: {run.source}")
    return sorted(selected.values(), key=lambda run: (isinstance(run.seed, str), run.seed))


def group_runs(runs: list[Run], notes: list[str]) -> Study:
    runs_by_name = defaultdict(list)
    last_steps: dict[str, float] = {}
    for run in sorted(runs, key=get_sort_key):
        runs_by_name[run.env_id, run.name].append(run)
        last_steps[run.env_id] = min(run.steps[-1], last_steps.get(run.env_id, np.inf))

    # By name alone, so that a method has one label in all environments.
    differing_settings: dict[str, set[str]] = defaultdict(set)
    for (env_id, name), matching_runs in runs_by_name.items():
        own_runs = [run for run in matching_runs if run.planned_lengths]
        if depends_on_length(own_runs):
            for run in own_runs:
                run.settings["total_timesteps"] = format_planned_lengths(run, last_steps[env_id])
        differing_settings[name] |= find_differing_settings(matching_runs)

    study: Study = defaultdict(dict)
    for (env_id, name), matching_runs in runs_by_name.items():
        has_settings = any(run.settings for run in matching_runs)
        methods = defaultdict(list)
        for run in matching_runs:
            if has_settings and not run.settings:  # its settings are unknown, so it is not pooled with the others
                methods[f"{name} ({Path(run.source).name})"].append(run)
            else:
                methods[format_label(run, differing_settings[name])].append(run)
        for label in sorted(methods, key=lambda label: -len(methods[label])):  # a stray run is not the baseline
            study[env_id].setdefault(label, []).extend(select_one_run_per_seed(methods[label], notes))
    return dict(sorted(study.items()))


def list_methods(study: Study) -> list[str]:
    """The first is the default baseline, even if the first environment lacks it."""
    first_runs = [(method, runs[0]) for methods in study.values() for method, runs in methods.items()]
    return list(dict.fromkeys(method for method, _ in sorted(first_runs, key=lambda item: get_sort_key(item[1]))))
