"""Select the people, attributes and models to explain in an image."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from softbio.detection.subjects import Framing, SearchOptions
from softbio.errors import ModelError, PictureError, UnknownAttributeError
from softbio.explain.comparison import build_comparisons
from softbio.explain.methods import get_heatmap_labels
from softbio.imaging.read import Pixels
from softbio.inference.analysis import predict_subjects
from softbio.inference.cropping import detect_and_crop
from softbio.inference.model import Model
from softbio.inference.results import Result, Subject
from softbio.known_attributes import find_name

_NO_PERSON_MESSAGE = "Nobody was found in the picture. If it is a crop, use the framing crop."


class Explanation(NamedTuple):
    """The results to draw for one person, and the name of their heatmap."""

    person: int
    results: list[Result]
    name: str

    @property
    def group(self) -> list[tuple[Result, str]]:
        """The results as one group of a grid's row."""
        return [(result, self.name) for result in self.results]


def select_explanations(
    pixels: Pixels,
    models: Sequence[Model],
    attributes: Sequence[str],
    person_numbers: Sequence[int],
    framing: Framing,
    *,
    has_explicit_models: bool,
    include_hidden: bool = False,
    on_person_count: Callable[[int], object] = lambda person_count: None,
) -> list[Explanation]:
    """Pair each of the 1-based ``person_numbers`` with each of ``attributes``.

    Empty ``person_numbers`` selects all people, and empty ``attributes`` selects each person's
    default attribute. With ``has_explicit_models``, each of ``models`` must have the attribute;
    otherwise the models that best match the subject are used. An attribute that is not visible
    raises ``PictureError`` unless ``include_hidden``. ``on_person_count`` receives the number of
    selected people before any is predicted, and may raise.
    """
    (cropped_subjects,) = detect_and_crop([pixels], models, SearchOptions(framing))
    if not cropped_subjects:
        raise PictureError(_NO_PERSON_MESSAGE)
    person_numbers = person_numbers or range(1, len(cropped_subjects) + 1)
    if out_of_range := [
        person for person in person_numbers if not 1 <= person <= len(cropped_subjects)
    ]:
        raise PictureError(
            f"There is no person {out_of_range[0]}. Give one from 1 to {len(cropped_subjects)}."
        )
    on_person_count(len(person_numbers))
    subjects = predict_subjects([cropped_subjects[number - 1] for number in person_numbers], models)
    explanations = [
        _build_explanation(person, subject, models, attribute, has_explicit_models)
        for person, subject in zip(person_numbers, subjects, strict=True)
        for attribute in attributes or [""]
    ]
    if include_hidden:
        return explanations
    for person, results, name in explanations:
        if (prediction := results[0].attributes.get(name)) is not None and not prediction.visible:
            raise PictureError(
                f"{prediction.label}, person {person}: {prediction.verdict}. Pick another."
            )
    return explanations


def count_min_heatmaps(models: Sequence[Model], query: str, has_explicit_models: bool) -> int:
    """Return the minimum result count of an ``Explanation`` of ``query``, which may be empty."""
    if has_explicit_models:
        return len(models)
    group_sizes = Counter(
        frozenset(model.heatmap_names)
        for model in models
        if (find_name(query, get_heatmap_labels(model)) if query else model.config.task != "age")
    )
    return min(group_sizes.values(), default=1)


def _build_explanation(
    person: int, subject: Subject, models: Sequence[Model], query: str, has_explicit_models: bool
) -> Explanation:
    ranked_models = sorted(models, key=lambda model: model.config.subject != subject.primary_view)
    results = [
        subject.results[model.name] for model in ranked_models if model.name in subject.results
    ]
    if not (groups := build_comparisons(results)):
        raise PictureError(f"Person {person}: {subject.missing_face_reason}. Use a body model.")
    default_group = next((group for group in groups if group.list_visible()), groups[0])
    query = query or default_group.select_default_attribute()
    # Among the default models, prefer those with a visible attribute.
    results.sort(
        key=lambda result: not any(prediction.visible for prediction in result.attributes.values())
    )
    if not (matches := match_heatmaps(results, query)):
        available = dict.fromkeys(name for group in groups for name in group.list_heatmap_names())
        raise UnknownAttributeError(
            f"There is no attribute {query!r} for this person. Use one of: {', '.join(available)}."
        )
    reference, name = matches[0]
    if has_explicit_models:
        matches = match_heatmaps(results, name, reference.get_label(name))
        matched_models = {result.model for result, _ in matches}
        if missing := [model.name for model in models if model.name not in matched_models]:
            raise ModelError(
                f"{missing[0]} has no {reference.get_label(name)!r} for person {person}. "
                "Leave the model out, or choose an attribute that every model has."
            )
    else:
        matches = [match for match in matches if set(match[0].heatmaps) == set(reference.heatmaps)]
    selected = [result.select_and_rename({heatmap_name: name}) for result, heatmap_name in matches]
    return Explanation(person, selected, name)


def match_heatmaps(results: Sequence[Result], *queries: str) -> list[tuple[Result, str]]:
    """Pair each of ``results`` with its heatmap name for the first of ``queries`` that it has.

    A query matches by name or label. A result without a match is omitted.
    """
    matches = []
    for result in results:
        labels = {name: result.get_label(name) for name in result.heatmaps}
        if name := next(filter(None, (find_name(query, labels) for query in queries)), None):
            matches.append((result, name))
    return matches
