"""Parse a CSV file or workbook with one row per image, as exported by spreadsheets."""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from softbio.data.delimited import (
    UNCLOSED_QUOTE_MARKER,
    Line,
    get_cell,
    get_header,
    read_delimited,
    read_workbook,
)
from softbio.errors import DataError
from softbio.imaging.read import is_image_file
from softbio.known_attributes import normalise_name

_IMAGE_COLUMNS = (
    "file filename filepath path picture image img photo imageid imagename imagepath imagefile"
)
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_MISSING_PATTERN = re.compile(r"|\?|#?n/a|n\.a\.|nan?|null", re.IGNORECASE)
_LABEL_PATTERN = re.compile(r"[-\d.,]+|y(es)?|no?|true|false|\?|#?n/a", re.IGNORECASE)
_SPEC_FIELD_PATTERN = re.compile(r"#\s*(label|group|parts|zone|judgement)", re.IGNORECASE)


def is_missing_value(cell: str) -> bool:
    """Return whether ``cell`` is empty, or a placeholder such as "?" or "n/a"."""
    return bool(_MISSING_PATTERN.fullmatch(cell))


def parse_number(text: str, units: str = "") -> float:
    """Parse ``text`` as a finite number, with a decimal point or comma and optional ``units``."""
    value = float(re.sub(rf"\s*({units})$", "", text.casefold()).replace(",", "."))
    if not math.isfinite(value):
        raise ValueError(text)
    return value


@dataclass(frozen=True)
class Sheet:
    path: Path
    #: The name of the column of image paths.
    image_column: str
    row_numbers: list[int]
    columns: dict[str, list[str]]
    #: The ``AttributeSpec`` rows, such as "#parts": by row number and field, then by column.
    spec_rows: dict[tuple[int, str], dict[str, str]]

    def find_column(self, *names: str) -> str | None:
        """Return the column whose normalised name is in ``names``, or None."""
        matches = [
            name
            for name in self.columns
            if normalise_name(name) in names and name != self.image_column
        ]
        if len(matches) > 1:
            raise DataError(
                f"{self.path} has both {matches[0]!r} and {matches[1]!r}, which mean the same. "
                "Remove or rename one, or pass --ignore with its name."
            )
        return next(iter(matches), None)

    def parse_column[Value](
        self, column: str, parse_cell: Callable[[str], Value], hint: str
    ) -> list[Value]:
        """Parse each cell of ``column`` with ``parse_cell``.

        Its ``ValueError`` or ``KeyError`` becomes a ``DataError`` that ends with ``hint``.
        """
        values = []
        for row, text in enumerate(self.columns[column]):
            try:
                values.append(parse_cell(text))
            except (KeyError, ValueError):
                problem = f"has {text[:40]!r}" if text else "is empty"
                raise DataError(f"{self.format_location(row, column)} {problem}. {hint}") from None
        return values

    def parse_optional_column(
        self, column: str, parse_cell: Callable[[str], float], hint: str
    ) -> np.ndarray:
        """Parse ``column`` like ``parse_column``, with NaN for each missing value."""
        values = self.parse_column(
            column, lambda cell: math.nan if is_missing_value(cell) else parse_cell(cell), hint
        )
        return np.array(values, float)

    def format_location(self, row: int, column: str) -> str:
        return f"{self.path}, row {self.row_numbers[row]}, column {column!r}"


