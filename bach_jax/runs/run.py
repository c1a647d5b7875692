"""The run directory: its manifest, and the files of each fold."""

import dataclasses
import json
import logging
import os
import statistics
from pathlib import Path
from typing import Any

from bach_jax.cohorts.labels import AddedClass
from bach_jax.config.setting_rules import check_settings_are_used
from bach_jax.config.settings import SPECS, Settings
from bach_jax.core.errors import InputError
from bach_jax.core.files import compute_file_hash, compute_short_hash, write_json
from bach_jax.runs import migrations
from bach_jax.runs.packed import MANIFEST, PackRecord, resolve_run_path
from bach_jax.stain import normalize

FORMAT = 5
SLIDE_VERSION = 1  # raise it when a change to reading or tissue detection alters slides' hashes
# The settings that may change when a run resumes, because they do not affect what it learns. The
# data is compared by its content, and the input scaling through model.architecture.
MUTABLE_SETTING_KEYS = (
    "name",
    "data.root",
    "data.features",
    "data.clinical",
    "data.patient",
    "data.target",
    "data.positive",
    "data.site",
    "model.scaling",
    "train.micro_batch",
    "train.crops_on",
    "train.checkpoint_seconds",
    "train.keep_every",
)


@dataclasses.dataclass(frozen=True)
class SampleRecord:
    file: str
    label: str
    patient: str
    group: str  # the unit of splits and of bootstrap resampling
    mpp: float | None
    width: int
    height: int
    digest: str
    perceptual_hash: str
    quality: list[float] | None = None  # of an ROI
    on_slide: bool = False  # whether it is one class's regions on a slide
    mpp_source: str = "run"
    annotation_hash: str = ""  # of a slide's annotations and of full-resolution pixels
    event: bool | None = None  # for survival, whose `label` is the time
    site: str = ""
    covariates: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def patient_id(self) -> str:
        """The patient. Formats 1 to 3 stored a case directory's name only in `group`."""
        is_directory = self.group.startswith("folder ")
        return self.patient or (self.group.removeprefix("folder ") if is_directory else "")


@dataclasses.dataclass(frozen=True)
class RefitRecord:
    """One `bach-jax refit`. A pack leaves out the fields that have defaults."""

    slide_count: int
    window_counts: dict[str, int]  # of the annotated windows that it was fitted on, by class
    added_classes: list[str]
    version: str  # of bach-jax
    samples: list[SampleRecord] = dataclasses.field(default_factory=list)  # by slide and class
    parent: str = ""  # the fingerprint of the run that was refitted
    head_hash: str = ""  # of the result, so that the manifest identifies the model


@dataclasses.dataclass(frozen=True)
class Fold:
    index: int
    train: list[int]  # indices into Run.samples
    validation: list[int]
    test: list[int]
    steps: int
    reference_name: str
    reference: dict[str, list] | None  # the stain fit that images are normalized to
    quality_range: dict[str, list[float]] | None = None  # of the training images

    def __post_init__(self) -> None:
        if not isinstance(self.index, int):  # it becomes part of a path
            raise TypeError(f"Fold.index must be an int, not {self.index!r}.")

    def get_reference_fit(self) -> normalize.StainFit | None:
        return normalize.from_json(self.reference) if self.reference else None


