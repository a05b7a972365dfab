"""Heads on SigLIP's frozen encoder, and students that learn from them."""

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import TOY_RECIPE
from transformers import SiglipVisionConfig, SiglipVisionModel

import softbio
from softbio.data import read_dataset
from softbio.errors import RecipeError
from softbio.models.siglip import SIGLIP
from softbio.training.recipe_file import read_recipe
from softbio.training.train import train_model

TEACHER_SETTINGS = [
    f"architecture={{backbone='{SIGLIP}',hidden_width=32}}",
    "preprocessing={height=224,width=224,fit='stretch'}",
    "augmentation={}",
]


@pytest.fixture(scope="module", autouse=True)
def small_encoder():
    """Replace the published encoder by a seeded random one that is small enough to train on."""
    config = SiglipVisionConfig(
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=8,
        num_attention_heads=1,
        patch_size=56,
    )
    torch.manual_seed(0)
    state = SiglipVisionModel(config).state_dict()

    def load_encoder(*_, **__):
        model = SiglipVisionModel(config)
        model.load_state_dict(state)
        return model.eval()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SiglipVisionModel, "from_pretrained", load_encoder)
        yield


@pytest.fixture(scope="module")
def teacher_directory(tmp_path_factory, toy_data, toy_recipe):
    directory = tmp_path_factory.mktemp("teacher") / "teacher"
    train_model(read_recipe(toy_recipe, TEACHER_SETTINGS), read_dataset(toy_data), directory)
    return directory


def test_teacher_stores_only_heads_and_reproduces_report(teacher_directory, toy_data):
    names = safetensors.torch.load_file(teacher_directory / "model.safetensors")
    assert not any(name.startswith("encoder") for name in names)
    model = softbio.load(teacher_directory)
    test = read_dataset(toy_data).get_split("test")
    is_predicted = [
        [attribute.present for attribute in result.attributes.values()]
        for result in model.iter_predictions(test.paths)
    ]
    accuracy = (np.array(is_predicted) == test.labels).mean()
    assert accuracy == pytest.approx(model.report.all[model.rule].plain_accuracy)
    assert accuracy > 0.9


def test_heatmap_sums_to_logit_minus_bias(teacher_directory, toy_data):
    model = softbio.load(teacher_directory)
    result = model.predict(read_dataset(toy_data).paths[0])
    sums = [result.heatmaps.get_raw(name).sum() for name in model.config.attributes]
    assert sums == pytest.approx(result.logits - model.network.bias.detach().numpy(), abs=1e-4)


def test_student_learns_from_teacher_labels_only(teacher_directory, toy_data, tmp_path):
    """With teacher_share=1, the dataset's labels have zero weight."""
    recipe_path = tmp_path / "student.toml"
    recipe_path.write_text(
        f"""{TOY_RECIPE}
        sources = [{{ path = "{toy_data.name}", upright = true, teacher_share = 1 }}]
        [distillation]
        model = '{teacher_directory}'
        embedding_weight = 0.1
        token_weight = 0.1
        cutmix = 0.1
        """.replace("splice = [0.2, 0.2, 0.2], narrow = 0.2", "")
    )
    recipe = read_recipe(str(recipe_path))
    report = train_model(recipe, recipe.read_data(toy_data.parent, False, ()), tmp_path / "student")
    assert report.all["f1"].auc > 0.95
    names = safetensors.torch.load_file(tmp_path / "student" / "model.safetensors")
    assert {name.partition(".")[0] for name in names} == {"backbone", "classifier"}


def test_distillation_rejects_teacher_without_tokens(
    trained_directory, toy_data, toy_recipe, tmp_path
):
    recipe = read_recipe(toy_recipe, [f"distillation.model='{trained_directory}'"])
    with pytest.raises(RecipeError, match="must be a SigLIP 2 model"):
        train_model(recipe, read_dataset(toy_data), tmp_path / "student")


def test_student_recipe_inherits_teacher_sources_and_prompts():
    student, teacher = map(read_recipe, ("people", "people-siglip2"))
    assert (student.sources, student.teacher) == (teacher.sources, teacher.teacher)
    assert student.architecture.family == "resnet18"
    assert student.distillation.model == "people-siglip2"
