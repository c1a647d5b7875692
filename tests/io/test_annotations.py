import json
import random

import numpy as np
import pytest
from matplotlib.path import Path as Polygon
from support import slides

from bach_jax.cohorts.labels import LabelMapping
from bach_jax.cohorts.slide_labels import SlideLabels, get_point_labels
from bach_jax.core.errors import InputError
from bach_jax.io import annotations
from bach_jax.io.annotations import Annotations, LabeledPolygon, read_annotations

POLYGONS = [
    ("Invasive é", slides.get_corners(0, 0, 100, 100), [slides.get_corners(10, 10, 20, 20)]),
    ("Benign", slides.get_corners(50, 50, 20, 20), []),
]


def get_labels(path, *points):
    return get_point_labels(
        np.array(points, float), SlideLabels(path, read_annotations(path), "")
    ).tolist()


@pytest.mark.parametrize("write", slides.ANNOTATION_WRITERS)
def test_holes_are_excluded_and_the_inner_polygon_takes_precedence(tmp_path, write):
    path = write(tmp_path / "a", POLYGONS)
    assert get_labels(path, (5, 5), (20, 20), (60, 60), (105, 5)) == [
        "Invasive é",
        "",
        "Benign",
        "",
    ]


@pytest.mark.parametrize("seed", range(10))
def test_point_labels_match_matplotlib_for_self_intersecting_polygons(seed):
    rng = np.random.default_rng(seed)
    ring, hole, points = rng.random((9, 2)), rng.random((4, 2)), rng.random((500, 2))
    actual = get_point_labels(
        points, SlideLabels(None, Annotations([LabeledPolygon("a", ring, [hole])], True), "b")
    )
    is_inside = Polygon(ring).contains_points(points) & ~Polygon(hole).contains_points(points)
    assert actual.tolist() == np.where(is_inside, "a", "b").tolist()


def test_imagescope_ellipses_rectangles_attributes_and_encodings(tmp_path):
    def format_region(kind, inner="", points=((0, 0), ("100,5", 100))):
        vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in points)
        return f'<Region Type="{kind}" Text="">{inner}<Vertices>{vertices}</Vertices></Region>'

    value = '<Attributes><Attribute Name="1" Value="In situ carcinoma"/></Attributes>'
    regions = (
        format_region(2, value)
        + format_region(4, points=[(0, 0)] * 3)
        + format_region(1, points=((200, 0), (300, 9)))
    )
    text = f'<Annotations><Annotation Name="Layer"><Regions>{regions}</Regions></Annotation></Annotations>'  # noqa: E501
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "a.xml").write_text(text, encoding)
        actual = get_labels(tmp_path / "a.xml", (50, 50), (3, 3), (299, 8))
        assert actual == ["In situ carcinoma", "", "Layer"]


def test_reads_files_exported_by_real_programs(real_data):
    files = [*(real_data / "annotations").iterdir(), *(real_data / "slides").glob("*.xml")]
    assert {p.stem: [o.label for o in read_annotations(p).polygons] for p in files} == {
        "asap-polygon": [""],
        "dlup_qupath05": ["UT", "I", "I"],
        "qupath-brush": ["brush"],
        "qupath-point": [],
        "qupath-polygon": ["polygon"],
        "qupath-polygon-cell-classified": ["Cell", "Cell", "Nucleus", "Nucleus"],
        "A03_region0": ["Carcinoma in situ"],
        "A03_region8": ["Invasive carcinoma"],
    }


def test_bach_spellings_map_to_its_classes_and_unknown_labels_are_listed(tmp_path):
    spellings = [
        "Benign",
        "Carcinoma in situ",
        "In situ carcinoma",
        "Invasive carcinoma",
        "Carcinoma invasive",
    ]

    def resolve_classes(labels, image_labels=(), setting=""):
        files = {label: tmp_path / f"{'a' if label in spellings else 'b'}.xml" for label in labels}
        return LabelMapping(setting).resolve_classes(files, image_labels, {})

    assert list(resolve_classes(spellings).values()) == [
        "Benign",
        *["InSitu"] * 2,
        *["Invasive"] * 2,
    ]
    with pytest.raises(InputError, match=r"(?s)2 labels.*'DCIS' in b.xml: NO CLASS.*'Benign' in a"):
        resolve_classes([*spellings, "DCIS", ""])
    classes = resolve_classes([*spellings, "DCIS", ""], setting="dcis=in situ, =")
    assert (classes["DCIS"], classes[""]) == ("InSitu", "")
    with pytest.raises(InputError, match="'Cancer' in"):
        resolve_classes(["Cancer", "stroma"], ["Tumour", "Stroma"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "laughs.xml",
            '<!DOCTYPE a [<!ENTITY b "bb"><!ENTITY c "&b;&b;">]><Annotations>&c;</Annotations>',
        ),
        (
            "outside.xml",
            '<!DOCTYPE a [<!ENTITY b SYSTEM "secret.txt">]><Annotations>&b;</Annotations>',
        ),
        ("other.xml", "<html/>"),
        ("deep.json", "[" * 200_000),
        (
            "nan.json",
            json.dumps({"geometry": {"type": "Polygon", "coordinates": [[[np.nan, 1]] * 4]}}),
        ),
        (
            "huge.json",
            json.dumps({"geometry": {"type": "Polygon", "coordinates": [[[10**400, 1]] * 4]}}),
        ),
    ],
    ids=lambda value: value[:12],
)
def test_crafted_files_are_refused(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name} is damaged"):
        read_annotations(tmp_path / name)


