"""Measures the effects of multi-scale fusion and of stain normalization on BACH.

python -m experiments.fusion DATA/bach [--peer tiatoolbox]

Each row is a frozen ResNet18 with the closed-form head of `model.frozen=all`, so that no result
depends on a training schedule. The features of each scale are computed once for all rows.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from flax.traverse_util import unflatten_dict
from PIL import Image
from scipy.special import softmax

import bach_jax
from bach_jax.cohorts import patients
from bach_jax.cohorts.cohort import Cohort, read_cohort
from bach_jax.cohorts.splits import make_splits
from bach_jax.config.loading import resolve_settings
from bach_jax.datasets.dataset import Dataset
from bach_jax.features.encoder import FeatureEncoder
from bach_jax.features.pipeline import Pipeline
from bach_jax.features.types import FoldWeights
from bach_jax.io import bach
from bach_jax.methods.linear_heads import fit_discriminant_head
from bach_jax.stats.differences import estimate_paired_difference
from bach_jax.workflows.train import load_model
from benchmarks.jobs.stain import NORMALIZER_FACTORIES
from benchmarks.measurement import create_parser, print_header, print_row
from experiments.common import assign_halves, assign_stain_clusters, measure_colors

SEEDS, FOLD_COUNT = (0, 1, 2), 4
SMALL_INPUT_SIZE = 128  # three scales at this size have as many pixels as one at 224 px

# Each maps [images, windows, scales, width] to [images, windows, features].
FUSIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "single_256": lambda z: z[:, :, 0],
    "single_512": lambda z: z[:, :, 1],
    "single_1024": lambda z: z[:, :, 2],
    "z_concat": lambda z: z.reshape(*z.shape[:2], -1),
    "z_mean": lambda z: z.mean(axis=2),
}
Partitions = Sequence[np.ndarray]  # each has every image's test fold


def is_stain_reference(path: Path | str) -> bool:
    return bach.get_stem(str(path)) == bach.STAIN_REFERENCE


def encode_cohort(root: Path, stain_method: str, input_size: int = 224) -> np.ndarray:
    """Return [images, windows, scales, width], at the multi-scale paper's test locations."""
    overrides = {"model.frozen": "all", "stain.method": stain_method, "crops.size": input_size}
    config, cohort = bach_jax.load_config("resnet18_z_concat", overrides), read_cohort(root)
    settings, pretrained = load_model(resolve_settings(config))
    pipeline = Pipeline.from_settings(settings, len(cohort.classes))
    dataset = Dataset(cohort, pipeline.crops, settings.nuclei)
    images = [dataset.get_prepared_image(i, stain_method) for i in range(len(cohort.samples))]
    reference = next(
        i for i, sample in enumerate(cohort.samples) if is_stain_reference(sample.file)
    )
    weights = FoldWeights(unflatten_dict(dict(pretrained)), images[reference].stain)
    encoder = FeatureEncoder(pipeline, [weights], settings.precision, is_frozen=True)
    values = np.stack([features.read() for features in encoder.encode_stored(images)])
    return values.reshape(*values.shape[:2], len(settings.crops.fields), -1)


def normalize_with_peer(peer: str, root: Path, output_directory: Path) -> Path:
    """Write lossless copies of the images, after the peer's Vahadane normalization."""
    sources = sorted(root.glob("*/*.jpg"))
    reference = np.array(Image.open(next(filter(is_stain_reference, sources))))
    normalize = NORMALIZER_FACTORIES[peer]("vahadane", reference)
    for source in sources:
        path = output_directory / source.relative_to(root).with_suffix(".tif")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(normalize(np.array(Image.open(source)))).save(path)
    return output_directory


