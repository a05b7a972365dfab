"""Browser tests of the Evidence tab."""

import re

import pandas as pd
import pytest
from browsing import select_option, wait_until_idle
from PIL import Image
from playwright.sync_api import expect

import softbio
from softbio.reporting.evidence.depth import compute_gains
from softbio.reporting.evidence.findings import Evidence
from softbio.reporting.evidence.glossary import find_terms
from softbio.ui.evidence.plots import compute_threshold_rates


def open_evidence_tab(page):
    page.get_by_role("tab", name="Evidence").click()
    expect(page.locator("#evidence-depth .point").first).to_be_visible()
    wait_until_idle(page, "evidence")
    return page


@pytest.fixture
def tab(page):
    return open_evidence_tab(page)


def get_trace_values(tab, chart, axis):
    return tab.locator(f"#evidence-{chart} .js-plotly-plot").evaluate(
        f"plot => plot.data[0].{axis}"
    )


def test_question_cards_have_sentence_chart_and_glossary(tab):
    evidence = Evidence.from_directory()
    for key, conclusion in evidence.conclusions.items():
        card = tab.locator(f"#question-{key}")
        expect(card.locator("h2")).to_have_text(conclusion.question)
        expect(card.locator(".js-plotly-plot:visible")).to_have_count(1)
        expect(card.locator("table:visible")).to_have_count(0)
        if key != "trust":
            expect(card.locator(".sentence")).to_have_text(conclusion.sentence)
        card_text = " ".join(card.locator(".sentence, .main-svg text").all_text_contents())
        for term in find_terms(card_text):
            expect(card.locator(".terms:visible")).to_contain_text(f"{term}:")
    expected = compute_gains(evidence.families, "accuracy", evidence.seeds).values()
    assert get_trace_values(tab, "depth", "x") == pytest.approx(
        [100 * gain.value for gain in expected]
    )


def test_accordions_and_group_selector_show_details(tab):
    tab.get_by_role("button", name="The depth paper, on PETA").click()
    expect(tab.locator("#question-papers")).to_contain_text("75.75")
    tab.get_by_role("button", name="What matters on PETA").click()
    expect(tab.locator("#evidence-ablation-peta")).to_contain_text("DenseNet121")
    tab.get_by_role("button", name="Attribute by attribute").click()
    expect(tab.locator("#evidence-attributes")).to_contain_text("Sneakers")
    expect(tab.locator("#evidence-groups")).to_contain_text("Age over 65")
    select_option(tab, "Errors of", "peta-resnet18")
    expect(tab.locator("#evidence-groups")).to_contain_text("Looks 16 to 30")
    expect(tab.locator("#groups-sentence")).to_contain_text("peta-resnet18 errs most")


def test_every_chart_downloads_its_image_and_data(tab):
    def download_file(chart, file_format):
        tab.wait_for_timeout(150)  # Chromium drops the eleventh download within one second.
        with tab.expect_download() as download:
            chart.get_by_role("button", name=file_format).click()
        return download.value.path()

    for accordion in tab.locator("#evidence-tab .folded > button").all():
        accordion.dispatch_event("click")
    expect(tab.locator("#evidence-tab .js-plotly-plot")).to_have_count(12)
    for chart in tab.locator("#evidence-tab .chart").all():
        assert not pd.read_csv(download_file(chart, "CSV")).select_dtypes("number").empty
    chart = tab.locator(".chart:has(#evidence-depth-distance)")
    gains = pd.read_csv(download_file(chart, "CSV")).query("series.str.contains('less')")
    scores = Evidence.from_directory().depth_distance.auc.by_distance.values()
    assert list(gains.high) == pytest.approx([paired.gain.high for paired in scores])
    assert "Mean AUC" in download_file(chart, "SVG").read_text("utf-8")
    image = Image.open(download_file(chart, "PNG"))
    assert (image.width, image.convert("RGBA").getpixel((0, 0))) == (2400, (255,) * 4)


