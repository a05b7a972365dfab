"""Collect a session's uploaded images and label file into one directory."""

import re
import shutil
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from softbio.errors import DataError, summarise_error
from softbio.files import list_files
from softbio.imaging.read import MAX_BYTES, is_image_file

MAX_IMAGES = 2_000
MAX_UNPACKED_BYTES = 1_000_000_000

_LABEL_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xlsm", ".xls", ".ods")
_TEXT_SUFFIX = ".txt"
# Excel's prefix is "~$". Gradio may strip the "$" from an upload's name.
_LOCK_FILE_PATTERN = re.compile(r"~\$?")
_TOO_MANY_MESSAGE = (
    "That is {:,} {}, and the page takes {:,}. Use fewer, or run `softbio evaluate --report`."
)


def collect_uploads(
    uploads: Sequence[Path], parent_directory: Path, previous_directory: Path | None = None
) -> Path:
    """Collect ``uploads`` in a new subdirectory of ``parent_directory``, and return that.

    If ``uploads`` have only images or only labels, the files of ``previous_directory`` that they do
    not replace are included. Each upload gets a numbered directory. Hard links preserve each
    upload's modification time, so a link expires with its upload.
    """
    check_count(sum(map(is_image_file, uploads)), "pictures")
    directory = Path(tempfile.mkdtemp(dir=parent_directory))
    previous_files = list_files(previous_directory) if previous_directory else []
    previous_paths = {
        Path(*file.relative_to(parent_directory).parts[1:]): file for file in previous_files
    }
    first_index = 1 + max((int(path.parts[0]) for path in previous_paths), default=-1)
    for index, upload in enumerate(uploads, first_index):
        subdirectory = directory / str(index)
        subdirectory.mkdir()
        if upload.suffix.lower() == ".zip":
            _unpack_archive(upload, subdirectory)
        else:
            (subdirectory / upload.name).hardlink_to(upload)
    files = list_files(directory)
    image_keys = {file.relative_to(directory).parts[1:] for file in filter(is_image_file, files)}
    # A text file beside images may be a readme, so it replaces no labels.
    has_labels = _select_files(files, _LABEL_SUFFIXES) if image_keys else _list_label_files(files)
    if not (image_keys and has_labels):
        for path, file in previous_paths.items():
            if not (path.parts[1:] in image_keys if is_image_file(path) else has_labels):
                (directory / path).parent.mkdir(parents=True, exist_ok=True)
                (directory / path).hardlink_to(file)
    check_count(sum(map(is_image_file, list_files(directory))), "pictures")
    return directory


def find_label_file(directory: Path) -> Path:
    """Return the label file in ``directory``, or raise an error that names the missing upload."""
    files = list_files(directory)
    label_files, image_count = _list_label_files(files), sum(map(is_image_file, files))
    if not label_files:
        raise DataError(
            f"Pictures so far: {image_count:,}. There is no CSV file or workbook of labels yet. "
            "Add one."
        )
    name = label_files[0].name
    if len(label_files) > 1:
        raise DataError(
            f"The upload has both {name!r} and {label_files[1].name!r}. Add the one to use again."
        )
    if label_files[0].stat().st_size > MAX_BYTES // 10:
        raise DataError(f"{name!r} is over {MAX_BYTES // 10**7} MB. Keep fewer rows.")
    if not image_count:
        raise DataError(f"The labels {name!r} have no pictures yet. Add them.")
    return label_files[0]


def copy_example(example_directory: Path, parent_directory: Path) -> Path:
    """Copy ``example_directory`` into ``parent_directory``, and return the copy.

    The Compare tab can then open the images like uploads.
    """
    directory = Path(tempfile.mkdtemp(dir=parent_directory))
    shutil.copytree(example_directory, directory / "0", copy_function=shutil.copyfile)
    return directory


def check_count(count: int, unit: str) -> None:
    if count > MAX_IMAGES:
        raise DataError(_TOO_MANY_MESSAGE.format(count, unit, MAX_IMAGES))


def _list_label_files(files: Sequence[Path]) -> list[Path]:
    # Excel saves "Unicode Text" as .txt, which beside another label file is likely a readme.
    return _select_files(files, _LABEL_SUFFIXES) or _select_files(files, [_TEXT_SUFFIX])


def _select_files(files: Sequence[Path], suffixes: Sequence[str]) -> list[Path]:
    """Return the ``files`` with one of ``suffixes``, except for Excel's lock files."""
    return [
        file
        for file in files
        if file.suffix.lower() in suffixes and not _LOCK_FILE_PATTERN.match(file.name)
    ]


def _unpack_archive(path: Path, directory: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            members_by_path = {
                member_path: member
                for member in archive.infolist()
                if not (member_path := Path(member.filename)).name.startswith(".")
            }
            paths = list(members_by_path)
            selected_paths = [*filter(is_image_file, paths), *_select_files(paths, _LABEL_SUFFIXES)]
            check_count(len(selected_paths) - 1, "pictures")
            # Several text files are annotations or documentation.
            if len(text_paths := _select_files(paths, [_TEXT_SUFFIX])) == 1:
                selected_paths += text_paths
            members = [members_by_path[name] for name in selected_paths]
            existing_bytes = sum(file.stat().st_size for file in list_files(directory.parent))
            if existing_bytes + sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
                raise DataError(f"{path.name!r} unpacks to over 1 GB. Use smaller pictures.")
            archive.extractall(directory, members)
    except (zipfile.BadZipFile, RuntimeError, NotImplementedError, OSError, EOFError) as error:
        raise DataError(
            f"{path.name!r} cannot be unpacked ({summarise_error(error)}). Zip it again."
        ) from error
