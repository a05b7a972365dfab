"""Upgrade the ``config.json`` of an earlier format to the current one."""

import json
from typing import Any

from softbio.known_attributes import get_default_specs
from softbio.models.config import FORMAT_VERSION
from softbio.models.redaction import redact_path
from softbio.resources import get_bundled_path

_CUSTOM_CREDIT = "its owner"


def migrate_config(fields: dict[str, Any]) -> dict[str, Any]:
    """Return ``fields`` in the current format. The model directory is never modified.

    Format 1 held attribute models, and format 2 added age models and segmenters. Neither stored
    ``specs``, so each attribute gets the default for its name. Format 3 stored no ``parents``, and
    its recipes had settings for regions. None of them stored ``origin``, and their age intervals
    had one row of weights for all distance classes.
    """
    version = fields.get("format_version")
    if version not in (1, 2, 3):
        return fields
    if version < 3 and isinstance(names := fields.get("attributes"), list):
        fields = fields | {"specs": get_default_specs(list(map(str, names)))}
    try:
        recipe = _remove_region_settings(fields["recipe"])
        fields = fields | _resolve_origin(fields)
        if "tails" in (intervals := fields.get("intervals", {})):
            weights = [intervals["weights"]] * len(intervals["tails"])
            fields = fields | {"intervals": intervals | {"weights": weights}}
        parents = _find_shipped_parents(recipe)
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError("recipe, data or intervals is missing or malformed") from error
    return fields | {"format_version": FORMAT_VERSION, "recipe": recipe, "parents": parents}


def _resolve_origin(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the origin fields, from the credit that formats 1 to 3 gave to a user's data."""
    if _CUSTOM_CREDIT not in (credit := fields["data"]["credit"]):
        return {}
    origin = "custom" if credit == _CUSTOM_CREDIT else "mixed"
    return {
        "data": fields["data"] | {"is_custom": True},
        "origin": origin if fields["recipe"] else "imported",
        "is_seen_complete": origin == "mixed" or "train" in fields.get("seen", {}),
    }


def _remove_region_settings(recipe: dict[str, Any]) -> dict[str, Any]:
    def without_key(settings: dict[str, Any], key: str) -> dict[str, Any]:
        return {name: value for name, value in settings.items() if name != key}

    recipe = recipe.copy()
    if sources := recipe.get("sources"):
        recipe["sources"] = [without_key(source, "regions") for source in sources]
    if teacher := recipe.get("teacher"):
        recipe["teacher"] = {name: without_key(entry, "region") for name, entry in teacher.items()}
    return recipe


def _find_shipped_parents(recipe: dict[str, Any]) -> list[dict[str, Any]]:
    """Return ``recipe``'s start model if it is shipped. Other models' terms are unrecoverable."""
    if not (start_from := recipe.get("start_from")):
        return []
    names = [redact_path(start_from)]
    if recipe["pretrained"]:  # ``start_from`` may name a family.
        names.append(f"{start_from}-{recipe['architecture']['backbone'].partition('.')[0]}")
    return [
        {
            "name": path.parent.name,
            "data": json.loads(path.read_bytes())["data"],
            "pretrained": True,
        }
        for path in get_bundled_path("weights").glob("*/config.json")
        if path.parent.name in names
    ]
