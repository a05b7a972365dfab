"""Delete uploads and results: after ``RETENTION_SECONDS``, when over budget, and at exit."""

import os
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import gradio as gr

from softbio.ui.sessions import SessionStore

RETENTION_SECONDS = 30 * 60
#: The limit on the total size of uploads and downloads.
DISK_BUDGET_BYTES = 4_000_000_000

_CLEANUP_INTERVAL_SECONDS = 60


@contextmanager
def create_private_directory() -> Iterator[Path]:
    """Set Gradio's temporary directory to a per-process one that other users cannot read."""
    with tempfile.TemporaryDirectory(prefix="softbio-", ignore_cleanup_errors=True) as name:
        directory = Path(name).resolve()
        os.environ["GRADIO_TEMP_DIR"] = str(directory)
        yield directory


def is_in_directory(path: object, directory: Path) -> bool:
    """Return whether ``path`` is in ``directory``.

    The check is lexical, because a file system lookup could access a network share.
    """
    return (
        isinstance(path, str)
        and Path(path).is_relative_to(directory)
        and ".." not in Path(path).parts
    )


def evict_oldest_files(directory: Path, budget_bytes: int) -> None:
    """Delete the oldest files in ``directory`` until the rest fit in ``budget_bytes``.

    The hard links to a file count once, and are deleted together.
    """
    links_by_inode: dict[int | Path, list[Path]] = defaultdict(list)
    statuses: dict[int | Path, os.stat_result] = {}
    for path in directory.rglob("*"):
        with suppress(OSError):  # The file was deleted concurrently.
            if path.is_file():
                status = path.stat()
                inode = status.st_ino or path  # Some file systems report 0 for every file.
                links_by_inode[inode].append(path)
                statuses[inode] = status
    excess_bytes = sum(status.st_size for status in statuses.values()) - budget_bytes
    for inode, status in sorted(statuses.items(), key=lambda item: item[1].st_mtime):
        if excess_bytes > 0:
            for path in links_by_inode[inode]:
                path.unlink(missing_ok=True)
            excess_bytes -= status.st_size


def delete_expired(page: gr.Blocks, directory: Path, sessions: SessionStore, now: float) -> None:
    """Delete the files and sessions last used more than ``RETENTION_SECONDS`` before ``now``.

    Gradio's ``delete_cache`` misses uploads that never reached a handler, and a session keeps the
    last value of every output for as long as the server runs.
    """
    cutoff_time = now - RETENTION_SECONDS
    for path in sorted(directory.rglob("*"), reverse=True):
        with suppress(OSError):  # A non-empty directory, or a concurrently deleted file.
            if path.stat().st_mtime < cutoff_time:
                path.rmdir() if path.is_dir() else path.unlink()
    evict_oldest_files(directory, DISK_BUDGET_BYTES)
    sessions.evict_idle(cutoff_time)
    state_holder = page.state_holder
    with state_holder.lock:
        for session_id, last_used in list(state_holder.time_last_used.items()):
            if last_used.timestamp() < cutoff_time:
                state_holder.session_data.pop(session_id, None)
                state_holder.time_last_used.pop(session_id, None)


@contextmanager
def run_periodic_cleanup(
    page: gr.Blocks, directory: Path, sessions: SessionStore
) -> Iterator[None]:
    stop_event = threading.Event()

    def run_cleanup_loop() -> None:
        while not stop_event.wait(_CLEANUP_INTERVAL_SECONDS):
            delete_expired(page, directory, sessions, time.time())

    threading.Thread(target=run_cleanup_loop, daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()
