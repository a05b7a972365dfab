"""Export the Compare tab's context and brush tests as a figure and rows."""

from collections.abc import Sequence
from typing import Any

from softbio.explain.grid import Figure
from softbio.explain.panels import Panel
from softbio.inference.overlay import resize_crop
from softbio.inference.predictions import format_probability
from softbio.ui.compare.brush import Stroke, draw_strokes
from softbio.ui.compare.measurements import Measurements
from softbio.ui.compare.overlay_panel import OverlayPanel


def export_tests(
    panel: OverlayPanel, measurements: Measurements, strokes: Sequence[Stroke]
) -> tuple[Figure, list[dict[str, Any]]]:
    """Return each test's input and probability. The painted crop has a row per attribute."""
    figure_rows, rows = [], []
    for index, (model, result) in enumerate(zip(panel.models, panel.results, strict=True)):
        tests = panel.list_context_tests(measurements, index)
        records = [(label, panel.name, probability) for label, probability, _ in tests]
        if strokes:
            painted = model.predict(draw_strokes(result.crop, strokes))
            probability = painted.attributes[panel.name].probability
            tests.append(("Painted", probability, resize_crop(painted)))
            for name in dict.fromkeys([panel.name, *measurements.comparison.get_default_names()]):
                records.append(("Unpainted", name, result.attributes[name].probability))
                records.append(("Painted", name, painted.attributes[name].probability))
        rows += [
            {"model": model.name, "test": label, "attribute": name, "probability": probability}
            for label, name, probability in records
        ]
        figure_rows.append(
            [
                Panel(label, format_probability(probability), pixels, model.name)
                for label, probability, pixels in tests
            ]
        )
    label = panel.results[0].get_label(panel.name)
    return Figure(figure_rows, f"{label}: the probability with parts greyed out."), rows
