"""Compute heatmaps by any method, at earlier layers, or for a negated score."""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from softbio.errors import ModelError, SoftbioError, summarise_error
from softbio.imaging.read import ImageLike, Pixels, read_image
from softbio.inference.loading import ModelLike, load_models
from softbio.inference.model import Model
from softbio.inference.occlusion import compute_occlusion_maps
from softbio.inference.results import Result
from softbio.known_attributes import find_name, get_default_spec, resolve_name
from softbio.models.cam_methods import METHODS, OCCLUSION, SCORE_CAM, compute_hooked_cams
from softbio.models.gradcam import Heatmap, Heatmaps

LAYERS = ("Last stage", "One stage earlier", "Two stages earlier")
#: These keep only positive gradients, so their map for a negated score is nearly the same map.
POSITIVE_ONLY_METHODS = ("Grad-CAM++", "LayerCAM")
#: The negative part of these methods' maps is the map for the negated score.
SIGNED_METHODS = ("Grad-CAM", OCCLUSION, "HiResCAM")

type ProgressCallback = Callable[[float], object]

# Score-CAM runs the network once per channel.
_score_cam_lock = threading.Lock()
# By ``id(result.logits)``, which renamed copies of a result share. An entry is freed with them.
_occlusion_cache: dict[int, Heatmap] = {}


@dataclass(frozen=True)
class CamOptions:
    """Which heatmap to compute. Names match in any letter case. Occlusion ignores ``layer``."""

    method: str = "Grad-CAM"
    layer: str = LAYERS[0]
    #: Whether to compute the map for the negated score.
    against: bool = False

    def __post_init__(self) -> None:
        for name, choices in (("method", METHODS), ("layer", LAYERS)):
            value = getattr(self, name)
            match = {choice.lower(): choice for choice in choices}.get(str(value).lower())
            if match is None:
                raise SoftbioError(f"{name} is {value!r}, expected one of: {', '.join(choices)}.")
            object.__setattr__(self, name, match)
        if self.method == OCCLUSION:
            object.__setattr__(self, "layer", LAYERS[0])
        if self.against and self.method in POSITIVE_ONLY_METHODS:
            raise SoftbioError(f"{self.method} cannot show evidence against. Use Grad-CAM.")

    @property
    def title(self) -> str:
        return self.method + ("" if self.layer == LAYERS[0] else f", {self.layer.lower()}")


def compute_heatmaps(
    model: ModelLike,
    crop: ImageLike,
    method: str = "Grad-CAM",
    layer: str = LAYERS[0],
    on_progress: ProgressCallback = lambda fraction: None,
) -> Heatmaps:
    """Compute the heatmap of every attribute of ``model`` for ``crop``.

    Args:
        model: A loaded model, or a source that ``load`` accepts.
        crop: One person, or one aligned face: a path, a PIL image or a uint8 RGB array.
        method: "Grad-CAM", "Occlusion", "Grad-CAM++", "HiResCAM", "LayerCAM" or "Score-CAM", in
            any letter case.
        layer: "Last stage", "One stage earlier" or "Two stages earlier". Occlusion ignores it.
        on_progress: Called with the completed fraction. It may raise to cancel.

    Returns:
        The same type as ``Result.heatmaps``. Grad-CAM, occlusion and HiResCAM are signed, and so
        have ``against``.

    Raises:
        SoftbioError: ``method`` or ``layer`` is unknown.
        ModelError: The network has no such ``layer``.
        PictureError: ``crop`` is unreadable or outside the size limits.

    Example::

        heatmaps = softbio.compute_heatmaps("people-resnet18", "person.jpg", method="occlusion")
        print(heatmaps["coat"].shape, heatmaps.against["coat"].shape)
    """
    options, pixels = CamOptions(method, layer), read_image(crop)
    (loaded_model,) = load_models([model])
    if options == CamOptions():
        heatmaps = next(loaded_model.predict_pixels([pixels])).heatmaps
        on_progress(1)
        return heatmaps
    if options.method == OCCLUSION:
        maps = compute_occlusion_maps(loaded_model, pixels, on_progress=on_progress)
    else:
        maps = _run_cam(options, loaded_model, pixels, loaded_model.heatmap_names, on_progress)
    return build_heatmaps(loaded_model, pixels, maps, options.method in SIGNED_METHODS)


def build_heatmaps(model: Model, crop: Pixels, maps: Heatmap, is_signed: bool = True) -> Heatmaps:
    """Name ``maps``, which is outputs x h x w and covers the network's input for ``crop``."""
    return Heatmaps(
        dict(zip(model.heatmap_names, maps, strict=False)),
        model.config.preprocessing,
        (crop.shape[0], crop.shape[1]),
        labels=get_heatmap_labels(model),
        is_signed=is_signed,
    )


def compute_cam(
    options: CamOptions,
    model: Model | None,
    result: Result,
    name: str,
    on_progress: ProgressCallback = lambda fraction: None,
) -> Result:
    """Compute the heatmap of ``name``, and return ``result`` with that map.

    ``on_progress`` is called with the completed fraction. Plain Grad-CAM needs no ``model``.
    Occlusion runs one sweep per ``result``, for all names.
    """
    if options.title == CamOptions().title or not model:
        return replace(result, heatmaps=result.heatmaps.against) if options.against else result
    # In a comparison, a result may carry another network's name for the same attribute.
    labels = get_heatmap_labels(model)
    model_attribute = find_name(name, labels) or resolve_name(result.get_label(name), labels)
    if options.method == OCCLUSION:
        if (key := id(result.logits)) not in _occlusion_cache:
            _occlusion_cache[key] = compute_occlusion_maps(
                model, result.crop, on_progress=on_progress
            )
            weakref.finalize(result.logits, _occlusion_cache.pop, key, None)
        cam = _occlusion_cache[key][model.heatmap_names.index(model_attribute)]
        cam = -cam if options.against else cam
    else:
        (cam,) = _run_cam(options, model, result.crop, [model_attribute], on_progress)
    shape = result.crop.shape[0], result.crop.shape[1]
    heatmaps = Heatmaps({name: cam}, model.config.preprocessing, shape, options.against)
    return replace(result, heatmaps=heatmaps)


def get_heatmap_labels(model: Model) -> dict[str, str]:
    specs = model.config.specs
    return {name: (specs.get(name) or get_default_spec(name)).label for name in model.heatmap_names}


def _run_cam(
    options: CamOptions,
    model: Model,
    crop: Pixels,
    names: Sequence[str],
    on_progress: ProgressCallback,
) -> Heatmap:
    """Return the class activation map of each of ``names``, at the feature map's resolution."""
    is_in_callback = False

    def report_progress(fraction: float) -> None:
        nonlocal is_in_callback
        is_in_callback = True
        on_progress(fraction)
        is_in_callback = False

    with ExitStack() as stack:
        if options.method == SCORE_CAM:
            if not _score_cam_lock.acquire(blocking=False):
                raise SoftbioError("Another Score-CAM is running. Try again in a minute.")
            stack.callback(_score_cam_lock.release)
        try:
            return compute_hooked_cams(
                model.runner,
                model.to_input([crop]),
                [model.heatmap_names.index(name) for name in names],
                sign=-1 if options.against else 1,
                method=options.method,
                stages_back=LAYERS.index(options.layer),
                on_progress=report_progress,
            )
        except (ValueError, RuntimeError) as error:
            if is_in_callback:  # A cancellation propagates unchanged.
                raise
            raise ModelError(
                f"{options.title} does not work on {model.name} ({summarise_error(error)}). "
                "Use the last stage."
            ) from error