class CrossValidation:
    def __init__(self, cohort: Cohort, penalty: float) -> None:
        self._cohort, self._penalty = cohort, penalty
        self._labels = np.array([cohort.classes.index(sample.label) for sample in cohort.samples])
        self._groups = patients.assign_patient_groups(cohort.samples, FOLD_COUNT)
        self.splits: dict[str, Partitions] = {
            "By image": self._assign_folds([sample.file for sample in cohort.samples]),
            "Default folds": self._assign_folds(self._groups),
            "Stain clusters": [assign_stain_clusters(cohort)],
            "Halves": [assign_halves(cohort)],
        }

    def _assign_folds(self, groups: Sequence[str]) -> Partitions:
        """Return the folds that `train` creates with each seed."""
        partitions = np.zeros((len(SEEDS), len(groups)), int)
        for folds, seed in zip(partitions, SEEDS, strict=True):
            splits = make_splits(self._cohort, groups, "folds", FOLD_COUNT, seed)
            for index, split in enumerate(splits):
                folds[split.test] = index
        return list(partitions)

    def compute_hits(self, features: np.ndarray, split_name: str) -> np.ndarray:
        """Return each image's held-out accuracy [images], averaged over the partitions."""
        partitions, window_count = self.splits[split_name], features.shape[1]
        hits, weights = np.zeros(len(features)), np.full(window_count, 1 / window_count)
        for folds in partitions:
            for is_test in folds == np.unique(folds)[:, None]:
                labels = {index: self._labels[index] for index in np.flatnonzero(~is_test)}
                head = fit_discriminant_head(
                    features.__getitem__, lambda _: weights, labels, self._penalty
                )
                layer = head["params"]["head"]["logits"]
                windows = softmax(features[is_test] @ layer["kernel"] + layer["bias"], axis=-1)
                hits[is_test] += windows.mean(axis=1).argmax(axis=1) == self._labels[is_test]
        return hits / len(partitions)

    def compute_balanced_mean(self, values: np.ndarray) -> float:
        return float(np.mean(np.bincount(self._labels, values) / np.bincount(self._labels)))

    def print_table(self, features_by_name: Mapping[str, np.ndarray], baseline: str) -> None:
        print_header(f"Balanced accuracy, %, and minus {baseline}", *self.splits)
        baseline_hits = {s: self.compute_hits(features_by_name[baseline], s) for s in self.splits}
        for name, features in features_by_name.items():
            cells = []
            for split_name in self.splits:
                hits = self.compute_hits(features, split_name)
                cells.append(f"{100 * self.compute_balanced_mean(hits):.1f}")
                if name != baseline:
                    cells[-1] += self._format_difference(hits - baseline_hits[split_name])
            print_row(name, *cells)

    def _format_difference(self, gain: np.ndarray) -> str:
        difference = estimate_paired_difference(gain, self._labels, self._groups)
        low, high = 100 * np.array(difference["balanced_accuracy_interval"])
        return f", {100 * difference['balanced_accuracy']:+.1f} ({low:+.1f} to {high:+.1f})"


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--peer", choices=["tiatoolbox", "staintools"])
    parser.add_argument("--penalty", type=float, default=0.3, help="as train.penalty")
    parser.add_argument("--workdir", type=Path, default=Path("runs/fusion"))
    arguments = parser.parse_args()
    root, cohort = arguments.root, read_cohort(arguments.root)
    validation = CrossValidation(cohort, arguments.penalty)

    vahadane, small = (encode_cohort(root, "vahadane", size) for size in (224, SMALL_INPUT_SIZE))
    by_fusion = {name: fuse(vahadane) for name, fuse in FUSIONS.items()}
    single_scale_accuracies = {
        name: validation.compute_balanced_mean(validation.compute_hits(features, "By image"))
        for name, features in by_fusion.items()
        if name.startswith("single")
    }
    for name in ("z_concat", "single_1024"):  # the second isolates the effect of the input size
        by_fusion[f"{name} at {SMALL_INPUT_SIZE} px"] = FUSIONS[name](small)
    validation.print_table(by_fusion, max(single_scale_accuracies, key=single_scale_accuracies.get))

    by_stain = {"none": encode_cohort(root, "none"), "Vahadane": vahadane}
    if peer := arguments.peer:
        normalized_root = normalize_with_peer(peer, root, arguments.workdir / peer)
        by_stain[f"{peer}'s Vahadane"] = encode_cohort(normalized_root, "none")
    by_stain = {name: FUSIONS["z_concat"](values) for name, values in by_stain.items()}
    validation.print_table(by_stain | {"color only": measure_colors(cohort)[:, None]}, "none")


if __name__ == "__main__":
    main()
