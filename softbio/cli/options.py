"""Options that several commands share."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from softbio.errors import SoftbioError
from softbio.jobs import ResumableJob, get_journal_path, open_job

if TYPE_CHECKING:
    from softbio.inference.model import Model

ModelSource = Annotated[str, Argument(help="A shipped name, a directory or a Hub repo id.")]
Data = Annotated[Path, Option("--data", help="An extracted dataset directory, or a CSV file.")]
AllowMissing = Annotated[
    bool, Option("--allow-missing", help="Skip labelled images that are missing.")
]
Ignore = Annotated[
    list[str] | None, Option("--ignore", help="A CSV column to ignore. Repeat it for several.")
]
RecipeSource = Annotated[
    str | None,
    Option("--recipe", help="A shipped recipe or a TOML file. Default: the data set's own."),
]
Overrides = Annotated[
    list[str] | None, Option("--set", help="Override a setting: optimizer.warmup=0.1.")
]
AsJson = Annotated[bool, Option("--json", help="Print machine-readable results.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is already at --out.")]
Resume = Annotated[bool, Option("--resume", help="Continue an interrupted run of this command.")]
HideFaces = Annotated[
    bool, Option("--hide-faces", help="Cover the faces that are found in body models' images.")
]
Thresholds = Annotated[
    str | None,
    Option("--thresholds", help="A stored rule to use instead of the default: f1, fpr@10, 0.5."),
]
Models = Annotated[
    list[str] | None,
    Option(
        "--model", "-m", help="A shipped name, directory or Hub repo id. Repeat it for several."
    ),
]
Framing = Annotated[
    Literal["auto", "crop", "scene"],
    Option(help="crop: the image is one full-body crop. scene: detect people."),
]


def check_output_path(output_path: Path | None, overwrite: bool) -> None:
    """Reject an ``output_path`` that is not writable, or exists unless ``overwrite`` is set."""
    if not output_path:
        return
    if output_path.is_dir():
        raise SoftbioError(f"{output_path} is a directory. Pass a file path as the output.")
    if output_path.exists() and not overwrite:
        raise SoftbioError(f"{output_path} exists. Choose another output, or pass --overwrite.")
    check_output_directory(output_path.parent)


def check_output_directory(directory: Path) -> None:
    """Reject a ``directory`` in which no file can be created. A missing one is not created."""
    existing_path = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=existing_path).close()
    except OSError as error:
        raise SoftbioError(
            f"Cannot create a file in {existing_path} ({error.strerror}). Choose another output."
        ) from error


def check_distinct_paths(output_paths: Iterable[Path | None], input_paths: Iterable[Path]) -> None:
    """Reject an output that is, or is inside, another output file, or that is an input.

    Links are followed. Outputs are compared without case, as macOS and Windows compare them.
    """
    outputs = [path for path in output_paths if path]
    keys = [Path(str(path.resolve()).casefold()) for path in outputs]
    key_counts = Counter(keys)
    for path, key in zip(outputs, keys, strict=True):
        if key_counts[key] > 1 or any(parent in key_counts for parent in key.parents):
            raise SoftbioError(f"{path} conflicts with another output. Give each its own path.")
    if existing_outputs := [path for path in outputs if path.exists()]:
        for input_path, path in product(filter(os.path.exists, input_paths), existing_outputs):
            if path.samefile(input_path):
                raise SoftbioError(f"{path} is an input. Choose another path for the output.")


@contextmanager
def open_checked_job(
    output_paths: Sequence[Path],
    input_paths: Sequence[Path],
    resume: bool,
    overwrite: bool,
    output_directory: Path | None = None,
) -> Iterator[ResumableJob]:
    """Check every output, and open a job with its journal beside the first of them."""
    journal_paths = list(map(get_journal_path, output_paths[:1]))
    check_distinct_paths([*output_paths, *journal_paths], input_paths)
    if output_directory:
        check_output_directory(output_directory)
        if any(output_directory.resolve().is_relative_to(path.resolve()) for path in output_paths):
            raise SoftbioError(f"{output_directory} conflicts with an output file. Rename one.")
    for path in output_paths:
        check_output_path(path, overwrite=True)
    with open_job(next(iter(output_paths), None), resume, overwrite) as job:
        for path in filter(Path.exists, output_paths):
            check_output_path(path, job.can_replace(path))
        yield job


def describe_model_settings(models: "Sequence[Model]", framing: str) -> dict[str, object]:
    """Return the settings that determine a person's predictions, by option name."""
    identities = []
    for model in models:
        report = model.report.model_dump(mode="json") if model.report else None
        # The config has the weights' checksum.
        identities.append([model.name, model.config.model_dump(mode="json"), report])
    return {"--model or --thresholds": identities, "--framing": framing}


@contextmanager
def require_extra(extra: str, condition: str = "") -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise SoftbioError(
            f"This command needs {error.name}, from the {extra} extra. "
            f'Install softbio again with it{condition}; in the checkout: pip install ".[{extra}]"'
        ) from error
