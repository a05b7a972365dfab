"""A distance-adaptive model of age and gender."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, override

import numpy as np
import torch

from softbio.detection.settings import MIN_FACE_HEIGHT
from softbio.imaging.read import ImageLike, Pixels, read_image
from softbio.inference.model import Model
from softbio.inference.results import AGE, AGE_COLUMNS, Age, AgeResult
from softbio.models.age_network import AgeNetwork
from softbio.models.autocast import disable_autocast
from softbio.models.config import AgeConfig, AgeEstimates
from softbio.models.fusion import Runner
from softbio.models.report import AgeReport


@dataclass(frozen=True, eq=False)
class AgeModel(Model):
    """A ``Model`` of aligned faces whose results also have ``age`` and ``distance_m``.

    Example::

        result = softbio.load("utkface-efficientnet-b3").predict("aligned-face.png")
        print(result.age.low, result.age.high, result.distance_m)
    """

    config: AgeConfig = field(repr=False)
    runner: Runner[AgeNetwork] = field(repr=False)
    report: AgeReport | None = field(default=None, repr=False)
    min_face_height: ClassVar[int] = MIN_FACE_HEIGHT

    @property
    @override
    def heatmap_names(self) -> list[str]:
        return [*self.config.attributes, AGE]

    @override
    def get_columns(self) -> list[str]:
        category_columns = (
            name + suffix for name in self.config.categories for suffix in ("", ".probability")
        )
        return [*super().get_columns(), *AGE_COLUMNS, *category_columns]

    if TYPE_CHECKING:

        def predict(self, crop: ImageLike) -> AgeResult: ...
        def predict_batch(  # type: ignore[override]
            self, crops: Iterable[ImageLike], batch_size: int = ...
        ) -> list[AgeResult]: ...

    @disable_autocast()
    def stages(self, face: ImageLike) -> dict[str, Pixels]:
        """Return the aligned ``face`` after each preprocessing stage.

        Args:
            face: A path, a PIL image or a uint8 RGB array.

        Returns:
            An image per stage name. The last is the network's input.

        Raises:
            PictureError: ``face`` is unreadable or outside the size limits.
        """
        with torch.no_grad():
            batches = self.runner.network.stages.run_stages(self.resize_crops([read_image(face)]))
        return {
            name: (batch[0] * 255).round().byte().permute(1, 2, 0).contiguous().cpu().numpy()
            for name, batch in batches.items()
        }

    def decode_logits(self, logits: np.ndarray) -> AgeEstimates:
        """Decode the ``logits`` of one face or a batch into NumPy arrays."""
        *tensors, categories = self._decode_tensor(torch.from_numpy(logits))
        return AgeEstimates._make(
            [*(tensor.numpy() for tensor in tensors), [tensor.numpy() for tensor in categories]]
        )

    def _decode_tensor(self, logits: torch.Tensor) -> AgeEstimates:
        return self.config.decode_outputs(self.runner.network.split(logits))

    @override
    def _compute_extra_outputs(self, logits: torch.Tensor) -> dict[str, torch.Tensor]:
        years, low, high, distribution, _, distance_m, categories = self._decode_tensor(logits)
        outputs = {"age": torch.stack([years, low, high], 1), "distance_m": distance_m}
        if self.config.architecture.distribution:
            outputs["age_distribution"] = distribution
        category_outputs = zip(self.config.categories, categories, strict=True)
        return outputs | {
            f"category.{name}": probabilities for name, probabilities in category_outputs
        }

    @override
    def _build_result(self, crop: Pixels, logits: np.ndarray, cams: np.ndarray) -> AgeResult:
        years, low, high, distribution, _, distance_m, categories = self.decode_logits(logits)
        heads = zip(self.config.categories.items(), categories, strict=True)
        age_fields: dict[str, Any] = {
            "age": Age(float(years), float(low), float(high)),
            "age_distribution": distribution if len(distribution) else None,
            "distance_m": float(distance_m),
            "categories": {
                name: dict(zip(classes, probabilities.tolist(), strict=True))
                for (name, classes), probabilities in heads
            },
        }
        return AgeResult(**vars(super()._build_result(crop, logits, cams)) | age_fields)
