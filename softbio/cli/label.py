"""The label command."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from softbio.cli.crop import crop_photos
from softbio.cli.options import (
    AsJson,
    Overwrite,
    Resume,
    check_output_path,
    open_checked_job,
    require_extra,
)
from softbio.errors import PictureError, SoftbioError
from softbio.files import to_safe_filename
from softbio.progress import log_message

# Files with this suffix are contact sheets, and are excluded from the inputs of later runs.
_SHEET_SUFFIX = ".sheet.png"


def label(
    input_paths: Annotated[
        list[Path], Argument(help="Crops of one person each, or directories of them.")
    ],
    attribute: Annotated[
        list[str],
        Option(
            "--attribute",
            "-a",
            help='NAME=WORDS, as in "helmet=a hard hat". Repeat it for several.',
        ),
    ],
    output_path: Annotated[Path, Option("--out", "-o", help="The CSV file to write.")] = Path(
        "labels.csv"
    ),
    crop_directory: Annotated[
        Path | None,
        Option("--crops", help="Label everyone in a directory of photos, cropped into this one."),
    ] = None,
    overwrite: Overwrite = False,
    resume: Resume = False,
    as_json: AsJson = False,
) -> None:
    """Zero-shot label images with SigLIP 2, for you to correct and train on."""
    with require_extra("train"):
        import numpy as np

        from softbio.data.crops import INDEX_FILE
        from softbio.imaging.read import FORMAT_NAMES
        from softbio.inference.batch import list_images
        from softbio.reporting.contact_sheet import draw_contact_sheet
        from softbio.training.teacher import zero_shot

    prompts = zero_shot.parse_prompts(attribute)
    if output_path.suffix.lower() != ".csv":
        raise SoftbioError(f"--out {output_path} has an unsupported extension. End it with .csv.")
    sheet_paths = {
        name: output_path.with_name(f"{output_path.stem}-{to_safe_filename(name)}{_SHEET_SUFFIX}")
        for name in prompts
    }
    is_complete = True
    if crop_directory:
        if len(input_paths) > 1:
            raise SoftbioError(
                f"--crops takes one directory of photos, got {len(input_paths)} paths."
            )
        check_output_path(output_path, overwrite or resume)
        if not (resume and (crop_directory / INDEX_FILE).exists()):
            is_complete = crop_photos(input_paths[0], crop_directory)
        input_paths = [crop_directory]
    listing = list_images(input_paths)
    if listing.skip_message and not crop_directory:
        log_message(listing.skip_message)
    for failure in listing.failures:
        log_message(f"Error: {failure.error} ({failure.file})")
    image_paths = (file for file in listing.image_paths if not file.name.endswith(_SHEET_SUFFIX))
    if not (files := list(dict.fromkeys(image_paths))):
        raise PictureError(f"There is no image in {input_paths[0]}. Use {FORMAT_NAMES} files.")
    with open_checked_job([output_path, *sheet_paths.values()], files, resume, overwrite) as job:
        job.register_settings({"--attribute": list(prompts.items())})
        results = job.run(files, lambda paths: zero_shot.score_images(paths, prompts), "Labelling")
        scores = {}
        for file, result in zip(files, results, strict=True):
            if isinstance(result, str):
                log_message(f"Error: {result} ({file})")
            else:
                scores[file] = result
        if not scores:
            raise PictureError(f"None of the {len(files)} images is readable and shows a person.")
        labels = zero_shot.estimate_labels(scores)
        with job.write_output(output_path) as temporary_path:
            zero_shot.write_labels(labels, list(prompts), temporary_path)
        summary = {}
        for name, column in zip(prompts, np.stack(list(labels.values())).T, strict=True):
            sheet = draw_contact_sheet(f"{name}: {prompts[name]}", list(labels), column)
            with job.write_output(sheet_paths[name]) as temporary_path:
                sheet.save(temporary_path)
            summary[name] = {"yes": int((column >= 0.5).sum()), "sheet": str(sheet_paths[name])}
    if as_json:
        print(
            json.dumps({"file": str(output_path), "pictures": len(labels), "attributes": summary})
        )
    else:
        print(f"Wrote {output_path}, with {len(labels):,} model-labelled images.")
        for name, entry in summary.items():
            print(f"{name}: {entry['yes']:,} lean to yes. Check them in {entry['sheet']}.")
    if len(labels) < len(files) or listing.failures or not is_complete:
        raise Exit(1)
