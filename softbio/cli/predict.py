"""The predict command."""

import sys
from collections.abc import Callable, Iterator, Sequence
from io import StringIO, TextIOWrapper
from itertools import chain, groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypedDict

from typer import Argument, Exit, Option

from softbio.cli.options import (
    Framing,
    HideFaces,
    Models,
    Overwrite,
    Resume,
    Thresholds,
    check_output_directory,
    describe_model_settings,
    open_checked_job,
    require_extra,
)
from softbio.errors import PictureError, SoftbioError
from softbio.progress import log_message
from softbio.reporting.markdown import format_markdown_table

if TYPE_CHECKING:
    from softbio.inference.batch import Row
    from softbio.inference.model import Model
    from softbio.reporting.batch_output import Format

_FORMAT_BY_SUFFIX: "dict[str, Format]" = {".csv": "csv", ".jsonl": "jsonl"}


class _FileResult(TypedDict):
    """The job's result for one input file."""

    file: str
    #: The file's rows in the output format.
    text: str
    notes: list[str]
    error: str | None


def predict(
    input_paths: Annotated[list[Path], Argument(help="Images, directories of them, or clips.")],
    model: Models = None,
    framing: Framing = "auto",
    thresholds: Thresholds = None,
    as_json: Annotated[bool, Option("--json", help="JSON Lines, a row per person.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="CSV, a row per person.")] = False,
    show_all: Annotated[
        bool, Option("--all", help="Print every attribute, not only the findings.")
    ] = False,
    output_path: Annotated[
        Path | None, Option("--out", "-o", help="A .csv or .jsonl file; with --ray, a directory.")
    ] = None,
    overlays: Annotated[Path | None, Option(help="A directory for heatmap overlays.")] = None,
    rate: Annotated[float, Option(min=1, max=60, help="Clip frames to analyse per second.")] = 2,
    mot: Annotated[
        Path | None, Option(help="A text file for a clip's boxes, in MOT format.")
    ] = None,
    annotated: Annotated[
        Path | None, Option(help="An MP4 file of a clip with its heatmaps.")
    ] = None,
    attribute: Annotated[
        str | None, Option("--attribute", "-a", help="The annotated clip's. Default: the clearest.")
    ] = None,
    hide_faces: HideFaces = False,
    overwrite: Overwrite = False,
    resume: Resume = False,
    ray_address: Annotated[
        str | None,
        Option("--ray", metavar="ADDRESS", help="Run on a Ray cluster: auto, local or HOST:PORT."),
    ] = None,
) -> None:
    """Predict for each person in images or clips. An invalid file is reported and skipped."""
    from softbio.cli.clips import ClipProcessor
    from softbio.detection.face_hiding import HIDDEN_FACES_NOTE
    from softbio.imaging.read import FORMAT_NAMES
    from softbio.inference import batch
    from softbio.inference.loading import load_models
    from softbio.models.catalog import DEFAULT_MODELS
    from softbio.reporting.batch_output import save_overlays

    output_format = None if ray_address else _resolve_format(as_json, as_csv, output_path)
    listing = batch.list_images(input_paths)
    if not (files := listing.image_paths) and not listing.failures:
        raise PictureError(f"There is no image in {input_paths[0]}. Use {FORMAT_NAMES} files.")
    clips = {path for path in input_paths if not path.is_dir() and batch.is_clip_source(path)}
    if ray_address:
        unsupported_options: dict[str, object] = {
            "--json": as_json,
            "--csv": as_csv,
            "--overlays": overlays,
            "--mot": mot,
            "--annotated": annotated,
            "--attribute": attribute,
            "a clip": clips,
        }
        output_directory = _check_ray_options(output_path, unsupported_options)
        with require_extra("ray", ", on Python 3.14"):
            from softbio.cli.cluster import predict_to_parts

        error_count = predict_to_parts(
            ray_address,
            input_paths,
            listing,
            output_directory,
            sources=model or DEFAULT_MODELS,
            thresholds=thresholds,
            framing=framing,
            overwrite=overwrite,
        )
        if listing.skip_message:
            log_message(listing.skip_message)
        raise Exit(1 if error_count else 0)
    output_paths = [path for path in (output_path, mot, annotated) if path]
    with open_checked_job(output_paths, files, resume, overwrite, overlays) as job:
        models = load_models(model or DEFAULT_MODELS, thresholds)
        _check_clip_outputs(sum(file in clips for file in files), mot, annotated, attribute, models)
        job.register_settings(
            {
                **describe_model_settings(models, framing),
                "--rate": rate,
                "--hide-faces": hide_faces,
                "--overlays": overlays and str(overlays.resolve()),
                "output format": output_format,
            }
        )
        header, format_row = _create_formatter(output_format, models, show_all)
        clip_processor = ClipProcessor(job, models, rate)

        def build_result(rows: "Sequence[Row]") -> _FileResult:
            if overlays:
                rows = [save_overlays(row, overlays, job.id, hide_faces) for row in rows]
            text, first_row = "".join(map(format_row, rows)), rows[0]
            return _FileResult(
                file=first_row.file, text=text, notes=first_row.notes, error=first_row.error
            )

        def process_files(paths: Sequence[Path]) -> Iterator[list[_FileResult]]:
            for is_clip, group in groupby(paths, clips.__contains__):
                if is_clip:
                    yield from ([build_result(clip_processor.build_rows(path))] for path in group)
                    continue
                named_files = ((path, str(path)) for path in group)
                for rows_per_file in batch.analyze_batches(named_files, models, framing):
                    yield list(map(build_result, rows_per_file))

        if not output_path:
            if output_format and isinstance(sys.stdout, TextIOWrapper):
                sys.stdout.reconfigure(encoding="utf-8", newline="")
            sys.stdout.write(header)
        failures = [build_result([row]) for row in listing.failures]
        failed_files: set[str] = set()
        for result in chain(failures, job.run(files, process_files, "Predicting")):
            if not output_path:
                sys.stdout.write(result["text"])
            for note in result["notes"]:
                log_message(f"{result['file']}: {note}")
            if result["error"]:
                failed_files.add(result["file"])
                location = f" ({result['file']})" if len(files) != 1 or failures else ""
                log_message(f"Error: {result['error']}{location}")
        if output_path:
            with (
                job.write_output(output_path) as temporary_path,
                temporary_path.open("w", encoding="utf-8", newline="") as file,
            ):
                file.write(header)
                file.writelines(
                    result["text"] for result in chain(failures, map(job.get_result, files))
                )
            log_message(f"Wrote {output_path}.")
        for clip in clips:
            if batch.escape_file_name(str(clip)) in failed_files:
                continue
            if mot:
                clip_processor.write_mot(clip, mot)
            if annotated:
                clip_processor.write_annotated(clip, annotated, attribute, hide_faces)
    if hide_faces and (overlays or annotated):
        log_message(HIDDEN_FACES_NOTE)
    if not (output_format or show_all or len(failed_files) >= len(files)):
        log_message("Only findings are listed. Pass --all for every attribute.")
    if listing.skip_message:
        log_message(listing.skip_message)
    if failed_files:
        raise Exit(1)


def _check_ray_options(output_path: Path | None, unsupported_options: dict[str, object]) -> Path:
    """Reject any of ``unsupported_options`` that is set, and return the output directory."""
    if names := [name for name, value in unsupported_options.items() if value]:
        raise SoftbioError(
            f"--ray reads images and writes Parquet. Omit --ray, or {' and '.join(names)}."
        )
    if not output_path or output_path.is_file() or output_path.suffix.lower() in _FORMAT_BY_SUFFIX:
        raise SoftbioError("--ray writes Parquet parts. Set --out to a directory, such as people/.")
    check_output_directory(output_path)
    return output_path


def _check_clip_outputs(
    clip_count: int,
    mot_path: Path | None,
    annotated_path: Path | None,
    attribute: str | None,
    models: "list[Model]",
) -> None:
    """Validate the clip output options before any clip is processed."""
    if (mot_path or annotated_path) and clip_count != 1:
        raise SoftbioError(f"--mot and --annotated are for one clip, and there are {clip_count}.")
    if attribute and not annotated_path:
        raise SoftbioError("--attribute is for an annotated clip. Add --annotated FILE.mp4.")
    if annotated_path:
        from softbio.explain.annotated_clip import resolve_clip_attribute

        if annotated_path.suffix.lower() != ".mp4":
            raise SoftbioError(
                f"--annotated {annotated_path} has an unsupported extension. End it with .mp4."
            )
        resolve_clip_attribute(models, attribute)


def _resolve_format(as_json: bool, as_csv: bool, output_path: Path | None) -> "Format | None":
    if as_json and as_csv:
        raise SoftbioError("--json and --csv are mutually exclusive. Pass one.")
    flag_format: Format | None = "csv" if as_csv else "jsonl" if as_json else None
    suffix_format = _FORMAT_BY_SUFFIX.get(output_path.suffix.lower()) if output_path else None
    if flag_format and suffix_format and flag_format != suffix_format:
        raise SoftbioError(
            f"--out {output_path} does not match format {flag_format.upper()}. "
            f"End it with .{flag_format}."
        )
    if output_path and not (flag_format or suffix_format):
        raise SoftbioError(
            f"--out {output_path} has an unsupported extension. End it with .csv or .jsonl."
        )
    return flag_format or suffix_format


def _create_formatter(
    output_format: "Format | None", models: "list[Model]", show_all: bool
) -> "tuple[str, Callable[[Row], str]]":
    """Return the output's header and a function that formats a row. None selects plain text."""
    from softbio.reporting.batch_output import RowWriter

    if not output_format:
        return "", lambda row: "".join(f"{line}\n" for line in _iter_text_lines(row, show_all))
    writer = RowWriter(buffer := StringIO(), output_format, models)

    def format_row(row: "Row") -> str:
        buffer.seek(0)
        buffer.truncate()
        writer.write(row)
        return buffer.getvalue()

    return buffer.getvalue(), format_row


def _iter_text_lines(row: "Row", show_all: bool) -> Iterator[str]:
    from softbio.explain.comparison import build_comparisons
    from softbio.inference.tracks import Track

    if not row.subject:
        if not row.error:
            yield f"{row.file}: {row.status}"
        return
    location = f"box {tuple(row.subject.box)}"
    if isinstance(row.subject, Track):
        location = f"from {row.subject.start:.1f} to {row.subject.end:.1f} s"
    yield f"{row.file}, person {row.person}, {location}"
    yield f"{row.subject.description}\n" if row.subject.description else ""
    if not row.subject.results:
        yield f"{row.subject.missing_face_reason.capitalize()}.\n"
    for comparison in build_comparisons(row.subject.results.values()):
        if comparison.get_predictions(comparison.names[0])[0].hidden == "face too small":
            yield f"{', '.join(result.model for result in comparison.results)}: face too small.\n"
            continue
        header = ["Attribute", *(result.model for result in comparison.results)]
        lines = [
            [
                comparison.get_spec(name).label
                + (" (near chance)" if comparison.is_near_chance(name) else ""),
                *(prediction.summary for prediction in comparison.get_predictions(name)),
            ]
            for name in (comparison.names if show_all else comparison.list_detected())
        ]
        columns = [result.format_estimates() for result in comparison.results]
        names = dict.fromkeys(name for column in columns for name in column)
        lines += [[name, *(column.get(name, "-") for column in columns)] for name in names]
        yield (
            format_markdown_table(header, lines) + "\n"
            if lines
            else f"{', '.join(header[1:])}: no finding.\n"
        )
