"""Directory traversal, file name sanitising, hashing and atomic writes."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def list_files(root: Path, on_error: Callable[[OSError], object] | None = None) -> list[Path]:
    """List the files under ``root`` recursively, following symlinks and skipping hidden names.

    The error of an unreadable directory is passed to ``on_error``, or raised if that is None.
    """
    files = []
    # By pending directory, the resolved paths of its ancestors and, last, of itself.
    lineages = {root: [str(path.resolve()) for path in (*root.parents, root)]}
    for directory, subdirectories, names in root.walk(
        on_error=on_error or _raise_error, follow_symlinks=True
    ):
        lineage, names_to_visit = lineages.pop(directory), []
        for name in sorted(name for name in subdirectories if not name.startswith(".")):
            path = directory / name
            is_link = path.is_symlink() or path.is_junction()
            resolved_path = str(path.resolve() if is_link else Path(lineage[-1], name))
            if resolved_path not in lineage:  # A link to an ancestor would be a cycle.
                lineages[path] = [*lineage, resolved_path]
                names_to_visit.append(name)
        subdirectories[:] = names_to_visit
        files += [directory / name for name in sorted(names) if not name.startswith(".")]
    return files


def _raise_error(error: OSError) -> None:
    raise error


def to_safe_filename(text: str) -> str:
    """Sanitise ``text`` for a file name. Unicode letters are kept, and separators replaced."""
    return re.sub(r'[\x00-\x1f<>:"/\\|?*]+', "_", text).strip(". ")[:50] or "_"


def hash_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the file ``path``, or of its name if it is unreadable."""
    with suppress(OSError):  # The file's decoder reports it.
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return hashlib.sha256(os.fsencode(path)).hexdigest()


def to_relative_path(path: Path, directory: Path) -> Path:
    """Return ``path`` relative to ``directory``, or absolute if their Windows drives differ."""
    try:
        return Path(os.path.relpath(path, directory))
    except ValueError:
        return path.absolute()


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces ``path`` if the block succeeds, or else is deleted."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"partial-{os.getpid()}-{path.name}")
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        with suppress(OSError):  # It was renamed, or never created.
            temporary_path.unlink()


def delete_partial_files(path: Path) -> None:
    """Delete the temporary files of ``write_atomically(path)`` that killed processes have left."""
    for file in path.parent.glob("partial-*"):
        if re.fullmatch(rf"partial-\d+-{re.escape(path.name)}", file.name):
            file.unlink(missing_ok=True)
