"""A table's column of folds or subsets is used, or requires split.predefined."""

import itertools
import json
import re
import shutil

import pytest
from support.cohort_files import CLASSES, train_mil, write_feature_file, write_table

import bach_jax
from bach_jax import InputError
from bach_jax.cohorts.cohort import read_cohort
from bach_jax.cohorts.predefined_splits import (
    check_no_leaks,
    check_no_split_column,
    read_predefined_split,
)

pytestmark = pytest.mark.usefixtures("without_page")

SLIDE_COUNT = 24  # two for each patient
FOLDS = [1 + i // 8 for i in range(SLIDE_COUNT)]
SUBSETS = ["Train"] * 16 + ["val"] * 4 + ["TEST"] * 4


def write_cohort(directory, values, column_name="fold"):
    rows = [(f"K{100 + i // 2}", f"s{i}", CLASSES[i // 2 % 2], v) for i, v in enumerate(values)]
    for i in range(len(rows)):
        write_feature_file(directory / f"s{i}.h5", i)
    return write_table(directory / "t.csv", [("case_id", "slide_id", "label", column_name), *rows])


def read_split(directory, values):
    return read_predefined_split(
        read_cohort(write_cohort(directory, values), uses_bags=True), "Fold"
    )


@pytest.mark.parametrize(
    ("column_name", "values"),
    [("fold", FOLDS), ("CV fold", FOLDS), ("kfold", FOLDS), ("split", SUBSETS), ("group", SUBSETS)],
)
def test_split_column_requires_the_setting(tmp_path, column_name, values):
    with pytest.raises(InputError, match=f"predefined='?{column_name}.*predefined=ignore"):
        train_mil(write_cohort(tmp_path, values, column_name), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("column_name", "values"), [("split", ["train"] * 4), ("fold_change", FOLDS), ("set", FOLDS)]
)
def test_other_columns_are_not_splits(tmp_path, column_name, values):
    cohort = read_cohort(write_cohort(tmp_path, values, column_name), uses_bags=True)
    assert cohort.extra_columns == [column_name]
    check_no_split_column(cohort)


def test_run_tests_the_columns_folds_and_resumes_only_with_them(tmp_path):
    table, workdir = write_cohort(tmp_path, FOLDS), tmp_path / "run"
    for _ in range(2):
        predictions = train_mil(table, workdir, split__predefined="fold").predictions
    expected = {f"s{i}": fold - 1 for i, fold in enumerate(FOLDS)}
    assert dict(zip(predictions.file, predictions.fold, strict=True)) == expected
    assert json.loads((workdir / "run.json").read_text())["settings"]["split.folds"] == 3
    assert len(bach_jax.evaluate(workdir, table, tmp_path / "out").predictions) == SLIDE_COUNT

    write_cohort(tmp_path, FOLDS[4:] + FOLDS[:4])
    with pytest.raises(InputError, match=r"split\.predefined=fold has changed"):
        train_mil(table, workdir, split__predefined="fold")


def test_run_follows_the_columns_subsets(tmp_path):
    table = write_cohort(tmp_path, SUBSETS, "split")
    result = train_mil(table, tmp_path / "run", split__predefined="split")
    assert list(result.predictions.file) == ["s20", "s21", "s22", "s23"]
    (fold,) = json.loads((result.path / "run.json").read_text())["folds"]
    assert (fold["train"], fold["validation"]) == (list(range(16)), [16, 17, 18, 19])


def test_ignored_column_gives_a_new_split(tmp_path):
    table = write_cohort(tmp_path, FOLDS)
    result = train_mil(table, tmp_path / "run", split__predefined="ignore", split__folds=2)
    assert set(result.predictions.fold) == {0, 1}
    assert (
        json.loads((result.path / "run.json").read_text())["settings"]["split.predefined"] is None
    )


@pytest.mark.parametrize(
    ("column_name", "values"),
    [("is_test", [False] * 4 + [True] * 2), ("train", [1.0] * 4 + [0.0] * 2)],
)
def test_boolean_column_gives_subsets(tmp_path, column_name, values):
    cohort = read_cohort(write_cohort(tmp_path, values, column_name), uses_bags=True)
    with pytest.raises(InputError, match="looks like a split"):
        check_no_split_column(cohort)
    assert read_predefined_split(cohort, column_name).splits == [([0, 1, 2, 3], [], [4, 5])]


def test_validation_rows_are_tested_where_there_are_no_test_rows(tmp_path):
    (split,) = read_split(tmp_path, ["train"] * 4 + ["valid"] * 2).splits
    assert split == ([0, 1, 2, 3], [], [4, 5])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([0, 0, 1, 1, "NA", 1], r"(?s)is empty .*\n  s4"),
        ([0, 0, 1, 1, "test", "test"], "values 0, 1, test"),
        ([0, 0, 1, 1, -1.0, -1.0], "from 0 or 1 on"),
        ([0, 0, 0, 0], "two or more folds"),
        (["train", "train", "test", "test"], "no tumor to train on"),
    ],
)
def test_unusable_column_is_rejected(tmp_path, values, message):
    with pytest.raises(InputError, match=message):
        read_split(tmp_path, values)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"split__folds": 5}, "split.folds=5 contradicts"),
        ({"split__scheme": "all"}, "split.scheme=all contradicts"),
        ({"split__fold": 3}, "from 0 to 2"),
        ({"split__predefined": "typo"}, "not a column.*one of fold"),
    ],
)
def test_contradicting_settings_are_rejected(tmp_path, overrides, message):
    overrides = {"split__predefined": "fold", **overrides}
    with pytest.raises(InputError, match=message):
        train_mil(write_cohort(tmp_path, FOLDS), tmp_path / "run", **overrides)


