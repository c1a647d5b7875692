"""Inferring patients. A split by patient fails if one is unknown."""

import logging

import numpy as np
import pytest
from support import generated_images
from support.cohort_files import train_mil, write_feature_file
from support.common import create_quick_config, read_csv

from bach_jax.cohorts import directory_names, patients
from bach_jax.cohorts.cohort import read_cohort
from bach_jax.core.errors import InputError
from bach_jax.workflows.train import train

CLASSES = ("benign", "malignant")


def read_groups(root, **settings):
    cohort = read_cohort(root, **settings)
    patients.check_patients_are_known(cohort.samples, cohort.root, cohort.extra_columns)
    groups = patients.assign_patient_groups(cohort.samples, 2)
    return dict(zip((sample.path for sample in cohort.samples), groups, strict=True))


def assert_grouped(actual, expected_ids):
    """`expected_ids` has each path's true patient."""
    pairs = {(actual[path], person) for path, person in expected_ids.items()}
    assert len(pairs) == len(set(expected_ids.values())) == len(set(actual.values()))


def generate_names(pattern, patient_count=6):
    """Return the patient by path, with two paths for each patient, formatted by `pattern`."""
    expected_ids = {}
    for p in range(1, patient_count + 1):
        for i in range(2):
            parts = {"a": "AC"[i], "x": (40, 100)[i], "side": ("left", "right")[i]}
            expected_ids[
                pattern.format(c=CLASSES[p % 2], p=p, i=i, who="ABCDEFGHI"[p], **parts)
            ] = p
    return expected_ids


@pytest.mark.parametrize(
    "pattern",
    [
        "{c}/SOB_B_A-14-2254{p}{a}B-100-00{i}.png",
        "{c}/{x}X/SOB_M_DC-14-{p}-{x}-001.png",
        "slides/breast/{c}/SOB/kind/SOB_B_F_14-{p}{a}/{x}X/SOB_B_F-14-{p}{a}-{x}-001.png",
        "{c}/TCGA-A2-A0T{p}-01Z-00-DX{i}.png",
        "{c}/tcga-a2-a0t{p}-0{i}a/tile_0.png",
        "{c}/patch_patient_00{p}_node_{i}_x_3328_y_21792.png",
        "{c}/BRACS_14{p}_N_{i}.png",
        "{c}/1025{p}_idx5_x{i}_y101_class0.png",
        "{c}/case{p}/{i}.png",
        "{c}/Patient {p}/{x}X/a.png",
        "{c}/{x}X/P0{p}/a.png",
        "{c}/patient{p}_slide{i}/a.png",
        "{c}/case{p}_{i}/a.png",
        "{c}/{a}side_patient{p}/a.png",
        "{c}/S21-44{p}{a}/a.png",
        "{c}/1025{p}/{i}.png",
        "{c}/B{i}{p}/subject-{p}/a.png",
        "P{p}/{c}/{i}.png",
        "{c}/P1{p}_2021030{i}/a.png",
        "{c}/202{i}-03-04_P{p}/a.png",
        "{c}/patient1{p}_{x}x/a.png",
        "{c}/patient1{p}_00{i}/a.png",
        "{c}/P200{p}_00{i}/a.png",
        "{c}/case1{p}_{p}0{i}/a.png",
        "{c}/case_S2{p}-4{p}10-{i}/a.png",
        "{c}/S21-1{p}00-00{i}/a.png",
        "{c}/2021-004{p}-{i}/a.png",
        "{c}/AB1{p}_00{i}/a.png",
        "{c}/AB1{p}_202{i}0304/a.png",
        "{c}/Patient {who} slide {i}/a.png",
        "{c}/patient_{who}_{side}/a.png",
        "{c}/{side}_patient_{who}/a.png",
        "{c}/{who}_case_{side}/a.png",
        "{c}/1{p}34567/case1{p}{i}/a.png",
        "{c}/1{p}34567/case{i}/a.png",
        "{c}/B{i}{p}/case{p}/a.png",
        "{c}/{x}X/{p}/a.png",
        "{c}/batch{i}/1025{p}/a.png",
        "{c}/{side}/patient{p}/a.png",
    ],
)
def test_public_names_and_case_directories_give_the_patient(tmp_path, pattern):
    expected_ids = generate_names(pattern)
    assert_grouped(read_groups(generated_images.write_images(tmp_path, expected_ids)), expected_ids)
    assert read_cohort(tmp_path).classes == CLASSES


