"""Reads TensorBoard event files."""

import itertools
import logging
import re
from pathlib import Path

import pandas as pd
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.util.tensor_util import make_ndarray

EVENT_FILES = "*tfevents*"

logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it warns at each resume, where it discards replayed steps


def load_events(directory: Path) -> EventAccumulator:
    return EventAccumulator(str(directory), size_guidance={"scalars": 0, "tensors": 0}).Reload()  # 0 keeps every event


def get_scalar_tags(events: EventAccumulator) -> list[str]:
    """TensorFlow 2 and torch's new_style=True store a scalar as a tensor."""
    tensor_tags = events.Tags()["tensors"]
    return events.Tags()["scalars"] + [
        tag for tag in tensor_tags if events.summary_metadata[tag].plugin_data.plugin_name == "scalars"
    ]


def get_scalars(events: EventAccumulator, tag: str) -> pd.DataFrame:
    """Returns the step, value and wall_time of each event, in the order of writing."""
    if tag in events.Tags()["scalars"]:
        rows = [(event.step, event.value, event.wall_time) for event in events.Scalars(tag)]
    else:
        rows = [(event.step, make_ndarray(event.tensor_proto).item(), event.wall_time) for event in events.Tensors(tag)]
    return pd.DataFrame(rows, columns=["step", "value", "wall_time"])


def get_last_step(events: EventAccumulator) -> int:
    return max((event.step for tag in events.Tags()["scalars"] for event in events.Scalars(tag)[-1:]), default=0)


def read_hyperparameters(directory: Path) -> list[tuple[int, dict[str, str]]]:
    """Returns the step and contents of each hyperparameter table, which CleanRL and our scripts log at startup."""
    tables = []
    for path in sorted(directory.glob(EVENT_FILES)):
        for event in itertools.islice(EventFileLoader(str(path)).Load(), 5):
            for value in event.summary.value:
                if value.tag == "hyperparameters/text_summary":
                    rows = re.findall(r"^\|(\w+)\|`?(.*?)`?\|$", value.tensor.string_val[0].decode(), re.MULTILINE)
                    tables.append((event.step, dict(rows[1:])))
    return tables
