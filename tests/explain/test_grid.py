"""Grid figures and the notebook display of results."""

import re
from dataclasses import replace
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest
import torch
from captum.attr import LayerGradCam
from fontTools.ttLib import TTFont
from helpers import ASSETS, CROP, PORTRAIT, ROOT
from matplotlib import font_manager
from PIL import Image

import softbio
from softbio.explain import selection
from softbio.explain.grid import draw_comparison
from softbio.imaging.overlay import NETWORK_COLOURS
from softbio.inference.overlay import draw_overlay, resize_crop
from softbio.models.gradcam import Heatmaps

CROPS = sorted(ASSETS.glob("pedestrian-*"))


def read_svg_texts(path):
    return re.findall(r"<text[^>]*>([^<]+)<", Path(path).read_text())


def draw_decision_overlay(result, name):
    heatmaps = result.heatmaps if result.attributes[name].present else result.heatmaps.against
    return draw_overlay(replace(result, heatmaps=heatmaps), name, 600, opacity=1)


def compute_tint(panel, result):
    return np.abs(panel.pixels - resize_crop(result, 600).astype(float)).max(2)


@pytest.fixture(scope="module")
def model():
    return softbio.load("peta-resnet18")


@pytest.fixture(scope="module")
def result(model):
    return model.predict(CROP)


def test_figure_has_row_per_person_and_panel_per_heatmap():
    subjects = [softbio.analyze(crop) for crop in CROPS]
    figure = softbio.figure(subjects, attributes=["jeans", "Long hair"])
    models = ["", *["people-resnet18", "people-resnet34", "Difference"] * 2]
    assert [[panel.model for panel in row] for row in figure.rows] == [models] * 3
    result = subjects[1][0].results["people-resnet34"]
    assert np.array_equal(figure.rows[1][5].pixels, draw_decision_overlay(result, "long_hair"))


def test_figure_groups_same_crop_across_attribute_aliases():
    models = [softbio.load(name) for name in ("peta-resnet18", "people-resnet18")]
    results = [model.predict(crop) for crop in CROPS for model in models]
    figure = softbio.figure(results, "hairLong")
    assert [row.pop().model for row in figure.rows] == ["Difference"] * 3
    assert [[panel.caption.partition("\n")[0] for panel in row[1:]] for row in figure.rows] == [
        ["Long hair"] * 2
    ] * 3
    assert softbio.figure(PORTRAIT, "male").rows[0][1].model == "celeba-resnet18"


def test_panels_show_evidence_for_the_decision(result):
    figure = softbio.figure(result, list(result.attributes))
    for (_, panel), attribute in zip(figure.rows, result.attributes.values(), strict=True):
        assert panel.note == ("evidence for" if attribute.present else "evidence against")
        assert np.array_equal(panel.pixels, draw_decision_overlay(result, attribute.name))
        assert compute_tint(panel, result).max() > 60


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"against": False}, "evidence for"),
        ({"against": True}, "evidence against"),
        ({"method": "occlusion"}, "evidence against"),
        ({"method": "LayerCAM"}, "evidence for"),
    ],
)
def test_direction_of_absent_attribute_follows_options(result, options, expected):
    absent = min(result.attributes.values(), key=lambda attribute: attribute.probability)
    assert softbio.figure(result, absent.name, **options).rows[0][1].note.endswith(expected)


def test_difference_panel_uses_model_colours(model, result):
    name = result.list_positive_names()[0]
    top_map = np.float32([[1], [1], [0], [0]])
    results = [
        replace(
            result,
            model=model_name,
            heatmaps=Heatmaps({name: cam}, model.config.preprocessing, result.crop.shape[:2]),
        )
        for model_name, cam in {"top": top_map, "bottom": top_map[::-1]}.items()
    ]
    pixels = softbio.figure(results, name).rows[0][3].pixels
    for row, colour in zip((60, -60), NETWORK_COLOURS, strict=True):
        assert pixels[row].mean(0) == pytest.approx(colour, abs=65)
    assert np.array_equal(draw_comparison(results, name).rows[0][3].pixels, pixels)
    assert len(softbio.figure(results, name, difference=False).rows[0]) == 3


