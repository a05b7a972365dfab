"""Time the library and the CLI against a baseline revision, and the API without a baseline.

    python benchmarks/speed.py REVISION PETA

PETA is that data set's directory. It supplies crops that were not used for tuning.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from gradio_client import Client, handle_file
from PIL import Image
from server import run_app

from softbio.data import read_dataset
from softbio.reporting.markdown import format_markdown_table
from softbio.resources import get_bundled_path

MODELS = [f"{family}-resnet{depth}" for family in ("peta", "celeba") for depth in (18, 34)]
MODELS.append("utkface-efficientnet-b3")
MODEL_OPTIONS = [part for name in MODELS for part in ("-m", name)]
WORKER_SCRIPT = f"""
import sys, time, softbio
for path in sys.stdin:
    start = time.perf_counter()
    softbio.analyze(path.strip(), {MODELS})
    print(time.perf_counter() - start, flush=True)
"""


def prepare_inputs(peta, directory):
    """Return the image paths to time by category, and a directory of 1,000 crops from ``peta``."""
    paths, assets = read_dataset(peta).get_split("test").paths, get_bundled_path("assets")
    (directory / "crops").mkdir()
    crops = [
        shutil.copy(paths[index], directory / "crops")
        for index in np.random.default_rng(1).choice(len(paths), 1000, replace=False)
    ]
    street = Image.open(assets / "street.jpg")
    street.resize((4000, 3000), Image.Resampling.LANCZOS).save(directory / "large.jpg", quality=95)
    Image.fromarray(np.tile(street, (3, 3, 1))).save(directory / "crowd.jpg", quality=95)
    return {
        "A crop": crops[:41],
        "A portrait": [assets / "portrait.jpg"] * 5,
        "A street of 8 people": [assets / "street.jpg"] * 5,
        "That street in 12 MP": [directory / "large.jpg"] * 7,
        "A crowd of 72": [directory / "crowd.jpg"],
    }, directory / "crops"


def measure_library(trees, images):
    """Time ``images`` on both ``trees``, interleaved so that load spikes affect both equally."""

    def measure_analyze(worker, path):
        print(path, file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        workers = [
            stack.enter_context(
                subprocess.Popen([sys.executable, "-c", WORKER_SCRIPT], cwd=tree, **pipes)
            )
            for tree in trees
        ]
        for path in [*images["A portrait"][:2], *images["A crop"][:3]]:
            [measure_analyze(worker, path) for worker in workers]
        return {
            f"`analyze`: {kind[0].lower()}{kind[1:]}": np.median(
                [[measure_analyze(worker, path) for worker in workers] for path in paths], 0
            )
            for kind, paths in images.items()
        }


def measure_process(tree, *arguments):
    start = time.perf_counter()
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    subprocess.run([sys.executable, *arguments], cwd=tree, check=True, **streams)
    return time.perf_counter() - start


def measure_cli(trees, images, crops):
    def measure_predict(path, round_count, *options):
        arguments = "-m", "softbio", "predict", path, "--csv", *options
        return np.median(
            [[measure_process(tree, *arguments) for tree in trees] for _ in range(round_count)], 0
        )

    return {
        '`python -c "import timm"`': [
            statistics.median(measure_process(trees[1], "-c", "import timm") for _ in range(3))
        ]
        * 2,
        "`predict`, cold: a crop, default models": measure_predict(
            get_bundled_path("assets") / "pedestrian-red.png", 3
        ),
        "`predict`, cold: the 12 MP street": measure_predict(
            images["That street in 12 MP"][0], 1, *MODEL_OPTIONS
        ),
        "`predict`: 1,000 crops": measure_predict(crops, 1, *MODEL_OPTIONS),
    }


def measure_api(images):
    def measure_request(path):
        start = time.perf_counter()
        client.predict(handle_file(path), models=MODELS, api_name="/predict")
        return time.perf_counter() - start

    with run_app() as (address, _):
        client = Client(address, verbose=False)
        return [
            [kind, f"{statistics.median(map(measure_request, paths[:9])):.3f}"]
            for kind, paths in images.items()
        ]


if __name__ == "__main__":
    root = Path(__file__).parents[1]
    with tempfile.TemporaryDirectory() as name:
        (baseline_tree := Path(name, "earlier")).mkdir()
        archive = subprocess.check_output(["git", "archive", sys.argv[1]], cwd=root)
        subprocess.run(["tar", "-x", "-C", baseline_tree], input=archive, check=True)
        os.environ.pop("PYTHONPATH", None)
        images, crops = prepare_inputs(Path(sys.argv[2]), Path(name))
        times = measure_library([baseline_tree, root], images) | measure_cli(
            [baseline_tree, root], images, crops
        )
        rows = (
            [label, f"{old:.3f}", f"{new:.3f}", f"{old / new:.1f}"]
            for label, (old, new) in times.items()
        )
        print(
            format_markdown_table(["Seconds", sys.argv[1], "Now", "Times as fast"], rows),
            end="\n\n",
        )
        print(format_markdown_table(["`/predict`", "Seconds"], measure_api(images)))
