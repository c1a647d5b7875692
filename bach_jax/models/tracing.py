"""Identifies a model by the program that it traces to."""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, subjaxprs

from bach_jax.models.classifier import Classifier
from bach_jax.models.variables import Variables

_last_hashes: dict[tuple, str] = {}


class TracedProgram:
    def __init__(
        self, model: Classifier, method: str, variables: Variables, input_shape: tuple[int, ...]
    ) -> None:
        """Trace `model.method` on a float32 input, with only the shapes of `variables`."""
        # A new function object is traced again, where JAX would reuse the trace of an existing one.
        function = jax.jit(lambda arrays, images: model.apply(arrays, images, method=method))
        shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), variables)
        self._traced = function.trace(shapes, jax.ShapeDtypeStruct(input_shape, jnp.float32))
        self._key = (model, method, input_shape, str(shapes))
        self.output_shapes = self._traced.out_info

    def compute_hash(self) -> str:
        """Hash the StableHLO with its constants, which covers every helper that the model calls."""
        hasher = hashlib.sha256(self._traced.lower().as_text().encode())
        for constant in _list_constants(self._traced.jaxpr):  # large ones are StableHLO arguments
            is_key = jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key)
            array = jax.random.key_data(constant) if is_key else constant
            hasher.update(np.asarray(array).tobytes())
        program_hash = hasher.hexdigest()
        if _last_hashes.setdefault(self._key, program_hash) != program_hash:
            _last_hashes[self._key] = program_hash
            jax.clear_caches()  # or the previous program would fill the new cache entry
        return program_hash


def _list_constants(jaxpr: Jaxpr) -> list[jax.Array]:
    return [*jaxpr.consts, *(c for child in subjaxprs(jaxpr) for c in _list_constants(child))]
