"""The page's options, which ``launch`` applies and ``deploy`` writes into a Space."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from softbio.errors import SoftbioError
from softbio.imaging.read import IMAGE_SUFFIXES
from softbio.models.config import ModelConfig

TAB_NAMES = ("compare", "distance", "video", "audit", "evidence", "batch", "about")
PASSWORD_VARIABLE = "SOFTBIO_PASSWORD"
MAX_EXAMPLES = 24


def read_password() -> str | None:
    return os.environ.get(PASSWORD_VARIABLE) or None


def parse_tab_names(tabs: Sequence[str] | str) -> list[str]:
    """Validate ``tabs``, a sequence or a comma-separated string. Empty selects ``TAB_NAMES``."""
    names = [name.lower() for name in _split_names(tabs)]
    if unknown := [name for name in names if name not in TAB_NAMES]:
        raise SoftbioError(f"There is no tab {unknown[0]!r}. Choose from: {', '.join(TAB_NAMES)}.")
    return list(dict.fromkeys(names or TAB_NAMES))


def parse_pair(pair: Sequence[str] | str, configs: Mapping[str, ModelConfig]) -> list[str]:
    """Validate ``pair``, the names of two comparable models in ``configs``, or none."""
    if not (names := _split_names(pair)):
        return []
    choices = [
        name
        for name, config in configs.items()
        if config.task == "attributes" and config.attributes
    ]
    if len(names) != 2 or not set(names) <= set(choices):
        raise SoftbioError(f"pair is {','.join(names)!r}, expected two of: {', '.join(choices)}.")
    first, second = (configs[name] for name in names)
    if first.subject != second.subject or set(first.attributes).isdisjoint(second.attributes):
        raise SoftbioError(
            f"{names[0]} and {names[1]} cannot be compared. Set pair to two body models or two "
            "face models that share an attribute."
        )
    return names


def list_examples(directory: str | os.PathLike[str] | None) -> dict[str, Path]:
    """Return the images directly in ``directory`` by file stem, in name order."""
    if directory is None:
        return {}
    try:
        paths = sorted(Path(directory).absolute().iterdir())
    except OSError as error:
        raise SoftbioError(
            f"Cannot list {directory} ({error.strerror}). Set examples to a directory of images."
        ) from error
    examples: dict[str, Path] = {}
    for path in paths:
        is_image = path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")
        if is_image and (other := examples.setdefault(path.stem, path)) != path:
            raise SoftbioError(f"{other.name} and {path.name} have the same label. Rename one.")
    if not 1 <= len(examples) <= MAX_EXAMPLES:
        raise SoftbioError(
            f"{directory} has {len(examples)} images, expected 1 to {MAX_EXAMPLES} examples."
        )
    return examples


def _split_names(names: Sequence[str] | str) -> list[str]:
    items = names.split(",") if isinstance(names, str) else names
    return [item.strip() for item in items if item.strip()]
