"""Read, verify and write a model directory."""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch.overrides import TorchFunctionMode

from softbio.errors import ModelError, summarise_error
from softbio.models.config import CONFIG_TYPES, FORMAT_VERSION, Config
from softbio.models.migration import migrate_config
from softbio.models.report import REPORT_TYPES, AnyReport, AttributeReport
from softbio.models.weights import unpack_weights

WEIGHTS_FILE = "model.safetensors"
CONFIG_FILE = "config.json"
METRICS_FILE = "metrics.json"
CARD_FILE = "README.md"
MODEL_FILES = (WEIGHTS_FILE, CONFIG_FILE, METRICS_FILE, CARD_FILE)


def compute_checksum(weights: bytes) -> str:
    return hashlib.sha256(weights).hexdigest()


def read_config_bytes(directory: Path) -> bytes:
    return _read_file(directory, CONFIG_FILE)


def read_config(directory: Path) -> Config:
    try:
        fields = json.loads(read_config_bytes(directory))
        if not isinstance(fields, dict):
            raise ValueError(f"expected a JSON object, got {type(fields).__name__}")
        version = fields.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ModelError(
                f"The model in {directory} has format {version}, and this softbio reads up to "
                f"{FORMAT_VERSION}. Upgrade softbio."
            )
        if (task := str(fields.get("task"))) not in CONFIG_TYPES:
            raise ValueError(f"there is no task {task!r}")
        return CONFIG_TYPES[task].model_validate(migrate_config(fields))
    except ValueError as error:
        raise _make_damaged_error(
            directory, f"{CONFIG_FILE} is not valid ({summarise_error(error)})"
        ) from error


def serialize_config(config: Config) -> bytes:
    return f"{config.model_dump_json(indent=1)}\n".encode()


def read_report(directory: Path, config: Config) -> AnyReport:
    try:
        report = REPORT_TYPES[config.task].model_validate_json(_read_file(directory, METRICS_FILE))
    except ValueError as error:
        raise _make_damaged_error(
            directory, f"{METRICS_FILE} is not valid ({summarise_error(error)})"
        ) from error
    if isinstance(report, AttributeReport) and (config.data.is_custom or config.seen):
        return report.apply_averaging()  # Formats 1 to 3 averaged a user's data per image.
    return report


def read_weights(directory: Path, config: Config) -> bytes:
    weights = _read_file(directory, WEIGHTS_FILE)
    if weights.startswith(b"version https://git-lfs"):
        raise ModelError(f"{directory / WEIGHTS_FILE} is a Git LFS pointer. Run `git lfs pull`.")
    if compute_checksum(weights) != config.weights_sha256:
        raise _make_damaged_error(
            directory, f"{WEIGHTS_FILE} does not match the checksum in {CONFIG_FILE}"
        )
    return weights


def read_network(directory: Path, config: Config, weights: bytes) -> Any:
    try:
        return build_network(config, weights)
    except (SafetensorError, RuntimeError) as error:
        raise _make_damaged_error(
            directory, f"{WEIGHTS_FILE} does not fit the network in {CONFIG_FILE}"
        ) from error


def build_network(config: Config, weights: bytes) -> Any:
    """Build the network that ``config`` describes, and load ``weights`` into it."""
    with _SkipWeightInit():
        network = config.build()
    network.load_state_dict(unpack_weights(weights))
    return network.eval()


class _SkipWeightInit(TorchFunctionMode):
    """Skips random weight initialisation, which dominates the time to build a network."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", "") == "torch.nn.init":
            return kwargs["tensor"]
        return func(*args, **kwargs or {})


def check_destination(directory: Path, overwrite: bool) -> None:
    """Raise unless ``directory`` is absent or empty, or holds a model and ``overwrite`` is set."""
    if not directory.exists() or (directory.is_dir() and not any(directory.iterdir())):
        return
    if not ((directory / CONFIG_FILE).is_file() and (directory / WEIGHTS_FILE).is_file()):
        raise ModelError(f"{directory} exists and is not a model folder. Choose another --out.")
    if not overwrite:
        raise ModelError(
            f"{directory} already holds a finished model. "
            "Choose another --out, or pass --overwrite."
        )


def write_model_directory(
    directory: Path, config: Config, weights: bytes, report: AnyReport, card: str
) -> None:
    """Write a model to ``directory`` by staging and renaming, so that it is never partial.

    Other files in an existing ``directory`` are kept.
    """
    directory = directory.resolve()
    directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=f".{directory.name}.", dir=directory.parent
    ) as temporary_directory:
        staging, backup = Path(temporary_directory, "new"), Path(temporary_directory, "old")
        if directory.exists():
            shutil.copytree(directory, staging, symlinks=True)
        staging.mkdir(exist_ok=True)
        contents = {
            WEIGHTS_FILE: weights,
            CONFIG_FILE: serialize_config(config),
            METRICS_FILE: f"{report.model_dump_json()}\n".encode(),
            CARD_FILE: card.encode(),
        }
        for name, content in contents.items():
            (staging / name).unlink(missing_ok=True)  # Never write through a symlink.
            (staging / name).write_bytes(content)
        try:
            if directory.exists():
                directory.rename(backup)
            staging.rename(directory)
        finally:
            if backup.exists() and not directory.exists():
                backup.rename(directory)


def _read_file(directory: Path, name: str) -> bytes:
    try:
        return (directory / name).read_bytes()
    except OSError as error:
        raise _make_damaged_error(directory, f"{name} cannot be read ({error.strerror})") from error


def _make_damaged_error(directory: Path, cause: str) -> ModelError:
    return ModelError(
        f"The model in {directory} is damaged: {cause}. "
        "Restore the folder from where it came, or train it again."
    )
