"""Matrix products and attention, with float32 or bfloat16 operands and float32 accumulation."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from bach_jax.ops.precision import Precision


def matmul(x: Array, kernel: Array, bfloat16: bool) -> Array:
    """[..., in] with [in, out] -> [..., out]."""
    rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    return _matmul(rows, kernel, bfloat16).reshape(*x.shape[:-1], kernel.shape[1])


def attention(q: Array, k: Array, v: Array, precision: Precision) -> Array:
    """Attend over [n, heads, tokens, features]. The softmax is computed in float32."""
    # With a single query, the attention matrix is too small for fusion to help.
    if precision.fused_attention and q.shape == k.shape and _is_supported_by_cudnn(q.shape):
        return _apply_cudnn_attention(q, k, v)
    dtype = jnp.bfloat16 if precision.bfloat16 else jnp.float32
    einsum = functools.partial(
        jnp.einsum, precision=get_lax_precision(dtype), preferred_element_type=jnp.float32
    )
    q = q.astype(jnp.float32) * q.shape[-1] ** -0.5
    weights = jax.nn.softmax(einsum("nhqc,nhkc->nhqk", q.astype(dtype), k.astype(dtype)))
    return einsum("nhqk,nhkc->nhqc", weights.astype(dtype), v.astype(dtype))


def _call_cudnn(q: Array, k: Array, v: Array, padding: int = 0) -> Array:
    """`padding` is the number of masked tokens to append for the call."""
    batch_size, _, token_count, _ = q.shape
    pads = ((0, 0), (0, padding), (0, 0), (0, 0))
    q, k, v = (jnp.pad(x.swapaxes(1, 2).astype(jnp.bfloat16), pads) for x in (q, k, v))
    lengths = jnp.full(batch_size, token_count, jnp.int32) if padding else None
    output = jax.nn.dot_product_attention(
        q, k, v, key_value_seq_lengths=lengths, implementation="cudnn"
    )
    return output[:, :token_count].swapaxes(1, 2)


def _call_cudnn_forward(q: Array, k: Array, v: Array) -> tuple[Array, Callable]:
    # JAX refuses to differentiate an odd number of tokens, which most ViTs have.
    return jax.vjp(functools.partial(_call_cudnn, padding=q.shape[2] % 2), q, k, v)


_apply_cudnn_attention = jax.custom_vjp(lambda q, k, v: _call_cudnn(q, k, v))
_apply_cudnn_attention.defvjp(_call_cudnn_forward, lambda pullback, dy: pullback(dy))


def _is_supported_by_cudnn(shape: tuple[int, ...]) -> bool:
    """Trace the call, since JAX checks the head width and cuDNN's version only while tracing."""
    try:
        jax.eval_shape(_apply_cudnn_attention, *[jax.ShapeDtypeStruct(shape, jnp.float32)] * 3)
    except RuntimeError:  # including NotImplementedError
        return False
    return True


def get_lax_precision(dtype: jax.typing.DTypeLike) -> lax.Precision | None:
    # GPUs and TPUs would otherwise round float32 operands to a lower precision.
    return lax.Precision.HIGHEST if dtype == jnp.float32 else None


def _contract(a: Array, b: Array, axes: tuple[int, int], bfloat16: bool) -> Array:
    dtype = jnp.bfloat16 if bfloat16 else jnp.float32
    return lax.dot_general(
        a.astype(dtype),
        b.astype(dtype),
        (((axes[0],), (axes[1],)), ((), ())),
        precision=get_lax_precision(dtype),
        preferred_element_type=jnp.float32,
    )


# JAX's automatic gradients add a transpose and leave dy in float32, and both are slow.
@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _matmul(x: Array, kernel: Array, bfloat16: bool) -> Array:
    return _contract(x, kernel, (1, 0), bfloat16)


def _forward(x: Array, kernel: Array, bfloat16: bool) -> tuple[Array, tuple[Array, Array]]:
    return _matmul(x, kernel, bfloat16), (x, kernel)


def _backward(bfloat16: bool, residuals: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = residuals
    return _contract(dy, kernel, (1, 1), bfloat16), _contract(x, dy, (0, 0), bfloat16)


_matmul.defvjp(_forward, _backward)
