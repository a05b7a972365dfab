"""The HTML of the Compare tab. Every name that comes from a model or a client is escaped."""

import json
from collections import Counter
from collections.abc import Sequence
from html import escape
from typing import Any

from softbio.explain.checks import describe_misplaced_peak
from softbio.explain.comparison import Comparison
from softbio.explain.difference import describe_difference
from softbio.imaging.encode import render_image_tag
from softbio.inference.description import MIN_CONFIDENT_PROBABILITY
from softbio.inference.model import Model
from softbio.inference.overlay import draw_overlay
from softbio.inference.predictions import format_probability
from softbio.ui.compare.measurements import Measurements
from softbio.ui.compare.titles import create_titles, format_architecture
from softbio.ui.compare.view import CompareView
from softbio.ui.markup import (
    NETWORK_CLASSES,
    NO_DESCRIPTION_TEXT,
    THUMBNAIL_SIZE,
    render_model_legend,
    render_prediction,
)
from softbio.ui.registry import ModelRegistry

#: The model that one click compares with the first, if the registry has it.
SWAP_MODEL = "people-siglip2"

_CROWD_THRESHOLD = 12
# A person's number label, as fractions of the scene's width at its narrowest.
_LABEL_WIDTH = 0.09
_LABEL_HEIGHT = 0.06
_HIDDEN_REASON_MESSAGES: dict[Any, str] = {
    "out of view": "Part of this person is out of view, so {} attributes are left out.",
    "no colour": "The picture is grey or very dark, so no colour is named.",
}


def render_person_buttons(view: CompareView) -> str:
    """Render a button per person, for mobile viewports and crowds, where boxes are too small."""
    if len(view.people) < 2:
        return ""
    buttons = "".join(
        f'<button data-pick="{index}" aria-pressed="{str(index == view.person_index).lower()}" '
        f'title="Show number {index + 1}">{index + 1}</button>'
        for index in range(len(view.subjects))
    )
    return f'<div class="people{_get_crowd_class(view)}">{buttons}</div>'


def render_description(view: CompareView, comparison: Comparison) -> str:
    """Render the selected person's heading: the attributes that both models are confident of."""
    person_label = f"<span>Person {view.person_index + 1}</span>" if len(view.subjects) > 1 else ""
    if text := comparison.describe_subject():
        return f'<p class="description">{person_label}{escape(text)}</p>'
    return f'<p class="description none">{person_label}{NO_DESCRIPTION_TEXT}</p>'


def render_scene(view: CompareView) -> str:
    """Render the image preview, with a numbered button over each person."""
    if view.subjects and view.subject.score is None and not view.options.box:
        return '<p class="hint">The picture is taken as a crop of one person.</p>'
    (width, height), labelled_indices = view.image_size, _select_labelled_indices(view)
    buttons = "".join(
        f'<button data-pick="{index}" aria-label="Person {index + 1}" '
        f'aria-pressed="{str(index == view.person_index).lower()}" '
        f'style="left:{box.x0 / width:.2%};top:{box.y0 / height:.2%};'
        f'width:{box.width / width:.2%};height:{box.height / height:.2%}">'
        f"<span{'' if index in labelled_indices else ' data-overlaps'}>{index + 1}</span></button>"
        for index, box in enumerate(subject.box for subject in view.subjects)
    )
    person_count = len(view.subjects)
    title = {0: "Nobody found", 1: "One person found"}.get(
        person_count, f"{person_count} people found. Pick one"
    )
    return (
        f'<h3>{title}</h3><div class="scene{_get_crowd_class(view)}" '
        f'style="max-width:{420 * width / height:.0f}px">'
        f"{render_image_tag(view.preview, 'The photo')}{buttons}</div>"
    )


def render_findings(measurements: Measurements, selected_name: str, only_differences: bool) -> str:
    """Render a chip per detected attribute or, with ``only_differences``, per differing one."""
    comparison, differing_names = measurements.comparison, measurements.list_differing_names()
    only_differences = only_differences and bool(differing_names)
    chips = []
    for name in differing_names if only_differences else _list_reliable_findings(comparison):
        is_uncertain = any(
            prediction.verdict != "yes" for prediction in comparison.get_predictions(name)
        )
        css_class, suffix = ("chip doubt", "?") if is_uncertain else ("chip", "")
        chips.append(
            f'<button class="{css_class}" data-pick="{escape(name)}" '
            f'aria-pressed="{str(name == selected_name).lower()}">'
            f"{_render_label(comparison, name)}{suffix}</button>"
        )
    hidden_counts = Counter(comparison.get_predictions(name)[0].hidden for name in comparison.names)
    notes = [
        text.format(hidden_counts[reason])
        for reason, text in _HIDDEN_REASON_MESSAGES.items()
        if hidden_counts[reason]
    ]
    notes += [
        escape(f"{result.get_label(name)}, by {result.model}: {result.format_prediction(name)}.")
        for result in {result.model: result for result in comparison.results}.values()
        for name in result.regression
    ]
    chips_html = "".join(chips) or '<p class="hint">No reliable finding.</p>'
    notes_html = f'<p class="hint">{" ".join(notes)}</p>' if notes else ""
    toggle = _render_difference_toggle(measurements, only_differences)
    return f'<div class="chips">{toggle}{chips_html}</div>{notes_html}'


