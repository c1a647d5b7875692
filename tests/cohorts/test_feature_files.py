"""Matching feature files to slides. Reading a cohort opens none of the files."""

import pytest
from support import slides

from bach_jax import InputError
from bach_jax.cohorts.cohort import read_cohort

TCGA = "TCGA-A2-A0T2-01Z-00-DX1.29A5C4C8-6AE8"


def touch_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return directory


def list_sources(cohort, root):
    return [sample.source.path.relative_to(root).as_posix() for sample in cohort.samples]


def write_slide_table(directory, *names):
    rows = [f"P{i},{name},{'ab'[i % 2]}" for i, name in enumerate(names)]
    (directory / "t.csv").write_text("\n".join(["case_id,slide_id,label", *rows]))
    return directory / "t.csv"


@pytest.mark.parametrize("suffix", ["", ".svs", ".SVS", ".h5"])
def test_slide_ids_match_features_with_any_suffix(tmp_path, suffix):
    touch_files(tmp_path, "h5_files/s1.h5", "pt_files/s1.pt", "masks/s1.jpg", f"h5_files/{TCGA}.h5")
    cohort = read_cohort(write_slide_table(tmp_path, f"s1{suffix}", TCGA + suffix), uses_bags=True)
    assert list_sources(cohort, tmp_path) == ["h5_files/s1.h5", f"h5_files/{TCGA}.h5"]
    assert cohort.kind == "features"


def test_files_of_two_encoders_require_data_features(tmp_path):
    touch_files(
        tmp_path, *(f"features_{name}/s{i}.h5" for name in ("uni", "conch") for i in (1, 2))
    )
    path = write_slide_table(tmp_path, "s1", "s2")
    with pytest.raises(InputError, match=r"could be .* Set data\.features"):
        read_cohort(path, uses_bags=True)
    cohort = read_cohort(path, uses_bags=True, features=tmp_path / "features_uni")
    assert list_sources(cohort, tmp_path) == ["features_uni/s1.h5", "features_uni/s2.h5"]


@pytest.mark.parametrize("features", [None, "f"])
def test_slides_without_features_are_reported(tmp_path, features):
    path = write_slide_table(touch_files(tmp_path, "f/s1.h5"), "s1", "s2", "s3")
    with pytest.raises(InputError, match=r"2 .*\n  s2\n  s3"):
        read_cohort(path, uses_bags=True, features=features and tmp_path / features)


def test_class_directories_contain_features_or_matching_slides(tmp_path):
    touch_files(tmp_path, "f/normal/s1.h5", "f/normal/s1.pt", "f/normal/s1.jpg", "f/tumor/s2.pt")
    expected = ["f/normal/s1.h5", "f/tumor/s2.pt"]
    assert list_sources(read_cohort(tmp_path / "f", uses_bags=True), tmp_path) == expected

    for name in ("normal/s1.svs", "tumor/s2.svs"):
        slides.write_svs(tmp_path / "slides" / name, slides.draw_tissue("nests_smooth"))
    cohort = read_cohort(tmp_path / "slides", uses_bags=True, features=tmp_path / "f")
    assert list_sources(cohort, tmp_path) == expected
    assert [sample.label for sample in cohort.samples] == ["normal", "tumor"]
    with pytest.raises(InputError, match="contains both slides"):
        read_cohort(tmp_path, uses_bags=True)


def test_feature_files_require_the_mil_config(tmp_path):
    touch_files(tmp_path, "a/s1.h5", "b/s2.h5")
    for root in (tmp_path, write_slide_table(tmp_path, "a/s1.h5", "b/s2.h5")):
        with pytest.raises(InputError, match="Only --config mil"):
            read_cohort(root)


@pytest.mark.parametrize("prefix", ["", "slides/", "/mnt/tumor/scans/", "../Slides/"])
def test_equal_names_are_matched_by_their_directories(tmp_path, prefix):
    stems = ["normal/0", "normal/1", "tumor/0", "tumor/1"]
    touch_files(tmp_path, *(f"f/{stem}.h5" for stem in stems))
    path = write_slide_table(tmp_path, *(f"{prefix}{stem}.svs" for stem in stems))
    cohort = read_cohort(path, uses_bags=True, features=tmp_path / "f")
    assert list_sources(cohort, tmp_path) == [f"f/{stem}.h5" for stem in stems]


def test_directories_that_only_one_side_has_are_ignored(tmp_path):
    touch_files(tmp_path, "f/a/h5_files/s1.h5", "f/b/h5_files/s1.h5")
    path = write_slide_table(tmp_path, "a/scans/s1.svs", "b/scans/s1.svs")
    cohort = read_cohort(path, uses_bags=True, features=tmp_path / "f")
    assert list_sources(cohort, tmp_path) == ["f/a/h5_files/s1.h5", "f/b/h5_files/s1.h5"]


@pytest.mark.parametrize(
    ("files", "names"),
    [
        (["b/s1", "a/s3"], ["b/s1", "b/s3"]),
        (["a/s1", "a/s3"], ["a/s1", "b/s3"]),
        (["a/s3"], ["a/s3", "b/s3"]),
        (["b/s1", "s3"], ["b/s1", "b/s3"]),
        (["b/tumor/s1", "a/tumor/s3"], ["b/tumor/s1", "b/tumor/s3"]),
    ],
)
@pytest.mark.parametrize("features", ["f", None])
def test_slide_never_gets_the_features_of_another_directory(tmp_path, files, names, features):
    touch_files(tmp_path, *(f"f/{name}.h5" for name in files))
    path = write_slide_table(tmp_path, *(f"{name}.svs" for name in names))
    with pytest.raises(InputError, match=f"{names[1]}.svs"):
        read_cohort(path, uses_bags=True, features=features and tmp_path / features)


def test_two_slides_never_share_one_feature_file(tmp_path):
    path = write_slide_table(touch_files(tmp_path, "f/s3.h5"), "a/s3.svs", "b/s3.svs")
    with pytest.raises(InputError, match=r"features of 'a/s3\.svs' or of 'b/s3\.svs'"):
        read_cohort(path, uses_bags=True, features=tmp_path / "f")


def test_integer_ids_match_their_float_spelling(tmp_path):
    touch_files(tmp_path, "f/7001.h5", "f/7002.0.h5", "f/7001.5.h5")
    path = write_slide_table(tmp_path, "7001.0", "7001.5", "7002")
    cohort = read_cohort(path, uses_bags=True, features=tmp_path / "f")
    assert list_sources(cohort, tmp_path) == ["f/7001.h5", "f/7001.5.h5", "f/7002.0.h5"]
