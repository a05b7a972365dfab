"""The attribute network: any timm backbone, global average pooling and a head."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, override

import timm
import torch
from pydantic import Field, field_validator
from torch import nn

from softbio.errors import BackboneError, ModelError, summarise_error
from softbio.settings import Settings

#: The name of a submodule that only training uses. Its weights are not stored.
AUXILIARY_HEAD = "auxiliary_head"

_DENSE_WIDTH = 1024


class Backbone(Settings):
    #: A timm name, with or without the tag of its pretrained weights.
    backbone: str

    @field_validator("backbone")
    @classmethod
    def _check_timm_name(cls, name: str) -> str:
        if not timm.is_model(name):
            raise ValueError(f"timm has no model {name!r}; timm.list_models() names them")
        return name

    @property
    def normalisation(self) -> dict[str, Any]:
        """The mean and std that the backbone's pretrained weights expect."""
        try:
            defaults = timm.get_pretrained_cfg(self.backbone)
        except RuntimeError:  # An unknown tag, which building the backbone reports.
            return {}
        return {"mean": defaults.mean, "std": defaults.std} if defaults else {}

    @property
    def family(self) -> str:
        """The backbone's name without its tag."""
        return self.backbone.partition(".")[0]


class Architecture(Backbone):
    backbone: str = "resnet18.a1_in1k"
    #: 1 removes the last downsampling, which doubles the heatmap's resolution.
    last_stride: Literal[1, 2] = 2
    head: Literal["linear", "dense"] = "linear"
    dropout: float = Field(default=0.2, ge=0, lt=1)


class FeatureMap(nn.Module):
    """Returns a backbone's last feature map as N x C x H x W. It is Grad-CAM's target layer."""

    def __init__(self, channels_last: bool) -> None:
        super().__init__()
        self.channels_last = channels_last

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return features.permute(0, 3, 1, 2) if self.channels_last else features


