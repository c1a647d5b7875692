"""The synthetic classes need detail and context, so no single scale can solve them."""

from bach_jax.config.loading import load_config
from bach_jax.evaluation.folds import compute_run_metrics
from bach_jax.workflows import train


def test_fusion_beats_every_single_scale(tmp_path, without_page):
    def measure_accuracy(name, overrides):
        config = load_config(
            "demo", {"split.folds": "2", "split.fold": "0", "train.checks": "0", **overrides}
        )
        return compute_run_metrics(train.train(config, tmp_path / name))["accuracy"]

    fused = measure_accuracy("fused", {})
    singles = [
        measure_accuracy(field, {"crops.fields": field, "model.fusion": "none"})
        for field in ("32", "96", "256")
    ]
    assert fused >= 0.9
    assert max(singles) <= 0.7
