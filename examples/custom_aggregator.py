"""Pools an image's windows by gated attention (Ilse et al. 2018), instead of a vote.

Training draws bags of windows from each image. Testing pools all of them.
"""

import tempfile

import flax.linen as nn
from jax import Array
from ml_collections import ConfigDict

import bach_jax


@bach_jax.register("aggregator", "attention")
class GatedAttention(nn.Module):
    hidden: int = 32

    @nn.compact
    def __call__(self, windows: Array, mask: Array, *, train: bool) -> Array:
        """[batch, windows, features] -> [batch, features]. `mask` is False for padding."""
        content = nn.tanh(nn.Dense(self.hidden)(windows))
        gate = nn.sigmoid(nn.Dense(self.hidden)(windows))
        scores = nn.Dense(1)(content * gate)
        weights = nn.softmax(scores, axis=1, where=mask[:, :, None])
        return (weights * windows).sum(axis=1)


def get_config() -> ConfigDict:
    config = bach_jax.load_config("demo", {"split.folds": 2, "split.fold": 0})
    config.model.aggregator = "attention"
    config.train.bag_size = 4
    config.train.batch_size = 16
    return config


if __name__ == "__main__":
    result = bach_jax.train(get_config(), tempfile.mkdtemp(prefix="bach-jax-"))
    print(f"Balanced accuracy {result.metrics['balanced_accuracy']:.2f}, in {result.path}")
    print(f"Single windows alone: {result.metrics['patch_accuracy']:.2f}")
