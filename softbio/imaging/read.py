"""Image decoding. Every image that softbio reads goes through ``read_image``."""

import io
import os
import struct
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms, ImageFile, UnidentifiedImageError
from pillow_heif import register_heif_opener

from softbio.errors import PictureError, summarise_error
from softbio.locks import create_fork_safe_lock

register_heif_opener()

type Pixels = NDArray[np.uint8]
type ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray

MAX_BYTES = 50_000_000
MAX_PIXELS = 100_000_000
MIN_SIDE = 16
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "HEIF", "AVIF")
FORMAT_NAMES = "JPEG, PNG, WebP, BMP, TIFF, GIF, HEIC or AVIF"
IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .webp .bmp .tif .tiff .gif .heic .heif .hif .avif".split()  # noqa: SIM905
)

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi"),
    *(".ts", ".mts", ".m2ts", ".h264", ".264", ".h265", ".265", ".hevc"),
)

# A JPEG or HEIF file's further frames are previews or depth maps.
_MULTI_FRAME_FORMATS = ("GIF", "PNG", "WEBP", "AVIF", "TIFF")
# Pillow raises many types for a damaged header. ``read_image`` reports such a file.
_HEADER_ERRORS = (
    *(OSError, ValueError, SyntaxError, RuntimeError, IndexError, struct.error),
    Image.DecompressionBombError,
)
# Cameras put 10 or 12 bits into a 16-bit file without scaling them.
_WHITE_LEVELS = (1023, 4095, 65535)
# The transfer characteristics PQ and HLG.
_HDR_TRANSFERS = (16, 18)
_STRIP_PIXELS = 2**16
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pillow decodes lazily through one file handle, which threads that share an image would race on.
_pil_image_lock = create_fork_safe_lock()


def is_image_file(file: Path) -> bool:
    """Return whether ``file`` has the extension of a supported image format."""
    return file.suffix.lower() in IMAGE_SUFFIXES


def is_video_file(file: Path) -> bool:
    return file.suffix.lower() in VIDEO_SUFFIXES


def has_multiple_frames(path: Path) -> bool:
    """Return whether ``path`` is an animation or has several pages. False if it is unreadable."""
    with suppress(*_HEADER_ERRORS), Image.open(path, formats=_MULTI_FRAME_FORMATS) as image:
        return bool(getattr(image, "is_animated", False))
    return False


def read_image_size(path: Path) -> tuple[int, int] | None:
    """Return the upright width and height from the header of ``path``, or None if unreadable."""
    with suppress(*_HEADER_ERRORS), Image.open(path, formats=FORMATS) as image:
        # Pillow applies a TIFF file's orientation itself.
        is_transposed = image.format != "TIFF" and _get_exif_transpose(image) in [
            _EXIF_TRANSPOSES[orientation] for orientation in (5, 6, 7, 8)
        ]
        return (image.height, image.width) if is_transposed else image.size
    return None


def read_image(source: ImageLike) -> Pixels:
    """Return upright 8-bit sRGB pixels, height x width x 3, without any metadata.

    The content decides the format, not the extension. Transparent areas become white, and an
    animation gives its first frame. The result never shares memory with ``source``.
    """
    if isinstance(source, np.ndarray):
        return _read_array(source)
    if isinstance(source, Image.Image):
        return _read_pil_image(source)
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source))
    raise PictureError(
        f"The image source has the unsupported type {type(source).__name__}. "
        "Pass a path, a PIL image or an RGB array."
    )


def _read_file(path: Path) -> Pixels:
    name = repr(path.name)
    try:
        if path.is_dir():
            raise PictureError(
                f"{str(path)!r} is a folder, expected one image. Loop over its files, run "
                "`softbio predict FOLDER`, or pass its labels to `softbio.evaluate`."
            )
        if not path.is_file():
            raise PictureError(f"There is no file at {str(path)!r}. Check the path.")
        if is_video_file(path):
            raise PictureError(
                f"{name} is a clip. Use the Video tab, `softbio predict` or analyze_video."
            )
        size = path.stat().st_size
        if size == 0:
            raise PictureError(f"{name} is empty. Save or copy the picture again.")
        if size > MAX_BYTES:
            raise PictureError(
                f"{name} is {size / 1e6:.1f} MB, over the limit of {MAX_BYTES // 10**6} MB. "
                "Save it smaller, or as JPEG."
            )
        with Image.open(path, formats=FORMATS) as image:
            return _decode_image(image, name)
    except UnidentifiedImageError:
        raise PictureError(
            f"{name} is not a picture that softbio can read, or is cut off. Use {FORMAT_NAMES}."
        ) from None
    except Image.DecompressionBombError:
        raise _make_too_large_error(name) from None
    except PermissionError:
        raise PictureError(f"{name} may not be read. Check the file's permissions.") from None
    except (OSError, ValueError, RuntimeError) as error:
        raise _make_damaged_error(name, error) from error


def _read_array(array: np.ndarray) -> Pixels:
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise PictureError(
            f"The image array has the unsupported shape {array.shape} or dtype {array.dtype}. "
            "Pass uint8 RGB values, height x width x 3."
        )
    _check_size(array.shape[1], array.shape[0], "The picture")
    if array.shape[2:] == (3,):
        return np.array(array, order="C")
    return _decode_image(Image.fromarray(array), "The picture")


