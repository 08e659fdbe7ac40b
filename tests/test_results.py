"""The intervals in docs/results.md are those that the report computes from the published curves."""

import re

import pytest
from helpers import ROOT
from report_helpers import analyze

from replay_tools import report, tables

SECTIONS = dict(re.findall(r"(?ms)^## (.*?)\n(.*?)(?=^## |\Z)", (ROOT / "docs/results.md").read_text()))
ISAC_STUDY = ["inverted_pendulum", "reacher", "swimmer"]
REPORTS = {  # section title -> the CSV names and flags of each report
    "The standard tasks": [(["standard_tasks"], {}), (["learning_rate"], {})],
    "The ISAC paper's comparison": [
        (ISAC_STUDY, {"final_steps": 50_000}),
        (ISAC_STUDY, {"final_steps": 50_000, "score": "area"}),
        (["inverted_pendulum", "ablations"], {"baseline": "ISAC"}),
    ],
    "Discrete SAC": [(["ms_pacman"], {"final_steps": 50_000})],
    "DQN": [(["dqn"], {})],
    "GridWorld": [(["gridworld"], {})],
}


def find_intervals(text):
    return set(re.findall(r"[-+\d,.]+ \[[-\d,.]+, [-\d,.]+\]", text))


@pytest.mark.parametrize("title", [title for title, text in SECTIONS.items() if find_intervals(text)])
def test_intervals_match_published_curves(title):
    computed = set()
    for names, flags in REPORTS[title]:
        results, _ = analyze(*(ROOT / f"docs/results/{name}.csv" for name in names), **flags)
        computed |= find_intervals(tables.format_text(report.create_tables(results, flags.get("score", "final"))))
    assert find_intervals(SECTIONS[title]) - computed == set()
