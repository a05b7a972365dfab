"""The state of the Compare tab."""

from typing import Literal, NotRequired

from softbio.detection.subjects import Framing
from softbio.ui.image_tab import ImageState

type ModelKey = Literal["body_first", "body_second", "face_first", "face_second"]

#: By subject type, the state keys of its two models.
MODEL_KEYS: dict[str, tuple[ModelKey, ModelKey]] = {
    "body": ("body_first", "body_second"),
    "face": ("face_first", "face_second"),
}
PAIR_POSITIONS = ("first", "second")


class CompareState(ImageState):
    #: The corner coordinates of the only person to analyse, from an audit's labels.
    box: NotRequired[list[float] | None]
    framing: Framing
    #: A key of ``MODEL_KEYS``. None selects the default subject type for the image.
    side: str | None
    #: Whether ``side`` falls back to "body" if the person has no detailed face.
    side_must_show: NotRequired[bool]
    body_first: str | None
    body_second: str | None
    face_first: str | None
    face_second: str | None
    #: The pair position of the model that was selected last.
    body_last_changed: NotRequired[str]
    face_last_changed: NotRequired[str]
    #: The threshold rule. Empty selects each model's default.
    rule: str
    #: None selects the default attribute for the person.
    attribute: str | None
    only_differences: bool
    method: str
    layer: str
    against: bool
    #: The value that ``brush.parse_strokes`` validates.
    paint: object
    #: True for the heatmap figure, or "tests.FORMAT".
    download: bool | str
