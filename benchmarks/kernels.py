"""Compiles each config's main program for a GPU, on a machine that has none.

JAX_PLATFORMS=cpu python -m benchmarks.kernels h100_sxm.txtpb
JAX_PLATFORMS=cpu python -m benchmarks.kernels h100_sxm.txtpb --only embed conv3_concat --largest 9

It needs `jax[cuda13]`, and a device description from XLA's repository: a GpuTargetConfigProto in
text format. If a config fine-tunes, the program is its training step, including cropping and stain
normalization, without train.cache. Otherwise it is the encoder on a full batch.

XLA cannot autotune without the device, so a real GPU may run other kernels. cuDNN needs a driver,
so its attention is compiled as an opaque kernel with the same inputs and outputs.
"""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jax import Array, ShapeDtypeStruct
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import bach_jax
from bach_jax.config.loading import list_built_in_configs, resolve_settings
from bach_jax.config.method_settings import FineTuneSettings
from bach_jax.config.settings import Settings
from bach_jax.features import batching, programs
from bach_jax.features.pipeline import Pipeline
from bach_jax.models import initialization
from bach_jax.ops.precision import Precision, use_precision
from bach_jax.training.partition import BatchPartition
from bach_jax.training.state import DEVICE_AXIS
from bach_jax.training.step import train_step
from benchmarks import inputs
from benchmarks.jobs.jax_training import capture_first_step, load_timing_config
from benchmarks.measurement import create_parser, open_workdir, print_header, print_row

_DINOV2 = {"patch": 14, "layer_scale": True}
# The architectures of the built-in configs' transformers, so that no weights are downloaded.
_ARCHITECTURES = {
    "facebook/dinov2-small": _DINOV2,
    "facebook/dinov2-base": _DINOV2 | {"width": 768, "heads": 12, "hidden": 3072},
    "midnight": _DINOV2 | {"width": 1536, "depth": 40, "heads": 24, "hidden": 4096, "swiglu": True},
}
_TRAINING = Precision(bfloat16=True, fused_attention=True)
_ENCODING = Precision(bfloat16=True, fused_attention=True, fused_epilogues=True)
_OPAQUE_CALLS = {"xla_gpu_mock_custom_calls": True}
_KERNEL = re.compile(r"%(?P<name>\S+) = (?P<outputs>.+?) (?:fusion|custom-call|copy)\(")
_WORKSPACE = re.compile(r", [su]8\[\d+\]\{0\}\)$")  # the last output of a library's call
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(?P<bits>\d+))\[(?P<shape>[\d,]*)\]")


class Kernel(NamedTuple):
    written_bytes: int
    name: str
    outputs: str


