"""Check before training that a recipe can learn a data set's labels."""

import re
from collections.abc import Collection

import numpy as np

from softbio.data.dataset import AgeDataset, Dataset
from softbio.errors import DataError
from softbio.known_attributes import to_spaced_words
from softbio.progress import log_message
from softbio.training.recipe import Recipe

_SIDE_PATTERN = re.compile(r"(?<![a-z])(left|right)(?![a-z])")


def check_both_classes(dataset: Dataset, pseudo_labelled: Collection[str]) -> None:
    """Raise ``DataError`` if a column of a user's file lacks a class in the train split.

    Another source may supply that class, as the teacher does for ``pseudo_labelled`` attributes.
    """
    train = dataset.get_split("train")
    column_mask = np.isfinite(dataset.targets[dataset.user_mask]).any(0)
    for name, targets, is_user_column in zip(
        train.attributes, train.targets.T, column_mask, strict=True
    ):
        has_positive, has_negative = (targets > 0).any(), (targets < 1).any()
        if not is_user_column or name in pseudo_labelled or (has_positive and has_negative):
            continue
        column, classes, alternative = name, ("yes", "no"), ", or pass --ignore with the column"
        if dataset.task == "age":
            column, classes, alternative = "gender", ("male", "female"), ""
        missing_class = classes[int(has_positive)]
        raise DataError(
            f"{dataset.source.name}, column {column!r} has no {missing_class!r} among its "
            f"{np.isfinite(targets).sum():,} training labels, so a model would predict one class "
            f"for every image. A blank cell means unlabelled: write {missing_class!r} where it "
            f"applies{alternative}."
        )


def disable_flip_for_sides(recipe: Recipe, dataset: Dataset) -> Recipe:
    """Disable ``augmentation.flip`` if a column or class of ``dataset`` names left or right.

    A flip would make such a label wrong.
    """
    categories = dataset.categories if isinstance(dataset, AgeDataset) else {}
    class_names = [str(name) for column in categories.values() for name in set(column)]
    names = [*dataset.attributes, *categories, *sorted(class_names)]
    sided_name = next((name for name in names if _SIDE_PATTERN.search(to_spaced_words(name))), None)
    if not (sided_name and recipe.augmentation.flip):
        return recipe
    log_message(f"The label {sided_name!r} names a side, so images are not flipped.")
    augmentation = recipe.augmentation.model_copy(update={"flip": False})
    return recipe.model_copy(update={"augmentation": augmentation})
