"""The training methods: fine-tuning, a linear probe and multiple-instance learning."""

from bach_jax.config.settings import Settings
from bach_jax.methods.dense_probe import DenseProbe
from bach_jax.methods.fine_tune import FineTune
from bach_jax.methods.method import Method
from bach_jax.methods.mil import Mil
from bach_jax.methods.probe import Probe


def get_method_class(settings: Settings) -> type[Method]:
    probe = DenseProbe if settings.model.windows == "dense" else Probe
    classes: dict[str, type[Method]] = {"fine_tune": FineTune, "probe": probe, "mil": Mil}
    return classes[settings.method.name]
