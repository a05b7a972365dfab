"""The style of all Plotly charts, with colours that are legible in light and dark mode."""

from html import escape
from textwrap import wrap

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from softbio.imaging.overlay import NETWORK_COLOURS

TEXT_COLOUR = "#778399"
GRID_COLOUR = "rgba(128,128,128,0.18)"
TRANSPARENT = "rgba(0,0,0,0)"
THRESHOLD_COLOUR = "#cc79a7"

_LABEL_WIDTH = 16
# Okabe and Ito's palette.
_COLOURS = (*NETWORK_COLOURS, (0, 158, 115), (204, 121, 167), (86, 180, 233), (213, 94, 0))

BASE_LAYOUT = {
    "template": "none",
    "paper_bgcolor": TRANSPARENT,
    "plot_bgcolor": TRANSPARENT,
    "font": {"color": TEXT_COLOUR, "family": "system-ui, sans-serif", "size": 12},
    "hovermode": "closest",
}
AXIS_STYLE = {"fixedrange": True, "zeroline": False, "automargin": True, "gridcolor": GRID_COLOUR}


def get_colour(index: int, opacity: float = 1) -> str:
    return "rgba({},{},{},{})".format(*_COLOURS[index % len(_COLOURS)], opacity)


def apply_style(figure: go.Figure, height: int, top_margin: int = 10) -> go.Figure:
    legend = {"orientation": "h", "x": 0, "y": 1, "yref": "container", "yanchor": "top"}
    margin = {"l": 10, "r": 14, "t": top_margin, "b": 10}
    figure.update_layout(BASE_LAYOUT, height=height, margin=margin, legend=legend)
    return figure.update_xaxes(AXIS_STYLE).update_yaxes(AXIS_STYLE).update_annotations(font_size=13)


def draw_untrained_range(figure: go.Figure, start: float, end: float) -> None:
    if start < end:
        figure.add_vrect(start, end, fillcolor=GRID_COLOUR, line_width=0, layer="below")
        label = "Beyond the trained range"
        figure.add_annotation(
            text=label, x=(start + end) / 2, y=1, yref="y domain", yanchor="top", showarrow=False
        )


def create_subplot_row(titles: list[str]) -> go.Figure:
    return make_subplots(
        1, max(1, len(titles)), shared_yaxes=True, subplot_titles=titles, horizontal_spacing=0.06
    )


def apply_row_style(
    figure: go.Figure, row_count: int, row_height: int, top_margin: int
) -> go.Figure:
    apply_style(figure, row_count * row_height + top_margin + 38, top_margin)
    return figure.update_yaxes(autorange="reversed", showgrid=False, ticksuffix=" ")


def wrap_label(label: str) -> str:
    """Escape and wrap ``label``, so that the chart still fits a mobile viewport."""
    return " <br>".join(map(escape, wrap(label, _LABEL_WIDTH)))
