"""Each named annotation of a tissue microarray is a sample with its own patient."""

import json

import numpy as np
import pytest
from support import slides
from support.cohort_files import write_table
from support.common import create_quick_config

import bach_jax
from bach_jax import InputError
from bach_jax.cohorts.cohort import read_cohort
from bach_jax.datasets.dataset import Dataset
from bach_jax.datasets.duplicates import find_duplicates
from bach_jax.images.crops import CropGeometry

LABELS = ("cords_smooth", "nests_speckled")
BOXES = {
    f"{'AB'[row]}-{column + 1}": (32 + 288 * column, 32 + 288 * row, 256, 256)
    for row in range(2)
    for column in range(4)
}
HEADER = ("slide", "core", "patient", "label")
ROWS = [("tma.svs", name.replace("-", ""), f"P{i}", LABELS[i % 2]) for i, name in enumerate(BOXES)]


def write_cores(path, boxes):
    features = [
        {
            "type": "Feature",
            "geometry": {"type": "Polygon", "coordinates": [[*ring, ring[0]]]},
            "properties": {"objectType": "tmaCore", "name": name},
        }
        for name, box in boxes.items()
        for ring in [slides.get_corners(*box)]
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    root, pixels = tmp_path_factory.mktemp("tma"), np.full((640, 1200, 3), slides.GLASS, np.uint8)
    for index, (x, y, size, _) in enumerate(BOXES.values()):
        tissue = slides.draw_tissue(LABELS[index % 2], index)
        pixels[y + 8 : y + size - 8, x + 8 : x + size - 8] = tissue[: size - 16, : size - 16]
    slides.write_svs(root / "tma.svs", pixels)
    write_cores(root / "tma.geojson", BOXES | {"moved": (100, 32, 256, 256)})
    return root


def test_each_core_is_a_sample_with_only_its_own_tiles(directory):
    cohort = read_cohort(write_table(directory / "cores.csv", [HEADER, *ROWS]))
    expected = [(f"tma.svs#{name}", *row[2:]) for name, row in zip(BOXES, ROWS, strict=True)]
    assert [(s.file, s.patient, s.label) for s in cohort.samples] == expected

    dataset = Dataset(cohort, CropGeometry((64,), 64, "random", 64, 64, 0.3))
    assert find_duplicates(dataset) == []
    for image, (x, y, size, _) in zip(dataset.images, BOXES.values(), strict=True):
        offsets = image.centers + image.image.origin - (x, y)
        assert len(offsets) >= 9 and offsets.min() > 0 and offsets.max() < size


def test_single_core_is_not_read_as_the_whole_slide(directory):
    (sample,) = read_cohort(write_table(directory / "cores.csv", [HEADER, ROWS[2]])).samples
    assert sample.slide_labels.core == "A-3"


def test_core_column_may_number_biopsies(tmp_path):
    slides.write_svs(tmp_path / "a.svs", slides.draw_tissue(LABELS[0]))
    table = write_table(tmp_path / "t.csv", [HEADER, ("a.svs", 1, "P1", "x")])
    assert read_cohort(table).samples[0].is_whole_slide
    write_cores(tmp_path / "a.geojson", {"1": (0, 0, 99, 99)})
    with pytest.raises(InputError, match="could number biopsies"):
        read_cohort(table)
    (tmp_path / "a.geojson").unlink()
    write_table(table, [HEADER, ("a.svs", 1, "P1", "x"), ("a.svs", 2, "P2", "y")])
    with pytest.raises(InputError, match=r"cores of a\.svs, which have no annotation file"):
        read_cohort(table)


@pytest.mark.parametrize(
    ("core", "message"),
    [
        ("C9", "no polygon called 'C9'"),
        ("", "rows without one"),
        ("A1", "contradict each other"),
        ("A-1", "one core in two rows"),
        ("moved", r"(?s)overlap.*#A-1 and tma.svs#moved"),
    ],
)
def test_rows_that_name_no_distinct_core_are_rejected(directory, core, message):
    rows = [HEADER, *ROWS, ("tma.svs", core, "P9", LABELS[0])]
    with pytest.raises(InputError, match=message):
        read_cohort(write_table(directory / "cores.csv", rows))


@pytest.mark.usefixtures("without_page")
def test_cores_are_trained_on_evaluated_and_predicted_alike(directory, tmp_path):
    table = write_table(directory / "training.csv", [HEADER, *ROWS[:4]])
    config = create_quick_config(table, data__mpp=None, train__steps=2, split__scheme="all")
    run = bach_jax.train(config, tmp_path / "run").path
    table = write_table(directory / "cores.csv", [HEADER, *ROWS[3:6]])
    result = bach_jax.evaluate(run, table, tmp_path / "a")
    evaluated = result.predictions
    assert result.metrics["photos"] == 2  # A-4 was trained on

    write_table(table, [row[:3] for row in (HEADER, *ROWS[3:6])])
    predicted = bach_jax.predict(run, table, tmp_path / "b")
    assert list(predicted.core + " " + predicted.patient) == ["A-4 P3", "B-1 P4", "B-2 P5"]
    np.testing.assert_allclose(predicted.p_cords_smooth, evaluated.p_cords_smooth, atol=1e-5)
    assert (tmp_path / "b/tma/B-1.html").exists()
