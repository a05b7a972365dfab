"""Convert between a tab's state and the query parameters of its URL.

``actions.js`` copies a URL's parameters into the state as strings, and ``parse_control_value``
converts them. It shows a notice for each parameter that the rendered state does not reproduce.
"""

from contextlib import suppress
from typing import Any

import gradio as gr

#: The control types whose values are URL parameters.
LINKED_CONTROLS = (gr.Dropdown, gr.Radio, gr.Slider, gr.Checkbox)


def format_parameter(value: object) -> str:
    """Return a state's ``value`` as a URL parameter. An empty one is omitted from the URL.

    >>> [format_parameter(value) for value in (None, True, 14.0, "coat", {"path": "upload.png"})]
    ['', 'true', '14', 'coat', '']
    """
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return f"{value:g}"
    return value if isinstance(value, str) else ""


def parse_control_value(control: Any, value: object, default: object) -> object:
    """Convert a string ``value`` to the type of ``control``. Return ``default`` if invalid."""
    if not isinstance(value, str):
        return value
    if isinstance(control, gr.Slider):
        with suppress(ValueError):
            if control.minimum <= (number := float(value)) <= control.maximum:
                return int(number) if number.is_integer() else number
        return default
    if isinstance(control, gr.Checkbox):
        return {"true": True, "false": False}.get(value, default)
    matches = (choice for _, choice in control.choices if format_parameter(choice) == value)
    return next(matches, default)
