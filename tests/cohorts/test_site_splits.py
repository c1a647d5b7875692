"""split.by=site keeps hospitals apart, in the inner splits too."""

import numpy as np
import pytest
from support.cohort_files import (
    create_cohort,
    read_rows,
    train_mil,
    write_feature_file,
    write_table,
)

import bach_jax
from bach_jax import InputError
from bach_jax.cohorts.sites import check_sites_are_known
from bach_jax.cohorts.splits import make_inner_folds, make_splits


@pytest.mark.parametrize("seed", range(10))
def test_no_site_or_patient_is_on_both_sides(seed):
    rng = np.random.default_rng(seed)
    patients = rng.integers(80, size=120)
    sites = rng.integers(12, size=80)[patients]
    patients[0] = patients[1]  # one patient may be at two sites
    groups = list(map(str, patients))
    cohort = create_cohort(rng.choice(list("ab"), 120), groups, sites=list(map(str, sites)))
    splits = make_splits(cohort, groups, "folds", 4, seed, "site")
    inner = make_inner_folds(cohort, groups, splits[0].train, seed, "site")

    assert sorted(index for split in splits for index in split.test) == list(range(120))
    assert sorted(index for split in inner for index in split.validation) == splits[0].train
    for train, validation, test in [*splits, *inner]:
        assert set(sites[train]).isdisjoint(sites[validation + test])
        assert set(patients[train]).isdisjoint(patients[validation + test])


def test_inner_splits_of_one_site_keep_patients_apart():
    groups = list("aabbccddeeff")
    cohort = create_cohort("xxyy" * 3, groups, sites=["Leeds"] * 12)
    inner = make_inner_folds(cohort, groups, range(12), 0, "site")
    assert [len({groups[index] for index in split.validation}) for split in inner] == [2, 2, 2]


def test_class_at_one_site_is_reported():
    groups = list("abcdef")
    cohort = create_cohort("xxxyyx", groups, sites=list("AABCCC"))
    with pytest.raises(InputError, match="class y is only at the site C"):
        make_splits(cohort, groups, "folds", 2, 0, "site")


def read_sites(directory, column, sites, **options):
    names = [f"TCGA-{code}-000{i}-01Z.png" for i, code in enumerate(["05", "05", "A2", "A2"])]
    rows = [("path", "label", column), *zip(names, "xyxy", sites, strict=True)]
    return read_rows(directory, rows, **options)


def test_spellings_of_a_site_are_one_site(tmp_path):
    cohort = read_sites(tmp_path, "town", ["St. Joseph", "ST JOSEPH", "Mayo", "mayo"], site="town")
    assert [sample.site for sample in cohort.samples] == ["St. Joseph"] * 2 + ["Mayo"] * 2


@pytest.mark.parametrize("site", [None, "tss"])
def test_barcode_codes_are_not_hospitals(tmp_path, site):
    with pytest.raises(InputError, match="names a hospital and a study"):
        check_sites_are_known(read_sites(tmp_path, "tss", [5, 5, "A2", "A2"], site=site))


def test_sample_without_a_site_is_named(tmp_path):
    with pytest.raises(InputError, match=r"(?s)is empty.*A2-0003"):
        check_sites_are_known(read_sites(tmp_path, "site", ["x", "x", "y", "NA"]))


@pytest.mark.usefixtures("without_page")
def test_survival_run_leaves_out_each_hospital_and_evaluates_another_coding(tmp_path):
    for index in range(36):
        write_feature_file(tmp_path / "features" / f"K{10_000 + index}.h5", index)
    rows = [(f"K{10_000 + i}", 10 + i, i % 2, 80 - i, "ABC"[i % 3]) for i in range(36)]
    header = ("patient", "time", "dead", "age", "hospital")
    settings = {
        "task": "survival",
        "split.by": "site",
        "data.clinical": write_table(tmp_path / "a.csv", [header, *rows[:24]]),
        "data.target": "time",
        "data.event": "dead",
        "data.covariates": ["age"],
    }
    for _ in range(2):  # the second resumes
        result = train_mil(tmp_path / "features", tmp_path / "run", **settings)
    folds = result.predictions.sort_values("time").fold.to_numpy().reshape(8, 3)
    assert (folds == folds[0]).all() and set(folds[0]) == {0, 1, 2}

    table = write_table(tmp_path / "b.csv", [("patient", "time", "alive", "AGE", "x"), *rows[24:]])
    evaluated = bach_jax.evaluate(
        result.path, tmp_path / "features", tmp_path / "out", clinical=table, censored="alive"
    )
    assert list(evaluated.predictions.event) == [1, 0] * 6
