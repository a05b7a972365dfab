"""Models, results and data sets cross process boundaries without ``fork``."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from helpers import CROP
from torch.utils.data import DataLoader

import softbio
from softbio.data import read_dataset

pytestmark = pytest.mark.slow


@pytest.fixture
def process_context():
    """``forkserver`` on Linux, and ``spawn`` on macOS and Windows."""
    context = multiprocessing.get_context()
    assert context.get_start_method() != "fork"
    return context


def test_model_predicts_in_worker_process(process_context):
    model = softbio.load("people-resnet18")
    expected = model.predict(CROP)
    with ProcessPoolExecutor(1, process_context) as executor:
        actual = executor.submit(model.predict, CROP).result()
    assert actual.description == expected.description
    np.testing.assert_allclose(actual.logits, expected.logits, atol=1e-3)
    np.testing.assert_allclose(actual.heatmaps["top_red"], expected.heatmaps["top_red"], atol=1e-3)


def test_data_loader_worker_reads_dataset(process_context, toy_data):
    dataset, indices = read_dataset(toy_data), range(3)
    loader = DataLoader(
        indices,
        batch_size=None,
        collate_fn=dataset.read_image,
        num_workers=1,
        multiprocessing_context=process_context,
    )
    for index, image in zip(indices, loader, strict=True):
        np.testing.assert_array_equal(image, dataset.read_image(index))