@dataclasses.dataclass(frozen=True)
class Run:
    path: Path
    settings: Settings
    classes: list[str]
    mpp: float | None
    cohort_kind: str
    samples: list[SampleRecord]
    folds: list[Fold]
    environment: dict[str, str]
    patient_sources: list[str] = dataclasses.field(default_factory=list)
    # The hashes of the files that settings name, by key, and of the user's registered components.
    inputs: dict[str, str] = dataclasses.field(default_factory=dict)
    code: dict[str, str] = dataclasses.field(default_factory=dict)
    weights_revision: str = ""  # of model.weights: `commit <hash>` or `sha256 <hash>`
    # Under LoRA, the path or `<id>@<commit>` of the encoder's weights. The run omits them.
    base_weights: str = ""
    slide_version: int = 0  # of the code that hashed `samples` and located their windows
    packed: PackRecord | None = None  # a packed model has no samples
    refits: list[RefitRecord] = dataclasses.field(default_factory=list)  # oldest first
    step: int | None = None  # selects a kept step's weights and records; it is not in run.json

    @classmethod
    def open(cls, path: str | os.PathLike[str], step: int | None = None) -> Run:
        """Open a finished run, or a packed model in a directory or on Hugging Face.

        With `step`, the run may be unfinished, and has only the folds that kept that step.
        """
        run = cls._read(resolve_run_path(Path(path).expanduser()).absolute())
        if step is not None:
            return run._open_step(step)
        if run.packed:
            run.packed.check_files(run.path)
            return run
        if unfinished := [fold for fold in run.folds if not run.is_fold_finished(fold)]:
            raise InputError(
                f"The run in {run.path} is unfinished: {len(unfinished)} of its {len(run.folds)} "
                "folds are not done. Run its training command again to resume it. "
                + run._describe_kept_steps()
            )
        return run

    def _open_step(self, step: int) -> Run:
        if self.packed:
            raise InputError(f"{self.path} is a packed model, which has one step. Omit --step.")
        run = self.at_step(step)
        folds = [fold for fold in self.folds if run.is_fold_finished(fold)]
        if step < 1 or not folds:
            raise InputError(
                f"{self.path} has no weights of step {step}. {self._describe_kept_steps()}"
            )
        if len(folds) < len(self.folds):
            logging.getLogger(__name__).warning(
                "Only %d of the %d folds have the weights of step %d, so the model is fold %s.",
                len(folds),
                len(self.folds),
                step,
                " + ".join(str(fold.index) for fold in folds),
            )
        return dataclasses.replace(run, folds=folds)

    def at_step(self, step: int) -> Run:
        return dataclasses.replace(self, step=step)

    def list_kept_steps(self) -> list[int]:
        """List the steps at which some fold has a tested model, including its last step."""
        return sorted(
            {
                step
                for fold in self.folds
                for step in (*self.list_step_directories(fold), fold.steps)
                if step and self.at_step(step).is_fold_finished(fold)
            }
        )

    def list_step_directories(self, fold: Fold) -> list[int]:
        """List each N of `fold_<k>/step_<N>`, whether or not that directory is complete."""
        names = (path.name for path in self.path.glob(f"fold_{fold.index}/step_*"))
        return sorted(int(name[5:]) for name in names if name[5:].isdecimal())

    def _describe_kept_steps(self) -> str:
        if not any(fold.steps for fold in self.folds):
            return "Its head is fitted in closed form, so it has no steps for --step."
        steps = list(map(str, self.list_kept_steps()))
        listed = ", ".join(steps if len(steps) <= 10 else [*steps[:5], "...", *steps[-3:]])
        hint = "" if len(steps) > 1 else " train.keep_every=N keeps every Nth step."
        return (f"--step can be {listed}." if steps else "It has no step for --step yet.") + hint

    @classmethod
    def read_manifest(cls, path: Path) -> Run:
        """Open a finished or unfinished run, in order to train it."""
        run = cls._read(path)
        if run.refits:
            raise InputError(
                f"{path} is a refitted run, whose training cannot resume. Choose another --workdir."
            )
        if run.packed:
            raise InputError(
                f"{path} is a packed model, which keeps nothing to resume training from. "
                "Choose another --workdir."
            )
        return run

    @classmethod
    def _read(cls, path: Path) -> Run:
        if not (path / MANIFEST).is_file():
            raise InputError(
                f"{path} is not a run directory: it has no {MANIFEST}. "
                "Give the --workdir of `bach-jax train`, or the --out of `bach-jax pack`."
            )
        manifest = _read_json(path / MANIFEST)
        try:
            if (version := manifest.pop("format")) > FORMAT:
                raise InputError(
                    f"{path} has format {version}, from a newer bach-jax. Upgrade to open it."
                )
            migrations.upgrade_manifest(manifest, version)
            manifest["settings"] = Settings.from_flat(manifest["settings"])
            manifest["samples"] = [SampleRecord(**sample) for sample in manifest["samples"]]
            manifest["folds"] = [Fold(**fold) for fold in manifest["folds"]]
            if manifest.get("packed"):
                manifest["packed"] = PackRecord(**manifest["packed"])
            manifest["refits"] = [
                RefitRecord(**refit | {"samples": [SampleRecord(**x) for x in refit["samples"]]})
                for refit in manifest.get("refits", [])
            ]
            added = {name for refit in manifest["refits"] for name in refit.added_classes}
            manifest["classes"] = [AddedClass(x) if x in added else x for x in manifest["classes"]]
            return cls(path, **manifest)
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(
                f"{path / MANIFEST} is not a run's manifest. Give another directory."
            ) from error

    def with_decision(self, vote: str | None = None, review_below: float | None = None) -> Run:
        """Return the run with another vote or review threshold, which need no training."""
        changes = {"model.vote": vote, "model.review_below": review_below}
        changes = {key: value for key, value in changes.items() if value is not None}
        for key, value in changes.items():
            SPECS[key].check_value(value)
        if vote not in (None, "mean"):
            check_settings_are_used(self.settings, ["model.vote"])
        if review_below not in (None, self.settings.model.review_below):
            check_settings_are_used(self.settings, ["model.review_below"])
        settings = self.settings.replace(changes)
        if settings.model.vote != self.settings.model.vote:
            for fold in self.folds:
                needs_fit = vote == "learned" or self.has_record(fold, "pooling")
                if needs_fit and self.packed:
                    raise InputError(
                        f"{self.path} is a packed model, with no held-out scores on which to fit "
                        f"the vote '{vote}'. Leave out --vote."
                    )
                if needs_fit and not self.has_record(fold, "calibration"):
                    raise InputError(
                        f"{self.path} kept no held-out scores on which to fit the vote '{vote}'. "
                        "Train with that model.vote, in a new --workdir."
                    )
        return dataclasses.replace(self, settings=settings)

    def to_manifest(self) -> dict[str, Any]:
        """Return the contents of run.json. It has every setting, so it depends on no default."""
        manifest = dataclasses.asdict(self) | {"settings": self.settings.to_flat()}
        del manifest["path"], manifest["step"]
        return {"format": FORMAT, **manifest}

    def write_manifest(self) -> None:
        write_json(self.path / MANIFEST, self.to_manifest())

    def compute_fingerprint(self) -> str:
        """Return a hash that only the copies of this finished run share."""
        paths = [self.path / MANIFEST]  # a packed model's has the hashes of its other files
        if not self.packed:
            paths += [self.get_fold_directory(fold) / "scores.json" for fold in self.folds]
        hashes = [compute_file_hash(path, "sha256") for path in paths]
        return compute_short_hash([*hashes, self.step] if self.step else hashes)

    @property
    def is_packed(self) -> bool:
        return self.packed is not None

    @property
    def refit_samples(self) -> list[SampleRecord]:
        return [sample for refit in self.refits for sample in refit.samples]

    @property
    def image_size(self) -> tuple[int, int] | None:
        """The most common (width, height) of the training ROIs, if it is known."""
        if self.packed:
            size = self.packed.image_size
            return (size[0], size[1]) if size else None
        sizes = [(sample.width, sample.height) for sample in self.samples if not sample.on_slide]
        return statistics.mode(sizes) if sizes else None

    @property
    def frozen_path(self) -> Path:
        """The weights that all folds have in common."""
        return self.path / "frozen.safetensors"

    def get_fold_directory(self, fold: Fold) -> Path:
        """Each step has its own directory, so no record of another step can be read with it."""
        directory = self.path / f"fold_{fold.index}"
        return directory if self.step in (None, fold.steps) else directory / f"step_{self.step}"

    def get_weights_path(self, fold: Fold) -> Path:
        return self.get_fold_directory(fold) / "model.safetensors"

    def is_fold_finished(self, fold: Fold) -> bool:
        return self.get_weights_path(fold).exists() and self.has_record(fold, "scores")

    @property
    def is_complete(self) -> bool:
        return all(map(self.is_fold_finished, self.folds))

    def has_record(self, fold: Fold, name: str) -> bool:
        if self.packed:
            return f"{self.get_fold_directory(fold).name}/{name}.json" in self.packed.files
        return (self.get_fold_directory(fold) / f"{name}.json").exists()

    def read_record(self, fold: Fold, name: str) -> Any:
        """Read a fold's `history`, `maps`, `aggregators`, `calibration`, `pooling` or `scores`."""
        record = _read_json(self.get_fold_directory(fold) / f"{name}.json")
        migrations.upgrade_record(name, record)
        return record

    def write_record(self, fold: Fold, name: str, value: Any) -> None:
        write_json(self.get_fold_directory(fold) / f"{name}.json", value)


def is_run(path: Path) -> bool:
    return (path / MANIFEST).exists()


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError) as error:
        raise InputError(f"{path} is damaged or missing. Copy the run directory again.") from error
