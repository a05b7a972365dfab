"""Create a ``Model`` from a custom torch module, function or ONNX file."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import timm.data
import torch
from pydantic import ValidationError
from torch import nn

from softbio.attributes import AttributeSpec
from softbio.errors import ModelError, summarise_error
from softbio.imaging.preprocess import Normalisation, Preprocessing
from softbio.inference.loading import Device, load_models
from softbio.inference.model import Model
from softbio.inference.output_checks import check_outputs
from softbio.known_attributes import get_default_spec, get_default_specs, normalise_name
from softbio.models.adapters import (
    FunctionModule,
    OnnxFunction,
    count_input_channels,
    register_adapter_hooks,
)
from softbio.models.calibration import Calibration
from softbio.models.config import AttributeConfig, DataSource
from softbio.models.device import move_to_device
from softbio.models.output_layout import OutputLayout, OutputType
from softbio.models.wrapped import ImportedArchitecture, WrappedNetwork
from softbio.sensitive import RACE, find_sensitive_topic

Colour = tuple[float, float, float]


class _RegressorConfig(AttributeConfig):
    """The config of a wrapped module that has only regression outputs, and so no attributes."""

    attributes: list[str]


def wrap(
    module: nn.Module | Callable[[np.ndarray], Any] | str | os.PathLike[str],
    attributes: Sequence[str] = (),
    size: tuple[int, int] | None = None,
    *,
    classes: Mapping[str, Sequence[str]] | None = None,
    regression: Sequence[str] = (),
    output_type: OutputType | None = None,
    name: str | None = None,
    layer: str | nn.Module = "",
    channels: Literal[1, 3] | None = None,
    mean: Colour | float | None = None,
    std: Colour | float | None = None,
    fit: Literal["stretch", "pad"] = "stretch",
    faces_like: str | None = None,
    device: Device = None,
) -> Model:
    """Wrap ``module`` as a ``Model`` for ``analyze``, ``evaluate``, ``figure`` and ``launch``.

    Args:
        module: A torch module, TorchScript, a function of a NumPy batch, or an ONNX file's path.
            It maps N x 3 x H x W normalised images to N x K outputs: ``attributes``, then
            ``classes``, then ``regression``. They may be inside a tuple, list or dict. A module is
            deep-copied, so it is not modified and later changes to it have no effect.
        attributes: A name for each independent binary output.
        size: The input's height and width. Required, unless an ONNX file fixes it.
        classes: By group, the names of outputs that share a softmax. Each class becomes an
            attribute, and a group's probabilities sum to 1.
        regression: A name for each numeric output. Their values are in ``result.regression``.
        output_type: "probabilities" if the module applies a final sigmoid or softmax, or "logits",
            which is assumed by default.
        name: The model's key in ``Subject.results``. Defaults to the lowercase name of the
            class, function or file.
        layer: The layer that Grad-CAM reads, or its name. By default, the last spatial one.
            Without any, heatmaps come from occlusion.
        channels: 1 passes greyscale images. Defaults to the first convolution's or the graph's.
        mean: The per-channel mean, from 0 to 1. Defaults to a timm module's, or else ImageNet's.
        std: The per-channel standard deviation, with the same defaults as ``mean``.
        fit: "stretch" resizes a crop to the input, and "pad" keeps its aspect ratio.
        faces_like: For a face model, a model whose face alignment to use, such as
            "celeba-resnet18". By default, the model receives body crops.
        device: The torch device. Defaults to CUDA if available.

    Returns:
        A ``Model`` that is marked uncalibrated.

    Raises:
        ModelError: ``module`` does not match ``size`` or the output names, or has outputs
            that contradict the declared output types.

    Example::

        model = softbio.wrap(module, attributes=["helmet", "vest"], size=(256, 128))
    """
    if isinstance(layer, nn.Module):
        submodules = module.named_modules() if isinstance(module, nn.Module) else ()
        layer = next((key for key, submodule in submodules if submodule is layer), repr(layer))
    source_name = getattr(module, "__name__", type(module).__name__).strip("<>")
    if isinstance(module, str | os.PathLike) and Path(module).suffix.lower() == ".onnx":
        source_name, module = Path(module).stem, OnnxFunction(Path(module))
        size, channels = size or module.size, 1 if module.channels == 1 else channels
    module_copy = _copy_as_module(module)
    is_grey = (channels or count_input_channels(module_copy)) == 1
    binary_names = _list_names(attributes)
    layout = create_layout(classes or {}, regression, output_type)
    architecture = ImportedArchitecture(
        library="module", backbone=source_name, output_layout=layout
    )
    preprocessing = resolve_normalisation(getattr(module, "pretrained_cfg", {}), mean, std, is_grey)
    config = create_custom_config(
        architecture, binary_names, size, preprocessing | {"fit": fit}, faces_like
    )
    column_count = len(config.attributes) + len(layout.regression)
    register_adapter_hooks(module_copy, column_count, 1 if is_grey else 3)
    network = WrappedNetwork(module_copy, column_count, config.input_shape, layer)
    check_outputs(network, config.preprocessing, binary_names, layout, output_type is not None)
    layout.register_conversion_hook(module_copy)
    architecture = architecture.model_copy(update={"layer": network.layer})
    config = config.model_copy(update={"architecture": architecture})
    return Model.from_network(
        name or source_name.lower(), config, move_to_device(network, device), None
    )


def _copy_as_module(source: object) -> nn.Module:
    if isinstance(source, nn.Module):
        module = copy.deepcopy(source).cpu().float()
        # TorchScript supports no hooks.
        return nn.Sequential(module) if isinstance(module, torch.jit.ScriptModule) else module
    if callable(source):
        return FunctionModule(source)
    raise ModelError(
        f"module is a {type(source).__name__}, expected a torch.nn.Module, a function or the path "
        "of an .onnx file. For a checkpoint file, use `softbio import`."
    )


def _list_names(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(map(str, names))


def create_layout(
    classes: Mapping[str, Sequence[str]], regression: Sequence[str], output_type: OutputType | None
) -> OutputLayout:
    if not isinstance(classes, Mapping):
        raise ModelError(
            f"classes is a {type(classes).__name__}, expected a mapping such as "
            "{'headwear': ['none', 'cap', 'helmet']}."
        )
    try:
        return OutputLayout(
            classes={group: _list_names(names) for group, names in classes.items()},
            regression=_list_names(regression),
            output_type=output_type or "logits",
        )
    except (ValidationError, TypeError) as error:
        raise ModelError(
            f"classes, regression or output_type is not valid ({summarise_error(error)})."
        ) from error


def _create_specs(names: list[str], layout: OutputLayout) -> dict[str, AttributeSpec]:
    """Return default specs. The classes of a group such as "age" or "beauty" inherit its limits."""
    specs = get_default_specs(names)
    for group, class_names in layout.classes.items():
        group_spec = get_default_spec(group)
        for name in class_names:
            overrides = {
                "judgement": specs[name].judgement or group_spec.judgement,
                "described": specs[name].described and group_spec.described,
            }
            specs[name] = specs[name].model_copy(update=overrides)
    return specs


def create_custom_config(
    architecture: ImportedArchitecture,
    binary_names: list[str],
    size: tuple[int, int] | None,
    preprocessing: dict[str, Any],
    faces_like: str | None,
) -> AttributeConfig:
    layout = architecture.output_layout
    names = [*binary_names, *layout.class_names]
    columns = [*names, *layout.regression]
    if not columns:
        raise ModelError("No output is named. Pass attributes=, classes= or regression=.")
    if prohibited := [
        name
        for name in (*columns, *layout.classes)
        if find_sensitive_topic(name) == RACE and name not in _read_imagenet_labels()
    ]:
        raise ModelError(
            f"{prohibited[0]!r} is about {RACE}, which softbio does not infer. "
            "Remove that output from the network."
        )
    keys = list(map(normalise_name, columns))
    if duplicates := [name for name in layout.regression if keys.count(normalise_name(name)) > 1]:
        raise ModelError(f"The output {duplicates[0]!r} is named twice. Use unique names.")
    if size is None:
        raise ModelError("size is missing. Pass the input's height and width: size=(224, 224).")
    face_frame = load_models(faces_like)[0].config.face_frame if faces_like else None
    if faces_like and not face_frame:
        raise ModelError(
            f"faces_like is {faces_like!r}, expected a face model such as celeba-resnet18."
        )
    try:
        height, width = size
        return (AttributeConfig if names else _RegressorConfig)(
            architecture=architecture,
            preprocessing=Preprocessing(height=height, width=width, **preprocessing),
            attributes=names,
            specs=_create_specs(names, layout),
            face_frame=face_frame,
            calibration=Calibration.create_identity(len(names)),
            data=DataSource.create_custom("its owner's data"),
            origin="imported",
            seen={"train": ""},
            recipe={},
            seed=0,
            weights_sha256="",
        )
    except (ValidationError, TypeError, ValueError) as error:
        raise ModelError(
            f"The output names or size={size!r} are invalid ({summarise_error(error)}). "
            "Use one unique name per attribute, and pass size as height and width."
        ) from error


def resolve_normalisation(
    defaults: Any, mean: Colour | float | None, std: Colour | float | None, is_grey: bool = False
) -> dict[str, Any]:
    """Return three values each for the mean and std. For ``is_grey``, all three are their mean."""
    normalisation = {}
    for key, value in {"mean": mean, "std": std}.items():
        if value is None:
            value = defaults.get(key) or getattr(Normalisation(), key)
        values = np.ravel(np.mean(value) if is_grey else value).tolist()
        normalisation[key] = values * 3 if len(values) == 1 else values
    return normalisation


@cache
def _read_imagenet_labels() -> set[str]:
    """Return ImageNet's class names. Those such as "African elephant" do not describe people."""
    return set(timm.data.ImageNetInfo().label_descriptions())
