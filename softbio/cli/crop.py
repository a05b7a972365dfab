"""The crop command."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from softbio.errors import PictureError, SoftbioError
from softbio.progress import log_message

_MIN_HEIGHT = 64
_MAX_PEOPLE = 100


def crop(
    photo_directory: Annotated[
        Path, Argument(metavar="PHOTOS", help="A directory of photos, searched recursively.")
    ],
    output_directory: Annotated[
        Path, Option("--out", "-o", help="A new or empty directory for the crops.")
    ],
    min_height: Annotated[
        int, Option(min=1, help="The minimum person height, in pixels.")
    ] = _MIN_HEIGHT,
    max_people: Annotated[
        int, Option(min=1, help="Keep the largest people of each photo.")
    ] = _MAX_PEOPLE,
) -> None:
    """Crop the people in photos, for labelling or training."""
    if not crop_photos(photo_directory, output_directory, min_height, max_people, print):
        raise Exit(1)


def crop_photos(
    photo_directory: Path,
    output_directory: Path,
    min_height: int = _MIN_HEIGHT,
    max_people: int = _MAX_PEOPLE,
    report: Callable[[str], object] = log_message,
) -> bool:
    """Write the crops and ``report`` their count. Return whether every photo was readable."""
    from softbio.data.crops import INDEX_FILE, write_crops
    from softbio.imaging.read import FORMAT_NAMES
    from softbio.inference.batch import list_images

    if not photo_directory.is_dir():
        raise SoftbioError(f"{photo_directory} is not a directory. Give a directory of photos.")
    if output_directory.is_file() or any(output_directory.glob("*")):
        raise SoftbioError(f"{output_directory} is not an empty directory. Choose another one.")
    listing = list_images([photo_directory])
    if listing.skip_message:
        log_message(listing.skip_message)
    for failure in listing.failures:
        log_message(f"Error: {failure.error} ({failure.file})")
    if not listing.image_paths:
        raise PictureError(f"There is no image in {photo_directory}. Use {FORMAT_NAMES} files.")
    crop_count, unreadable_count = write_crops(
        listing.image_paths, photo_directory, output_directory, min_height, max_people
    )
    report(f"Crops: {crop_count:,}, listed in {output_directory / INDEX_FILE}.")
    return not (unreadable_count or listing.failures)
