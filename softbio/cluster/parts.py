"""A directory of Parquet parts, which also records the files that a job has finished."""

import json
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from softbio.errors import SoftbioError, summarise_error
from softbio.files import write_atomically
from softbio.jobs import hash_settings

_PART_PATTERN = "part-*.parquet"
_ERROR_PART_PATTERN = "part-*-errors.parquet"
# Parquet readers skip names that start with a dot.
_LOCK_FILE = ".lock"
_STAGING_DIRECTORY = ".staging"
_SETTINGS_KEY = b"softbio.settings"
# Buffered rows are written once they reach either limit.
_MAX_BUFFERED_ROWS = 100_000
_MAX_BUFFERED_SECONDS = 60


class PartWriter:
    """Buffers rows and writes them as parts. A part is atomic, and has all rows of its files."""

    def __init__(self, directory: Path, setting_digests: dict[str, str]) -> None:
        self._directory, self._setting_digests = directory, setting_digests
        self._tables: list[pa.Table] = []
        self._last_flush_time = time.monotonic()

    def read_finished_files(self) -> set[str]:
        """Return the names of the files that have rows, other than error rows."""
        finished_files: set[str] = set()
        for path in self._directory.glob(_PART_PATTERN):
            try:
                with pq.ParquetFile(path) as part:
                    metadata = part.schema_arrow.metadata or {}
                    names = part.read(["file"])["file"].to_pylist()
            except (pa.ArrowException, KeyError) as error:
                raise SoftbioError(
                    f"Cannot read {path} ({summarise_error(error)}). Delete it to predict its "
                    "files again."
                ) from error
            stored = json.loads(metadata.get(_SETTINGS_KEY, "{}"))
            digests = self._setting_digests
            if changed := [name for name in digests if stored.get(name) != digests[name]]:
                raise SoftbioError(
                    f"The job in {self._directory} differs in: {', '.join(changed)}. "
                    "Repeat its command, choose another --out, or pass --overwrite."
                )
            if not path.match(_ERROR_PART_PATTERN):
                finished_files.update(names)
        return finished_files

    def delete_parts(self, errors_only: bool) -> None:
        for path in list(
            self._directory.glob(_ERROR_PART_PATTERN if errors_only else _PART_PATTERN)
        ):
            path.unlink()

    def add_rows(self, table: pa.Table) -> None:
        self._tables.append(table)
        is_due = time.monotonic() - self._last_flush_time >= _MAX_BUFFERED_SECONDS
        if is_due or sum(map(len, self._tables)) >= _MAX_BUFFERED_ROWS:
            self.flush()

    def flush(self) -> None:
        # The buffer is emptied first, so that an interrupted flush cannot write a row twice.
        tables, self._tables, self._last_flush_time = self._tables, [], time.monotonic()
        if not tables:
            return
        metadata = {_SETTINGS_KEY: json.dumps(self._setting_digests)}
        table = pa.concat_tables(tables).combine_chunks().replace_schema_metadata(metadata)
        for pattern, rows in (
            (_PART_PATTERN, table.filter(table["error"].is_null())),
            (_ERROR_PART_PATTERN, table.filter(table["error"].is_valid())),
        ):
            if len(rows):
                path = self._directory / _STAGING_DIRECTORY / pattern.replace("*", uuid.uuid4().hex)
                with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
                    pq.write_table(rows, file)
                path.replace(self._directory / path.name)


@contextmanager
def open_parts(directory: Path, settings: Mapping[str, object]) -> Iterator[PartWriter]:
    """Lock ``directory`` and yield its writer. Buffered rows are written even after an error."""
    directory.mkdir(parents=True, exist_ok=True)
    for path in directory.iterdir():
        if not (path.name.startswith(".") or path.match(_PART_PATTERN)):
            raise SoftbioError(
                f"{directory} contains {path.name}, which is not a Parquet part. "
                "Set --out to a new or empty directory."
            )
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(directory / _LOCK_FILE, timeout=0))
        except Timeout:
            raise SoftbioError(
                f"Another process is writing to {directory}. Wait for it to end."
            ) from None
        stack.callback(shutil.rmtree, directory / _STAGING_DIRECTORY, ignore_errors=True)
        writer = PartWriter(directory, hash_settings(settings))
        stack.callback(writer.flush)
        yield writer
