"""A placeholder for the encoder in a run that was trained on feature files."""

from jax import Array

from bach_jax.core.errors import InputError
from bach_jax.models.encoders.base import Encoder, EncoderSpec


class Precomputed(Encoder):
    @property
    def spec(self) -> EncoderSpec:
        return EncoderSpec(("network", "pool"))

    def stage(self, name: str, x: Array, train: bool) -> Array:
        raise InputError("This run learned from feature files, and cannot encode images.")
