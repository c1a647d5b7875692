"""Times `bach_jax.train`, by wrapping its training step."""

import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import flax.linen as nn
import jax
import numpy as np
import optax
import psutil
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

import bach_jax
from bach_jax.cohorts.cohort import read_cohort
from bach_jax.config.loading import resolve_settings
from bach_jax.datasets.dataset import Dataset
from bach_jax.datasets.duplicates import find_duplicates
from bach_jax.datasets.sampler import Batch, CropSampler
from bach_jax.features.pipeline import Pipeline
from bach_jax.images.crops import CropGeometry
from bach_jax.methods import gradient_training
from bach_jax.ops.precision import Precision
from bach_jax.training import fit, micro_batches
from bach_jax.training.invariance import use_batch_invariant_layers
from bach_jax.training.state import TrainState, replicate
from benchmarks import weights
from benchmarks.measurement import Stopwatch, Timing, time_call

_WARMUP_STEPS = 6  # steps, during which a CPU's heap still grows


class _StopTraining(Exception):
    pass


class StepInputs(NamedTuple):
    """The inputs with which PyTorch reproduces a training step."""

    images: np.ndarray  # float32 [batch, scales, size, size, 3], recolored, from 0 to 255
    labels: np.ndarray  # [batch]
    dropout_masks: list[np.ndarray]  # [rows, features]: the factors of each Dropout layer


def describe_device() -> Timing:
    device = jax.local_devices()[0]
    hardware = {
        "platform": device.platform,
        "device": device.device_kind,
        "devices": jax.local_device_count(),
        "backend": device.client.platform_version,
        "bfloat16": Precision.for_hardware("auto").bfloat16,
    }
    return Timing(0, hardware)


def record_compilations() -> list[float]:
    """Return a list to which the seconds of every later compilation are appended."""
    durations: list[float] = []

    def record_event(event: str, seconds: float, **_: Any) -> None:
        if event.endswith("backend_compile_duration"):
            durations.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    return durations


def load_timing_config(name: str, overrides: Mapping[str, object]) -> ConfigDict:
    """Select one fold and random weights, which cost the same as pretrained ones."""
    defaults = {
        "model.weights": "none",
        "train.learning_rate": 1e-7,
        "train.checks": 0,
        "split.scheme": "folds",
        "split.by": "image",
        "split.fold": 0,
    }
    config = bach_jax.load_config(name, {**defaults, **overrides})
    if config.model.backbone != "alexnet":
        config.model.batch_norm = "frozen"  # as with pretrained weights
    return config


def _load_unbounded_config(name: str, cohort: Path, batch_size: int, precision: str) -> ConfigDict:
    overrides = {"train.batch_size": batch_size, "train.precision": precision, "data.root": cohort}
    return load_timing_config(name, overrides | {"train.steps": 100_000})


def train_until(
    config: ConfigDict,
    is_done: Callable[[TrainState, dict[str, Any]], bool],
    before_step: Callable[[TrainState, Batch], None] = lambda state, batch: None,
    skips_updates: bool = False,
) -> None:
    """Run `bach_jax.train` until `is_done(state, metrics)` is true after a step.

    With `skips_updates`, it only draws the batches and counts the steps.
    """
    run_train_step = micro_batches.run_train_step

    def run_step(state: TrainState, loss_fn: Any, batch: Batch, *arguments: Any) -> Any:
        before_step(state, batch)
        if skips_updates:
            state, metrics = state.replace(step=state.step + 1), {"loss": 0.0}
        else:
            state, metrics = run_train_step(state, loss_fn, batch, *arguments)
        if is_done(state, metrics):
            raise _StopTraining
        return state, metrics

    config.train.checkpoint_seconds = 1e9
    with (
        tempfile.TemporaryDirectory() as workdir,
        mock.patch.object(micro_batches, "run_train_step", run_step),
        suppress(_StopTraining),
    ):
        bach_jax.train(config, workdir)


def capture_first_step(config: ConfigDict) -> tuple[TrainState, Any, Batch]:
    """Return the state, the loss function and the first batch that `bach_jax.train` gives `fit`."""
    captured = []

    def capture_arguments(state: TrainState, loss_fn: Any, batches: Any, **_: Any) -> None:
        captured.append((state, loss_fn, next(batches)))
        raise _StopTraining

    config.train.probe = 0
    with mock.patch.object(gradient_training, "fit", capture_arguments):
        train_until(config, lambda state, metrics: False)
    return captured[0]


def copy_torch_tensors(variables: dict[str, Any]) -> weights.Tensors:
    """Copy the arrays, since the next step reuses their buffers."""
    arrays = flatten_dict(variables, sep="/")
    return weights.convert_to_torch({path: np.array(array) for path, array in arrays.items()})


def create_input_recorder(config: ConfigDict) -> Callable[[TrainState, Batch], StepInputs]:
    """The batch must have crops that were extracted on the host."""
    pipeline = Pipeline.from_settings(resolve_settings(config), class_count=4)

    @jax.jit
    def compute_inputs(variables: Any, key: Any, step: Any, crops: Any, color_maps: Any) -> tuple:
        images, masks = pipeline.recolor(crops, color_maps), []

        def record_mask(method: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
            if isinstance(context.module, nn.Dropout) and context.method_name == "__call__":
                masks.append(method(jax.numpy.ones_like(args[0])))
                return args[0]
            return method(*args, **kwargs)

        # The keys of `BatchInvariantApply`: from the step, the model's first call and the example.
        key = jax.random.fold_in(jax.random.fold_in(jax.random.wrap_key_data(key), step), 1)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, np.arange(len(images)))
        with nn.intercept_methods(record_mask), use_batch_invariant_layers(keys, np.ones(1), ()):
            pipeline.model.apply(variables, images, train=True, mutable=["batch_stats"])
        return images, masks  # XLA eliminates the model's unused output

    def record_inputs(state: TrainState, batch: Batch) -> StepInputs:
        images, masks = compute_inputs(
            state.variables, state.key, state.step, batch.crops, batch.color_maps
        )
        return StepInputs(np.array(images), batch.labels, list(map(np.array, masks)))

    return record_inputs


