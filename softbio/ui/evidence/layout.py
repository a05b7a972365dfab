"""Components of an Evidence tab question card: conclusion, glossary and accordions."""

from collections.abc import Iterator
from contextlib import contextmanager
from html import escape

import gradio as gr

from softbio.reporting.evidence.glossary import find_terms
from softbio.reporting.evidence.section import Conclusion, Section
from softbio.ui.controls import create_html_block
from softbio.ui.downloads import add_chart


@contextmanager
def create_question_card(key: str, conclusion: Conclusion) -> Iterator[None]:
    """Open the card for ``key``, with the question of ``conclusion`` as its heading."""
    with gr.Column(elem_id=f"question-{key}", elem_classes="question", min_width=290):
        create_html_block(f"{key}-question", f"<h2>{conclusion.question}</h2>")
        yield


def render_sentence(text: str) -> str:
    return f'<p class="sentence">{escape(text)}</p>'


def render_caption(caption: str, *related_texts: str) -> str:
    """Render ``caption``, and define each glossary term in it and in ``related_texts``."""
    terms = find_terms(" ".join([caption, *related_texts])).items()
    definitions = " ".join(
        f"<span><b>{term}</b>: {definition}.</span>" for term, definition in terms
    )
    return f'<p class="hint">{escape(caption)}</p><p class="hint terms">{definitions}</p>'


def add_caption(text: str, *related_texts: str) -> None:
    gr.HTML(render_caption(text, *related_texts), js_on_load=None, apply_default_css=False)


def add_plot(name: str) -> gr.Plot:
    return add_chart(f"evidence-{name}")


def create_accordion(title: str) -> gr.Accordion:
    return gr.Accordion(title, open=False, elem_classes="folded")


def add_section_text(section: Section) -> None:
    gr.Markdown(escape(section.body, quote=False), latex_delimiters=[])
    add_caption("", section.title, section.body)
