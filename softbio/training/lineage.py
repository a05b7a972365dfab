"""The models that a run's weights derive from."""

from softbio.models.catalog import FAMILIES, locate_model
from softbio.models.config import ParentModel
from softbio.models.model_io import read_config
from softbio.training.recipe import AgeRecipe, AttributeRecipe, Recipe


def resolve_start_model(recipe: Recipe) -> str | None:
    """Return the model that ``start_from`` names. A shipped family resolves by backbone."""
    for family in FAMILIES:
        if family.recipe == recipe.start_from:
            name = f"{family.recipe}-{recipe.architecture.family}"
            return name if recipe.pretrained and name in family.models else None
    return recipe.start_from or None


def list_parents(recipe: Recipe) -> list[ParentModel]:
    """Return the start model, embedded segmenter and distilled model, each with its parents."""
    segmenter = recipe.stages.background_blur if isinstance(recipe, AgeRecipe) else None
    teacher = recipe.distillation.model if isinstance(recipe, AttributeRecipe) else None
    sources = [resolve_start_model(recipe), segmenter, teacher]
    parents = []
    for name, directory in map(locate_model, filter(None, sources)):
        config = read_config(directory)
        parent = ParentModel(
            name=name,
            data=config.data,
            pretrained=bool(config.recipe.get("pretrained")),
            teacher=getattr(config, "teacher", ""),
            weights_sha256=config.weights_sha256,
        )
        parents += [parent, *config.parents]
    return list(dict.fromkeys(parents))
