import csv
import random
import unicodedata

import numpy as np
import openpyxl
import pytest
from PIL import Image
from support import slides

from bach_jax.cohorts.cohort import read_cohort
from bach_jax.cohorts.patients import get_global_patient_key, merge_groups
from bach_jax.core.errors import InputError
from bach_jax.datasets.dataset import Dataset
from bach_jax.datasets.duplicates import find_duplicates
from bach_jax.images.crops import CropGeometry
from bach_jax.io.table import read_table

CROPS = CropGeometry((8,), 8, "random", 8, 8, 0.3)
COLUMN_NAMES = ("path", "label", "patient", "mpp")


def read_values(path):
    return [(row.path, row.label, row.patient, row.mpp) for row in read_table(path).rows]


def write_images(root, names, seed=0):
    rng = np.random.default_rng(seed)
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (12, 16, 3), np.uint8)).save(root / name)


def write_csv(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    return tmp_path / "t.csv"


def test_classes_come_from_directories(tmp_path):
    write_images(
        tmp_path / "wrap",
        ["b/10.png", "b/2.PNG", "a é/case/1.png", "c/1.jpg", ".hidden/1.png", "c/._1.jpg"],
    )
    cohort = read_cohort(tmp_path)
    assert cohort.classes == ("a é", "b", "c")
    assert [sample.file for sample in cohort.samples] == [
        "a é/case/1.png",
        "b/2.PNG",
        "b/10.png",
        "c/1.jpg",
    ]
    assert (cohort.kind, cohort.compute_median_mpp()) == ("other", None)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "contains no images"),
        (["a/1.png", "2.png"], "in no class directory"),
        (["train/a/1.png", "test/a/1.png"], "already split"),
    ],
)
def test_invalid_directory_layout_is_rejected(tmp_path, names, message):
    write_images(tmp_path, names)
    with pytest.raises(InputError, match=message):
        read_cohort(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "path,label,patient,mpp\na/1.png,x,007,0.5\n",
        "\ufeffFile;Class;Patient ID;µm/px\r\na\\1.png;x;007;0,5\r\n;;;\r\n",
        "My cohort\n\nmpp\tnotes\tpatient\tLABEL\tpath\n0.5\t\t007\t x \ta/1.png",
        'path, label, patient, mpp,\n"a/1.png", "x", 007, "0,5",\n',
    ],
)
def test_table_dialects_give_the_same_row(tmp_path, text):
    assert read_values(write_csv(tmp_path, text)) == [("a/1.png", "x", "007", 0.5)]


def test_arbitrary_text_round_trips_through_csv(tmp_path):
    rng = random.Random(0)

    def generate_text():
        return "a" + "".join(rng.choices('ab,;\t"é \n=', k=rng.randrange(6))) + "z"

    for separator in ",;\t" * 10:
        rows = [
            (generate_text(), generate_text(), generate_text(), rng.random() + 0.1)
            for _ in range(5)
        ]
        with (tmp_path / "t.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=separator).writerows([COLUMN_NAMES, *rows])
        assert read_values(tmp_path / "t.csv") == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("one,x\n", "no header row"),
        ("1.png,x,7\n", "Give each column a name"),
        ("path,label\n1.png,\n", "no label in any row"),
        ("path,label,mpp\n1.png,x,0,5\n", "more cells than the header"),
        ("path,label,mpp\n1.png,x,-1\n", "not a µm/px"),
        ("path,grade,age\n1.png,x,4\n", "Set data.target .* grade, age"),
        ("path,file,label\n1.png,2.png,x\n", "could be the path"),
        ("path,label,patient\n1.png,x,007\n2.png,x,7\n", "'007' and '7'"),
        ("path,label,patient\n1.png,x,b-0\n2.png,x,b_0\n", "'b-0' and 'b_0'"),
        ("path,label,patient\n1.png,x,P_1\n2.png,x,P1\n", "'P_1' and 'P1'"),
        ("path,label\n1.png,#N/A\n", "no label in any row.*#N/A"),
        ("path,label\n1.png,x\n1.png,x\n./1.png,y\n", "(?s)contradict.*labels 'x' and 'y'"),
        ("path,label,patient\n1.png,x,a\n1.png,x,b\n", "(?s)contradict.*patients 'a' and 'b'"),
        ("path,label,mpp\n1.png,x,1\n1.png,x,2\n", "(?s)contradict.*µm/px 1.0 and 2.0"),
        ("path,label\né.png,x\n".encode("cp1252"), "CSV UTF-8"),
    ],
)
def test_ambiguous_table_is_rejected_with_its_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_cohort(write_csv(tmp_path, text))


def test_spellings_of_a_class_merge_but_signs_do_not(tmp_path):
    text = "path,label\n1.png,In Situ\n2.png,insitu\n3.png,HER2+\n4.png,HER2-\n"
    assert read_cohort(write_csv(tmp_path, text)).classes == ("HER2+", "HER2-", "In Situ")


def test_numeric_labels_merge_and_id_separators_are_preserved(tmp_path):
    text = "path,label,patient\n1.png,0,1-11\n2.png,0.0,11-1\n3.png,1,111\n4.png,1.0,a"
    assert read_cohort(write_csv(tmp_path, text)).classes == ("0", "1")


def test_repeated_rows_count_once(tmp_path, caplog):
    text = "path,label\n" + "1.png,x\n" * 5 + "2.png,y\n"
    assert [sample.file for sample in read_cohort(write_csv(tmp_path, text)).samples] == [
        "1.png",
        "2.png",
    ]
    assert "4 rows" in caplog.text