def list_kernels(hlo_text: str) -> list[Kernel]:
    """Return the kernels of the entry computation. Those inside a loop are omitted."""
    kernels = []
    for kernel in _KERNEL.finditer(hlo_text.partition("\nENTRY ")[2]):
        arrays = list(_ARRAY.finditer(_WORKSPACE.sub("", kernel["outputs"])))
        bit_count = sum(
            int(array["bits"] or 8) * math.prod(map(int, re.findall(r"\d+", array["shape"])))
            for array in arrays
        )
        kernels.append(Kernel(bit_count // 8, kernel["name"], " ".join(a[0] for a in arrays)))
    return kernels


def _call_opaque_kernel(output_like: Any, *arrays: Array) -> Any:
    outputs = jax.tree.map(lambda x: ShapeDtypeStruct(x.shape, x.dtype), output_like)
    return jax.ffi.ffi_call("attention", outputs)(*arrays)


def _apply_opaque_attention(q: Array, k: Array, v: Array, **_: Any) -> Array:
    @jax.custom_gradient
    def attend(*qkv: Array) -> tuple[Array, Callable]:
        output = _call_opaque_kernel(qkv[0], *qkv)
        return output, lambda dy: tuple(_call_opaque_kernel(qkv, *qkv, output, dy))

    return attend(q, k, v)


def _describe_arrays(tree: Any, mesh: Mesh) -> Any:
    sharding = NamedSharding(mesh, PartitionSpec())
    return jax.tree.map(lambda x: ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def _create_zero_variables(model: Any, scale_count: int, size: int, *_: Any) -> dict:
    shapes = initialization.compute_variable_shapes(model, scale_count, size)
    return {path: np.zeros(shape, np.float32) for path, shape in shapes.items()}


def lower_step(name: str, cohort: Path, mesh: Mesh) -> tuple[str, jax.stages.Lowered]:
    config = load_timing_config(name, {"data.root": cohort, "train.crops_on": "device"})
    config.train.cache = False
    with mock.patch.object(initialization, "_init_random_variables", _create_zero_variables):
        state, loss_fn, batch = capture_first_step(config)
    size = len(batch.labels)
    partition = BatchPartition.create(size, bool(state.batch_stats), 1, 2 * size)
    micro_batch = jax.tree.map(lambda x: x[0], next(partition.split_batch(batch)))
    # `jax.pmap` takes only real devices, and this is the program that it builds.
    replicated = PartitionSpec()
    step = jax.shard_map(
        train_step, mesh=mesh, in_specs=replicated, out_specs=replicated, check_vma=False
    )
    with use_precision(_TRAINING):
        arguments = _describe_arrays((state, loss_fn, micro_batch), mesh)
        return f"Step, {size} samples", jax.jit(step, donate_argnums=0).lower(*arguments)


def lower_encoder(settings: Settings, mesh: Mesh) -> tuple[str, jax.stages.Lowered]:
    settings = settings.replace({"model.architecture": _ARCHITECTURES[settings.model.weights]})
    pipeline = Pipeline.from_settings(settings, class_count=4)
    crops, scale_count = pipeline.crops, len(pipeline.crops.fields_of_view)
    variables = unflatten_dict(
        _create_zero_variables(pipeline.model, scale_count, settings.crops.size)
    )
    with mock.patch.object(jax, "default_backend", lambda: "gpu"):
        size = pipeline.get_max_micro_batch_size()
    scale_axis = () if crops.is_dense else (scale_count,)
    arguments = [
        programs.select_encoding_variables(variables),
        ShapeDtypeStruct((size, *scale_axis, crops.size, crops.size, 3), jnp.uint8),
        *([ShapeDtypeStruct((size, 5), jnp.float32)] if crops.is_dense else []),
        ShapeDtypeStruct((size, 5, 3), jnp.float32),
    ]
    mesh = Mesh(mesh.devices, batching._get_mesh().axis_names)
    with mock.patch.object(batching, "_get_mesh", lambda: mesh):
        encode: Any = programs._shard_kernel(pipeline, _ENCODING, None)
    return f"Encoder, {size} tiles", encode.lower(*_describe_arrays(arguments, mesh))


def main() -> None:
    parser, names = create_parser(__doc__), list(list_built_in_configs())
    parser.add_argument("device", type=Path, help="the path of the device description")
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="CONFIG")
    parser.add_argument("--largest", type=int, default=0, help="kernels to list for each config")
    arguments = parser.parse_args()
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=arguments.device.read_text(), topology="1x1x1"
    )
    mesh = Mesh(topology.devices, (DEVICE_AXIS,))

    print(topology.devices[0].device_kind)
    print_header("Config", "Program", "Kernels", "Written GB", "Peak GB")
    with (
        open_workdir() as workdir,
        mock.patch.object(jax.nn, "dot_product_attention", _apply_opaque_attention),
    ):
        cohort = inputs.write_synthetic_cohort(workdir / "cohort")
        for name in arguments.only:
            settings = resolve_settings(bach_jax.load_config(name))
            if isinstance(settings.method, FineTuneSettings):
                title, lowered = lower_step(name, cohort, mesh)
            else:
                title, lowered = lower_encoder(settings, mesh)
            compiled: Any = lowered.compile(_OPAQUE_CALLS)
            kernels = list_kernels(compiled.as_text())
            written = sum(kernel.written_bytes for kernel in kernels)
            peak = compiled.memory_analysis().peak_memory_in_bytes
            print_row(name, title, len(kernels), f"{written / 1e9:.2f}", f"{peak / 1e9:.2f}")
            for kernel in sorted(kernels, reverse=True)[: arguments.largest]:
                print_row("", kernel.outputs, kernel.name, f"{kernel.written_bytes / 1e9:.3f}", "")


if __name__ == "__main__":
    main()
