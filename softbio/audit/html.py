"""Render an audit as HTML for reports, notebooks and the app. Names and cells are escaped."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from html import escape
from importlib.resources import files
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from softbio.audit.scores import OUTCOMES, ModelScores
from softbio.audit.statistics import METRICS
from softbio.audit.tables import format_heading, format_interval, format_table
from softbio.errors import PictureError
from softbio.imaging.boxes import Box, with_margin
from softbio.imaging.encode import render_image_tag
from softbio.imaging.preprocess import resize_to_fit
from softbio.imaging.read import MIN_SIDE, Pixels, read_image_size
from softbio.inference.overlay import draw_overlay, resize_crop
from softbio.inference.predictions import format_probability
from softbio.inference.results import Result

if TYPE_CHECKING:
    from softbio.audit.results import Audit

DISAGREE = "disagree"
ERROR_OUTCOMES = ("missed", "false alarm")

_THUMBNAIL_SIZE = 150
_MODEL_CSS_CLASSES = ("first", "second")


def read_stylesheet() -> str:
    return (files("softbio.audit") / "audit.css").read_text("utf-8")


@dataclass(frozen=True)
class AttributeView:
    """One label ``column`` of an audit, at ``threshold`` or, if None, at each model's default."""

    audit: "Audit"
    column: str
    threshold: float | None = None

    @property
    def scores(self) -> list[ModelScores]:
        return [scores for scores in self.audit.scores if self.column in scores.attributes]

    @property
    def label(self) -> str:
        return self.scores[0].get_label(self.column)

    def select_rows(self, index: int, outcome: str) -> np.ndarray:
        if outcome == DISAGREE:
            return self.audit.find_disagreements(self.column, self.threshold)
        return self.audit.select_outcome_rows(
            self.scores[index], self.column, outcome, self.threshold
        )

    def render_matrices(
        self, selected_cell: tuple[int, str] | None = None, anchor: str = ""
    ) -> str:
        """Render each model's confusion matrix, with ``selected_cell`` marked as pressed.

        Cells are links if ``anchor`` is set, and buttons otherwise.
        """

        def render_cell(index: int, outcome: str, text: str) -> str:
            key = f"{index}-{outcome.replace(' ', '-')}"
            css_class = (
                "wrong" if outcome in ERROR_OUTCOMES else "right" if outcome in OUTCOMES else "both"
            )
            content = f"<b>{len(self.select_rows(index, outcome)):,}</b> {text}"
            if anchor:
                return f'<a class="cell {css_class}" href="#{anchor}-{key}">{content}</a>'
            html_attributes = (
                f'data-pick="{key}" aria-pressed="{str((index, outcome) == selected_cell).lower()}"'
            )
            return f'<button class="cell {css_class}" {html_attributes}>{content}</button>'

        cards = []
        for index, scores in enumerate(self.scores):
            cases = self.audit.get_cases(scores, self.column, self.threshold)[1]
            true_positives, false_negatives, false_positives, true_negatives = (
                render_cell(index, outcome, outcome) for outcome in OUTCOMES
            )
            metrics_html = "".join(
                f"<span>{format_heading(name)} "
                f"<b>{format_interval(*METRICS[name](cases))}</b></span>"
                for name in ("precision", "recall", "auc", "ece")
            )
            cards.append(
                f'<div class="matrix">{_render_model_key(index, scores)}'
                '<span class="hint"> threshold '
                f'{escape(format_probability(cases.threshold))}</span><div class="cells"><i></i>'
                f"<i>Says yes</i><i>Says no</i><i>Labelled yes</i>{true_positives}{false_negatives}"
                f"<i>Labelled no</i>{false_positives}{true_negatives}</div>"
                f'<p class="hint figures">{metrics_html}</p></div>'
            )
        disagreement_cell = ""
        if len(cards) > 1:
            disagreement_cell = render_cell(0, DISAGREE, "on which the networks disagree")
        return f'<div class="matrices">{"".join(cards)}</div>{disagreement_cell}'

    def format_title(self, index: int, outcome: str) -> str:
        if outcome == DISAGREE:
            return f"{self.label}: where the networks disagree, the widest gap first"
        return (
            f"{self.label}: {outcome} by {self.scores[index].model.name}, the most confident first"
        )

    def render_gallery(
        self, rows: Sequence[int], render_action: Callable[[int, bool], str] | None = None
    ) -> str:
        """Render the image of each of ``rows`` with every model's heatmap for its prediction.

        With ``render_action``, a function of a row and its label, each card is a button and has
        that HTML below it.
        """
        labels, cards = self.audit.labels, []
        results = [self.audit.get_results(scores, rows) for scores in self.scores]
        for row, *row_results in zip(rows, *results, strict=True):
            label = labels.dataset.labels[row, self.audit.columns.index(self.column)]
            caption = f"labelled {'yes' if label else 'no'}"
            panels = [render_input_panel(self.audit, row, row_results, caption)]
            for index, (scores, result) in enumerate(zip(self.scores, row_results, strict=True)):
                if np.isnan(probability := scores.get_probabilities(self.column)[row]):
                    continue
                is_positive = probability >= scores.get_threshold(self.column, self.threshold)
                image = ""
                if result:
                    heatmaps = result.heatmaps if is_positive else result.heatmaps.against
                    overlay = draw_thumbnail(
                        replace(result, heatmaps=heatmaps), scores.attributes[self.column]
                    )
                    direction = "for" if is_positive else "against"
                    image = render_image_tag(overlay, f"Evidence {direction}, {scores.model.name}")
                panels.append(
                    f'<span>{image}<span class="key {_MODEL_CSS_CLASSES[index % 2]}">'
                    f"{'yes' if is_positive else 'no'}, "
                    f"{escape(format_probability(probability))}</span></span>"
                )
            tag = f'button data-pick="{row}" title="Open in Compare"' if render_action else "div"
            card = render_card(panels, labels.display_names[row], tag)
            if render_action:
                card = f'<div class="actionable">{card}{render_action(row, bool(label))}</div>'
            cards.append(card)
        return (
            f'<div class="cases">{"".join(cards)}</div>' if cards else '<p class="hint">None.</p>'
        )

    def render_mean_heatmaps(self) -> str:
        blocks = []
        for index, scores in enumerate(self.scores):
            if not scores.method:
                continue
            panels = ""
            for outcome in ("found", "false alarm", "rightly absent", "missed"):
                heatmap = self.audit.draw_mean_heatmap(scores, self.column, outcome, self.threshold)
                image_count = len(self.select_rows(index, outcome))
                panels += (
                    f"<span>{render_image_tag(heatmap, outcome)}"
                    f"<b>{outcome.capitalize()}</b>{format_image_count(image_count)}</span>"
                )
            blocks.append(
                f'<div>{_render_model_key(index, scores)}<div class="means">{panels}</div></div>'
            )
        if not blocks:
            return ""
        return (
            '<h3>Where it looks on average</h3><p class="hint">The mean evidence for each answer, '
            "right beside wrong. Heat that sits away from the thing, in the same place every time, "
            f'is a shortcut.</p><div class="matrices">{"".join(blocks)}</div>'
        )

    def render_slices(self) -> str:
        table = pd.DataFrame(
            row
            for scores in self.scores
            for row in self.audit.compute_slices(scores, self.column, self.threshold)
        )
        if table.empty:
            return ""
        worse = table[table.verdict == "worse"].sort_values("balanced_accuracy", kind="stable")
        ranked_table = render_table(*format_table("slices", worse)) if len(worse) else ""
        text = "These slices are" if len(worse) else "No slice is"
        return (
            f'<h3>Where it fails</h3><p class="hint">{text} worse than the other pictures by more '
            f"than chance explains. Balanced accuracy is 50 for guessing.</p>{ranked_table}"
            "<details><summary>Every slice</summary>"
            f"{render_table(*format_table('slices', table))}</details>"
        )


