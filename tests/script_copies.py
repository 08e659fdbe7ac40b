"""Edited copies of the scripts, as users make them, run in this process."""

import importlib.util
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from helpers import ROOT, SMALL_FLAGS, skip_if_torch_cannot_compile

RNG_LINE = "        self.rng = np.random.default_rng([args.seed, 1])\n"
ADD_LINE = "        self.storage.add(transition)\n"


def append_code(line, code):
    """An edit that inserts code after line, at its indentation."""
    indent = line[: len(line) - len(line.lstrip())]
    return {line: line + "".join(f"{indent}{statement}\n" for statement in code.strip("\n").splitlines())}


def apply_recipe(name):
    """Writes my_NAME.py into the working directory, as the docs do but without fuzz. Returns its path."""
    path = Path(f"my_{name}.py").resolve()
    subprocess.run(["patch", "-p1", "--fuzz=0", "-o", path, "-i", f"recipes/{name}.patch"], cwd=ROOT, check=True)
    return path


class ScriptCopy:
    """idea.py in the working directory: script with the edits, each of which maps old text to new text."""

    def __init__(self, script, *edits):
        self.flags = SMALL_FLAGS.get(script, SMALL_FLAGS["sac_continuous.py"])
        source = (ROOT / script).read_text(encoding="utf-8")
        for old, new in (item for edit in edits for item in edit.items()):
            assert old in source, old
            source = source.replace(old, new)
        Path("idea.py").write_text(source, encoding="utf-8")
        spec = importlib.util.spec_from_file_location("idea", Path("idea.py").resolve())
        self.module = importlib.util.module_from_spec(spec)
        sys.modules["idea"] = self.module
        exec(compile(source, spec.origin, "exec"), vars(self.module))  # bypasses the bytecode cache

    def run(self, steps, *flags, run_dir="run"):
        """Returns the live parts at the end of the run."""
        argv = ["idea.py", *self.flags, "--total-timesteps", steps, "--run-dir", run_dir, *flags]
        with (
            mock.patch.object(sys, "argv", [str(word) for word in argv]),
            mock.patch.object(self.module, "open_run", wraps=self.module.open_run) as open_run,
        ):
            self.module.main()
        return open_run.call_args.args[1]()

    def run_compiled(self, steps, *flags, run_dir="run"):
        skip_if_torch_cannot_compile()
        parts = self.run(steps, "--compile", *flags, run_dir=run_dir)
        assert parts["agent"].args.compile
        return parts

    def get_error(self, steps, *flags):
        with pytest.raises(SystemExit) as stop:
            self.run(steps, *flags)
        assert stop.value.code.startswith("error: ")
        return stop.value.code

    def load_parts(self, run_dir="run"):
        parts = self.module.torch.load(Path(run_dir, "checkpoint.pt"), weights_only=True)["parts"]
        return {name: self.module.unpack(part) for name, part in parts.items()}
