"""Render blocks of the Jinja files in ``templates/``, which hold the evidence's wording.

A block is Markdown in which a blank line ends a paragraph. The first paragraph of a section is its
title, and that of a conclusion its question. In a section, ``table(caption, *header)`` starts a
table and ``row(*cells)`` extends it; an iterable argument is one cell per item.
"""

import re
from collections.abc import Iterable
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from softbio.models.report import format_metres
from softbio.reporting.evidence import papers, section
from softbio.reporting.evidence.metrics import FRACTION
from softbio.reporting.evidence.section import Conclusion, Section
from softbio.reporting.markdown import format_markdown_table, format_percent, format_years

_ENVIRONMENT = Environment(
    loader=PackageLoader(__package__), undefined=StrictUndefined, trim_blocks=True
)
_ENVIRONMENT.globals["papers"] = papers
_ENVIRONMENT.filters |= {
    "backbone": section.get_backbone_name,
    "code": "`{}`".format,
    "count": "{:,}".format,
    "estimate": section.format_estimate,
    "metres": format_metres,
    "names": section.join_names,
    "overrides": lambda overrides: " ".join(f"`{override}`" for override in overrides),
    "percent": format_percent,
    "percents": lambda fractions: " / ".join(map(format_percent, fractions)),
    "pluck": lambda mappings, key: [mapping[key] for mapping in mappings],
    "points": lambda difference: FRACTION.format_value(difference, "+"),
    "range": section.format_range,
    "spec": format,
    "years": format_years,
}


def render_paragraphs(block: str, /, **context: Any) -> list[str]:
    """Render ``block``, named ``TEMPLATE.BLOCK``, and return each paragraph as one line."""
    template_name, block_name = block.split(".")
    template = _ENVIRONMENT.get_template(f"{template_name}.md.jinja")
    text = "".join(template.blocks[block_name](template.new_context(context)))
    return [" ".join(words) for part in re.split(r"\n\s*\n", text) if (words := part.split())]


def render_conclusion(
    block: str, sections: Iterable[Section | None], /, **context: Any
) -> Conclusion:
    """Render the question and sentence in ``block``. Items of ``sections`` may be None."""
    question, *sentence = render_paragraphs(block, **context)
    return Conclusion(question, " ".join(sentence), list(filter(None, sections)))


def render_section(block: str, /, **context: Any) -> Section:
    """Render the title, paragraphs and tables in ``block``."""
    tables: list[tuple[str, list[list[str]], str]] = []

    def add_table(caption: str, *header: Any, rows: Any = (), note: str = "") -> str:
        tables.append((caption, list(rows), note))
        tables[-1][1].insert(0, _list_cells(header))
        return ""

    def add_row(*cells: Any) -> str:
        tables[-1][1].append(_list_cells(cells))
        return ""

    title, *text = render_paragraphs(block, table=add_table, row=add_row, **context)
    formatted_tables = {
        caption: f"{format_markdown_table(header, rows)}\n\n{note}".strip()
        for caption, (header, *rows), note in tables
    }
    return Section(title, text, formatted_tables)


def _list_cells(items: Iterable[str | Iterable[str]]) -> list[str]:
    return [cell for item in items for cell in ([item] if isinstance(item, str) else item)]
