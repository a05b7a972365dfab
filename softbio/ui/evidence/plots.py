"""Charts of the shipped models: per-attribute rates, calibration, distance and groups."""

from collections.abc import Mapping
from html import escape

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from softbio.models.report import AgeScores, AttributeScores, Scores, parse_metres
from softbio.reporting.evidence.records import Bin, Histogram
from softbio.ui import theme
from softbio.ui.downloads import attach_columns, attach_rows

_MIN_BIN_COUNT = 10


def plot_prediction_rates(scores: AttributeScores) -> go.Figure:
    """Plot the recall, specificity and precision in ``scores``, stacked with their complements."""
    rows = {
        "Of those who<br>have it": (scores.recall, "found", "missed"),
        "Of those who<br>do not": (scores.specificity, "rightly no", "wrongly yes"),
        "Of its<br>yes answers": (scores.precision, "right", "wrong"),
    }
    defined_rows = {
        label: (rate, captions) for label, (rate, *captions) in rows.items() if rate is not None
    }
    figure = go.Figure()
    for is_error in (0, 1):
        figure.add_bar(
            y=list(defined_rows),
            x=[abs(is_error - rate) for rate, _ in defined_rows.values()],
            text=[
                f"{abs(is_error - rate):.0%} {captions[is_error]}"
                for rate, captions in defined_rows.values()
            ],
            marker_color=theme.get_colour(is_error),
            textfont={"color": ("#fff", "#000")[is_error], "size": 14},
            orientation="h",
            textposition="inside",
            insidetextanchor="middle",
            textangle=0,
            hovertemplate="%{text}<extra></extra>",
            showlegend=False,
        )
    theme.apply_row_style(figure, len(rows), 46, 0).update_xaxes(visible=False, range=[0, 1])
    figure.update_layout(barmode="stack", uniformtext={"minsize": 12, "mode": "hide"})
    rates = scores.model_dump(include={"recall", "specificity", "precision"})
    return attach_rows(figure, [rates])


def plot_reliability(diagrams: dict[str, list[Bin]]) -> go.Figure:
    figure = go.Figure()
    figure.add_scatter(
        x=[0, 1],
        y=[0, 1],
        name="Ideal",
        mode="lines",
        line={"color": theme.TEXT_COLOUR, "dash": "dot"},
    )
    for index, (name, bins) in enumerate(diagrams.items()):
        bins = [bin_ for bin_ in bins if bin_.count >= _MIN_BIN_COUNT]
        figure.add_scatter(
            x=[bin_.predicted for bin_ in bins],
            y=[bin_.observed for bin_ in bins],
            customdata=[bin_.count for bin_ in bins],
            name=escape(name),
            mode="lines+markers",
            line_color=theme.get_colour(1 - index),
            hovertemplate="%{customdata:,} answers near %{x:.0%}: %{y:.0%} true<extra></extra>",
        )
    theme.apply_style(figure, 340, 30).update_xaxes(title="Probability given", tickformat=".0%")
    figure.update_yaxes(title="Share that is true", tickformat=".0%")
    rows = ({"curve": name} | dict(bin_) for name, bins in diagrams.items() for bin_ in bins)
    return attach_rows(figure, rows)


def compute_threshold_rates(histogram: Histogram) -> dict[str, np.ndarray]:
    """Return the rates of ``histogram`` at thresholds of 0%, 1%, ... 99%; NaN where undefined."""
    true_positives, false_positives = (
        np.cumsum(counts[::-1])[::-1] for counts in (histogram.positives, histogram.negatives)
    )
    with np.errstate(invalid="ignore"):
        return {
            "Precision": true_positives / (true_positives + false_positives),
            "Recall": true_positives / true_positives[0],
            "False-positive rate": false_positives / false_positives[0],
        }


