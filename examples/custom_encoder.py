"""Trains an encoder built from standard Flax layers, with a standard Optax optimizer."""

import tempfile

import flax.linen as nn
import optax
from jax import Array
from ml_collections import ConfigDict

import bach_jax


@bach_jax.register("encoder", "small_cnn")
class SmallCnn(nn.Module):
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        """Standardized images [n, h, w, 3] -> a feature map [n, h', w', c], later averaged."""
        for width in self.widths:
            x = nn.Conv(width, (3, 3), strides=2, use_bias=False)(x)
            x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)
            x = nn.relu(x)
        return nn.Dropout(0.1, deterministic=not train)(x)


# It is called with the schedule that train.learning_rate and train.schedule give.
bach_jax.register("optimizer", "nadamw")(optax.nadamw)


def get_config() -> ConfigDict:
    config = bach_jax.load_config("demo", {"split.folds": 2, "split.fold": 0})
    config.model.backbone = "small_cnn"
    config.small_cnn = {"widths": (16, 24, 32, 48)}
    config.train.optimizer = "nadamw"
    config.nadamw = {"weight_decay": 0.01}
    return config


if __name__ == "__main__":
    result = bach_jax.train(get_config(), tempfile.mkdtemp(prefix="bach-jax-"))
    print(f"Balanced accuracy {result.metrics['balanced_accuracy']:.2f}, in {result.path}")
