"""The slow measurements of two models on one crop, which follow-up actions compute."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from softbio.explain.comparison import Comparison
from softbio.explain.context import Context, measure_context
from softbio.explain.difference import Difference, measure_differences
from softbio.explain.methods import CamOptions, compute_heatmaps
from softbio.explain.stages import StageProbe
from softbio.inference.model import Model
from softbio.inference.results import Result
from softbio.models.cam_methods import OCCLUSION
from softbio.models.gradcam import Heatmap, Heatmaps


@dataclass(eq=False)
class Measurements:
    """Each field is stored once complete, so a cancelled step loses only its current part.

    Sessions share the instances of an example. They hold ``lock``, so that each step runs once.
    """

    models: Sequence[Model]
    comparison: Comparison
    #: By model name, the occlusion maps of all attributes.
    occlusion_maps: dict[str, Heatmaps] = field(default_factory=dict)
    #: By attribute name, in descending size.
    differences: dict[str, Difference] | None = None
    #: By attribute name and the options of the heatmap that defines the hot region.
    contexts: dict[tuple[str, CamOptions], list[Context]] = field(default_factory=dict)
    #: By attribute name, each model's Grad-CAM map per stage.
    stage_cams: dict[str, list[list[Heatmap]]] = field(default_factory=dict)
    #: By model name, each stage's receptive field.
    receptive_fields: dict[str, list[tuple[int, int]]] = field(default_factory=dict)
    lock: threading.Semaphore = field(default_factory=threading.Semaphore)

    @property
    def has_occlusion(self) -> bool:
        return all(model.name in self.occlusion_maps for model in self.models)

    def is_complete(self, name: str, options: CamOptions) -> bool:
        return (name, options) in self.contexts and name in self.stage_cams

    def run_next_step(
        self,
        name: str,
        options: CamOptions,
        cam_results: Sequence[Result],
        on_progress: Callable[[float], object],
    ) -> None:
        """Compute the first that is missing: occlusion, differences with contexts, or stages.

        ``cam_results`` hold the heatmap of ``name`` for ``options``. ``on_progress`` may raise.
        """
        if not self.has_occlusion:
            for model, result in zip(self.models, self.comparison.results, strict=True):
                if model.name not in self.occlusion_maps:
                    self.occlusion_maps[model.name] = compute_heatmaps(
                        model, result.crop, OCCLUSION, on_progress=on_progress
                    )
        elif (name, options) not in self.contexts:
            self._measure_differences(on_progress)
            self.contexts[name, options] = [
                measure_context(model, result.crop, name, result.heatmaps[name])
                for model, result in zip(self.models, cam_results, strict=True)
            ]
        elif name not in self.stage_cams:
            self._measure_stages(name, on_progress)

    def get_occlusion_results(self, against: bool) -> list[Result]:
        """Return the results with their occlusion maps, or none before ``has_occlusion``."""
        if not self.has_occlusion:
            return []
        results = []
        for model, result in zip(self.models, self.comparison.results, strict=True):
            heatmaps = self.occlusion_maps[model.name]
            results.append(replace(result, heatmaps=heatmaps.against if against else heatmaps))
        return results

    def list_differing_names(self) -> list[str]:
        """Return the listed attributes with a significant difference, largest first."""
        listed_names = set(self.comparison.get_default_names())
        return [
            name
            for name, difference in (self.differences or {}).items()
            if difference.is_significant and name in listed_names
        ]

    def select_opening_attribute(self) -> str | None:
        """Measure the differences, and return the largest's attribute, preferring reliable ones."""
        self._measure_differences(lambda fraction: None)
        comparison = self.comparison
        return min(
            self.list_differing_names(),
            key=lambda name: comparison.is_untested(name) or comparison.is_near_chance(name),
            default=None,
        )

    def _measure_stages(self, name: str, on_progress: Callable[[float], object]) -> None:
        cams: list[list[Heatmap]] = []
        for model, result in zip(self.models, self.comparison.results, strict=True):
            on_progress(len(cams) / len(self.models))
            probe = StageProbe(model, result.crop)
            cams.append(probe.compute_cams(name))
            if model.name not in self.receptive_fields:
                on_progress(len(cams) / len(self.models))
                self.receptive_fields[model.name] = probe.measure_receptive_fields()
        self.stage_cams[name] = cams

    def _measure_differences(self, on_progress: Callable[[float], object]) -> None:
        if self.differences is None:
            self.differences = measure_differences(
                self.models, self.comparison.results, on_progress
            )