def test_oversized_file_is_refused(tmp_path):
    with (tmp_path / "a.xml").open("wb") as file:
        file.truncate(annotations.MAX_BYTES + 1)
    with pytest.raises(InputError, match="over 50 MB"):
        read_annotations(tmp_path / "a.xml")


@pytest.mark.parametrize("write", slides.ANNOTATION_WRITERS)
def test_mutated_file_is_read_or_raises_input_error(tmp_path, write):
    path, rng = write(tmp_path / "a", POLYGONS), random.Random(0)
    original, error_count = path.read_bytes(), 0
    for _ in range(400):
        data = bytearray(original)
        start = rng.randrange(len(data))
        replacement = rng.choice(
            [b"", b"[]", b"null", b"1e999", b'"', b"-", b"{}", rng.randbytes(2), b"7"]
        )
        data[start : start + rng.randrange(12)] = replacement
        path.write_bytes(data)
        try:
            assert len(get_labels(path, (5, 5))) == 1
        except InputError:
            error_count += 1
    assert 0 < error_count < 400


def write_layers(tmp_path, *layers):
    """Each layer is its attributes' XML and its regions, as (attributes, ring)."""
    text = ""
    for header, tag, regions in layers:
        text += f"<Annotation {header}<Regions>"
        for attributes, ring in regions:
            vertices = "".join(f'<{tag} X="{x}" Y="{y}"/>' for x, y in ring)
            text += f"<Region {attributes}><Vertices>{vertices}</Vertices></Region>"
        text += "</Regions></Annotation>"
    (tmp_path / "a.xml").write_text(f"<Annotations>{text}</Annotations>")
    return tmp_path / "a.xml"


def test_a_layers_label_may_be_the_name_of_its_attribute(tmp_path):
    layers = [
        (
            f'Name="{name}"><Attributes><Attribute Name="{attribute}" Value=""/></Attributes>',
            "Vertex",
            [("", slides.get_corners(10 * i, 0, 9, 9))],
        )
        for i, (name, attribute) in enumerate([("", "x"), ("Layer 2", "y"), ("", "Description")])
    ]
    assert [o.label for o in read_annotations(write_layers(tmp_path, *layers)).polygons] == [
        *"xy",
        "",
    ]


@pytest.mark.parametrize(
    ("tag", "kind"), [("Vertex", "1"), ("Vertex", "2"), ("V", "Polygon"), ("V", "Rectangle")]
)
def test_region_with_explicit_vertices_keeps_them(tmp_path, tag, kind):
    l_shape = [(0, 0), (10, 0), (10, 90), (100, 90), (100, 100), (0, 100)]
    path = write_layers(tmp_path, ('Name="x">', tag, [(f'Type="{kind}"', l_shape)]))
    assert get_labels(path, (5, 50), (50, 95), (50, 50)) == ["x", "x", ""]


def test_reads_rotated_rectangles_and_halo_shapes(tmp_path):
    tilted = [('Type="1"', [(0, 10), (10, 0), (100, 90), (90, 100)])]
    halo = [
        ('Type="Rectangle"', [(200, 0), (300, 100)]),
        ('Type="Ellipse" NegativeROA="1"', [(210, 10), (290, 90)]),
        ('Type="Ruler"', [(0, 0), (9, 9)]),
    ]
    path = write_layers(tmp_path, ('Name="x">', "Vertex", tilted), ('Name="y">', "V", halo))
    assert get_labels(path, (50, 50), (90, 10), (212, 12), (250, 50)) == ["x", "", "y", ""]
    assert read_annotations(path).skipped_summary == "points and lines (1)"


