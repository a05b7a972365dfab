"""An audit's label files, as spreadsheets and annotation tools export them, and their uploads."""

import ntpath
import os
import shutil
import zipfile
from unittest.mock import Mock

import numpy as np
import pytest
from helpers import ASSETS, STREET
from PIL import Image

import softbio
from softbio import DataError
from softbio.audit.labels import read_labels
from softbio.data import custom
from softbio.data.sheet import read_sheet
from softbio.ui.audit import uploads

BOXES = np.array([[101, 288, 142, 396], [684, 217, 732, 307], [279, 205, 311, 295]])
XYWH = np.hstack([BOXES[:, :2], BOXES[:, 2:] - BOXES[:, :2]])
CXCYWH = np.hstack([(BOXES[:, :2] + BOXES[:, 2:]) / 2, XYWH[:, 2:]])
IMAGE_SIZE = (768, 576) * 2


@pytest.fixture(scope="module")
def model():
    return softbio.load("peta-resnet18")


@pytest.fixture
def read_text(tmp_path, model):
    for path in (STREET, *(ASSETS / "audit").glob("0[123].jpg")):
        shutil.copy(path, tmp_path)

    def read_label_text(text, encoding="utf-8", name="labels.csv"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_labels(tmp_path / name, [model])

    return read_label_text


def format_boxes(header, boxes, template="{},{},{},{}"):
    rows = (f"street.jpg,{template.format(*box)},no" for box in np.asarray(boxes).tolist())
    return "\n".join([f"file,{header},jeans", *rows])


@pytest.mark.parametrize(
    "note",
    [
        "blurred, dark, far away",
        "[1, 2, 3, 4]",
        "blurred\ndark, far, small",
        "like\n01.jpg, darker",
    ],
)
@pytest.mark.parametrize("extension", [".jpg", ""])
def test_quoted_cell_in_last_row_is_accepted(read_text, note, extension):
    text = f'file,jeans,notes\n01{extension},no,clear\n02{extension},yes,"{note}"\n'
    assert read_text(text).dataset.labels[:, 0].tolist() == [False, True]


@pytest.mark.parametrize(
    ("name", "encoding", "separator"),
    [("excel-windows.csv", "cp1252", ";"), ("excel-unicode.txt", "utf-16", "\t")],
)
def test_excel_export_is_read(read_text, name, encoding, separator):
    text = "file;jeans;place\r\n01.jpg;no;Café\r\n02.jpg;yes;Straße\r\n03.jpg;?;Café\r\n"
    labels = read_text(text.replace(";", separator), encoding, name)
    assert (labels.files, labels.metadata["place"]) == (["01.jpg", "02.jpg"], ["Café", "Straße"])


@pytest.mark.parametrize(
    "text",
    [
        format_boxes("xtl,ytl,xbr,ybr", BOXES),
        format_boxes("bb_left,bb_top,bb_width,bb_height", np.add(XYWH, (1, 1, 0, 0))),
        format_boxes("x_center,y_center,width,height", CXCYWH / IMAGE_SIZE),
        format_boxes("cx,cy,w,h", CXCYWH),
        format_boxes("XMin,YMin,XMax,YMax", BOXES / IMAGE_SIZE),
        format_boxes("bbox", XYWH, '"[{}, {}, {}, {}]"'),
        format_boxes("x_percent,y,width,height", 100 * XYWH / IMAGE_SIZE),
        format_boxes("x,y,width,height", 100 * XYWH / IMAGE_SIZE, "{}%,{}%,{}%,{}%"),
    ],
    ids=["cvat", "mot", "yolo", "centre", "open-images", "coco", "percent-name", "percent-cell"],
)
def test_box_formats_give_same_corners(read_text, text):
    labels = read_text(text)
    np.testing.assert_allclose(labels.boxes, BOXES)
    assert labels.unmatched == []


def test_fractional_box_uses_upright_image_size(read_text, tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    Image.open(STREET).rotate(90, expand=True).save(tmp_path / "street.jpg", exif=exif)
    np.testing.assert_allclose(
        read_text(format_boxes("x0,y0,x1,y1", BOXES / IMAGE_SIZE)).boxes, BOXES
    )


@pytest.mark.parametrize("decimals", [0, 1])
def test_undeclared_percentages_are_rejected(read_text, decimals):
    text = format_boxes("x,y,width,height", (100 * XYWH / IMAGE_SIZE).round(decimals))
    with pytest.raises(DataError, match=r"look like percentages.*'x_percent' or 'x_px'"):
        read_text(text)
    assert read_text(text.replace("x,", "x_px,")).boxes.max() < 100


def test_box_mostly_outside_image_is_not_scored(read_text):
    outside_box = [765, 200, 806, 300]
    labels = read_text(format_boxes("x0,y0,x1,y1", [BOXES[0], outside_box, [-10, 200, 30, 300]]))
    assert labels.row_numbers == [2, 4]
    assert "row 3, which has 3 x 100 pixels inside a 768 x 576 image" in " ".join(labels.notes)
    with pytest.raises(DataError, match=r"Every box .* outside"):
        read_text(format_boxes("x0,y0,x1,y1", [outside_box]))


def test_unknown_box_columns_do_not_merge_people(read_text):
    with pytest.raises(DataError, match=r"other values in a, b, c, d\. If they are a box"):
        read_text(format_boxes("a,b,c,d", BOXES))
    assert read_text("file,id,jeans\n01.jpg,1,no\n01.jpg,2,no").row_numbers == [2]


def test_images_may_be_on_another_drive(read_text, monkeypatch):
    monkeypatch.setattr(os.path, "relpath", lambda *_: ntpath.relpath("C:/a.jpg", "D:/labels"))
    assert len(read_text("file,jeans\n01.jpg,no\n02.jpg,yes").files) == 2


def test_find_images_is_linear_when_names_repeat(tmp_path, monkeypatch):
    directory_count = 100
    for index in range(directory_count):
        (directory := tmp_path / "images" / str(index)).mkdir(parents=True)
        (directory / "a.jpg").touch()
    rows = [f"{index}/a.jpg,1" for index in range(directory_count + 1)]
    (tmp_path / "labels.csv").write_text("\n".join(["file,hat", *rows]))
    monkeypatch.setattr(custom, "_to_path_key", to_path_key := Mock(wraps=custom._to_path_key))
    *paths, missing_path = custom.find_images(read_sheet(tmp_path / "labels.csv"))
    assert [path.parent.name for path in paths] == list(map(str, range(directory_count)))
    assert missing_path is None
    assert to_path_key.call_count < 10 * directory_count


@pytest.mark.parametrize(
    ("archived", "loose", "expected"),
    [
        (["cam1/a.jpg", "cam2/b.jpg"], [], {"cam2/a.jpg": None, "cam2/b.jpg": "cam2/b.jpg"}),
        (["a.jpg", "cam2/b.jpg"], [], {"cam2/a.jpg": None, "cam2/b.jpg": "cam2/b.jpg"}),
        (["masks/a.jpg", "masks/b.jpg", "b.jpg"], [], {"a.jpg": None, "b.jpg": "b.jpg"}),
        (["cam1/a.jpg", "cam2/a.jpg"], [], {"/data/cam2/a.jpg": "cam2/a.jpg"}),
        ([], ["a.jpg", "b.jpg"], {"cam1/a.jpg": "a.jpg", "C:\\cam2\\b.jpg": "b.jpg"}),
        ([], ["a.jpg"], {"../../../a.jpg": "a.jpg", str(STREET): None}),
    ],
)
def test_upload_is_never_replaced_by_namesake(tmp_path, archived, loose, expected):
    with zipfile.ZipFile(tmp_path / "upload.zip", "w") as archive:
        archive.writestr("labels.csv", "\n".join(["file,hat", *(f"{name},1" for name in expected)]))
        for name in archived:
            archive.writestr(name, name)
    for name in loose:
        (tmp_path / name).write_text(name)
    upload_root = uploads.collect_uploads(sorted(tmp_path.iterdir()), tmp_path)
    labels_path = uploads.find_label_file(upload_root)
    paths = custom.find_uploads(read_sheet(labels_path), upload_root, str)
    assert [path and path.read_text() for path in paths] == list(expected.values())
    assert all(path.is_relative_to(upload_root) for path in paths if path)


@pytest.mark.parametrize(
    "names",
    [
        ["labels.xlsx", "~$labels.xlsx"],
        ["labels.xlsx", "~labels.xlsx"],
        ["labels.csv", "readme.txt"],
        ["excel-unicode.txt", "a.jpg"],
    ],
)
def test_label_file_is_selected_among_uploads(tmp_path, names):
    paths = [tmp_path / name for name in (*names, "b.jpg")]
    for path in paths:
        path.touch()
    assert uploads.find_label_file(uploads.collect_uploads(paths, tmp_path)).name == names[0]
