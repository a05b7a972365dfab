"""Calibrate and evaluate a model of any task."""

import re
from collections.abc import Iterable

from softbio.data.dataset import Dataset
from softbio.data.splits import CUSTOM_SPLIT_NOTE
from softbio.errors import DataError
from softbio.evaluation import ages, attributes, masks
from softbio.inference.age_model import AgeModel
from softbio.inference.loading import AnyModel
from softbio.inference.model import Model
from softbio.inference.segmenter import Segmenter
from softbio.models.calibration import CalibrationSplit
from softbio.models.config import ParentModel
from softbio.models.report import AnyReport


def calibrate(
    model: Model, dataset: Dataset, split: CalibrationSplit, rule: str, scale: bool = True
) -> Model:
    """Return ``model`` with its calibration refitted on ``split``, for all of its stored rules."""
    check_split(model, dataset)
    if isinstance(model, AgeModel):
        return ages.calibrate(model, dataset.require_ages(), split, rule, scale)
    return attributes.calibrate(model, dataset, split, rule, scale)


def evaluate(model: AnyModel, dataset: Dataset, split: str = "test") -> AnyReport:
    """Score ``model`` on ``split`` of ``dataset``."""
    check_split(model, dataset)
    if isinstance(model, Segmenter):
        return masks.evaluate(model, dataset, split)
    if isinstance(model, AgeModel):
        return ages.evaluate(model, dataset.require_ages(), split)
    return attributes.evaluate(model, dataset, split).apply_averaging()


def check_parent_splits(parents: Iterable[ParentModel], dataset: Dataset) -> None:
    """Raise ``DataError`` if a parent learned from another split of the same benchmark."""
    name, is_resplit = dataset.source.name, CUSTOM_SPLIT_NOTE in dataset.source.variant
    for parent in parents:
        source_names = parent.data.name.split(", ")
        # The variant of several sources reads "NAME: VARIANT; NAME: VARIANT".
        was_resplit = re.search(
            rf"(^|{re.escape(name)}: )[^:]*{CUSTOM_SPLIT_NOTE}", parent.data.variant
        )
        is_same_data = name in source_names if is_resplit else source_names == [name]
        if is_same_data and is_resplit != bool(was_resplit):
            raise DataError(
                f"The start model {parent.name} learned from another split of {name}, so it has "
                f"seen some of these test images. Start from another model, or pass a copy with "
                f"the same split: {parent.data.title}."
            )


def check_split(model: AnyModel, dataset: Dataset) -> None:
    """Raise ``DataError`` if ``model`` learned from another split of the same benchmark."""
    training_source, dataset_source = model.config.data, dataset.source
    if training_source.name == dataset_source.name and (
        CUSTOM_SPLIT_NOTE in training_source.variant
    ) != (CUSTOM_SPLIT_NOTE in dataset_source.variant):
        raise DataError(
            f"{model.name} learned from another split of {dataset_source.name}, so it has seen "
            f"some of these test images. Pass a copy with the same split: {training_source.title}."
        )
