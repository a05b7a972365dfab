"""The base class of tabs with an image input. They share the selected image and person."""

import re
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, NotRequired, TypedDict, override

from softbio.imaging.boxes import Box
from softbio.resources import get_bundled_path
from softbio.ui.actions import Action, ActionTab, AppContext
from softbio.ui.controls import create_upload_control, parse_index
from softbio.ui.downloads import format_file_stem
from softbio.ui.markup import render_examples

_BOX_PATTERN = re.compile(r"(\d{1,6}),(\d{1,6}),(\d{1,6}),(\d{1,6})")
_MIN_PERSON_IOU = 0.5
_MAX_SHARED_RESULTS = 32


class ImageState(TypedDict):
    #: An example's label, or an upload: ``{"path": path}`` or ``{"failed": file_name}``.
    picture: str | dict[str, str]
    #: The index of the selected person. The browser clears ``person_box`` when it sets this.
    person: NotRequired[int | str]
    #: That person's "x0,y0,x1,y1". It takes precedence, and is what links and other tabs receive.
    person_box: NotRequired[str | None]


class _SharedResult:
    def __init__(self, *_cache_key: object) -> None:
        self.lock = threading.Semaphore()
        self.value: Any = None


class ImageTab[StateT: ImageState](ActionTab[StateT]):
    """A tab that opens an example or an upload, and whose state is in the URL."""

    #: Asset file names by label. The first is the default image. Custom examples replace them.
    example_files: ClassVar[Mapping[str, str]]
    has_link = True
    link_parameters: ClassVar[Mapping[str, str]] = {"example": "picture", "person": "person_box"}

    def __init__(self, app_context: AppContext) -> None:
        super().__init__(app_context)
        self.example_paths = dict(app_context.custom_examples) or {
            label: get_bundled_path("assets") / name for label, name in self.example_files.items()
        }
        app_context.example_paths.update(self.example_paths)
        self._get_shared_result = lru_cache(_MAX_SHARED_RESULTS)(_SharedResult)
        self._shared_results_lock = threading.Lock()

    def add_image_inputs(self, prefix: str = "") -> None:
        upload = create_upload_control(f"{prefix}upload")
        overrides = "{picture: {path: photo.path}}"
        script = (
            f"photo => {{ if (photo) window.softbio.dispatch('{self.name}', {overrides}); "
            "return null; }"
        )
        upload.input(None, upload, upload, js=script)
        self.create_picker(f"{prefix}examples", "picture", render_examples(self.example_paths))

    def resolve_image_path(self, source: object) -> Path:
        """Return the path of ``source``, the value of the state key ``picture`` in any tab."""
        if isinstance(source, str) and source in self.app_context.example_paths:
            return self.app_context.example_paths[source]
        return self.resolve_upload(source)

    def format_file_stem(self, state: ImageState, person_count: int, *parts: str) -> str:
        """Name a download for the image and person of ``state``, followed by ``parts``."""
        person = f"person{int(state['person']) + 1}" if person_count > 1 else ""
        return format_file_stem(self.resolve_image_path(state["picture"]).stem, person, *parts)

    def is_example(self, path: Path) -> bool:
        return path in self.app_context.example_paths.values()

    def is_known_crop(self, path: Path) -> bool:
        """Return whether ``path`` is a shipped crop of one person, which needs no detector."""
        return path.parent == get_bundled_path("assets") and path.name.startswith("pedestrian")

    def select_person(self, state: ImageState, boxes: Sequence[Box]) -> int:
        """Return the index in ``boxes`` of the person of ``state``, and record it in ``state``.

        If ``person_box`` matches none of ``boxes``, the first is selected.
        """
        index = parse_index(state.get("person"), len(boxes))
        if requested_box := state.get("person_box"):
            match = _BOX_PATTERN.fullmatch(str(requested_box))
            box = Box(*map(int, match.groups())) if match else Box(0, 0, 0, 0)
            ious = [other.compute_iou(box) if box.area > 0 else 0 for other in boxes]
            if max(ious, default=0) >= _MIN_PERSON_IOU:
                state["person"] = index = ious.index(max(ious))
                return index
            index = 0
        state["person"] = index
        state["person_box"] = ",".join(map(str, boxes[index])) if boxes else None
        return index

    def compute_shared[T](
        self, action: Action[StateT], path: Path, key: object, compute: Callable[[], T]
    ) -> T:
        """Return ``compute()``. If ``path`` is an example, all sessions share one call per ``key``.

        Keys are compared by ``repr``. If the call raises, the next waiting session repeats it.
        """
        if not self.is_example(path):
            return compute()
        with self._shared_results_lock:
            shared = self._get_shared_result(path, repr(key))
        with action.acquire_slot(shared.lock):
            if shared.value is None:
                shared.value = compute()
            value: T = shared.value
        return value

    @override
    def parse_state(self, values: Mapping[str, Any]) -> StateT:
        state = super().parse_state(values)
        picture = state["picture"]
        if isinstance(picture, str) and picture not in self.app_context.example_paths:
            state["picture"] = self.initial_state["picture"]
        return state

    @override
    def create_link(self, state: StateT) -> dict[str, str]:
        """Return the URL parameters of ``state``, without those that describe an upload."""
        link = super().create_link(state)
        if isinstance(state["picture"], str):
            return link
        private_keys = {"picture", "person_box", "attribute", *self.resets.get("picture", {})}
        return {name: link[name] for name in link if self.linked_keys[name] not in private_keys}
