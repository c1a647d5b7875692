"""Directory layouts, label tables and annotation files from other labs."""

import gzip
import shutil
import zipfile

import numpy as np
import pytest
from support import generated_images, slides

from bach_jax.cohorts.cohort import read_cohort
from bach_jax.cohorts.labels import LabelMapping
from bach_jax.cohorts.slide_labels import get_point_labels
from bach_jax.core.errors import InputError
from bach_jax.datasets.dataset import Dataset
from bach_jax.images.crops import CropGeometry

BOX = slides.get_corners(8, 8, 40, 40)


def write_tree(root, parents, children):
    return generated_images.write_images(
        root, [f"{parent}/{child}/1.png" for parent in parents for child in children]
    )


@pytest.mark.parametrize(
    ("parents", "children", "classes"),
    [
        (["40X", "100X"], ["x", "y"], ("x", "y")),
        (["mag_10", "mag_20"], ["x", "y"], ("x", "y")),
        (["hospital_A", "hospital_B"], ["x", "y"], ("x", "y")),
        (["patient1", "patient2"], ["x", "y"], ("x", "y")),
        ([f"1025{n}" for n in range(6)], ["0", "1"], ("0", "1")),
        (["0", "1"], [f"1025{n}" for n in range(6)], ("0", "1")),
        (["x", "y"], ["40X", "100X"], ("x", "y")),
        (["benign", "malignant"], ["left", "right"], ("benign", "malignant")),
        (["type1", "type2"], ["."], ("type1", "type2")),
        (["benign_case", "tumor_case"], ["."], ("benign_case", "tumor_case")),
        (["wrapper"], list("012345"), tuple("012345")),
        (["benign"], ["case1", "case2"], ("benign",)),
        (["raw", "normalized"], ["benign/P1", "malignant/P2"], ("benign", "malignant")),
        (["benign", "malignant"], ["ER_positive", "ER_negative"], ("benign", "malignant")),
        (["p53_mutant", "p53_wildtype"], ["P1", "P2"], ("p53_mutant", "p53_wildtype")),
        (["p16_pos", "p16_neg"], ["."], ("p16_neg", "p16_pos")),
    ],
)
def test_class_level_is_detected(tmp_path, parents, children, classes):
    assert read_cohort(write_tree(tmp_path, parents, children)).classes == classes


@pytest.mark.parametrize(
    ("parents", "children", "message"),
    [
        (["train_set", "test_set"], ["x", "y"], "already split into test_set, train_set"),
        (["Training Data", "val"], ["."], "already split"),
        (["fold1", "fold2"], ["x", "y"], "already split"),
        (["40X", "100X"], ["."], "contain no class directories"),
        (["case1", "case2"], ["."], "contain no class directories"),
        (["Porto", "Leeds"], ["benign", "malignant"], "could be Leeds, Porto, or"),
        (["Porto", "Leeds_Cancer_Centre"], ["benign", "malignant"], "below them, benign, mal"),
        (["cancer_2019", "cancer_2020"], ["ductal", "lobular"], "below them, ductal, lobular"),
        (["Porto", "Leeds"], ["40X/benign", "40X/malignant"], "below them, benign, malignant"),
    ],
)
def test_ambiguous_layout_is_rejected(tmp_path, parents, children, message):
    with pytest.raises(InputError, match=message):
        read_cohort(write_tree(tmp_path, parents, children))


def test_suggested_patterns_select_their_levels(tmp_path):
    with pytest.raises(InputError) as error:
        read_cohort(write_tree(tmp_path / "in", ["Porto", "Leeds"], ["x", "y"]).parent)
    suggested_patterns = str(error.value).split("'")[1::2]
    actual = [read_cohort(tmp_path, target=pattern).classes for pattern in suggested_patterns]
    assert actual == [("Leeds", "Porto"), ("x", "y")]


def write_slide(path, polygons=None, write=slides.write_asap, directory=None):
    slides.write_svs(path, generated_images.draw_image(len(str(path)), 64, 64))
    if polygons is None:
        return path
    (directory or path.parent).mkdir(parents=True, exist_ok=True)
    return write((directory or path.parent) / path.name, [(label, BOX, []) for label in polygons])


