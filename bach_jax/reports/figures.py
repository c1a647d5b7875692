"""Charts of runs. Each is saved as PNG and PDF, and embedded in its page as WebP."""

import functools
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator
from PIL import Image
from sklearn.metrics import roc_curve

from bach_jax.core.files import replace_atomically
from bach_jax.core.prefetch import prefetch_map
from bach_jax.reports.colors import CHART_COLORS
from bach_jax.reports.page import create_data_url
from bach_jax.tasks.classification_metrics import compute_reliability_curve
from bach_jax.tasks.results import SampleResult
from bach_jax.tasks.task import Metrics

_MAX_LABELED_CURVES = 6
_MAX_NAME_LENGTH = 32
# Matplotlib's default font has no CJK glyphs. Common operating systems include one of these.
_CJK_FONTS = {
    *("Noto Sans CJK JP", "Noto Sans CJK SC", "Droid Sans Fallback", "WenQuanYi Micro Hei"),
    *("Arial Unicode MS", "Hiragino Sans GB", "Microsoft YaHei", "Malgun Gothic"),
}
_FONTS = ["DejaVu Sans", *sorted(_CJK_FONTS & set(font_manager.get_font_names()))]

# Decorates each function that plots or saves, so that the caller's rcParams are not modified.
apply_style = matplotlib.rc_context(
    {
        "axes.prop_cycle": cycler(color=CHART_COLORS),
        "axes.spines.right": False,
        "axes.spines.top": False,
        "axes.titlesize": 9.5,
        "figure.constrained_layout.use": True,
        "font.family": _FONTS,
        "font.size": 9.5,
        "legend.frameon": False,
        "pdf.fonttype": 42,  # journals require embedded TrueType fonts
        "text.parse_math": False,  # dollar signs in a class name are literal
    }
)


@functools.cache
def _get_supported_code_points() -> set[int]:
    paths = (font_manager.findfont(font_manager.FontProperties(family=[name])) for name in _FONTS)
    return {code for path in paths for code in font_manager.get_font(path).get_charmap()}


def can_render_label(name: str) -> bool:
    return len(name) <= _MAX_NAME_LENGTH and {*map(ord, name)} <= _get_supported_code_points()


def get_chart_labels(classes: Sequence[str]) -> list[str]:
    """Replaces names that are too long, or that no font can render, with `Class N`."""
    return [x if can_render_label(x) else f"Class {n}" for n, x in enumerate(classes, start=1)]


@apply_style
def save_figure(figure: Figure, path: Path, suffixes: Sequence[str] = (".png", ".pdf")) -> Path:
    """Appends each of `suffixes` to `path`, saves the figure there, and returns the first path."""
    paths = [path.with_name(path.name + suffix) for suffix in suffixes]
    for output_path in paths:
        with replace_atomically(output_path) as temporary_path:
            figure.savefig(temporary_path, dpi=150)
        figure.set_layout_engine("none")  # reuses the layout for the other formats
    return paths[0]


def export_figures(figures: Mapping[str, Figure], output_directory: Path) -> dict[str, str]:
    """Saves `figures` in `output_directory`/figures, and returns their data URLs by name."""

    def read_data_url(path: Path) -> str:
        with Image.open(path) as image:
            return create_data_url(encode_webp(image.convert("RGB"), 88), "webp")

    paths = [save_figure(figures[name], output_directory / "figures" / name) for name in figures]
    return dict(zip(figures, prefetch_map(read_data_url, paths), strict=True))


def encode_webp(image: Image.Image, quality: int) -> bytes:
    image.save(buffer := io.BytesIO(), "WEBP", quality=quality, method=2)
    return buffer.getvalue()


@apply_style
def add_note(figure: Figure, text: str) -> None:
    figure.suptitle(text, size="medium")


@apply_style
def plot_confusion_matrix(metrics: Metrics) -> Figure:
    counts, classes = np.array(metrics["confusion"]), get_chart_labels(metrics["classes"])
    is_large = len(classes) > 10
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    size = np.clip(1.5 + 0.26 * len(classes), 4, 30) + 0.05 * max(max(map(len, classes)) - 12, 0)
    axes = (figure := Figure((size + 0.4, size))).subplots()
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    text_style: dict = {"ha": "center", "va": "center", "size": 7 if is_large else None}
    for (row, column), count in np.ndenumerate(counts):
        color = "white" if fractions[row, column] > 0.55 else "black"
        if count or not is_large:
            axes.text(column, row, str(count), color=color, **text_style)
    slant: dict = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(range(len(classes)), classes, **slant if max(map(len, classes)) > 2 else {})
    axes.set_yticks(range(len(classes)), classes)
    axes.set(xlabel="Predicted", ylabel="Label")
    axes.spines[:].set_visible(False)
    return figure


