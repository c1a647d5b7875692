"""Converts torch's tensors to an encoder's variables."""

import numpy as np

from bach_jax.core.errors import InputError, format_list
from bach_jax.models.classifier import Classifier
from bach_jax.models.dense import DenseClassifier
from bach_jax.models.fusions import MapFusion, ZConcat
from bach_jax.models.initialization import Pretrained, compute_variable_shapes
from bach_jax.models.variables import VariablePath, copy_aligned

_TORCH_LEAVES = {
    "kernel": "weight",
    "scale": "weight",
    "mean": "running_mean",
    "var": "running_var",
}


def get_torch_name(path: VariablePath) -> str:
    """("params", "encoder", "layer1.0", "conv1", "kernel") -> layer1.0.conv1.weight."""
    _collection, _encoder, *layers, leaf = path
    return ".".join([*layers, _TORCH_LEAVES.get(leaf, leaf)])


def convert_tensors(
    tensors: dict[str, np.ndarray], model: Classifier, scale_count: int, size: int, source: str
) -> Pretrained:
    """Return all encoder variables. A tensor that is missing, unexpected or misshapen is an error.

    Each tensor is removed from `tensors` as it is converted, so that memory holds one copy.
    """
    unused = tuple(f"{layer}." for layer in model.encoder.spec.unused_layers)
    for name in list(tensors):
        if name.startswith(unused) or name.endswith(".num_batches_tracked"):
            del tensors[name]
    shapes = unfused_shapes = compute_variable_shapes(model, scale_count, size)
    if isinstance(model.fusion, MapFusion):  # it may widen the layers that follow it
        unfused_shapes = compute_variable_shapes(model.clone(fusion=ZConcat()), 1, size)

    paths = {get_torch_name(path): path for path in unfused_shapes if path[1] == "encoder"}
    errors = [f"missing: {name}" for name in paths if name not in tensors]
    if not isinstance(model, DenseClassifier):  # which never reaches the layers after its last map
        errors += [f"unexpected: {name}" for name in tensors if name not in paths]
    arrays = {}
    for name in [name for name in tensors if name in paths]:
        path, array = paths[name], tensors.pop(name)
        torch_shape = array.shape
        if path[-1] == "kernel":
            array = array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T
        if array.shape == unfused_shapes[path]:
            arrays[path] = _tile_input_channels(copy_aligned(array, np.float32), shapes[path])
        if array.shape != unfused_shapes[path] or arrays[path].shape != shapes[path]:
            errors.append(f"wrong shape: {name} {torch_shape}")
    if errors:
        raise InputError(
            f"model.weights={source} does not fit model.backbone. Choose weights and a backbone "
            f"that belong together.{format_list(errors, 8)}"
        )
    return arrays


def _tile_input_channels(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Initialize a layer that reads concatenated maps so that it computes their mean."""
    if array.shape == shape:
        return array
    if array.ndim == 1:  # a normalization layer's scale or bias
        return np.tile(array, shape[0] // len(array))
    copies = max(1, shape[-2] // array.shape[-2])
    return np.tile(array / copies, (copies, 1))
