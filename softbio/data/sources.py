"""Combine datasets that each label a subset of a model's attributes under different names."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from softbio.attributes import VISIBILITY_OUTPUTS
from softbio.data.alignment import align_dataset
from softbio.data.dataset import AgeDataset, Dataset
from softbio.errors import DataError
from softbio.models.config import DataSource
from softbio.settings import Settings, UnitInterval

_AGE_BANDS = (30, 42, 54, 66)


def _wrap_string(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Names = Annotated[tuple[str, ...], BeforeValidator(_wrap_string)]


class LabelRule(Settings):
    """Maps a source's labels to one attribute. A bare name or list is shorthand for ``any``."""

    #: Positive if any of these labels is positive.
    any: Names = ()
    #: Otherwise unknown if any of these is positive: "shoes" may be sneakers.
    maybe: Names = ()
    #: Swap positive and negative.
    invert: bool = False

    def apply_to(self, dataset: Dataset) -> tuple[np.ndarray, np.ndarray]:
        """Return the attribute's labels and label mask for ``dataset``."""
        definite = dataset.select_attributes(list(self.any))
        ambiguous = dataset.select_attributes(list(self.maybe))
        is_positive = definite.labels.any(1)
        label_mask = is_positive | (definite.label_mask.all(1) & ~ambiguous.labels.any(1))
        return (is_positive != self.invert) & label_mask, np.asarray(label_mask)


def _wrap_rule(value: Any) -> Any:
    return {"any": value} if isinstance(value, str | list) else value


class Source(Settings):
    """One data set of a recipe."""

    #: A dataset directory or a CSV file, relative to the --data directory.
    path: str
    #: Skip labelled images that are missing.
    allow_missing: bool = False
    #: A rule for each attribute that the source labels. If None, labels are matched by name.
    labels: dict[str, Annotated[LabelRule, BeforeValidator(_wrap_rule)]] | None = None
    #: The name, credit and terms for the model card. Overrides the reader's.
    origin: DataSource | None = None
    #: Whether every image shows one upright full body. Only those are spliced or truncated.
    upright: bool = False
    #: The source's relative weight in an epoch; 0 for its number of training images.
    epoch_pictures: NonNegativeInt = 0
    #: The maximum number of training images per person; 0 for no limit.
    pictures_per_person: NonNegativeInt = 0
    #: Source labels, or "age", to stratify by. An image in a stratum of n has weight n ** -0.5.
    balance: Names = ()
    #: The weight of a validation image. 0 drops the source's validation and test images.
    calibration_weight: NonNegativeFloat = 1.0
    #: The lower bound on age that an age model trains on for images without an age label.
    youngest: NonNegativeInt = 0
    #: The probability of compositing a face onto another image's hair and background.
    transplant: UnitInterval = 0.0
    #: The attributes that the teacher pseudo-labels. If None, all of them.
    taught: Names | None = None
    #: The weight of the pseudo-label in a target that also has a source label.
    teacher_share: UnitInterval = 0.0
    #: The weight of the prompts in the teacher's prediction. Its fitted head has the remainder.
    words_share: UnitInterval = 0.5
    #: The multiplier of the teacher's logits. Above 1, pseudo-labels are closer to 0 or 1.
    sharpness: PositiveFloat = 1.0
    #: A model whose predictions are averaged with the teacher's, for their common attributes.
    assistant: str = ""
    #: The expected positive rate of each unlabelled attribute, among images where it is visible.
    rates: dict[str, Annotated[float, Field(gt=0, lt=1)]] = Field(default_factory=dict)
    #: The path of an earlier source, whose ``rates`` set the teacher's offsets here too.
    rates_from: str = ""


