"""Parsers for delimited text and workbooks."""

import csv
import io
import unicodedata
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from charset_normalizer import from_bytes
from numpy.typing import NDArray

from softbio.data.files import convert_parse_errors
from softbio.errors import DataError

#: A row's number as a spreadsheet shows it, and its cells.
type Line = tuple[int, list[str]]

#: Ends the last cell of a file if that cell's quote is never closed.
UNCLOSED_QUOTE_MARKER = "\uffff"

# Excel's text exports. A short file has too few letters to tell further code pages apart.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_SEPARATORS = ",;\t| "


def read_delimited(path: Path, separators: str = ",;\t|") -> dict[str, list[Line]]:
    """Parse ``path`` once for each character of ``separators``. Blank rows are skipped."""
    if (match := from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS).best()) is None:
        raise DataError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.")
    text = unicodedata.normalize("NFC", str(match))
    with convert_parse_errors(path, "a CSV file", "Save it as one.", csv.Error):
        return {separator: _parse_lines(text, separator) for separator in separators}


def read_lines(path: Path) -> tuple[list[Line], str]:
    """Return the lines of ``path`` and the separator used: the one that yields the most cells."""
    lines_by_separator = read_delimited(path, _SEPARATORS)
    separator = max(
        lines_by_separator, key=lambda key: sum(len(cells) for _, cells in lines_by_separator[key])
    )
    return lines_by_separator[separator], separator


def read_columns(path: Path, *names: str) -> dict[str, NDArray[np.str_]]:
    """Read the columns ``names`` from the CSV file ``path``, whose first row is the header."""
    # The header determines the separator: a path may have more spaces than its row has commas.
    tables = read_delimited(path, _SEPARATORS).values()
    lines = max(tables, key=lambda lines: len(set(names) & set(get_header(lines))))
    header, rows = get_header(lines), [cells for _, cells in lines[1:]]
    if missing := [name for name in names if name not in header]:
        raise DataError(f"{path} has no column {missing[0]!r}. docs/people.md has its layout.")
    return {name: np.array([get_cell(row, header.index(name)) for row in rows]) for name in names}


def get_header(lines: list[Line]) -> list[str]:
    return lines[0][1] if lines else []


def get_cell(cells: list[str], column: int) -> str:
    """Return ``cells[column]``, or "" if ``column`` is out of range."""
    return cells[column] if column < len(cells) else ""


def read_workbook(path: Path) -> dict[str, list[Line]]:
    """Return the lines of each sheet in ``path``, by sheet name. Blank rows are skipped."""
    from python_calamine import CalamineError, CalamineWorkbook

    def format_cell(value: object) -> str:
        is_integer = isinstance(value, float) and value.is_integer()
        return unicodedata.normalize("NFC", f"{value:.0f}" if is_integer else str(value))

    with (
        convert_parse_errors(path, "a workbook", "Save it again.", CalamineError),
        CalamineWorkbook.from_path(path) as workbook,
    ):
        sheets = {
            name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python(
                skip_empty_area=False
            )
            for name in workbook.sheet_names
        }
    return {name: _to_lines(map(format_cell, row) for row in rows) for name, rows in sheets.items()}


def _parse_lines(text: str, separator: str) -> list[Line]:
    stream = io.StringIO(f"{text}\n{UNCLOSED_QUOTE_MARKER}", newline=None)
    lines = _to_lines(csv.reader(stream, delimiter=separator, skipinitialspace=True))
    return lines[:-1] if lines[-1][1] == [UNCLOSED_QUOTE_MARKER] else lines


def _to_lines(rows: Iterable[Iterable[str]]) -> list[Line]:
    lines = [(row, [cell.strip() for cell in cells]) for row, cells in enumerate(rows, 1)]
    for _, cells in lines:
        while cells and not cells[-1]:
            cells.pop()
    return [line for line in lines if line[1]]
