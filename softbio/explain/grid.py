"""A grid figure of people, attributes and models, with vector text."""

import io
import os
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from softbio.errors import SoftbioError, UnknownAttributeError
from softbio.explain.comparison import build_comparisons
from softbio.explain.methods import LAYERS
from softbio.explain.panels import (
    Group,
    Panel,
    PanelOptions,
    draw_crop_panel,
    draw_difference_panels,
    draw_group_panels,
    draw_heatmap_panel,
)
from softbio.explain.selection import match_heatmaps
from softbio.files import write_atomically
from softbio.inference.analysis import analyze
from softbio.inference.loading import ModelLike, load_models
from softbio.inference.model import Model
from softbio.inference.results import Result, Subject
from softbio.models.catalog import DEFAULT_MODELS

FORMATS = (".png", ".pdf", ".svg", ".jpg", ".jpeg", ".webp")
MAX_PANELS = 400
DPI_RANGE = (30, 1200)
DEFAULT_DPI = 200

# Layout dimensions, in inches.
_PANEL_HEIGHT = 1.9
_MIN_COLUMN_WIDTH = 1.15
_GAP = 0.08
_CAPTION_HEIGHT = 0.52
_PANEL_NOTE_OFFSET = 0.33
_HEADER_HEIGHT = 0.28

_MAX_FIGURE_PIXELS = 200_000_000
_NOTE_CHARACTERS_PER_INCH = 19
_OVERLAY_NOTE = "Yellow is the strongest evidence. Each map is scaled to its own peak."
_RAW_NOTE = "Raw values: red is positive and blue negative, over the range under each map."


@dataclass(frozen=True, eq=False)
class Figure:
    """A grid of images and their heatmaps, displayed inline in a notebook.

    Attributes:
        rows: Each row's panels.
        note: The footer text, which describes the heatmaps.

    Example::

        softbio.figure("street.jpg", attributes=["jeans", "long_hair"]).save("figure.pdf")
    """

    rows: list[list[Panel]]
    note: str

    def save(self, path: str | os.PathLike[str], dpi: int = DEFAULT_DPI) -> None:
        """Write a PNG, PDF, SVG, JPEG or WebP file to ``path``. PDF and SVG keep text editable."""
        validate_output(path := Path(path), dpi)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(self._encode_image(path.suffix.lower()[1:], dpi))

    def to_image(self, dpi: int = DEFAULT_DPI) -> Image.Image:
        """Return the image that ``save`` writes to a PNG file."""
        validate_output(Path("figure.png"), dpi)
        return Image.open(io.BytesIO(self._encode_image("png", dpi))).convert("RGB")

    def _repr_png_(self) -> bytes:
        return self._encode_image("png", 96)

    def _encode_image(self, file_format: str, dpi: int) -> bytes:
        import matplotlib

        buffer, mpl_figure = io.BytesIO(), self._create_mpl_figure()
        if mpl_figure.get_figwidth() * mpl_figure.get_figheight() * dpi**2 > _MAX_FIGURE_PIXELS:
            raise SoftbioError(f"The figure exceeds 200 megapixels at dpi={dpi}. Lower dpi.")
        with matplotlib.rc_context({"svg.fonttype": "none", "pdf.fonttype": 42}):
            mpl_figure.savefig(
                buffer,
                format=file_format,
                dpi=dpi,
                facecolor="white",
                bbox_inches="tight",
                metadata={"Software": None} if file_format == "png" else None,
            )
        return buffer.getvalue()

    def _create_mpl_figure(self) -> Any:
        from matplotlib.figure import Figure as MatplotlibFigure

        from softbio.imaging.fonts import find_font_families

        panels = [panel for row in self.rows for panel in row]
        max_aspect_ratio = max(panel.pixels.shape[1] / panel.pixels.shape[0] for panel in panels)
        max_line_length = max(
            len(line) for panel in panels for line in (panel.model, *panel.caption.splitlines())
        )
        column_width = max(
            _MIN_COLUMN_WIDTH, _PANEL_HEIGHT * min(max_aspect_ratio, 1.2), 0.066 * max_line_length
        )
        headers = [[panel.model for panel in row] for row in self.rows]
        header_flags = [
            names != previous for names, previous in zip(headers, [[], *headers], strict=False)
        ]
        width = max(map(len, self.rows)) * (column_width + _GAP)
        height = (
            len(self.rows) * (_PANEL_HEIGHT + _CAPTION_HEIGHT)
            + (sum(header_flags) + 1) * _HEADER_HEIGHT
        )
        mpl_figure, top = MatplotlibFigure((width, height)), height
        text = self.note + "".join(panel.model + panel.caption + panel.note for panel in panels)
        families = find_font_families(text)
        draw_text = partial(
            mpl_figure.text, family=families, parse_math=False, usetex=False, ha="center", size=8
        )
        draw_note = partial(draw_text, size=7, color="#555", va="top")
        for row, has_header in zip(self.rows, header_flags, strict=True):
            top -= _PANEL_HEIGHT + (_HEADER_HEIGHT if has_header else 0)
            for index, panel in enumerate(row):
                left = index * (column_width + _GAP)
                axes = mpl_figure.add_axes(
                    (left / width, top / height, column_width / width, _PANEL_HEIGHT / height)
                )
                axes.imshow(panel.pixels)
                axes.set_axis_off()
                centre_x = (left + column_width / 2) / width
                draw_text(centre_x, (top - 0.04) / height, panel.caption, va="top")
                draw_note(centre_x, (top - _PANEL_NOTE_OFFSET) / height, panel.note)
                if has_header:
                    header_y = (top + _PANEL_HEIGHT + 0.06) / height
                    draw_text(centre_x, header_y, panel.model or "Picture", weight="bold")
            top -= _CAPTION_HEIGHT
        note = textwrap.fill(self.note, round(width * _NOTE_CHARACTERS_PER_INCH))
        draw_note(0.5, top / height, note)
        return mpl_figure