@pytest.mark.parametrize("values", [FOLDS, SUBSETS])
def test_leaked_patients_and_duplicates_are_reported(tmp_path, values):
    table = write_cohort(tmp_path, [values[0], values[16], *values[2:]])
    with pytest.raises(InputError, match=r"patient K100: s0 \(\w+\), s1 \(\w+\)"):
        train_mil(table, tmp_path / "run", split__predefined="fold")
    write_cohort(tmp_path, values)
    shutil.copy(tmp_path / "s0.h5", tmp_path / "s16.h5")
    with pytest.raises(InputError, match=r"(?s)copies.*s0 and s16"):
        train_mil(table, tmp_path / "run", split__predefined="fold")


def write_clam_split(path, subsets, names="s{}"):
    """`subsets` has the indices of train, val and test. CLAM writes both layouts."""
    columns = [[names.format(index) for index in subset] for subset in subsets]
    rows = itertools.zip_longest(range(max(map(len, columns))), *columns, fillvalue="")
    header = ("", "train", "val", "test")
    write_table(path, [header, *rows])
    flags = [(name, *(name in x for x in columns)) for column in columns for name in column]
    write_table(path.with_stem(f"{path.stem}_bool"), [header, *flags])
    write_table(path.with_stem(f"{path.stem}_descriptor"), [header, ("tumor", 8, 2, 2)])
    return path


CLAM_FOLDS = [
    (list(range(16)), [16, 17, 18, 19], [20, 21, 22, 23]),
    (list(range(4, 16)), [0, 1, 2, 3], [18, 19, 20, 21]),  # CLAM's test sets may overlap
]


@pytest.mark.parametrize("name", ["splits_0.csv", "splits_0_bool.csv", "patients.csv", ""])
def test_clam_split_files_are_read(tmp_path, name):
    cohort = read_cohort(write_cohort(tmp_path, FOLDS), uses_bags=True)
    for index, subsets in enumerate(CLAM_FOLDS):
        write_clam_split(tmp_path / "splits" / f"splits_{index}.csv", subsets)
    write_clam_split(
        tmp_path / "splits/patients.csv", [range(100, 108), [108, 109], [110, 111]], "K{}"
    )
    actual = read_predefined_split(cohort, str(tmp_path / "splits" / name)).splits
    assert actual == (CLAM_FOLDS[:1] if name else CLAM_FOLDS)


def test_every_patient_that_a_clam_split_leaks_is_named(real_data, caplog):
    directory = real_data / "tcga"
    cohort = read_cohort(directory / "brca.csv", uses_bags=True, features=directory / "brca")
    predefined = read_predefined_split(cohort, str(directory / "brca_clam_split.csv"))
    subsets = [{cohort.samples[i].patient for i in subset} for subset in predefined.splits[0]]
    expected = set().union(*(a & b for a, b in itertools.combinations(subsets, 2)))
    with pytest.raises(InputError, match=r"split\.by=image to reproduce") as raised:
        check_no_leaks(
            cohort, predefined, [f"patient {s.patient}" for s in cohort.samples], "patient"
        )
    check_no_leaks(cohort, predefined, [sample.file for sample in cohort.samples], "image")
    for text in (str(raised.value), caplog.text):
        assert set(re.findall(r"patient (TCGA\S+):", text)) == expected != set()
