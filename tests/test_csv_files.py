"""A CSV as spreadsheets and pandas save it gives the clean file's curves, or an error that names the line."""

from pathlib import Path

import numpy as np
import pytest
from report_helpers import CURVE_HEADER, analyze, write_scores

from replay_tools.runs import read_curves_csv

HEADER = "method,env_id,seed,step,return_mean\n"
SEMICOLON_HEADER = HEADER.replace(",", ";")
ROWS = "a,T,1,1000,-10.5\na,T,1,2000,1234.25\n"


@pytest.mark.parametrize(
    "text",
    [
        HEADER + ROWS,
        HEADER + "a,T,1,2000,1234.25\na,T,1,1000,-10.5",
        "\ufeffMethod;Env_ID;Seed;Step;Return_Mean\r\na;T;1.0;1000;-10.5\r\n;;;;\r\na;T;1.0;2000;1234.25\r\n",
        SEMICOLON_HEADER + "a;T;1;1000;-10,5\na;T;1;2000;1234,25\n",
        SEMICOLON_HEADER + "a;T;1;1.000;-10,50\na;T;1;2.000;1.234,25\n",
        SEMICOLON_HEADER + "a;T;1;1\u00a0000;\u221210,5\na;T;1;2 000;1 234,25\n",
        HEADER + 'a,T,1,"1,000",-10.5\na,T,1,"2,000","1,234.25"\n',
        (HEADER + ROWS).replace(",", "\t"),
        (HEADER + ROWS).replace(",", " , "),
        (HEADER + ROWS).replace("\n", ",,\n"),
        (HEADER + ROWS).replace("\n", "\r"),
        'My "results\n\n' + HEADER + ROWS + "\n\n",
        "," + HEADER + "0,a,T,1,1e3,-10.5\n1,a,T,1,2000.0,1.23425E+03\n",
        "Return mean,Step,Notes,Seed,Env ID,Method\n-10.5,1000,x,1,T,a\n1234.25,2000,,1,T,a\n",
        HEADER + "a,T,1,1000,-10.5\n" + HEADER + "a,T,1,2000,1234.25\n",
        CURVE_HEADER + ROWS.replace("\n", ",\n"),
    ],
)
def test_saved_forms_give_the_same_curve(text):
    Path("input.csv").write_bytes(text.encode())
    (run,) = read_curves_csv(Path("input.csv"))
    assert (run.name, run.env_id, run.seed) == ("a", "T", 1)
    assert run.steps.tolist() == [1000, 2000]
    assert run.returns.tolist() == [-10.5, 1234.25]
    assert np.isnan(run.seconds).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + ROWS + "\na,T,1.0,1000,50\n", "line 5: step is '1000', a duplicate"),
        ("Title\n" + HEADER + '"x\ny",T,1,1,1\na,T,1,1,ten\n', "line 5: return_mean is 'ten', which is not a number"),
        (HEADER + ROWS + "A,T,1,3000,1\n", "line 4: method is 'A', but an earlier row of this run spells it"),
        (HEADER + "a,T,1,,1\n", "line 2: step is '', not a step count"),
        (HEADER + "a,T,1,1.5,1\n", "line 2: step is '1.5', not a step count"),
        (HEADER + ROWS + ",T,1,3000,1\n", "line 4: method is ''"),
        ("Title\n" + HEADER + "a,T,1,1000,10,5\n", "Expected 5 fields in line 3, saw 6"),
        (SEMICOLON_HEADER + "a;T;1;1.000;10\n", "line 2: step is '1.000', which is ambiguous"),
        (HEADER + 'a,T,1,100,"1,234"\n', "line 2: return_mean is '1,234', which is ambiguous"),
        (SEMICOLON_HEADER + "a;T;1;1;1,5\na;T;1;2;2,5\na;T;1;3;3.5\n", "line 4: return_mean is '3.5'"),
        (HEADER.replace("return_mean", "reward") + ROWS, "line 1: the header lacks return_mean;"),
        (HEADER.replace("\n", ",Step\n") + ROWS, "line 1: the column step appears twice"),
        (HEADER + ROWS + "\xe9,T,1,1,1\n", "line 4: the text is not UTF-8"),
        ("", "line 1: the header lacks"),
        (HEADER, "input.csv has no rows"),
    ],
)
def test_errors_name_the_line_and_cause(get_error, text, message):
    Path("input.csv").write_bytes(text.encode("latin-1"))
    assert message in get_error("report.py", "input.csv", "--out", "out")
    assert not Path("out").exists()


def test_labels_that_look_like_numbers_stay_text():
    labels = ["007", "1.0", "1.00", "NA", "None", "TRUE", "True"]
    assert analyze(write_scores({"1e3": dict.fromkeys(labels, [1])}))[0].methods == labels


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("A,0,1\n", "has no row for B"),
        ("A,0,1\nB,5,5\n", "line 3: high is '5', but it must be above low"),
        ("A,0,1\nB,,5\n", "line 3: low is ''"),
        ("A,0,1\nB,0,1\nA,0,2\n", "line 4: env_id is 'A', a duplicate"),
    ],
)
def test_invalid_reference_scores(get_error, rows, message):
    Path("reference.csv").write_text(f"env_id,low,high\n{rows}")
    path = write_scores({"A": {"a": [1]}, "B": {"a": [1]}})
    assert message in get_error("report.py", path, "--reference-scores", "reference.csv", "--out", "out")
