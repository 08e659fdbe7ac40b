"""Reads CSV files as spreadsheets and pandas save them, and writes CSV files that are safe to open in a spreadsheet."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import numpy as np
import pandas as pd

from replay_tools.errors import exit_with_error

DELIMITERS = ",;\t|"
FORMULA_PREFIXES = "=", "+", "-", "@", "'", "\t", "\r"
NUMBER = r"[+-]?(([1-9]\d{{0,2}}({thousands}\d{{3}})+|\d+)({decimal}\d*)?|{decimal}\d+)(e[+-]?\d+)?|[+-]?(nan|inf)"
POINT_NUMBER = re.compile(NUMBER.format(decimal=r"\.", thousands=","))
COMMA_NUMBER = re.compile(NUMBER.format(decimal=",", thousands=r"\."))
GROUP_SEPARATOR = re.compile(r"(?<=\d)[\s'’](?=\d{3}(?!\d))")  # as in 1 000 and 1'000
MISSING_VALUES = "", "na", "n/a", "#n/a"


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


class CsvFile:
    """The named columns of a CSV file as text. Rows are indexed by line number, for error messages."""

    def __init__(self, path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> None:
        self.path = path
        try:
            self.text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            self.reject(error.object.count(b"\n", 0, error.start) + 1, "the text is not UTF-8; save it as CSV UTF-8")
        except OSError as error:
            exit_with_error(f"cannot read {path}: {error.strerror}")
        lines = self.text.split("\n")
        header_index, self.delimiter = self.find_header(lines, required)
        cells = self.split_cells(lines, header_index)

        newline_counts = np.strings.count(cells, "\n").sum(axis=1)  # a quoted cell may span lines
        line_numbers = header_index + 1 + np.arange(len(cells)) + np.cumsum(newline_counts) - newline_counts
        names = [normalize_column_name(name) for name in cells[0]]
        self.columns = [name for name in (*required, *optional) if name in names]
        for name in self.columns:
            if names.count(name) > 1:
                self.reject(header_index + 1, f"the column {name} appears twice")
        is_data = (cells != "").any(axis=1) & (cells != cells[0]).any(axis=1)  # concatenation repeats the header
        self.line_numbers = line_numbers[is_data]
        self.cells = {name: cells[is_data, names.index(name)] for name in self.columns}

    def reject(self, line_number: int, cause: str) -> NoReturn:
        exit_with_error(f"{self.path}, line {line_number}: {cause}")

    def reject_rows(self, is_invalid: np.ndarray, column: str, cause: str) -> None:
        """Exits at the first row where is_invalid is True, if there is one."""
        if is_invalid.any():
            index = is_invalid.argmax()
            self.reject(self.line_numbers[index], f"{column} is {self.cells[column][index]!r}, {cause}")

    def find_header(self, lines: list[str], required: Sequence[str]) -> tuple[int, str]:
        """Returns the index of the first line that has the required columns, and its delimiter."""
        best_index = 0
        best_missing = list(required)
        for index, line in enumerate(lines[:100]):
            for delimiter in DELIMITERS:
                names = set(map(normalize_column_name, line.split(delimiter)))
                missing = [name for name in required if name not in names]
                if not missing:
                    return index, delimiter
                if len(missing) < len(best_missing):
                    best_index = index
                    best_missing = missing
        self.reject(best_index + 1, f"the header lacks {', '.join(best_missing)}; it needs {', '.join(required)}")

    def split_cells(self, lines: list[str], header_index: int) -> np.ndarray:
        """Returns the (rows, columns) cells from the header on, without surrounding whitespace."""
        try:
            frame = pd.read_csv(
                io.StringIO("\n" * header_index + "\n".join(lines[header_index:])),  # so errors have true line numbers
                sep=self.delimiter,
                skiprows=header_index,
                header=None,
                dtype=object,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
        except pd.errors.ParserError as error:
            exit_with_error(f"{self.path}: {str(error).strip()}; check the quotes and delimiters there")
        return np.strings.strip(frame.to_numpy().astype(np.dtypes.StringDType()))

    def drop_last_row(self) -> None:
        self.line_numbers = self.line_numbers[:-1]
        self.cells = {name: cells[:-1] for name, cells in self.cells.items()}

    def get_labels(self, column: str) -> list[str]:
        self.reject_rows(self.cells[column] == "", column, "but every row needs one")
        return [unicodedata.normalize("NFC", label.removeprefix("'")) for label in self.cells[column]]

    def parse_numbers(self, columns: Sequence[str]) -> dict[str, np.ndarray]:
        """Parses the columns with one decimal separator, the one that fits all their cells. An empty cell is NaN."""
        texts = {name: [normalize_number(cell) for cell in self.cells[name]] for name in columns}
        point = {name: parse_column(cells, POINT_NUMBER, ",") for name, cells in texts.items()}
        has_commas = any("," in cell for cells in texts.values() for cell in cells)
        numbers = point
        if has_commas or self.delimiter != ",":
            comma = {name: parse_column(cells, COMMA_NUMBER, ".") for name, cells in texts.items()}
            point_error_count = sum(column.mask.sum() for column in point.values())
            comma_error_count = sum(column.mask.sum() for column in comma.values())
            if comma_error_count < point_error_count:
                numbers = comma
            elif not point_error_count and not comma_error_count:
                for name in columns:
                    differs = np.isfinite(point[name].data) & (point[name].data != comma[name].data)
                    self.reject_rows(differs, name, "which is ambiguous; save it without thousands separators")
        for name, column in numbers.items():
            separator = "point" if numbers is point else "comma"
            self.reject_rows(np.ma.getmaskarray(column), name, f"which is not a number with a decimal {separator}")
        return {name: column.data for name, column in numbers.items()}


def normalize_number(cell: str) -> str:
    text = GROUP_SEPARATOR.sub("", cell).replace("−", "-").removeprefix("'").casefold()
    return "nan" if text in MISSING_VALUES else text


def parse_column(cells: list[str], pattern: re.Pattern, thousands: str) -> np.ma.MaskedArray:
    """Cells that do not match pattern are masked."""
    matches = [pattern.fullmatch(cell) for cell in cells]
    values = [float(match[0].replace(thousands, "").replace(",", ".")) if match else np.nan for match in matches]
    return np.ma.MaskedArray(values, mask=np.array([match is None for match in matches], dtype=bool))


def escape_formula(cell: object) -> object:
    """A leading apostrophe stops a spreadsheet from evaluating a label. CsvFile.get_labels removes it."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES) else cell


def format_csv(frame: pd.DataFrame) -> str:
    labels = {name: frame[name].map(escape_formula) for name in frame.select_dtypes(exclude="number")}
    return frame.assign(**labels).to_csv(index=False, na_rep="nan", quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