@pytest.mark.parametrize(
    "directories",
    [
        ["."],
        ["40X", "100X", "200X", "400X", "1000X"],
        ["x10", "x20"],
        ["4x", "10x", "20x", "40x", "oil1"],
        [f"section{n}" for n in range(6)],
        ["10", "20", "40", "100", "400"],
        ["256px", "512px"],
        ["level_0", "level_1"],
        [f"batch{n}" for n in range(6)],
        [f"site_{n}" for n in range(6)],
        [f"slide{n}" for n in range(6)],
        [f"fold{n}" for n in range(6)],
        [f"type{n}" for n in range(6)],
        [str(year) for year in range(2015, 2021)],
        [f"2021-03-0{day}" for day in range(1, 7)],
        ["pT1", "pT2", "pT3", "pT4"],
        ["G1", "G2", "G3"],
        ["ductal", "lobular", "mucinous", "papillary", "tubular"],
        ["train", "test"],
        *([f"{word}{n}" for n in range(1, 7)] for word in ("core", "view", "sec", "z", "HE", "")),
    ],
    ids=lambda directories: directories[0],
)
def test_other_directories_are_never_cases(tmp_path, directories):
    generated_images.write_images(
        tmp_path, [f"{c}/{directory}/{c}.png" for c in CLASSES for directory in directories]
    )
    with pytest.raises(
        InputError, match=r"(?s)patient of .* unknown.*data.patient.*split.by=image"
    ):
        read_groups(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "ambiguity"),
    [
        ("{c}/wk{n}/{who}.png", "wk1, wk2.* recur under different parents"),
        ("{c}/{who}/A{n}/a.png", "could be the directories A1, .* or Diaz, Jones.* above them"),
        ("{c}/{who}/case{p}{n}/a.png", "could be the directories case01, .* or Diaz"),
        ("{c}/{who}/S21-{p}00{n}/a.png", "could be the directories S21-0001, .* or Diaz"),
    ],
)
def test_ambiguous_codes_require_data_patient(tmp_path, pattern, ambiguity):
    names = [
        pattern.format(c=CLASSES[p % 2], p=p, who=who, n=n)
        for p, who in enumerate(["Smith", "Jones", "Diaz", "Wu"])
        for n in range(1, 6)
    ]
    with pytest.raises(InputError, match=f"(?s){ambiguity}.*data.patient"):
        read_groups(generated_images.write_images(tmp_path, names))
    assert len(set(read_groups(tmp_path, patient="Smith|Jones|Diaz|Wu").values())) == 4


@pytest.mark.parametrize("years", [("S21", "S22"), ("2021", "2022"), ("case_2021", "case_2022")])
def test_year_of_an_accession_number_is_not_the_patient(years):
    names = {f"{years[n % 2]}-44{n}0" for n in range(6)}
    assert directory_names.map_to_cases(names) == {name: name for name in names}


def test_few_numbered_patients_may_have_both_classes(tmp_path):
    names = [f"{CLASSES[p % 2]}/{p}/a.png" for p in range(1, 9)] + ["benign/1/a.png"]
    assert len(set(read_groups(generated_images.write_images(tmp_path, names)).values())) == 8


def test_too_few_patients_are_reported_with_their_source(tmp_path, caplog):
    root = generated_images.write_images(
        tmp_path / "data", generate_names("{c}/P{p}/{i}.png", patient_count=3), size=200
    )
    expected = r"has 1 patients.*P2.*from case directories.*data\.patient"
    with caplog.at_level(logging.INFO, "bach_jax"), pytest.raises(InputError, match=expected):
        train(create_quick_config(root), tmp_path / "run")
    assert "3 patients, from case directories: benign 1, malignant 2." in caplog.text


def write_patient_table(tmp_path, column_name, expected_ids, value="X{}".format):
    rows = [f"{path},{CLASSES[p % 2]},{value(p)}" for path, p in expected_ids.items()]
    (tmp_path / "t.csv").write_text("\n".join([f"path,label,{column_name}", *rows]))
    return tmp_path / "t.csv"


@pytest.mark.parametrize(
    "column_name", ["MRN", "participant_id", "case_id", "Subject No.", "Donor"]
)
def test_patient_column_is_detected(tmp_path, column_name):
    expected_ids = generate_names("img/{p}{a}.png")
    assert_grouped(
        read_groups(write_patient_table(tmp_path, column_name, expected_ids)), expected_ids
    )


@pytest.mark.parametrize("column_name", ["slide_id", "wsi", "patient_age", "Fallnummer"])
def test_unrecognized_column_requires_data_patient(tmp_path, column_name):
    expected_ids = generate_names("img/{p}{a}.png")
    with pytest.raises(InputError, match=f"data.patient to one of these columns: {column_name}"):
        read_groups(write_patient_table(tmp_path, column_name, expected_ids))
    assert_grouped(read_groups(tmp_path / "t.csv", patient=column_name.upper()), expected_ids)
    with pytest.raises(InputError, match=f"'typo', which is not a column.*are {column_name}"):
        read_groups(tmp_path / "t.csv", patient="typo")