def read_slide_classes(root, **options):
    """Return each slide's classes, with an asterisk on one that covers the whole slide."""
    actual = {}
    for sample in read_cohort(root, **options).samples:
        actual.setdefault(sample.source.path.stem, []).append(
            sample.label + "*" * sample.is_whole_slide
        )
    return actual


@pytest.mark.parametrize(
    "text",
    [
        "case_id,slide_id,label\np0,s0,x\np1,s1.v2,y",
        "patient,slide,label\np0,s0,x\np1,S1.V2,y",
        "labels,images\nx,s0.svs\ny,s1.v2.svs",
        "id,class\nscans/s0,x\nscans/s1.v2,y",
    ],
)
def test_label_tables_of_other_tools_are_read(tmp_path, text):
    write_slide(tmp_path / "scans/s0.svs"), write_slide(tmp_path / "scans/s1.v2.svs")
    (tmp_path / "t.csv").write_text(text)
    assert read_slide_classes(tmp_path / "t.csv") == {"s0": ["x*"], "s1.v2": ["y*"]}


@pytest.mark.parametrize("text", ["patient,slide,er_status\np,s0,x", "slide,er_status\ns0.svs,x"])
def test_unknown_label_column_and_ambiguous_slide_name_are_rejected(tmp_path, text):
    write_slide(tmp_path / "a/s0.svs")
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=r"Set data\.target .*: er_status"):
        read_cohort(tmp_path / "t.csv")
    assert read_slide_classes(tmp_path / "t.csv", target="er_status") == {"s0": ["x*"]}
    write_slide(tmp_path / "b/s0.svs")
    with pytest.raises(InputError, match=r"could be .*a/s0\.svs or .*b/s0\.svs"):
        read_cohort(tmp_path / "t.csv", target="er_status")


@pytest.mark.parametrize("write", slides.ANNOTATION_WRITERS)
@pytest.mark.parametrize("as_table", [False, True])
def test_annotations_in_a_separate_directory_are_used(tmp_path, write, as_table):
    write_slide(tmp_path / "normal/n.svs")
    file = write_slide(tmp_path / "tumour/t.svs", ["Tumor"], write, tmp_path / "lesion_annotations")
    (tmp_path / "manifest.json").write_text('{"made": 2020}')
    root = tmp_path / "t.csv" if as_table else tmp_path
    (tmp_path / "t.csv").write_text("slide,label\nn,normal\nt,tumour")
    assert read_slide_classes(root) == {"n": ["normal*"], "t": ["Tumor"]}

    file.with_name(file.name + ".gz").write_bytes(gzip.compress(file.read_bytes()))
    file.unlink()
    assert read_slide_classes(root) == {"n": ["normal*"], "t": ["Tumor"]}


def test_slides_with_equal_names_match_annotations_by_directory(tmp_path):
    for label in ("x", "y"):
        write_slide(
            tmp_path / f"slides/{label}/1.svs", [label], directory=tmp_path / f"xml/{label}"
        )
    samples = read_cohort(tmp_path).samples
    assert [(s.source.path.parent.name, s.label) for s in samples] == [("x", "x"), ("y", "y")]
    shutil.move(tmp_path / "xml/x/1.xml", tmp_path / "xml")
    with pytest.raises(InputError, match="could belong to"):
        read_cohort(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        *("t_annotations.xml", "t.xml.bz2", "outlines.zip", "lesions.tar.gz", "t.svs.ndpa"),
        *("t.cz", "rois/t.csv"),
    ],
)
def test_unusable_annotation_files_raise_or_warn(tmp_path, name, caplog):
    file = write_slide(tmp_path / "tumor/t.svs", ["Tumor"])
    write_slide(tmp_path / "normal/n.svs", ["normal"])
    (tmp_path / name).parent.mkdir(exist_ok=True)
    if name.endswith(".zip"):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.write(file, "other.xml")
    else:
        shutil.copy(file, tmp_path / name)
    read_cohort(tmp_path)
    assert name in caplog.text
    file.unlink()  # now all of t.svs would be labeled tumor
    with pytest.raises(InputError, match=f"(?s)are not used.*t.svs.*{name}"):
        read_cohort(tmp_path)


@pytest.mark.parametrize("classes", [("benign", "invasive"), ("luminal", "basal")])
def test_unlabeled_polygons_take_the_class_of_their_directory(tmp_path, classes):
    for name in classes:
        write_slide(tmp_path / f"{name}/{name}.svs", [""], slides.write_imagescope)
    assert {k: [v[0].lower()] for k, v in read_slide_classes(tmp_path).items()} == {
        c: [c] for c in classes
    }


