"""Commands that need a data set: train and calibrate."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from softbio.cli.options import (
    AllowMissing,
    AsJson,
    Data,
    Ignore,
    ModelSource,
    Overrides,
    Overwrite,
    RecipeSource,
    require_extra,
)
from softbio.errors import DataError, ModelError
from softbio.progress import log_message

if TYPE_CHECKING:
    from softbio.data.dataset import Dataset
    from softbio.inference.model import Model
    from softbio.models.config import Config
    from softbio.models.report import AnyReport
    from softbio.training.recipe import Recipe


def train(
    data: Data,
    recipe: RecipeSource = None,
    backbone: Annotated[str | None, Option(help="A timm model, such as resnet34.a1_in1k.")] = None,
    start_from: Annotated[
        str | None, Option("--from", help="A model whose architecture and weights to start from.")
    ] = None,
    epochs: Annotated[int | None, Option(help="Passes over the training images.")] = None,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, Option(help="The model directory. Default: models/my-DATA-BACKBONE.")
    ] = None,
    overwrite: Overwrite = False,
    restart: Annotated[bool, Option("--restart", help="Discard an unfinished run.")] = False,
    checkpoint_seconds: Annotated[float, Option(min=0, help="Time between checkpoints.")] = 60,
    allow_missing: AllowMissing = False,
    ignore: Ignore = None,
    as_json: AsJson = False,
) -> None:
    """Train, calibrate and evaluate a model. Repeat the command to resume it."""
    with require_extra("train"):
        from softbio.files import to_safe_filename
        from softbio.inference.loading import load
        from softbio.models.catalog import get_user_model_directory
        from softbio.models.model_io import read_config
        from softbio.training import train as training
        from softbio.training.lineage import resolve_start_model

    shortcuts = {"architecture.backbone": backbone, "epochs": epochs}
    shortcut_overrides = [f"{key}={value}" for key, value in shortcuts.items() if value is not None]
    training_recipe, dataset = read_recipe_and_dataset(
        recipe, [*shortcut_overrides, *(overrides or [])], data, allow_missing, ignore, start_from
    )
    data_name = Path(recipe or "").stem if dataset.source_names else dataset.kind
    data_name = to_safe_filename(data.stem if data.is_file() else data_name)
    out = (
        out or get_user_model_directory() / f"my-{data_name}-{training_recipe.architecture.family}"
    )
    # Loaded before training, which may overwrite it.
    start_source = resolve_start_model(training_recipe) if start_from else None
    is_compared = start_source and dataset.task != "segmentation"
    start_model = load(str(start_source), device="cpu") if is_compared else None
    report = training.train_model(
        training_recipe,
        dataset,
        out,
        overwrite=overwrite,
        restart=restart,
        checkpoint_seconds=checkpoint_seconds,
    )
    if report:
        log_message(f"Wrote {out}.")
        print_report(read_config(out), report, as_json)
        if start_model:
            comparison = _compare_with_start_model(start_model, out, dataset)
            (log_message if as_json else print)(f"\n{comparison}")


def _compare_with_start_model(start_model: "Model", directory: Path, dataset: "Dataset") -> str:
    """Format the paired differences of the model in ``directory`` on the unseen test images."""
    from softbio.audit import run, summary, tables
    from softbio.audit.benchmarks import build_dataset_labels
    from softbio.data.seen_images import restore_splits
    from softbio.inference.loading import load
    from softbio.models.device import move_to_device
    from softbio.reporting.markdown import format_markdown_table

    model = load(directory)
    move_to_device(start_model.runner.network)
    models = [replace(start_model, name=f"{start_model.name} (start)"), model]
    try:
        labels = build_dataset_labels(restore_splits(model.config, dataset, None), models)
        audit = run.run_audit(models, labels, list(labels.dataset.groups))
    except DataError as error:
        return f"It is not compared with {start_model.name}: {str(error).partition('. ')[0]}."
    differences = tables.select_main_differences(audit)
    table = format_markdown_table(*tables.format_table("differences", differences))
    return (
        f"{summary.describe_differences(audit)}\n\n{table}\n\n"
        f"This covers only the {len(labels.files):,} test images. To check what else changed, "
        "run `softbio evaluate` with both models on other labels."
    )


def calibrate(
    model: ModelSource,
    data: Data,
    rule: Annotated[
        str | None, Option("--thresholds", help="A new default rule: f1, f1-capped, fpr@X or 0.5.")
    ] = None,
    split: Annotated[
        Literal["validation", "train"], Option(help="Where to fit. The paper fits on train.")
    ] = "validation",
    platt: Annotated[bool, Option(help="Scale probabilities, or keep the network's own.")] = True,
    out: Annotated[Path | None, Option(help="Write a copy here, and leave the model.")] = None,
    overwrite: Overwrite = False,
    allow_missing: AllowMissing = False,
    ignore: Ignore = None,
    as_json: AsJson = False,
) -> None:
    """Fit probabilities and thresholds again, without retraining, and update metrics and card."""
    with require_extra("train"):
        from softbio import evaluation
        from softbio.data import read_for_model
        from softbio.data.seen_images import record_seen_images, restore_splits
        from softbio.inference.loading import load
        from softbio.models.calibration import parse_rule
        from softbio.models.catalog import is_shipped, locate_model
        from softbio.models.model_io import check_destination, read_weights
        from softbio.training.saving import save_model

    _, directory = locate_model(model)
    if out:
        check_destination(out, overwrite)
    elif is_shipped(directory) or (directory / "config.json").is_symlink():
        raise ModelError(
            f"{model} is shipped or downloaded, so it is not changed in place. "
            "Set --out to a directory for the copy."
        )
    loaded_model = load(directory).require_attributes()
    rule = parse_rule(rule or loaded_model.rule)
    dataset = read_for_model(
        data, loaded_model.config, allow_missing=allow_missing, ignore=ignore or ()
    )
    dataset = restore_splits(loaded_model.config, dataset, None)
    calibrated = evaluation.calibrate(loaded_model, dataset, split, rule, platt)
    calibrated = replace(calibrated, config=record_seen_images(calibrated.config, dataset, split))  # type: ignore[arg-type]
    report = save_model(
        calibrated, read_weights(directory, calibrated.config), dataset, out or directory
    )
    log_message(f"Wrote {out or directory}.")
    print_report(calibrated.config, report, as_json)


def read_recipe_and_dataset(
    source: str | None,
    overrides: list[str],
    data: Path,
    allow_missing: bool,
    ignore: list[str] | None,
    start_from: str | None = None,
) -> "tuple[Recipe, Dataset]":
    """Read the recipe ``source`` and the dataset ``data``.

    The recipe determines how ``data`` is read. If ``source`` is None, the dataset's kind selects
    the recipe.
    """
    from softbio.data import read_dataset
    from softbio.data.framing import add_face_frame
    from softbio.training.recipe_file import read_recipe

    if source:
        recipe = read_recipe(source, overrides, start_from)
        return recipe, add_face_frame(recipe.read_data(data, allow_missing, ignore or ()))
    dataset = add_face_frame(read_dataset(data, allow_missing=allow_missing, ignore=ignore or ()))
    return read_recipe(dataset.kind, overrides, start_from), dataset


def print_report(
    config: "Config", report: "AnyReport", as_json: bool, detailed: bool = False
) -> None:
    from softbio.reporting.card import PRESENTERS

    presenter = PRESENTERS[config.task]
    print(
        json.dumps(presenter.get_json_fields(config, report))
        if as_json
        else presenter.format_report(config, report, detailed)
    )
