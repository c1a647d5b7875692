"""Selects the layers' precision and kernels, like `jax.default_matmul_precision`."""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import jax
from numpy._core._multiarray_umath import __cpu_features__

ENCODING_PRECISIONS = ("auto", "float32", "bfloat16")
_AMPERE = 8  # the first compute capability with bfloat16 and cuDNN's fused attention


@dataclasses.dataclass(frozen=True)
class Precision:
    """The default is XLA's standard operations in full float32."""

    cpu_kernels: bool = False  # avoid the gradients that XLA's CPU backend runs slowly
    winograd: bool = False
    bfloat16: bool = False  # operands of products; parameters and the loss stay float32
    fused_attention: bool = False  # cuDNN's, for the shapes that it supports
    # In inference, cuBLAS applies a dense layer's bias and GELU before it writes the product.
    fused_epilogues: bool = False

    @property
    def bfloat16_activations(self) -> bool:
        """Whether convolutions and a transformer's dense layers also return bfloat16."""
        return self.bfloat16 and not self.cpu_kernels

    @property
    def compiler_options(self) -> dict[str, bool | int]:
        """The options for `jax.jit`."""
        if not self.fused_epilogues:
            return {}
        # Neither a product in Triton nor one that is merged with others gets an epilogue.
        return {"xla_gpu_enable_triton_gemm": False, "xla_gpu_dot_merger_threshold_mb": 0}

    @classmethod
    def for_hardware(cls, name: str) -> Precision:
        """`name` is `auto`, `float32` (with Winograd on a CPU), `bfloat16` or `direct`."""
        on_cpu = jax.default_backend() == "cpu"
        bfloat16 = name == "bfloat16" or (name == "auto" and _is_bfloat16_faster())
        return cls(
            cpu_kernels=on_cpu,
            winograd=on_cpu and name != "direct",
            bfloat16=bfloat16,
            fused_attention=bfloat16 and (_get_compute_capability() or 0) >= _AMPERE,
        )

    @classmethod
    def for_encoding(cls, name: str) -> Precision:
        """Return the precision for inference. See `resolve_encoding_precision` for `name`."""
        precision = cls.for_hardware(resolve_encoding_precision(name))
        return dataclasses.replace(precision, fused_epilogues=precision.fused_attention)


def resolve_encoding_precision(name: str) -> str:
    """Resolve a precision setting to `float32` or `bfloat16`, for an encoder in inference.

    On a CPU `auto` is float32, so that features do not depend on the CPU model.
    """
    precision = Precision.for_hardware(name)
    uses_bfloat16 = precision.bfloat16 and not (name == "auto" and precision.cpu_kernels)
    return "bfloat16" if uses_bfloat16 else "float32"


_current_precision = jax.make_user_context(Precision())  # jit traces again when it changes


def get_current_precision() -> Precision:
    return _current_precision.value


@contextmanager
def use_precision(precision: Precision) -> Iterator[None]:
    """Set the precision of the `models.layers` layers that are traced in this context."""
    with ExitStack() as stack:
        stack.enter_context(_current_precision(precision))
        if not (precision.bfloat16 or precision.cpu_kernels):
            # An accelerator would otherwise round the operands of Flax's own layers.
            stack.enter_context(jax.default_matmul_precision("highest"))
        yield


def _is_bfloat16_faster() -> bool:
    if jax.default_backend() == "cpu":
        return bool(__cpu_features__.get("AVX512BF16"))
    return (_get_compute_capability() or _AMPERE) >= _AMPERE


def _get_compute_capability() -> int | None:
    """Return the major compute capability of an NVIDIA GPU, or None for any other device."""
    major = str(getattr(jax.local_devices()[0], "compute_capability", "")).split(".")[0]
    return int(major) if major.isdigit() else None
