import struct
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from helpers import CROP
from PIL import ExifTags, Image, ImageCms, ImageOps

from softbio import PictureError
from softbio.imaging.read import MAX_BYTES, read_image

REFERENCE = Image.open(CROP).convert("RGB")


def compute_pixel_error(path, expected=REFERENCE):
    pixels = read_image(path)
    assert pixels.dtype == np.uint8
    assert pixels.shape == (expected.height, expected.width, 3)
    return np.abs(pixels - np.asarray(expected.convert("RGB"), float)).mean()


@pytest.mark.parametrize(
    ("image_format", "mode", "tolerance"),
    [
        ("PNG", "RGB", 0),
        ("PNG", "RGBA", 0),
        ("PNG", "P", 4),
        ("BMP", "RGB", 0),
        ("TIFF", "RGB", 0),
        ("TIFF", "CMYK", 0),
        ("GIF", "P", 4),
        ("JPEG", "RGB", 4),
        ("JPEG", "CMYK", 4),
        ("WEBP", "RGB", 4),
        ("HEIF", "RGB", 4),
        ("AVIF", "RGB", 4),
    ],
)
def test_every_format_is_decoded_regardless_of_extension(tmp_path, image_format, mode, tolerance):
    path = tmp_path / "写真 фото.TXT"
    image = REFERENCE.quantize() if mode == "P" else REFERENCE.convert(mode)
    image.save(path, image_format, **({"quality": 95} if tolerance else {}))
    assert compute_pixel_error(path) <= tolerance


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
def test_exif_orientation_is_applied(tmp_path, image_format):
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = REFERENCE.transpose(Image.Transpose.ROTATE_90)
    sideways.save(
        tmp_path / "photo",
        image_format,
        exif=exif.tobytes(),
        quality=95 if image_format != "TIFF" else None,
    )
    assert compute_pixel_error(tmp_path / "photo") < 4


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
def test_sixteen_bit_grey_is_scaled_and_not_clipped(tmp_path, image_format):
    grey = REFERENCE.convert("L")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "deep", image_format)
    assert compute_pixel_error(tmp_path / "deep", grey) == 0


@pytest.mark.parametrize("mode", ["L", "LA", "I", "F"])
def test_other_grey_modes(mode):
    grey = REFERENCE.convert("L")
    assert compute_pixel_error(grey.convert(mode), grey) == 0


def test_transparent_areas_become_white():
    assert (read_image(Image.new("RGBA", (20, 20), (9, 9, 9, 0))) == 255).all()


@pytest.mark.parametrize(
    "profile", [ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), b"broken"]
)
def test_srgb_or_invalid_profile_keeps_pixels(tmp_path, profile):
    REFERENCE.save(tmp_path / "tagged.png", icc_profile=profile)
    assert compute_pixel_error(tmp_path / "tagged.png") < 0.5


