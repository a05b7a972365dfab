"""Analyse image files in batches, with memory use independent of the file count."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, islice
from pathlib import Path

from softbio.detection.subjects import Framing, SearchOptions
from softbio.errors import SoftbioError, summarise_error
from softbio.files import list_files
from softbio.imaging.read import (
    Pixels,
    has_multiple_frames,
    is_image_file,
    is_video_file,
    read_image,
)
from softbio.inference.analysis import predict_subjects
from softbio.inference.cropping import detect_and_crop
from softbio.inference.model import Model
from softbio.inference.results import Subject

STATUS_NO_PERSON = "nobody found"
#: A hidden file of this name marks an overlay directory, whose images are not inputs.
OVERLAY_MARKER = ".softbio-overlays"
_FIRST_FRAME_NOTE = "Only the first frame was read."

# A batch is processed once it reaches either limit.
_MAX_BATCH_SIZE = 16
_MAX_BATCH_BYTES = 4_000_000
# The number of images decoded in background threads during inference.
_PREFETCH_COUNT = 2


@dataclass(frozen=True)
class Row:
    """An output row: one person, or one file that failed or has no detections."""

    file: str
    #: The 1-based person number within the image.
    person: int | None = None
    subject: Subject | None = None
    error: str | None = None
    #: The name of the person's overlay directory, if overlays were written.
    overlays: str | None = None
    #: The file's index in the input list.
    index: int = 0
    #: The decoded image, which stays in memory for the lifetime of the row.
    photo: Pixels | None = field(default=None, repr=False, compare=False)
    #: Messages about the file, besides those of ``subject``.
    file_notes: tuple[str, ...] = ()

    @property
    def notes(self) -> list[str]:
        return [*(self.subject.notes if self.subject else ()), *self.file_notes]

    @property
    def status(self) -> str:
        return "error" if self.error else "ok" if self.subject else STATUS_NO_PERSON


@dataclass(frozen=True)
class Listing:
    """The image paths, skipped paths and errors of a directory scan."""

    image_paths: list[Path] = field(default_factory=list)
    #: Files without an image extension, and overlays written by softbio.
    skipped_paths: list[Path] = field(default_factory=list)
    #: An error row per unreadable directory.
    failures: list[Row] = field(default_factory=list)

    @property
    def skip_message(self) -> str:
        """A summary of ``skipped_paths``, or "" if it is empty."""
        if not self.skipped_paths:
            return ""
        message = (
            "Skipped files (not images, or overlays written by softbio): "
            f"{len(self.skipped_paths):,}, such as {self.skipped_paths[0]}."
        )
        if any(map(is_video_file, self.skipped_paths)):
            message += " A clip is read only if it is named."
        return message


def escape_file_name(name: str) -> str:
    """Escape the undecodable bytes in ``name``, so that it is valid UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def list_images(sources: Iterable[Path]) -> Listing:
    """List the files in ``sources``, and the non-hidden images under its directories."""
    listing = Listing()
    is_overlay_directory = cache(lambda directory: (directory / OVERLAY_MARKER).exists())

    def add_failure(error: OSError) -> None:
        message = f"The directory cannot be read ({error.strerror}). Check its permissions."
        listing.failures.append(Row(error.filename, error=message))

    for source in sources:
        if not source.is_dir():
            listing.image_paths.append(source)
            continue
        for file in list_files(source, add_failure):
            is_input = is_image_file(file) and not is_overlay_directory(file.parent)
            (listing.image_paths if is_input else listing.skipped_paths).append(file)
    return listing


def is_clip_source(path: Path) -> bool:
    """Return whether ``path`` is read as a clip if the user names it."""
    return is_video_file(path) or (path.suffix.lower() == ".gif" and has_multiple_frames(path))


def analyze_files(
    files: Iterable[tuple[Path, str]], models: Sequence[Model], framing: Framing
) -> Iterator[Row]:
    """Yield a row per person for each (path, display name) pair in ``files``, in order.

    An image that fails or has no detections yields one row with that status.
    """
    for batch in analyze_batches(files, models, framing):
        yield from chain.from_iterable(batch)


def analyze_batches(
    files: Iterable[tuple[Path, str]], models: Sequence[Model], framing: Framing
) -> Iterator[list[list[Row]]]:
    """Yield the rows of ``analyze_files`` by batch, as a list of rows per file."""
    search = SearchOptions(framing)

    def analyze_batch(batch: list[_DecodedImage]) -> list[list[Row]]:
        try:
            subjects_per_image = detect_and_crop(
                [decoded.pixels.result() for decoded in batch], models, search
            )
            subjects = iter(predict_subjects([*chain(*subjects_per_image)], models))
        except Exception as error:  # A decoder error in one file must not abort the others.
            if len(batch) > 1:
                return [rows for decoded in batch for rows in analyze_batch([decoded])]
            message = f"{batch[0].path.name!r} could not be analysed ({summarise_error(error)})."
            message = str(error) if isinstance(error, SoftbioError) else message
            return [[Row(batch[0].name, error=message)]]
        return [
            decoded.build_rows(list(islice(subjects, len(image_subjects))))
            for decoded, image_subjects in zip(batch, subjects_per_image, strict=True)
        ]

    batch: list[_DecodedImage] = []
    for decoded in _prefetch_images(files):
        batch.append(decoded)
        if (
            len(batch) == _MAX_BATCH_SIZE
            or sum(decoded.nbytes for decoded in batch) >= _MAX_BATCH_BYTES
        ):
            yield analyze_batch(batch)
            batch = []
    if batch:
        yield analyze_batch(batch)


@dataclass(frozen=True)
class _DecodedImage:
    index: int
    path: Path
    name: str
    pixels: Future[Pixels]

    @property
    def nbytes(self) -> int:
        return 0 if self.pixels.exception() else self.pixels.result().nbytes

    def build_rows(self, subjects: Sequence[Subject]) -> list[Row]:
        notes = (_FIRST_FRAME_NOTE,) if has_multiple_frames(self.path) else ()
        photo = self.pixels.result()
        return [
            Row(self.name, number, subject, index=self.index, photo=photo, file_notes=notes)
            for number, subject in enumerate(subjects, 1)
        ] or [Row(self.name, file_notes=notes)]


def _prefetch_images(files: Iterable[tuple[Path, str]]) -> Iterator[_DecodedImage]:
    pending: deque[_DecodedImage] = deque()
    with ThreadPoolExecutor(_PREFETCH_COUNT) as executor:
        for index, (path, name) in enumerate(files):
            pending.append(
                _DecodedImage(
                    index, path, escape_file_name(name), executor.submit(read_image, path)
                )
            )
            if len(pending) > _PREFETCH_COUNT:
                yield pending.popleft()
        yield from pending
