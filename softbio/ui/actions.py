"""The request protocol of all tabs, which ensures that the page shows the latest action.

The browser holds each tab's state and numbers every change to it (``actions.js``). It sends the
full state, one request at a time, and notifies the server when a newer action is pending. A tab
only renders a state. A superseded action is cancelled, and its reply never updates a control.

A tab can render a state in steps: it sets ``needs_follow_up``, and the browser sends the same state
again as a follow-up action, which does not dim the page and is superseded like any other.
"""

import json
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, cast

import gradio as gr

from softbio.errors import PictureError, SoftbioError
from softbio.ui.controls import EXPIRED_MESSAGE, ComponentValues
from softbio.ui.job_runner import JobRunner
from softbio.ui.links import LINKED_CONTROLS, format_parameter, parse_control_value
from softbio.ui.registry import ModelRegistry
from softbio.ui.retention import is_in_directory
from softbio.ui.sessions import Session, SessionStore

#: Overrides for some keys of a tab's state. The full state has a TypedDict per tab.
type State = dict[str, Any]

_logger = logging.getLogger(__name__)

# An exception message may contain server paths, so it is only logged.
_INTERNAL_ERROR = "Something went wrong on the server. Try again, or change your last choice."
_POLL_SECONDS = 0.05
# Per tab. Most only wait for a semaphore, where they can be cancelled, unlike in Gradio's queue.
_MAX_CONCURRENT_REQUESTS = 80
# Gradio tracks a handler's progress only if a parameter defaults to a gr.Progress.
_PROGRESS = gr.Progress()
# A button with data-pick sets a key of its tab's state.
_PICK_SCRIPT = """
element.addEventListener('click', (event) => {
    const pick = event.target.closest('[data-pick]')?.dataset.pick;
    if (pick === undefined) return;
    window.softbio.dispatch(%s, {[%s]: pick});
    if (event.target.closest('.scrolls')) {
        document.querySelector('#overlays').scrollIntoView({behavior: 'smooth', block: 'nearest'});
    }
});
"""


@dataclass(frozen=True)
class AppContext:
    """The resources shared by all tabs of one server."""

    registry: ModelRegistry
    #: Gradio's directory for uploads and downloads.
    directory: Path
    #: Image paths by label, which replace every tab's examples.
    custom_examples: Mapping[str, Path] = field(default_factory=dict)
    #: The examples of all tabs by label. Each tab adds its own, and can open the others'.
    example_paths: dict[str, Path] = field(default_factory=dict)
    sessions: SessionStore = field(default_factory=SessionStore)
    job_runner: JobRunner = field(default_factory=JobRunner)
    #: Limits the number of concurrent image analyses.
    analysis_semaphore: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(2))
    #: Limits the number of concurrent follow-up measurements, which must not delay an analysis.
    measurement_semaphore: threading.Semaphore = field(
        default_factory=lambda: threading.Semaphore(2)
    )

    def has_upload(self, path: object) -> bool:
        """Return whether ``path``, which the browser sent, exists inside ``directory``."""
        return is_in_directory(path, self.directory) and Path(str(path)).exists()


class ActionSuperseded(Exception):
    """The session has a newer action, so the current request is cancelled."""


@dataclass
class Action[StateT]:
    """One state of a tab, to be rendered."""

    number: int
    #: The requested state. A tab writes the defaults and corrections that it applies into it.
    state: StateT
    session: Session
    #: A tab-defined key of the content on the page. The tab reads and updates it.
    rendered_state: Any = None
    #: Whether the browser sent this action because the previous one set ``needs_follow_up``.
    is_follow_up: bool = False
    needs_follow_up: bool = False
    #: Whether the browser updates the controls even if this is a follow-up.
    updates_controls: bool = False
    #: The ``text`` and completed ``fraction`` of an unfinished job.
    progress: dict[str, object] | None = None
    #: The names of the jobs that the state has requested.
    job_names: set[str] = field(default_factory=set)
    #: Whether rendering raised an unexpected exception. Selecting the tab again then retries.
    has_failed: bool = False
    #: Properties to set besides the value, by control key.
    controls: dict[str, dict[str, Any]] = field(default_factory=dict)
    #: A file for the browser to save: its ``href`` and its ``download`` name.
    file: dict[str, str] | None = None

    #: Overrides for the Compare tab's state. If set, the browser switches to that tab.
    compare: State | None = None

    def raise_if_superseded(self) -> None:
        """Raise ``ActionSuperseded`` if a newer action exists. Call it between slow steps."""
        if self.session.latest_action_number > self.number:
            raise ActionSuperseded

    def create_progress_callback(self, description: str) -> Callable[[float], None]:
        """Return a callback that shows ``description`` and the completed fraction.

        The callback raises ``ActionSuperseded`` if a newer action exists.
        """
        progress = gr.Progress()

        def report_progress(fraction: float) -> None:
            self.raise_if_superseded()
            progress(fraction, desc=description)

        return report_progress

    @contextmanager
    def acquire_slot(self, semaphore: threading.Semaphore) -> Iterator[None]:
        """Hold ``semaphore``. Raise ``ActionSuperseded`` if superseded while waiting for it."""
        while not semaphore.acquire(timeout=_POLL_SECONDS):
            self.raise_if_superseded()
        try:
            self.raise_if_superseded()
            yield
        finally:
            semaphore.release()


