"""Take an audit's labels from a data set that is already read, such as PETA."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from softbio.audit.labels import Labels, match_columns, predicts_age
from softbio.data.dataset import AgeDataset, Dataset
from softbio.errors import DataError
from softbio.evaluation import check_split
from softbio.inference.model import Model


def build_dataset_labels(
    dataset: Dataset,
    models: Sequence[Model],
    split: str = "test",
    columns: Mapping[str, str] | None = None,
    ignore: Collection[str] = (),
) -> Labels:
    """Return the labels of ``split``. Its images are taken as they are, without detection."""
    for model in models:
        check_split(model, dataset)
    dataset = dataset if split == "all" else dataset.get_split(split)
    has_labels = dataset.label_mask.any(0)
    candidates = [
        name
        for name, is_labelled in zip(dataset.attributes, has_labels, strict=True)
        if is_labelled and name not in ignore
    ]
    matches = match_columns(Path(dataset.source.name), candidates, models, columns or {})
    ages = dataset.ages if isinstance(dataset, AgeDataset) else None
    for model in models:
        if not (matches[model.name] or (ages is not None and predicts_age(model))):
            raise DataError(
                f"{dataset.source.name} has no {split} labels for an attribute of {model.name}. "
                "Pass other data, or map a label: --map COLUMN=ATTRIBUTE."
            )
    matched = [name for name in candidates if any(name in match for match in matches.values())]
    metadata = {name: values.tolist() for name, values in dataset.groups.items()}
    if dataset.sources:
        metadata["source"] = np.array(dataset.source_names)[dataset.source_indices].tolist()
    for name, labels, mask in zip(
        dataset.attributes, dataset.labels.T, dataset.label_mask.T, strict=True
    ):
        metadata[name] = np.where(mask, np.where(labels, "yes", "no"), "").tolist()
    unmatched = [name for name in candidates if name not in matched]
    return Labels(
        replace(dataset.select_attributes(matched), soft_labels=None),
        files=list(map(str, dataset.paths)),
        row_numbers=list(range(1, len(dataset) + 1)),
        display_names=[path.name for path in dataset.paths],
        boxes=np.full((len(dataset), 4), np.nan),
        matches=matches,
        metadata=metadata,
        unmatched=unmatched,
        notes=[
            f"The split is {split}.",
            *([f"Labels that match no attribute: {', '.join(unmatched)}."] if unmatched else []),
        ],
        ages=ages if any(map(predicts_age, models)) else None,
        is_cropped=True,
    )