def validate_output(path: Path, dpi: int) -> None:
    if path.suffix.lower() not in FORMATS:
        raise SoftbioError(
            f"The path {path} has an unsupported extension. End it with {', '.join(FORMATS)}."
        )
    if not DPI_RANGE[0] <= dpi <= DPI_RANGE[1]:
        raise SoftbioError(f"dpi is {dpi}, expected {DPI_RANGE[0]} to {DPI_RANGE[1]}.")


def check_panel_count(panel_count: int) -> None:
    """Reject a figure of at least ``panel_count`` panels, not counting difference panels."""
    if panel_count > MAX_PANELS:
        raise SoftbioError(
            f"The figure has at least {panel_count} panels, over the limit of {MAX_PANELS}. "
            "Select fewer people, attributes or models."
        )


def figure(
    results: Any,
    attributes: Sequence[str] | str = (),
    *,
    models: Sequence[ModelLike] | ModelLike | None = None,
    method: str = "Grad-CAM",
    layer: str = LAYERS[0],
    against: bool | None = None,
    paired: bool = False,
    difference: bool = True,
    raw: bool = False,
    heatmaps: Mapping[str, Any] | None = None,
) -> Figure:
    """Draw a grid with a row per person and a heatmap per attribute and model.

    Args:
        results: Results, subjects or images, singly or in lists. An image adds all of its people,
            and consecutive results for the same crop share a row.
        attributes: Names or labels. Defaults to each person's most confident positive attribute.
        models: The models to run on images, or to select from the subjects' results.
        method: "Grad-CAM", "Occlusion", or another method of ``compute_heatmaps``.
        layer: "Last stage", "One stage earlier" or "Two stages earlier".
        against: True draws the evidence against each attribute, and False the evidence for it.
            By default, a panel shows the evidence for the decision that its model made.
        paired: Whether to pair the nth of ``attributes`` with the nth person.
        difference: Whether two models' heatmaps are followed by their difference.
        raw: Whether to draw the signed maps alone, at their own resolution.
        heatmaps: Maps from another library by title, each drawn in an extra panel. A value is an
            array or tensor, or a function from a result and an attribute name to one. It covers
            the network's input, or the crop if it has the crop's shape. Channels are summed.

    Returns:
        A ``Figure``, which has ``save(path, dpi)``.

    Raises:
        UnknownAttributeError: No model has one of ``attributes``.
        ModelError: ``method`` requires a result's network, which changed after the prediction.
        SoftbioError: ``results`` contains no people, the grid exceeds 400 panels, or a value of
            ``heatmaps`` is not a map of one image.

    Example::

        subjects = softbio.analyze("street.jpg")
        softbio.figure(subjects[:4], attributes=["jeans", "long_hair"]).save("figure.pdf")
    """
    options = PanelOptions(
        method, layer, against, difference, raw, {} if heatmaps is None else heatmaps
    )
    models_by_name = {model.name: model for model in load_models(() if models is None else models)}
    names = [attributes] if isinstance(attributes, str) else list(attributes)
    rows: list[list[Group]] = []
    panel_count = 0
    # Images are analysed lazily, so an oversized figure is refused before the remaining ones.
    for person in filter(None, _iter_person_results(results, list(models_by_name.values()))):
        rows.append(_select_heatmaps(person, names[len(rows) :][:1] if paired else names))
        panel_count += 1 + sum(map(len, rows[-1]))
        check_panel_count(panel_count)
    if not rows:
        raise SoftbioError("results contains no people. Pass results, or an image with a person.")
    if paired and len(names) != len(rows):
        raise SoftbioError(
            f"paired=True requires one attribute per person, got {len(names)} attributes "
            f"for {len(rows)} people."
        )
    return draw_grid(rows, options, models_by_name)