@pytest.mark.parametrize(
    "directories", [("case1", "case2"), ("batch1", "batch2"), ("Porto", "Leeds")]
)
def test_non_class_directories_do_not_label_polygons(tmp_path, directories):
    (
        write_slide(tmp_path / f"{directories[0]}/a.svs", ["x", "y"]),
        write_slide(tmp_path / f"{directories[1]}/b.svs", [""]),
    )
    with pytest.raises(InputError, match="take their slide's") as error:
        read_cohort(tmp_path)
    assert "=CLASS" not in str(error.value)


def test_label_on_slides_of_several_classes_gets_no_single_class_remedy(tmp_path):
    for name in ("benign", "invasive"):
        write_slide(tmp_path / f"{name}/{name}.svs", ["ROI"])
    with pytest.raises(InputError, match=r"'ROI=\*'") as error:
        read_cohort(tmp_path, label_mapping=LabelMapping(classes=["Benign", "Invasive"]))
    assert "=CLASS" not in str(error.value)
    actual = read_slide_classes(tmp_path, label_mapping=LabelMapping("ROI=*"))
    assert actual == {"benign": ["Benign"], "invasive": ["Invasive"]}


@pytest.mark.parametrize(
    "label_mapping", [LabelMapping("DCIS=InSitu"), LabelMapping(unmarked="Normal")]
)
def test_annotation_settings_are_rejected_without_annotations(tmp_path, label_mapping):
    with pytest.raises(InputError, match=r"[Ll]eave it out"):
        read_cohort(write_tree(tmp_path, ["x", "y"], ["."]), label_mapping=label_mapping)


def test_annotation_without_tissue_is_reported(tmp_path, caplog):
    path = slides.write_svs(tmp_path / "a.svs", slides.draw_section())
    rings = slides.get_corners(*slides.TISSUE_BOXES[0]), slides.get_corners(1000, 50, 99, 99)
    slides.write_qupath(path, [("x", ring, []) for ring in rings])
    Dataset(read_cohort(tmp_path), CropGeometry((64,), 64, "random", 64, 64, 0.3))
    assert "contain no tissue and are ignored:\n  x, from x 1000 and y 50" in caplog.text


def test_skipped_files_are_counted_in_a_warning(tmp_path, caplog):
    write_tree(tmp_path, ["x", "y"], ["."])
    for number in range(7):
        (tmp_path / f"x/{number}.heic").write_bytes(b"unknown")
    read_cohort(tmp_path)
    assert "Skipped 7 of the files" in caplog.text
    assert "7 .heic" in caplog.text


def test_label_shared_across_classes_requires_data_labels(tmp_path):
    write_slide(tmp_path / "normal/n.svs")
    for name in ("ductal", "lobular"):
        write_slide(tmp_path / f"{name}/{name}.svs", ["Layer 1"])
    with pytest.raises(InputError, match="drawn on slides of ductal, lobular"):
        read_cohort(tmp_path)
    for name, classes in (("*", ("ductal", "lobular")), ("Layer 1", ("Layer 1",))):
        actual = read_cohort(tmp_path, label_mapping=LabelMapping(f"Layer 1={name}"))
        assert actual.classes == (*classes, "normal")


def test_run_inside_the_data_directory_is_ignored(run, tmp_path, caplog):
    write_slide(tmp_path / "normal/n.svs"), write_slide(tmp_path / "tumor/t.svs")
    shutil.copytree(run.path, tmp_path / "runs/mine")
    assert read_slide_classes(tmp_path) == {"n": ["normal*"], "t": ["tumor*"]}
    assert "Skipped" not in caplog.text


