"""The HTML and the charts of the Video tab."""

import json
from collections.abc import Sequence
from html import escape
from pathlib import Path

import numpy as np
import plotly.graph_objects as go

from softbio.explain.comparison import Comparison
from softbio.imaging.encode import render_image_tag
from softbio.imaging.preprocess import resize_to_fit
from softbio.imaging.read import Pixels
from softbio.inference.model import Model
from softbio.inference.tracks import Track
from softbio.ui import theme
from softbio.ui.compare.titles import create_titles
from softbio.ui.downloads import attach_rows, format_file_stem, get_file_url, render_file_links
from softbio.ui.markup import NETWORK_CLASSES, NO_DESCRIPTION_TEXT, render_prediction
from softbio.ui.video.job import TrackedClip

_THUMBNAIL_SIZE = 64


def render_source(result: TrackedClip) -> str:
    """Render the clip's player. ``player.js`` moves a button with each track's ``data-boxes``."""
    buttons = ""
    for index, track in enumerate(result.tracks.tracks):
        rows = np.column_stack([track.times, 100 * track.boxes / np.tile(result.frame_size, 2)])
        buttons += (
            f'<button hidden data-boxes="{json.dumps(rows.round(2).tolist())}" '
            f'aria-label="Person {index + 1} in the clip"><span>{index + 1}</span></button>'
        )
    width, height = result.frame_size
    return (
        f'<h2 class="source">{escape(result.clip.path.name)}</h2>'
        f'<div class="scene clip-scene" style="max-width:{440 * width / height:.0f}px">'
        f'<video src="{get_file_url(result.preview_path)}" controls muted playsinline '
        f'controlslist="nofullscreen" aria-label="The clip"></video>{buttons}</div>'
        '<p class="hint">Click a person, or a point in the chart below, to go there.</p>'
    )


def render_annotated_player(path: Path) -> str:
    return (
        f'<video src="{get_file_url(path)}" controls autoplay muted loop playsinline '
        f'aria-label="The clip with its heatmaps"></video>{render_file_links({"the clip": path})}'
    )


def render_track_table(
    result: TrackedClip, pair: Sequence[Model], selected_index: int, name: str
) -> str:
    """Render a row per track: its description, and each model's pooled prediction for ``name``."""
    rows = ""
    for index, track in enumerate(result.tracks.tracks):
        cells = "".join(
            f"<td>{render_prediction(track.results[model.name].attributes[name])}</td>"
            for model in pair
        )
        rows += (
            f'<tr data-pick="{index}"><th>'
            f'<button aria-pressed="{str(index == selected_index).lower()}">'
            f"{render_image_tag(_make_thumbnail(track), '')}<span><b>Person {index + 1}</b> "
            f"{track.start:.0f}-{track.end:.0f} s<small>{escape(track.description)}</small></span>"
            f"</button></th>{cells}</tr>"
        )
    label = escape(pair[0].config.specs[name].label)
    header = "".join(
        f'<th>{label}<br><span class="key {css_class}">{escape(title.role)}</span></th>'
        for title, css_class in zip(create_titles(pair), NETWORK_CLASSES, strict=True)
    )
    count = len(result.tracks)
    return (
        f'<h2 class="source">{"One person" if count == 1 else f"{count} people"} followed</h2>'
        f'<div class="tracks"><table><tr><th>Over the whole clip</th>{header}</tr>{rows}</table>'
        f"</div>{render_file_links(result.downloads)}"
    )


def _make_thumbnail(track: Track) -> Pixels:
    return resize_to_fit(next(iter(track.results.values())).crop, _THUMBNAIL_SIZE)


def render_pooled_predictions(
    person_number: int, track: Track, comparison: Comparison, name: str
) -> str:
    """Render the description of ``track`` and each model's pooled prediction for ``name``."""
    predictions = " ".join(
        f'<span class="key {css_class}">{escape(result.model)}</span> '
        f"{render_prediction(result.attributes[name])}"
        for result, css_class in zip(comparison.results, NETWORK_CLASSES, strict=True)
    )
    description = comparison.describe_subject() or NO_DESCRIPTION_TEXT
    return (
        f'<p class="description"><span>Person {person_number}</span>{escape(description)}</p>'
        f'<p class="pooled"><b>{escape(comparison.format_label(name))}</b>, pooled from '
        f"{track.start:.1f} to {track.end:.1f} s: {predictions}</p>"
    )


def plot_timeline(
    track: Track, comparison: Comparison, name: str, timestamp: float, file_stem: str
) -> go.Figure:
    figure, rows = go.Figure(), []
    for index, result in enumerate(comparison.results):
        timeline = track.timelines[result.model]
        figure.add_scatter(
            x=timeline.times,
            y=timeline.probabilities(name).tolist(),
            name=escape(result.model),
            mode="lines+markers",
            line_color=theme.get_colour(index),
            hovertemplate="%{x:.1f} s: %{y:.0%}<extra></extra>",
        )
        line = {"color": theme.get_colour(index, 0.6), "dash": "dash", "width": 1}
        if result.attributes[name].visible:
            figure.add_hline(result.attributes[name].probability, line=line)
        rows += [
            {"model": result.model, "attribute": name, "seconds": time, "probability": probability}
            for time, probability in zip(timeline.times, timeline.probabilities(name), strict=True)
        ]
    figure.add_vline(timestamp, line={"color": theme.TEXT_COLOUR, "width": 1})
    theme.apply_style(figure, 220, 30).update_xaxes(
        ticksuffix=" s", title="Each frame; dashed, pooled"
    )
    figure.update_yaxes(range=[-0.05, 1.05], tickformat=".0%")
    return attach_rows(figure, rows, f"{file_stem}-{format_file_stem(name)}")


def plot_age_by_face_height(track: Track, model: str, file_stem: str) -> go.Figure:
    """Plot the per-frame ages that ``model`` predicts for ``track`` against face height."""
    face_heights, years, low, high, _ = np.array(track.timelines[model].ages).T
    figure = go.Figure()
    figure.add_scatter(
        x=face_heights.tolist(),
        y=years.tolist(),
        error_y={
            "array": (high - years).tolist(),
            "arrayminus": (years - low).tolist(),
            "thickness": 1,
        },
        mode="markers",
        marker_color=theme.get_colour(0),
        hovertemplate="%{x} px: %{y:.0f} years<extra></extra>",
    )
    theme.apply_style(figure, 260).update_xaxes(title="The face's height", ticksuffix=" px")
    figure.update_yaxes(title="Years, with the 90% interval")
    columns = "face_height", "years", "low", "high", "distance_m"
    rows = (dict(zip(columns, row, strict=True)) for row in track.timelines[model].ages)
    return attach_rows(figure, rows, f"{file_stem}-age")


def render_age_summary(track: Track, model: str | None) -> str:
    if not model or not (result := track.results.get(model)) or not result.age:
        reason = track.missing_face_reason.capitalize()
        return f'<h2>Age</h2><p class="hint">{reason} in these frames.</p>'
    return (
        f'<h2>Age: {result.age.summary}</h2><p class="hint">Pooled over '
        f"{len(track.timelines[model].ages)} sightings of the face, the clearest counting most. "
        "As a face comes nearer, its interval should narrow.</p>"
    )
