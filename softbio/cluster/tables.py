"""Convert output rows to Arrow tables, with the CSV output's columns and values."""

from collections.abc import Iterable, Sequence

import pyarrow as pa

from softbio.inference.batch import Row, escape_file_name
from softbio.inference.model import Model
from softbio.reporting.batch_output import RowLayout

_TEXT_COLUMNS = ("file", "status", "error", "description", "untested", "overlays", "notes")
_INTEGER_COLUMNS = ("person", "x0", "y0", "x1", "y1")


def build_table(rows: Iterable[Row], models: Sequence[Model]) -> pa.Table:
    """Return ``rows`` as a table whose schema depends only on ``models``. Empty cells are null."""
    layout = RowLayout(models)
    cells_per_row = list(map(layout.build_cells, rows))
    columns = {}
    for index, name in enumerate(layout.header):
        cells = (row_cells[index] for row_cells in cells_per_row)
        texts = [None if cell in (None, "") else escape_file_name(str(cell)) for cell in cells]
        columns[name] = pa.array(texts, pa.string()).cast(_get_column_type(name, layout.header))
    return pa.table(columns)


def _get_column_type(name: str, header: Sequence[str]) -> pa.DataType:
    is_class_label = f"{name}.probability" in header
    if name in _TEXT_COLUMNS or name.endswith(".verdict") or is_class_label:
        return pa.string()
    return pa.int64() if name in _INTEGER_COLUMNS else pa.float64()
