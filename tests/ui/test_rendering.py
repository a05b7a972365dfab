"""The page's handlers, called without a browser."""

import io
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import gradio as gr
import numpy as np
import pytest
import torch
from helpers import CROP
from PIL import Image
from torch import nn

import softbio
from softbio.explain.comparison import Comparison
from softbio.explain.context import Context
from softbio.explain.difference import Dependence, Difference
from softbio.explain.methods import CamOptions
from softbio.explain.regions import Region
from softbio.imaging.boxes import Box
from softbio.inference.batch import Row
from softbio.models.fusion import Runner
from softbio.reporting.batch_output import RowWriter
from softbio.ui.actions import Action, AppContext
from softbio.ui.compare import brush, measurements, overlay_panel, panels, view
from softbio.ui.compare import tab as tab_module
from softbio.ui.compare.tab import _CompareTab
from softbio.ui.compare.titles import create_titles
from softbio.ui.links import parse_control_value
from softbio.ui.registry import ModelRegistry
from softbio.ui.sessions import Session


def create_module(biases):
    head = nn.Linear(4, len(biases))
    head.bias.data = torch.tensor(biases)
    head.weight.data.fill_(1e-3)
    return nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


@pytest.fixture(scope="module")
def model():
    """A model that detects both attributes. "cape" scores higher, but is hidden by default."""
    module = create_module([6.0, 3.0, 34.0])
    wrapped = softbio.wrap(module, ["cape", "apron"], (64, 32), regression=["age"], name="mine")
    specs = dict(wrapped.config.specs)
    specs["cape"] = specs["cape"].model_copy(update={"shown_by_default": False})
    return replace(wrapped, config=wrapped.config.model_copy(update={"specs": specs}))


def test_unlearned_attribute_stays_in_results_but_not_in_descriptions(model):
    (subject,) = softbio.analyze(CROP, model, framing="crop")
    result = subject.results["mine"]
    assert result.attributes["cape"].present
    assert subject.description == result.description == "Apron"
    for output_format in ("csv", "jsonl"):
        RowWriter(stream := io.StringIO(), output_format, [model]).write(Row("a", 1, subject))
        assert "cape" in stream.getvalue()


@pytest.fixture(scope="module")
def compare_tab(model, tmp_path_factory):
    app_context = AppContext(ModelRegistry([model]), tmp_path_factory.mktemp("uploads"))
    with gr.Blocks(analytics_enabled=False):
        (tab := _CompareTab(app_context)).build_tab()
    return tab


def test_compare_lists_an_unlearned_attribute_only_in_its_menu(compare_tab):
    tab = compare_tab
    state = tab.initial_state | {
        "body_first": "mine",
        "body_last_changed": "first",
        "attribute": None,
    }
    values = tab.render(action := Action(1, dict(state), Session()))
    assert action.state["attribute"] == "apron"
    for text in (values[tab.findings], values[tab.details], values[tab.chart].to_json()):
        assert ("Apron" in text, "Cape" in text) == (True, False)
    assert "Age, by mine: 34" in values[tab.findings]
    assert action.controls["attribute"]["choices"][-1] == ("Cape  ·  Not learned", "cape")
    values = tab.render(Action(2, state | {"attribute": "cape"}, Session()))
    assert 'data-attribute="cape"' in values[tab.overlays]


def test_follow_ups_add_occlusion_context_and_stages_on_downscaled_crop(compare_tab, tmp_path):
    Image.open(CROP).resize((300, 600)).save(path := tmp_path / "large.png")
    compare_tab.app_context.example_paths["Large"] = path
    state, session = compare_tab.initial_state | {"picture": "Large", "framing": "crop"}, Session()
    steps = []
    for number in range(4):
        action = Action(number, state, session, is_follow_up=number > 0)
        values = compare_tab.render(action)
        html, stage_count = values[compare_tab.overlays], values[compare_tab.stages].count("<img")
        counts = html.count('"occlusion"'), html.count("<b>…</b>"), stage_count
        steps.append((*counts, action.needs_follow_up))
    assert steps == [(0, 6, 0, True), (2, 6, 0, True), (2, 0, 0, True), (2, 0, 8, False)]


def test_concurrent_sessions_compute_an_example_once(compare_tab, monkeypatch):
    calls = Counter()

    def count_calls(module, name):
        function = getattr(module, name)

        def call_slowly(*arguments, **options):
            calls.update([name])
            time.sleep(0.1)
            return function(*arguments, **options)

        monkeypatch.setattr(module, name, call_slowly)

    def render_all_steps(_):
        state, session = compare_tab.initial_state | overrides, Session()
        while True:
            values = compare_tab.render(action := Action(1, state, session, is_follow_up=True))
            if not action.needs_follow_up:
                return values[compare_tab.overlays]

    overrides = {"picture": "Pedestrian in a coat", "body_first": "mine", "method": "HiResCAM"}
    expected_calls = {
        (tab_module, "create_view"): 1,
        (view, "predict_subjects"): 1,
        (overlay_panel, "compute_cam"): 2,
        (measurements, "compute_heatmaps"): 1,
        (measurements, "measure_differences"): 1,
    }
    for module, name in expected_calls:
        count_calls(module, name)
    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(render_all_steps, range(6)))) == 1
    assert calls == {name: count for (_, name), count in expected_calls.items()}


