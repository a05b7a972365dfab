"""The base class of tabs with long jobs. The browser polls a job with follow-up actions."""

import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import FIRST_COMPLETED, wait
from pathlib import Path
from typing import Any, NamedTuple, Protocol, override

import gradio as gr

from softbio.errors import SoftbioError
from softbio.ui.actions import Action, ActionTab
from softbio.ui.controls import ComponentValues
from softbio.ui.job_runner import Job, ProgressCallback

_POLL_SECONDS = 0.4
_QUEUED_TEXT = "Queued: the server is finishing other work first"
# actions.js fills this in from ``Action.progress``.
_STATUS_HTML = """<div class="job-status" hidden><span role="status"></span>
<progress aria-label="Progress"></progress>
<button class="link" data-overrides='{"is_cancelled": true}'>Cancel</button></div>"""


class JobResult(Protocol):
    @property
    def nbytes(self) -> int: ...


class FileResult(NamedTuple):
    """The result of a job that only writes a file."""

    path: Path
    nbytes: int = 0


class JobTab[StateT: Mapping[str, Any]](ActionTab[StateT]):
    """A tab whose jobs continue for as long as its state requests them with ``run_job``.

    The browser restores the state after a reload. Cancel sets the state key ``is_cancelled``.
    """

    has_jobs = True

    def render_results(self, action: Action[StateT]) -> ComponentValues:
        """Like ``render``. A ``SoftbioError`` is passed to ``render_error``."""
        raise NotImplementedError

    @override
    def create_column(self, *classes: str) -> gr.Column:
        with super().create_column(*classes) as column:
            gr.HTML(_STATUS_HTML, js_on_load=None, apply_default_css=False, elem_classes="status")
        return column

    @override
    def render(self, action: Action[StateT]) -> ComponentValues:
        jobs: dict[str, Job] = action.session.cache or {}
        if action.is_follow_up and _poll_jobs(action, jobs):
            return {}
        action.updates_controls = True
        try:
            return self.render_results(action)
        except SoftbioError as error:
            return self.render_error(action, str(error))
        finally:
            for name, job in jobs.items():
                if name not in action.job_names and not job.future.done():
                    job.is_cancelled = True

    def get_finished_result(self, action: Action[StateT], name: str) -> Any:
        """Return the result of the session's job ``name`` for any key, or None."""
        job = (action.session.cache or {}).get(name)
        return (
            job.future.result()
            if job and job.future.done() and not job.future.exception()
            else None
        )

    def run_job[T: JobResult](
        self,
        action: Action[StateT],
        name: str,
        key: object,
        description: str,
        compute: Callable[[Path, ProgressCallback], T],
    ) -> T | None:
        """Return the result of the session's job ``name``, or None while it is unfinished.

        If that job's ``key`` differs, it is cancelled, and ``compute`` is queued. ``compute`` gets
        an empty output directory. Its exception is raised here once, and a later call retries.
        """
        session = action.session
        jobs: dict[str, Job] = session.cache or {}

        def update_cache(_: object = None) -> None:
            futures = [job.future for job in list(jobs.values()) if job.future.done()]
            nbytes = sum(future.result().nbytes for future in futures if not future.exception())
            self.app_context.sessions.set_cache(session, jobs, nbytes)

        job = jobs.get(name)
        is_current = job and job.key == key and job.is_valid
        if action.state.get("is_cancelled") and not (job and is_current and job.future.done()):
            return None
        if not (job and is_current):
            if job:
                job.is_cancelled = True
            directory = Path(tempfile.mkdtemp(dir=self.app_context.directory))
            job = jobs[name] = Job(key, description, directory)
            update_cache()
            job.future.add_done_callback(update_cache)
            self.app_context.job_runner.submit(
                self.name, job, lambda on_progress: compute(directory, on_progress)
            )
        action.job_names.add(name)
        if not job.future.done():
            _request_poll(action, job)
            return None
        if job.future.exception():
            del jobs[name]
        result: T = job.future.result()
        return result


def _poll_jobs(action: Action[Any], jobs: Mapping[str, Job]) -> bool:
    """Wait briefly for the unfinished ``jobs``. Return whether none finished or was cancelled."""
    pending = [job for job in jobs.values() if job.is_valid and not job.future.done()]
    if not pending:
        return False
    for job in pending:
        job.last_polled = time.monotonic()
    if wait([job.future for job in pending], _POLL_SECONDS, FIRST_COMPLETED).done:
        return False
    _request_poll(action, pending[0])
    return True


def _request_poll(action: Action[Any], job: Job) -> None:
    job.last_polled, action.needs_follow_up = time.monotonic(), True
    text = _QUEUED_TEXT if job.is_queued else job.description
    action.progress = {"text": text, "fraction": job.fraction}
