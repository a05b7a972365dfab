"""Federated, central and single-site training on PETA, with its source cameras as four sites.

    python benchmarks/federated.py PETA_DIRECTORY WORK_DIRECTORY [RUN ...]

A RUN is `federated`, `central` or a site's name; the default is all. Finished runs are kept. Every
model is calibrated on the same validation images. The scores are on unseen test people.
"""

import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy.io import loadmat

from softbio.data import read_dataset
from softbio.models.model_io import read_config, read_report
from softbio.training.recipe_file import read_recipe
from softbio.training.train import train_model

RECIPE_PATH = Path(__file__).with_suffix(".toml").resolve()
#: By site, the source numbers in the third column of PETA.mat.
SOURCES_BY_SITE = {"site-a": [3], "site-b": [9], "site-c": [1, 2, 5, 8], "site-d": [4, 6, 7, 10]}
RUN_NAMES = ("federated", "central", *SOURCES_BY_SITE)
ROUND_COUNT = 6


def write_label_files(peta_directory, work_directory):
    """Write each run's label file, from PETA's first partition without its seen test people."""
    dataset = read_dataset(peta_directory)
    sources = loadmat(peta_directory / "PETA.mat")["peta"][0][0][0][:, 2]
    labels = pd.DataFrame(dataset.labels.astype(int), columns=dataset.attributes)
    labels.insert(0, "file", dataset.paths)
    labels = labels.assign(person=dataset.people, split=dataset.splits)
    is_train, is_validation = dataset.splits == "train", dataset.splits == "validation"
    is_held_out = is_validation.copy()
    is_held_out[dataset.splits == "test"] = dataset.get_unseen_mask("test")
    masks = {"coordinator": is_held_out, "central": is_train | is_held_out}
    for site, site_sources in SOURCES_BY_SITE.items():
        is_at_site = np.isin(sources, site_sources)
        masks[site] = (is_at_site & is_train) | is_held_out
        masks[f"federated-{site}"] = is_at_site & (is_train | is_validation)
    work_directory.mkdir(parents=True, exist_ok=True)
    for name, mask in masks.items():
        if not (path := work_directory / f"{name}.csv").exists():
            labels[mask].to_csv(path, index=False)


def train_run(name, work_directory):
    if name != "federated":
        dataset = read_dataset(work_directory / f"{name}.csv")
        # A site may have no positive label for an attribute, which `softbio train` rejects.
        with patch("softbio.training.train.check_both_classes"):
            train_model(read_recipe(str(RECIPE_PATH)), dataset, work_directory / name)
        return
    command = [sys.executable, RECIPE_PATH.parents[1] / "examples/federated/run_local.py"]
    command += [work_directory / f"federated-{site}.csv" for site in SOURCES_BY_SITE]
    command += ["--labels", work_directory / "coordinator.csv", "--out", work_directory / name]
    subprocess.run([*command, "--recipe", RECIPE_PATH, "--rounds", str(ROUND_COUNT)], check=True)


def print_scores(work_directory):
    scores = {}
    for name in filter(lambda name: (work_directory / name).exists(), RUN_NAMES):
        config = read_config(work_directory / name)
        result = read_report(work_directory / name, config).unseen[config.calibration.rule]
        scores[name] = 100 * result.mean_accuracy
        print(f"{name}: mA {scores[name]:.2f}, AUC {result.auc:.3f}, {result.pictures:,} images")
    if scores.keys() >= SOURCES_BY_SITE.keys():
        print(f"Mean of the sites: mA {np.mean([scores[site] for site in SOURCES_BY_SITE]):.2f}")


if __name__ == "__main__":
    peta_directory, work_directory = (Path(name).resolve() for name in sys.argv[1:3])
    write_label_files(peta_directory, work_directory)
    for name in sys.argv[3:] or RUN_NAMES:
        if not (work_directory / name).exists():
            train_run(name, work_directory)
    print_scores(work_directory)
