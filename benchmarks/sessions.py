"""Memory with 200 sessions that each hold a photo of 30 faces: python benchmarks/sessions.py

One analysis is computed, and every session gets its own copy of it and of the page's
HTML, as the server would store them.
"""

import copy
import tempfile
from pathlib import Path

import gradio as gr
import psutil
from PIL import Image

from softbio.reporting.markdown import format_markdown_table
from softbio.resources import get_bundled_path
from softbio.ui.actions import Action, AppContext
from softbio.ui.compare.tab import _CompareTab
from softbio.ui.registry import ModelRegistry

SESSION_COUNT = 200


def main(directory):
    face = (
        Image.open(get_bundled_path("assets") / "portrait.jpg")
        .crop((100, 0, 350, 300))
        .resize((500, 600))
    )
    group = Image.new("RGB", (3000, 3000))
    for number in range(30):
        group.paste(face, (number % 6 * 500, number // 6 * 600))
    group.save(path := directory / "group.jpg")
    app_context = AppContext(ModelRegistry(), directory)
    with gr.Blocks(analytics_enabled=False):
        (tab := _CompareTab(app_context)).build_tab()
    state = tab.initial_state | tab.resets["picture"] | {"picture": {"path": str(path)}}
    first_session = app_context.sessions.register_action("first", tab.name, 1)
    fragments = [
        value
        for value in tab.render(Action(1, state, first_session)).values()
        if isinstance(value, str)
    ]
    view, pages, sessions, peak_rss = first_session.cache.view, [], [], 0
    for index in range(len(view.people)):
        view.predict_person(index)
    for session_index in range(SESSION_COUNT):
        sessions.append(app_context.sessions.register_action(str(session_index), tab.name, 1))
        app_context.sessions.set_cache(sessions[-1], copy.deepcopy(view.people), view.nbytes)
        pages.append([fragment.encode() for fragment in fragments])
        peak_rss = max(peak_rss, psutil.Process().memory_info().rss)
    rows = {
        "People with a face in the photo": sum(bool(subject.face) for subject in view.subjects),
        "One session's results, MB": round(view.nbytes / 1e6),
        "Sessions whose results are still held": sum(bool(session.cache) for session in sessions),
        "Peak memory with the networks, GB": round(peak_rss / 1e9, 2),
    }
    print(format_markdown_table(["", ""], ([name, str(value)] for name, value in rows.items())))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
