"""Find a label file's soft labels, and write the file again with corrected labels."""

import csv
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from softbio.data.custom_labels import parse_label_column
from softbio.data.delimited import get_cell, read_delimited, read_workbook
from softbio.data.sheet import WORKBOOK_SUFFIXES, Sheet, is_missing_value
from softbio.errors import DataError
from softbio.known_attributes import GENDER_COLUMNS, normalise_name
from softbio.reporting.batch_output import escape_formula

#: The new label by row number, as a spreadsheet displays it, and column name.
type Corrections = Mapping[tuple[int, str], bool]


def parse_label_columns(sheet: Sheet) -> dict[str, np.ndarray]:
    """Return each column of ``sheet`` that has only labels: 1, 0, a soft label or NaN."""
    columns = {}
    for name in sheet.columns:
        with suppress(DataError):
            columns[name] = parse_label_column(sheet, name)
    return columns


def write_corrected_labels(sheet: Sheet, corrections: Corrections, path: Path) -> None:
    """Write every line of ``sheet.path`` to the CSV file ``path``, with ``corrections`` applied.

    A correction also applies to the identical rows, which would otherwise contradict it.
    """
    is_workbook = sheet.path.suffix.lower() in WORKBOOK_SUFFIXES
    tables = read_workbook(sheet.path) if is_workbook else read_delimited(sheet.path)
    lines, header = next(
        (lines, cells)
        for lines in tables.values()
        for _, cells in lines
        if sheet.columns.keys() <= set(cells)
    )
    original_rows = {number: tuple(cells) for number, cells in lines}
    new_cells = {
        (original_rows[number], header.index(column)): _format_label(sheet, column, label)
        for (number, column), label in corrections.items()
    }
    image_index = header.index(sheet.image_column)
    with path.open("w", encoding="utf-8-sig", newline="") as stream:
        csv.writer(stream).writerows(
            [
                _escape_cell(
                    new_cells.get((cells, index), get_cell([*cells], index)), index == image_index
                )
                for index in range(max(len(cells), len(header)))
            ]
            for cells in original_rows.values()
        )


def _format_label(sheet: Sheet, column: str, label: bool) -> str:
    """Return ``label`` in the notation of the other cells of ``column``."""
    cells = sheet.columns[column]
    if normalise_name(column) in GENDER_COLUMNS:
        return "male" if label else "female"
    if any(cell.isalpha() and not is_missing_value(cell) for cell in cells):
        return "yes" if label else "no"
    return "1" if label else "-1" if "-1" in cells else "0"


def _escape_cell(cell: str, is_path: bool) -> object:
    """Keep ``cell`` from being evaluated as a formula. A number or a path stays readable."""
    if re.fullmatch(r"-[\d.,]+", cell) or escape_formula(cell) == cell:
        return cell
    return f"./{cell}" if is_path else escape_formula(cell)
