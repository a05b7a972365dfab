"""Build an age model's config from its recipe and dataset."""

import numpy as np

from softbio.data.dataset import AgeDataset
from softbio.errors import DataError, RecipeError
from softbio.imaging.preprocess import Normalisation
from softbio.inference.loading import load
from softbio.inference.segmenter import Segmenter
from softbio.models.calibration import Calibration
from softbio.models.config import AgeConfig
from softbio.models.face_preprocessing import EmbeddedSegmenter, FacePreprocessing
from softbio.models.intervals import COVERAGE, YEAR_COUNT, QuantileIntervals, TableIntervals
from softbio.training.recipe import AgeRecipe
from softbio.training.task import get_common_config_fields
from softbio.training.teacher.siglip import SIGLIP

_MAX_DISTANCE_CLASSES = 6


def load_segmenter(source: str) -> Segmenter | None:
    if not source:
        return None
    if not isinstance(model := load(source, device="cpu"), Segmenter):
        raise RecipeError(
            f"stages.background_blur={source!r} is not a segmenter. Set it to a segmentation model."
        )
    return model


def build_age_config(
    recipe: AgeRecipe, dataset: AgeDataset, segmenter: Segmenter | None
) -> AgeConfig:
    train = dataset.get_split("train")
    for name in ("train", "validation"):
        if np.isnan(dataset.get_split(name).ages).all():
            raise DataError(
                f"The {name} split of {dataset.source.name} has no age labels. Add some."
            )
    if not train.label_mask.any():
        raise DataError(f"The train split of {dataset.source.name} has no gender labels. Add some.")
    ages = train.ages
    distances = (
        list(recipe.distances) if train.metres is None else _compute_distance_classes(train.metres)
    )
    return AgeConfig(
        **get_common_config_fields(recipe, dataset),
        architecture=recipe.architecture,
        stages=FacePreprocessing(
            equalise=recipe.stages.equalise,
            segmenter=_build_segmenter_config(segmenter) if segmenter else None,
        ),
        attributes=dataset.attributes,
        specs=recipe.resolve_specs(dataset),
        teacher=SIGLIP if recipe.teacher else "",
        face_frame=dataset.face_frame,  # type: ignore[arg-type]
        calibration=Calibration.create_identity(1),
        age_mean=float(np.nanmean(ages)),
        age_deviation=float(np.nanstd(ages)) or 1,
        distances=distances,
        simulated=train.metres is None,
        categories={
            name: sorted(set(values) - {""}) for name, values in dataset.categories.items()
        },
        intervals=QuantileIntervals(
            tails=[(1 - COVERAGE) / 2] * len(distances), weights=[[1] * YEAR_COUNT] * len(distances)
        )
        if recipe.architecture.distribution
        else TableIntervals(ages=[0], half_widths=[[0]] * len(distances)),
    )


def _build_segmenter_config(segmenter: Segmenter) -> EmbeddedSegmenter:
    preprocessing = segmenter.config.preprocessing
    return EmbeddedSegmenter(
        name=segmenter.name,
        architecture=segmenter.config.architecture,
        normalisation=Normalisation(mean=preprocessing.mean, std=preprocessing.std),
    )


def _compute_distance_classes(metres: np.ndarray) -> list[float]:
    """Return the distinct ``metres`` or, if too many, the medians of equal-frequency bins."""
    if len(values := np.unique(metres)) > _MAX_DISTANCE_CLASSES:
        quantiles = (np.arange(_MAX_DISTANCE_CLASSES) + 0.5) / _MAX_DISTANCE_CLASSES
        values = np.unique([float(f"{median:.2g}") for median in np.quantile(metres, quantiles)])
    return values.tolist()
