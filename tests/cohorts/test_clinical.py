"""A table of patients joins the slides, in the layouts of GDC, cBioPortal and STAMP."""

import numpy as np
import pytest
from support.cohort_files import read_rows, write_feature_file, write_table

from bach_jax import InputError
from bach_jax.cohorts.clinical import read_covariates
from bach_jax.cohorts.cohort import read_cohort
from bach_jax.cohorts.covariates import CovariateEncoder, format_covariates
from bach_jax.cohorts.options import ClinicalOptions

SLIDES = [
    f"TCGA-AA-{name}.9F" for name in ("0001-01Z-00-DX1", "0001-01Z-00-DX2", "0002-01Z-00-DX1")
]
PRIMARY = "diagnoses.diagnosis_is_primary_disease"
GDC = [
    ("cases.case_id", "cases.submitter_id", "status", "death", "follow_up", "age", "type", PRIMARY),
    ("3e1f-77", "TCGA-AA-0001", "Dead", 300, 200, 61, "Radiation", "true"),
    ("3e1f-77", "TCGA-AA-0001", "Dead", 300, 200, 61, "Pharmaceutical", "true"),
    ("90ab-12", "TCGA-AA-0002", "Alive", "'--", 45.0, "'--", "Radiation", "true"),
    ("90ab-12", "TCGA-AA-0002", "Alive", "'--", "'--", 35, "Surgery", "false"),
    ("c001-55", "TCGA-AA-0003", "Alive", "'--", -7, 40, "Radiation", "true"),
]
CBIOPORTAL = [
    ("#Patient Identifier", "Overall Survival Status", "Overall Survival", "Age"),
    ("#STRING", "STRING", "NUMBER", "NUMBER"),
    ("PATIENT_ID", "STATUS", "OS_MONTHS", "AGE"),
    ("TCGA-AA-0002", "0:LIVING", 45, "[Not Available]"),
    ("TCGA-AA-0001", "1:DECEASED", 300, 61),
]
XENA = [
    ("sample", "status", "OS.time", "age"),
    ("TCGA-AA-0001-01", 1, 300, 61),
    ("TCGA-AA-0001-11", 1, 300, 61),
    ("TCGA-AA-0002-01", 0, 45, ""),
]


@pytest.mark.parametrize(
    ("rows", "target"), [(GDC, "death,follow_up"), (CBIOPORTAL, "os_months"), (XENA, "OS.time")]
)
def test_public_tables_join_a_directory_by_its_barcodes(tmp_path, caplog, rows, target):
    for name in (*SLIDES, "TCGA-AA-0009-01Z-00-DX1"):
        write_feature_file(tmp_path / "features" / f"{name}.h5", 0)
    table = write_table(tmp_path / "clinical.tsv", rows, "\t")
    options = ClinicalOptions("survival", table, "status", covariates=["age"])
    cohort = read_cohort(tmp_path / "features", target=target, uses_bags=True, clinical=options)
    assert [(s.patient, s.label, s.event, s.covariates) for s in cohort.samples] == [
        *[("TCGA-AA-0001", "300", True, {"age": "61"})] * 2,
        ("TCGA-AA-0002", "45", False, {"age": ""}),
    ]
    assert "1 of the 4 slides have no row" in caplog.text


def join(directory, slides, patients, **options):
    table = write_table(directory / "patients.csv", patients)
    return read_rows(directory, slides, table=table, **options).samples


STAMP_SLIDES = [("PATIENT", "FILENAME"), ("P01", "a.png"), ("P01", "b.png"), ("P02", "c.png")]


def test_slide_table_takes_its_label_and_site_from_the_patients(tmp_path):
    patients = [("PATIENT", "isMSIH", "hospital"), ("p2", "no", "Leeds"), ("P01", "yes", "Porto")]
    samples = join(tmp_path, STAMP_SLIDES, patients, target="isMSIH")
    expected = [("P01", "yes", "Porto"), ("P01", "yes", "Porto"), ("P02", "no", "Leeds")]
    assert [(s.patient, s.label, s.site) for s in samples] == expected