def test_raw_panel_draws_signed_cells_even_if_hidden(result):
    hidden_result = replace(result, attributes=result.attributes.mask_all("out of view"))
    assert not compute_tint(softbio.figure(hidden_result, "hairLong").rows[0][1], result).any()
    panel = softbio.figure(hidden_result, "hairLong", raw=True).rows[0][1]
    expected = result.heatmaps.get_raw("hairLong")
    cell_size = 600 // len(expected)
    cells = panel.pixels[cell_size // 2 :: cell_size, cell_size // 2 :: cell_size].astype(int)
    redness = cells[..., 0] - cells[..., 2]
    assert np.corrcoef(redness.ravel(), expected.ravel())[0, 1] > 0.99
    assert panel.note == f"±{np.abs(expected).max():.2g}"


def test_captum_grad_cam_matches_builtin_panel():
    model = softbio.load("peta-resnet18")
    layer_grad_cam = LayerGradCam(model.network, model.cam_layer)

    def compute_attribution(result, name):
        batch = model.preprocess(result.crop)[None].requires_grad_()
        return layer_grad_cam.attribute(batch, target=model.heatmap_names.index(name))

    results = [model.predict(crop) for crop in CROPS[:2]]
    figure = softbio.figure(results, ["hairLong", "hat"], heatmaps={"Captum": compute_attribution})
    for _, *panels in figure.rows:
        for expected, actual in zip(panels[::2], panels[1::2], strict=True):
            assert (actual.model, actual.note) == ("Captum", expected.note)
            assert np.abs(actual.pixels - expected.pixels.astype(float)).mean() < 3


def test_external_map_covers_input_or_crop(model):
    result = model.predict(np.full((100, 100, 3), 90, np.uint8))  # Padded above and below.
    input_map, crop_map = torch.zeros(1, 3, 160, 80), np.zeros((100, 100, 3))
    input_map[..., 40:60, :] = crop_map[:25] = 1
    figure = softbio.figure(result, "hat", heatmaps={"input": input_map, "crop": crop_map})
    for panel in figure.rows[0][2:]:
        tint = compute_tint(panel, result)
        assert tint[:140].min() > 60
        assert not tint[160:].any()


@pytest.mark.parametrize(
    ("heatmaps", "attributes", "message"),
    [
        (np.ones((4, 4)), "hat", "expected a mapping"),
        ({"a": np.ones((2, 3, 8, 8))}, "hat", r"has shape \(2, 3, 8, 8\)"),
        ({"a": np.full((4, 4), np.nan)}, "hat", "expected finite values"),
        ({"a": "map.png"}, "hat", "expected an array"),
        ({"a": np.ones((4, 4))}, ["hat", "jeans"], "has 2 predictions"),
    ],
)
def test_invalid_external_map_is_rejected(result, heatmaps, attributes, message):
    with pytest.raises(softbio.SoftbioError, match=message):
        softbio.figure(result, attributes, heatmaps=heatmaps)


def test_save_preserves_text_and_dpi(tmp_path):
    figure = softbio.figure(CROP, ["jeans", "hat"], models="people-resnet18", against=True)
    for name, dpi in {"a.png": 100, "b.PNG": 300, "a.svg": 100, "a.pdf": 100}.items():
        figure.save(tmp_path / name, dpi)
    small, large = (Image.open(tmp_path / name) for name in ("a.png", "b.PNG"))
    assert (large.height / small.height, *large.info["dpi"]) == pytest.approx(
        (3, 300, 300), rel=0.02
    )
    assert {"Jeans", "Hat", "people-resnet18"} <= set(read_svg_texts(tmp_path / "a.svg"))
    assert b"/FontFile2" in (tmp_path / "a.pdf").read_bytes()
    with pytest.raises(softbio.SoftbioError, match="End it with"):
        figure.save(tmp_path / "a.txt")


def test_explain_paired_layout(cli):
    attributes = ["-a", "jeans", "-a", "long hair", "-a", "jeans"]
    run = cli("explain", *CROPS, *attributes, "--paired", "--method", "grad-cam++", "-o", "a.svg")
    assert run.ok, run
    labels = [text for text in read_svg_texts("a.svg") if text in ("Jeans", "Long hair")]
    assert labels == ["Jeans"] * 2 + ["Long hair"] * 2 + ["Jeans"] * 2
    assert read_svg_texts("a.svg")[-1].startswith("Grad-CAM++.")
    assert "each of 3 images" in cli("explain", *CROPS, "-a", "hat", "--paired").error
    assert "Score-CAM" in cli("explain", CROP, "--method", "magic").error


@pytest.mark.parametrize("output_name", ["me.png", "link.png"])
def test_explain_refuses_to_overwrite_its_input(cli, tmp_path, output_name):
    (path := tmp_path / "me.png").write_bytes(CROP.read_bytes())
    (tmp_path / "link.png").symlink_to(path)
    assert "input" in cli("explain", path, "--out", output_name, "--overwrite").error
    assert path.read_bytes() == CROP.read_bytes()


def test_explain_refuses_oversized_grid_before_prediction(cli, monkeypatch):
    monkeypatch.setattr(selection, "predict_subjects", lambda *_: pytest.fail("A model ran."))
    assert "at least 402 panels" in cli("explain", *["unread.png"] * 134).error
    assert (
        "at least 405 panels"
        in cli("explain", *["unread.png"] * 81, "-a", "hat", "-a", "jeans").error
    )
    monkeypatch.setattr(selection, "detect_and_crop", lambda *_: [[None] * 201])
    arguments = CROP, "--everyone", "-m", "peta-resnet18", "--out", "crowd.png"
    assert "at least 402 panels" in cli("explain", *arguments).error


def test_figure_refuses_oversized_grid_before_remaining_images(result):
    with pytest.raises(softbio.SoftbioError, match="at least 402 panels"):
        softbio.figure([[result]] * 201 + ["unread.png"])


@pytest.mark.filterwarnings("error:Glyph")
def test_figure_falls_back_to_installed_font(result, tmp_path, monkeypatch):
    """The font is DejaVu Serif, with Chinese and Devanagari code points mapped to a letter."""
    name = "帽子 टोपी"
    font = TTFont(font_manager.findfont("DejaVu Serif"))
    for table in font["cmap"].tables:
        if table.isUnicode():
            table.cmap = dict.fromkeys(map(ord, name), "A")
    for record in font["name"].names:
        record.string = "Fallback"
    font.save(path := tmp_path / "fallback.ttf")
    (damaged_path := tmp_path / "damaged.ttf").write_text("no")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [str(damaged_path), str(path)])
    monkeypatch.setattr(font_manager.fontManager, "ttflist", [*font_manager.fontManager.ttflist])
    figure = softbio.figure(replace(result, model=name))
    figure.to_image(30)
    figure.save(tmp_path / "figure.svg")
    assert "'DejaVu Sans', 'Fallback'" in (tmp_path / "figure.svg").read_text("utf-8")


def test_results_support_notebook_display_and_label_lookup():
    subjects = softbio.analyze(CROP)
    result = subjects[0].results["people-resnet34"]
    assert result.attributes["Long hair"] is result.attributes["long_hair"]
    assert np.array_equal(
        result.heatmaps.against["LONG HAIR"], result.heatmaps.against["long_hair"]
    )
    assert len(repr(result)) < 100
    assert result.overlay("Jeans").size == (238, 480)
    assert (
        result.to_frame().set_index("attribute").probability["jeans"]
        == result.attributes["jeans"].probability
    )
    assert len(subjects.to_frame()) == 104
    assert result._repr_html_() in subjects._repr_html_()
    assert result._repr_html_().count("<img") == 1 + len(result.list_positive_names())
    with pytest.raises(softbio.PictureError, match=r"is a folder.*softbio predict"):
        softbio.analyze(ASSETS)


@pytest.mark.slow
def test_example_notebook_runs(tmp_path):
    notebook = nbformat.read(ROOT / "examples/tour.ipynb", 4)
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    outputs = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())
    ]
    assert sum("text/html" in output for output in outputs) >= 4
    assert sum("image/png" in output for output in outputs) >= 2