@pytest.mark.parametrize("column_name", ["patient_pseudonym", "NHS_number", "anon_patient_id"])
def test_patient_column_takes_precedence_over_case_column(tmp_path, column_name):
    expected_ids, cases = generate_names("img/{p}{a}.png"), iter(range(99))
    path = write_patient_table(
        tmp_path, f"case_id,{column_name}", expected_ids, lambda p: f"{next(cases)},X{p}"
    )
    assert_grouped(read_groups(path), expected_ids)


def test_case_column_warns_about_a_possible_patient_column(tmp_path, caplog):
    read_groups(
        write_patient_table(
            tmp_path, "case_id,patient_token", generate_names("{p}{a}.png"), "{0},{0}".format
        )
    )
    assert "If one of patient_token identifies the person" in caplog.text


def test_cases_are_inferred_from_table_paths(tmp_path):
    expected_ids = generate_names("/mnt/disk2/{c}/case_{p}/{i}.png")
    assert_grouped(read_groups(write_patient_table(tmp_path, "notes", expected_ids)), expected_ids)


@pytest.mark.parametrize("blank", ["NA", "#N/A", "#REF!", "<NA>", "unknown"])
def test_one_blank_patient_stops_the_run(tmp_path, blank):
    path = write_patient_table(
        tmp_path, "patient", generate_names("case{p}/{i}.png"), lambda p: p if p > 1 else blank
    )
    with pytest.raises(InputError, match=r"patient of 2 images .* case1/0\.png"):
        read_groups(path)


def test_public_ids_merge_blocks_that_the_table_separates(tmp_path):
    expected_ids = generate_names("SOB_B_A-14-2254{p}{a}B-100-001.png")
    ids = iter(range(99))
    assert_grouped(
        read_groups(write_patient_table(tmp_path, "patient", expected_ids, lambda _: next(ids))),
        expected_ids,
    )


def test_pattern_finds_the_patient_and_must_fit_every_path(tmp_path):
    expected_ids = generate_names("{c}/smith{p}-{i}.png")
    assert_grouped(
        read_groups(generated_images.write_images(tmp_path, expected_ids), patient=r"([a-z]+\d)-"),
        expected_ids,
    )
    for pattern, message in (
        ("smith[1-5]", "nothing in 2 of the paths"),
        ("(", "or a valid pattern"),
    ):
        with pytest.raises(InputError, match=message):
            read_groups(tmp_path, patient=pattern)


@pytest.mark.parametrize("seed", range(10))
def test_merged_groups_are_connected_components(seed):
    rng = np.random.default_rng(seed)
    groups, pairs = list(map(str, rng.integers(30, size=50))), rng.integers(50, size=(seed * 3, 2))
    expected = groups
    for a, b in pairs:
        expected = [expected[a] if group == expected[b] else group for group in expected]
    actual = patients.merge_groups(groups, pairs.tolist())
    assert_grouped(dict(enumerate(actual)), dict(enumerate(expected)))


def test_long_directory_names_do_not_cause_regex_backtracking():
    names = {"1-" * 100 + "!", "case" + "_1" * 100 + "!", "a_" * 120}
    assert directory_names.map_to_cases(names) == {}


def test_unknown_patients_fail_early_and_data_patient_fixes_them(tmp_path, caplog, without_page):
    expected_ids = generate_names("{c}/smith{p}-{i}.h5", patient_count=8)
    for seed, name in enumerate(expected_ids):
        write_feature_file(tmp_path / "data" / name, seed)
    with pytest.raises(InputError, match=r"split\.by=image"):
        train_mil(tmp_path / "data", tmp_path / "run")
    assert not (tmp_path / "run").exists()

    with caplog.at_level(logging.INFO, "bach_jax"):
        train_mil(tmp_path / "data", tmp_path / "run", data__patient=r"smith\d", split__folds=2)
    assert "8 patients, from data.patient: benign 4, malignant 4." in caplog.text
    rows = read_csv(tmp_path / "run/predictions.csv")
    assert len({(expected_ids[row["file"]], row["fold"]) for row in rows}) == 8


@pytest.mark.parametrize("pattern", ["Benign/b0{p}{i}.png", "{c}/BRACS_{p}_N_{i}.png"])
def test_approximate_groups_are_described_as_approximate(tmp_path, pattern):
    samples = read_cohort(generated_images.write_images(tmp_path, generate_names(pattern))).samples
    assert "approximate" in patients.describe_patients(
        samples, patients.assign_patient_groups(samples, 2)
    )


def test_real_breakhis_has_23_people(real_data):
    assert len(set(read_groups(real_data / "breakhis").values())) == 23
