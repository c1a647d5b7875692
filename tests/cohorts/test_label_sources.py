"""Precedence among a table's columns, `data.target`, a run's patterns and annotations."""

import pytest
from support import generated_images, slides
from support.cohort_files import CLASSES, train_mil, write_feature_file, write_table

import bach_jax
from bach_jax import InputError
from bach_jax.cohorts.cohort import read_cohort
from bach_jax.cohorts.labels import LabelMapping

PATTERNS = {"patient": "([^/]+)/[^/]+$", "target": "^([^/]+)/"}


def write_slide(path, annotation_labels):
    slides.write_svs(path, generated_images.draw_image(0, 64, 64))
    box = slides.get_corners(8, 8, 40, 40)
    slides.write_asap(path, [(label, box, []) for label in annotation_labels])


def write_annotated_cohort(directory, annotation_labels, targets=("positive", "negative")):
    rows = [(f"{target or 'unknown'}/s{i}.svs", target) for i, target in enumerate(targets)]
    for name, _ in rows:
        write_slide(directory / name, annotation_labels)
    return write_table(directory / "t.csv", [("slide", "er_status"), *rows])


def test_evaluate_prefers_a_tables_columns_to_the_runs_patterns(tmp_path, without_page):
    rows = []
    for i in range(8):
        write_feature_file(tmp_path / f"old/{CLASSES[i % 2]}/Kx-{71000 + i}/s{i}.h5", i)
        name = f"{CLASSES[i % 2]}/block{i}/t{i}.h5"
        write_feature_file(tmp_path / "new" / name, 100 + i)
        rows.append((name, CLASSES[i // 4], f"'Kx\N{EN DASH}{71000 + i}"))
    table = write_table(tmp_path / "new/t.csv", [("path", "label", "patient"), *rows])
    overrides = {f"data__{name}": pattern for name, pattern in PATTERNS.items()}
    run = train_mil(tmp_path / "old", tmp_path / "run", split__scheme="all", **overrides)

    predictions = bach_jax.evaluate(run.path, table, tmp_path / "out").predictions
    assert predictions.seen.all()
    assert dict(zip(predictions.file, predictions.label, strict=True)) == {
        name: label for name, label, _ in rows
    }


@pytest.mark.parametrize(
    ("header", "inherited", "expected"),
    [
        (("path", "label", "case_id"), ("patient", "target"), ("y", "K1")),
        (("path", "label", "case_id"), (), ("x", "block1")),
        (("path", "label", "notes"), ("patient", "target"), ("y", "block1")),
        (("path", "notes", "patient"), ("patient", "target"), ("x", "K1")),
    ],
)
def test_inherited_pattern_replaces_only_an_absent_column(tmp_path, header, inherited, expected):
    table = write_table(tmp_path / "t.csv", [header, ("x/block1/a.png", "y", "K1")])
    (sample,) = read_cohort(table, **PATTERNS, inherited=inherited).samples
    assert (sample.label, sample.patient) == expected


def test_inherited_column_name_is_not_used_as_a_pattern(tmp_path, caplog):
    generated_images.write_images(tmp_path, ["x/case1/a.png", "x/case2/a.png"])
    samples = read_cohort(tmp_path, patient="case", inherited=["patient"]).samples
    assert [sample.patient for sample in samples] == ["case1", "case2"]
    assert "does not fit this cohort" in caplog.text


@pytest.mark.parametrize("use_table", [False, True])
@pytest.mark.parametrize("annotation_labels", [["Tumor"], ["Invasive", "Benign"], ["positive"]])
def test_annotations_never_override_the_target(tmp_path, annotation_labels, use_table):
    table = write_annotated_cohort(tmp_path, annotation_labels)
    root, target = (table, "er_status") if use_table else (tmp_path, PATTERNS["target"])
    cohort = read_cohort(root, target=target, uses_bags=True)
    assert cohort.classes == ("negative", "positive")
    assert all(sample.is_whole_slide for sample in cohort.samples)

    with pytest.raises(InputError, match=r"data\.target=.* Set data\.labels") as error:
        read_cohort(root, target=target)
    renames = str(error.value).split("'")[1]
    cohort = read_cohort(root, target=target, label_mapping=LabelMapping(renames))
    assert cohort.classes == ("negative", "positive")
    assert not any(sample.is_whole_slide for sample in cohort.samples)


def test_annotations_in_the_targets_classes_are_used(tmp_path):
    table = write_annotated_cohort(tmp_path, ["Positive", "Negative"], ("positive", "negative", ""))
    assert len(read_cohort(table, target="er_status").samples) == 6


@pytest.mark.parametrize("renames", [None, "Tumor=*"])
def test_annotated_slide_without_a_target_value_is_excluded(tmp_path, renames, caplog):
    table = write_annotated_cohort(tmp_path, ["Tumor"], ("positive", "negative", ""))
    mapping = LabelMapping(renames)
    cohort = read_cohort(table, target="er_status", label_mapping=mapping, uses_bags=not renames)
    assert len(cohort.samples) == 2
    assert "Left out 1 of the 3 rows" in caplog.text


def test_missing_slide_is_reported_in_a_table_without_labels(tmp_path):
    write_slide(tmp_path / "a.svs", ["Tumor"])
    rows = [("path", "patient"), ("a.svs", "K1"), ("absent.svs", "K2")]
    with pytest.raises(InputError, match=r"absent\.svs does not exist"):
        read_cohort(write_table(tmp_path / "t.csv", rows))


def test_feature_files_take_their_rows_label_and_not_annotations(tmp_path, caplog):
    header = ("slide_id", "label", "annotations")
    write_feature_file(tmp_path / "s1.h5", 0)
    table = write_table(tmp_path / "t.csv", [header, ("s1", "tumor", "s1.xml")])
    assert read_cohort(table, uses_bags=True).classes == ("tumor",)
    assert "annotations apply only to slides" in caplog.text
    write_table(table, [header, ("s1", "", "s1.xml")])
    with pytest.raises(InputError, match="no label for 1 feature files"):
        read_cohort(table, uses_bags=True)
