"""The order in which predictions should be reviewed, and a description of each review flag."""

from collections.abc import Sequence

from bach_jax.reports.tables import Row
from bach_jax.tasks.class_order import find_cancer_classes, rank_by_severity

_INVALID_INPUT_FLAGS = ("blank", "not H&E")

FLAG_DESCRIPTIONS = {
    "blank": "The image has almost no tissue, or no detail.",
    "too small": "The image fills less than half of the model's field of view.",
    "not H&E": "The colors are not those of H&E.",
    "blurred": "Much of the tissue is blurred or folded.",
    "damaged": "Parts of the slide file cannot be decoded, and were read as white.",
    "unusual texture": "The image has far more fine detail than the training images.",
    "unfamiliar": "The features differ from the training set's, as with another lab or scanner.",
    "uncertain": "The probability of the predicted class is below the review threshold.",
    "thin": "The prediction is based on a small area of tissue.",
    "mixed": "The slide also contains a region of another class.",
}


class ReviewPriority:
    """A sort key for the rows of predictions.csv. The row to review first has the largest key."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.cancer_classes = [classes[index] for index in find_cancer_classes(classes)]
        self._severity = dict(zip(classes, rank_by_severity(classes) or (), strict=False))

    def __call__(self, row: Row) -> tuple[int, int, float]:
        is_flagged = int(bool(row["review"]))
        if "prediction" not in row:
            return is_flagged, 0, get_output(row)
        predicted_class = str(row["prediction"])
        if not self.cancer_classes:
            return is_flagged, 0, -get_probability(row, predicted_class)
        probability = get_probability(row, *self.cancer_classes)
        if predicted_class in self.cancer_classes and row["review"] not in _INVALID_INPUT_FLAGS:
            return 2, self._severity.get(predicted_class, 0), probability
        return is_flagged, 0, probability


def get_output(row: Row) -> float:
    """Returns the risk or the value in a row of predictions.csv that has no class."""
    return float(row.get("risk", row.get("value")) or 0)


def list_flags(row: Row) -> list[str]:
    """Returns all review flags in a row of predictions.csv, in order of priority."""
    flags = str(row.get("review_flags") or row["review"])
    return flags.split("; ") if flags else []


def get_probability(row: Row, *class_names: str) -> float:
    """Returns the total probability of `class_names` in a row of predictions.csv."""
    return sum(float(row[f"p_{name}"] or 0) for name in class_names)