def test_class_directories_take_covariates_from_the_patients(tmp_path):
    for name in ("normal/P1.h5", "tumor/P2.h5"):
        write_feature_file(tmp_path / "data" / name, 0)
    table = write_table(tmp_path / "t.csv", [("patient", "age"), ("P2", 40), ("P1", 50)])
    options = ClinicalOptions(table=table, covariates=["age"])
    samples = read_cohort(tmp_path / "data", uses_bags=True, clinical=options).samples
    actual = [(s.label, s.patient, s.covariates["age"]) for s in samples]
    assert actual == [("normal", "P1", "50"), ("tumor", "P2", "40")]


def test_row_numbers_are_not_taken_for_patient_ids(tmp_path):
    patients = [("id", "patient_id", "label"), (1, 2, "x"), (2, 3, "y")]
    samples = join(tmp_path, [("path", "patient"), ("a.png", 1), ("b.png", 2)], patients)
    assert [(sample.file, sample.label) for sample in samples] == [("b.png", "x")]


def test_cases_of_one_person_become_one_patient(tmp_path):
    patients = [("patient", "case_id", "label"), ("P1", "C1", "x"), ("P1", "C2", "y")]
    samples = join(tmp_path, [("path", "case_id"), ("a.png", "C1"), ("b.png", "C2")], patients)
    assert [(sample.patient, sample.label) for sample in samples] == [("P1", "x"), ("P1", "y")]


@pytest.mark.parametrize(
    ("patients", "options", "message"),
    [
        ([("patient", "label"), ("P01", "x"), ("P01", "y")], {}, r"(?s)two values.*'x' and 'y'"),
        ([("patient", "label"), ("Q7", "x")], {}, "No slide has a patient.*P01, P02.*Q7"),
        ([("name", "label"), ("P01", "x")], {}, "no column of patients"),
        ([("patient", "label"), ("P01", "x")], {"covariates": ["age"]}, "age is not a column"),
    ],
)
def test_tables_that_do_not_join_are_rejected(tmp_path, patients, options, message):
    with pytest.raises(InputError, match=message):
        join(tmp_path, STAMP_SLIDES, patients, **options)


def test_slide_table_may_not_contradict_the_patients(tmp_path):
    slides = [("path", "patient", "label"), ("a.png", "P1", "x")]
    with pytest.raises(InputError, match="two values of label"):
        join(tmp_path, slides, [("patient", "Label"), ("P1", "y")])


def test_covariates_of_new_files_are_found_by_name_or_pattern(tmp_path):
    table = write_table(tmp_path / "t.csv", [("patient", "Age"), ("P1", "61,5"), ("P2", 40)])
    expected = [{"age": "40"}, {"age": "61.5"}, {"age": ""}]
    assert read_covariates(table, ["P2.h5", "x/P1.svs", "P3.h5"], ["age"]) == expected
    assert read_covariates(table, ["P2_a.h5", "P1_a.h5", "P3_a.h5"], ["age"], r"P\d") == expected


def test_numeric_covariate_with_text_is_rejected(tmp_path):
    rows = [(f"{i}.png", "x", age) for i, age in enumerate([*range(50, 70), ">89"])]
    with pytest.raises(InputError, match="has numbers, and also the values >89"):
        read_rows(tmp_path, [("path", "label", "age"), *rows], covariates=["age"])


def test_encoder_uses_the_training_statistics_and_survives_json(caplog):
    ages, stages = [40, 50, 60, 70, 80, 60, None], ["I", "i", "I", "II", "II", "II", "rare"]
    names = ["age", "stage"]
    rows = [
        format_covariates({"Age": a, "stage": s}, names) for a, s in zip(ages, stages, strict=True)
    ]
    encoder = CovariateEncoder.from_json(CovariateEncoder.fit(rows).to_json())
    assert encoder.names == ["age", "age is missing", "stage=i", "stage=ii"]

    new_rows = [
        {"age": "70", "stage": "II"},
        {"age": "", "stage": "IV"},
        {"age": "2e4", "stage": ""},
    ]
    z_score = 10 / np.std(ages[:-1])
    expected = [[z_score, -1 / 7, -3 / 7, 4 / 7], [0, 6 / 7, 0, 0], [5, -1 / 7, 0, 0]]
    np.testing.assert_allclose(encoder.encode(new_rows), expected, atol=1e-5)
    encoder.warn_about_unfamiliar(new_rows)
    assert "SD of 12.9: 2e4" in caplog.text and "categories i, ii: IV" in caplog.text
