"""Run the page's long jobs in background threads, so that they outlive a request."""

import contextvars
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

#: A job that its page has not polled for this long runs only if no polled job is waiting.
DETACH_SECONDS = 3
#: A job that its page has not polled for this long is cancelled.
ABANDON_SECONDS = 5 * 60

_WAIT_SECONDS = 0.05

#: Takes the completed fraction. It blocks while the job is queued, and raises if it is cancelled.
type ProgressCallback = Callable[[float], None]


class JobCancelled(BaseException):
    """Unwinds a job's thread. ``except Exception`` around one input must not catch it."""


@dataclass(eq=False)
class Job:
    """One computation of one session."""

    #: The inputs that determine the result.
    key: object
    #: The progress text.
    description: str
    output_directory: Path
    future: Future[Any] = field(default_factory=Future)
    fraction: float = 0
    is_queued: bool = False
    is_cancelled: bool = False
    last_polled: float = field(default_factory=time.monotonic)
    #: The files in ``output_directory`` at completion.
    output_paths: list[Path] = field(default_factory=list)

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self.last_polled

    @property
    def is_valid(self) -> bool:
        """Whether the job is not cancelled, and none of its output files has expired."""
        return not self.is_cancelled and all(path.exists() for path in self.output_paths)


class JobRunner:
    """Runs one job at a time per queue, in submission order."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: By queue name, the unfinished jobs and their threads.
        self._queues: dict[str, dict[Job, threading.Thread]] = {}
        self._running_jobs: dict[str, Job] = {}

    def submit(
        self, queue_name: str, job: Job, compute: Callable[[ProgressCallback], object]
    ) -> None:
        """Queue ``compute``. Its result or exception is set on ``job.future``."""

        def on_progress(fraction: float) -> None:
            job.fraction = fraction
            while not self._try_acquire(queue_name, job):
                time.sleep(_WAIT_SECONDS)

        def run_job() -> None:
            try:
                on_progress(0)
                result = compute(on_progress)
                job.output_paths = list(job.output_directory.iterdir())
                job.future.set_result(result)
            except JobCancelled:
                job.is_cancelled = True
            except Exception as error:
                job.future.set_exception(error)
            finally:
                with self._lock:
                    del self._queues[queue_name][job]

        # ZeroGPU reads the user's quota token from the request's context variables.
        thread = threading.Thread(target=contextvars.copy_context().run, args=[run_job])
        with self._lock:
            self._queues.setdefault(queue_name, {})[job] = thread
            thread.start()

    def shutdown(self) -> None:
        """Cancel and join all jobs. The process aborts if it exits while a thread runs torch."""
        with self._lock:
            entries = [entry for queue in self._queues.values() for entry in queue.items()]
        for job, _ in entries:
            job.is_cancelled = True
        for _, thread in entries:
            thread.join()

    def _try_acquire(self, queue_name: str, job: Job) -> bool:
        """Return whether ``job`` may run. A detached job releases the queue to a polled one."""
        if job.is_cancelled or job.idle_seconds > ABANDON_SECONDS:
            raise JobCancelled
        with self._lock:
            queue, running_job = self._queues[queue_name], self._running_jobs.get(queue_name)
            if running_job is job or running_job not in queue:
                running_job = min(queue, key=lambda other: other.idle_seconds > DETACH_SECONDS)
                self._running_jobs[queue_name] = running_job
            job.is_queued = running_job is not job
        return not job.is_queued
