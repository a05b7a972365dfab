"""Run ``analyze_files`` on Ray Data, which schedules the tasks and retries a dead worker's."""

import logging
import os
from collections.abc import Generator, Sequence
from contextlib import suppress
from itertools import batched
from math import ceil
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray

from softbio.cluster.tables import build_table
from softbio.detection.subjects import Framing
from softbio.errors import SoftbioError
from softbio.inference.batch import analyze_files
from softbio.inference.loading import load_models

_MIN_FILES_PER_TASK = 16
# Larger jobs get larger tasks, which bounds the driver's bookkeeping.
_MAX_TASK_COUNT = 20_000
# A worker with one model and the detector uses 2 GB. The rest is for further models.
_WORKER_MEMORY_BYTES = 3 * 2**30


class PredictionWorker:
    """A Ray actor. It loads the models once, on its GPU if it has one."""

    def __init__(
        self, sources: Sequence[str], thresholds: str | None, framing: Framing, directory: Path
    ) -> None:
        with suppress(OSError):  # Absolute paths do not need the driver's working directory.
            os.chdir(directory)
        self._models, self._framing = load_models(sources, thresholds), framing

    def __call__(self, batch: pa.Table) -> pa.Table:
        names = [os.fsdecode(name) for task in batch["paths"].to_pylist() for name in task]
        rows = analyze_files(((Path(name), name) for name in names), self._models, self._framing)
        return build_table(rows, self._models)


def predict_on_cluster(
    paths: Sequence[Path], sources: Sequence[str], thresholds: str | None, framing: Framing
) -> Generator[pa.Table, None, None]:
    """Yield the rows of ``paths`` exactly once, in tables of whole files and in any order."""
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.issue_detectors_config.detectors = []  # They would wait for the API server.
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    task_size = max(_MIN_FILES_PER_TASK, ceil(len(paths) / _MAX_TASK_COUNT))
    # Paths travel as bytes, since Arrow rejects a name that is not valid UTF-8.
    tasks = [{"paths": [*task]} for task in batched(map(os.fsencode, paths), task_size)]
    worker_count, worker_resources = plan_workers(ray.nodes())
    try:
        yield from (
            ray.data.from_items(tasks, override_num_blocks=len(tasks))
            .map_batches(
                PredictionWorker,
                fn_constructor_args=(sources, thresholds, framing, Path.cwd()),
                compute=ray.data.ActorPoolStrategy(size=min(worker_count, len(tasks))),
                batch_size=None,
                batch_format="pyarrow",
                **worker_resources,
            )
            .iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0)
        )
    except ray.exceptions.RayError as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise SoftbioError(
            f"A Ray worker failed ({cause}). Every node needs softbio, the models and the images "
            "at the same paths. Repeat the command to continue."
        ) from error


def plan_workers(nodes: Sequence[dict[str, Any]]) -> tuple[int, dict[str, int]]:
    """Return the worker count for ``nodes``, and each worker's resources.

    There is a worker per GPU, or without GPUs one per CPU as far as each node's memory allows.
    """
    node_resources = [node["Resources"] for node in nodes if node["Alive"]]
    if gpu_nodes := [resources for resources in node_resources if resources.get("GPU")]:
        cpus_per_gpu = min(resources.get("CPU", 0) // resources["GPU"] for resources in gpu_nodes)
        gpu_count = sum(resources["GPU"] for resources in gpu_nodes)
        return int(gpu_count), {"num_gpus": 1, "num_cpus": int(cpus_per_gpu)}
    worker_count = sum(
        min(resources.get("CPU", 0), max(1, resources.get("memory", 0) // _WORKER_MEMORY_BYTES))
        for resources in node_resources
    )
    return max(1, int(worker_count)), {"num_cpus": 1}
