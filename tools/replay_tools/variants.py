"""Parses a sweep's variants, and expands them over a grid of flag values."""

import importlib.metadata
import importlib.util
import itertools
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from replay_tools.errors import exit_with_error


class Variant(NamedTuple):
    label: str
    script: Path
    flags: list[str]


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_flags(words: list[str]) -> dict[str, list[str] | None]:
    """Maps each flag's name in Args to its last values: [] for --name alone, and None for --no-name."""
    flags: dict[str, list[str] | None] = {}
    values: list[str] = []
    for word in words:
        if not word.startswith("--"):
            if not flags:
                flags[""] = values  # positional arguments
            values.append(word)
            continue
        flag, equals, value = word.partition("=")
        name = flag.removeprefix("--").replace("-", "_")
        values = [value] if equals else []
        flags[name.removeprefix("no_")] = None if name.startswith("no_") else values
    return flags


def get_integer_flag(variant: Variant, name: str) -> int | None:
    values = parse_flags(variant.flags).get(name)
    try:
        return int(float(values[0])) if values else None  # through float, as the scripts accept 1e6
    except (ValueError, OverflowError):
        exit_with_error(f"{format_flag(name)} of the variant {variant.label!r} must be an integer, not {values}")


def find_script(name: str) -> Path | None:
    """Outside a checkout, a name such as sac_isac.py refers to the installed script."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    module = name.removesuffix(".py")
    if importlib.metadata.entry_points(group="console_scripts", value=f"{module}:main"):
        spec = importlib.util.find_spec(module)
        return Path(spec.origin) if spec and spec.origin else None
    return None


def parse_variant(text: str, common_flags: list[str]) -> Variant:
    label, equals, command = text.partition("=")
    if not equals or re.search(r"\.py['\"]?\s", label) or Path(text).is_file():  # the = belongs to a flag or a path
        label = ""
        command = text
    try:
        name, *flags = [command] if Path(command).is_file() else shlex.split(command)
    except ValueError as error:
        exit_with_error(f"cannot split the variant {text!r} into a script and flags: {error}")
    script = find_script(name)
    if script is None:
        exit_with_error(f"the script {name} of the variant {text!r} does not exist")
    return Variant(label.strip() or " ".join([script.stem, *flags]), script, [*common_flags, *flags])


def parse_grid_axis(text: str) -> tuple[str, list[str]]:
    """Returns the name in Args and the values of "per-alpha=0.2,0.4"."""
    flag, _, listing = text.partition("=")
    name = flag.strip().lstrip("-").replace("-", "_")
    values = [value.strip() for value in listing.split(",")]
    if not name.isidentifier() or not all(values):
        exit_with_error(f"--grid takes FLAG=VALUE,VALUE,... such as per-alpha=0.2,0.4, not {text!r}")
    return name, list(dict.fromkeys(values))


def has_unset_flag(variant: Variant, name: str) -> bool:
    """Whether the script declares the flag, as a dataclass field or for argparse, and the variant does not set it."""
    declaration = rf"""^    {name} *:|add_argument\(\s*["']--{name.replace("_", "[-_]")}["']"""
    is_declared = re.search(declaration.encode(), variant.script.read_bytes(), re.MULTILINE)
    return bool(is_declared) and name not in parse_flags(variant.flags)


def set_grid_value(variant: Variant, name: str, value: str) -> Variant:
    flag = format_flag(name)
    word = {"true": flag, "false": format_flag(f"no_{name}")}.get(value.lower(), f"{flag}={value}")
    return Variant(f"{variant.label} {flag.removeprefix('--')}={value}", variant.script, [*variant.flags, word])


def expand_grid(variants: list[Variant], axes: list[str]) -> list[Variant]:
    """A variant that lacks an axis's flag, or sets it, is kept as it is, which suits a baseline."""
    for name, values in map(parse_grid_axis, axes):
        if not any(has_unset_flag(variant, name) for variant in variants):
            exit_with_error(f"--grid: each variant either has no flag {format_flag(name)}, or already sets it")
        expansions = [
            [set_grid_value(variant, name, value) for value in values] if has_unset_flag(variant, name) else [variant]
            for variant in variants
        ]
        variants = list(itertools.chain.from_iterable(expansions))
    return variants