@pytest.mark.parametrize(
    ("requested", "expected_index", "expected_box"),
    [
        ({"person": "1"}, 1, "50,0,70,40"),
        ({"person": 0, "person_box": "51,1,70,42"}, 1, "51,1,70,42"),
        ({"person": 1, "person_box": "200,0,220,40"}, 0, "0,0,20,40"),
        ({"person": 1, "person_box": "70,40,50,0"}, 0, "0,0,20,40"),
        ({"person": 1, "person_box": "2"}, 0, "0,0,20,40"),
    ],
)
def test_person_box_takes_precedence_over_index(
    compare_tab, requested, expected_index, expected_box
):
    state = dict(requested)
    index = compare_tab.select_person(state, [Box(0, 0, 20, 40), Box(50, 0, 70, 40)])
    assert (index, state) == (expected_index, {"person": index, "person_box": expected_box})


@pytest.mark.parametrize(
    ("value", "expected"), [("7", 7), ("7.5", 7.5), ("99", 14), ("nan", 14), ("far", 14), (3, 3)]
)
def test_slider_parameter_falls_back_outside_its_range(value, expected):
    assert parse_control_value(gr.Slider(2, 20), value, 14) == expected


def test_cards_repeat_the_probability_of_the_sentence(model):
    results = [model.predict(CROP)] * 2
    comparison, options = Comparison(results), CamOptions()
    dependence = Dependence(1, Region("legs", np.ones((64, 32), bool)), (0.91, 0.42))
    completed = measurements.Measurements(
        [model] * 2,
        comparison,
        differences={
            "apron": Difference(comparison.get_predictions("apron"), dependence=dependence)
        },
        contexts={("apron", options): [Context(0.95, 0.9, 0.75)] * 2},
    )
    panel = overlay_panel.OverlayPanel([model] * 2, results, "apron", options)
    html = panel.render_with_measurements(completed)
    assert re.findall(r"<b>(\d+%)</b>Without the legs", html) == ["91%", "42%"]
    assert "needs the legs: without them, 95% falls to 42%" in panels.render_sentence(
        completed, "apron"
    )


def test_opening_example_needs_no_forward_pass(compare_tab, monkeypatch):
    monkeypatch.setattr(Runner, "__call__", lambda *_: pytest.fail("A model ran."))
    values = compare_tab.render(action := Action(1, dict(compare_tab.initial_state), Session()))
    assert not action.needs_follow_up
    assert values[compare_tab.overlays].count('"occlusion"') == 2


@pytest.mark.parametrize(
    ("names", "expected_headings"),
    [
        (("people-resnet18", "people-resnet34"), ["Shallow: ResNet18", "Deep: ResNet34"]),
        (("peta-resnet50", "peta-resnet34"), ["Deep: ResNet50", "Shallow: ResNet34"]),
        (("people-resnet18", "peta-resnet18"), ["First: ResNet18", "Second: ResNet18"]),
        (("people-resnet18", "mine"), ["ResNet18", "mine"]),
    ],
)
def test_titles_name_depth_only_within_one_architecture(compare_tab, names, expected_headings):
    models = [
        SimpleNamespace(name=name, config=compare_tab.registry.configs[name]) for name in names
    ]
    assert [title.heading for title in create_titles(models)] == expected_headings


@pytest.mark.parametrize(
    ("swap_model", "model_names", "is_offered"),
    [
        ("peta-resnet50", ["peta-resnet18", "peta-resnet34"], True),
        ("missing", ["peta-resnet18", "peta-resnet34"], False),
        ("peta-resnet50", ["peta-resnet50", "peta-resnet34"], False),
        ("peta-resnet50", ["mine", "mine"], False),
        ("peta-resnet50", ["celeba-resnet18", "celeba-resnet34"], False),
    ],
)
def test_swap_needs_compatible_model(compare_tab, monkeypatch, swap_model, model_names, is_offered):
    monkeypatch.setattr(panels, "SWAP_MODEL", swap_model)
    assert bool(panels.render_swap_button(compare_tab.registry, model_names)) == is_offered


@pytest.mark.parametrize(
    "strokes", [None, "text", [[]], [[[0.5]]], [[["a", "b"]]], [[[None, 1]]], [[[0, 0]] * 20_001]]
)
def test_invalid_strokes_are_ignored(strokes):
    crop = np.zeros((64, 32, 3), np.uint8)
    paint = {"crop_id": brush.compute_crop_id(crop), "strokes": strokes}
    assert brush.parse_strokes(paint, crop) == []


def test_single_point_stroke_paints_only_matching_crop():
    crop = np.zeros((64, 32, 3), np.uint8)
    paint = {"crop_id": brush.compute_crop_id(crop), "strokes": [[[0.25, 0.75]]]}
    painted = brush.draw_strokes(crop, brush.parse_strokes(paint, crop))
    assert tuple(painted[48, 8]) == brush.PAINT_COLOUR
    assert painted.any(2).sum() < 50
    assert not crop.any()
    assert brush.parse_strokes(paint, crop + 1) == []


def test_registry_excludes_regressor_from_attribute_models():
    regressor = softbio.wrap(create_module([34.0]), regression=["age"], size=(64, 32), name="ages")
    registry = ModelRegistry([regressor])
    assert ("ages" in registry.list_names(), "ages" in registry.list_names("body")) == (True, False)
