"""Export a model as one ONNX graph, from normalised images to calibrated predictions."""

import copy
import json
import logging
import warnings
from typing import Any

import torch
from torch import nn

from softbio.errors import ModelError, summarise_error
from softbio.inference.model import Model

INPUT_NAME = "pictures"


class ExportModule(nn.Module):
    """The steps of ``predict`` after resizing and normalisation, as tensor operations."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self.network = model, copy.deepcopy(model.runner.network).cpu()
        self.network.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        self.eval().requires_grad_(False)

    def compute_outputs(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        config = self.model.config
        batch = config.prepare_input(self.network, config.preprocessing.denormalise_batch(images))
        return self.model.compute_graph_outputs(self.network, batch)

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.compute_outputs(images).values())


def to_onnx(model: Model) -> bytes:
    module, preprocessing = ExportModule(model), model.config.preprocessing
    sample = torch.zeros(2, 3, preprocessing.height, preprocessing.width)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program: Any = torch.onnx.export(
                module,
                (sample,),
                input_names=[INPUT_NAME],
                output_names=list(module.compute_outputs(sample)),
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ModelError(
            f"{model.name} cannot be exported ({summarise_error(error)}). Try another backbone."
        ) from error
    graph = program.model_proto
    for node in graph.graph.node:
        del node.metadata_props[:]  # These hold stack traces with local file paths.
    config, attribute_count = model.config, len(model.config.attributes)
    thresholds = config.calibration.thresholds[model.rule]
    visibility = zip(config.outputs[attribute_count:], thresholds[attribute_count:], strict=True)
    metadata = {
        "attributes": config.attributes,
        "thresholds": thresholds[:attribute_count],
        "visibility": dict(visibility),
        "untested": list(filter(model.is_untested, config.attributes)),
        "preprocessing": preprocessing.model_dump(),
        "face_frame": config.face_frame and config.face_frame.model_dump(),
        "categories": getattr(config, "categories", {}),
        "data": config.data.model_dump(),
    }
    for key, value in metadata.items():
        graph.metadata_props.add(key=key, value=json.dumps(value))
    return bytes(graph.SerializeToString())