@pytest.mark.parametrize(
    ("table", "start"), [("t.csv", ""), ("meta/t.csv", "../"), ("../elsewhere/t.csv", "{}/")]
)
def test_table_finds_nearby_annotations_beside_previews(tmp_path, table, start, caplog):
    root = tmp_path / "data"
    write_slide(root / "normal/n.svs")
    write_slide(root / "tumor/t.svs", ["Tumor"], directory=root / "annotations")
    write_slide(root / "tumor/unlisted.svs", ["Tumor"], directory=root / "annotations")
    generated_images.write_images(root, ["annotations/t.png"])
    (root / "normal/n.h5").write_bytes(b"features")
    (root / table).parent.mkdir(exist_ok=True)
    start = start.format(root)
    (root / table).write_text(f"path,label\n{start}normal/n.svs,normal\n{start}tumor/t.svs,tumor")
    assert read_slide_classes(root / table) == {"n": ["normal*"], "t": ["Tumor"]}
    assert "2 files have a slide's name, and are not read" in caplog.text
    assert "n.h5" in caplog.text


@pytest.mark.parametrize("column_name", ["xml_path", "GeoJSON file", "annotations_path"])
def test_alternative_annotation_column_names(tmp_path, column_name):
    write_slide(tmp_path / "n.svs")
    write_slide(tmp_path / "t.svs", ["tumor"]).rename(tmp_path / "drawn.xml")
    (tmp_path / "t.csv").write_text(f"path,label,{column_name}\nn.svs,x,NA\nt.svs,tumor,drawn.xml")
    assert read_slide_classes(tmp_path / "t.csv") == {"n": ["x*"], "t": ["tumor"]}


def write_framed_slides(root, inner):
    """Write slides of two classes, each with an unlabeled box around a labeled one."""
    for name in ("tumor", "normal"):
        polygons = [("", slides.get_corners(0, 0, 60, 60), []), (inner or name.title(), BOX, [])]
        slides.write_qupath(write_slide(root / f"{name}/{name}.svs"), polygons)


def get_edge_and_center_labels(root, renames=None):
    samples = read_cohort(root, label_mapping=LabelMapping(renames)).samples
    actual = get_point_labels(np.array([(2.0, 2.0), (20.0, 20.0)]), samples[-1].slide_labels)
    return [label.lower() for label in actual]


def test_unlabeled_frame_around_the_slide_class_is_skipped(tmp_path, caplog):
    write_framed_slides(tmp_path, None)
    assert get_edge_and_center_labels(tmp_path) == ["", "tumor"]
    assert "unlabeled frames around tumor (1)" in caplog.text


def test_unlabeled_polygon_around_another_class_requires_data_labels(tmp_path):
    write_framed_slides(tmp_path, "Benign")
    with pytest.raises(InputError, match=r"no label around Benign.*'='.*'=\*'"):
        read_cohort(tmp_path)
    assert get_edge_and_center_labels(tmp_path, "=") == ["", "benign"]
    assert get_edge_and_center_labels(tmp_path, "=*") == ["tumor", "benign"]


def test_slide_label_with_a_trailing_asterisk_is_a_class(tmp_path):
    write_slide(tmp_path / "a.svs")
    (tmp_path / "t.csv").write_text("path,label\na.svs,G2*")
    assert read_slide_classes(tmp_path / "t.csv") == {"a": ["G2**"]}


def test_qupaths_ignored_classes_are_ignored_unless_renamed(tmp_path):
    write_framed_slides(tmp_path, "Ignore*")
    assert read_cohort(tmp_path).classes == ("normal", "tumor")
    assert get_edge_and_center_labels(tmp_path) == ["tumor", ""]
    assert get_edge_and_center_labels(tmp_path, "Ignore*=fold,=*") == ["tumor", "fold"]


@pytest.mark.parametrize("as_zip", [False, True])
def test_masks_and_previews_are_excluded_and_counted(tmp_path, as_zip, caplog):
    kept = ["x/a.png", "x/b_label.png", "y/c.png", "y/c_2.png"]
    extra = ["x/a_mask.png", "x/a.gradcam.png", "y/c_label.jpg", "y/mask_c.png", "masks/a.png"]
    root = generated_images.write_images(tmp_path / "data", kept + extra)
    root = shutil.make_archive(root, "zip", root) if as_zip else root
    assert [sample.file for sample in read_cohort(root).samples] == kept
    assert "Left out 5 of the images" in caplog.text


def test_slide_mask_and_preview_are_excluded(tmp_path):
    write_slide(tmp_path / "x/a.svs"), write_slide(tmp_path / "x/a_mask.tif")
    generated_images.write_images(tmp_path, ["x/a.png"])
    assert [sample.file for sample in read_cohort(tmp_path).samples] == ["x/a.svs"]
