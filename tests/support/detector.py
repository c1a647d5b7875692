"""Creates models from a few settings, and a tiny one with fixed weights."""

import numpy as np
from flax.traverse_util import unflatten_dict

from bach_jax.config.settings import Settings
from bach_jax.features.types import FoldWeights
from bach_jax.inference.fold_model import FoldModel
from bach_jax.inference.predictor import Predictor
from bach_jax.inference.voting import Vote
from bach_jax.models.build import ENCODERS, can_fuse, create_classifier, create_encoder
from bach_jax.models.fusions import FUSIONS
from bach_jax.models.initialization import compute_variable_shapes


def create_settings(backbone, fusion, size, **others):
    fields = [size] if fusion == "none" else [size, 2 * size, 4 * size]
    crops = {"fields": fields, "size": size, "stride": size, "window": fields[-1]}
    return Settings.from_flat(
        {
            **{f"crops.{name}": value for name, value in crops.items()},
            **{"model.backbone": backbone, "model.fusion": fusion, "stain.method": "none"},
            **{key.replace("__", "."): value for key, value in others.items()},
        }
    )


def create_test_model(backbone, fusion, size=224, classes=4):
    return create_classifier(create_settings(backbone, fusion, size), classes)


def get_supported_fusions(backbone):
    encoder = create_encoder(create_settings(backbone, "none", 224))
    return [name for name, create in FUSIONS.items() if can_fuse(encoder, create())]


ALL_MODELS = [
    (backbone, fusion) for backbone in ENCODERS for fusion in get_supported_fusions(backbone)
]


def create_predictor(settings, variables, classes="abcd"):
    fold = FoldModel(FoldWeights(variables, None), Vote("mean"), None)
    return Predictor(settings, [fold], classes, 0.5)


def create_averaging_predictor(settings, first, head, bias, classes="abcd"):
    """Every layer averages. `first` scales the first one, and `head` [classes] the last."""
    model, crops = create_classifier(settings, 4), settings.crops

    def create_array(leaf, shape):
        if leaf == "kernel":
            return np.full(shape, 1 / np.prod(shape[:-1]), np.float32)
        return np.full(shape, leaf in ("scale", "var"), np.float32)

    shapes = compute_variable_shapes(model, len(crops.fields), crops.size)
    variables = unflatten_dict(
        {path: create_array(path[-1], shape) for path, shape in shapes.items()}
    )
    variables["params"]["encoder"]["conv1"]["kernel"] *= first
    variables["params"]["head"]["logits"]["kernel"] *= head
    variables["params"]["head"]["logits"]["bias"] += bias
    return create_predictor(settings, variables, classes)


def create_darkness_detector(classes="abcd", windows="separate"):
    """The last class is dark, and the first is the default."""
    settings = create_settings("tiny", "none", 128, crops__stride=64, model__windows=windows)
    return create_averaging_predictor(settings, -1, [0, 0, 0, 30], [2, 0, 0, 0], classes)
