"""The evaluate command."""

import json
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from softbio.cli.options import (
    AllowMissing,
    AsJson,
    Data,
    HideFaces,
    Ignore,
    Overwrite,
    Thresholds,
    check_distinct_paths,
    check_output_directory,
    check_output_path,
)
from softbio.cli.training import print_report
from softbio.errors import SoftbioError
from softbio.progress import log_message


def evaluate(
    data: Data,
    models: Annotated[
        list[str] | None,
        Argument(help="Shipped names, directories or Hub repo ids, compared with the first."),
    ] = None,
    predictions: Annotated[
        list[Path] | None, Option(help="A file of any model's scores. Repeat it for several.")
    ] = None,
    predictions_model: Annotated[
        list[str] | None,
        Option(
            help="A model in `softbio predict` output. Default: the first. Repeat it for several."
        ),
    ] = None,
    by: Annotated[
        list[str] | None, Option(help="A column to slice by. Repeat it for several.")
    ] = None,
    mappings: Annotated[
        list[str] | None,
        Option("--map", help="A column's attribute: cap=hat. Repeat it for several."),
    ] = None,
    report: Annotated[
        Path | None, Option(help="An HTML file of the errors and their heatmaps.")
    ] = None,
    method: Annotated[
        str | None, Option(help="An audit's heatmaps: Grad-CAM (default), occlusion or HiResCAM.")
    ] = None,
    output_path: Annotated[
        Path | None, Option("--out", "-o", help="A CSV file with a row per image and attribute.")
    ] = None,
    table_directory: Annotated[
        Path | None, Option("--tables", help="A directory for the tables, as CSV and LaTeX.")
    ] = None,
    hide_faces: HideFaces = False,
    by_distance: Annotated[
        bool, Option("--by-distance", help="Score an age model by distance, as its card does.")
    ] = False,
    thresholds: Thresholds = None,
    split: Annotated[
        Literal["test", "validation", "all"], Option(help="Compare recipes on validation only.")
    ] = "test",
    allow_missing: AllowMissing = False,
    ignore: Ignore = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Evaluate a model on a dataset, or audit it on a custom label file."""
    import pandas as pd

    from softbio import evaluation
    from softbio.audit import run, tables
    from softbio.audit.predictions import read_predictions
    from softbio.data import read_for_model
    from softbio.data.seen_images import restore_splits
    from softbio.inference.loading import load

    for path, suffixes in ((report, (".html", ".htm")), (output_path, (".csv",))):
        if path and path.suffix.lower() not in suffixes:
            raise SoftbioError(f"{path} has an unsupported extension. End it with {suffixes[0]}.")
        if path and path.resolve() == data.resolve():
            raise SoftbioError(f"{path} holds the labels. Choose another --out.")
        check_output_path(path, overwrite)
    check_distinct_paths([report, output_path], predictions or ())
    if table_directory:
        check_output_directory(table_directory)
        table_paths = tables.list_table_paths(table_directory)
        check_distinct_paths([*table_paths, report, output_path], [data, *(predictions or ())])
        for path in table_paths:
            check_output_path(path, overwrite)
    if invalid_mappings := [mapping for mapping in mappings or () if "=" not in mapping]:
        raise SoftbioError(
            f"--map {invalid_mappings[0]!r} has no '='. Write it like --map cap=hat."
        )
    if not (models or predictions):
        raise SoftbioError("There is nothing to evaluate. Name a model, or pass --predictions.")
    loaded_models = [load(source, thresholds=thresholds) for source in dict.fromkeys(models or ())]
    for path in predictions or ():
        loaded_models += [
            read_predictions(path, model=name).with_thresholds(thresholds)
            for name in predictions_model or [""]
        ]
    audit_options = predictions, by, mappings, report, method, output_path, table_directory
    is_audit = any(audit_options) or len(loaded_models) > 1 or split == "all"
    task = loaded_models[0].config.task
    if by_distance and (is_audit or task != "age"):
        raise SoftbioError("--by-distance takes one age model, and none of an audit's options.")
    if not is_audit and (by_distance or not data.is_file() or task == "segmentation"):
        config = loaded_models[0].config
        dataset = read_for_model(data, config, allow_missing=allow_missing, ignore=ignore or ())
        scores = evaluation.evaluate(
            loaded_models[0], restore_splits(config, dataset, "test"), split
        )
        print_report(config, scores, as_json, detailed=True)
        return

    audit = run.evaluate(
        [model.require_attributes() for model in loaded_models],
        data,
        by=by or (),
        columns={
            column.strip(): attribute.strip()
            for column, _, attribute in (mapping.rpartition("=") for mapping in mappings or ())
        },
        split=split,
        allow_missing=allow_missing,
        ignore=ignore or (),
        method=method,
        hide_faces=hide_faces,
    )
    for note in audit.notes:
        log_message(note)
    print(
        json.dumps(tables.to_json_fields(audit, split)) if as_json else tables.format_summary(audit)
    )
    if output_path:
        tables.write_csv(pd.concat([audit.pictures, audit.age_predictions]), output_path)
        log_message(f"Wrote {output_path}.")
    if table_directory:
        audit.save_tables(table_directory)
        log_message(f"Wrote {table_directory}.")
    if report:
        audit.save(report)
        log_message(f"Wrote {report}.")
    if any(model_scores.failures for model_scores in audit.scores):
        raise Exit(1)
