"""Low-rank adapters (LoRA; Hu et al., 2022) on the attention layers of a frozen transformer.

An adapter is two parameters beside a dense layer's kernel, and adds `(x @ lora_a) @ lora_b` to its
output. That is peft's LoRA with `lora_alpha` equal to the rank.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from bach_jax.core.heap import release_freed_memory
from bach_jax.models.variables import VariablePath, Variables
from bach_jax.ops.precision import get_current_precision

_ADAPTED_KERNELS = (("attn", "qkv", "kernel"), ("attn", "proj", "kernel"))
_FACTOR_NAMES = ("lora_a", "lora_b")  # [inputs, rank] and [rank, outputs]


def is_adapter(path: VariablePath) -> bool:
    return path[-1] in _FACTOR_NAMES


def create_adapters(variables: Variables, rank: int, key: jax.Array) -> Variables:
    """Create an adapter for each attention projection in `variables`. It initially adds zero."""
    rng, adapters = np.random.default_rng(np.asarray(jax.random.key_data(key))), {}
    for path, kernel in sorted(flatten_dict(variables).items()):
        if path[1] == "encoder" and path[-3:] in _ADAPTED_KERNELS:
            input_count, output_count = kernel.shape
            limit = input_count**-0.5  # as torch initializes a linear layer
            factor = rng.uniform(-limit, limit, (input_count, rank))
            adapters[*path[:-1], "lora_a"] = factor.astype(np.float32)
            adapters[*path[:-1], "lora_b"] = np.zeros((rank, output_count), np.float32)
    return unflatten_dict(adapters)


def use_adapters() -> AbstractContextManager[None]:
    """Apply each dense layer's adapter. Unlike merging, this needs no gradient of a full kernel."""
    return nn.intercept_methods(_add_adapter_output)


def _add_adapter_output(
    method: Callable[..., Any], args: tuple, kwargs: Mapping[str, Any], context: Any
) -> Any:
    layer = context.module
    is_dense_call = isinstance(layer, nn.Dense) and context.method_name == "__call__"
    if not (is_dense_call and layer.path[:1] == ("encoder",)):
        return method(*args, **kwargs)
    (x,), params = args, layer.variables["params"]
    casts_kernel = get_current_precision().bfloat16
    y = _apply_with_transient_cast(layer, params, x) if casts_kernel else method(x)
    if "lora_a" not in params:
        return y
    a, b = (params[name].astype(y.dtype) for name in _FACTOR_NAMES)
    return y + (x.astype(y.dtype) @ a) @ b


def _apply_with_transient_cast(layer: nn.Dense, params: Variables, x: jax.Array) -> jax.Array:
    """Cast the kernel to bfloat16 when each pass needs it.

    XLA would otherwise cast all kernels first, and hold those copies until the backward pass.
    """
    unbound = layer.clone(parent=None)  # its path is empty, so it is not intercepted again

    @jax.checkpoint
    def apply(params: Variables, x: jax.Array) -> Any:
        params, x = jax.lax.optimization_barrier((params, x))
        return unbound.apply({"params": params}, x)

    return apply({name: p for name, p in params.items() if name not in _FACTOR_NAMES}, x)


def merge_adapters(variables: Variables) -> Variables:
    """Add each adapter to its kernel, so that the plain encoder computes the same outputs."""
    flat = flatten_dict(variables)
    if layers := [path[:-1] for path in flat if path[-1] == "lora_a"]:
        release_freed_memory()  # of the previous merge, which was a third of the weights
    for layer in layers:
        factors = (flat.pop((*layer, name)) for name in _FACTOR_NAMES)
        flat[*layer, "kernel"] = _add_product(flat[*layer, "kernel"], *factors)
    return unflatten_dict(flat)


@jax.jit
def _add_product(kernel: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    return kernel + jnp.matmul(a, b, precision="highest")
