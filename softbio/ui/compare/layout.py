"""The components of the Compare tab."""

from typing import ClassVar

import gradio as gr

from softbio.explain.methods import LAYERS, POSITIVE_ONLY_METHODS
from softbio.models.cam_methods import METHODS, OCCLUSION
from softbio.ui.compare.state import MODEL_KEYS, PAIR_POSITIONS, CompareState
from softbio.ui.controls import (
    create_framing_control,
    create_html_block,
    create_thresholds_control,
)
from softbio.ui.downloads import add_chart
from softbio.ui.image_tab import ImageTab


class CompareLayout(ImageTab[CompareState]):
    name = "compare"
    #: The pedestrians are known to be crops, so they need no detector.
    example_files: ClassVar = {
        "Pedestrian in a suit": "pedestrian-suit.png",
        "Pedestrian in red": "pedestrian-red.png",
        "Pedestrian in a coat": "pedestrian-coat.png",
        "Worker": "worker.jpg",
        "Long cardigan": "cardigan.jpg",
        "Dog owner": "dog-owner.jpg",
        "Shop": "shop.jpg",
        "Street": "street.jpg",
        "Portrait": "portrait.jpg",
    }

    def build_layout(self) -> None:
        with gr.Row():
            with gr.Column(scale=3, min_width=270, elem_classes="side"):
                self.add_image_inputs()
                self.scene = self.create_picker("scene", "person")
                with gr.Accordion(
                    "Other heatmaps", open=False, elem_id="cam-options", elem_classes="options"
                ):
                    self._build_cam_options()
                with gr.Accordion("Options", open=False, elem_id="options", elem_classes="options"):
                    self._build_options()
            with gr.Column(scale=11, min_width=290, elem_classes=["side", "results"]):
                self.message = create_html_block("message")
                self.description = self.create_picker("description", "person")
                with gr.Row(elem_id="pickers"):
                    self.attribute = gr.Dropdown(
                        label="Attribute", container=False, interactive=True, scale=4, min_width=290
                    )
                    self.side = gr.Radio(
                        [(subject_type.title(), subject_type) for subject_type in MODEL_KEYS],
                        value="body",
                        label="Body or face",
                        container=False,
                        min_width=180,
                        scale=0,
                    )
                    self.download = gr.Button("Download figure", size="md", scale=0, min_width=150)
                self.findings = self.create_picker("findings", "attribute")
                self.sentence = create_html_block("sentence")
                with gr.Row(elem_id="panels"):
                    self.overlays = create_html_block("overlays")
                    with gr.Column(elem_id="brush", min_width=0):
                        self.brush_canvas = create_html_block("brush-canvas")
                        self.brush_results = create_html_block("brush-results")
        with gr.Row(elem_id="stage-row"):
            with gr.Column(scale=7, min_width=290):
                self.stages = create_html_block("stages")
            with gr.Column(scale=4, min_width=290):
                self.difference_maps = create_html_block("difference-maps")
        with gr.Row() as self.results_row:
            with gr.Column(scale=5, min_width=290):
                self.chart_title = create_html_block("chart-title")
                self.chart = add_chart("chart")
            with gr.Column(scale=6, min_width=290):
                self.details = self.create_picker("details", "attribute")

    def _build_cam_options(self) -> None:
        self.against = gr.Checkbox(
            label="Show evidence against",
            info=f"Not with {' or '.join(POSITIVE_ONLY_METHODS)}, which cannot.",
        )
        self.method = gr.Dropdown(
            [method for method in METHODS if method != OCCLUSION],  # Occlusion is always shown.
            label="Method",
            info="Score-CAM can take a minute.",
            filterable=False,
        )
        self.layer = gr.Dropdown(LAYERS, label="Layer", filterable=False)

    def _build_options(self) -> None:
        self.framing = create_framing_control()
        self.rule = create_thresholds_control(self.registry)
        self.model_dropdowns = {
            f"{subject_type}_{position}": gr.Dropdown(
                self.registry.list_names(subject_type),
                value=name,
                label=f"{position.title()} {subject_type} network",
                filterable=False,
            )
            for subject_type in MODEL_KEYS
            for position, name in zip(
                PAIR_POSITIONS, self.registry.get_default_pair(subject_type), strict=True
            )
        }
