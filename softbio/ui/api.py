"""The named endpoints, for ``gradio_client``. docs/api.md describes them."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gradio as gr

from softbio.detection.subjects import Framing
from softbio.errors import PictureError, SoftbioError
from softbio.explain.distance_sweep import DistanceSweep, extract_faces
from softbio.explain.grid import draw_grid
from softbio.explain.panels import PanelOptions
from softbio.explain.selection import select_explanations
from softbio.files import to_safe_filename
from softbio.imaging.read import Pixels, read_image
from softbio.inference.analysis import analyze
from softbio.inference.model import Model
from softbio.models.catalog import AGE_MODEL, DEFAULT_MODELS
from softbio.ui.registry import ModelRegistry


def register_endpoints(registry: ModelRegistry, directory: Path) -> None:
    def resolve_models(names: object, rule: object = None) -> list[Model]:
        names = names or [name for name in DEFAULT_MODELS if name in registry.list_names()]
        loaded_models = (
            registry.get_model(name, rule)
            for name in (names if isinstance(names, list) else [names])
        )
        return list({model.name: model for model in loaded_models}.values())

    def list_models() -> list[dict[str, Any]]:
        """List the models on offer, with what each takes and predicts."""
        return [
            {
                "name": name,
                "task": config.task,
                "subject": config.subject,
                "attributes": [
                    attribute
                    for attribute in config.attributes
                    if not config.specs[attribute].judgement
                ],
            }
            for name, config in registry.configs.items()
        ]

    def predict(
        photo: gr.FileData,
        models: list[str] | None = None,
        framing: Framing = "auto",
        thresholds: str | None = None,
    ) -> list[dict[str, Any]]:
        """Describe everyone in the photo, most prominent first, with each model's results."""
        with _convert_errors():
            subjects = analyze(
                _read_upload(photo), resolve_models(models, thresholds), framing=framing
            )
        return [subject.to_dict() for subject in subjects]

    def explain(
        photo: gr.FileData,
        attribute: str | None = None,
        models: list[str] | None = None,
        person: int = 1,
        framing: Framing = "auto",
        method: str = "Grad-CAM",
    ) -> gr.FileData:
        """Draw a PNG figure of where each network looked for one attribute of one person."""
        with _convert_errors():
            if not isinstance(person, int) or not isinstance(attribute, str | None):
                raise SoftbioError(
                    f"Invalid attribute={attribute!r} or person={person!r}. "
                    "Pass attribute as a string and person as an integer."
                )
            options = PanelOptions(method)
            (explanation,) = select_explanations(
                _read_upload(photo),
                resolve_models(models),
                [attribute] if attribute else [],
                [person],
                framing,
                has_explicit_models=bool(models),
            )
            figure = draw_grid([[explanation.group]], options, {})
        file_name = f"softbio-{to_safe_filename(explanation.name)}.png"
        figure.save(path := Path(tempfile.mkdtemp(dir=directory), file_name))
        return gr.FileData(path=str(path), orig_name=path.name)

    def distance(photo: gr.FileData, model: str = AGE_MODEL) -> list[dict[str, Any]]:
        """Describe the most prominent face as uploaded, and at simulated 2 to 20 m."""
        with _convert_errors():
            age_model, pixels = registry.get_age_model(model), _read_upload(photo)
            face = extract_faces(pixels, age_model)[0]
        sweep = DistanceSweep.from_face(age_model, face)
        return [
            {"simulated_m": metres, "trained": (metres or 0) <= sweep.max_trained_distance_m}
            | result.to_dict()
            for metres, result in [(None, sweep.original), *sweep.by_distance.items()]
        ]

    gr.api(list_models, api_name="models")
    for endpoint in (predict, explain, distance):
        gr.api(endpoint, api_name=endpoint.__name__, concurrency_id="api", concurrency_limit=2)


def _read_upload(photo: object) -> Pixels:
    """Read the upload ``photo``. ``RequestGuard`` has checked that its path is an upload."""
    if not isinstance(photo, dict) or "path" not in photo:
        raise PictureError("The photo must be uploaded. Wrap its path in handle_file().")
    return read_image(photo["path"])


@contextmanager
def _convert_errors() -> Iterator[None]:
    try:
        yield
    except SoftbioError as error:
        raise gr.Error(str(error), print_exception=False) from error
