"""The models available on the page. A client cannot load any other."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np

from softbio.detection import detr
from softbio.detection.mtcnn import find_faces
from softbio.errors import ModelError
from softbio.export.page_options import parse_pair
from softbio.inference.age_model import AgeModel
from softbio.inference.loading import load_cached
from softbio.inference.model import Model
from softbio.models.catalog import AGE_MODEL, DEFAULT_MODELS, list_models
from softbio.models.config import ModelConfig
from softbio.models.model_io import read_config


class ModelRegistry:
    """The shipped models and ``custom_models``, as discovered at startup.

    ``pair`` replaces the default pair of its subject type.
    """

    def __init__(
        self, custom_models: Sequence[str | Model] = (), pair: Sequence[str] | str = ()
    ) -> None:
        self._directories = list_models(
            source for source in custom_models if not isinstance(source, Model)
        )
        self._loaded_models = {
            model.name: model for model in custom_models if isinstance(model, Model)
        }
        self.configs: dict[str, ModelConfig] = {}
        self._warmup_thread: threading.Thread | None = None
        #: An error message for each model that is missing or has an unreadable config.
        self.load_errors: list[str] = []
        for name, directory in self._directories.items():
            try:
                if isinstance(config := read_config(directory), ModelConfig):
                    self.configs[name] = config
            except ModelError as error:
                self.load_errors.append(str(error))
        self.configs |= {name: model.config for name, model in self._loaded_models.items()}
        self.opening_pair = parse_pair(pair, self.configs)
        self.load_errors += [
            f"The shipped model {name} is missing. Restore weights/{name}, or reinstall softbio."
            for name in DEFAULT_MODELS
            if name not in self._directories
        ]

    def list_names(self, subject: str | None = None) -> list[str]:
        """Return all model names, or the attribute models for ``subject`` ("body" or "face")."""
        return [
            name
            for name, config in self.configs.items()
            if not subject
            or ((config.task, config.subject) == ("attributes", subject) and config.attributes)
        ]

    def list_age_models(self) -> list[str]:
        """Return the names of the age models, the shipped one first."""
        names = [name for name, config in self.configs.items() if config.task == "age"]
        return sorted(names, key=lambda name: name != AGE_MODEL)

    def get_age_model(self, name: object) -> AgeModel:
        if not isinstance(model := self.get_model(name), AgeModel):
            raise ModelError(f"{name} does not estimate age. Choose a network under Options.")
        return model

    def select_compatible_model(self, selected: str | None, candidate: str | None) -> str | None:
        """Return ``candidate`` if it is another model with an attribute of ``selected``.

        Otherwise return the model with the largest overlap, or ``selected`` if none overlaps.
        """
        if not isinstance(selected, str) or not (config := self.configs.get(selected)):
            return candidate
        overlap_counts = {
            name: len(set(config.attributes) & set(self.configs[name].attributes))
            for name in self.list_names(config.subject)
            if name != selected
        }
        compatible_names = [name for name in overlap_counts if overlap_counts[name]]
        return (
            candidate
            if candidate in compatible_names
            else max(compatible_names, key=overlap_counts.__getitem__, default=selected)
        )

    def get_default_pair(self, subject: str) -> list[str | None]:
        """Return the two default models for ``subject``, or available ones if they are missing."""
        names = self.list_names(subject)
        ranked = (
            [name for name in self.opening_pair if name in names]
            or [name for name in DEFAULT_MODELS if name in names]
            or names
        )
        return [*ranked[:1], *ranked[:2][-1:]] or [None, None]

    def list_threshold_rules(self) -> list[str]:
        """Return the threshold rules that every calibrated model has."""
        calibrations = (config.calibration for config in self.configs.values())
        threshold_tables = [
            calibration.thresholds for calibration in calibrations if calibration.fitted_on
        ]
        return [
            rule
            for rule in next(iter(threshold_tables), {})
            if all(rule in table for table in threshold_tables)
        ]

    def get_model(self, name: object, rule: object = None) -> Model:
        if not isinstance(name, str) or name not in self.configs:
            raise ModelError("That network is not on offer here. Choose one of those listed.")
        model = self._loaded_models.get(name) or load_cached(name, self._directories[name])
        return model.with_thresholds(str(rule) if rule else None)

    @contextmanager
    def run_warmup(self) -> Iterator[None]:
        """Load and run the default models in a thread, which is joined when the block exits."""
        stop_event = threading.Event()
        self._warmup_thread = threading.Thread(target=self._load_defaults, args=[stop_event])
        self._warmup_thread.start()
        try:
            yield
        finally:  # The process aborts if it exits while torch is running in a thread.
            stop_event.set()
            self.wait_for_warmup()

    def wait_for_warmup(self) -> None:
        if self._warmup_thread:
            self._warmup_thread.join()

    def _load_defaults(self, stop_event: threading.Event) -> None:
        blank_image = np.zeros((160, 64, 3), np.uint8)
        for name in dict.fromkeys([*self.opening_pair, *DEFAULT_MODELS]):
            if stop_event.is_set():
                return
            with suppress(ModelError):  # The error is reported when a session requests the model.
                self.get_model(name).predict(blank_image)
        find_faces(blank_image)
        if detr.is_detector_cached() and not stop_event.is_set():
            with suppress(ModelError):
                detr.detect_objects(blank_image)
