"""The runner of long jobs over files: it shows progress, keeps finished work and resumes."""

import hashlib
import json
import os
import signal
import sqlite3
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from softbio import __version__
from softbio.errors import SoftbioError, summarise_error
from softbio.files import delete_partial_files, hash_file, write_atomically
from softbio.progress import log_message, show_progress

#: Maps input paths to their JSON-serialisable results, in input order and in batches.
type BatchProcessor = Callable[[Sequence[Path]], Iterable[Sequence[Any]]]

_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA synchronous = NORMAL;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS results (input_key TEXT PRIMARY KEY, result TEXT);
CREATE TABLE IF NOT EXISTS state (key TEXT PRIMARY KEY, value BLOB);
COMMIT;
"""
_CHECKPOINT_PREFIX = "checkpoint:"


def get_journal_path(output_path: Path) -> Path:
    return output_path.with_name(f"{output_path.name}.partial")


def hash_settings(settings: Mapping[str, object]) -> dict[str, str]:
    """Return a digest of each of a job's ``settings``, and of the softbio version."""
    return {
        name: hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
        for name, value in {"softbio version": __version__, **settings}.items()
    }


class ResumableJob:
    """A job whose results are committed to an SQLite journal after every batch.

    A result is stored under its input's path and content hash, so a changed input is processed
    again. A resumed job continues at a batch boundary, and so forms the same batches as an
    uninterrupted one. Without a journal, nothing is stored.
    """

    def __init__(self, journal: sqlite3.Connection | None = None, overwrite: bool = False) -> None:
        self._journal, self._overwrite = journal, overwrite
        self._get_input_key = cache(_compute_input_key)
        #: Constant across the runs of one job, and empty without a journal.
        self.id = (self._read_state("id") or b"").decode()
        self.has_started = False

    def run(
        self, paths: Sequence[Path], process: BatchProcessor, description: str
    ) -> Iterator[Any]:
        """Yield the result of each of ``paths``. Only those without one go to ``process``."""
        self.has_started = True
        done_mask = [False] * len(paths)
        if self.count_results():
            done_mask = [self._read_result(path) is not None for path in paths]
            log_message(f"Resuming after {sum(done_mask):,} of {len(paths):,} inputs.")
        pending_paths = [path for path, done in zip(paths, done_mask, strict=True) if not done]
        new_results = self._save_batches(pending_paths, process)
        with show_progress(
            None,
            description,
            total=len(paths),
            initial=sum(done_mask),
            unit="file",
            disable=len(paths) < 2,
        ) as progress_bar:
            for path, is_done in zip(paths, done_mask, strict=True):
                yield self.get_result(path) if is_done else next(new_results)
                progress_bar.update(not is_done)

    def get_result(self, path: Path) -> Any:
        """Return the stored result of ``path``, which ``run`` must have yielded."""
        return json.loads(self._read_result(path) or "")

    def count_results(self) -> int:
        return self._read_value("SELECT count(*) FROM results") or 0

    def count_checkpoints(self) -> int:
        query = "SELECT count(*) FROM state WHERE key LIKE ?"
        return self._read_value(query, f"{_CHECKPOINT_PREFIX}%") or 0

    def read_checkpoint(self, path: Path) -> bytes | None:
        """Return the saved state of the partly processed input ``path``, if any."""
        if not self._journal:
            return None
        return self._read_state(_CHECKPOINT_PREFIX + self._get_input_key(path))

    def write_checkpoint(self, path: Path, serialise_state: Callable[[], bytes]) -> None:
        """Save the state of the input ``path``. It replaces the checkpoint of any other input."""
        if self._journal:
            key, state = _CHECKPOINT_PREFIX + self._get_input_key(path), serialise_state()
            with self._journal:
                query = "DELETE FROM state WHERE key LIKE ?"
                self._journal.execute(query, [f"{_CHECKPOINT_PREFIX}%"])
                self._write_state(key, state)

    def can_replace(self, output_path: Path) -> bool:
        """Return whether ``--overwrite`` is set, or this job wrote what is at ``output_path``."""
        if self._overwrite:
            return True
        return self._read_state(_compute_output_key(output_path, output_path)) is not None

    @contextmanager
    def write_output(self, output_path: Path) -> Iterator[Path]:
        """Yield a temporary path like ``write_atomically``, and record the output as this job's."""
        delete_partial_files(output_path)
        with write_atomically(output_path) as temporary_path:
            yield temporary_path
            if output_path.exists() and not self.can_replace(output_path):
                raise SoftbioError(
                    f"Another process created {output_path}. Move it, or pass --overwrite."
                )
            self._write_state(_compute_output_key(output_path, temporary_path), b"")

    def register_settings(self, settings: Mapping[str, object]) -> None:
        """Store the ``settings`` that determine the results, or check them against the stored."""
        digests = hash_settings(settings)
        if self.count_results() or self.count_checkpoints():
            stored_digests = json.loads(self._read_state("settings") or "{}")
            if changed := [name for name in digests if stored_digests.get(name) != digests[name]]:
                raise SoftbioError(
                    f"The unfinished job differs in: {', '.join(changed)}. Repeat its command, or "
                    "replace --resume with --overwrite to start again."
                )
        self._write_state("settings", json.dumps(digests).encode())

    def _save_batches(self, paths: Sequence[Path], process: BatchProcessor) -> Iterator[Any]:
        remaining_paths = iter(paths)
        for results in process(paths):
            if self._journal:
                rows = [
                    (self._get_input_key(next(remaining_paths)), json.dumps(result))
                    for result in results
                ]
                with self._journal:
                    self._journal.executemany("REPLACE INTO results VALUES (?, ?)", rows)
            yield from results

    def _read_result(self, path: Path) -> str | None:
        query = "SELECT result FROM results WHERE input_key = ?"
        return self._read_value(query, self._get_input_key(path))

    def _read_state(self, key: str) -> bytes | None:
        return self._read_value("SELECT value FROM state WHERE key = ?", key)

    def _write_state(self, key: str, value: bytes) -> None:
        if self._journal:
            with self._journal:
                self._journal.execute("REPLACE INTO state VALUES (?, ?)", [key, value])

    def _read_value(self, query: str, *parameters: str) -> Any:
        row = self._journal.execute(query, parameters).fetchone() if self._journal else None
        return row[0] if row else None


