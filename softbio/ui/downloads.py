"""Download buttons for charts and figures: SVG, PNG, and the data as CSV.

The browser exports a Plotly chart itself, and reads its CSV from ``layout.meta``. The server draws
a heatmap figure, in an action whose state key ``download`` is "NAME.FORMAT".
"""

import base64
import csv
import io
import json
import tempfile
from collections.abc import Iterable, Mapping
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

import gradio as gr
import plotly.graph_objects as go

from softbio.explain.grid import Figure
from softbio.files import to_safe_filename
from softbio.reporting.batch_output import escape_formula

type Rows = Iterable[Mapping[str, Any]]

_MEDIA_TYPES = {"svg": "image/svg+xml", "png": "image/png", "csv": "text/csv"}

_CHART_SCRIPT = (Path(__file__).parent / "downloads.js").read_text("utf-8")


def add_chart(elem_id: str, min_width: int = 0) -> gr.Plot:
    """Add a chart with download buttons. Pass each of its figures through ``attach_rows``."""
    with gr.Column(elem_classes="chart", min_width=min_width):
        plot = gr.Plot(show_label=False, container=False, elem_id=elem_id)
        buttons = _render_buttons({key: f'data-format="{key}"' for key in _MEDIA_TYPES})
        gr.HTML(buttons, js_on_load=_CHART_SCRIPT, apply_default_css=False)
    return plot


def attach_rows(figure: go.Figure, rows: Rows, file_stem: str | None = None) -> go.Figure:
    """Store ``rows`` in ``figure`` as its CSV. ``file_stem`` defaults to the chart's element id."""
    return figure.update_layout(meta={"csv": format_csv(rows), "stem": file_stem})


def format_file_stem(*parts: str) -> str:
    """Join the non-empty ``parts`` to the stem of a download's name.

    >>> format_file_stem("a/b", "", "long hair")
    'a_b-long hair'
    """
    return "-".join(map(to_safe_filename, filter(None, parts)))


def get_file_url(path: Path) -> str:
    return f"gradio_api/file={quote(str(path))}"


def render_file_links(paths_by_label: Mapping[str, Path]) -> str:
    """Render a download link to each file, which must be in Gradio's directory."""
    links = " ".join(
        f'<a class="link" href="{get_file_url(path)}" download="{escape(path.name)}">{label}</a>'
        for label, path in paths_by_label.items()
    )
    return f'<p class="files">Download {links}</p>'


def attach_columns(figure: go.Figure, columns: Mapping[str, Iterable[Any]]) -> go.Figure:
    """Like ``attach_rows``, for ``columns`` of equal length."""
    rows = zip(*columns.values(), strict=True)
    return attach_rows(figure, (dict(zip(columns, row, strict=True)) for row in rows))


def render_figure_buttons(name: str, title: str = "Download") -> str:
    """Render the buttons that request the figure ``name`` from the server."""
    overrides = {key: json.dumps({"download": f"{name}.{key}"}) for key in _MEDIA_TYPES}
    return _render_buttons(
        {key: f'data-overrides="{escape(value)}"' for key, value in overrides.items()}, title
    )


def parse_format(request: object, name: str) -> str | None:
    """Return the file format in ``request``, a ``download`` value, if it is for figure ``name``."""
    return next((key for key in _MEDIA_TYPES if request == f"{name}.{key}"), None)


def create_download(file_name: str, figure: Figure, rows: Rows) -> dict[str, str]:
    """Return an ``Action.file``: ``rows`` if ``file_name`` ends in .csv, or else ``figure``."""
    file_format = file_name.rpartition(".")[2]
    if file_format == "csv":
        content = format_csv(rows).encode()
    else:
        with tempfile.TemporaryDirectory() as directory:
            figure.save(path := Path(directory, f"figure.{file_format}"))
            content = path.read_bytes()
    href = f"data:{_MEDIA_TYPES[file_format]};base64,{base64.b64encode(content).decode()}"
    return {"href": href, "download": file_name}


def format_csv(rows: Rows) -> str:
    r"""Format ``rows`` under a header of all their keys. None and NaN become empty cells.

    >>> format_csv([{"a": 1 / 3}, {"a": float("nan"), "b": "=1"}])
    "a,b\r\n0.333333,\r\n,'=1\r\n"
    """
    rows, buffer = list(rows), io.StringIO()
    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells = ([_format_cell(row.get(column)) for column in columns] for row in rows)
    csv.writer(buffer).writerows([map(escape_formula, columns), *cells])
    return buffer.getvalue()


def _format_cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6g}".replace("nan", "")
    return escape_formula(value)


def _render_buttons(attributes_by_format: Mapping[str, str], title: str = "Download") -> str:
    buttons = " ".join(
        f'<button class="link" {attributes}>{file_format.upper()}</button>'
        for file_format, attributes in attributes_by_format.items()
    )
    return f'<p class="hint downloads">{title} {buttons}</p>'
