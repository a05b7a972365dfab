"""The import command."""

import re
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from softbio.cli.options import Overwrite
from softbio.errors import SoftbioError
from softbio.progress import log_message

ChannelValues = Annotated[
    tuple[float, float, float] | None,
    Option(help="Of red, green and blue, 0 to 1. Default: timm's for the backbone, or ImageNet's."),
]


def import_model(
    checkpoint: Annotated[Path, Argument(help="A state dict: .safetensors, .pth, .pt or .ckpt.")],
    backbone: Annotated[str, Option(help="Its timm or torchvision name, such as resnet50.")],
    attributes: Annotated[Path, Option(help="A text file with each output's name on a line.")],
    size: Annotated[str, Option(help="The input's height and width, such as 256x192.")],
    library: Annotated[
        Literal["timm", "torchvision"] | None, Option(help="Default: the first that fits.")
    ] = None,
    layer: Annotated[str, Option(help="For Grad-CAM. Default: the last spatial one.")] = "",
    mean: ChannelValues = None,
    std: ChannelValues = None,
    fit: Annotated[
        Literal["stretch", "pad"], Option(help="How a crop is brought to the input's size.")
    ] = "stretch",
    faces_like: Annotated[
        str | None, Option(help="For a face model, one that is aligned like it: celeba-resnet18.")
    ] = None,
    activation: Annotated[
        Literal["sigmoid", "softmax"] | None,
        Option(help="softmax if the outputs are classes of one softmax. Default: sigmoid."),
    ] = None,
    transform_input: Annotated[
        bool,
        Option(help="torchvision's Inception and GoogLeNet option; on with pretrained weights."),
    ] = True,
    out: Annotated[
        Path | None, Option(help="The model directory. Default: models/CHECKPOINT.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Create a model directory from a timm or torchvision checkpoint. No pickle is executed."""
    from softbio.files import to_safe_filename
    from softbio.inference.checkpoints import import_checkpoint
    from softbio.models.catalog import get_user_model_directory
    from softbio.models.model_io import check_destination, compute_checksum, write_model_directory
    from softbio.models.report import AttributeReport
    from softbio.models.weights import pack_weights
    from softbio.reporting.card import render_model_card

    if not (size_match := re.fullmatch(r"\s*(\d+)\s*[xX\u00d7,]\s*(\d+)\s*", size)):
        raise SoftbioError(f"Invalid --size {size!r}. Write height and width like 256x192.")
    out = out or get_user_model_directory() / to_safe_filename(checkpoint.stem)
    check_destination(out, overwrite)
    config, network = import_checkpoint(
        checkpoint,
        backbone,
        _read_attribute_names(attributes),
        (int(size_match[1]), int(size_match[2])),
        library=library,
        layer=layer,
        mean=mean,
        std=std,
        fit=fit,
        faces_like=faces_like,
        activation=activation,
        transform_input=transform_input,
    )
    weights = pack_weights(network.state_dict(), "float32")
    config = config.model_copy(update={"weights_sha256": compute_checksum(weights)})
    report = AttributeReport(data="", split="test", all={}, unseen={})
    write_model_directory(
        out, config, weights, report, render_model_card(out.resolve().name, config, report)
    )
    preprocessing = config.preprocessing
    source = f"Grad-CAM reads {network.layer}" if network.layer else "Heatmaps use occlusion"
    log_message(
        f"{source}. Images are normalised with mean {preprocessing.mean} "
        f"and std {preprocessing.std}."
    )
    if getattr(network.module, "transform_input", False):
        log_message(
            "transform_input is on. If it was trained from scratch, pass --no-transform-input."
        )
    log_message(
        f"Wrote {out}. It is uncalibrated until `softbio calibrate {out} --data LABELS.csv`."
    )


def _read_attribute_names(path: Path) -> list[str]:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise SoftbioError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if not (names := [name.strip() for name in re.split(r"[\n,;\t]", text) if name.strip()]):
        raise SoftbioError(f"{path} names no attribute. Write one on each line.")
    return names