def _sample_first_gradients(state: TrainState) -> weights.Tensors:
    """After the first step, the momentum equals the gradient."""
    momentum = optax.tree.get(state.opt_state, "trace")
    return weights.sample_kernels(copy_torch_tensors({"params": momentum}))


def time_training(
    config_name: str, cohort: Path, batch_size: int, seconds: float, precision: str = "auto"
) -> Timing:
    """Return the seconds per sample. The output is the gradients of the first step."""
    compilations, stopwatch, gradients = (
        record_compilations(),
        Stopwatch(seconds, _WARMUP_STEPS),
        {},
    )
    loop_times, sampler_times, create_batch = [], [], CropSampler.create_batch

    def is_done(state: TrainState, _: Any) -> bool:
        if not gradients:
            gradients.update(_sample_first_gradients(state))
        loop_times.append(time.thread_time())
        return stopwatch.is_done(state.step.block_until_ready)

    def create_timed_batch(*arguments: Any, **options: Any) -> Batch:
        sampler_times.append(time.thread_time())
        return create_batch(*arguments, **options)

    with mock.patch.object(CropSampler, "create_batch", create_timed_batch):
        train_until(_load_unbounded_config(config_name, cohort, batch_size, precision), is_done)
    timing = stopwatch.get_timing(batch_size, gradients)
    loop, sampler = (
        1e3 * np.diff(times[_WARMUP_STEPS - 1 :]).mean() for times in (loop_times, sampler_times)
    )
    note = f"Host CPU ms per step: {loop:.2f} in the loop, {sampler:.2f} sampling. {timing.note}"
    return timing._replace(note=note, compile_seconds=sum(compilations))


def save_first_step(config_name: str, cohort: Path, batch_size: int, directory: Path) -> Timing:
    """Save the first step's weights and inputs. The output is its gradients in float32."""
    config, gradients = _load_unbounded_config(config_name, cohort, batch_size, "float32"), {}

    def save_step(state: TrainState, batch: Batch) -> None:
        images, labels, dropout_masks = create_input_recorder(config)(state, batch)
        directory.mkdir()
        np.savez(directory / "weights.npz", **copy_torch_tensors(state.variables))
        np.savez(directory / "inputs.npz", images, labels, *dropout_masks)

    def is_done(state: TrainState, _: Any) -> bool:
        gradients.update(_sample_first_gradients(state))
        return True

    train_until(config, is_done, save_step)
    return Timing(0, gradients)


def time_step(
    config_name: str, cohort: Path, batch_size: int, seconds: float, precision: str
) -> Timing:
    """Return the seconds per sample of `fit`, on one batch of uint8 crops on the device."""
    # The warmup fills `fit`'s queue of steps. After that it runs at the device's rate.
    stopwatch = Stopwatch(
        seconds, warmup_count=_WARMUP_STEPS if jax.default_backend() == "cpu" else 20
    )

    def repeat_indices() -> Iterator[np.ndarray]:
        while not stopwatch.is_done():
            yield np.arange(batch_size)
        raise _StopTraining

    def compute_loss(loss_fn: Any, batch: Batch, apply: Any, indices: Any) -> Any:
        return loss_fn(apply, jax.tree.map(lambda array: array[indices], batch))

    def fit_on_device(state: TrainState, loss_fn: Any, batches: Any, **options: Any) -> None:
        loss_fn = jax.tree_util.Partial(compute_loss, loss_fn, replicate(next(batches)))
        fit(state, loss_fn, repeat_indices(), precision=precision, partition=options["partition"])

    config = _load_unbounded_config(config_name, cohort, batch_size, precision)
    config.train.crops_on, config.stain.method = "host", "none"
    with mock.patch.object(gradient_training, "fit", fit_on_device):
        train_until(config, lambda state, metrics: False)
    return stopwatch.get_timing(batch_size)


def time_startup(cohort: Path) -> Timing:
    """Return the seconds from the process's start to the start of the first, compiled step."""
    end_times = []

    def is_done(_: TrainState, metrics: dict[str, Any]) -> bool:
        metrics["loss"].block_until_ready()
        end_times.append(time.time())
        return len(end_times) == 2

    train_until(_load_unbounded_config("conv3_concat", cohort, 60, "auto"), is_done)
    first_end, step_seconds = end_times[0] - psutil.Process().create_time(), np.ptp(end_times)
    return Timing(first_end - step_seconds, note=f"The step ends at {first_end:.1f} s")


def time_preparation(cohort: Path) -> Timing:
    settings = resolve_settings(bach_jax.load_config("conv3_concat"))
    crops = CropGeometry.from_settings(settings)
    return time_call(lambda: find_duplicates(Dataset(read_cohort(cohort), crops, settings.nuclei)))


def time_mil(table: Path, workdir: Path, overrides: Mapping[str, object]) -> Timing:
    """Time --config mil, from the feature files to the report."""
    config = bach_jax.load_config("mil", {"data.root": table, **overrides})
    timing = time_call(lambda: bach_jax.train(config, workdir))
    accuracy = timing.output.metrics["accuracy"]
    return Timing(timing.seconds, note="" if accuracy is None else f"Accuracy {accuracy:.2f}")