@contextmanager
def open_job(output_path: Path | None, resume: bool, overwrite: bool) -> Iterator[ResumableJob]:
    """Open the job whose journal is beside ``output_path``, and delete the journal on success.

    After an error, Ctrl-C or SIGTERM, log what the journal has kept.
    """
    if not output_path:
        if resume:
            raise SoftbioError("--resume continues a job that writes a file. Pass its --out.")
        yield ResumableJob()
        return
    journal_path = get_journal_path(output_path)
    journal_path.parent.mkdir(parents=True, exist_ok=True)
    is_obsolete = False
    try:
        with closing(sqlite3.connect(journal_path, timeout=0)) as journal, _interrupt_on_sigterm():
            journal.executescript(_SCHEMA)
            if not resume:
                _reset_journal(journal, journal_path, overwrite)
            with journal:
                query = "INSERT OR IGNORE INTO state VALUES ('id', ?)"
                journal.execute(query, [uuid.uuid4().hex.encode()])
            job = ResumableJob(journal, overwrite)
            try:
                yield job
                is_obsolete = True
            except BaseException:
                if (summary := _describe_progress(job)) and job.has_started:
                    log_message(
                        f"Stopped. {journal_path} keeps {summary}. "
                        "Repeat the command with --resume to continue."
                    )
                is_obsolete = not summary
                raise
    except sqlite3.Error as error:
        hint = {
            sqlite3.SQLITE_BUSY: "Another process is running this job. Wait for it to end.",
            sqlite3.SQLITE_FULL: "Free some disk space, and pass --resume.",
        }.get(getattr(error, "sqlite_errorcode", 0), "Check the disk, or delete the file.")
        raise SoftbioError(
            f"Cannot use the journal {journal_path} ({summarise_error(error)}). {hint}"
        ) from error
    finally:
        if is_obsolete:
            journal_path.unlink(missing_ok=True)


def _reset_journal(journal: sqlite3.Connection, journal_path: Path, overwrite: bool) -> None:
    if summary := _describe_progress(ResumableJob(journal)):
        if not overwrite:
            raise SoftbioError(
                f"{journal_path} keeps {summary} of an unfinished job. "
                "Pass --resume to continue it, or --overwrite to start again."
            )
        log_message(f"Starting again, without the unfinished job in {journal_path}.")
    journal.executescript("BEGIN; DELETE FROM results; DELETE FROM state; COMMIT;")


def _describe_progress(job: ResumableJob) -> str:
    """Describe the work that ``job`` has stored, or return "" if there is none."""
    parts = []
    if result_count := job.count_results():
        parts.append(f"the results of {result_count:,} input{'s' if result_count > 1 else ''}")
    if job.count_checkpoints():
        parts.append("a clip's checkpoint")
    return " and ".join(parts)


@contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    """Handle SIGTERM, which job schedulers send, like Ctrl-C."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, previous_handler)
        yield


def _encode_path(path: Path) -> str:
    """Encode ``path`` for SQLite, which rejects a name with undecodable bytes."""
    return os.fsencode(path).hex()


def _compute_output_key(output_path: Path, content_path: Path) -> str:
    return f"output:{_encode_path(output_path.resolve())}:{hash_file(content_path)}"


def _compute_input_key(path: Path) -> str:
    return f"{_encode_path(path)}:{hash_file(path)}"