@apply_style
def plot_roc_curves(results: Sequence[SampleResult], metrics: Metrics) -> Figure:
    """Labels the _MAX_LABELED_CURVES classes with the lowest AUC. The others are gray."""
    labels = np.array([result.label for result in results])
    probabilities = np.stack([result.probabilities for result in results])
    aucs = [scores["auc"] for scores in metrics["per_class"].values()]
    defined = [i for i, auc in enumerate(aucs) if auc is not None]
    labeled = sorted(defined, key=aucs.__getitem__)[:_MAX_LABELED_CURVES]
    names = get_chart_labels(metrics["classes"])

    axes = (figure := Figure((4.4, 4.0))).subplots()
    axes.plot([0, 1], [0, 1], color="0.8", linestyle=":")
    for i in defined:
        fpr, tpr, _ = roc_curve(labels == i, probabilities[:, i])
        if i in labeled:
            axes.plot(fpr, tpr, label=f"AUC {aucs[i]:.2f}  {names[i]}")
        else:
            axes.plot(fpr, tpr, color="0.8", linewidth=0.6, zorder=1)
    axes.set(xlabel="1 − specificity", ylabel="Sensitivity", aspect="equal")
    if defined:
        title = f"Lowest {len(labeled)} of {len(defined)}" if len(labeled) < len(defined) else None
        legend = axes.legend(loc="lower right", title=title, frameon=True, edgecolor="none")
        legend.set_in_layout(False)
    return figure


@apply_style
def plot_reliability(results: Sequence[SampleResult]) -> Figure:
    counts, confidence, accuracy = compute_reliability_curve(results).T
    axes = (figure := Figure((4.4, 4.0))).subplots()
    axes.plot([0, 1], [0, 1], color="0.8", linestyle=":")
    axes.plot(confidence, accuracy, linewidth=1)
    axes.scatter(confidence, accuracy, 15 + 400 * counts / counts.sum(), clip_on=False)
    axes.set(xlabel="Probability of the predicted class", ylabel="Accuracy", aspect="equal")
    return figure


@apply_style
def plot_accuracy_rejection(results: Sequence[SampleResult]) -> Figure:
    """Rejects the flagged results first, and then the least confident ones."""
    ordered = sorted(results, key=lambda r: (bool(r.review), -r.probabilities.max()))
    retained_counts = np.arange(1, len(ordered) + 1)
    accuracy = np.cumsum([result.is_correct for result in ordered]) / retained_counts
    rejection_rate = 1 - retained_counts / len(ordered)
    axes = (figure := Figure((4.4, 4.0))).subplots()
    axes.plot(rejection_rate, accuracy, clip_on=False)
    if unflagged_count := sum(not result.review for result in ordered):
        point = rejection_rate[unflagged_count - 1], accuracy[unflagged_count - 1]
        axes.scatter(*point, color=CHART_COLORS[3], zorder=3, clip_on=False, label="Review flags")
        axes.legend(loc="lower right")
    axes.set(xlabel="Fraction rejected", ylabel="Accuracy on the rest", xlim=(0, 1), ylim=(0, 1))
    return figure


@apply_style
def plot_training_curves(histories: Mapping[int, dict], on_validation: bool) -> Figure:
    """`on_validation` is whether the periodic checks used validation images, not test images."""
    titles = {"loss": "Training loss", "accuracy": "Training accuracy"}
    split_name = "Validation" if on_validation else "Test"
    titles |= {
        "check_loss": f"{split_name} loss\non center crops",
        "check_accuracy": f"{split_name} accuracy\non center crops",
        "check_score": f"{split_name} score\non center crops",
    }
    titles = {k: title for k, title in titles.items() if all(h.get(k) for h in histories.values())}

    figure = Figure((9.6, 2.9))
    panels = figure.subplots(1, len(titles), sharex=True, squeeze=False)[0]
    for axes, (key, title) in zip(panels, titles.items(), strict=True):
        for fold, history in histories.items():
            if key.startswith("check_"):
                axes.plot(history["check_steps"], history[key], marker="o", markersize=4)
            else:
                label = f"Fold {fold}" if key == "loss" else None
                axes.plot(*_average_in_bins(history[key]), label=label)
        axes.set(title=title, xlabel="Step", ylim=(0, 1.02) if key.endswith("accuracy") else None)
    panels[0].set_xlim(left=0)
    panels[0].xaxis.set_major_locator(MaxNLocator(5, integer=True))
    if 1 < len(histories) <= len(CHART_COLORS):
        figure.legend(loc="outside right center")
    return figure


def _average_in_bins(values: Sequence[float]) -> tuple[list[float], list[float]]:
    """Returns the last step and the mean of each bin, because single batches are noisy."""
    bins = np.array_split(np.asarray(values), min(len(values), 20))
    return np.cumsum([len(part) for part in bins]).tolist(), [float(part.mean()) for part in bins]
