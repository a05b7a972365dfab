"""Draw heatmaps over images."""

import cv2
import numpy as np

from softbio.imaging.read import Pixels

_LEVELS = np.arange(256, dtype=np.uint8)[None]

#: The first and the second network's colour, from Okabe and Ito's colour-blind-safe palette.
NETWORK_COLOURS = ((0, 114, 178), (230, 159, 0))
#: Plasma's lightness is monotonic, so it is legible with every kind of colour blindness.
HEATMAP_COLOURS = cv2.applyColorMap(_LEVELS, cv2.COLORMAP_PLASMA)[0, :, ::-1]

# The colours of -1, 0 and 1, from ColorBrewer's colour-blind-safe RdBu palette.
_SIGNED_COLOURS = ((33, 102, 172), (247, 247, 247), (178, 24, 43))
_OPACITY = 0.75
# The opacity ramps up between these fractions of the heatmap's peak.
_FADE_RANGE = (0.1, 0.7)


def draw_heatmap(image: Pixels, heatmap: np.ndarray, strength: float) -> Pixels:
    """Overlay ``heatmap``, from 0 to 1, on ``image``. Low values are transparent."""
    colours = HEATMAP_COLOURS[np.rint(heatmap * 255).astype(np.uint8)]
    return _blend_colours(image, colours, np.interp(heatmap, _FADE_RANGE, (0, 1)) * strength)


def draw_difference(image: Pixels, difference: np.ndarray) -> Pixels:
    """Overlay ``difference``, the first heatmap minus the second, on ``image`` in greyscale.

    Each sign has the colour of the network whose heatmap is higher.
    """
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None] * 0.75 + 48
    colours = np.where(difference[..., None] > 0, *map(np.array, NETWORK_COLOURS))
    return _blend_colours(grey, colours, np.minimum(1, 2.5 * np.abs(difference)))


def draw_signed_map(values: np.ndarray, max_side: int) -> Pixels:
    """Draw each cell of ``values`` as a square: red if positive, and blue if negative."""
    scaled = values / (np.abs(values).max() or 1)
    channels = [np.interp(scaled, (-1, 0, 1), stops) for stops in np.array(_SIGNED_COLOURS).T]
    colours = np.rint(np.stack(channels, axis=-1)).astype(np.uint8)
    height, width = (max(1, round(side * max_side / max(values.shape))) for side in values.shape)
    return np.asarray(cv2.resize(colours, (width, height), interpolation=cv2.INTER_NEAREST_EXACT))


def _blend_colours(image: np.ndarray, colours: np.ndarray, weights: np.ndarray) -> Pixels:
    alpha = (_OPACITY * weights[..., None]).astype(np.float32)
    return np.rint(image * (1 - alpha) + colours * alpha).astype(np.uint8)
