"""Every row of a table is read, or its line is reported."""

import random

import openpyxl
import pytest
from support import generated_images
from support.cohort_files import CLASSES, write_feature_file, write_table

from bach_jax import InputError
from bach_jax.cohorts.cohort import read_cohort
from bach_jax.io.table import read_table

HEADER = ("case_id", "slide_id", "label")


def make_rows(row_count):
    return [[f"K{100 + i}", f"s{i}", CLASSES[i % 2]] for i in range(row_count)]


def write_text(directory, text):
    (directory / "t.csv").write_text(text, encoding="utf-8")
    return directory / "t.csv"


def write_workbook(path, rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("separator", ",;\t")
def test_stray_quotes_never_drop_rows(tmp_path, separator):
    rng, error_count = random.Random(0), 0
    for _ in range(200):
        rows = [[*row, rng.choice(["", "recut"])] for row in make_rows(8)]
        for row in rng.sample(rows, rng.randint(1, 3)):
            column = rng.randrange(4)
            row[column] = rng.choice(['"{}', '{}"']).format(row[column])
        lines = [separator.join(row) for row in [[*HEADER, "notes"], *rows]]
        path = write_text(tmp_path, "\n".join(lines) + rng.choice(["", "\n"]))
        try:
            assert len(read_table(path).rows) == 8
        except InputError as error:
            line_number = int(str(error).partition(", line ")[2].split()[0])
            assert '"' in lines[line_number - 1]
            error_count += 1
    assert 50 < error_count < 200


@pytest.mark.parametrize("row_count", [3, 20_000])
def test_unclosed_quote_is_reported_in_a_table_of_any_length(tmp_path, row_count):
    lines = [",".join(row) for row in [[*HEADER, "notes"], *make_rows(row_count)]]
    lines[2] += ',"recut'
    with pytest.raises(InputError, match="line 3 has a quote"):
        read_table(write_text(tmp_path, "\n".join(lines)))


def test_quoted_note_may_span_lines(tmp_path):
    notes = ['recut, pale, folded, thin\nsee "block B", or C, or D', "", "5 µm"]
    rows = [[*row, note] for row, note in zip(make_rows(3), notes, strict=True)]
    header = ["case\nid", *HEADER[1:], "notes"]
    table = read_table(write_table(tmp_path / "t.csv", [["Cohort A"], header, *rows]))
    assert [row.extra_cells["notes"] for row in table.rows] == notes
    assert [row.line_number for row in table.rows] == [4, 6, 7]


@pytest.mark.parametrize(
    "summary",
    [["Total", "4", "2"], ["", "TOTAL:", "4"], ["Grand Total", "", "4"], ["n = 4", "", ""]],
)
def test_summary_row_is_skipped_and_reported(tmp_path, summary, caplog):
    table = read_table(write_table(tmp_path / "t.csv", [HEADER, *make_rows(4), summary]))
    assert [row.path for row in table.rows] == ["s0", "s1", "s2", "s3"]
    assert "line 6" in caplog.text


def test_total_may_be_a_label_or_a_file_name(tmp_path):
    text = "label,slide_id\ntotal,1\ntotal,2\npartial,total 3.png\n"
    assert len(read_table(write_text(tmp_path, text)).rows) == 3


def test_wide_workbook_is_read_as_the_same_csv(tmp_path):
    rows = [[*HEADER, *(f"gene{k}" for k in range(300)), "Patient ID", "TP53"]]
    rows += [[*row, *[0] * 300, f"Q{i // 2}", "MUT"] for i, row in enumerate(make_rows(4))]
    actual = read_table(write_workbook(tmp_path / "t.xlsx", rows), target="TP53")
    assert actual.rows == read_table(write_table(tmp_path / "t.csv", rows), target="TP53").rows
    assert actual.column_names == {"path": "slide_id", "label": "TP53", "patient": "Patient ID"}


@pytest.mark.parametrize(
    "marker",
    [
        *("", "NA", "#N/A", "#DIV/0!", ".", "'--", "--", "-", "\N{EM DASH}", "\\N", "(blank)"),
        *("[Not Available]", "[Not Evaluated]", "[Discrepancy]", "not reported", "Unknown"),
    ],
)
def test_rows_with_a_missing_label_are_excluded_and_counted(tmp_path, marker, caplog):
    rows = make_rows(4)
    for _, name, _ in rows:
        write_feature_file(tmp_path / f"features/{name}.h5", 0)
    generated_images.write_images(tmp_path, ["masks/absent1.png", "thumbnails/absent1.png"])
    rows += [["K1", "absent1", marker], ["K2", "absent2.svs", marker]]
    path = write_table(tmp_path / "t.csv", [HEADER, *rows])
    for features in (None, tmp_path / "features"):
        caplog.clear()
        cohort = read_cohort(path, uses_bags=True, features=features)
        assert (len(cohort.samples), cohort.classes) == (4, CLASSES)
        assert "Left out 2 of the 6 rows" in caplog.text
        assert "line 7: absent2.svs" in caplog.text


@pytest.mark.parametrize("labels", [("-", "+"), ("-", "1+", "2+"), ("none", "focal", "diffuse")])
def test_negative_scores_are_classes(tmp_path, labels):
    rows = [(f"{i}.png", label) for i, label in enumerate(labels)]
    assert set(read_cohort(write_table(tmp_path / "t.csv", rows)).classes) == set(labels)


@pytest.mark.parametrize("spelling", ["tumor\u200b", "tumor\x00", "\uff54umor"], ids=ascii)
def test_equivalent_unicode_label_is_not_a_new_class(tmp_path, spelling):
    rows = [("1.png", "tumor"), ("2.png", spelling)]
    assert read_cohort(write_table(tmp_path / "t.csv", rows)).classes == ("tumor",)


@pytest.mark.parametrize("name", ["s{}.h5", "s{}.pt", "s{}", "700{}"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_ids_and_labels_need_no_header(tmp_path, name, delimiter):
    rows = [(name.format(i), str(i % 2)) for i in range(4)]
    table = read_table(write_table(tmp_path / "t.csv", rows, delimiter))
    assert [(row.path, row.label) for row in table.rows] == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("PATIENT,isMSIH\nK1,no\nK2,no\n", "no column of slides.*PATIENT, isMSIH"),
        ("Cohort A\ncase_id;age;label\nK1;50;x\nK2;50;x\n", "no column of slides.*case_id, age"),
        ("h5,patient,label\ns1.h5,K1,x\n", "no column of slides.*h5, patient"),
        ("K1,s1,x\nK2,s2,x\n", "no header row"),
        ("slide_id\ns1\ns2\n", "no header row above two or more columns"),
    ],
)
def test_table_without_a_path_column_gets_a_specific_error(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_table(write_text(tmp_path, text))


def test_sheet_of_notes_is_not_a_second_table(tmp_path):
    path = write_workbook(tmp_path / "t.xlsx", [HEADER, *make_rows(2)])
    book = openpyxl.load_workbook(path)
    notes = book.create_sheet("Notes")
    for row in (["scanner", "checked"], ["stain", "checked"]):
        notes.append(row)
    book.save(path)
    assert [row.path for row in read_table(path).rows] == ["s0", "s1"]


def test_id_written_as_a_float_finds_its_image(tmp_path):
    generated_images.write_images(
        tmp_path, ["images/7001.png", "images/7002.0.png", "images/7002.png"]
    )
    path = write_text(tmp_path, "image_id,label\n7001.0,x\n7002.0,y\n")
    names = [sample.source.path.name for sample in read_cohort(path).samples]
    assert names == ["7001.png", "7002.0.png"]
