"""Load a transformers image classifier, with its own labels and preprocessing."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, override

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field

from softbio.errors import ModelError, summarise_error
from softbio.imaging.preprocess import Preprocessing
from softbio.imaging.read import Pixels
from softbio.inference.loading import Device
from softbio.inference.model import Model
from softbio.inference.wrapping import wrap


class _ProcessorPreprocessing(Preprocessing):
    """Resizes and crops with a transformers image processor."""

    processor: Any = Field(exclude=True, repr=False)

    @override
    def to_canvas(self, pixels: Pixels) -> Pixels:
        return _resize_and_crop(self.processor, pixels)

    @override
    def map_to_crop(
        self, heatmap: NDArray[np.float32], height: int, width: int
    ) -> NDArray[np.float32]:
        # The processor crops a coordinate ramp like the image, which shows the margins it removes.
        ramp = np.zeros((height, width, 3), np.uint8)
        ramp[..., 0] = np.rint(np.linspace(0, 255, height))[:, None]
        ramp[..., 1] = np.rint(np.linspace(0, 255, width))
        canvas = self.to_canvas(ramp)
        fractions = 1 - np.ptp(canvas[..., :2], axis=(0, 1)) / 255
        top, left = (fractions * (height, width) / 2).astype(int).tolist()
        heatmap = np.asarray(cv2.resize(heatmap, (width - 2 * left, height - 2 * top)), np.float32)
        return np.pad(heatmap, ((top, top), (left, left)))


def load_classifier(name: str, directory: Path, device: Device) -> Model:
    """Load the safetensors in ``directory``. Neither a pickle nor the repository's code is run."""
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    try:
        processor = AutoImageProcessor.from_pretrained(directory, trust_remote_code=False)
        module, report = AutoModelForImageClassification.from_pretrained(
            directory, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
        if report["missing_keys"]:
            raise ValueError(f"it has no weights for {min(report['missing_keys'])}")
    except Exception as error:  # The errors of transformers share no base class.
        raise ModelError(
            f"{name} is not a transformers image classifier with safetensors weights "
            f"({summarise_error(error)}). Load it yourself, and pass it to softbio.wrap."
        ) from error
    names, counts = [], Counter[str]()
    for _, label in sorted(module.config.id2label.items()):
        counts[label] += 1
        names.append(label if counts[label] == 1 else f"{label} ({counts[label]})")
    outputs: dict[str, Any] = {"classes": {"label": names}}
    if module.config.problem_type == "regression":
        outputs = {"regression": names}
    elif module.config.problem_type == "multi_label_classification" or len(names) == 1:
        outputs = {"attributes": names}
    is_normalised = getattr(processor, "do_normalize", False)
    size = _resize_and_crop(processor, np.zeros((300, 200, 3), np.uint8)).shape[:2]
    model = wrap(
        module,
        size=(size[0], size[1]),
        output_type="logits",
        name=name,
        mean=processor.image_mean if is_normalised else 0,
        std=processor.image_std if is_normalised else 1,
        device=device,
        **outputs,
    )
    fields = model.config.preprocessing.model_dump()
    preprocessing = _ProcessorPreprocessing(**fields, processor=processor)
    _check_preprocessing(name, preprocessing)
    return replace(model, config=model.config.model_copy(update={"preprocessing": preprocessing}))


def _resize_and_crop(processor: Any, pixels: Pixels) -> Pixels:
    batch = processor(Image.fromarray(pixels), do_rescale=False, do_normalize=False)
    return np.asarray(batch["pixel_values"][0]).transpose(1, 2, 0).round().astype(np.uint8)


def _check_preprocessing(name: str, preprocessing: _ProcessorPreprocessing) -> None:
    """Raise ``ModelError`` if the processor does more than resize, crop and normalise."""
    pixels = np.random.default_rng(0).integers(0, 256, (200, 300, 3), np.uint8)
    expected = np.asarray(preprocessing.processor(Image.fromarray(pixels))["pixel_values"][0])
    if expected.shape[1:] != preprocessing.canvas_shape or not np.allclose(
        preprocessing(pixels), expected, atol=0.05
    ):
        raise ModelError(
            f"The image processor of {name} does more than resize, crop and normalise to a fixed "
            "size. Pass softbio.wrap a function that runs it."
        )