def test_link_selects_model_and_attribute(page, server_url):
    page.goto(f"{server_url}/?tab=evidence&model=peta-resnet34&attribute=lowerBodyJeans&rule=x")
    expect(page.locator("#trust-sentence")).to_contain_text(re.compile("peta-resnet34.*“Jeans”"))
    expect(page.locator("#link-notices .notice")).to_have_text([re.compile("rule “x”")])


def test_trust_panel_updates_with_attribute_and_threshold(tab):
    select_option(tab, "Network", "peta-resnet34")
    expect(tab.locator("#trust-sentence")).to_contain_text("peta-resnet34")
    wait_until_idle(tab, "evidence")
    select_option(tab, "Attribute to check", "Jeans")
    model = softbio.load("peta-resnet34")
    scores = model.report.reliability(model.rule)["lowerBodyJeans"]
    expect(tab.locator("#trust-sentence")).to_contain_text(
        f"finds {scores.recall:.0%} of the {scores.positives} pictures with “Jeans”"
    )
    histogram = (
        Evidence.from_directory().curves.attribute_models[model.name].histograms["lowerBodyJeans"]
    )
    tab.get_by_role("button", name="Move the threshold").click()
    slider = tab.get_by_label("range slider for Threshold")
    expect(slider).to_have_value(str(round(100 * histogram.threshold)))
    slider.fill("20")
    expect(tab.locator("#evidence-rates")).to_contain_text(
        f"Recall: {compute_threshold_rates(histogram)['Recall'][20]:.0%}"
    )
    select_option(tab, "Network", "celeba-resnet18")
    expect(tab.locator("#trust-sentence")).to_contain_text("celeba-resnet18 was not taught “Jeans”")
    select_option(tab, "Network", "people-resnet18")
    expect(tab.locator("#trust-sentence")).to_contain_text(re.compile("people-resnet18.*“Jeans”"))


def test_custom_models_are_graded_and_names_are_escaped(tab):
    select_option(tab, "Network", "<i>mine")
    expect(tab.locator("#trust-sentence")).to_contain_text("<i>mine finds")
    expect(tab.get_by_role("button", name="Move the threshold")).to_be_hidden()
    select_option(tab, "Network", "strange")
    expect(tab.locator("#trust-sentence")).to_contain_text(re.compile("Nobody knows.*“<u>a”"))
    expect(tab.locator("#evidence-trust")).to_be_hidden()


@pytest.mark.parametrize("width", [1440, 320])
def test_compare_link_passes_model_attribute_and_thresholds(open_session, server_url, width):
    page = open_session(server_url, width)
    page.locator("#options > button").click()
    select_option(page, "Thresholds", "10% false positives")
    wait_until_idle(page)
    name = page.locator(".overlays").get_attribute("data-attribute")
    page.get_by_role("button", name="Can I trust this?").first.click()
    model = softbio.load("people-resnet18")
    scores, label = model.report.reliability("fpr@10")[name], model.config.specs[name].label
    expect(page.locator("#trust-sentence")).to_contain_text(
        f"people-resnet18 finds {scores.recall:.0%} of the {scores.positives:,} pictures with "
        f"“{label}”"
    )
    expect(page.get_by_label("Network", exact=True)).to_have_value("people-resnet18")


def test_charts_are_legible_in_mobile_viewport(open_session, server_url):
    tab = open_evidence_tab(open_session(server_url, 390, 844))
    assert tab.evaluate("document.documentElement.scrollWidth") <= 390
    for chart in tab.locator("#evidence-tab .js-plotly-plot:visible").all():
        assert chart.evaluate("plot => plot._fullLayout._size.w") >= 170
        boxes = chart.locator("text").evaluate_all(
            "nodes => nodes.map(node => node.getBoundingClientRect()).filter(box => box.width)"
        )
        assert all(box["left"] >= 0 and box["right"] <= 390 for box in boxes)
        assert min(box["height"] for box in boxes) >= 12