def plot_threshold_rates(histogram: Histogram, selected_percent: int) -> go.Figure:
    figure, rates_by_name = go.Figure(), compute_threshold_rates(histogram)
    for index, (name, rates) in enumerate(rates_by_name.items()):
        figure.add_scatter(
            x=np.arange(100) / 100,
            y=rates,
            name=name,
            mode="lines",
            line_color=theme.get_colour(index),
        )
    annotation = {"annotation_text": "default", "annotation_position": "top right"}
    figure.add_vline(
        histogram.threshold, line={"color": theme.TEXT_COLOUR, "dash": "dot"}, **annotation
    )
    figure.add_vline(selected_percent / 100, line={"color": theme.THRESHOLD_COLOUR, "width": 3})
    theme.apply_style(figure, 280, 30).update_xaxes(title="Threshold", tickformat=".0%")
    figure.update_yaxes(tickformat=".0%", range=[-0.02, 1.02])
    return attach_columns(figure, {"threshold": np.arange(100) / 100} | rates_by_name)


def plot_distance_scores(rows: Mapping[str, AgeScores]) -> go.Figure:
    """Plot the gender accuracy and age MAE of ``rows`` by distance, with undegraded at 0 m."""
    metres = list(map(parse_metres, rows))
    series = {
        "Gender is right": ([scores.gender.accuracy for scores in rows.values()], ".0%"),
        "Age is off by, in years": ([scores.mae for scores in rows.values()], ".1f"),
    }
    figure = make_subplots(
        2, 1, shared_xaxes=True, vertical_spacing=0.14, subplot_titles=list(series)
    )
    for row, (values, number_format) in enumerate(series.values(), 1):
        trace = go.Scatter(
            x=metres, y=values, line_color=theme.get_colour(row - 1), showlegend=False
        )
        figure.add_trace(
            trace.update(hovertemplate=f"%{{y:{number_format}}}<extra></extra>"), row, 1
        )
        figure.update_yaxes(tickformat=number_format, nticks=5, row=row)
    theme.apply_style(figure, 320, 24).update_yaxes(range=[0.5, 1], row=1)
    figure.update_yaxes(rangemode="tozero", tickformat=".0f", row=2)
    ticks = np.arange(0, metres[-1] + 1, 5)
    figure.update_xaxes(tickvals=ticks, ticktext=["Sharp", *(f"{tick:g} m" for tick in ticks[1:])])
    columns = {title: values for title, (values, _) in series.items()}
    return attach_columns(figure, {"distance": metres} | columns)


def plot_attribute_groups(groups: Mapping[str, Scores]) -> go.Figure:
    error_rates = [1 - scores.plain_accuracy for scores in groups.values()]
    return plot_bars(list(groups), {"Answers that are wrong": (error_rates, ".1%")}, 40)


def plot_age_groups(groups: Mapping[str, AgeScores]) -> go.Figure:
    panels = {
        "Gender<br>is wrong": (
            [1 - (scores.gender.accuracy or 0) for scores in groups.values()],
            ".0%",
        ),
        "Age is off by,<br>in years": ([scores.mae or 0 for scores in groups.values()], ".1f"),
    }
    return plot_bars(list(groups), panels, 22)


def plot_bars(
    labels: list[str],
    panels: Mapping[str, tuple[list[float], str]],
    row_height: int,
    colour_indices: list[int | None] | None = None,
) -> go.Figure:
    """Plot one bar chart per entry of ``panels``, which maps a title to (values, number format).

    ``colour_indices`` holds each row's palette index, with None for grey. By default, each panel
    has one colour. ``row_height`` is in pixels.
    """
    figure = theme.create_subplot_row(list(panels))
    for column, (values, number_format) in enumerate(panels.values(), 1):
        row_colour_indices = colour_indices or [column - 1] * len(labels)
        trace = go.Bar(
            y=list(map(theme.wrap_label, labels)),
            x=values,
            orientation="h",
            marker_color=[
                theme.TEXT_COLOUR if index is None else theme.get_colour(index)
                for index in row_colour_indices
            ],
            texttemplate=f"%{{x:{number_format}}}",
            textangle=0,
            insidetextfont_color=["#000" if index else "#fff" for index in row_colour_indices],
            constraintext="none",
            showlegend=False,
            hoverinfo="skip",
        )
        figure.add_trace(trace, 1, column)
        figure.update_xaxes(range=[0, max(values)], visible=False, col=column)
    columns = {title.replace("<br>", " "): values for title, (values, _) in panels.items()}
    attach_columns(figure, {"group": labels, **columns})
    return theme.apply_row_style(figure, len(labels), row_height, 42)
