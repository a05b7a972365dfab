"""Assemble an audit's standalone HTML report. Names and cells are escaped."""

from html import escape
from typing import TYPE_CHECKING

import numpy as np

from softbio.audit import html, tables
from softbio.audit.scores import OUTCOMES
from softbio.audit.summary import describe_method
from softbio.imaging.encode import render_image_tag
from softbio.inference.results import AGE
from softbio.progress import show_progress

if TYPE_CHECKING:
    from softbio.audit.results import Audit

# Gallery sizes, per outcome.
_MAX_ERROR_IMAGES = 12
_MAX_CORRECT_IMAGES = 3
# A longer table starts folded.
_MAX_OPEN_ROWS = 20


def render_summary(audit: "Audit") -> str:
    """Render the findings, method, notes and tables of ``audit``."""
    method = "".join(f"<p>{escape(text)}</p>" for text in [*describe_method(audit), *audit.notes])
    blocks = [
        f'<p class="summary">{escape(audit.summary)}</p>',
        f'<h3>Method</h3><div class="hint">{method}</div>',
    ]
    for title, header, rows in tables.iter_tables(audit):
        table = html.render_table(header, rows)
        if len(rows) > _MAX_OPEN_ROWS:
            table = f"<details><summary>{len(rows):,} rows</summary>{table}</details>"
        blocks.append(f"<h3>{escape(title)}</h3>{table}")
    if len(audit.differences):
        table = html.render_table(*tables.format_table("differences", audit.differences))
        blocks.append(f"<details><summary>Every difference</summary>{table}</details>")
    return "".join(blocks)


def render_report(audit: "Audit") -> str:
    """Render ``audit`` as a standalone document without scripts. Its CSP blocks all requests."""
    sections = [("Age", render_ages(audit))] if len(audit.ages) else []
    for column in show_progress(audit.columns, "Writing the report", unit="attribute"):
        view = html.AttributeView(audit, column)
        sections.append((view.label, _render_attribute(view, f"a{len(sections)}")))
    links, body = [], []
    for index, (label, content) in enumerate(sections):
        links.append(f'<a href="#a{index}">{escape(label)}</a>')
        body.append(f'<h2 id="a{index}">{escape(label)}</h2>{content}')
    title = escape(f"Audit of {' and '.join(scores.model.name for scores in audit.scores)}")
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title><style>{html.read_stylesheet()}</style>
<body class="audit audit-file"><h1>{title}</h1>{render_summary(audit)}
<h3>Pictures</h3><nav>{" ".join(links)}</nav>{"".join(body)}</body></html>
"""


def render_ages(audit: "Audit") -> str:
    """Render every age slice, and each model's largest errors with the heatmap of its estimate."""
    if (ages := audit.labels.ages) is None:
        return ""
    table = html.render_table(*tables.format_table("ages", audit.ages))
    blocks = [f"<details><summary>Every age slice</summary>{table}</details>"]
    for scores in audit.scores:
        errors = np.abs(scores.ages[:, 0] - ages)
        rows = np.argsort(-errors, stable=True)[: np.isfinite(errors).sum()][:_MAX_ERROR_IMAGES]
        cards = []
        for row, result in zip(rows, audit.get_results(scores, rows.tolist()), strict=True):
            panels = [html.render_input_panel(audit, row, [result], f"labelled {ages[row]:g}")]
            overlay = render_image_tag(html.draw_thumbnail(result, AGE), AGE) if result else ""
            panels.append(f"<span>{overlay}says {scores.ages[row, 0]:.0f}</span>")
            cards.append(html.render_card(panels, audit.labels.display_names[row]))
        if cards:
            title = escape(f"Age: the largest errors of {scores.model.name}")
            blocks.append(f'<h3>{title}</h3><div class="cases">{"".join(cards)}</div>')
    return "".join(blocks)


def _render_attribute(view: html.AttributeView, anchor: str) -> str:
    cells = [
        (index, outcome)
        for outcome in (*html.ERROR_OUTCOMES, "found", "rightly absent")
        for index in range(len(view.scores))
    ]
    if len(view.scores) > 1:
        cells.append((0, html.DISAGREE))
    blocks = [
        view.render_matrices(anchor=anchor),
        view.render_mean_heatmaps(),
        view.render_slices(),
    ]
    for index, outcome in cells:
        rows = view.select_rows(index, outcome)
        is_correct = outcome in OUTCOMES and outcome not in html.ERROR_OUTCOMES
        gallery_rows = rows[: _MAX_CORRECT_IMAGES if is_correct else _MAX_ERROR_IMAGES]
        blocks.append(
            f'<h3 id="{anchor}-{index}-{outcome.replace(" ", "-")}">'
            f"{escape(view.format_title(index, outcome))} "
            f"({len(gallery_rows)} of {len(rows):,})</h3>"
            f"{view.render_gallery(gallery_rows.tolist())}"
        )
    return "".join(blocks)
