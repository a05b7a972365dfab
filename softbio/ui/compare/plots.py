"""The Compare tab's chart."""

from html import escape

import plotly.graph_objects as go

from softbio.explain.comparison import Comparison
from softbio.inference.display import build_result_rows
from softbio.inference.predictions import Attribute
from softbio.ui import theme
from softbio.ui.downloads import attach_rows

_ROW_HEIGHT = 21
_BAR_WIDTH = 0.36


def plot_probabilities(comparison: Comparison, file_stem: str) -> go.Figure:
    """Plot a bar per attribute and model, with a tick at its threshold, in attribute groups."""
    labels: list[str] = []
    rows: dict[str, int] = {}
    group = None
    for name in comparison.get_default_names():
        if comparison.get_spec(name).group != group:
            group = comparison.get_spec(name).group
            labels.append(f"<b>{escape(group.partition(',')[0].upper(), quote=False)}</b>")
        rows[name] = len(labels)
        labels.append(escape(comparison.format_label(name), quote=False))

    bars, ticks = [], []
    for index, result in enumerate(comparison.results):
        predictions = [result.attributes[name] for name in rows]
        y_positions = [row + (index - 0.5) * _BAR_WIDTH for row in rows.values()]
        bars.append(
            go.Bar(
                name=escape(result.model),
                x=[prediction.probability for prediction in predictions],
                y=y_positions,
                width=_BAR_WIDTH,
                orientation="h",
                marker={"color": theme.get_colour(index), "line_width": 0},
                hovertext=[_format_hover_text(prediction) for prediction in predictions],
                hoverinfo="text",
            )
        )
        ticks.append(
            go.Scatter(
                name="threshold",
                x=[prediction.threshold for prediction in predictions],
                y=y_positions,
                mode="markers",
                marker={
                    "symbol": "line-ns",
                    "size": 6,
                    "line": {"width": 3, "color": theme.THRESHOLD_COLOUR},
                },
                hoverinfo="skip",
            )
        )
    layout = theme.BASE_LAYOUT | {
        "height": _ROW_HEIGHT * len(labels) + 40,
        "margin": {"l": 10, "r": 18, "t": 28, "b": 10},
        "barmode": "overlay",
        "showlegend": False,
        "xaxis": theme.AXIS_STYLE | {"range": [0, 1], "tickformat": ".0%", "side": "top"},
        "yaxis": theme.AXIS_STYLE
        | {
            "range": [len(labels) - 0.4, -0.6],
            "tickvals": list(range(len(labels))),
            "ticktext": [f"{label} " for label in labels],
            "showgrid": False,
        },
    }
    records = (
        row
        for result in comparison.results
        for row in build_result_rows(result)
        if row["attribute"] in rows
    )
    return attach_rows(go.Figure([*bars, *ticks], layout), records, file_stem)


def _format_hover_text(attribute: Attribute) -> str:
    text = escape(f"{attribute.label}: {attribute.summary}", quote=False)
    if attribute.reliability and (accuracy := attribute.reliability.balanced_accuracy) is not None:
        text += f"<br>{accuracy:.0%} balanced accuracy on unseen people"
    return text
