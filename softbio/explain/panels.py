"""Draw the panels of a grid figure: overlays, raw maps, external maps and differences."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from softbio.errors import ModelError, SoftbioError
from softbio.explain.methods import LAYERS, POSITIVE_ONLY_METHODS, CamOptions, compute_cam
from softbio.imaging.overlay import draw_signed_map
from softbio.imaging.preprocess import Preprocessing
from softbio.imaging.read import Pixels
from softbio.inference.loading import load_models
from softbio.inference.model import Model
from softbio.inference.overlay import draw_overlay, draw_overlay_difference, resize_crop
from softbio.inference.predictions import format_probability
from softbio.inference.results import Result
from softbio.models.gradcam import Heatmap, Heatmaps

#: The results of one person for one attribute, each with its name for that attribute.
type Group = Sequence[tuple[Result, str]]

DIFFERENCE_TITLE = "Difference"

_PANEL_PIXELS = 600
# Logits vary with the batch size and the device, and more with resampling.
_LOGIT_TOLERANCE = 0.02
_DOWNSCALED_LOGIT_TOLERANCE = 0.5
# An external overlay saturates here, since a few outliers dominate a per-pixel gradient map.
_SATURATION_PERCENTILE = 99
_CROP_COORDINATES = Preprocessing(height=_PANEL_PIXELS, width=_PANEL_PIXELS, fit="stretch")


class Panel(NamedTuple):
    #: The header: the model's name, "Difference", an external map's title, or "" for the crop.
    model: str
    caption: str
    pixels: Pixels
    #: The line under the caption: the evidence's direction, or a raw map's scale.
    note: str = ""


@dataclass(frozen=True)
class PanelOptions:
    """Which panels to draw. ``softbio.figure`` documents the fields."""

    method: str = "Grad-CAM"
    layer: str = LAYERS[0]
    against: bool | None = None
    difference: bool = True
    raw: bool = False
    heatmaps: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.create_cam_options(bool(self.against))  # Validates ``method`` and ``layer``.
        if not isinstance(self.heatmaps, Mapping):
            raise SoftbioError(
                f"heatmaps is a {type(self.heatmaps).__name__}, expected a mapping of titles to "
                'maps, such as {"Saliency": attribution}.'
            )

    def create_cam_options(self, against: bool = False) -> CamOptions:
        return CamOptions(self.method, self.layer, against)


def draw_crop_panel(result: Result) -> Panel:
    return Panel("", "", resize_crop(result, _PANEL_PIXELS))


def draw_group_panels(
    group: Group, options: PanelOptions, models: Mapping[str, Model]
) -> list[Panel]:
    """Draw a panel per result in ``group``, their difference, and then the external maps."""
    plain_options = options.create_cam_options()

    def explain_result(result: Result, name: str, against: bool) -> Result:
        model = None if plain_options == CamOptions() else _get_verified_model(result, models)
        return compute_cam(options.create_cam_options(against), model, result, name)

    is_signed = plain_options.method not in POSITIVE_ONLY_METHODS
    explained = [
        (explain_result(result, name, is_signed and _should_negate(result, name, options)), name)
        for result, name in group
    ]
    panels = [draw_heatmap_panel(result, name, options.raw) for result, name in explained]
    if options.difference and not options.raw and len(group) == 2:
        if explained[0][0].heatmaps.is_negated != explained[1][0].heatmaps.is_negated:
            explained = [
                (
                    explain_result(source, name, False) if result.heatmaps.is_negated else result,
                    name,
                )
                for (source, _), (result, name) in zip(group, explained, strict=True)
            ]
        panels += draw_difference_panels(explained)
    for title, source in options.heatmaps.items():
        for result, name in group:
            attribution = _to_map(title, source(result, name) if callable(source) else source)
            heatmaps = _wrap_external_map(attribution, result, name, options, models)
            panel = draw_heatmap_panel(replace(result, heatmaps=heatmaps), name, options.raw)
            header = f"{title}, {result.model}" if len(group) > 1 else str(title)
            panels.append(panel._replace(model=header))
    return panels


def draw_heatmap_panel(result: Result, name: str, raw: bool = False) -> Panel:
    """Draw heatmap ``name`` of ``result`` at full opacity, or its raw values without the crop."""
    caption = _format_caption(result, name)
    if raw:
        values = result.heatmaps.get_raw(name)
        scale = f"±{np.abs(values).max():.2g}"
        return Panel(result.model, caption, draw_signed_map(values, _PANEL_PIXELS), scale)
    if not _is_visible(result, name):
        return Panel(result.model, caption, resize_crop(result, _PANEL_PIXELS))
    note = _format_direction(result)
    if not (result.heatmaps.get_raw(name) > 0).any():
        note = f"no {note}"
    return Panel(result.model, caption, draw_overlay(result, name, _PANEL_PIXELS, 1.0), note)


def draw_difference_panels(group: Group) -> list[Panel]:
    """Return the difference panel of two results with equal crop shapes, and otherwise none."""
    if len(group) != 2 or group[0][0].crop.shape != group[1][0].crop.shape:
        return []
    (first, name), (second, second_name) = group
    second = second.select_and_rename({second_name: name})
    # A model that rejects the attribute has only weak evidence for it, so its map is faded.
    states = {(_is_absent(result, name), _is_visible(result, name)) for result in (first, second)}
    opacity = 1.0 if len(states) == 1 and _is_visible(first, name) else None
    pixels = draw_overlay_difference(first, second, name, _PANEL_PIXELS, opacity)
    note = _format_direction(first) if _is_visible(first, name) else ""
    return [Panel(DIFFERENCE_TITLE, "blue: first network\norange: second", pixels, note)]


def _is_visible(result: Result, name: str) -> bool:
    return name not in result.attributes or result.attributes[name].visible


def _is_absent(result: Result, name: str) -> bool:
    return name in result.attributes and not result.attributes[name].present


def _should_negate(result: Result, name: str, options: PanelOptions) -> bool:
    if options.against is not None:
        return options.against
    return not options.raw and _is_absent(result, name)


def _format_direction(result: Result) -> str:
    return "evidence against" if result.heatmaps.is_negated else "evidence for"


def _format_caption(result: Result, name: str) -> str:
    if (attribute := result.attributes.get(name)) is None:
        return f"{result.get_label(name)}\n{result.format_prediction(name)}"
    caption = f"{attribute.label}\n{attribute.verdict}"
    if attribute.visible:
        caption += f", {format_probability(attribute.probability)}"
    if attribute.untested:
        caption += " (untested)"
    if not attribute.calibrated:
        caption += " (uncalibrated)"
    return caption


def _to_map(title: str, attribution: Any) -> Heatmap:
    """Convert an array or tensor to H x W, summing any channels."""
    if isinstance(attribution, torch.Tensor):
        attribution = attribution.detach().cpu().float().numpy()
    try:
        values = np.asarray(attribution, np.float32)
    except (TypeError, ValueError) as error:
        raise SoftbioError(
            f"heatmaps[{title!r}] is a {type(attribution).__name__}, expected an array or tensor."
        ) from error
    shape = values.shape
    if values.ndim == 4 and len(values) == 1:
        values = values[0]
    if values.ndim == 3 and {values.shape[0], values.shape[2]} & {1, 3}:
        values = values.sum(0 if len(values) in (1, 3) else 2)
    if values.ndim != 2 or not values.size or not np.isfinite(values).all():
        raise SoftbioError(
            f"heatmaps[{title!r}] has shape {shape}, expected finite values for one image: "
            "H x W, or with 1 or 3 channels first or last."
        )
    return values


def _wrap_external_map(
    values: Heatmap, result: Result, name: str, options: PanelOptions, models: Mapping[str, Model]
) -> Heatmaps:
    """Wrap ``values``, which cover the crop if they have its shape, or else the network's input."""
    preprocessing = _get_model(result, models).config.preprocessing
    crop_shape = result.crop.shape[0], result.crop.shape[1]
    if values.shape == crop_shape != (preprocessing.height, preprocessing.width):
        preprocessing = _CROP_COORDINATES
    # A map without negative values, such as a saliency map, has no evidence against.
    is_negated = _should_negate(result, name, options) and bool(options.against or values.min() < 0)
    values = -values if is_negated else values
    if not options.raw and values.max() > 0:
        values = values.clip(max=np.percentile(values[values > 0], _SATURATION_PERCENTILE))
    return Heatmaps({name: values.astype(np.float32)}, preprocessing, crop_shape, is_negated)


def _get_model(result: Result, models: Mapping[str, Model]) -> Model:
    return result.source_model or models.get(result.model) or load_models(result.model)[0]


def _get_verified_model(result: Result, models: Mapping[str, Model]) -> Model:
    """Return the model behind ``result``, and verify that it still gives the result's logits."""
    model = _get_model(result, models)
    if result.is_downscaled and result.source_model:
        return model  # A track's crop no longer gives the same logits.
    (logits,) = model.compute_logits([result.crop])
    tolerance = _DOWNSCALED_LOGIT_TOLERANCE if result.is_downscaled else _LOGIT_TOLERANCE
    if logits.shape != result.logits.shape or not np.allclose(
        logits, result.logits, rtol=tolerance, atol=tolerance
    ):
        raise ModelError(
            f"{result.model} no longer gives this result's logits, so its heatmap would explain "
            "another prediction. Predict again, or pass the original model as models=."
        )
    return model
