"""HTML fragments shared by the tabs. Every name from a model or a client is escaped."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

from softbio.attributes import AttributeSpec
from softbio.explain.comparison import Comparison
from softbio.imaging.encode import render_image_tag
from softbio.imaging.overlay import HEATMAP_COLOURS
from softbio.imaging.preprocess import resize_to_fit
from softbio.imaging.read import read_image
from softbio.inference.predictions import Attribute, format_probability
from softbio.inference.results import Result

#: The CSS classes of the two compared models.
NETWORK_CLASSES = ("first", "second")
THUMBNAIL_SIZE = 150
NO_DESCRIPTION_TEXT = "No one-line description of this person."


def render_notices(messages: Iterable[str]) -> str:
    return "".join(f'<p class="notice" role="alert">{escape(text)}</p>' for text in messages)


def format_group(*specs: AttributeSpec) -> str:
    """Return an attribute's group label in a dropdown. ``specs`` has one spec per model."""
    return specs[0].group if all(spec.shown_by_default for spec in specs) else "Not learned"


def list_attribute_choices(comparison: Comparison, names: Iterable[str]) -> list[tuple[str, str]]:
    """Return dropdown labels and values for ``names``, with those hidden by default last."""
    choices = []
    for name in sorted(names, key=lambda name: not comparison.is_shown_by_default(name)):
        group = format_group(*(prediction.spec for prediction in comparison.get_predictions(name)))
        choices.append((f"{comparison.format_label(name)}  ·  {group}", name))
    return choices


def render_pager(page: int, page_count: int) -> str:
    """Render the Previous and Next buttons for the zero-based ``page``."""
    if page_count < 2:
        return ""
    previous_button, next_button = (
        f'<button class="link" data-pick="{number}"'
        f"{'' if 0 <= number < page_count else ' disabled'}>{text}</button>"
        for number, text in ((page - 1, "Previous"), (page + 1, "Next"))
    )
    return f'<p class="pager">{previous_button} Page {page + 1} of {page_count} {next_button}</p>'


def render_examples(image_paths: Mapping[str, Path]) -> str:
    buttons = ""
    for label, path in image_paths.items():
        thumbnail = resize_to_fit(read_image(path), THUMBNAIL_SIZE)
        image_tag = render_image_tag(thumbnail, f"Example: {label}")
        buttons += (
            f'<button data-pick="{escape(label)}" title="{escape(label)}">{image_tag}</button>'
        )
    return f'<h3>Or try an example</h3><div class="examples">{buttons}</div>'


def render_heatmap_legend() -> str:
    gradient_stops = ", ".join(
        "rgb({} {} {} / {})".format(*HEATMAP_COLOURS[level], min(1, level / 150))
        for level in range(0, 256, 51)
    )
    return f'<i style="background:linear-gradient(90deg, {gradient_stops})"></i>'


def render_model_legend(results: Sequence[Result]) -> str:
    """Render the model name of each of ``results`` beside its colour."""
    return " ".join(
        f'<span class="key {css_class}">{escape(result.model)}</span>'
        for result, css_class in zip(results, NETWORK_CLASSES, strict=True)
    )


def render_prediction(attribute: Attribute, show_direction: bool = False) -> str:
    """Render the verdict and the probability of ``attribute``.

    With ``show_direction``, "unsure" is replaced by "leans yes" or "leans no".
    """
    verdict: str = attribute.verdict
    if not attribute.visible:
        return f'<span class="hint">{verdict}</span>'
    direction = f"leans {'yes' if attribute.present else 'no'}"
    text = direction if show_direction and attribute.unsure else verdict
    probability = escape(format_probability(attribute.probability))
    return f'<span class="verdict {verdict}">{text}</span> {probability}'
