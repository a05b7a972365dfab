"""Load a model of any task, from disk or from the process-wide cache."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, overload

import torch

from softbio.errors import ModelError
from softbio.inference.age_model import AgeModel
from softbio.inference.model import Model
from softbio.inference.segmenter import Segmenter
from softbio.locks import create_fork_safe_lock
from softbio.models.catalog import is_transformers_directory, locate_model
from softbio.models.config import Config, SegmenterConfig
from softbio.models.device import get_default_device, move_to_device
from softbio.models.model_io import (
    read_config,
    read_config_bytes,
    read_network,
    read_report,
    read_weights,
)
from softbio.models.network import PooledNetwork
from softbio.models.siglip import SiglipArchitecture, download_encoder

AnyModel = Model | Segmenter
type ModelLike = str | os.PathLike[str] | Model
type Device = str | torch.device | None

_MODEL_TYPES: dict[str, type[Model]] = {"attributes": Model, "age": AgeModel}
_load_lock = create_fork_safe_lock()


@overload
def load(  # type: ignore[overload-overlap]
    source: Literal["person-deeplabv3plus"], *, device: Device = None
) -> Segmenter: ...
@overload
def load(
    source: Literal["utkface-efficientnet-b3"],
    *,
    thresholds: str | None = None,
    device: Device = None,
) -> AgeModel: ...
@overload
def load(
    source: str | os.PathLike[str], *, thresholds: str | None = None, device: Device = None
) -> Model: ...
def load(
    source: str | os.PathLike[str], *, thresholds: str | None = None, device: Device = None
) -> AnyModel:
    """Load a model.

    Args:
        source: A bundled model name, a model directory or a Hub repo id. The last two may also
            hold a transformers image classifier.
        thresholds: A stored threshold rule that overrides the model's default.
        device: The torch device. Defaults to CUDA if available.

    Returns:
        A ``Model``, an ``AgeModel`` or a ``Segmenter``, depending on the task. Type checkers
        infer the latter two only for the bundled names.

    Raises:
        ModelError: ``source`` is missing or corrupt, or ``thresholds`` or ``device`` is invalid.

    Example::

        model = softbio.load("people-resnet34", thresholds="fpr@10")
    """
    name, directory = locate_model(source)
    if is_transformers_directory(directory):
        from softbio.inference.transformers_model import load_classifier  # It imports this module.

        return load_classifier(name, directory, device).with_thresholds(thresholds)
    config = read_config(directory)
    network = read_network(directory, config, read_weights(directory, config))
    model = assemble_model(name, config, network, read_report(directory, config), device)
    return model if thresholds is None else model.require_attributes().with_thresholds(thresholds)


def assemble_model(
    name: str,
    config: Config,
    network: Any,
    report: Any = None,
    device: Device = None,
) -> AnyModel:
    """Move ``network`` to ``device`` and wrap it in the model class for ``config.task``."""
    network = move_to_device(network, device)
    if isinstance(config, SegmenterConfig):
        return Segmenter(name, config, network, report)
    return _MODEL_TYPES[config.task].from_network(name, config, network, report)


def load_cached(name: str, directory: Path) -> Model:
    """Load the model in ``directory`` once per process, or again if its config has changed."""
    directory, config_bytes = directory.resolve(), read_config_bytes(directory)
    _download_backbone(directory, config_bytes)  # Slow, so it must not hold the shared lock.
    with _load_lock:
        return _load_once(name, directory, config_bytes, get_default_device())


@lru_cache(maxsize=16)
def _download_backbone(directory: Path, _config: bytes) -> None:
    if is_transformers_directory(directory):
        return
    if isinstance(read_config(directory).architecture, SiglipArchitecture):
        download_encoder()


@lru_cache(maxsize=16)
def _load_once(name: str, directory: Path, _config: bytes, device: torch.device) -> Model:
    config = None if is_transformers_directory(directory) else read_config(directory)
    if not config or isinstance(config, SegmenterConfig) or not config.face_frame:
        return replace(load(directory, device=device).require_attributes(), name=name)
    weights = read_weights(directory, config)
    report: Any = read_report(directory, config)

    def build_network() -> PooledNetwork:  # Deferred, since many images contain no face.
        return move_to_device(read_network(directory, config, weights), device)

    return _MODEL_TYPES[config.task].from_network(name, config, build_network, report)


def load_models(
    models: Sequence[ModelLike] | ModelLike, thresholds: str | None = None
) -> list[Model]:
    """Load and deduplicate ``models``. Results are keyed by name, so names must be unique."""
    models_by_name: dict[str, Model] = {}
    sources: Any = (
        models if isinstance(models, Iterable) and not isinstance(models, str) else [models]
    )
    for source in sources:
        model = (
            source.require_attributes()
            if isinstance(source, AnyModel)
            else load_cached(*locate_model(source))
        )
        first = models_by_name.setdefault(model.name, model)
        # A wrapped model has no checksum, so equal configs do not imply equal weights.
        is_same_network = model.config.weights_sha256 or first.runner is model.runner
        if first.config != model.config or not is_same_network:
            raise ModelError(
                f"Two different models are named {model.name}. Rename one model directory, pass "
                "name= to wrap, or run them in separate calls."
            )
    return [model.with_thresholds(thresholds) for model in models_by_name.values()]