def _read_pil_image(image: Image.Image) -> Pixels:
    try:
        return _decode_image(image, "The picture", _pil_image_lock)
    except (PictureError, AssertionError, AttributeError) as error:
        if isinstance(error, PictureError):
            is_closed = isinstance(error.__cause__, ValueError) and "closed" in str(error.__cause__)
        else:  # Pillow raises these for a lazy image without a file handle.
            is_closed = isinstance(image, ImageFile.ImageFile) and image.fp is None
        if not is_closed:
            raise
        raise PictureError(
            "The PIL image or its file is closed. Pass it while it is open, or pass image.copy()."
        ) from error


def _decode_image(
    image: Image.Image, name: str, lock: AbstractContextManager | None = None
) -> Pixels:
    _check_size(*image.size, name)
    if image.info.get("nclx_profile", {}).get("transfer_characteristics") in _HDR_TRANSFERS:
        raise PictureError(
            f"{name} is an HDR picture (HLG or PQ). Export it as JPEG or plain HEIC."
        )
    try:
        with lock or nullcontext():
            pixels = _read_16_bit_png(image) or image
            pixels.load()  # Damaged pixels are an error, and damaged metadata is not.
            transpose = _get_exif_transpose(image)
        return _to_array(_to_srgb(pixels if transpose is None else pixels.transpose(transpose)))
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise _make_damaged_error(name, error) from error


def _to_array(image: Image.Image) -> Pixels:
    """Copy ``image`` in strips. Converting it at once makes Pillow hold two copies."""
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    strip_height = 1 + _STRIP_PIXELS // image.width
    for top in range(0, image.height, strip_height):
        strip = image.crop((0, top, image.width, min(top + strip_height, image.height)))
        pixels[top : top + strip_height] = np.asarray(strip)
    return pixels


def _get_exif_transpose(image: Image.Image) -> Image.Transpose | None:
    """Return the transpose that makes ``image`` upright. Other EXIF tags may be malformed."""
    with suppress(SyntaxError, ValueError, TypeError, OSError, struct.error):
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        if _has_stored_orientation(image, orientation):
            return _EXIF_TRANSPOSES.get(orientation)
    return None


def _has_stored_orientation(image: Image.Image, orientation: int) -> bool:
    """Return whether the pixels are still laid out as in the file that the EXIF tag describes.

    Pillow copies EXIF data to every derived image, including one that the caller has rotated. A
    derived image is provably unrotated only if ``orientation`` swaps the axes and the image still
    has the non-square size that the camera recorded, as after ``convert("RGB")``.
    """
    if isinstance(image, ImageFile.ImageFile):
        return True
    if orientation not in (5, 6, 7, 8) or image.width == image.height:
        return False
    tags = image.getexif().get_ifd(ExifTags.IFD.Exif)
    size_tags = ExifTags.Base.ExifImageWidth, ExifTags.Base.ExifImageHeight
    return image.size == tuple(map(tags.get, size_tags))


def _read_16_bit_png(image: Image.Image) -> Image.Image | None:
    """Decode a 16-bit colour PNG of 10- or 12-bit values, of which Pillow keeps the high byte."""
    filename, tiles = getattr(image, "filename", ""), getattr(image, "tile", ())
    if not (filename and image.format == "PNG" and any(tile.args == "RGB;16B" for tile in tiles)):
        return None
    values = cv2.imdecode(np.fromfile(filename, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None or values.max() > _WHITE_LEVELS[-2]:
        return None
    scaled = _to_8_bit(values[..., 2::-1], _WHITE_LEVELS)
    scaled.info = image.info
    return scaled


def _to_8_bit(values: np.ndarray, white_levels: tuple[int, ...]) -> Image.Image:
    """Scale ``values`` to 8 bits by the lowest of ``white_levels`` that bounds them."""
    white = next((level for level in white_levels if values.max() <= level), white_levels[-1])
    return Image.fromarray(np.rint((values / white).clip(0, 1) * 255).astype(np.uint8))


def _to_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow clips high-bit-depth grey values at 255 instead of scaling them.
        # The modes F and I have no defined range.
        extra_white_levels = {"F": (1, 255), "I": (255,)}.get(image.mode, ())
        image = _to_8_bit(np.asarray(image), extra_white_levels + _WHITE_LEVELS)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK"):
        with suppress(ImageCms.PyCMSError):  # Viewers ignore a broken profile too.
            source, srgb = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
    return image if image.mode == "RGB" else image.convert("RGB")


def _check_size(width: int, height: int, name: str) -> None:
    if width * height > MAX_PIXELS:
        raise _make_too_large_error(name)
    if min(width, height) < MIN_SIDE:
        raise PictureError(
            f"{name} is only {width} x {height} pixels. "
            f"Use a picture of at least {MIN_SIDE} pixels on each side."
        )


def _make_too_large_error(name: str) -> PictureError:
    return PictureError(
        f"{name} is over the limit of {MAX_PIXELS // 10**6} megapixels. Scale it down."
    )


def _make_damaged_error(name: str, error: Exception) -> PictureError:
    return PictureError(
        f"{name} is damaged or cut off ({summarise_error(error)}). Save or copy the picture again."
    )
