"""A class opens one link, and then uploads a crop each: python benchmarks/classroom.py [COUNT]

The app runs on loopback. Each of COUNT visitors (at most 60) arrives within ten seconds, fetches
the page and sends the requests that its Compare tab would. A wait starts at the visitor's arrival.
"""

import json
import statistics
import sys
import tempfile
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
from PIL import Image, ImageEnhance
from server import run_app

from softbio.reporting.markdown import format_markdown_table
from softbio.resources import get_bundled_path

MAX_CLIENT_COUNT = 60
ARRIVAL_SECONDS = 10
TIMEOUT_SECONDS = 1200
#: It is not the opening example, which is computed at startup.
LINKED_STATE = {"picture": "Street", "attribute": "long_hair", "side": None}
# Appends a line to the file argv[1] for each completed call of a slow function.
SERVER_SCRIPT = """
import sys

import softbio
from softbio.ui.compare import measurements, tab

def log_calls(module, name):
    function = getattr(module, name)

    def call_and_log(*arguments, **options):
        result = function(*arguments, **options)
        with open(sys.argv[1], "a") as log:
            print(name, file=log)
        return result

    setattr(module, name, call_and_log)

log_calls(tab, "create_view")
log_calls(measurements, "compute_heatmaps")
softbio.launch()
"""


def find_action_index(config):
    """Return the index of the event that renders the Compare tab."""
    (overlays_id,) = (
        component["id"]
        for component in config["components"]
        if component["props"].get("elem_id") == "overlays"
    )
    return next(event["id"] for event in config["dependencies"] if overlays_id in event["outputs"])


def send_action(client, request):
    """Queue ``request``, and return the tab's reply. Raise if the tab shows no result."""
    client.post("/gradio_api/queue/join", json=request).raise_for_status()
    parameters = {"session_hash": request["session_hash"]}
    with client.stream("GET", "/gradio_api/queue/data", params=parameters) as stream:
        messages = [
            json.loads(line[5:]) for line in stream.iter_lines() if line.startswith("data:")
        ]
    (message,) = (message for message in messages if message["msg"] == "process_completed")
    if not message["success"] or not (reply := message["output"]["data"][-1])["shown"]:
        raise RuntimeError(str(message["output"])[:300])
    return reply


def run_client(address, action_index, delay, image_path):
    """Return the seconds until Grad-CAM and until all measurements. ``image_path`` may be None."""
    time.sleep(delay)
    start, session_id, waits = time.perf_counter(), uuid.uuid4().hex, []
    with httpx.Client(base_url=address, timeout=TIMEOUT_SECONDS, trust_env=False) as client:
        client.get("/").raise_for_status()
        state = LINKED_STATE
        if image_path:
            files = {"files": (image_path.name, image_path.read_bytes())}
            (path,) = client.post("/gradio_api/upload", files=files).raise_for_status().json()
            state = state | {"picture": {"path": path}, "framing": "crop"}
        reply = {
            "session_id": session_id,
            "number": 0,
            "state": state,
            "shown": None,
            "needs_follow_up": True,
        }
        while reply["needs_follow_up"]:
            if time.perf_counter() - start > TIMEOUT_SECONDS:
                raise TimeoutError(f"Not complete within TIMEOUT_SECONDS={TIMEOUT_SECONDS}.")
            event = reply | {"number": reply["number"] + 1, "is_follow_up": bool(waits)}
            request = {"data": [], "fn_index": action_index, "session_hash": session_id}
            reply = send_action(client, request | {"event_data": event})
            waits.append(time.perf_counter() - start)
    return waits[0], waits[-1]


def measure_class(address, image_paths, log_path):
    """Run a visitor for each of ``image_paths``, and return the cells of a table row."""
    action_index = find_action_index(httpx.get(f"{address}/config", trust_env=False).json())
    log_path.write_text("")
    with ThreadPoolExecutor(len(image_paths)) as pool:
        futures = [
            pool.submit(
                run_client,
                address,
                action_index,
                index * ARRIVAL_SECONDS / MAX_CLIENT_COUNT,
                path,
            )
            for index, path in enumerate(image_paths)
        ]
    errors = [error for future in futures if (error := future.exception())]
    for error in errors:
        print(repr(error), file=sys.stderr)
    waits = [future.result() for future in futures if not future.exception()]
    call_counts = Counter(log_path.read_text().split())
    return [
        *map(str, (len(errors), call_counts["create_view"], call_counts["compute_heatmaps"])),
        *(f"{statistics.median(step):.1f}, {max(step):.1f}" for step in zip(*waits, strict=True)),
    ]


def main(directory, client_count):
    crop = Image.open(get_bundled_path("assets") / "pedestrian-red.png").convert("RGB")
    image_paths = [directory / f"{index}.png" for index in range(client_count)]
    for index, path in enumerate(image_paths):
        ImageEnhance.Brightness(crop).enhance(0.7 + index / 100).save(path)
    log_path = directory / "calls.log"
    with run_app(["-c", SERVER_SCRIPT, log_path]) as (address, _):
        rows = [
            ["The same example", *measure_class(address, [None] * client_count, log_path)],
            ["Different uploads", *measure_class(address, image_paths, log_path)],
        ]
    header = [f"{client_count} visitors", "Errors", "Analyses", "Occlusion sweeps"]
    header += [f"{step}: median s, slowest s" for step in ("Grad-CAM", "Everything")]
    print(format_markdown_table(header, rows))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name), min([MAX_CLIENT_COUNT, *map(int, sys.argv[1:2])]))
