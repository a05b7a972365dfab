"""Assemble the page and serve it."""

import json
import os
import secrets
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import gradio as gr
from starlette.middleware import Middleware

from softbio.audit.html import read_stylesheet
from softbio.errors import SoftbioError
from softbio.export import page_options
from softbio.inference.model import Model
from softbio.ui import api
from softbio.ui.about import tab as about_tab
from softbio.ui.actions import AppContext
from softbio.ui.audit import tab as audit_tab
from softbio.ui.batch import tab as batch_tab
from softbio.ui.compare import tab as compare_tab
from softbio.ui.controls import MAX_UPLOAD_BYTES
from softbio.ui.distance import tab as distance_tab
from softbio.ui.evidence import tab as evidence_tab
from softbio.ui.guard import RequestGuard
from softbio.ui.registry import ModelRegistry
from softbio.ui.retention import create_private_directory, run_periodic_cleanup
from softbio.ui.video import tab as video_tab

_UI_DIRECTORY = Path(__file__).parent
_SCRIPT_FILES = (
    "actions.js",
    "accessibility.js",
    "enlarge.js",
    "compare/brush.js",
    "video/player.js",
)
_MAX_QUEUE_SIZE = 256
_MAX_THREADS = 256
_MAX_SESSIONS = 200
_HEADER = """
<header><h1>softbio</h1>
<p>A shallow and a deep network describe the same person. See what each relies on.</p></header>
<div id="link-notices"></div>
<dialog id="enlarged"><img alt=""><p></p></dialog>
"""


def build_page(
    app_context: AppContext,
    evidence_directory: Path | None = None,
    tab_names: Sequence[str] = page_options.TAB_NAMES,
) -> gr.Blocks:
    """Build the page, with the studies in ``evidence_directory`` or else the shipped ones."""
    builders: dict[str, Callable[[gr.Tab], None]] = {
        "compare": lambda _: compare_tab.build_tab(app_context),
        "distance": lambda tab: distance_tab.build_tab(tab, app_context),
        "video": lambda _: video_tab.build_tab(app_context),
        "audit": lambda _: audit_tab.build_tab(app_context),
        "evidence": lambda tab: evidence_tab.build_tab(tab, app_context, evidence_directory),
        "batch": lambda _: batch_tab.build_tab(app_context),
        "about": lambda _: about_tab.build_tab(),
    }
    with gr.Blocks(title="softbio", analytics_enabled=False, fill_width=True) as page:
        gr.HTML(_HEADER, js_on_load=None)
        with gr.Tabs():
            for name in tab_names:
                with gr.Tab(name.title(), id=name) as tab:
                    tab.select(None, js=f"() => window.softbio.handleTabSelect('{name}')")
                    builders[name](tab)
        page.load(None, js=f"() => window.softbio.openLink({json.dumps(list(tab_names))})")
        api.register_endpoints(app_context.registry, app_context.directory)
    page.queue(max_size=_MAX_QUEUE_SIZE, api_open=False)
    return page


def get_default_host() -> str:
    """Return the loopback address, except on a Space, whose proxy must reach the server."""
    return "0.0.0.0" if os.environ.get("SPACE_ID") else "127.0.0.1"


def _register_exit_handlers() -> None:
    """Make SIGTERM and SIGHUP run the cleanup. Only the main thread may set signal handlers."""
    if threading.current_thread() is not threading.main_thread():
        return
    for name in {"SIGTERM", "SIGHUP"} & set(dir(signal)):
        if signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), lambda *_: sys.exit(0))


def _create_authenticator(password: str) -> Callable[[str, str], bool]:
    """Return Gradio's login check, which accepts any user name with ``password``."""
    return lambda _, candidate: secrets.compare_digest(candidate.encode(), password.encode())


def launch(
    models: Sequence[str | Model] | Model = (),
    host: str | None = None,
    port: int | None = None,
    open_browser: bool = False,
    evidence: Path | None = None,
    *,
    examples: str | os.PathLike[str] | None = None,
    pair: Sequence[str] | str = (),
    tabs: Sequence[str] | str = (),
    require_password: bool = False,
) -> None:
    """Serve the page until interrupted, then delete every upload and result.

    If the environment variable ``SOFTBIO_PASSWORD`` is set, the page, the API and the files
    require that password, with any user name.

    Args:
        models: Models besides the shipped ones: wrapped models, directories or Hub repo ids.
        host: 127.0.0.1 by default, outside a Space.
        port: By default, the first free one from 7860.
        open_browser: Whether to open the page in a browser.
        evidence: A directory with the JSON files of custom studies.
        examples: A directory of images that replace the shipped examples.
        pair: The names of the two models that the page opens with.
        tabs: The names of the tabs to show, in order. By default, all.
        require_password: Whether to refuse to start without ``SOFTBIO_PASSWORD``.

    Returns:
        None, after the server is interrupted.

    Raises:
        SoftbioError: A model cannot be found, an option is invalid, or the port cannot be used.

    Example::

        softbio.launch([softbio.wrap(module, attributes=["helmet", "vest"], size=(256, 128))])
    """
    password = page_options.read_password()
    if require_password and not password:
        raise SoftbioError(
            f"require_password is set, but {page_options.PASSWORD_VARIABLE} is empty. "
            "Set that environment variable or Space secret."
        )
    tab_names, example_paths = (
        page_options.parse_tab_names(tabs),
        page_options.list_examples(examples),
    )
    _register_exit_handlers()
    registry = ModelRegistry([models] if isinstance(models, Model | str) else models, pair)
    with create_private_directory() as directory:
        app_context = AppContext(registry, directory, example_paths)
        page = build_page(app_context, evidence, tab_names)
        try:
            page.launch(
                server_name=host or get_default_host(),
                server_port=port,
                inbrowser=open_browser,
                prevent_thread_lock=True,
                quiet=True,
                share=False,
                auth=_create_authenticator(password) if password else None,
                auth_message="Enter any name, and the password that you were given.",
                ssr_mode=False,
                mcp_server=False,
                run_history=False,
                enable_monitoring=False,
                footer_links=[],
                max_threads=_MAX_THREADS,
                max_file_size=MAX_UPLOAD_BYTES,
                state_session_capacity=_MAX_SESSIONS,
                app_kwargs={"middleware": [Middleware(RequestGuard, upload_directory=directory)]},
                theme=gr.themes.Default(
                    primary_hue="indigo",
                    neutral_hue="slate",
                    radius_size="lg",
                    font=["system-ui", "sans-serif"],  # Web fonts leak visits to a third party.
                    font_mono=["ui-monospace", "monospace"],
                ),
                css=read_stylesheet(),
                css_paths=_UI_DIRECTORY / "style.css",
                head="".join(
                    f"<script>{(_UI_DIRECTORY / name).read_text('utf-8')}</script>"
                    for name in _SCRIPT_FILES
                ),
            )
        except OSError as error:
            raise SoftbioError(
                f"Cannot listen on host={host or get_default_host()}, port={port or 7860}. "
                "Choose another --port or --host."
            ) from error
        print(f"softbio is running at {page.local_url}", flush=True)
        with registry.run_warmup(), run_periodic_cleanup(page, directory, app_context.sessions):
            try:
                page.block_thread()
            finally:
                app_context.job_runner.shutdown()