class ActionTab[StateT: Mapping[str, Any]]:
    """A tab's components, shared by all sessions, and the method that renders a state."""

    name: ClassVar[str]
    #: By state key, the overrides that the browser applies when that key changes.
    resets: ClassVar[Mapping[str, State]] = {}
    #: Whether the URL holds the values of the tab's controls, and its ``link_parameters``.
    has_link: ClassVar[bool] = False
    #: Whether the browser keeps the tab's session and state across a reload.
    has_jobs: ClassVar[bool] = False
    #: By URL parameter, the linked state keys that have no control. ``render`` validates them.
    link_parameters: ClassVar[Mapping[str, str]] = {}
    #: The keys of controls whose choices depend on the state. ``render`` validates them too.
    dynamic_keys: ClassVar[Sequence[str]] = ("attribute",)

    def __init__(self, app_context: AppContext) -> None:
        self.app_context, self.registry = app_context, app_context.registry

    def render(self, action: Action[StateT]) -> ComponentValues:
        """Return the output values that must change to show ``action.state``."""
        raise NotImplementedError

    def render_error(self, action: Action[StateT], message: str) -> ComponentValues:
        """Return the outputs that replace any earlier result with ``message``."""
        raise NotImplementedError

    def parse_state(self, values: Mapping[str, Any]) -> StateT:
        """Return the initial state updated with the browser's ``values``, if they are valid."""
        state = {**self.initial_state, **values}
        for key, control in self._linked_controls.items():
            if key not in self.dynamic_keys:
                state[key] = parse_control_value(control, state[key], self.initial_state[key])
        return cast("StateT", state)

    def create_link(self, state: StateT) -> dict[str, str]:
        """Return the URL parameters that reproduce ``state``."""
        return {name: format_parameter(state.get(key)) for name, key in self.linked_keys.items()}

    def _render_safely(self, action: Action[StateT]) -> ComponentValues:
        """Render ``action``. On an exception, show an error and clear the session's cache."""
        try:
            return self.render(action)
        except ActionSuperseded:
            raise
        except SoftbioError as error:
            message = str(error)
        except Exception:
            _logger.exception("The %s tab failed to render action %d.", self.name, action.number)
            message, action.has_failed = _INTERNAL_ERROR, True
        self.app_context.sessions.set_cache(action.session, None, 0)
        action.rendered_state = action.file = action.compare = action.progress = None
        action.needs_follow_up = False
        return self.render_error(action, message)

    def resolve_upload(self, source: object, noun: str = "picture") -> Path:
        """Return the path of ``source``: ``{"path": path}`` or ``{"failed": file_name}``."""
        if isinstance(source, dict) and "failed" in source:
            raise SoftbioError(
                f"{source['failed']!r} could not be uploaded. Check its size and the connection."
            )
        path = source.get("path") if isinstance(source, dict) else None
        if not self.app_context.has_upload(path):
            raise PictureError(EXPIRED_MESSAGE.replace("picture", noun))
        return Path(str(path))

    def create_column(self, *classes: str) -> gr.Column:
        """Create the tab's root column, with the additional CSS ``classes``."""
        return gr.Column(elem_id=f"{self.name}-tab", elem_classes=["action-tab", *classes])

    def create_picker(self, elem_id: str, key: str, value: str = "") -> gr.HTML:
        """Create an HTML block whose ``data-pick`` buttons set ``key`` in the tab's state."""
        script = _PICK_SCRIPT % (json.dumps(self.name), json.dumps(key))
        return gr.HTML(value, elem_id=elem_id, js_on_load=script, apply_default_css=False)

    def bind_event(self, event: Any, overrides: str = "{}", *inputs: Any) -> None:
        """Dispatch an action on ``event``.

        ``overrides`` is a JavaScript expression. It can read ``inputs`` from the array ``values``.
        """
        name = json.dumps(self.name)
        script = f"(...values) => {{ window.softbio.dispatch({name}, {overrides}); }}"
        event(None, list(inputs), js=script)

    def connect_controls(
        self,
        controls: Mapping[str, Any],
        outputs: Sequence[Any],
        state_overrides: State,
        progress_component: Any = None,
    ) -> None:
        """Bind ``controls`` to their state keys, and render every action into ``outputs``.

        The initial state is the controls' values, updated with ``state_overrides``.
        """
        name, sessions = json.dumps(self.name), self.app_context.sessions
        initial_state = {
            key: getattr(control, "value", None) for key, control in controls.items()
        } | state_overrides
        self.initial_state = cast("StateT", initial_state)
        self._linked_controls = {
            key: control
            for key, control in controls.items()
            if self.has_link and isinstance(control, LINKED_CONTROLS)
        }
        #: State keys by URL parameter.
        self.linked_keys = {**self.link_parameters, **{key: key for key in self._linked_controls}}
        tab_config = json.dumps(
            {
                "state": initial_state,
                "resets": self.resets,
                "linkedKeys": self.linked_keys,
                "hasJobs": self.has_jobs,
            }
        )
        with gr.Column(elem_classes="bridge"):
            bridge = gr.HTML(
                js_on_load=f"window.softbio.attach({name}, {{...{tab_config}, trigger, upload}});"
            )
            reply_output = gr.JSON(visible="hidden")
        inputs = {key: control for key, control in controls.items() if hasattr(control, "input")}
        for key, control in inputs.items():
            control.interactive = True  # Otherwise Gradio treats it as a read-only output.
            overrides = f"{{{json.dumps(key)}: value}}"
            if isinstance(control, gr.Slider):
                control.elem_id = f"{self.name}-{key}"  # actions.js finds its number box.
            script = f"value => {{ window.softbio.dispatch({name}, {overrides}, false); }}"
            control.input(None, control, js=script)

        def register_action(event: gr.EventData) -> None:
            sessions.register_action(str(event.session_id), self.name, event.number)

        def handle_action(event: gr.EventData, _: gr.Progress = _PROGRESS) -> ComponentValues:
            session = sessions.register_action(str(event.session_id), self.name, event.number)
            state = self.parse_state(event.state)
            action = Action(event.number, state, session, event.shown, bool(event.is_follow_up))
            try:
                values = self._render_safely(action)
                action.raise_if_superseded()
            except ActionSuperseded:
                return {reply_output: None}
            updates = {key: {"value": action.state[key]} for key in inputs}
            updates = {key: updates.get(key, {}) | action.controls.get(key, {}) for key in controls}
            reply = {
                "session_id": event.session_id,
                "number": action.number,
                "state": action.state,
                "link": self.create_link(action.state),
                "shown": action.rendered_state,
                "file": action.file,
                "compare": action.compare,
                "needs_follow_up": action.needs_follow_up,
                "updates_controls": action.updates_controls or not action.is_follow_up,
                "progress": action.progress,
                "has_failed": action.has_failed,
            }
            return values | {reply_output: reply | {"controls": updates}}

        event_options: dict[str, Any] = {"api_visibility": "private", "trigger_mode": "multiple"}
        bridge.input(
            register_action, show_progress="hidden", concurrency_limit=None, **event_options
        )
        response = bridge.submit(
            handle_action,
            outputs=[*outputs, reply_output],
            show_progress="minimal" if progress_component else "hidden",
            show_progress_on=progress_component,
            concurrency_limit=_MAX_CONCURRENT_REQUESTS,
            **event_options,
        )
        response.success(
            None,
            reply_output,
            list(controls.values()),
            js=f"reply => window.softbio.handleReply({name}, reply, {json.dumps(list(controls))})",
        )
        # Gradio can also fail outside the handler: a full queue, or an output that it rejects.
        response.failure(None, js=f"() => {{ window.softbio.handleReply({name}, null, []); }}")
