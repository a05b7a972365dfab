"""Read a recipe from a TOML file and the command line."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from softbio.errors import RecipeError, summarise_error
from softbio.imaging.preprocess import Preprocessing
from softbio.models.catalog import locate_model
from softbio.models.model_io import read_config
from softbio.training.recipe import RECIPE_TYPES, Recipe

RECIPE_DIRECTORY = Path(__file__).with_name("recipes")


def read_recipe(
    source: str, overrides: Sequence[str] = (), start_from: str | None = None
) -> Recipe:
    """Read ``source``, a shipped recipe or TOML file, and apply ``section.key=value`` overrides.

    The model ``start_from`` supplies the architecture and preprocessing, which ``overrides`` can
    change.
    """
    fields = _read_fields(source)
    if start_from:
        config = read_config(locate_model(start_from)[1])
        if config.task != (recipe_task := fields.get("task", "attributes")):
            raise RecipeError(
                f"start_from={start_from!r} is a model for {config.task}, but the recipe has "
                f"task={recipe_task!r}. Start from another model."
            )
        fields |= config.model_dump(include={"architecture", "preprocessing"})
        fields["start_from"] = start_from
    for override in overrides:
        _apply_override(fields, override)
    if (task := str(fields.get("task", "attributes"))) not in RECIPE_TYPES:
        raise RecipeError(f"Unknown task {task!r}. Use one of: {', '.join(RECIPE_TYPES)}.")
    try:
        recipe: Recipe = RECIPE_TYPES[task].model_validate(fields)
    except ValidationError as error:
        raise RecipeError(
            f"The recipe is not valid: {summarise_error(error)}. "
            "docs/training.md lists the settings."
        ) from error
    preprocessing = recipe.architecture.normalisation | fields["preprocessing"]
    return recipe.model_copy(update={"preprocessing": Preprocessing.model_validate(preprocessing)})


def _read_fields(source: str) -> dict[str, Any]:
    """Parse the recipe ``source``. Its keys and sections replace those of its ``extends`` base."""
    shipped_paths = {path.stem: path for path in sorted(RECIPE_DIRECTORY.glob("*.toml"))}
    path = shipped_paths.get(source, Path(source))
    if not path.is_file():
        raise RecipeError(
            f"Unknown recipe {source!r}. Pass a TOML file or one of: {', '.join(shipped_paths)}."
        )
    try:
        fields = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise RecipeError(
            f"{path} is not UTF-8 TOML ({summarise_error(error)}). Correct it."
        ) from error
    if (base := fields.pop("extends", None)) is None:
        return fields
    if str(base) not in shipped_paths:
        raise RecipeError(
            f"extends={base!r} is not a shipped recipe. Use one of: {', '.join(shipped_paths)}."
        )
    return _read_fields(base) | fields


def _apply_override(fields: dict[str, Any], override: str) -> None:
    key, separator, text = (part.strip() for part in override.partition("="))
    *sections, name = key.split(".")
    target: Any = fields
    for section in sections:
        target = target.setdefault(section, {}) if isinstance(target, dict) else None
    if not separator or not isinstance(target, dict):
        raise RecipeError(
            f"Invalid override {override!r}. Expected key=value, such as optimizer.warmup=0.1."
        )
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text  # An unquoted string.
    target[name] = text if name == "rule" and isinstance(value, float) else value
