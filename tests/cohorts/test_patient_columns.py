"""Detecting the patient column, and normalizing patient ids."""

import pytest
from support.cohort_files import CLASSES, write_table

from bach_jax import InputError
from bach_jax.cohorts.cohort import read_cohort
from bach_jax.cohorts.patients import get_global_patient_key, normalize_patient

ROW_COUNT = 24
CASES = [f"K{100 + i // 2}" for i in range(ROW_COUNT)]
PEOPLE = [f"Q{500 + i // 4}" for i in range(ROW_COUNT)]  # each has two cases


def repeat_values(*values):
    return [values[i % len(values)] for i in range(ROW_COUNT)]


def read_patients(directory, columns, **options):
    rows = [
        [f"{i}.png", CLASSES[i % 2], *cells]
        for i, cells in enumerate(zip(*columns.values(), strict=True))
    ]
    path = write_table(directory / "t.csv", [["path", "label", *columns], *rows])
    return [sample.patient for sample in read_cohort(path, **options).samples]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("pT", repeat_values("1a", "1b", "1c", "2", "3", "4b")),
        ("PT", repeat_values("pT1", "pT2", "pTis", "pTX", "pT4d")),
        ("NHS", repeat_values(0, 1)),
        ("NHS", repeat_values(-2, -1, 0, 1, 2)),
        ("CHI", [round(0.37 * i, 2) for i in range(ROW_COUNT)]),
        ("PAT", repeat_values("MUT", "WT")),
        ("hospital_no", repeat_values(1, 2, 3)),
        ("patient", repeat_values("", "NA")),
    ],
)
def test_other_columns_do_not_replace_case_id(tmp_path, name, values):
    assert read_patients(tmp_path, {name: values, "case_id": CASES}) == CASES
    assert set(read_patients(tmp_path, {name: values})) == {""}


@pytest.mark.parametrize("name", ["Patient ID", "pt_id", "NHS number", "MRN"])
def test_patient_may_have_several_cases(tmp_path, name):
    assert read_patients(tmp_path, {"case_id": CASES, name: PEOPLE}) == PEOPLE


def test_equivalent_columns_need_no_setting(tmp_path):
    columns = {"patient_id": PEOPLE, "MRN": [f"9{name}" for name in PEOPLE]}
    assert read_patients(tmp_path, columns | {"case": repeat_values(0, 1)}) == PEOPLE


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"pid": CASES, "case_id": PEOPLE}, "case_id and pid .* disagree"),
        ({"patient_id": CASES, "NHS_number": PEOPLE}, "disagree"),
        ({"patient_id": PEOPLE, "subject": CASES}, "disagree"),
        ({"case_id": CASES, "pt": PEOPLE}, "pt 'Q500' has case_id 'K100' and 'K101'"),
        ({"case_id": CASES, "donor": repeat_values("yes", "no")}, "do not look like patient"),
        ({"case": repeat_values(0, 1)}, "case .* 0, 1, which do not look like"),
        ({"subject": repeat_values("M", "F")}, "do not look like"),
        ({"patient": repeat_values(0.5, 61.25, 7)}, "do not look like"),
    ],
)
def test_ambiguous_columns_require_data_patient(tmp_path, columns, message):
    with pytest.raises(InputError, match=f"{message}.*Set data.patient"):
        read_patients(tmp_path, columns)
    name, values = next(iter(columns.items()))
    assert read_patients(tmp_path, columns, patient=name) == list(map(str, values))
    assert len(set(read_patients(tmp_path, columns, patient=r"\d+"))) == ROW_COUNT


@pytest.mark.parametrize(
    "spelling",
    [
        *(f"Ké{dash}12" for dash in "\u2010\u2011\u2012\u2013\u2014\u2212\uff0d"),
        *(f"Ké-1{invisible}2" for invisible in "\u200b\u200d\u2060\ufeff\u00ad\u200e\ufe0f"),
        *("'Ké-12", "\u2019Ké-12", '="Ké-12"', "Ké-12\u00a0"),
        *("Ke\u0301-12", "\uff2bé-\uff11\uff12", "Ké-\u0661\u0662"),
    ],
    ids=ascii,
)
def test_equivalent_unicode_ids_are_one_patient(tmp_path, spelling):
    patients = read_patients(tmp_path, {"patient": [spelling, "Ké-12", "Ké-13"]})
    assert patients == ["Ké-12", "Ké-12", "Ké-13"]
    assert get_global_patient_key("new.png", spelling) == get_global_patient_key(
        "trained.png", "Ké-12"
    )


def test_homoglyph_is_escaped_in_the_error(tmp_path):
    cyrillic_id = "\N{CYRILLIC CAPITAL LETTER KA}12"
    assert normalize_patient(cyrillic_id) == normalize_patient("K12")
    with pytest.raises(InputError, match=r"'K12' and '\\u041a12'"):
        read_patients(tmp_path, {"patient": ["K12", cyrillic_id]})


@pytest.mark.parametrize("marker", ["[Not Available]", "'--", ".", "not reported", "\u2013", "'"])
def test_missing_value_marker_gives_an_unknown_patient(tmp_path, marker):
    assert read_patients(tmp_path, {"patient": ["K1", marker, marker]}) == ["K1", "", ""]
