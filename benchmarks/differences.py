"""How often a pair differs, and a model from itself on a shifted crop, for each baseline.

python benchmarks/differences.py DATA/ccp people-resnet18 people-resnet34 [CROP_COUNT]
"""

import sys
import time
from pathlib import Path
from typing import get_args

import numpy as np

import softbio
from softbio.data import read_dataset
from softbio.explain.context import downscale_for_model, occlude_region
from softbio.explain.difference import measure_differences
from softbio.explain.regions import create_band_regions
from softbio.inference.occlusion import Baseline
from softbio.reporting.markdown import format_markdown_table

MAX_SHIFT = 0.04


def shift_crop(crop, rng):
    """Shift ``crop`` along each axis by 1 pixel to ``MAX_SHIFT`` of its width."""
    height, width = crop.shape[:2]
    margin = max(2, round(MAX_SHIFT * width))
    padded = np.pad(crop, ((margin, margin), (margin, margin), (0, 0)), "reflect")
    top, left = margin + rng.choice([-1, 1], 2) * rng.integers(1, margin + 1, 2)
    return padded[top : top + height, left : left + width]


def measure_rates(models, crop_pairs, baseline):
    outcomes, durations = [], []
    for crops in crop_pairs:
        results = [model.predict(crop) for model, crop in zip(models, crops, strict=True)]
        start = time.perf_counter()
        differences = measure_differences(models, results, baseline=baseline).values()
        durations.append(time.perf_counter() - start)
        outcomes.append([item.is_significant for item in differences if any(item.predictions)])
    return [
        f"{sum(map(sum, outcomes))} of {sum(map(len, outcomes))}",
        f"{sum(map(any, outcomes))} of {len(outcomes)}",
        f"{np.median(durations):.2f}",
    ]


def measure_artefacts(models, crops, baseline):
    """Occlude each band. Count the findings that appear, and the band's own that disappear."""
    new_findings, new_colours, removed = [], [], {False: [], True: []}
    for model in models:
        for crop in crops:
            result, image = model.predict(crop), downscale_for_model(crop, model)
            for band in create_band_regions([model], [result]):
                occluded = model.predict(occlude_region(image, band.mask, model, baseline))
                added_specs = []
                for name, before in result.attributes.items():
                    after = occluded.attributes[name]
                    if after.verdict == "yes" and before.verdict == "no":
                        added_specs.append(before.spec)
                    if before.verdict == "yes" and before.spec.parts == band.parts:
                        removed[bool(before.spec.colour)].append(after.verdict != "yes")
                new_findings.append(bool(added_specs))
                new_colours.append(any(spec.colour for spec in added_specs))
    outcomes = new_findings, new_colours, removed[False], removed[True]
    return [f"{sum(values)} of {len(values)}" for values in outcomes]


def main(data_directory, first_name, second_name, crop_count=100):
    dataset = read_dataset(Path(data_directory)).get_split("validation")
    rng = np.random.default_rng(0)
    crops = [dataset.read_image(row) for row in rng.permutation(len(dataset))[: int(crop_count)]]
    models = [softbio.load(name) for name in (first_name, second_name)]
    shifted_pairs = [(crop, shift_crop(crop, rng)) for crop in crops]
    rows, artefact_rows = [], []
    for baseline in get_args(Baseline.__value__):
        artefact_rows.append([baseline, *measure_artefacts(models, crops, baseline)])
        rates = measure_rates(models, zip(crops, crops, strict=True), baseline)
        rows.append([baseline, "The pair", *rates])
        for model in models:
            rates = measure_rates([model, model], shifted_pairs, baseline)
            rows.append([baseline, f"`{model.name}`, shifted", *rates])
    header = ["Baseline", "", "Detected attributes", "Crops", "Median seconds"]
    print(format_markdown_table(header, rows), end="\n\n")
    header = ["Baseline", "Bands that add a finding", "a colour", "Other findings gone", "Colours"]
    print(format_markdown_table(header, artefact_rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
