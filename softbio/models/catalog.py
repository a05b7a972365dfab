"""Find a model by shipped name, directory or Hub repo id."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from softbio.errors import ModelError, summarise_error
from softbio.models.model_io import CONFIG_FILE, MODEL_FILES, WEIGHTS_FILE
from softbio.resources import get_bundled_path


class Family(NamedTuple):
    """Shipped models of one recipe. Each is a directory ``weights/RECIPE-VARIANT``."""

    recipe: str
    #: Shallowest first.
    variants: tuple[str, ...]
    #: Whether ``compared_models`` run when no model is specified.
    is_default: bool = False

    @property
    def models(self) -> list[str]:
        return [f"{self.recipe}-{variant}" for variant in self.variants]

    @property
    def compared_models(self) -> list[str]:
        """The shallow and the deep model that the page compares."""
        return self.models[:2]


FAMILIES = (
    PEOPLE := Family("people", ("resnet18", "resnet34", "siglip2"), is_default=True),
    PETA := Family("peta", ("resnet18", "resnet34", "resnet50")),
    CELEBA := Family("celeba", ("resnet18", "resnet34"), is_default=True),
    UTKFACE := Family("utkface", ("efficientnet-b3",), is_default=True),
    PERSON_MASKS := Family("person", ("deeplabv3plus",)),
)
SHIPPED_MODELS = tuple(name for family in FAMILIES for name in family.models)
DEFAULT_MODELS = tuple(
    name for family in FAMILIES if family.is_default for name in family.compared_models
)
AGE_MODEL = UTKFACE.models[0]
SEGMENTER = PERSON_MASKS.models[0]


def get_user_model_directory() -> Path:
    """Return the default output directory of ``softbio train``, which the app also searches."""
    return Path(os.environ.get("SOFTBIO_MODELS") or "models")


def is_shipped(directory: Path) -> bool:
    return directory.resolve().parent == get_bundled_path("weights").resolve()


def list_models(extra_sources: Iterable[str] = ()) -> dict[str, Path]:
    """Map names to directories, for shipped and custom models and for ``extra_sources``.

    Damaged models are included.
    """
    directories: dict[str, Path] = {}
    resolved_directories: set[Path] = set()

    def add_model(name: str, directory: Path) -> None:
        if (resolved := directory.resolve()) not in resolved_directories:
            resolved_directories.add(resolved)
            while name in directories:
                name += "-own"
            directories[name] = directory

    for root in (get_bundled_path("weights"), get_user_model_directory()):
        for directory in sorted(root.glob("[!.]*/")):
            if (directory / CONFIG_FILE).exists() or (directory / WEIGHTS_FILE).exists():
                add_model(directory.name, directory)
    for source in extra_sources:
        add_model(*locate_model(source))
    return directories


def locate_model(source: str | os.PathLike[str]) -> tuple[str, Path]:
    """Return the name and directory of ``source``, downloading it if it is a Hub repo id."""
    if not isinstance(source, str | os.PathLike):
        raise ModelError(
            f"The model source has the unsupported type {type(source).__name__}. "
            "Pass a name, a directory or a Hub repo id."
        )
    if source in SHIPPED_MODELS and (get_bundled_path("weights") / source / CONFIG_FILE).exists():
        # This skips ``list_models``, which takes milliseconds.
        return str(source), get_bundled_path("weights") / source
    models_by_name = list_models()
    if isinstance(source, str) and source in models_by_name:
        return source, models_by_name[source]
    path = Path(source).expanduser()
    if path.is_dir():
        directory = path.resolve()
        names = [name for name, other in models_by_name.items() if other.resolve() == directory]
        if names:
            return names[0], path
        return directory.name + ("-own" if directory.name in models_by_name else ""), path
    is_repo_id = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)
    if is_repo_id and not path.parent.exists():
        return str(source), _download_model(str(source))
    raise ModelError(
        f"There is no model or model directory {str(source)!r}. "
        f"Pass a directory, a Hub repo id or one of: {', '.join(models_by_name)}."
    )


def is_transformers_directory(directory: Path) -> bool:
    try:
        return "model_type" in json.loads((directory / CONFIG_FILE).read_bytes())
    except (OSError, ValueError, TypeError):  # ``read_config`` reports it.
        return False


def _download_model(repo_id: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        config_path = Path(hf_hub_download(repo_id, CONFIG_FILE))
        is_transformers = is_transformers_directory(config_path.parent)
        names = (WEIGHTS_FILE, "preprocessor_config.json") if is_transformers else MODEL_FILES
        for name in names:  # The snapshot directory is named after its commit.
            hf_hub_download(repo_id, name, revision=config_path.parent.name)
    except Exception as error:  # The Hub client's errors share no base class.
        raise ModelError(
            f"{repo_id!r} is not a local directory, and could not be downloaded from the Hub "
            f"({summarise_error(error)}). Check the name and the connection; a private repo needs "
            "`hf auth login`."
        ) from error
    return config_path.parent
