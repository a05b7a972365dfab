"""Compare several models' results for one crop."""

from collections.abc import Iterable, Sequence

from softbio.attributes import AttributeSpec
from softbio.errors import ModelError
from softbio.inference.description import describe_attributes
from softbio.inference.predictions import Attribute, Attributes
from softbio.inference.results import Result


class Comparison:
    """The attributes that all compared models predict, in display order."""

    def __init__(self, results: Sequence[Result]) -> None:
        self.results = results
        shared_names = set.intersection(*(set(result.attributes) for result in results))
        self.names = [name for name in results[0].display_order if name in shared_names]
        if not self.list_heatmap_names():
            raise ModelError(
                f"{' and '.join(result.model for result in results)} share no attribute. "
                "Choose networks that were trained on the same labels."
            )

    def list_heatmap_names(self) -> list[str]:
        """Return the shared attribute names, then other outputs with a heatmap in every result."""
        first, *others = self.results
        extra_names = (name for name in first.heatmaps if name not in first.attributes)
        return self.names + [
            name for name in extra_names if all(name in set(result.heatmaps) for result in others)
        ]

    def get_spec(self, name: str) -> AttributeSpec:
        return self.results[0].attributes[name].spec

    def describe_subject(self) -> str:
        """Describe the subject by the predictions that are confident across all models."""
        shared_names = [
            name
            for name in self.results[0].attributes
            if name in self.names and self.is_shown_by_default(name)
        ]
        return describe_attributes(
            [
                Attributes((name, result.attributes[name]) for name in shared_names)
                for result in self.results
            ]
        )

    def format_label(self, name: str) -> str:
        """Return the label of ``name``, with a suffix if it is untested or near chance."""
        label = self.get_spec(name).label
        if self.is_untested(name):
            return f"{label} (untested)"
        return f"{label} †" if self.is_near_chance(name) else label

    def is_untested(self, name: str) -> bool:
        return any(prediction.untested for prediction in self.get_predictions(name))

    def get_predictions(self, name: str) -> list[Attribute]:
        return [result.attributes[name] for result in self.results]

    def is_near_chance(self, name: str) -> bool:
        return any(prediction.near_chance for prediction in self.get_predictions(name))

    def list_visible(self) -> list[str]:
        return [name for name in self.names if self.get_predictions(name)[0].visible]

    def is_shown_by_default(self, name: str) -> bool:
        return all(prediction.spec.shown_by_default for prediction in self.get_predictions(name))

    def get_default_names(self) -> list[str]:
        """Return the visible attributes that are listed without being selected."""
        return list(filter(self.is_shown_by_default, self.list_visible()))

    def list_detected(self) -> list[str]:
        """Return the default attributes that at least one model predicts as present."""
        names = filter(self.is_shown_by_default, self.names)
        return [
            name
            for name in names
            if any(prediction.present for prediction in self.get_predictions(name))
        ]

    def list_disagreements(self) -> list[str]:
        """Return the attributes that only some models detect, by descending margin range."""
        names = [
            name
            for name in self.list_detected()
            if not all(prediction.present for prediction in self.get_predictions(name))
        ]

        def compute_margin_range(name: str) -> float:
            margins = [prediction.margin for prediction in self.get_predictions(name)]
            return max(margins) - min(margins)

        return sorted(names, key=compute_margin_range, reverse=True)

    def select_default_attribute(self) -> str:
        """Return the most confident positive attribute, preferring one with a zone."""

        def get_priority(name: str) -> tuple[bool, bool, bool, bool, float]:
            predictions = self.get_predictions(name)
            return (
                predictions[0].visible and not self.get_spec(name).judgement,
                self.is_shown_by_default(name),
                all(prediction.verdict == "yes" for prediction in predictions)
                and not self.is_near_chance(name)
                and not self.is_untested(name),
                self.get_spec(name).zone is not None,
                min(prediction.probability for prediction in predictions),
            )

        return max(self.names, key=get_priority) if self.names else self.list_heatmap_names()[0]


def build_comparisons(results: Iterable[Result]) -> list[Comparison]:
    """Group ``results`` by their heatmap names, and return a ``Comparison`` per group."""
    groups: dict[frozenset[str], list[Result]] = {}
    for result in results:
        groups.setdefault(frozenset(result.heatmaps), []).append(result)
    return [Comparison(group) for names, group in groups.items() if names]