@pytest.mark.parametrize("island", ["x", "y"])
def test_polygon_inside_a_hole_is_labeled(tmp_path, island):
    outer, hole, inner = (slides.get_corners(n, n, 100 - 2 * n, 100 - 2 * n) for n in (0, 20, 40))
    layer = [('Text="x"', outer), ('NegativeROA="1"', hole), (f'Text="{island}"', inner)]
    files = [slides.write_asap(tmp_path / "b", [("x", outer, [hole]), (island, inner, [])])]
    for path in [*files, write_layers(tmp_path, (">", "Vertex", layer))]:
        assert get_labels(path, (10, 10), (30, 30), (50, 50)) == ["x", "", island]


def test_camelyon16_groups_map_to_tumor_and_exclusion(tmp_path):
    boxes = {"_0": (0, 0, 50, 50), "_1": (60, 0, 9, 9), "_2": (10, 10, 9, 9)}
    polygons = [(group, slides.get_corners(*box), []) for group, box in boxes.items()]
    path = slides.write_asap(tmp_path / "a", polygons)
    assert get_labels(path, (5, 5), (65, 5), (15, 15)) == ["Tumor", "Tumor", ""]


def test_qupath_children_are_read_and_its_grids_are_skipped(tmp_path):
    def create_feature(kind, label, size, *children):
        ring = slides.get_corners(0, 0, size, size)
        properties = {"classification": {"name": label}, "childObjects": children}
        return {
            "id": kind,
            "geometry": {"type": "Polygon", "coordinates": [[*ring, ring[0]]]},
            "properties": properties | ({} if kind.startswith("Path") else {"objectType": kind}),
        }

    duct = create_feature(
        "annotation",
        "y",
        20,
        create_feature("PathTileObject", "t", 5),
        create_feature("tile", "t", 6),
    )
    core = create_feature("tmaCore", "A-1", 90, create_feature("annotation", "x", 50, duct))
    (tmp_path / "a.geojson").write_text(json.dumps([core]))
    assert get_labels(tmp_path / "a.geojson", (2, 2), (30, 30), (70, 70)) == ["y", "x", ""]
    assert read_annotations(tmp_path / "a.geojson").skipped_summary == "TMA cores (1), tiles (2)"


@pytest.mark.parametrize(
    ("properties", "label", "skipped_summary"),
    [
        ({"label": "x"}, "x", ""),
        ({"Class": "x", "label": None, "name": "Region 1"}, "x", ""),
        ({"class_name": "x"}, "x", ""),
        ({"label": 0}, "0", ""),
        ({"label": 17, "name": "x"}, "x", ""),
        ({"classification": {"name": "3"}, "name": "x"}, "3", ""),
        ({"tissue": "x"}, "", "the property tissue of polygons with no label (1)"),
    ],
)
def test_label_properties_of_other_programs_are_read_or_reported(
    tmp_path, properties, label, skipped_summary
):
    geometry = {"type": "Polygon", "coordinates": [slides.get_corners(0, 0, 9, 9)]}
    (tmp_path / "a.json").write_text(json.dumps({"geometry": geometry, "properties": properties}))
    actual = read_annotations(tmp_path / "a.json")
    assert (actual.polygons[0].label, actual.skipped_summary) == (label, skipped_summary)


def test_negative_region_applies_to_other_layers_only_if_it_misses_its_layer(tmp_path):
    def create_box(x, size, attributes=""):
        return attributes, slides.get_corners(x, x, size, size)

    negative = 'NegativeROA="1"'
    path = write_layers(
        tmp_path,
        ('Name="x">', "Vertex", [create_box(0, 100)]),
        ('Name="y">', "Vertex", [create_box(10, 30), create_box(20, 10, negative)]),
        ('Name="exclude">', "Vertex", [create_box(60, 10, negative)]),
    )
    assert get_labels(path, (5, 5), (15, 15), (25, 25), (65, 65)) == ["x", "y", "x", ""]


@pytest.mark.parametrize(
    ("layer", "labels"), [("tumor", ["tumor"] * 2), ("Grade", ["1", "2"]), ("Layer 1", ["1", "2"])]
)
def test_numbers_on_regions_do_not_replace_the_class_of_their_layer(tmp_path, layer, labels):
    regions = [(f'Text="{n}"', slides.get_corners(10 * n, 0, 9, 9)) for n in (1, 2)]
    path = write_layers(tmp_path, (f'Name="{layer}">', "Vertex", regions))
    assert [polygon.label for polygon in read_annotations(path).polygons] == labels
