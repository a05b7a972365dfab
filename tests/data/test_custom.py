"""A user's CSV file, in the dialects that spreadsheets export."""

import numpy as np
import pytest
from helpers import PORTRAIT, write_toy_manifest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook
from PIL import Image

from softbio import DataError
from softbio.attributes import Part, Zone
from softbio.data import read_dataset
from softbio.data.framing import add_face_frame
from softbio.data.splits import assign_person_ids, split_people
from softbio.evaluation.calibration import fit_calibration
from softbio.evaluation.metrics import score_attributes
from softbio.training.recipe_file import read_recipe

ROWS = [f"p{k}.png,{k % 2},{int(k < 3)}" for k in range(10)]
VALID_CSV = "\n".join(["file,hat,bag", *ROWS, ""])


def save_distinct_copy(image, path, index):
    image.putpixel((0, 0), (index, 0, 0))
    image.save(path)


@pytest.fixture
def read_csv(tmp_path):
    (tmp_path / "photos").mkdir()
    for k in range(10):
        Image.new("RGB", (20, 40), (k, 0, 0)).save(tmp_path / "photos" / f"p{k}.png")

    def read_text(text, encoding="utf-8", **options):
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        return read_dataset(tmp_path / "labels.csv", **options)

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        VALID_CSV.replace(",0", ",-1"),
        VALID_CSV.replace(",0", ",No").replace(",1", ",YES"),
        VALID_CSV.replace(",0", ",FALSE").replace(",1", ", true "),
        VALID_CSV.replace(",0", ",0.0").replace(",1", ',"1"'),
        "\ufeff" + VALID_CSV.replace(",", ";").replace("\n", "\r\n"),
        "sep=;\n" + VALID_CSV.replace(",", ";").replace(";1", ";1,0"),
        VALID_CSV.replace(",", "\t").replace("\n", "\r"),
        "Labels, by me, 2026\n\n" + VALID_CSV.replace("\n", "\n,,\n\n"),
        VALID_CSV.replace("file", "Foto").replace(".png", ".PNG"),
        VALID_CSV.replace("file", "Image ID").replace(".png", ""),
        VALID_CSV.replace("\np", "\nphotos\\p").replace("\n", ",,\n"),
        "\n".join([",file,hat,bag", *(f"{k},{row}" for k, row in enumerate(ROWS))]),
        "\n".join(["hat,bag,file", *(f"{row[7:]},{row[:6]}" for row in ROWS)]),
        VALID_CSV + ROWS[0],
        VALID_CSV.replace("file", "Foto").replace("p0.png", "p0").replace("p1.png", "p1"),
        VALID_CSV.replace("bag", "bag,Notes").replace(
            "p4.png,0,0", 'p4.png,0,0,"two\nlines, quoted"'
        ),
        "\n".join(["file,hat,bag,Notes", *(f"{row},checked" for row in ROWS)]),
    ],
)
def test_csv_dialects_give_same_dataset(read_csv, text):
    expected, dataset = read_csv(VALID_CSV), read_csv(text)
    assert expected.labels.sum(0).tolist() == [5, 3]
    assert (dataset.attributes, dataset.paths) == (["hat", "bag"], expected.paths)
    assert np.array_equal(dataset.labels, expected.labels)
    assert np.array_equal(dataset.splits, expected.splits)
    assert dataset.label_mask.all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID_CSV.replace("p3.png,1", "p3.png,maybe"), "row 5, column 'hat' has 'maybe'"),
        (
            "Title\n\n" + VALID_CSV.replace("p3.png,1,0", "p3.png,1,2"),
            "row 7, column 'bag' has '2'",
        ),
        (VALID_CSV.replace("p3.png,1", "p3.png,-1"), "row 5, column 'hat' has -1 where"),
        (VALID_CSV.replace("p3.png", ""), "row 5, column 'file' is empty"),
        (VALID_CSV.replace("p3.png,1,0", "p3.png,1,0,1"), "row 5, column 4"),
        (VALID_CSV.replace("bag", "Hat"), "'hat' twice"),
        (VALID_CSV + "p0.png,1,1", "row 12, .* of row 2"),
        (VALID_CSV.replace("p3", "q3"), "1 of the 10 .*'q3.png' in row 5.*--allow-missing"),
        ("\n".join(ROWS), "no header"),
        ("", "no header"),
        (
            VALID_CSV.replace("bag", "bag,notes").replace("p5.png,1,0", 'p5.png,1,0,"blurry'),
            "row 7, opens a quote",
        ),
        (
            VALID_CSV.replace("bag", "bag,notes").replace(",1,0\n", ',1,0,"\n', 2),
            "row 5, opens a quote",
        ),
        ('file,notes,hat\np0.png,,1\np1.png,"blurry,0\n', "row 3, opens a quote"),
        ("file,age,male\np0.png,30,1\np1.png,9,0\np2.png,9,-1", "row 4, column 'male' has -1"),
        ("file,hat\np0.png,1\np1.png,0", "2 people"),
        ("file,hat,subject,split\np0.png,1,a,train\np1.png,0,A,test", "row 3, .* one split"),
        ("file,age,gender\np0.png,30,1", "row 2, column 'gender'.*name the column 'male'"),
        ("file,age,gender\np0.png,300,m", "row 2, column 'age'"),
        ("file,age,gender,distance\np0.png,30,m,", "row 2, column 'distance' is empty"),
        ("file,age,gender,who\np0.png,30,m,a\np1.png,9,f,b", "does not identify"),
        ("file,age\np0.png,30", "no column 'gender'"),
        ("file,xtl,ytl,xbr,ybr,hat\np0.png,1,1,9,9,1", "training takes whole images"),
    ],
)
def test_invalid_csv_raises_data_error(read_csv, text, message):
    with pytest.raises(DataError, match=message):
        read_csv(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["Mütze", "à", "señor", "größe \u2013 €"])
