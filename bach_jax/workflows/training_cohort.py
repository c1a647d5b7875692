"""Reads and describes the cohort of `bach-jax train`."""

import logging
from collections.abc import Collection, Sequence

from bach_jax.cohorts import patients
from bach_jax.cohorts.cohort import Cohort, read_cohort
from bach_jax.cohorts.labels import LabelMapping
from bach_jax.cohorts.options import ClinicalOptions
from bach_jax.config.setting_rules import IMAGE_KEYS, check_feature_file_settings
from bach_jax.config.settings import Settings
from bach_jax.features.bag_dataset import FeatureBag, FeatureKind, open_bags
from bach_jax.features.pipeline import Pipeline
from bach_jax.images import scale
from bach_jax.methods import get_method_class

_log = logging.getLogger(__name__)


def read_training_cohort(settings: Settings) -> Cohort:
    data = settings.data
    return read_cohort(
        data.root,
        data.mpp,
        LabelMapping(data.labels, data.unmarked),
        data.patient,
        data.target,
        settings.supports("slide_labels"),
        settings.get("data.features"),
        clinical=ClinicalOptions.from_settings(settings),
        masks=data.masks,
    )


def open_feature_files(
    settings: Settings, cohort: Cohort, explicit_keys: Collection[str]
) -> tuple[Settings, Sequence[FeatureBag]]:
    """Replace the config's encoder and tile settings with the description of the files."""
    paths = [sample.source.path for sample in cohort.samples]
    files, kind = open_bags(paths, [sample.context_files for sample in cohort.samples])
    # A config's fusion of one field of view is replaced by the default, which joins several.
    keeps_fusion = kind.scales and settings.model.fusion != "none"
    unused_keys = set(IMAGE_KEYS) - ({"model.fusion"} if keeps_fusion else set())
    check_feature_file_settings(unused_keys.intersection(explicit_keys))
    flat = {key: value for key, value in settings.to_flat().items() if key not in unused_keys}
    settings = Settings.from_flat(flat).replace(
        {
            "stain.method": "none",
            "model.backbone": "features",
            "model.weights": "none",
            "model.batch_norm": "none",
            "model.architecture": kind.to_json(),
        }
    )
    get_method_class(settings).check_settings(
        settings, Pipeline.from_settings(settings, class_count=2)
    )
    return settings, files


def log_cohort(settings: Settings, cohort: Cohort, groups: list[str]) -> None:
    scales = cohort.list_scales()
    unit = "feature files" if settings.reads_features else "images"
    unit = "cores" if cohort.samples[0].core else unit
    classes = f" of {', '.join(cohort.classes)}" if cohort.has_classes else ""
    _log.info("%d %s%s, from %s", len(scales), unit, classes, cohort.root)
    if settings.split.by == "image":
        _log.info("Split by image: one patient may be both trained and tested on.")
    else:
        _log.info("%s", patients.describe_patients(cohort.samples, groups, cohort.has_classes))
    if settings.reads_features:
        _log.info("Features: %s.", FeatureKind(**settings.model.architecture or {}).describe())
        return
    fields, mpp = settings.crops.fields, cohort.compute_median_mpp()
    microns = f" ({', '.join(f'{size * mpp:.0f}' for size in fields)} µm)" if mpp else ""
    _log.info("Scale: %s.", scale.describe_scales(scales))
    _log.info("Fields of view: %s px%s.", ", ".join(map(str, fields)), microns)
