"""Render results as notebook HTML and as data frames."""

from collections.abc import Iterable
from html import escape
from typing import TYPE_CHECKING, Any

from softbio.imaging.encode import render_image_tag
from softbio.inference.overlay import draw_overlay, resize_crop

if TYPE_CHECKING:
    import pandas as pd

    from softbio.inference.results import Result, Subject

_PANEL_SIZE = 160
_MAX_HEATMAPS = 8
_MAX_SUBJECTS = 12


def render_result(result: "Result") -> str:
    """Render the crop of ``result`` and the heatmaps of its most probable positives as HTML."""

    def get_probability(name: str) -> float:
        return result.attributes[name].probability if name in result.attributes else 1

    def render_panel(pixels: Any, title: str, text: str) -> str:
        image_tag = render_image_tag(pixels, title)
        return (
            f'<div style="width:{_PANEL_SIZE}px;font-size:12px">{image_tag}<br>'
            f"<b>{escape(title)}</b><br>{escape(text)}</div>"
        )

    names = sorted(result.list_positive_names(), key=get_probability, reverse=True)[:_MAX_HEATMAPS]
    panels = [
        render_panel(resize_crop(result, _PANEL_SIZE), "Picture", "" if names else "No finding")
    ]
    panels += [
        render_panel(
            draw_overlay(result, name, _PANEL_SIZE),
            result.get_label(name),
            result.format_prediction(name),
        )
        for name in names
    ]
    return (
        f"<p><b>{escape(result.model)}</b> {escape(result.description)}</p>"
        f'<div style="display:flex;flex-wrap:wrap;gap:8px">{"".join(panels)}</div>'
    )


def render_subject(subject: "Subject", title: str = "Person") -> str:
    heading = escape(f"{title} at {tuple(subject.box)}: {subject.description}".rstrip(": "))
    return f"<h4>{heading}</h4>" + "".join(map(render_result, subject.results.values()))


def render_subjects(subjects: list["Subject"]) -> str:
    numbered_subjects = enumerate(subjects[:_MAX_SUBJECTS], 1)
    notes = [*subjects[0].notes] if subjects else ["Nobody was found."]
    if len(subjects) > _MAX_SUBJECTS:
        notes.append(f"The first {_MAX_SUBJECTS} of {len(subjects)} people are shown.")
    return "".join(f"<p>{escape(note)}</p>" for note in notes) + "".join(
        render_subject(subject, f"Person {number}") for number, subject in numbered_subjects
    )


def build_result_rows(result: "Result") -> list[dict[str, Any]]:
    return [
        {"model": result.model, "attribute": name, **attribute.to_dict()}
        for name, attribute in result.attributes.items()
    ] + [
        {"model": result.model, "attribute": name, "label": result.get_label(name), "value": value}
        for name, value in result.regression.items()
    ]


def create_data_frame(rows: Iterable[dict[str, Any]]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame(list(rows))