class PooledNetwork(nn.Module):
    """A network whose head takes only the mean of each channel of one feature map."""

    feature_map: FeatureMap
    #: If true, Grad-CAM needs no gradient, and can be part of an exported graph.
    has_linear_head = False
    #: If false, there is no ``forward_head``, and ``compute_logits_and_cams`` returns the heatmaps.
    has_pooled_head = True
    #: If false, a fused copy would only double the memory.
    has_batch_norm_to_fuse = True
    #: The parameters that have one row per output.
    output_parameter_names: tuple[str, ...] = ()

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def run_backbone(self, batch: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def forward_features(self, batch: torch.Tensor) -> torch.Tensor:
        return self.feature_map(self.run_backbone(batch))

    def forward_head(self, pooled: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def reset_outputs(self, bias: torch.Tensor) -> None:
        """Initialise ``output_parameter_names`` for training, so that the logits are ``bias``."""
        raise NotImplementedError

    def forward(
        self, batch: torch.Tensor, feature_maps: list[torch.Tensor] | None = None
    ) -> torch.Tensor:
        """Return the logits, and append the feature map to ``feature_maps`` if it is not None."""
        features = self.forward_features(batch)
        if feature_maps is not None:
            feature_maps.append(features)
        return self.forward_head(features.mean((2, 3)))

    def compute_head_gradients(self, pooled: torch.Tensor) -> torch.Tensor:
        """Return the Jacobian of the outputs by ``pooled``, as N x outputs x channels."""
        return torch.vmap(torch.func.jacrev(self.forward_head))(pooled)

    def get_early_layers(self, stage_count: int) -> list[nn.Module]:
        """Return the layers of the first ``stage_count`` stages, or none if stages are unknown."""
        return []

    def get_cam_target(self, stages_back: int) -> nn.Module:
        """Return the target layer for CAM methods. Here ``stages_back`` selects no earlier one."""
        return self.feature_map

    def compute_cams(self, features: torch.Tensor) -> torch.Tensor:
        """Return N x outputs x h x w sums of ``features``, weighted by each output's gradient."""
        return torch.einsum(
            "nkc,nchw->nkhw", self.compute_head_gradients(features.mean((2, 3))), features
        )


class AttributeNetwork(PooledNetwork):
    """Maps a batch of images to one logit per attribute."""

    output_parameter_names = ("classifier.weight", "classifier.bias")

    def __init__(
        self,
        architecture: Architecture,
        output_count: int,
        input_shape: tuple[int, int],
        pretrained: bool = False,
    ) -> None:
        super().__init__()
        self.backbone = _create_backbone(architecture, input_shape, pretrained)
        self.feature_map = FeatureMap(getattr(self.backbone, "output_fmt", None) == "NHWC")
        self.dropout = nn.Dropout(architecture.dropout)
        channels = self.backbone.feature_info.channels()[-1]
        self.hidden: nn.Module = nn.Identity()
        if architecture.head == "dense":
            self.hidden = nn.Sequential(nn.Linear(channels, _DENSE_WIDTH), nn.ReLU())
            channels = _DENSE_WIDTH
        self.has_linear_head = architecture.head == "linear"
        self.classifier = nn.Linear(channels, output_count)
        if architecture.last_stride == 1:
            self._remove_last_stride(architecture, input_shape)

    @override
    def run_backbone(self, batch: torch.Tensor) -> torch.Tensor:
        return self.backbone(batch)[-1]

    @override
    def forward_head(self, pooled: torch.Tensor) -> torch.Tensor:
        return self.classifier(self.dropout(self.hidden(pooled)))

    @override
    def reset_outputs(self, bias: torch.Tensor) -> None:
        nn.init.normal_(self.classifier.weight, std=0.01)
        self.classifier.bias.data = bias

    @override
    def compute_head_gradients(self, pooled: torch.Tensor) -> torch.Tensor:
        if self.has_linear_head:
            return self.classifier.weight.expand(pooled.shape[0], -1, -1)
        return super().compute_head_gradients(pooled)

    @override
    def get_early_layers(self, stage_count: int) -> list[nn.Module]:
        """Return the layers of the first ``stage_count`` stages (ResNet: stem, layer1, ...)."""
        if stage_count == 0:
            return []
        stage_ends, layers = self._list_stages_and_layers()
        end = stage_ends[min(stage_count, len(stage_ends)) - 1]
        last_index = max(index for index, (name, _) in enumerate(layers) if name.startswith(end))
        return [
            module for _, module in layers[: last_index + 1] if [*module.parameters(recurse=False)]
        ]

    @override
    def get_cam_target(self, stages_back: int) -> nn.Module:
        """Return the last module of the stage that is ``stages_back`` before the final one."""
        if not stages_back:
            return self.feature_map
        stage_ends, layers = self._list_stages_and_layers()
        stage = (
            dict(layers).get(stage_ends[-1 - stages_back])
            if stages_back < len(stage_ends)
            else None
        )
        if stage is None or self.feature_map.channels_last:
            raise ModelError("This backbone has no earlier feature map. Use the last stage.")
        return stage

    def _list_stages_and_layers(self) -> tuple[list[str], list[tuple[str, nn.Module]]]:
        """Return stage ends and layers by normalised name, since timm flattens or wraps them."""

        def normalise_name(name: str) -> str:
            return name.removeprefix("model.").replace(".", "_") + "_"

        stage_ends = [normalise_name(stage["module"]) for stage in self.backbone.feature_info.info]
        return stage_ends, [
            (normalise_name(name), module) for name, module in self.backbone.named_modules()
        ]

    def _remove_last_stride(self, architecture: Architecture, input_shape: tuple[int, int]) -> None:
        """Set stride 1 in the strided layers with the smallest output, found by a dummy input."""
        areas: dict[Any, int] = {}

        def record_area(module: nn.Module, _: object, output: torch.Tensor) -> None:
            areas[module] = output.shape[2] * output.shape[3]

        hooks = [
            module.register_forward_hook(record_area)
            for module in self.backbone.modules()
            if isinstance(module, nn.Conv2d | nn.MaxPool2d | nn.AvgPool2d)
            and module.stride in (2, (2, 2))
        ]
        dummy_input = torch.zeros(1, 3, *input_shape)
        stride_error = ModelError(
            f"The last stride of {architecture.family} cannot be removed. "
            "Set architecture.last_stride=2."
        )
        try:
            with torch.no_grad():
                self.eval().forward_features(dummy_input)
                for hook in hooks:
                    hook.remove()
                if not areas:
                    raise stride_error
                for module, area in areas.items():
                    if area == min(areas.values()):
                        module.stride = (1, 1)
                        if module.kernel_size == 2:  # A ResNet-D's pooling only downsamples.
                            module.kernel_size = 1
                self.forward_features(dummy_input)
        except RuntimeError as error:
            raise stride_error from error
        self.train()


def get_size_options(family: str, input_shape: tuple[int, int]) -> dict[str, Any]:
    """Return the ``timm.create_model`` options that a ``family`` with a fixed input size needs."""
    defaults = timm.get_pretrained_cfg(family)
    return {"img_size": input_shape} if defaults and defaults.fixed_input_size else {}


def _create_backbone(
    architecture: Architecture, input_shape: tuple[int, int], pretrained: bool
) -> Any:
    with wrap_backbone_errors(architecture):
        return timm.create_model(
            architecture.backbone if pretrained else architecture.family,
            pretrained=pretrained,
            features_only=True,
            out_indices=(-1,),
            **get_size_options(architecture.family, input_shape),
        )


@contextmanager
def wrap_backbone_errors(architecture: Backbone) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # timm and the Hub client share no base class.
        raise BackboneError(
            f"The backbone {architecture.backbone} could not be built or downloaded "
            f"({summarise_error(error)}). "
            "Check its name and the connection, or set pretrained=false."
        ) from error
