"""The targets, loss and calibration of classification, and what class names imply."""

import numpy as np
import optax
import pytest
from scipy.special import softmax
from support.classification import create_classification

from bach_jax.core.errors import InputError
from bach_jax.io import bach
from bach_jax.tasks.class_map import ClassMap
from bach_jax.tasks.class_order import find_cancer_classes, find_negative_class, rank_by_severity


def draw_calibrated_logits(count):
    """Return logits [count, 3], and targets drawn from their softmax."""
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (count, 3))
    return logits, rng.multinomial(1, softmax(logits, axis=1)).argmax(axis=1)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_the_default_loss_matches_optax(smoothing):
    task = create_classification("abc", {"train.label_smoothing": smoothing})
    logits, _ = draw_calibrated_logits(4)
    expected = optax.softmax_cross_entropy(
        logits, optax.smooth_labels(np.eye(3)[[2, 0, 1, 0]], smoothing)
    )
    np.testing.assert_allclose(task.loss(logits, np.array([2, 0, 1, 0])), expected, atol=1e-6)


def test_calibration_recovers_a_scale_and_a_pooling_parameter():
    logits, targets = draw_calibrated_logits(4000)
    noise = np.random.default_rng(1).normal(size=logits.shape)
    calibration = create_classification("abc").fit_calibration(
        lambda parameters: 4 * (logits + (parameters[0] - 0.5) * noise), targets, parameter_count=1
    )
    assert calibration.scale == pytest.approx(0.25, rel=0.05)
    assert calibration.parameters == pytest.approx([0.5], abs=0.08)


def test_the_prior_bounds_the_scale_of_separable_logits():
    targets = np.arange(10) % 2
    calibration = create_classification("ab").fit_calibration(lambda _: np.eye(2)[targets], targets)
    assert 1 < calibration.scale < 5


def test_cancer_classes_exist_only_beside_other_classes():
    assert find_cancer_classes(bach.CLASSES) == [2, 3]
    assert find_cancer_classes(["Tumour", "stroma", "fat"]) == [0]
    assert find_cancer_classes(["InSitu", "Invasive"]) == []


def test_merged_classes_have_an_order_only_if_their_members_are_adjacent():
    adjacent = ClassMap.parse("x=Normal+Benign,y=InSitu+Invasive", bach.CLASSES[::-1])
    assert (adjacent.classes, adjacent.rank_merged_classes()) == (["y", "x"], [1, 0])
    interleaved = ClassMap.parse("x=Normal+InSitu,y=Benign+Invasive", bach.CLASSES)
    assert interleaved.rank_merged_classes() is None


@pytest.mark.parametrize(
    ("negative", "positive"),
    [
        *((name, "MUT") for name in ("WT", "wild-type", "Wild Type", "TP53_wt", "KRAS WT")),
        *[("MSS", "MSI"), ("nonMSIH", "MSIH"), ("pMMR", "dMMR"), ("MSI-L", "MSI-H")],
        *[("HER2-", "HER2+"), ("ER negative", "ER positive"), ("no", "yes"), ("0", "1")],
        *[("non-tumour", "tumour"), ("stroma", "cancer"), ("other", "lobular"), ("low", "high")],
        *[("normal", "benign"), ("benign", "DCIS"), ("unmethylated", "methylated")],
    ],
)
def test_common_negative_names_are_ranked_in_either_order(negative, positive):
    assert rank_by_severity([negative, positive]) == [0, 1]
    assert rank_by_severity([positive, negative]) == [1, 0]


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (["Benign", "Carcinoma in situ", "Invasive", "Normal"], [1, 2, 3, 0]),
        (["grade 3", "benign", "Grade_1"], [2, 0, 1]),
        (["high grade", "low grade", "normal"], [2, 1, 0]),
        (["LUAD", "LUSC", "normal"], None),
        (["luminal", "triple negative"], None),
        (["0", "1", "2"], None),
    ],
)
def test_only_names_that_imply_an_order_get_one(classes, expected):
    assert rank_by_severity(classes) == expected


def test_the_negative_class_is_found_by_name():
    assert find_negative_class(["MSI", "MSS"]) == 1
    assert find_negative_class(["basaloid", "keratinizing", "non-keratinizing"]) is None


def test_data_positive_must_be_one_of_two_classes():
    create_classification(["InSitu", "Invasive"], {"data.positive": "in situ"}).check_settings()
    with pytest.raises(InputError, match="Set it to LUAD or LUSC"):
        create_classification(["LUAD", "LUSC"], {"data.positive": "LUSK"}).check_settings()
    with pytest.raises(InputError, match="is for two classes"):
        create_classification(bach.CLASSES, {"data.positive": "Benign"}).check_settings()


@pytest.mark.parametrize(
    ("labels", "members"),
    [
        ("DCIS=in situ,Fat=,ROI=*", {name: [name] for name in bach.CLASSES}),
        (
            "x=Invasive+InSitu",
            {"Normal": ["Normal"], "Benign": ["Benign"], "x": ["InSitu", "Invasive"]},
        ),
        (
            "no=Normal+Benign+InSitu,yes=Invasive",
            {"no": list(bach.CLASSES[:3]), "yes": ["Invasive"]},
        ),
        (
            "ok=Normal+Benign,DC=InSitu+Invasive,LC=InSitu+Invasive",
            {"ok": ["Normal", "Benign"], "InSitu+Invasive": ["InSitu", "Invasive"]},
        ),
    ],
)
def test_labels_name_the_scored_classes(labels, members):
    assert ClassMap.parse(labels, bach.CLASSES).members == members


def test_a_class_name_may_contain_a_plus():
    members = ClassMap.parse("low=0+1+,high=2++3+", ["0", "1+", "2+", "3+"]).members
    assert members == {"low": ["0", "1+"], "high": ["2+", "3+"]}


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("a=Normal+Benin", "the run's classes are Normal, Benign"),
        ("a=Normal+", "joined by"),
        ("a=Normal+Benign,b=Benign+InSitu", "Benign in both 'a' and 'b'"),
        ("benign=Normal+InSitu", "two classes called"),
        ("a=Normal+Benign+InSitu+Invasive", "into one"),
        ("a", "must read like"),
    ],
)
def test_invalid_labels_are_rejected(labels, message):
    with pytest.raises(InputError, match=message):
        ClassMap.parse(labels, bach.CLASSES)
