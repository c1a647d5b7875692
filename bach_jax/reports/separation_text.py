"""States whether hospitals or scanners separate the features more than the label does."""

from collections.abc import Collection, Mapping

from bach_jax.stats.separation import MIN_PATIENT_COUNT, Separation


def describe_separation(
    scores: Mapping[str, Separation], label: str | None, batch_names: Collection[str]
) -> str:
    """`scores` has the columns that could be measured, from the highest score to the lowest."""

    def format_column(name: str) -> str:
        return f"{name} ({scores[name].score:.2f})"

    if not scores:
        return (
            "To compare hospitals or scanners with the labels, give a --table with such columns, "
            f"for at least {MIN_PATIENT_COUNT} patients."
        )
    top, others = next(iter(scores)), [name for name in scores if name != label]
    batch = next((name for name in others if name in batch_names), None)
    if not any(score.exceeds() for score in scores.values()):
        return "No column separates the slides clearly more than chance."
    if label is None or label not in scores:
        remedy = "" if label else " To compare the others with your label, name it with --target."
        return f"The slides separate most by {format_column(top)}.{remedy}"
    if batch is None:
        if scores[top].exceeds(scores[label]):
            return (
                f"The slides separate more by {format_column(top)} than by {format_column(label)}."
            )
        return (
            f"No column separates the slides clearly more than {format_column(label)}, but none is "
            "named as a site, hospital or scanner."
        )
    batch_text, label_text = format_column(batch), format_column(label)
    if scores[batch].exceeds(scores[label]):
        return (
            f"The slides separate more by {batch_text} than by {label_text}, so a model may learn "
            "where they came from: test it on sites or scanners that it was not trained on."
        )
    if scores[label].exceeds(scores[batch]):
        return f"The slides separate more by {label_text} than by {batch_text}."
    return f"The slides separate by {batch_text} and by {label_text} with no clear difference."
