"""Grad-CAM and receptive fields per stage."""

import numpy as np
import torch
from captum.attr import LayerGradCam
from helpers import CROP
from torch import nn

import softbio
from softbio.explain.stages import StageProbe
from softbio.imaging.read import read_image

NAME = "accessoryHat"


def test_stage_maps_match_captum(trained_directory):
    model, crop = softbio.load(trained_directory), read_image(CROP)
    actual = StageProbe(model, crop).compute_cams(NAME)
    backbone = model.network.backbone
    layers = [backbone.layer1, backbone.layer2, backbone.layer3, model.cam_layer]
    for cam, layer in zip(actual, layers, strict=True):
        reference = LayerGradCam(model.network, layer).attribute(
            model.preprocess(crop)[None], model.heatmap_names.index(NAME)
        )
        np.testing.assert_allclose(cam, reference[0, 0].detach(), rtol=1e-3, atol=1e-6)


def test_receptive_field_of_known_kernel_and_growth_by_stage():
    probe = StageProbe.__new__(StageProbe)
    probe._batch = torch.ones(1, 3, 32, 32, requires_grad=True)
    probe.activations = [nn.functional.conv2d(probe._batch, torch.ones(2, 3, 9, 5))]
    assert probe.measure_receptive_fields() == [(9, 5)]

    fields = StageProbe(softbio.load("peta-resnet18"), read_image(CROP)).measure_receptive_fields()
    assert len(fields) == 4
    assert (np.diff(fields, axis=0) > 0).all()


def test_wrapped_network_has_no_stages():
    module = nn.Sequential(
        nn.Conv2d(3, 4, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 1)
    )
    probe = StageProbe(softbio.wrap(module, ["cape"], (64, 32)), read_image(CROP))
    assert probe.compute_cams("cape") == probe.measure_receptive_fields() == []
