"""``predict --ray``: predict on a Ray cluster, and write Parquet parts."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path

import pyarrow as pa

from softbio.cli.options import describe_model_settings
from softbio.cluster.connection import connect_to_cluster
from softbio.cluster.parts import open_parts
from softbio.cluster.prediction import predict_on_cluster
from softbio.cluster.tables import build_table
from softbio.detection.subjects import Framing
from softbio.inference.batch import Listing, escape_file_name
from softbio.inference.loading import load_models
from softbio.progress import log_message, show_progress


def predict_to_parts(
    address: str,
    input_paths: Sequence[Path],
    listing: Listing,
    output_directory: Path,
    *,
    sources: Sequence[str],
    thresholds: str | None,
    framing: Framing,
    overwrite: bool,
) -> int:
    """Predict the files that ``output_directory`` lacks, and return the number of error rows."""
    models = load_models(sources, thresholds)
    settings = describe_model_settings(models, framing)
    settings["inputs"] = [(str(path), str(path.resolve())) for path in input_paths]
    paths_by_name = {escape_file_name(str(path)): path for path in listing.image_paths}
    with open_parts(output_directory, settings) as writer, ExitStack() as stack:
        finished_files = set() if overwrite else writer.read_finished_files()
        paths = [path for name, path in paths_by_name.items() if name not in finished_files]
        total, finished_count = len(paths_by_name), len(paths_by_name) - len(paths)
        if finished_count:
            log_message(f"Resuming after {finished_count:,} of {total:,} inputs.")
        tables: Iterable[pa.Table] = [build_table(listing.failures, models)]
        if paths:
            stack.enter_context(connect_to_cluster(address))
            predictions = predict_on_cluster(paths, sources, thresholds, framing)
            tables = chain(tables, stack.enter_context(closing(predictions)))
        writer.delete_parts(errors_only=not overwrite)
        error_count = 0
        total += len(listing.failures)
        with show_progress(
            None, "Predicting", total=total, initial=finished_count, unit="file"
        ) as progress_bar:
            for table in tables:
                writer.add_rows(table)
                for row in table.select(["file", "error"]).drop_null().to_pylist():
                    log_message(f"Error: {row['error']} ({row['file']})")
                    error_count += 1
                progress_bar.update(len(table["file"].unique()))
    log_message(f"Wrote {output_directory}.")
    return error_count