def combine_sources(
    sources: Sequence[Source], datasets: Sequence[Dataset], attributes: list[str]
) -> Dataset:
    """Concatenate ``datasets``, with their labels mapped to ``attributes`` by ``sources``.

    Each keeps its splits, except for images of people who are in an earlier split. The first
    dataset determines the face frame and whether there are ages.
    """
    primary = datasets[0]
    attributes = attributes or primary.attributes
    parts = [_apply_source(*pair, attributes) for pair in zip(sources, datasets, strict=True)]
    if primary.face_frame:
        parts = [align_dataset(part, primary.face_frame) for part in parts]

    def stack_column(get_column: Callable[[Dataset], Any], fill_value: Any = np.nan) -> Any:
        return np.concatenate(
            [
                np.full(len(part), fill_value) if get_column(part) is None else get_column(part)
                for part in parts
            ]
        )

    offsets = np.cumsum([0, *(dataset.people.max() + 1 for dataset in datasets[:-1])])
    origins = [part.source for part in parts]
    combined = Dataset(
        kind="sources",
        source=DataSource(
            name=", ".join(origin.name for origin in origins),
            variant="; ".join(
                f"{origin.name}: {origin.variant}" for origin in origins if origin.variant
            ),
            credit="; ".join(f"{origin.name}, {origin.credit}" for origin in origins),
            terms="; ".join(f"{origin.name}, {origin.terms}" for origin in origins),
            is_custom=any(origin.is_custom for origin in origins),
        ),
        attributes=attributes,
        paths=[path for part in parts for path in part.paths],
        labels=np.vstack([part.labels for part in parts]),
        unknown=np.vstack([~part.label_mask for part in parts]),
        people=np.hstack(
            [part.people + offset for part, offset in zip(parts, offsets, strict=True)]
        ),
        splits=np.hstack([part.splits for part in parts]),
        face_frame=primary.face_frame,
        landmarks=stack_column(lambda part: part.landmarks) if primary.face_frame else None,
        groups={
            name: stack_column(lambda part, name=name: part.groups.get(name), "")  # type: ignore[misc]
            for name in dict.fromkeys(name for part in parts for name in part.groups)
        },
        sampling_weights=stack_column(lambda part: part.sampling_weights),
        calibration_weights=stack_column(lambda part: part.calibration_weights),
        garments=[garments for part in parts for garments in part.garments or [None] * len(part)],
        source_index=np.repeat(np.arange(len(parts)), [len(part) for part in parts]),
        sources=tuple(origins),
    )
    if not isinstance(primary, AgeDataset):
        return combined
    ages = stack_column(lambda part: part.ages if isinstance(part, AgeDataset) else None)
    bounds = [
        part.age_bands if isinstance(part, AgeDataset) else np.full((len(part), 2), np.nan)
        for part in parts
    ]
    return AgeDataset(**vars(combined), ages=ages, age_bounds=np.vstack(bounds))


def _apply_source(source: Source, dataset: Dataset, attributes: list[str]) -> Dataset:
    rules = source.labels
    if rules is None:
        rules = {name: LabelRule(any=(name,)) for name in attributes if name in dataset.attributes}
    for name, rule in rules.items():
        if name not in attributes:
            raise DataError(f"The source {source.path} labels {name!r}, which the recipe lacks.")
        if missing_labels := [
            label for label in rule.any + rule.maybe if label not in dataset.attributes
        ]:
            raise DataError(
                f"{dataset.source.name} has no label {missing_labels[0]!r}, which the recipe "
                f"maps to {name}. Use any of: {', '.join(dataset.attributes)}."
            )
    labels, label_mask = np.zeros((2, len(dataset), len(attributes)), bool)
    for name, rule in rules.items():
        column = attributes.index(name)
        labels[:, column], label_mask[:, column] = rule.apply_to(dataset)
    if source.upright:
        part_columns = np.isin(attributes, VISIBILITY_OUTPUTS[1:])
        labels[:, part_columns] = label_mask[:, part_columns] = True
    strata_values = dataset.select_attributes(
        [name for name in source.balance if name != "age"]
    ).labels
    if "age" in source.balance and isinstance(dataset, AgeDataset):
        strata_values = np.column_stack([strata_values, np.digitize(dataset.ages, _AGE_BANDS)])
    strata = strata_values @ (len(_AGE_BANDS) + 1) ** np.arange(strata_values.shape[1])
    strata = np.unique(strata, return_inverse=True)[1]
    origin = source.origin or dataset.source
    dataset = replace(
        dataset,
        source=origin.model_copy(update={"is_custom": dataset.source.is_custom}),
        attributes=attributes,
        labels=labels,
        unknown=~label_mask,
        soft_labels=None,
        sampling_weights=np.sqrt(len(strata) / np.bincount(strata)[strata]),
        calibration_weights=np.full(len(dataset), source.calibration_weight),
    )
    dropped_rows = np.concatenate(
        [
            np.flatnonzero(dataset.splits == split)[~dataset.get_unseen_mask(split)]
            for split in ("validation", "test")
        ]
    )
    if not source.calibration_weight:
        dropped_rows = np.flatnonzero(dataset.splits != "train")
    train_rows = np.flatnonzero(dataset.splits == "train")
    train_rows = train_rows[np.argsort(dataset.people[train_rows], kind="stable")]
    people = dataset.people[train_rows]
    excess_rows = train_rows[
        np.arange(len(people)) - np.searchsorted(people, people)
        >= (source.pictures_per_person or np.inf)
    ]
    return dataset.select_rows(np.setdiff1d(np.arange(len(dataset)), [*dropped_rows, *excess_rows]))
