import jax
import numpy as np
import pytest
from support import training_steps
from support.classification import create_classification

from bach_jax.datasets.sampler import Batch
from bach_jax.methods.linear_heads import fit_probe_head
from bach_jax.models.variables import merge_variables


@pytest.mark.parametrize("classes", [2, 4])
def test_the_probe_fits_the_head_and_nothing_else(classes):
    trainer = training_steps.FixedBatchTrainer(
        "demo", {"train.batch_size": "16"}, class_count=classes
    )
    pipeline, batch = trainer.pipeline, trainer.batch

    def create_batch(numbers):
        return Batch(*(field[np.array(numbers) % 16] for field in batch))

    def embed(batches):
        function = jax.jit(pipeline.embed)
        for batch in batches:
            yield from np.asarray(function(trainer.variables, batch.crops, batch.color_maps))

    head = fit_probe_head(create_batch, embed, 150, create_classification("abcd"[:classes]))
    assert set(head["params"]) == {"head"}
    images = pipeline.recolor(batch.crops, batch.color_maps)
    logits = jax.jit(pipeline.model.apply)(merge_variables(trainer.variables, head), images).logits
    assert jax.nn.softmax(logits)[np.arange(16), batch.labels].min() > 0.7
