"""The inference wrapper for a trained attribute model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import nn

from softbio.attributes import Part
from softbio.batching import map_batches
from softbio.detection.settings import MIN_DETAILED_FACE_HEIGHT
from softbio.errors import ModelError, PictureError, SoftbioError
from softbio.imaging.colour import is_dark, is_monochrome
from softbio.imaging.read import ImageLike, Pixels, read_image
from softbio.inference.occlusion import compute_occlusion_maps
from softbio.inference.predictions import Attribute, Attributes, Visibility
from softbio.inference.results import Result
from softbio.known_attributes import get_default_spec
from softbio.models.autocast import disable_autocast
from softbio.models.calibration import parse_rule
from softbio.models.cam_methods import OCCLUSION
from softbio.models.config import AgeConfig, AttributeConfig
from softbio.models.fusion import Runner
from softbio.models.gradcam import Heatmap, Heatmaps, LazyMaps, compute_logits_and_cams
from softbio.models.network import PooledNetwork
from softbio.models.output_layout import OutputLayout
from softbio.models.report import AgeReport, AttributeReport, is_untested
from softbio.models.wrapped import ImportedArchitecture

_BATCH_SIZE = 16
_BINARY_LAYOUT = OutputLayout()
# A wrapped network needs a backward pass per heatmap, so more than this are computed on access.
_MAX_EAGER_HEATMAPS = 128


@dataclass(frozen=True, eq=False)
class Model:
    """A network with its preprocessing and calibration. It keeps no per-request state.

    Attributes:
        name: The model's key in ``Subject.results``.
        config: The parsed ``config.json``.
        report: The test scores from ``metrics.json``.

    Example::

        model = softbio.load("people-resnet34")
        print(model.predict("person.jpg").description)
    """

    name: str
    config: AttributeConfig | AgeConfig = field(repr=False)
    runner: Runner[PooledNetwork] = field(repr=False)
    report: AttributeReport | AgeReport | None = field(default=None, repr=False)
    #: A face model's attributes are masked below this face height, in source image pixels.
    min_face_height: ClassVar[int] = MIN_DETAILED_FACE_HEIGHT

    @classmethod
    def from_network(
        cls,
        name: str,
        config: AttributeConfig | AgeConfig,
        network: PooledNetwork | Callable[[], PooledNetwork],
        report: AttributeReport | AgeReport | None,
    ) -> Self:
        """Create a model that takes exclusive ownership of ``network``."""
        return cls(name, config, Runner(network), report)

    @property
    def network(self) -> PooledNetwork:
        """The torch module. Predictions reflect any hooks on it and any changes to it."""
        return self.runner.expose_network()

    @property
    def cam_layer(self) -> nn.Module:
        """The module whose output Grad-CAM reads."""
        return self.network.feature_map

    @property
    def device(self) -> torch.device:
        return self.runner.network.device

    @property
    def rule(self) -> str:
        """The active threshold rule."""
        return self.config.calibration.rule

    @property
    def output_layout(self) -> OutputLayout:
        """A wrapped model's class groups and regression outputs. Other models have neither."""
        return getattr(self.config.architecture, "output_layout", _BINARY_LAYOUT)

    @property
    def heatmap_names(self) -> list[str]:
        """The names of the network's first columns, which get a heatmap each."""
        return [*self.config.attributes, *self.output_layout.regression]

    @property
    def heatmap_method(self) -> str:
        """The method of ``Result.heatmaps``: Grad-CAM, or occlusion if no layer is usable."""
        return "Grad-CAM" if getattr(self.config.architecture, "layer", True) else OCCLUSION

    @property
    def has_lazy_heatmaps(self) -> bool:
        """Whether each heatmap of a result is computed when it is first read."""
        return isinstance(self.config.architecture, ImportedArchitecture) and (
            self.heatmap_method == OCCLUSION or len(self.heatmap_names) > _MAX_EAGER_HEATMAPS
        )

    def get_columns(self) -> list[str]:
        """Return the table column names of a result, excluding appearance judgements."""
        names = (name for name in self.config.attributes if not self.config.specs[name].judgement)
        regression_names = [
            name for name in self.output_layout.regression if not get_default_spec(name).judgement
        ]
        return [name + suffix for name in names for suffix in ("", ".verdict")] + regression_names

    def require_attributes(self) -> Self:
        """Return ``self``. ``Segmenter.require_attributes`` raises ``ModelError`` instead."""
        return self

    def is_untested(self, name: str) -> bool:
        scores = self.report.reliability(self.rule).get(name) if self.report else None
        return is_untested(self.config, name, scores)

    def with_thresholds(self, rule: str | None) -> Self:
        """Return a model that shares this network and uses the stored threshold ``rule``.

        Args:
            rule: "f1", "fpr@10", "0.5" and so on. None keeps the active rule.

        Raises:
            ModelError: The model has no thresholds for ``rule``.
        """
        if rule is None:
            return self
        rule, calibration = parse_rule(rule), self.config.calibration
        if rule not in calibration.thresholds:
            raise ModelError(
                f"{self.name} has no thresholds for {rule}. Use one of "
                f"{', '.join(calibration.thresholds)}, or add it with `softbio calibrate`."
            )
        calibration = calibration.model_copy(update={"rule": rule})
        return replace(self, config=self.config.model_copy(update={"calibration": calibration}))

    def preprocess(self, crop: ImageLike) -> torch.Tensor:
        """Return the 3 x H x W input tensor for ``crop``."""
        return self.to_input([read_image(crop)])[0].cpu().contiguous()

    @disable_autocast()
    def to_input(self, crops: Sequence[Pixels]) -> torch.Tensor:
        """Convert ``crops`` to an input batch on the network's device."""
        return self.config.prepare_input(self.runner.network, self.resize_crops(crops))

    def resize_crops(self, crops: Sequence[Pixels]) -> torch.Tensor:
        """Fit ``crops`` to the input size, as a batch in 0..1 on the network's device."""
        preprocessing = self.config.preprocessing
        canvases = np.stack([preprocessing.to_canvas(crop) for crop in crops])
        return preprocessing.crop_centres(canvases, self.device)

    def predict(self, crop: ImageLike) -> Result:
        """Predict the attributes of the subject in ``crop``. For a full photo, use ``analyze``.

        Args:
            crop: One person, or one aligned face: a path, a PIL image or a uint8 RGB array.

        Returns:
            Each attribute's prediction and heatmap.

        Raises:
            PictureError: ``crop`` is unreadable or outside the size limits.
        """
        return self.predict_batch([crop])[0]

    def predict_batch(
        self, crops: Iterable[ImageLike], batch_size: int = _BATCH_SIZE
    ) -> list[Result]:
        """Run ``predict`` on each of ``crops``, with ``batch_size`` crops per forward pass."""
        return list(self.iter_predictions(crops, batch_size))

    def iter_predictions(
        self, crops: Iterable[ImageLike], batch_size: int = _BATCH_SIZE
    ) -> Iterator[Result]:
        """Like ``predict_batch``, but yield the results, so that only one batch is in memory."""
        return self.predict_pixels(_read_crops(crops, batch_size), batch_size)

    def predict_pixels(
        self, crops: Iterable[Pixels], batch_size: int = _BATCH_SIZE
    ) -> Iterator[Result]:
        """Yield results for decoded crops. The results reference ``crops`` without a copy."""
        return map_batches(self._compute_batch_results, crops, batch_size)

    def compute_logits(
        self, crops: Iterable[ImageLike], batch_size: int = _BATCH_SIZE
    ) -> np.ndarray:
        """Return the logits for ``crops``, without computing heatmaps."""
        pixels = _read_crops(crops, batch_size)
        return np.stack(list(map_batches(self._compute_batch_logits, pixels, batch_size)))

    def compute_graph_outputs(
        self, network: PooledNetwork, batch: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        """Compute an exported graph's named outputs for ``batch``, using the copy ``network``."""
        features: list[torch.Tensor] = []
        logits, attribute_count = network(batch, features), len(self.config.attributes)
        probabilities = self.config.calibration.to_probabilities(
            logits[:, : len(self.config.outputs)]
        )
        outputs = {"probabilities": probabilities[:, :attribute_count]}
        if network.has_linear_head:
            cams = network.compute_cams(features[0])[:, :attribute_count].relu()
            outputs["heatmaps"] = cams / cams.amax((2, 3), keepdim=True).clamp_min(1e-12)
        if self.config.visibility:
            outputs["visibility"] = probabilities[:, attribute_count:]
        return outputs | self._compute_extra_outputs(logits)

    def _compute_extra_outputs(self, logits: torch.Tensor) -> dict[str, torch.Tensor]:
        return {}

    @disable_autocast()
    def _compute_batch_logits(self, crops: list[Pixels]) -> np.ndarray:
        return self.runner(self.to_input(crops))[0].cpu().numpy()

    @disable_autocast()
    def _compute_batch_results(self, crops: list[Pixels]) -> list[Result]:
        if self.has_lazy_heatmaps:
            return list(map(self._build_lazy_result, crops, self._compute_batch_logits(crops)))
        outputs = compute_logits_and_cams(self.runner, self.to_input(crops))
        logits, cams = (output.cpu().numpy() for output in outputs)
        return list(map(self._build_result, crops, logits, cams))

    def _build_lazy_result(self, crop: Pixels, logits: np.ndarray) -> Result:
        result, names = self._build_result(crop, logits, np.empty(0)), self.heatmap_names
        compute_all_maps = cache(partial(compute_occlusion_maps, self, crop))

        @cache
        @disable_autocast()
        def compute_map(name: str) -> Heatmap:
            if self.heatmap_method == OCCLUSION:
                return compute_all_maps()[names.index(name)]
            network: Any = self.runner.network
            cams = network.compute_logits_and_cams(self.to_input([crop]), [names.index(name)])[1]
            return cams[0, 0].cpu().numpy()

        return replace(result, heatmaps=replace(result.heatmaps, cams=LazyMaps(names, compute_map)))

    def _build_result(self, crop: Pixels, logits: np.ndarray, cams: np.ndarray) -> Result:
        config, attribute_count = self.config, len(self.config.attributes)
        reliability = self.report.reliability(self.rule) if self.report else {}
        probabilities = config.calibration.to_probabilities(logits[: len(config.outputs)]).tolist()
        thresholds = config.calibration.thresholds[self.rule]
        attributes = Attributes()
        for index, name in enumerate(config.attributes):
            attributes[name] = Attribute(
                name,
                probabilities[index],
                thresholds[index],
                config.specs[name],
                reliability.get(name),
                self.is_untested(name),
                config.calibration.fitted_on is not None,
            )
        visibility, parts = None, frozenset(Part)
        if config.visibility:
            visibility = Visibility.from_outputs(
                probabilities[attribute_count:],
                thresholds[attribute_count:],
                cams[attribute_count:],
            )
            parts = visibility.parts if visibility.is_person else frozenset()
        has_colour_attributes = any(spec.colour for spec in config.specs.values())
        if visibility or has_colour_attributes:
            attributes = attributes.mask_invisible(
                parts, not (is_dark(crop) or is_monochrome(crop))
            )
        cams_by_name = dict(zip(self.heatmap_names, cams, strict=False))
        labels = {name: spec.label for name, spec in config.specs.items()}
        labels |= {name: get_default_spec(name).label for name in self.output_layout.regression}
        heatmaps = Heatmaps(
            cams_by_name, config.preprocessing, (crop.shape[0], crop.shape[1]), False, labels
        )
        return Result(
            self.name,
            attributes,
            heatmaps,
            crop,
            logits,
            tuple(config.specs),
            visibility,
            of_face=bool(config.face_frame),
            regression=dict(
                zip(self.output_layout.regression, logits[attribute_count:].tolist(), strict=False)
            ),
            source_model=self,
        )


def _read_crops(crops: Iterable[ImageLike], batch_size: int) -> Iterator[Pixels]:
    """Copy each crop as it is yielded, since a generator may overwrite one buffer."""
    if batch_size < 1:
        raise SoftbioError(f"batch_size is {batch_size}, expected at least 1.")
    shape = crops.shape if isinstance(crops, np.ndarray) else ()
    is_image_array = len(shape) == 2 or shape[2:] in ((3,), (4,))
    if isinstance(crops, str) or not isinstance(crops, Iterable) or is_image_array:
        raise PictureError(
            f"crops is a single {type(crops).__name__}, expected an iterable of images. "
            "Call predict for one image, or pass a list, such as sorted(directory.glob('*.jpg'))."
        )
    return map(read_image, crops)
