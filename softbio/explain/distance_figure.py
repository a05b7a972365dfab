"""A grid figure of heatmaps at simulated distances."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from softbio.explain.comparison import Comparison
from softbio.explain.distance_sweep import UNMODIFIED, AnySweep, run_sweeps
from softbio.explain.grid import Figure, check_panel_count
from softbio.explain.panels import Panel, draw_crop_panel, draw_heatmap_panel
from softbio.imaging.distance import CAMERA
from softbio.imaging.read import ImageLike
from softbio.inference.loading import ModelLike
from softbio.inference.overlay import draw_overlay
from softbio.inference.results import AGE, AgeResult, Result
from softbio.known_attributes import resolve_name


def draw_distance_figure(
    models: Sequence[ModelLike] | ModelLike,
    crop: ImageLike,
    attributes: Sequence[str] | str = (),
    distances: Iterable[float] | None = None,
) -> Figure:
    """Draw ``crop`` with a column per simulated distance, and a row per attribute and model.

    Args:
        models: Body models, or age models, as for ``sweep_distances``.
        crop: One upright person, or one aligned face: a path, a PIL image or a uint8 RGB array.
        attributes: Names or labels. Defaults to a body's most confident positive attribute, and
            to a face's gender and age.
        distances: In metres, as for ``sweep_distances``.

    Returns:
        A ``Figure``, which has ``save(path, dpi)``.

    Raises:
        UnknownAttributeError: A model lacks one of ``attributes``.
        SoftbioError: ``sweep_distances`` rejects an argument, or the grid exceeds 400 panels.

    Example::

        pair = ["people-resnet18", "people-resnet34"]
        softbio.draw_distance_figure(pair, "person.jpg", "jeans").save("distance.svg")
    """
    sweeps, valid_distances = run_sweeps(models, crop, distances)
    names = [attributes] if isinstance(attributes, str) else list(attributes)
    return draw_sweeps(sweeps, names, valid_distances)


def draw_sweeps(
    sweeps: Sequence[AnySweep], queries: Sequence[str], distances: Sequence[float]
) -> Figure:
    """Draw the crops at ``distances``, and a row of heatmaps per query and sweep."""
    if not queries:
        comparison = Comparison([sweep.original for sweep in sweeps])
        is_face = sweeps[0].original.of_face
        queries = (
            comparison.list_heatmap_names() if is_face else [comparison.select_default_attribute()]
        )
    check_panel_count(len(distances) * (1 + len(queries) * len(sweeps)))
    crop_row = [
        draw_crop_panel(sweeps[0].get_result(distance_m))._replace(
            model=format_distance(distance_m),
            caption=f"{sweeps[0].compute_pixel_count(distance_m)} px" if distance_m else "",
        )
        for distance_m in distances
    ]
    heatmap_rows = [
        [_draw_panel(sweep, distance_m, query) for distance_m in distances]
        for query in queries
        for sweep in sweeps
    ]
    note = f"Grad-CAM. Yellow is the strongest evidence. Distances are simulated, for {CAMERA}."
    return Figure([crop_row, *heatmap_rows], note)


def format_distance(distance_m: float) -> str:
    return "Original" if distance_m == UNMODIFIED else f"{distance_m:g} m"


def orient_heatmap(sweep: AnySweep, distance_m: float, name: str) -> tuple[Result, str]:
    """Return the result at ``distance_m`` with heatmap ``name`` signed, and its direction's label.

    Age and gender have two outcomes, and show the evidence for the predicted one. A body attribute
    always shows the evidence for it, so that its heatmaps are comparable across distances.
    """
    result = sweep.get_result(distance_m)
    if not isinstance(result, AgeResult):
        return result, "evidence for"
    if name == AGE:
        is_positive = result.age.years >= sweep.model.config.age_mean
        outcome = "older" if is_positive else "younger"
    else:
        is_positive = result.male.present
        outcome = "male" if is_positive else "female"
    heatmaps = result.heatmaps if is_positive else result.heatmaps.against
    return replace(result, heatmaps=heatmaps), f"evidence for {outcome}"


def _draw_panel(sweep: AnySweep, distance_m: float, query: str) -> Panel:
    original = sweep.original
    name = resolve_name(query, {name: original.get_label(name) for name in original.heatmaps})
    result, direction = orient_heatmap(sweep, distance_m, name)
    panel = draw_heatmap_panel(result, name)
    if result.of_face:
        return panel._replace(note=direction)
    # The heatmap fades with the probability, so that a lost attribute does not look found.
    return panel._replace(pixels=draw_overlay(result, name, max(panel.pixels.shape)))