def render_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head = "".join(f"<th>{escape(cell)}</th>" for cell in header)
    body = "".join(
        f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>" for row in rows
    )
    return f'<div class="wide"><table><tr>{head}</tr>{body}</table></div>'


def render_card(panels: Iterable[str], file_name: str, tag: str = "div") -> str:
    content = f"<span>{''.join(panels)}</span><small>{escape(file_name)}</small>"
    return f'<{tag} class="case">{content}</{tag.split()[0]}>'


def render_input_panel(
    audit: "Audit", row: int, results: Iterable[Result | None], caption: str
) -> str:
    """Render the crop of the first of ``results``, or else the labelled image or box."""
    labels, result = audit.labels, next(filter(None, results), None)
    if result and not (result.of_face and _is_tight_face_crop(audit, row)):
        image = resize_crop(result, _THUMBNAIL_SIZE)
    else:
        try:
            image = labels.dataset.read_image(row)
        except PictureError:
            return f"<span>No picture, {caption}</span>"
        if np.isfinite(box := labels.boxes[row]).all():
            height, width = image.shape[:2]
            region = with_margin(Box.clip(box, width, height), width, height, MIN_SIDE)
            image = region.crop_image(image)
        image = resize_to_fit(audit.prepare_for_display(image), _THUMBNAIL_SIZE)
    return f"<span>{render_image_tag(image, labels.display_names[row])}{caption}</span>"


def _is_tight_face_crop(audit: "Audit", row: int) -> bool:
    """Return whether the face fills the image of ``row``, so that alignment has to pad it."""
    size = read_image_size(audit.labels.dataset.paths[row])
    heights = [scores.measures[row, 0] for scores in audit.scores if scores.model.config.face_frame]
    return bool(size and any(height > size[1] / 2 for height in heights))


def draw_thumbnail(result: Result, name: str) -> Pixels:
    return draw_overlay(result, name, _THUMBNAIL_SIZE, opacity=1)


def format_image_count(count: int) -> str:
    return f"{count:,} picture{'' if count == 1 else 's'}"


def _render_model_key(index: int, scores: ModelScores) -> str:
    return f'<b class="key {_MODEL_CSS_CLASSES[index % 2]}">{escape(scores.model.name)}</b>'