def test_colour_profile_is_applied(tmp_path):
    """The file's red and blue are swapped, and its profile says so."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")
    reversed_channels = Image.fromarray(np.asarray(REFERENCE)[..., ::-1])
    reversed_channels.save(tmp_path / "tagged.png", icc_profile=swapped)
    assert (
        compute_pixel_error(tmp_path / "tagged.png")
        < 0.5
        < 5
        < compute_pixel_error(reversed_channels)
    )


def test_paths_images_and_arrays_agree():
    for source in (
        str(CROP),
        REFERENCE,
        np.asarray(REFERENCE),
        np.asarray(REFERENCE.convert("RGBA")),
    ):
        assert compute_pixel_error(source) == 0


@pytest.mark.parametrize(
    "image_format", ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "HEIF", "AVIF"]
)
def test_truncated_file_is_rejected(tmp_path, image_format):
    path = tmp_path / "half"
    REFERENCE.save(path, image_format)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(PictureError, match="cut off"):
        read_image(path)


def write_oversized_file(path):
    with path.open("wb") as file:
        file.truncate(MAX_BYTES + 1)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: None, "no file"),
        (lambda path: path.touch(), "empty"),
        (lambda path: path.write_text("hello"), "not a picture"),
        (lambda path: Image.new("RGB", (8, 40)).save(path), "at least 16"),
        (lambda path: Image.new("1", (10_001, 10_000)).save(path), "100 megapixels"),
        (lambda path: Image.new("1", (15_000, 15_000)).save(path), "100 megapixels"),
        (write_oversized_file, "50 MB"),
    ],
)
def test_invalid_file_error_names_cause(tmp_path, write, cause):
    write(tmp_path / "bad.png")
    with pytest.raises(PictureError, match=cause):
        read_image(tmp_path / "bad.png")


@pytest.mark.parametrize("source", [None, np.zeros((40, 40, 3)), np.zeros((3, 40, 40), np.uint8)])
def test_unsupported_objects_are_rejected(source):
    with pytest.raises(PictureError, match=r"image (source|array) has the unsupported"):
        read_image(source)


def test_malformed_exif_is_tolerated(tmp_path):
    entries = struct.pack("<HHIIHHI4s", 0x0112, 3, 1, 6, 0x0128, 2, 2, b"2")  # Mistyped tag.
    mistyped = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + bytes(4)
    REFERENCE.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "odd.png", exif=mistyped)
    REFERENCE.save(tmp_path / "unreadable.png", exif=b"Exif\0\0not a directory")
    assert (
        compute_pixel_error(tmp_path / "odd.png")
        == compute_pixel_error(tmp_path / "unreadable.png")
        == 0
    )


@pytest.mark.parametrize("bits", [10, 12, 16])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_16_bit_png_is_scaled_by_white_level(tmp_path, bits, mode):
    expected = np.asarray(REFERENCE.convert(mode))
    scaled = np.rint(expected / 255 * (2**bits - 1)).astype(np.uint16)
    cv2.imwrite(tmp_path / "deep.png", scaled[..., ::-1] if mode == "RGB" else scaled)
    assert (
        np.abs(read_image(tmp_path / "deep.png") - np.atleast_3d(expected).astype(int)).max() <= 1
    )


@pytest.mark.parametrize("transfer", [16, 18], ids=["PQ", "HLG"])
def test_hdr_heic_is_rejected(tmp_path, transfer):
    REFERENCE.save(tmp_path / "hdr.heic", save_nclx_profile=True, transfer_characteristics=transfer)
    with pytest.raises(PictureError, match="HLG or PQ"):
        read_image(tmp_path / "hdr.heic")


def write_rotated_photo(path, record_size):
    """Write ``REFERENCE`` as a camera held upright stores it."""
    stored, exif = REFERENCE.transpose(Image.Transpose.ROTATE_90), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    if record_size:
        tags = exif.get_ifd(ExifTags.IFD.Exif)
        tags[ExifTags.Base.ExifImageWidth], tags[ExifTags.Base.ExifImageHeight] = stored.size
    stored.save(path, "JPEG", exif=exif, quality=95)
    return path


@pytest.mark.parametrize("record_size", [False, True])
def test_exif_rotation_is_applied_once(tmp_path, record_size):
    with Image.open(write_rotated_photo(tmp_path / "photo.jpg", record_size)) as image:
        assert compute_pixel_error(image) < 4
        assert compute_pixel_error(image.rotate(-90, expand=True)) < 4
        assert compute_pixel_error(ImageOps.exif_transpose(image)) < 4


def test_converted_camera_photo_is_rotated(tmp_path):
    with Image.open(write_rotated_photo(tmp_path / "photo.jpg", record_size=True)) as image:
        assert compute_pixel_error(image.convert("RGB")) < 4


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "TIFF"])
def test_closed_pil_image_is_rejected(tmp_path, image_format):
    REFERENCE.save(path := tmp_path / "photo", image_format)
    with Image.open(path) as unloaded:
        pass
    with path.open("rb") as stream:
        without_stream = Image.open(stream)
    (closed := Image.open(path)).close()
    for image in (unloaded, without_stream, closed):
        with pytest.raises(PictureError, match="PIL image or its file is closed"):
            read_image(image)


def test_reading_lazy_pil_image_is_thread_safe(tmp_path):
    expected = np.random.default_rng(0).integers(0, 256, (600, 600, 3), np.uint8)
    Image.fromarray(expected).save(tmp_path / "noise.png")
    for _ in range(5):
        with Image.open(tmp_path / "noise.png") as image, ThreadPoolExecutor(8) as pool:
            for actual in pool.map(read_image, [image] * 8):
                np.testing.assert_array_equal(actual, expected)
