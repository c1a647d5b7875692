"""Slides in which every tile has its own color, with feature files and a table for them."""

import h5py
import numpy as np

from support.cohort_files import write_table
from support.slides import write_svs

TILE_SIZE, GRID_SHAPE = 128, (2, 3)
COORDS = TILE_SIZE * np.argwhere(np.ones(GRID_SHAPE))[:, ::-1]


def get_colors(slide_index):
    """Return uint8 [tiles, 3]."""
    return np.random.default_rng(slide_index).integers(30, 220, (len(COORDS), 3), np.uint8)


def draw_slide(slide_index):
    return get_colors(slide_index).reshape(*GRID_SHAPE, 3).repeat(TILE_SIZE, 0).repeat(TILE_SIZE, 1)


def write_features(path, features, coords=None, name="features", **attributes):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file[name] = np.asarray(features, np.float32)
        file.attrs.update(attributes)
        if coords is not None:
            file["coords"] = coords
    return path


def write_cohort(directory, slide_count=24):
    """Each patient has two slides. The features separate `hospital`, and not `label`."""
    rows = [["slide_id", "patient", "label", "hospital", "age", "=note"]]
    for index in range(slide_count):
        patient = index // 2
        features = np.random.default_rng(index).standard_normal((len(COORDS), 16))
        features[:, patient % 2] += 20
        write_features(directory / f"features/s{index}.h5", features, COORDS)
        write_svs(directory / f"slides/s{index}.svs", draw_slide(index))
        label, hospital = ("normal", "tumor")[patient // 2 % 2], ("A", "<b>B")[patient % 2]
        age = 30 + patient if patient else "NA"
        rows.append([f"s{index}", f"p{patient}", label, hospital, age, "=1+1"])
    table = write_table(directory / "table.csv", rows)
    return {"features": directory / "features", "table": table, "slides": directory / "slides"}
