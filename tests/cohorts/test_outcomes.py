"""Cohorts of survival times and of values, and their splits."""

import numpy as np
import pytest
from support.cohort_files import create_cohort, read_rows

from bach_jax import InputError
from bach_jax.cohorts.splits import make_inner_folds, make_splits


def read_survival(directory, statuses, times=None, column="status", **options):
    times = times or range(1, len(statuses) + 1)
    rows = [
        (f"s{i}.png", f"P{i}", *pair) for i, pair in enumerate(zip(times, statuses, strict=True))
    ]
    header = ("path", "patient", "time", column)
    return read_rows(directory, [header, *rows], target="time", task="survival", **options)


@pytest.mark.parametrize(
    ("statuses", "setting"),
    [
        (["1", "0"], "event"),
        (["0.0", "1.0"], "censored"),
        (["TRUE", "false"], "event"),
        (["No", "Yes"], "censored"),
        (["Dead", "Alive"], "event"),
        (["event", "censored"], "censored"),
        (["1:DECEASED", "0:LIVING"], "event"),
        (["1:Recurred/Progressed", "0:DiseaseFree"], "event"),
        (["1:DEAD WITH TUMOR", "0:ALIVE OR DEAD TUMOR FREE"], "event"),
    ],
)
def test_unambiguous_statuses_are_read(tmp_path, statuses, setting):
    cohort = read_survival(tmp_path, statuses, ["12.50", "0"], **{setting: "Status"})
    assert [(s.label, s.event) for s in cohort.samples] == [("12.5", True), ("0", False)]
    assert (cohort.classes, cohort.extra_columns) == ((), [])


@pytest.mark.parametrize(
    ("statuses", "options", "message"),
    [
        ([1, 0], {}, "Set data.event .* data.censored .* status"),
        ([1, 2], {"event": "status"}, "values 1, 2, which do not state"),
        (["Dead", "Recurred", "Alive"], {"event": "status"}, "unambiguously"),
        (["Died of Other Causes", "Living"], {"event": "status"}, "unambiguously"),
        (["1:LIVING", "0:DECEASED"], {"event": "status"}, "unambiguously"),
        (["1:DECEASED", "0:LIVING"], {"censored": "status"}, "Set data.event to it"),
        ([1, 0], {"column": "censorship", "event": "censorship"}, "Set data.censored=censorship"),
        ([1, 0], {"column": "OS_event", "censored": "OS_event"}, "Set data.event=OS_event"),
        ([1, 0], {"event": "typo"}, "data.event=typo is not a column"),
        ([1, 0], {"event": "status", "times": [3, -7]}, r"(?s)negative.*s1.png: -7"),
        ([1, 0], {"event": "status", "times": [3, "2 years"]}, r"(?s)numbers.*2 years"),
        ([1, 0], {"event": "status", "times": [3, "inf"]}, "must have numbers"),
        ([1, 0], {"event": "status", "covariates": ["time"]}, "outcome to predict"),
        ([1, 0, 0, 0], {"event": "status", "times": [3, "", "", ""]}, "would bias"),
    ],
)
def test_ambiguous_or_contradictory_outcomes_are_rejected(tmp_path, statuses, options, message):
    with pytest.raises(InputError, match=message):
        read_survival(tmp_path, statuses, **options)


def test_rows_without_a_time_or_a_status_are_left_out(tmp_path, caplog):
    cohort = read_survival(tmp_path, [1, "NA", 0, 0], [1, 2, "", 4], event="status")
    assert [sample.file for sample in cohort.samples] == ["s0.png", "s3.png"]
    assert "Left out 2 of the 4 rows" in caplog.text


@pytest.mark.parametrize("second", [(6, 1), (5, 0)])
def test_patient_with_two_outcomes_is_named(tmp_path, second):
    rows = [("path", "patient", "time", "dead"), ("a.png", "P7", 5, 1), ("b.png", "P7", *second)]
    with pytest.raises(InputError, match=r"(?s)two survival outcomes.*P7: an event at 5"):
        read_rows(tmp_path, rows, target="time", task="survival", event="dead")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,5", "-2", "1,250"], ["1.5", "-2", "1.25"]),
        (["1,250.5", "3.0", "1e-3"], ["1250.5", "3", "0.001"]),
        (["1.250,5", "2.000", "1 300"], ["1250.5", "2000", "1300"]),
        (["12%", "7.5 %", "\N{MINUS SIGN}1%"], ["12", "7.5", "-1"]),
    ],
)
def test_values_are_read_in_any_unambiguous_notation(tmp_path, cells, expected):
    rows = [("path", "label"), *((f"{i}.png", cell) for i, cell in enumerate(cells))]
    assert [s.label for s in read_rows(tmp_path, rows, task="regression").samples] == expected


def test_comma_that_may_separate_thousands_is_rejected(tmp_path):
    with pytest.raises(InputError, match="'1,250', whose comma"):
        read_rows(
            tmp_path, [("path", "label"), ("a.png", "1,250"), ("b.png", 3)], task="regression"
        )


@pytest.mark.parametrize("seed", range(10))
def test_outcome_folds_keep_patients_apart_and_balance_the_targets(seed):
    rng, task = np.random.default_rng(seed), ("survival", "regression")[seed % 2]
    values, events = rng.exponential(size=100), rng.random(100) < 0.25
    patients = np.concatenate([np.arange(100), rng.integers(100, size=10)])
    groups, values, events = list(map(str, patients)), values[patients], events[patients]
    cohort = create_cohort(values, groups, task, events.tolist() if task == "survival" else None)
    splits = make_splits(cohort, groups, "folds", 4, seed)

    assert sorted(index for split in splits for index in split.test) == list(range(110))
    for split in splits:
        assert set(patients[split.train]).isdisjoint(patients[split.test])
        assert abs(np.mean(values[split.test] > np.median(values)) - 0.5) < 0.15
        assert task != "survival" or abs(events[split.test].sum() - events.sum() / 4) < 3
    inner = make_inner_folds(cohort, groups, splits[0].train, seed)
    assert sorted(index for split in inner for index in split.validation) == splits[0].train
    assert all(set(patients[x.train]).isdisjoint(patients[x.validation]) for x in inner)


def test_too_few_events_are_reported():
    groups = list("abcdefgh")
    cohort = create_cohort(range(8), groups, "survival", [True] * 2 + [False] * 6)
    with pytest.raises(InputError, match="events are from 2 patients"):
        make_splits(cohort, groups, "folds", 4, 0)
