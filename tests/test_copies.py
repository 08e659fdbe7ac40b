"""Definitions that several scripts hold have identical source, so each needs reviewing and testing only once."""

import ast
import difflib
import functools
import re
from collections import Counter

import pytest
from helpers import CHECKPOINT_SCRIPTS, DISCRETE_SCRIPTS, ROOT, SAC_SCRIPTS, VECTOR_SCRIPTS

SCRIPTS = *CHECKPOINT_SCRIPTS, "er_gridworld.py"
ALL_SAC_SCRIPTS = *SAC_SCRIPTS, "sac_discrete_perdp.py"

# A name has the same source in every script that defines it, unless it or its class is listed here. It then has the
# same source within each group. A class's name stands for the lines outside its methods.
GROUPS = {
    "Agent.__init__": [SAC_SCRIPTS],
    "Agent.compute_td_error": [SAC_SCRIPTS],
    "Agent.get_action": [SAC_SCRIPTS],
    "Agent.get_deterministic_action": [SAC_SCRIPTS],
    "Agent.initialize_training_state": [ALL_SAC_SCRIPTS],
    "Agent.update": [SAC_SCRIPTS],
    "Batch": [SAC_SCRIPTS, DISCRETE_SCRIPTS],
    "EvaluationEnv": [VECTOR_SCRIPTS],
    "ExportedPolicy": [VECTOR_SCRIPTS],
    "Logger": [CHECKPOINT_SCRIPTS],
    "Replay": [VECTOR_SCRIPTS],
    "Replay.add": [("sac_continuous.py", *DISCRETE_SCRIPTS)],
    "Replay.feedback": [("sac_continuous.py", "sac_isac.py")],
    "Storage": [SAC_SCRIPTS, DISCRETE_SCRIPTS],
    "check_spaces": [SAC_SCRIPTS, DISCRETE_SCRIPTS],
    "create_eval_envs": [VECTOR_SCRIPTS],
    "get_reset_options": [VECTOR_SCRIPTS],
    "main": [SAC_SCRIPTS],
    "make_env": [SAC_SCRIPTS, DISCRETE_SCRIPTS],
    "make_eval_env": [DISCRETE_SCRIPTS],
    "parse_args": [CHECKPOINT_SCRIPTS],
    "train": [SAC_SCRIPTS],
}
# The SAC variants keep every line of these definitions of sac_continuous.py, and add their own.
EXTENDED_NAMES = "Args", "Args.validate", "Replay.__init__", "Replay.add", "Replay.batches", "Replay.diagnostics"
# The exceptions: lines of sac_continuous.py that a variant replaces.
REPLACED_LINES = {
    "sac_isac.py": [
        "if step <= args.learning_starts or storage.size < args.batch_size:",
        "index = self.rng.integers(storage.size, size=args.batch_size)",
        "return {}",
    ],
    "sac_per_ere.py": [
        "for _ in range(args.updates_per_step):",
        "index = self.rng.integers(storage.size, size=args.batch_size)",
        "yield storage.batch(index)",
        "return {}",
    ],
}
# Unrelated definitions that have a name in common with another script's.
UNRELATED_NAMES = {"er_gridworld.py": {"Args", "QNetwork"}}


def read_source(script):
    return (ROOT / script).read_text(encoding="utf-8")


def get_defined_name(node):
    match node:
        case ast.ClassDef(name=name) | ast.FunctionDef(name=name):
            return name
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return None


def get_line_range(node):
    first_line = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
    return range(first_line - 1, node.end_lineno)


@functools.cache
def get_definitions(script):
    """Returns the source lines of each top-level definition and each method. A class's lines omit its methods."""
    source = read_source(script)
    lines = source.splitlines(keepends=True)
    definitions = {}
    for node in ast.parse(source).body:
        name = get_defined_name(node)
        if name is None or name in UNRELATED_NAMES.get(script, ()):
            continue
        line_indices = set(get_line_range(node))
        for method in node.body if isinstance(node, ast.ClassDef) else ():
            if isinstance(method, ast.FunctionDef):
                definitions[f"{name}.{method.name}"] = [lines[index] for index in get_line_range(method)]
                line_indices -= set(get_line_range(method))
        definitions[name] = [lines[index] for index in sorted(line_indices) if lines[index].strip()]
    return definitions


def format_diff(name, reference, script):
    return "".join(
        difflib.unified_diff(get_definitions(reference)[name], get_definitions(script)[name], reference, script)
    )


NAME_COUNTS = Counter(name for script in SCRIPTS for name in get_definitions(script))
SHARED_NAMES = [name for name, count in NAME_COUNTS.items() if count > 1]


@pytest.mark.parametrize("name", [name for name in SHARED_NAMES if name in GROUPS or name not in EXTENDED_NAMES])
def test_copies_are_identical(name):
    comparison_count = 0
    for group in GROUPS.get(name) or GROUPS.get(name.partition(".")[0], [SCRIPTS]):
        scripts = [script for script in group if name in get_definitions(script)]
        for script in scripts[1:]:
            diff = format_diff(name, scripts[0], script)
            assert not diff, f"{name} differs:\n{diff}"
            comparison_count += 1
    assert comparison_count, f"no group has two copies of {name}"


def test_listed_names_are_shared():
    assert {*GROUPS, *EXTENDED_NAMES} <= set(SHARED_NAMES)


@pytest.mark.parametrize("script", REPLACED_LINES)
def test_sac_variants_replace_only_listed_lines(script):
    assert get_definitions("sac_continuous.py").keys() <= get_definitions(script).keys()
    diff = "".join(format_diff(name, "sac_continuous.py", script) for name in EXTENDED_NAMES)
    assert re.findall(r"^-(?!--) *(.*)", diff, re.MULTILINE) == REPLACED_LINES[script], diff


@pytest.mark.parametrize("script", SCRIPTS)
def test_every_definition_is_used(script):
    """Follows references from the module's other statements, so definitions that only use each other are reported."""
    statements = ast.parse(read_source(script)).body
    unused = {get_defined_name(node): node for node in statements if get_defined_name(node)}
    stack = [node for node in statements if not get_defined_name(node)]
    while stack:
        names = {node.id for node in ast.walk(stack.pop()) if isinstance(node, ast.Name)}
        stack.extend(unused.pop(name) for name in names & unused.keys())
    assert unused.keys() == ({"unpack"} if script in CHECKPOINT_SCRIPTS else set())  # users call it on checkpoints


@pytest.mark.parametrize("script", SCRIPTS)
def test_script_imports_no_project_module(script):
    directories = ROOT, ROOT / "tools", ROOT / "tests"
    project_modules = {path.stem for directory in directories for path in directory.glob("*.py")}
    project_modules |= {"tools", "tests", "replay_tools", "replay_migrate"}
    modules = set()
    for node in ast.walk(ast.parse(read_source(script))):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"line {node.lineno} has a relative import"
            modules.add(node.module)
    assert "torch" in modules
    assert not {module.partition(".")[0] for module in modules} & project_modules
