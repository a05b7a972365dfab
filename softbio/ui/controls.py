"""Controls that the tabs share."""

from typing import Any

import gradio as gr

from softbio.imaging.read import MAX_BYTES
from softbio.ui.registry import ModelRegistry
from softbio.ui.retention import RETENTION_SECONDS

#: A handler's input or output values, by component.
type ComponentValues = dict[Any, Any]

#: Above MAX_BYTES, so that read_image rejects a single image of a batch and suggests a fix.
MAX_UPLOAD_BYTES = 4 * MAX_BYTES
DETECTION_PROGRESS_TEXT = "Looking for people"
EXPIRED_MESSAGE = (
    f"This picture has expired: the server keeps one for {RETENTION_SECONDS // 60} minutes, "
    "or less when it is full. Upload it again."
)


def create_html_block(elem_id: str, value: str = "") -> gr.HTML:
    return gr.HTML(value, elem_id=elem_id, js_on_load=None, apply_default_css=False)


def create_upload_control(elem_id: str) -> gr.Image:
    """Create an upload box. ``actions.js`` intercepts its files, except webcam captures."""
    return gr.Image(
        sources=["upload", "clipboard", "webcam"],
        show_label=False,
        placeholder="Drop, paste or choose a photo",
        webcam_options=gr.WebcamOptions(mirror=False),
        elem_id=elem_id,
        elem_classes="photo",
    )


def create_framing_control() -> gr.Radio:
    choices = [("Decide for me", "auto"), ("A crop of one person", "crop"), ("A scene", "scene")]
    return gr.Radio(choices, value="auto", label="The picture is")


def create_thresholds_control(registry: ModelRegistry) -> gr.Dropdown:
    rule_labels = {
        "f1": "F1: precision equals recall",
        "f1-capped": "F1, but at most 50%",
        "0.5": "Plain 50%",
    }
    choices = [
        (rule_labels.get(rule) or f"{rule.removeprefix('fpr@').rstrip('%')}% false positives", rule)
        for rule in registry.list_threshold_rules()
    ]
    return gr.Dropdown(
        [("Each network's default", ""), *choices], value="", label="Thresholds", filterable=False
    )


def find_nearest_step(value: object, steps: range) -> int:
    """Return the item of ``steps`` nearest to ``value``, which may be any number or None."""
    target = value if isinstance(value, int | float) else steps[0]
    return min(steps, key=lambda step: abs(step - target))


def parse_index(value: object, count: int) -> int:
    """Parse ``value`` as an index below ``count``. Return 0 if it is invalid."""
    return int(str(value)) if str(value) in map(str, range(count)) else 0