def read_sheet(path: Path, ignore: Collection[str] = ()) -> Sheet:
    """Read the label file ``path``, skipping blank rows and any title above the header."""
    is_workbook = path.suffix.lower() in WORKBOOK_SUFFIXES
    lines_by_key = read_workbook(path) if is_workbook else read_delimited(path)
    tables = {key: _find_table(lines) for key, lines in lines_by_key.items()}
    best_key = max(tables, key=lambda key: sum(map(bool, get_header(tables[key][0]))))
    (lines, image_index), all_lines = tables[best_key], lines_by_key[best_key]
    if not is_workbook:
        _check_quotes(path, lines, image_index, best_key)
    elif len(labelled_sheets := [name for name, (rows, _) in tables.items() if len(rows) > 1]) > 1:
        raise DataError(
            f"{path} has labels on the sheets {labelled_sheets[0]!r} and "
            f"{labelled_sheets[1]!r}. Keep one."
        )
    if len(lines) < 2:
        raise DataError(
            f"{path} has no header with a column of pictures and a column of labels, above at "
            "least one row. Start it like: file,hat,glasses"
        )
    (header_row, header), *rows = lines
    for row, cells in rows:
        unnamed_columns = [k for k, text in enumerate(cells) if text and not get_cell(header, k)]
        # pandas writes its row numbers into a first column without a name.
        if unnamed_columns := [k for k in unnamed_columns if k or not cells[0].isdigit()]:
            raise DataError(
                f"{path}, row {row}, column {unnamed_columns[0] + 1} has "
                f"{cells[unnamed_columns[0]][:40]!r}, and no name in row {header_row}. "
                "Name the column, or empty it."
            )
    names = [name.casefold() for name in header if name]
    if duplicate_name := next((name for name in names if names.count(name) > 1), None):
        raise DataError(
            f"{path}, row {header_row}, names the column {duplicate_name!r} twice. Rename one."
        )
    ignored = {name.casefold() for name in ignore}
    if invalid_names := ignored - {*names} | ignored & {header[image_index].casefold()}:
        raise DataError(f"{path} has no column {min(invalid_names)!r} of labels. Correct --ignore.")
    columns = {
        name: [get_cell(cells, k) for _, cells in rows]
        for k, name in enumerate(header)
        if name and name.casefold() not in ignored and not _is_comment_column(name)
    }
    spec_rows = {
        (row, field): {name: get_cell(cells, header.index(name)) for name in columns}
        for row, cells in all_lines
        if (field := _get_spec_field(cells))
    }
    return Sheet(path, header[image_index], [row for row, _ in rows], columns, spec_rows)


def is_metadata_column(name: str) -> bool:
    """Return whether ``name`` denotes a column of image paths or comments."""
    return _is_image_column(name) or _is_comment_column(name)


def _is_image_column(name: str) -> bool:
    return normalise_name(name) in _IMAGE_COLUMNS.split()


def _is_comment_column(name: str) -> bool:
    return bool(re.fullmatch("(note|remark|comment|description)s?", normalise_name(name)))


def _check_quotes(path: Path, lines: list[Line], image_index: int, separator: str) -> None:
    """Raise ``DataError`` if a quote is never closed, or if a quoted cell contains a table row."""
    has_extensions = any(is_image_file(Path(get_cell(cells, image_index))) for _, cells in lines)

    def is_table_row(text: str) -> bool:
        cells = [cell.strip() for cell in text.split(separator)]
        has_all_columns = len(cells) >= len(get_header(lines))
        has_labels = len(cells) > 1 and _has_labels(cells, image_index)
        if has_extensions:
            is_image = is_image_file(Path(get_cell(cells, image_index)))
            return is_image and (has_all_columns or has_labels)
        return has_all_columns and has_labels

    for row, cells in lines:
        for cell in filter(None, cells):
            first_line, *other_lines = cell.splitlines()
            if cell.endswith(UNCLOSED_QUOTE_MARKER) or any(map(is_table_row, other_lines)):
                raise DataError(
                    f"{path}, row {row}, opens a quote that takes in the cells after it, at "
                    f"{first_line.removesuffix(UNCLOSED_QUOTE_MARKER)[:40]!r}. "
                    "Remove the quote, or close it."
                )


def _get_spec_field(cells: list[str]) -> str | None:
    """Return the field name of a row such as "#parts,head,torso", or None."""
    for cell in cells:
        if match := _SPEC_FIELD_PATTERN.fullmatch(cell):
            return match[1].lower()
    return None


def _has_labels(cells: list[str], image_index: int) -> bool:
    """Return whether ``cells`` contains a label value, which a header never does."""
    return len(cells) == 1 or any(
        _LABEL_PATTERN.fullmatch(text) for k, text in enumerate(cells) if k != image_index
    )


def _find_table(lines: list[Line]) -> tuple[list[Line], int]:
    """Return ``lines`` from the header on, and the index of the image column.

    The header is the line above the first row of labels. File names without an extension require a
    header from ``_IMAGE_COLUMNS``.
    """
    named_table, lines = None, [line for line in lines if not _get_spec_field(line[1])]
    for index, (_, cells) in enumerate(lines):
        if sum(map(bool, cells)) > 1:
            columns = [k for k, text in enumerate(cells) if _is_image_column(text)]
            named_table = (lines[index:], columns[0]) if columns else named_table
        if columns := [k for k, text in enumerate(cells) if is_image_file(Path(text))]:
            if named_table and named_table[1] in columns:
                return named_table
            while index > 1 and _has_labels(lines[index - 1][1], columns[0]):
                index -= 1
            header = get_header(lines[index - 1 : index])
            if sum(map(bool, header)) > 1 and get_cell(header, columns[0]):
                return lines[index - 1 :], columns[0]
            break
    return named_table or ([], 0)