def draw_grid(
    rows: Sequence[Sequence[Group]], options: PanelOptions, models_by_name: Mapping[str, Model]
) -> Figure:
    """Draw each of ``rows`` as its crop, followed by the panels of each of its groups."""
    if len(rows) == 1:  # One person gets a row per attribute.
        rows = [[group] for group in rows[0]]
    heatmap_count = sum(len(group) for row in rows for group in row)
    check_panel_count(len(rows) + heatmap_count * (1 + len(options.heatmaps)))
    for title, source in options.heatmaps.items():
        if heatmap_count > 1 and not callable(source):
            raise SoftbioError(
                f"heatmaps[{title!r}] is one map, but the figure has {heatmap_count} predictions. "
                "Pass one result and one attribute, or a function of the result and the name."
            )
    panel_rows = [[draw_crop_panel(row[0][0][0])] for row in rows]
    for panels, row in zip(panel_rows, rows, strict=True):
        for group in row:
            panels += draw_group_panels(group, options, models_by_name)
    note = _RAW_NOTE if options.raw else _OVERLAY_NOTE
    if (title := options.create_cam_options().title) == "Grad-CAM":  # Each result's own maps.
        models = (result.source_model for row in rows for group in row for result, _ in group)
        title = ", ".join(dict.fromkeys(model.heatmap_method for model in models if model)) or title
    return Figure(panel_rows, f"{title}. {note}")


def draw_comparison(results: Sequence[Result], name: str, title: str = "Grad-CAM") -> Figure:
    """Draw one row from the heatmaps in ``results``, whose method is named ``title``."""
    panels = [draw_heatmap_panel(result, name) for result in results]
    differences = draw_difference_panels([(result, name) for result in results])
    return Figure(
        [[draw_crop_panel(results[0]), *panels, *differences]], f"{title}. {_OVERLAY_NOTE}"
    )


def _iter_person_results(source: Any, models: Sequence[Model]) -> Iterator[list[Result]]:
    """Yield the list of results of each person in ``source``."""
    if isinstance(source, Result):
        yield [source]
    elif isinstance(source, Subject):
        results = source.results
        selected = (
            [results[model.name] for model in models if model.name in results]
            if models
            else results.values()
        )
        is_portrait = source.primary_view == "face"
        # Without explicit models, results that match the subject's primary view come first.
        yield sorted(selected, key=lambda result: result.of_face != is_portrait and not models)
    elif (
        isinstance(source, Iterable)
        and not isinstance(source, str)
        and getattr(source, "ndim", 4) == 4
    ):
        row: list[Result] = []
        for item in source:
            if row and not (isinstance(item, Result) and _can_join_row(row, item)):
                yield row
                row = []
            if isinstance(item, Result):
                row.append(item)
            else:
                yield from _iter_person_results(item, models)
        yield row
    else:
        yield from _iter_person_results(analyze(source, models or DEFAULT_MODELS), models)


def _can_join_row(row: list[Result], result: Result) -> bool:
    row_crop, crop = row[0].crop, result.crop
    is_new_model = all(other.model != result.model for other in row)
    return is_new_model and row_crop.shape == crop.shape and bool((row_crop == crop).all())


def _select_heatmaps(results: list[Result], queries: Sequence[str]) -> list[Group]:
    """Return, for each of ``queries``, the matching results with their heatmap names."""
    groups: list[Group] = []
    for query in queries or [build_comparisons(results)[0].select_default_attribute()]:
        if not (matches := match_heatmaps(results, query)):
            available = dict.fromkeys(name for result in results for name in result.heatmaps)
            raise UnknownAttributeError(
                f"There is no attribute {query!r} for this person. "
                f"Use one of: {', '.join(available)}."
            )
        reference, name = matches[0]
        candidates = [result for result in results if result.of_face == reference.of_face]
        groups.append(match_heatmaps(candidates, query, reference.get_label(name)))
    return groups
