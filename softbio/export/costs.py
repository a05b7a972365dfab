"""Measure an exported model's inference cost, and check its outputs against PyTorch."""

import statistics
import timeit
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnxruntime
import torch
from torch.utils.flop_counter import FlopCounterMode

from softbio.errors import ModelError
from softbio.export.onnx_graph import INPUT_NAME, ExportModule
from softbio.imaging.read import read_image
from softbio.inference.model import Model
from softbio.resources import get_bundled_path

_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Costs:
    """Inference cost per image. For an age model, it includes the segmenter."""

    parameters: int
    #: A multiply-add counts as two operations.
    gflops: float
    #: Measured throughput of ``predict``, including Grad-CAM.
    predict_fps: float
    #: Measured throughput of the graph in ONNX Runtime on the CPU.
    onnx_fps: float
    #: Maximum absolute difference between the PyTorch and ONNX probabilities.
    largest_difference: float


def measure_median_seconds(run: Callable[[], object], repeats: int = 15) -> float:
    run()
    return statistics.median(timeit.repeat(run, repeat=repeats, number=1))


def measure_costs(model: Model, graph: bytes) -> Costs:
    crop = read_image(get_bundled_path("assets") / "pedestrian-red.png")
    batch = model.config.preprocessing(crop)[None].contiguous()
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        ExportModule(model)(batch)
    expected = [prediction.probability for prediction in model.predict(crop).attributes.values()]
    predict_seconds = measure_median_seconds(lambda: model.predict(crop))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    feed = {INPUT_NAME: batch.numpy()}
    difference = float(np.abs(session.run(None, feed)[0][0] - expected).max())
    # GPU convolutions have larger rounding errors.
    tolerance = _TOLERANCE * (1 if model.device.type == "cpu" else 20)
    if not difference <= tolerance:
        raise ModelError(
            f"ONNX probabilities of {model.name} differ from PyTorch by {difference:.3f}, expected "
            f"at most {tolerance:g}. No file was written. Upgrade torch and onnxruntime."
        )
    return Costs(
        parameters=sum(parameter.numel() for parameter in model.runner.network.parameters()),
        gflops=counter.get_total_flops() / 1e9,
        predict_fps=1 / predict_seconds,
        onnx_fps=1 / measure_median_seconds(lambda: session.run(None, feed)),
        largest_difference=difference,
    )
