"""Benchmark occlusion. Each command takes --model.

python benchmarks/occlusion.py settings DATA  # deletion and insertion by window, stride, baseline
python benchmarks/occlusion.py methods DATA   # the same by method
python benchmarks/occlusion.py captum         # time against Captum

DATA holds the data sets. The first two use CCP's validation images; Ctrl-C ends them early.
"""

import argparse
import statistics
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import softbio
from softbio.data import read_dataset
from softbio.evaluation.faithfulness import summarise_cases
from softbio.explain.methods import build_heatmaps
from softbio.imaging.read import read_image
from softbio.inference.occlusion import (
    DEFAULT_SETTINGS,
    OcclusionSettings,
    compute_occlusion_maps,
    create_baseline,
)
from softbio.models.cam_methods import METHODS
from softbio.progress import show_progress
from softbio.reporting.markdown import format_markdown_table
from softbio.resources import get_bundled_path

CANDIDATES = (
    OcclusionSettings(32, 1, "blur"),
    OcclusionSettings(32, 2, "blur"),
    OcclusionSettings(32, 2, "mean"),
    OcclusionSettings(72, 2, "blur"),
)


def compute_candidate_heatmaps(settings, model, crop):
    return build_heatmaps(model, crop, compute_occlusion_maps(model, crop, settings))


def compare_methods(model, methods, data_root, image_count):
    """Print deletion and insertion for one random present attribute per validation image."""
    dataset = read_dataset(data_root / "ccp").get_split("validation")
    rng, tables = np.random.default_rng(0), []
    with suppress(KeyboardInterrupt):
        for row in show_progress(rng.permutation(len(dataset))[:image_count].tolist(), "Images"):
            crop = dataset.read_image(row)
            predictions = model.predict(crop).attributes
            if names := [name for name, prediction in predictions.items() if prediction.present]:
                table = softbio.evaluate_faithfulness(
                    model, [crop], methods, attributes=rng.choice(names), per_case=True, seed=row
                )
                tables.append(table.assign(crop=row))
    cases = pd.concat(tables)
    print(summarise_cases(cases).round(3).to_string())
    metrics = ["deletion", "insertion"]
    cases[metrics] -= cases.groupby("crop")[metrics].transform("first")
    print("\nPaired differences from the first row:")
    print(summarise_cases(cases).round(3).to_string())


def create_captum_call(model, crop, settings=DEFAULT_SETTINGS):
    """Return a function of a column that runs Captum with the windows and baseline of ``settings``.

    The windows are identical if the grid divides the input. Otherwise their count is.
    """
    from captum.attr import Occlusion

    preprocessing = model.config.preprocessing
    shape = preprocessing.height, preprocessing.width
    strides = -(-np.array(shape) // settings.get_grid_shape(*shape))
    image, baseline = model.to_input(
        [crop, create_baseline(crop, settings.baseline, preprocessing)]
    )

    def run_captum(column, batch_size=1):
        with torch.no_grad():
            return Occlusion(model.runner.network).attribute(
                image[None],
                sliding_window_shapes=(3, *(strides * settings.window_size).tolist()),
                strides=(3, *strides.tolist()),
                baselines=baseline[None],
                target=column,
                perturbations_per_eval=batch_size,
            )[0, 0]

    return run_captum


def compare_with_captum(model, round_count):
    crop = read_image(get_bundled_path("assets") / "pedestrian-red.png")
    run_captum, map_count = create_captum_call(model, crop), len(model.heatmap_names)
    calls = {
        f"softbio: {map_count} full-size maps": lambda: list(
            softbio.compute_heatmaps(model, crop, "occlusion").values()
        ),
        **{
            f"Captum: one map, perturbations_per_eval={size}": partial(run_captum, 0, size)
            for size in (1, 8, 32)
        },
    }
    durations = {name: [] for name in calls}
    model.predict(crop)  # Builds the fused network.
    for _ in range(round_count):  # Interleaved, so that load spikes affect all calls equally.
        for name, call in calls.items():
            start = time.perf_counter(), time.process_time()
            call()
            durations[name].append((time.perf_counter() - start[0], time.process_time() - start[1]))
    medians = {
        name: np.array([statistics.median(values) for values in zip(*pairs, strict=True)])
        for name, pairs in durations.items()
    }
    reference, default_call, *_ = medians.values()
    medians[f"Captum: {map_count} default calls, extrapolated"] = map_count * default_call
    rows = (
        [name, f"{seconds[0]:.2f}", *(f"{ratio:.1f}" for ratio in seconds / reference)]
        for name, seconds in medians.items()
    )
    print(format_markdown_table(["", "Seconds", "Times softbio's", "The same in CPU time"], rows))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=["settings", "methods", "captum"])
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--model", default="people-resnet18")
    parser.add_argument("--images", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.command != "captum" and not arguments.data:
        parser.error(f"{arguments.command} requires DATA")
    model = softbio.load(arguments.model, device="cpu")
    if arguments.command == "captum":
        compare_with_captum(model, arguments.rounds)
        return
    candidates = {"Grad-CAM": softbio.compute_heatmaps} | {
        f"{settings.cell_count} cells, window {settings.window_size}, {settings.baseline}": partial(
            compute_candidate_heatmaps, settings
        )
        for settings in CANDIDATES
    }
    methods = candidates if arguments.command == "settings" else METHODS
    compare_methods(model, methods, arguments.data, arguments.images)


if __name__ == "__main__":
    main()
