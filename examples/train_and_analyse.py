"""Trains from Python, and analyzes the errors with pandas and the model with Flax."""

import tempfile

import jax
import pandas as pd

import bach_jax
from bach_jax.cohorts import synthetic


def main() -> None:
    config = bach_jax.load_config("demo")
    config.split.folds = 2
    config.train.steps = 150
    config.train.label_smoothing = 0.1
    result = bach_jax.train(config, tempfile.mkdtemp(prefix="bach-jax-"))
    print(f"Balanced accuracy {result.metrics['balanced_accuracy']:.2f}, in {result.path}")

    table = result.predictions
    print(pd.crosstab(table.label, table.prediction))
    table["is_correct"] = table.label == table.prediction
    print("The patients with the lowest accuracy:")
    print(table.groupby("patient").is_correct.mean().nsmallest(3))

    # A predictor exposes its Flax module and each fold's variables.
    predictor = bach_jax.load(result.path)
    image_path = synthetic.cached_cohort().parent / table.file[0]
    images = predictor.inputs(image_path, fold=0)
    outputs = predictor.model.apply(predictor.variables[0], images)
    print("Windows:", images.shape, "embeddings:", outputs.embedding.shape)
    print("Fold 0 predicts", jax.nn.softmax(outputs.logits).mean(axis=0).round(2))
    print("The ensemble predicts", predictor.predict(image_path).label)


if __name__ == "__main__":
    main()