def test_excel_encodings_are_decoded(read_csv, encoding, name):
    assert read_csv(VALID_CSV.replace("hat", name), encoding).attributes == [name, "bag"]


def test_binary_file_is_rejected(read_csv):
    with pytest.raises(DataError, match="Save it as UTF-8"):
        read_csv(PORTRAIT.read_bytes().decode("latin-1"), "latin-1")


@pytest.mark.parametrize("name", ["white_face_mask", "top_is_black", "hairIsBrown"])
def test_item_colour_is_not_race(read_csv, name):
    assert read_csv(VALID_CSV.replace("bag", name)).attributes == ["hat", name]


def test_allow_missing_and_ignore_skip_rows_and_columns(read_csv, capsys):
    dataset = read_csv(VALID_CSV.replace("p3", "q3"), allow_missing=True, ignore=["BAG"])
    assert (len(dataset), dataset.attributes) == (9, ["hat"])
    assert "1 of the 10" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["Ethnicity", "race_2", "Race / origin"])
def test_race_column_is_excluded_from_attributes(read_csv, name):
    dataset = read_csv(VALID_CSV.replace("bag", name).replace("hat", "bracelet"))
    assert (dataset.attributes, list(dataset.groups)) == (["bracelet"], [name])


@pytest.mark.parametrize("cell", ["", "?", "n/a", "#N/A", "NA", "NaN"])
def test_missing_value_is_masked(read_csv, cell):
    dataset = read_csv(
        VALID_CSV.replace("p3.png,1,0", f"p3.png,{cell},0").replace("p5.png,1,0", "p5.png,1")
    )
    assert np.argwhere(~dataset.label_mask).tolist() == [[3, 0], [5, 1]]


@given(st.integers(0, 1000))
def test_masked_labels_do_not_affect_metrics(seed):
    rng = np.random.default_rng(seed)
    labels, label_mask = rng.random((2, 60, 3)) < [[[0.4]], [[0.7]]]
    logits = rng.normal(labels * 2.0 - 1)
    scores = []
    for targets, input_logits in (
        (labels, logits),
        (labels ^ ~label_mask, np.where(label_mask, logits, 9)),
    ):
        calibration = fit_calibration(input_logits, targets, "validation", label_mask=label_mask)
        probabilities = calibration.to_probabilities(input_logits)
        scores.append(
            score_attributes(
                [*"abc"], targets, probabilities, calibration.thresholds["f1"], {}, label_mask
            )
        )
    assert scores[0] == scores[1]


@given(st.lists(st.integers(0, 60), min_size=30), st.integers(2, 5))
def test_folds_are_disjoint_and_exhaustive(names, fold_count):
    people = assign_person_ids([*range(5), *names])
    test_counts = np.zeros(len(people))
    for fold in range(fold_count):
        splits = split_people(people, fold, fold_count)
        assert len(set(zip(people, splits, strict=True))) == len(set(people))
        assert set(splits) == {"train", "validation", "test"}
        test_counts += splits == "test"
    assert (test_counts == 1).all()


def test_manifest_accepts_semicolons_and_decimal_commas(tmp_path):
    path = write_toy_manifest(tmp_path, 10)
    expected = read_dataset(path)
    text = path.read_text().replace(",", ";").replace(";3;", ";3,0 m;").replace("female", "F")
    path.write_text(text.replace("distance", "Distance (m)").replace("age", "Age"))
    dataset = read_dataset(path)
    assert set(dataset.metres) == {3, 5, 9}
    for column in ("ages", "metres", "labels", "splits"):
        assert np.array_equal(getattr(dataset, column), getattr(expected, column))
    assert dataset.get_unseen_mask("test").all()


