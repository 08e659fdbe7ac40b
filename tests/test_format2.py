"""Run directories of format 2 resume unchanged. Never rewrite these fixtures: add a migration instead.

Each fixture has the flags of its run, and state.json: summarize_parts of the live objects in the run that wrote it.
"""

import json
import shutil
from collections import deque

import numpy as np
import pytest
import torch
from helpers import ROOT, add_start_hook, load_checkpoint, read_curve

FORMAT_2 = ROOT / "tests/fixtures/format2"


def summarize_state(value, path):
    """Yields (path, number) for each scalar and array in value. An array's number depends on its elements' order."""
    if hasattr(value, "state_dict"):
        yield from summarize_state(value.state_dict(), path)
    elif isinstance(value, np.random.Generator):
        yield from summarize_state(value.bit_generator.state, path)
    elif isinstance(value, np.ndarray | np.generic | torch.Tensor | int | float):
        elements = np.ravel(value.detach().numpy() if torch.is_tensor(value) else value).astype(float)
        yield path, float(np.abs(elements) @ np.arange(1, len(elements) + 1))
    elif isinstance(value, list | tuple | deque):
        yield from summarize_state(dict(enumerate(value)), path)
    elif isinstance(value, dict):
        for key in value.keys() - {"args", "agent", "env", "fused", "capturable"}:
            yield from summarize_state(value[key], f"{path}.{key}")
    elif hasattr(value, "__dict__"):
        yield from summarize_state(vars(value), path)


def summarize_parts(parts):
    """Omits the environment, as an Atari game restarts."""
    return dict(sorted(item for name in parts.keys() - {"env"} for item in summarize_state(parts[name], name)))


@pytest.mark.parametrize("name", sorted(path.name for path in FORMAT_2.iterdir()))
def test_run_is_restored_and_continues_training(run_main, monkeypatch, name):
    fixture = FORMAT_2 / name
    script = f"{name.split('-')[0]}.py"
    shutil.copytree(fixture, "run")
    restored = {}
    add_start_hook(monkeypatch, script, lambda checkpointer: restored.update(summarize_parts(checkpointer.get_parts())))
    run_main(script, *json.loads((fixture / "flags.json").read_text()), "--total-timesteps", 80, "--run-dir", "run")
    assert restored == pytest.approx(json.loads((fixture / "state.json").read_text()), rel=1e-9, abs=0)
    assert read_curve("run")[:-1] == read_curve(fixture)
    assert load_checkpoint("run")["update_count"] > load_checkpoint(fixture)["update_count"]
