"""The explain command."""

import json
from functools import partial
from itertools import groupby
from operator import attrgetter, mul
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from softbio.cli.options import (
    AsJson,
    Framing,
    Models,
    Overwrite,
    Thresholds,
    check_distinct_paths,
    check_output_path,
)
from softbio.errors import SoftbioError

if TYPE_CHECKING:
    from softbio.explain.selection import Explanation


def explain(
    input_paths: Annotated[list[Path], Argument(help="Photos, or crops of one person.")],
    attribute: Annotated[
        list[str] | None,
        Option(
            "--attribute",
            "-a",
            help="Name or label; repeat it for several. Default: the clearest finding.",
        ),
    ] = None,
    model: Models = None,
    person: Annotated[
        list[int] | None,
        Option(min=1, help="A person's number in predict's output; repeat it for several."),
    ] = None,
    all_people: Annotated[
        bool, Option("--everyone", help="Explain every detected person.")
    ] = False,
    paired: Annotated[
        bool, Option("--paired", help="Give the first image the first attribute, and so on.")
    ] = False,
    method: Annotated[
        str, Option(help="Grad-CAM, occlusion, Grad-CAM++, HiResCAM, LayerCAM or Score-CAM.")
    ] = "Grad-CAM",
    stages_back: Annotated[int, Option(min=0, max=2, help="Read an earlier layer.")] = 0,
    against: Annotated[
        bool | None,
        Option(
            "--against/--for",
            help="Show what lowered, or raised, the score. Default: what supports the decision.",
        ),
    ] = None,
    difference: Annotated[bool, Option(help="Add the difference of two models' maps.")] = True,
    raw: Annotated[bool, Option("--raw", help="Draw the signed maps without the image.")] = False,
    dpi: Annotated[int, Option(help="The figure's resolution.")] = 200,
    framing: Framing = "auto",
    thresholds: Thresholds = None,
    output_path: Annotated[
        Path | None,
        Option(
            "--out", "-o", help="One PNG, PDF or SVG file. Default: PICTURE-ATTRIBUTE.png, here."
        ),
    ] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Save heatmaps: a figure per person and attribute, or one grid of all."""
    from softbio.explain import grid
    from softbio.explain.methods import LAYERS
    from softbio.explain.panels import PanelOptions
    from softbio.explain.selection import count_min_heatmaps, select_explanations
    from softbio.files import to_safe_filename
    from softbio.imaging.read import read_image
    from softbio.inference.loading import load_models
    from softbio.known_attributes import find_name
    from softbio.models.cam_methods import METHODS
    from softbio.models.catalog import DEFAULT_MODELS

    method_by_alias = {name.replace("+", " plus"): name for name in METHODS}
    method = method_by_alias.get(
        find_name(method.replace("+", " plus"), method_by_alias) or "", method
    )
    options = PanelOptions(method, LAYERS[stages_back], against, difference, raw)
    if len(input_paths) > 1:
        output_path = output_path or Path("figure.png")
    grid.validate_output(output_path or Path("figure.png"), dpi)
    _check_figure_path(output_path, input_paths, overwrite)
    attributes = list(attribute or () if paired else dict.fromkeys(attribute or ()))
    if paired and len(attributes) != len(input_paths):
        raise SoftbioError(f"--paired needs an --attribute for each of {len(input_paths)} images.")
    loaded_models = load_models(model or DEFAULT_MODELS, thresholds)
    people = [] if all_people else list(dict.fromkeys(person or [1]))
    rows: list[list[Explanation]] = []
    attributes_per_image = (
        [[name] for name in attributes] if paired else [attributes] * len(input_paths)
    )
    row_sizes = [
        1 + sum(count_min_heatmaps(loaded_models, name, bool(model)) for name in names or [""])
        for names in attributes_per_image
    ]
    person_counts = [len(people) or 1] * len(input_paths)

    def check_person_count(image_index: int, person_count: int) -> None:
        person_counts[image_index] = person_count
        if output_path:
            grid.check_panel_count(sum(map(mul, row_sizes, person_counts)))

    check_person_count(0, person_counts[0])
    for index, image_path in enumerate(input_paths):
        try:
            explanations = select_explanations(
                read_image(image_path),
                loaded_models,
                attributes_per_image[index],
                people,
                framing,
                has_explicit_models=bool(model),
                include_hidden=len(input_paths) > 1 or all_people,
                on_person_count=partial(check_person_count, index),
            )
        except SoftbioError as error:
            location = f" ({image_path})" if len(input_paths) > 1 else ""
            raise type(error)(f"{error}{location}") from error
        rows += [list(group) for _, group in groupby(explanations, attrgetter("person"))]
    explanations = [explanation for row in rows for explanation in row]

    if output_path:
        grid_rows = [[explanation.group for explanation in row] for row in rows]
        grid.draw_grid(grid_rows, options, {}).save(output_path, dpi)
        paths = [output_path] * len(explanations)
    else:
        stem = to_safe_filename(input_paths[0].stem)
        paths = []
        for explanation in explanations:
            prefix = f"{stem}-person{explanation.person}" if len(rows) > 1 else stem
            paths.append(Path(f"{prefix}-{to_safe_filename(explanation.name)}.png"))
        for path in paths:
            _check_figure_path(path, input_paths, overwrite)
        for path, explanation in zip(paths, explanations, strict=True):
            grid.draw_grid([[explanation.group]], options, {}).save(path, dpi)
    for path, explanation in zip(paths, explanations, strict=True):
        _print_explanation(explanation, path, as_json)
    if not as_json:
        for path in dict.fromkeys(paths):
            print(f"Wrote {path}")


def _check_figure_path(path: Path | None, input_paths: list[Path], overwrite: bool) -> None:
    check_distinct_paths([path], input_paths)
    check_output_path(path, overwrite)


def _print_explanation(explanation: "Explanation", path: Path, as_json: bool) -> None:
    person, results, name = explanation
    if as_json:
        records = {result.model: result.to_dict() for result in results}
        fields = {
            key: values["attributes"].get(name) or values[name] for key, values in records.items()
        }
        record = {"figure": str(path), "person": person, "attribute": name, "results": fields}
        print(json.dumps(record))
        return
    for result in results:
        print(f"{result.get_label(name)}, {result.model}: {result.format_prediction(name)}")
