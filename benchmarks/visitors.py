"""Eight concurrent clients, 500 requests, on loopback: python benchmarks/visitors.py"""

import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path

from gradio_client import Client, handle_file
from PIL import Image
from server import run_app

import softbio
from softbio.reporting.markdown import format_markdown_table
from softbio.resources import get_bundled_path

CLIENT_COUNT = 8
REQUEST_COUNT = 500
#: Every tenth request is a scene, and every tenth a portrait.
SOURCES = (
    ["pedestrian-red.png"] * 4 + ["street.jpg"] + ["pedestrian-suit.png"] * 4 + ["portrait.jpg"]
)


def get_probabilities(people):
    return [
        subject["results"]["people-resnet34"]["attributes"]["long_hair"]["probability"]
        for subject in people
    ]


def main(directory):
    image_paths, expected = {}, {}
    for client_index in range(CLIENT_COUNT):
        # Each client gets a different rotation, and all images have the same file name.
        for name in set(SOURCES):
            (image_directory := directory / str(client_index) / name).mkdir(parents=True)
            path = image_paths[client_index, name] = image_directory / "photo.png"
            Image.open(get_bundled_path("assets") / name).rotate(client_index - 4).save(path)
            expected[path] = get_probabilities(
                subject.to_dict() for subject in softbio.analyze(path)
            )
    memory, times = [], []
    with run_app() as (address, server), ThreadPoolExecutor(CLIENT_COUNT) as pool:

        def run_client(client_index):
            """Return the count of mismatched predictions. A request error ends the benchmark."""
            client, mismatch_count = Client(address, verbose=False), 0
            for request_index, _ in enumerate(
                range(client_index, REQUEST_COUNT, CLIENT_COUNT), client_index
            ):
                path, start = (
                    image_paths[client_index, SOURCES[request_index % len(SOURCES)]],
                    time.perf_counter(),
                )
                probabilities = get_probabilities(
                    client.predict(handle_file(path), api_name="/predict")
                )
                times.append(time.perf_counter() - start)
                memory.append(server.memory_info().rss / 1e9)
                pairs = zip(probabilities, expected[path], strict=True)
                mismatch_count += any(abs(actual - reference) > 1e-4 for actual, reference in pairs)
            return mismatch_count

        mismatch_count = sum(pool.map(run_client, range(CLIENT_COUNT)))
    peaks = (f"{max(batch):.2f}" for batch in batched(memory, 100))
    rows = [
        ["Answered", str(len(times))],
        ["Not the answer for the visitor's own picture", str(mismatch_count)],
        ["Median wait, s", f"{statistics.median(times):.2f}"],
        ["Peak memory in each hundred requests, GB", ", ".join(peaks)],
    ]
    print(format_markdown_table(["", ""], rows))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