def render_sentence(measurements: Measurements, name: str) -> str:
    """Render the sentence on how the two models differ on ``name``, or its placeholder."""
    if measurements.differences is None:
        return '<p class="sentence placeholder">Measuring how the two networks differ here…</p>'
    roles = [title.role for title in create_titles(measurements.models)]
    text = describe_difference(measurements.differences[name], roles)
    return f'<p class="sentence">{escape(text)}</p>'


def render_swap_button(registry: ModelRegistry, model_names: Sequence[str]) -> str:
    """Render a button that toggles the second body model between ``SWAP_MODEL`` and the default.

    It is empty unless the target is available, and compatible with the first of ``model_names``.
    """
    first, second = model_names
    verb, target = "Swap in", SWAP_MODEL
    if second == SWAP_MODEL:
        verb, target = "Back to", str(registry.get_default_pair("body")[1])
    if (
        target not in registry.list_names(registry.configs[first].subject)
        or target in model_names
        or registry.select_compatible_model(first, target) != target
    ):
        return ""
    overrides = escape(json.dumps({"body_second": target}))
    label = escape(f"{verb} {format_architecture(target, registry.configs[target])}")
    return f'<button class="link" data-overrides="{overrides}">{label}</button>'


def _list_reliable_findings(comparison: Comparison) -> list[str]:
    """Return the detected attributes. Near-chance ones need a confident prediction."""
    return [
        name
        for name in comparison.list_detected()
        if not comparison.is_near_chance(name)
        or min(prediction.probability for prediction in comparison.get_predictions(name))
        >= MIN_CONFIDENT_PROBABILITY
    ]


def _render_difference_toggle(measurements: Measurements, is_pressed: bool) -> str:
    if not (names := measurements.list_differing_names()):
        text = "Comparing…" if measurements.differences is None else "No clear difference"
        return f'<button class="chip toggle" disabled>{text}</button>'
    overrides: dict[str, object] = {"only_differences": not is_pressed}
    if not is_pressed:
        overrides["attribute"] = names[0]
    return (
        f'<button class="chip toggle" aria-pressed="{str(is_pressed).lower()}" '
        f'data-overrides="{escape(json.dumps(overrides))}">They disagree on {len(names)}</button>'
    )


def render_chart_title(comparison: Comparison) -> str:
    return (
        f'<h2>Every attribute</h2><p class="hint">{render_model_legend(comparison.results)}<br>'
        "A bar that passes its pink threshold is a finding. "
        "† means near chance on unseen people.</p>"
    )


def render_details(comparison: Comparison, models: Sequence[Model]) -> str:
    """Render the disagreements, the misplaced heatmap peaks and the detected attributes."""
    rows = "".join(
        f"<tr>{_render_row_header(comparison, name)}"
        + "".join(
            f"<td>{render_prediction(prediction, show_direction=True)}</td>"
            for prediction in comparison.get_predictions(name)
        )
        + "</tr>"
        for name in comparison.list_disagreements()
    )
    header = "".join(f"<th>{escape(result.model)}</th>" for result in comparison.results)
    table = f"<table><tr><td></td>{header}</tr>{rows}</table>"
    agreement_hint = '<p class="hint">Nowhere: they fall on the same side of every threshold.</p>'
    gallery_cards = "".join(
        f'<button class="card" data-pick="{escape(name)}">'
        f"<b>{_render_label(comparison, name)}</b><span>"
        + "".join(
            f"<span>{render_image_tag(draw_overlay(result, name, THUMBNAIL_SIZE), result.model)}"
            f'<span class="key {css_class}">'
            f"{escape(format_probability(result.attributes[name].probability))}</span></span>"
            for result, css_class in zip(comparison.results, NETWORK_CLASSES, strict=True)
        )
        + "</span></button>"
        for name in comparison.list_detected()
    )
    misplaced_rows = "".join(
        f"<tr>{_render_row_header(comparison, name)}"
        f'<td><span class="key {css_class}">{escape(result.model)}</span> '
        f"peaks {peak_location}</td></tr>"
        for name in comparison.list_detected()
        for model, result, css_class in zip(
            models, comparison.results, NETWORK_CLASSES, strict=True
        )
        if (peak_location := describe_misplaced_peak(model, result, name))
    )
    misplaced_section = ""
    if misplaced_rows:
        misplaced_section = (
            f"<h2>Found, with the heat in an odd place</h2><table>{misplaced_rows}</table>"
        )
    return (
        f'<div class="scrolls"><h2>Where only one says yes</h2>{table if rows else agreement_hint}'
        f"{misplaced_section}"
        f'<h2>Every finding</h2><div class="gallery">{gallery_cards}</div></div>'
    )


def _select_labelled_indices(view: CompareView) -> list[int]:
    """Return the people whose number labels do not overlap, starting from the selected one."""
    boxes, width = [subject.box for subject in view.subjects], view.image_size[0]
    indices: list[int] = []
    for index in sorted(range(len(boxes)), key=lambda index: index != view.person_index):
        if all(
            abs(boxes[index].x0 - boxes[other].x0) >= _LABEL_WIDTH * width
            or abs(boxes[index].y0 - boxes[other].y0) >= _LABEL_HEIGHT * width
            for other in indices
        ):
            indices.append(index)
    return indices


def _get_crowd_class(view: CompareView) -> str:
    return " crowd" if len(view.people) > _CROWD_THRESHOLD else ""


def _render_row_header(comparison: Comparison, name: str) -> str:
    return f'<th><button data-pick="{escape(name)}">{_render_label(comparison, name)}</button></th>'


def _render_label(comparison: Comparison, name: str) -> str:
    return escape(comparison.format_label(name))