def test_add_face_frame_detects_crops_and_rejects_uncropped_manifest(read_csv, tmp_path):
    assert add_face_frame(read_csv(VALID_CSV)).face_frame is None
    paths = sorted((tmp_path / "photos").iterdir())
    for index, path in enumerate(paths):
        save_distinct_copy(Image.open(PORTRAIT).crop((150, 40, 300, 200)), path, index)
    dataset = add_face_frame(read_csv(VALID_CSV))
    assert dataset.kind == "own-faces"
    assert dataset.face_frame.landmarks[0] == pytest.approx((68, 76), abs=6)
    for index, path in enumerate(paths):
        save_distinct_copy(Image.open(PORTRAIT), path, index)
    with pytest.raises(DataError, match="Crop each"):
        add_face_frame(
            read_csv("file,age,gender\n" + "".join(f"p{k}.png,30,f\n" for k in range(10)))
        )


@pytest.mark.parametrize(
    "name",
    [
        "perceivedRace",
        "RaceID",
        "biracial",
        "Asian",
        "is_caucasian",
        "skin_tone",
        "ancestry",
        "is_black",
        "driver_is_white",
        "face_is_brown",
        "white_face",
        "black_man_face_mask",
    ],
)
def test_race_synonyms_are_excluded_and_logged(read_csv, name, capsys):
    dataset = read_csv(VALID_CSV.replace("bag", name).replace("hat", "race_bib"))
    assert dataset.attributes == ["race_bib"]
    assert repr(name) in capsys.readouterr().err


def test_soft_labels_are_targets_but_not_scored(read_csv):
    """Partial corrections are a biased sample. Only a fully labelled split is scored."""
    splits = ["train"] * 6 + ["validation"] * 2 + ["test"] * 2
    hats = ["0.9", "0,25", "1", "0", "", "0.5", "0.8", "0", "1", "0"]
    rows = [
        f"p{k}.png;{hat};{split}" for k, (hat, split) in enumerate(zip(hats, splits, strict=True))
    ]
    dataset = read_csv("\n".join(["file;hat;split", *rows]))
    np.testing.assert_allclose(dataset.targets[:, 0], [0.9, 0.25, 1, 0, np.nan, 0.5, 0.8, 0, 1, 0])
    assert dataset.label_mask[:, 0].tolist() == [False] * 8 + [True] * 2


def test_csv_and_recipe_define_attribute_specs(read_csv):
    spec_rows = "#label,Hard hat,\n#Parts,,Legs + torso\n#zone,0 0.3,\n#judgement,no,YES\n"
    dataset = read_csv(VALID_CSV.replace("bag\n", f"bag\n{spec_rows}"))
    assert np.array_equal(dataset.labels, read_csv(VALID_CSV).labels)
    specs = read_recipe("own-bodies", ["attributes.bag.label=Satchel"]).resolve_specs(dataset)
    hat, bag = specs.values()
    assert (hat.label, hat.required_part, hat.zone) == ("Hard hat", Part.HEAD, Zone(0, 0.3))
    assert (bag.label, bag.parts, bag.judgement) == ("Satchel", (Part.TORSO, Part.LEGS), True)
    with pytest.raises(DataError, match=r"row 2, column 'bag' has 'elbow'.*not a part"):
        read_csv(VALID_CSV.replace("bag\n", "bag\n#parts,head,elbow\n"))


@pytest.mark.parametrize("mask_name", ["masks/p0.png", "masks/p0.jpg"])
def test_mask_is_not_substituted_for_missing_image(read_csv, tmp_path, mask_name):
    (tmp_path / "masks").mkdir()
    for image_path in (tmp_path / "photos").iterdir():
        image_path.rename(tmp_path / image_path.name)
        Image.new("L", (20, 40)).save(tmp_path / mask_name.replace("p0", image_path.stem))
    (tmp_path / "p0.png").unlink()
    with pytest.raises(DataError, match=r"1 of the 10 .*'p0.png'"):
        read_csv(VALID_CSV)


def test_workbook_matches_csv(read_csv, tmp_path):
    expected, workbook = read_csv(VALID_CSV), Workbook()
    workbook.active.append(["Read me first"])
    sheet = workbook.create_sheet("Labels")
    for row in [["My labels"], [], ["file", "hat", "bag"]]:
        sheet.append(row)
    for name, hat, bag in (row.split(",") for row in ROWS):
        sheet.append([name, int(hat), bag == "1"])
    workbook.save(tmp_path / "labels.xlsx")
    dataset = read_dataset(tmp_path / "labels.xlsx")
    assert dataset.compute_fingerprint() == expected.compute_fingerprint()
    workbook.copy_worksheet(sheet)
    workbook.save(tmp_path / "labels.xlsx")
    with pytest.raises(DataError, match="sheets 'Labels' and"):
        read_dataset(tmp_path / "labels.xlsx")
