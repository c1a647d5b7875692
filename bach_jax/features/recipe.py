"""The recipe of a feature file: the settings that determine its values, stored as JSON."""

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from bach_jax.config import registry
from bach_jax.config.known_weights import get_encoder_name
from bach_jax.config.settings import Settings
from bach_jax.core.errors import InputError
from bach_jax.core.files import compute_short_hash
from bach_jax.features.bag_files import BagFile
from bach_jax.features.types import FoldWeights
from bach_jax.images.hashing import compute_digest
from bach_jax.io.image_files import load_pixels
from bach_jax.models.bag_ensembles import is_fused_in_bag
from bach_jax.models.variables import hash_variables, split_variables
from bach_jax.ops.precision import resolve_encoding_precision

# The settings on which features depend, apart from the weights and the lengths.
FEATURE_SETTINGS = (
    *("model.backbone", "model.fusion", "model.blocks", "model.tokens", "model.windows"),
    *("model.orientations", "crops.size", "stain.method"),
)
_LENGTH_TOLERANCE = 0.02


def describe_encoder(settings: Settings) -> dict[str, Any]:
    """Return the recipe's entries that the model settings determine, as JSON values."""
    if is_fused_in_bag(settings):
        settings = settings.replace({"model.fusion": "z_concat"})
    flat, code = settings.to_flat(), registry.get_code_hashes(settings)
    parts = {"encoder": settings.model.backbone, "fusion": settings.model.fusion}
    custom_parts = [
        (code.get(f"{kind} {name}"), settings.get_options(name)) for kind, name in parts.items()
    ]
    architecture = sorted((settings.model.architecture or {}).items())
    entries = {key: flat[key] for key in FEATURE_SETTINGS} | {
        "architecture": compute_short_hash((architecture, custom_parts)),
    }
    return json.loads(json.dumps(entries))


def create_recipe(
    settings: Settings, weights: FoldWeights, tile_mpp: float, precision: str
) -> dict[str, Any]:
    """Return the JSON values that two files must share for their features to be comparable.

    A run stores a hash of that JSON, so a new key or order makes it refuse new files.
    """
    reference_path, encoder = settings.stain.reference, describe_encoder(settings)
    return {
        "encoder": get_encoder_name(settings),
        "--tile-mpp": round(tile_mpp, 5),
        "--tile-size": settings.crops.window,
        "--precision": resolve_encoding_precision(precision),
        "crops.stride": settings.crops.stride,
        "crops.fields": list(settings.crops.fields),
        **{key: encoder[key] for key in FEATURE_SETTINGS},
        "stain.reference": reference_path and compute_digest(load_pixels(reference_path)),
        "weights": hash_variables(weights.variables),
        "architecture": encoder["architecture"],
    }


def read_recipe(file: BagFile) -> dict[str, Any] | None:
    """Return None for another tool's file."""
    try:
        return dict(json.loads(file.attributes["recipe"]))
    except KeyError, ValueError, TypeError:
        return None


def describe_weights(weights: FoldWeights) -> dict[str, str]:
    """Return file attributes that a run or a pack can reproduce on any machine.

    The hash omits position embeddings, since resampling them rounds differently on each CPU.
    """
    encoder, _ = split_variables(
        weights.variables, lambda path: path[1] == "encoder" and path[-1] != "pos_embed"
    )
    fit = weights.reference
    stain_fit = "" if fit is None else json.dumps(np.concatenate(fit, axis=None).tolist())
    return {"weights_hash": hash_variables(encoder), "stain_fit": stain_fit}


@dataclasses.dataclass(frozen=True)
class RunRecipe:
    """How a run that was trained on images computes its tile features."""

    settings: Settings
    mpp: float | None
    attributes: Mapping[str, str]  # from `describe_weights`

    @classmethod
    def from_weights(cls, settings: Settings, mpp: float | None, weights: FoldWeights) -> RunRecipe:
        return cls(settings, mpp, describe_weights(weights))

    def check_file(self, file: BagFile) -> None:
        """Refuse a file that `embed` wrote with another recipe. Precision may differ."""
        if not (recipe := read_recipe(file)):
            return
        try:
            differences = [*self._compare_encoder(file, recipe), *self._compare_tiles(file, recipe)]
        except (KeyError, ValueError, TypeError, ArithmeticError) as error:
            raise InputError(
                f"{file.path} has a damaged recipe attribute ({error!r}). Embed its image again."
            ) from error
        if differences:
            raise InputError(
                f"{file.path} was embedded with another recipe than the run's: "
                f"{'; '.join(differences)}. Give the image itself, or embed it with the config "
                "and the model, crops and stain settings that trained the run."
            )

    def _compare_encoder(self, file: BagFile, recipe: Mapping[str, Any]) -> Iterator[str]:
        expected_entries = describe_encoder(self.settings)
        if "weights_hash" in file.attributes:
            if file.attributes["weights_hash"] != self.attributes["weights_hash"]:
                yield f"model.weights ({file.encoder}) has other values"
        elif name := get_encoder_name(self.settings):
            expected_entries["encoder"] = name
        for key, expected in expected_entries.items():
            if (actual := recipe.get(key)) != expected:
                yield f"{key} is {actual}, and the run's is {expected}"
        stain_fits = file.attributes.get("stain_fit"), self.attributes["stain_fit"]
        if all(stain_fits):
            actual, expected = (json.loads(str(text)) for text in stain_fits)
            if len(actual) != len(expected) or not np.allclose(actual, expected, 0.01, 0.001):
                yield "stain.reference is another image"

    def _compare_tiles(self, file: BagFile, recipe: Mapping[str, Any]) -> Iterator[str]:
        """Compare lengths in µm, or in the image's own pixels if the run has no µm/px."""
        crops, tile_size = self.settings.crops, recipe["--tile-size"]
        lengths = {
            "crops.fields": (recipe["crops.fields"], crops.fields),
            "crops.stride": ([recipe["crops.stride"]], [crops.stride]),
        }
        if self.settings.model.windows == "dense":  # otherwise it only positions the tiles
            lengths["crops.window"] = ([tile_size], [crops.window])
        unit, run_spacing = ("µm", self.mpp) if self.mpp else ("px", 1)
        level0_spacing = (file.stated_tile_size or 0) / tile_size
        file_spacing = recipe["--tile-mpp"] if self.mpp else level0_spacing
        for key, (file_lengths, run_lengths) in lengths.items():
            actual = [length * file_spacing for length in file_lengths]
            expected = [length * run_spacing for length in run_lengths]
            rounding = (file_spacing + run_spacing) / 2  # each is a whole number of pixels
            if len(actual) != len(expected) or not all(
                math.isclose(*pair, rel_tol=_LENGTH_TOLERANCE, abs_tol=rounding)
                for pair in zip(actual, expected, strict=True)
            ):
                texts = [",".join(f"{x:.0f}" for x in values) for values in (actual, expected)]
                yield f"{key} is {texts[0]} {unit}, and the run's is {texts[1]}"
