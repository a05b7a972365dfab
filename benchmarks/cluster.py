"""Plain `predict` against `--ray` with two CPU workers, one of which is killed half way.

    python benchmarks/cluster.py CROP_DIRECTORY SCENE_DIRECTORY [PREDICT_OPTION ...]

The 2,000 files are 1,970 person crops, 10 scenes and 20 invalid files, shuffled. Start-up is the
time of the same command for 32 crops.
"""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from softbio.files import list_files

CROP_COUNT = 1_970
SCENE_COUNT = 10
INVALID_COUNT = 20
STARTUP_CROP_COUNT = 32


def copy_files(paths, directory):
    directory.mkdir()
    for index, path in enumerate(paths):
        shutil.copyfile(path, directory / f"{index:04d}{path.suffix}")


def write_inputs(crop_directory, scene_directory, directory):
    rng = random.Random(0)
    crops = rng.sample(list_files(crop_directory), CROP_COUNT)
    scenes = rng.sample(list_files(scene_directory), SCENE_COUNT)
    invalid_paths = [directory / f"invalid-{index}.jpg" for index in range(INVALID_COUNT)]
    for index, path in enumerate(invalid_paths):  # Empty or truncated.
        path.write_bytes(crops[index].read_bytes()[: 10 * index])
    paths = [*crops, *scenes, *invalid_paths]
    rng.shuffle(paths)
    copy_files(paths, directory / "mixed")
    copy_files(crops[:STARTUP_CROP_COUNT], directory / "startup")


def list_workers(process_id):
    """Return the prediction workers that descend from ``process_id``."""
    workers = []
    for child in psutil.Process(process_id).children(recursive=True):
        try:
            if " ".join(child.cmdline()).startswith("ray::MapWorker"):
                workers.append(child)
        except psutil.NoSuchProcess:
            continue
    return workers


def measure_predict(*arguments, kill_after_seconds=None):
    environment = os.environ | {"RAY_OVERRIDE_RESOURCES": '{"CPU": 2, "GPU": 0}'}
    start, command = time.perf_counter(), [sys.executable, "-m", "softbio", "predict", *arguments]
    with subprocess.Popen(command, env=environment) as process:
        if kill_after_seconds:
            time.sleep(kill_after_seconds)
            worker, _ = list_workers(process.pid)
            print(f"Killing a worker at {kill_after_seconds:.0f} s, {worker.memory_info().rss=:,}")
            worker.kill()
    return time.perf_counter() - start


def compare_rows(csv_path, parts_directory):
    """Describe how the Parquet rows differ from the CSV rows."""
    actual = pd.read_parquet(parts_directory)
    expected = pd.read_csv(csv_path, keep_default_na=False, na_values=[""], low_memory=False)
    actual, expected = (
        table.sort_values(["file", "person"], ignore_index=True) for table in (actual, expected)
    )
    assert list(actual) == list(expected)
    assert actual.isna().equals(expected.isna())
    numeric_columns = list(actual.select_dtypes("number"))
    actual_text, expected_text = (
        table.drop(columns=numeric_columns).astype(object).fillna("").to_numpy()
        for table in (actual, expected)
    )
    differences = (actual[numeric_columns] - expected[numeric_columns]).abs().fillna(0).to_numpy()
    return (
        f"{len(actual):,} rows, {actual['status'].value_counts().to_dict()}. "
        f"Text cells that differ: {np.sum(actual_text != expected_text)}. "
        f"Numbers that differ: {np.sum(differences > 1e-9)} of "
        f"{actual[numeric_columns].count().sum():,}, by at most {differences.max():.4f}."
    )


def run_benchmark(directory, options):
    def measure_run(input_name, output_name, *arguments, **kill_options):
        paths = directory / input_name, "--out", directory / output_name
        return measure_predict(*paths, *options, *arguments, **kill_options)

    plain_startup = measure_run("startup", "startup.csv")
    ray_startup = measure_run("startup", "startup-parts", "--ray", "local")
    plain_seconds = measure_run("mixed", "rows.csv") - plain_startup
    kill_time = ray_startup + plain_seconds / 2
    ray_seconds = measure_run("mixed", "parts", "--ray", "local", kill_after_seconds=kill_time)
    ray_seconds -= ray_startup
    print(f"Start-up: plain {plain_startup:.0f} s, Ray {ray_startup:.0f} s.")
    print(f"After it: plain {plain_seconds:.0f} s, Ray {ray_seconds:.0f} s.")
    print(f"Ratio: {ray_seconds / plain_seconds:.2f}.")
    print(compare_rows(directory / "rows.csv", directory / "parts"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        write_inputs(Path(sys.argv[1]), Path(sys.argv[2]), Path(name))
        run_benchmark(Path(name), sys.argv[3:])