def test_scale_columns_are_read_or_reported(tmp_path, caplog):
    text = "path,label,mpp_x,mpp_y,image_type\n1.png,x,0.25,0.25,a\n2.png,y,0.5,0.5,b\n"
    assert [sample.mpp for sample in read_cohort(write_csv(tmp_path, text)).samples] == [0.25, 0.5]
    read_cohort(write_csv(tmp_path, "path,label,magnification\n1.png,x,40\n2.png,y,40\n"))
    assert not caplog.text
    read_cohort(write_csv(tmp_path, "path,label,magnification\n1.png,x,10\n2.png,y,40\n"))
    assert "The column magnification varies" in caplog.text


def test_data_mpp_applies_to_images_without_a_scale(tmp_path):
    path = write_csv(tmp_path, "path,label,mpp\n1.png,x,0.25\n2.png,x,\n3.png,x,\n")
    with pytest.raises(InputError, match=r"2\.png does not exist"):
        Dataset(read_cohort(path), CROPS)
    write_images(tmp_path, ["1.png", "2.png", "3.png"])
    with pytest.raises(InputError, match=r"not for 2\.png. Set data\.mpp"):
        read_cohort(path).compute_median_mpp()
    cohort = read_cohort(path, mpp=0.5)
    assert [x.image.downsample_factor for x in Dataset(cohort, CROPS).images] == [2, 1, 1]


def test_missing_images_and_conflicting_duplicates_are_rejected(tmp_path):
    cohort = read_cohort(write_csv(tmp_path, "path,label\n1.png,x\n2.tif,y\n"))
    with pytest.raises(InputError, match=r"2 of the images .* do not exist"):
        find_duplicates(Dataset(cohort, CROPS))
    for name in ("1.png", "2.tif"):
        Image.fromarray(slides.draw_tissue("nests_smooth")).save(tmp_path / name)
    with pytest.raises(InputError, match=r"1\.png and 2\.tif"):
        find_duplicates(Dataset(cohort, CROPS))


def test_bach_patient_ids_are_prefixed_in_a_mixed_cohort(tmp_path):
    text = "path,label,patient\nb032.tif,Benign,\nb033.tif,Benign,\nmine.png,Benign,11\n"
    first, second, other = read_cohort(write_csv(tmp_path, text)).samples
    assert (first.patient, second.patient, other.patient) == ("BACH-11", "BACH-11", "11")
    assert (
        get_global_patient_key("b034.tif", "11")
        == get_global_patient_key(first.file, first.patient)
        != get_global_patient_key("mine.png", "11")
    )


def test_bach_ground_truth_table_needs_no_header_or_directories(tmp_path):
    write_images(tmp_path, ["Normal/n001.tif", "InSitu/is001.tif"])
    cohort = read_cohort(write_csv(tmp_path, "n001.tif,Normal\r\nis001.tif,InSitu\r\n"))
    assert (cohort.kind, cohort.classes) == ("bach", ("Normal", "InSitu"))
    assert all(sample.source.path.is_file() for sample in cohort.samples)


@pytest.mark.parametrize(
    "written",
    [
        "A É/One.png",
        "a é\\ONE.PNG",
        ".\\A É\\One.png",
        "C:\\Users\\me\\data\\A É\\One.png",
        "/mnt/old/A É/One.png",
    ],
)
def test_paths_from_other_machines_are_found(tmp_path, written):
    name = unicodedata.normalize("NFD", "A É/One.png")  # as macOS stores it
    write_images(tmp_path, [name])
    (sample,) = read_cohort(write_csv(tmp_path, f"path,label\n{written},x\n")).samples
    assert sample.source.path == tmp_path / name


def test_workbook_cells_are_read_as_displayed(tmp_path):
    book = openpyxl.Workbook()
    for row in (
        ["My cohort"],
        [],
        ["File", "Class", "Patient", "MPP"],
        ["1.png", 1, 7, 0.5],
        [None] * 4,
        ["2.png", "x", "008", "0,25"],
    ):
        book.active.append(row)
    book.active["C4"].number_format = "000"
    book.create_sheet("Notes").append(["Nothing here"])
    book.save(tmp_path / "t.xlsx")
    assert read_values(tmp_path / "t.xlsx") == [
        ("1.png", "1", "007", 0.5),
        ("2.png", "x", "008", 0.25),
    ]
    (tmp_path / "t.xlsx").write_bytes((tmp_path / "t.xlsx").read_bytes()[:999])
    with pytest.raises(InputError, match="is damaged"):
        read_table(tmp_path / "t.xlsx")


def test_reencoded_duplicate_is_grouped_unless_its_label_differs(tmp_path):
    (tmp_path / "a").mkdir()
    for seed in range(3):
        Image.fromarray(slides.draw_tissue("nests_smooth", seed)).save(tmp_path / f"a/{seed}.png")
    Image.open(tmp_path / "a/1.png").resize((400, 300)).save(tmp_path / "a/3.jpg", quality=80)
    pairs = find_duplicates(Dataset(read_cohort(tmp_path), CROPS))
    assert merge_groups(list("wxyz"), pairs) == list("wxyx")
    (tmp_path / "b").mkdir()
    (tmp_path / "a/3.jpg").rename(tmp_path / "b/3.jpg")
    with pytest.raises(InputError, match=r"a/1\.png and b/3\.jpg"):
        find_duplicates(Dataset(read_cohort(tmp_path), CROPS))
