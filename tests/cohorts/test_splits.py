import collections
from pathlib import Path

import numpy as np
import pytest
from support.cohort_files import create_cohort

from bach_jax.cohorts.cohort import read_cohort
from bach_jax.cohorts.patients import assign_patient_groups
from bach_jax.cohorts.samples import Sample
from bach_jax.cohorts.splits import make_splits
from bach_jax.core.errors import InputError
from bach_jax.io import bach
from bach_jax.io.image_files import ImageFile


@pytest.fixture(scope="module")
def bach_cohort(tmp_path_factory):
    """A cohort with BACH's 400 file names."""
    path = tmp_path_factory.mktemp("official") / "t.csv"
    names = [f"{prefix}{n:03}.tif" for prefix in ("n", "b", "is", "iv") for n in range(1, 101)]
    path.write_text(
        "path,label\n" + "".join(f"{name},{bach.parse_class(name)}\n" for name in names)
    )
    return read_cohort(path)


@pytest.mark.parametrize("seed", range(15))
def test_folds_partition_the_samples_and_keep_patients_apart(seed):
    rng = np.random.default_rng(seed)
    folds, count = int(rng.integers(2, 6)), int(rng.integers(60, 150))
    labels = rng.choice(list("abc"), count).tolist()
    patients = [str(rng.integers(25)) if rng.random() < 0.7 else "" for _ in labels]
    cohort = create_cohort(labels, patients)
    splits = make_splits(cohort, assign_patient_groups(cohort.samples, folds), "folds", folds, seed)

    assert sorted(i for split in splits for i in split.test) == list(range(count))
    for split in splits:
        assert sorted(split.train + split.test) == list(range(count))
        assert {patients[i] for i in split.train} & {patients[i] for i in split.test} <= {""}
        assert {labels[i] for i in split.train} == set("abc")


@pytest.mark.parametrize(
    ("count", "sizes"),
    [(45, [10, 10, 10, 10, 5]), (31, [10, 10, 10, 1]), (12, [3] * 4), (4, [1] * 4)],
)
def test_unknown_bach_patients_form_groups_of_ten_unless_a_fold_would_be_empty(count, sizes):
    samples = [Sample(f"n{i:03}.tif", ImageFile(Path()), "Normal") for i in range(1, count + 1)]
    groups = assign_patient_groups(samples, 4)
    assert list(collections.Counter(groups).values()) == sizes


def test_class_with_too_few_patients_is_reported():
    cohort = create_cohort(list("aaaabbbb"), list("12345566"))
    with pytest.raises(InputError, match="class b has 2 patients"):
        make_splits(cohort, assign_patient_groups(cohort.samples, 4), "folds", 4, 0)


@pytest.mark.parametrize("scheme", ["folds", "holdout", "eva"])
def test_bachs_known_patients_stay_apart(bach_cohort, scheme):
    assert sum(bool(sample.patient) for sample in bach_cohort.samples) == 145
    for split in make_splits(
        bach_cohort, assign_patient_groups(bach_cohort.samples, 5), scheme, 4, 0
    ):
        train, validation, test = (
            {bach_cohort.samples[i].patient for i in subset} - {""} for subset in split
        )
        assert not (train & test or train & validation or validation & test)
        assert {bach_cohort.samples[i].label for i in split.test} == set(bach.CLASSES)


def test_by_image_the_holdout_is_60_20_20_in_each_class(bach_cohort):
    (split,) = make_splits(
        bach_cohort, [sample.file for sample in bach_cohort.samples], "holdout", 4, 0
    )
    for subset, size in zip(split, (60, 20, 20), strict=True):
        assert set(collections.Counter(bach_cohort.samples[i].label for i in subset).values()) == {
            size
        }


def test_eva_split_trains_on_exactly_the_real_development_images(bach_cohort, real_data):
    (split,) = make_splits(bach_cohort, [], "eva", 4, 0)
    real = read_cohort(real_data / "bach")
    assert len(split.test) == 132
    assert {bach.get_stem(bach_cohort.samples[i].file) for i in split.train} == {
        bach.get_stem(sample.file) for sample in real.samples
    }
    with pytest.raises(InputError, match="has 0"):
        make_splits(real, [], "eva", 4, 0)
