"""Locate a dataset's label files and images."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from scipy.io import loadmat
from scipy.io.matlab import MatReadError

from softbio.errors import DataError, summarise_error
from softbio.imaging.read import is_image_file
from softbio.progress import log_message


@contextmanager
def convert_parse_errors(
    path: Path, expected: str, hint: str, *error_types: type[Exception]
) -> Iterator[None]:
    """Re-raise ``error_types`` as a ``DataError`` saying that ``path`` is not ``expected``."""
    try:
        yield
    except error_types as error:
        raise DataError(f"{path} is not {expected} ({summarise_error(error)}). {hint}") from error


@contextmanager
def open_mat_file(path: Path, expected: str, squeeze: bool = False) -> Iterator[Any]:
    """Yield the variables in ``path``. Errors in loading or indexing them become ``DataError``."""
    error_types = MatReadError, OSError, ValueError, TypeError, LookupError
    with convert_parse_errors(path, expected, "Download it again.", *error_types):
        yield loadmat(path, squeeze_me=squeeze)


def find_file(files: Sequence[Path], names: Sequence[str]) -> Path:
    """Return the file that matches the earliest of the lower-case ``names``."""
    for name in names:
        for file in files:
            if file.name.lower() == name:
                return file
    raise DataError(
        f"The dataset has no {' or '.join(names)}. Download it into the same directory."
    )


def find_images(
    files: Sequence[Path], stems: Sequence[str], allow_missing: bool = False
) -> tuple[list[Path], list[int]]:
    """Return the image paths for ``stems``, with any extension, and the matched stems' indices.

    All paths come from the directory with the most matches, which excludes masks and unaligned
    originals with the same names.
    """
    expected_stems = set(stems)
    images_by_directory: dict[Path, dict[str, Path]] = defaultdict(dict)
    for file in files:
        if file.stem in expected_stems and is_image_file(file):
            images_by_directory[file.parent][file.stem] = file
    image_directory = max(
        images_by_directory,
        key=lambda directory: (len(images_by_directory[directory]), "align" in directory.name),
        default=None,
    )
    path_by_stem = images_by_directory[image_directory] if image_directory else {}
    check_missing([stem for stem in stems if stem not in path_by_stem], len(stems), allow_missing)
    rows = [row for row, stem in enumerate(stems) if stem in path_by_stem]
    return [path_by_stem[stems[row]] for row in rows], rows


def check_missing(
    missing: Sequence[str],
    total_count: int,
    allow_missing: bool,
    description: str = "pictures are missing",
) -> None:
    """Raise ``DataError`` for ``missing``, or warn if ``allow_missing`` and some files exist."""
    if not missing:
        return
    message = (
        f"{len(missing):,} of the {total_count:,} labelled {description}, such as {missing[0]}."
    )
    if len(missing) == total_count:
        raise DataError(f"{message} Put the pictures in a folder below the labels'.")
    if not allow_missing:
        raise DataError(f"{message} Add them, or pass --allow-missing to go on without them.")
    log_message(f"Warning: {message} Going on without them.")


def describe_variant(paths: Sequence[Path], official_size: int) -> str:
    """Describe how ``paths`` differ from the official download of ``official_size`` images."""
    suffix = Counter(path.suffix.lower() for path in paths).most_common(1)[0][0]
    notes = {"subset": len(paths) < official_size, "WebP copy": suffix == ".webp"}
    return ", ".join(note for note, is_applicable in notes.items() if is_applicable)
