"""The part of a bag's logits that its clinical covariates contribute."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bach_jax.cohorts.covariates import CovariateEncoder, Covariates


class CovariateTerm(NamedTuple):
    encoder: CovariateEncoder
    kernel: np.ndarray  # [encoder.width, outputs]

    def compute_logits(self, rows: Sequence[Covariates]) -> np.ndarray:
        """Return float32 [outputs] from the covariates of each slide of one bag."""
        return (encode_bag_covariates(self.encoder, rows) @ self.kernel).astype(np.float32)

    def to_json(self) -> dict[str, Any]:
        return {
            "columns": self.encoder.to_json(),
            "output_count": self.kernel.shape[1],
            "coefficients": dict(zip(self.encoder.names, self.kernel.tolist(), strict=True)),
        }

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> CovariateTerm:
        encoder = CovariateEncoder.from_json(record["columns"])
        kernel = np.array([record["coefficients"][name] for name in encoder.names])
        return cls(encoder, kernel.reshape(encoder.width, record["output_count"]))


def encode_bag_covariates(encoder: CovariateEncoder, rows: Sequence[Covariates]) -> np.ndarray:
    """Return the mean [encoder.width] over a bag's slides. An absent column is a missing value."""
    missing = {column.name: "" for column in encoder.columns}
    return encoder.encode([{**missing, **row} for row in rows]).mean(axis=0)
