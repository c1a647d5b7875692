"""One record for each set of weights that is known by name. docs/encoders.md lists them."""

import dataclasses
from pathlib import Path
from typing import NamedTuple

from bach_jax.config.settings import Settings

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # as a hub repository names them
WEIGHT_SUFFIXES = (".pth", ".pt", ".bin", ".safetensors")
WITHHELD = "withheld"  # a packed model's `model.weights`, instead of a path


class InputScaling(NamedTuple):
    """The mean and standard deviation of RGB values from 0 to 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


class ViTShape(NamedTuple):
    width: int
    depth: int
    heads: int
    patch: int


@dataclasses.dataclass(frozen=True)
class WeightsRecord:
    name: str
    source: str  # a URL or a Hugging Face id
    license: str
    citation: str
    sha256: str = ""  # or its first digits, which is all that torchvision publishes
    # A pathology encoder takes tiles of `tile_size` px at `mpp` µm/px, resized to 224 px.
    mpp: float | None = None
    tile_size: int | None = None
    scaling: InputScaling | None = None  # of a transformer; a convolutional encoder has its own


IMAGENET_SCALING = InputScaling((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_SYMMETRIC_SCALING = InputScaling((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PathologyEncoder(WeightsRecord):
    """These values override the encoder's config files, which omit some and misstate others."""

    mpp: float = 0.5
    tile_size: int = 224
    file_name: str = "pytorch_model.bin"
    gated: bool = True
    shape: ViTShape
    scaling: InputScaling = IMAGENET_SCALING
    tokens: str = "class"  # the `model.tokens` that gives its authors' embedding
    aliases: tuple[str, ...] = ()  # TRIDENT's name for it, and other ids


_SAFETENSORS = "model.safetensors"
_UNI = (
    "Chen et al. (2024). Towards a general-purpose foundation model for computational pathology. "
    "doi:10.1038/s41591-024-02857-3"
)
_HIBOU = (
    "Nechaev et al. (2024). Hibou: a family of foundational vision transformers for pathology. "
    "arXiv:2406.05074"
)
_HIBOU_SCALING = InputScaling((0.7068, 0.5755, 0.722), (0.195, 0.2316, 0.1816))
_KAIKO_ID = "1aurent/{}.kaiko_ai_towards_large_pathology_fms"


def _create_kaiko_record(
    name: str, architecture: str, shape: ViTShape, *aliases: str
) -> PathologyEncoder:
    return PathologyEncoder(
        f"kaiko-{name}",
        _KAIKO_ID.format(architecture),
        "kaiko.ai non-commercial",
        "kaiko.ai et al. (2024). Towards large-scale training of pathology foundation models. "
        "arXiv:2404.15217",
        tile_size=256,
        file_name=_SAFETENSORS,
        gated=False,
        shape=shape,
        scaling=_SYMMETRIC_SCALING,
        aliases=aliases,
    )


PATHOLOGY_ENCODERS = {
    encoder.name: encoder
    for encoder in (
        PathologyEncoder(
            "midnight",
            "kaiko-ai/midnight",
            "MIT",
            "Karasikov et al. (2025). Training state-of-the-art pathology foundation models with "
            "orders of magnitude less data. arXiv:2504.05186",
            file_name=_SAFETENSORS,
            gated=False,
            shape=ViTShape(1536, 40, 24, 14),
            scaling=_SYMMETRIC_SCALING,
            tokens="mean",
            aliases=("midnight12k",),
        ),
        PathologyEncoder(
            "uni",
            "MahmoodLab/UNI",
            "CC-BY-NC-ND-4.0",
            _UNI,
            tile_size=256,
            shape=ViTShape(1024, 24, 16, 16),
            aliases=("uni_v1",),
        ),
        PathologyEncoder(
            "uni2-h",
            "MahmoodLab/UNI2-h",
            "CC-BY-NC-ND-4.0",
            _UNI,
            tile_size=256,
            shape=ViTShape(1536, 24, 24, 14),
            aliases=("uni_v2", "uni2"),
        ),
        PathologyEncoder(
            "virchow",
            "paige-ai/Virchow",
            "Apache-2.0",
            "Vorontsov et al. (2024). A foundation model for clinical-grade computational "
            "pathology and rare cancers detection. doi:10.1038/s41591-024-03141-0",
            shape=ViTShape(1280, 32, 16, 14),
            tokens="mean",
        ),
        PathologyEncoder(
            "virchow2",
            "paige-ai/Virchow2",
            "CC-BY-NC-ND-4.0",
            "Zimmermann et al. (2024). Virchow2: scaling self-supervised mixed magnification "
            "models in pathology. arXiv:2408.00738",
            shape=ViTShape(1280, 32, 16, 14),
            tokens="mean",
        ),
        PathologyEncoder(
            "h-optimus-0",
            "bioptimus/H-optimus-0",
            "Apache-2.0",
            "Saillard et al. (2024). H-optimus-0. "
            "https://github.com/bioptimus/releases/tree/main/models/h-optimus/v0",
            shape=ViTShape(1536, 40, 24, 14),
            scaling=InputScaling((0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)),
            aliases=("hoptimus0",),
        ),
        # Its authors extract 256 px and keep the central 224, so the network sees 0.5 µm/px.
        PathologyEncoder(
            "gigapath",
            "prov-gigapath/prov-gigapath",
            "Apache-2.0",
            "Xu et al. (2024). A whole-slide foundation model for digital pathology from "
            "real-world data. doi:10.1038/s41586-024-07441-w",
            shape=ViTShape(1536, 40, 24, 16),
        ),
        PathologyEncoder(
            "phikon",
            "owkin/phikon",
            "Owkin non-commercial",
            "Filiot et al. (2023). Scaling self-supervised learning for histopathology with masked "
            "image modeling. doi:10.1101/2023.07.21.23292757",
            gated=False,
            shape=ViTShape(768, 12, 12, 16),
        ),
        PathologyEncoder(
            "phikon-v2",
            "owkin/phikon-v2",
            "Owkin non-commercial",
            "Filiot et al. (2024). Phikon-v2, a large and public feature extractor for biomarker "
            "prediction. arXiv:2409.09173",
            file_name=_SAFETENSORS,
            gated=False,
            shape=ViTShape(1024, 24, 16, 16),
            aliases=("phikon_v2",),
        ),
        PathologyEncoder(
            "hibou-b",
            "histai/hibou-b",
            "Apache-2.0",
            _HIBOU,
            file_name=_SAFETENSORS,
            shape=ViTShape(768, 12, 12, 14),
            scaling=_HIBOU_SCALING,
        ),
        PathologyEncoder(
            "hibou-l",
            "histai/hibou-L",
            "Apache-2.0",
            _HIBOU,
            file_name=_SAFETENSORS,
            shape=ViTShape(1024, 24, 16, 14),
            scaling=_HIBOU_SCALING,
            aliases=("hibou_l",),
        ),
        _create_kaiko_record("vits16", "vit_small_patch16_224", ViTShape(384, 12, 6, 16)),
        _create_kaiko_record("vits8", "vit_small_patch8_224", ViTShape(384, 12, 6, 8)),
        _create_kaiko_record("vitb16", "vit_base_patch16_224", ViTShape(768, 12, 12, 16)),
        _create_kaiko_record("vitb8", "vit_base_patch8_224", ViTShape(768, 12, 12, 8)),
        _create_kaiko_record(
            "vitl14",
            "vit_large_patch14_reg4_dinov2",
            ViTShape(1024, 24, 16, 14),
            _KAIKO_ID.format("vit_large_patch14_reg4_224"),
        ),
    )
}

_TORCHVISION = "https://download.pytorch.org/models/"
_RESNET = "He et al. (2016). Deep residual learning for image recognition. arXiv:1512.03385"
_RESNET_A1 = (
    "Wightman et al. (2021). ResNet strikes back: an improved training procedure in timm. "
    "arXiv:2110.00476"
)
_DINOV2 = (
    "Oquab et al. (2023). DINOv2: learning robust visual features without supervision. "
    "arXiv:2304.07193"
)

# What `model.weights=imagenet` means for each encoder. timm's `tv_in1k` files hold torchvision's
# IMAGENET1K_V1 tensors as safetensors.
IMAGENET_WEIGHTS = {
    "alexnet": WeightsRecord(
        "alexnet-imagenet",
        _TORCHVISION + "alexnet-owt-7be5be79.pth",
        "BSD-3-Clause",
        "Krizhevsky (2014). One weird trick for parallelizing convolutional neural networks. "
        "arXiv:1404.5997",
        "7be5be79",
    ),
    "resnet18": WeightsRecord(
        "resnet18-imagenet",
        _TORCHVISION + "resnet18-f37072fd.pth",
        "BSD-3-Clause",
        _RESNET,
        "f37072fd",
    ),
    "resnet50": WeightsRecord(
        "resnet50-imagenet",
        "timm/resnet50.tv_in1k",
        "BSD-3-Clause",
        _RESNET,
        "5d061a3c593d795bfe682d9b152bafbcf550579873492def3515b46db1189888",
    ),
    "inception_v3": WeightsRecord(
        "inception_v3-imagenet",
        "timm/inception_v3.tv_in1k",
        "BSD-3-Clause",
        "Szegedy et al. (2016). Rethinking the Inception architecture for computer vision. "
        "arXiv:1512.00567",
        "9c452c63a67fd03a38a78c401ba12d4be0e926df63c93403de3a29f6df20fefb",
    ),
    "convnext_tiny": WeightsRecord(
        "convnext_tiny-imagenet",
        "timm/convnext_tiny.fb_in22k",
        "Apache-2.0",
        "Liu et al. (2022). A ConvNet for the 2020s. arXiv:2201.03545",
        "2b40f8d53b566a8c08c0c75f93ff5ac6fa33bd213afb27ee40766af7ffe5943b",
    ),
    "vit": WeightsRecord(
        "vit-imagenet",
        "google/vit-base-patch16-224",
        "Apache-2.0",
        "Dosovitskiy et al. (2021). An image is worth 16x16 words: transformers for image "
        "recognition at scale. arXiv:2010.11929",
        "1cea07110a4a47edc51420b2dda6f3b8b58e7256e8f44b4ea6aa9696162ccb5d",
        scaling=_SYMMETRIC_SCALING,
    ),
}
_OTHER_WEIGHTS = [
    WeightsRecord(
        "dinov2-small",
        "facebook/dinov2-small",
        "Apache-2.0",
        _DINOV2,
        "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
        scaling=IMAGENET_SCALING,
    ),
    WeightsRecord(
        "dinov2-base",
        "facebook/dinov2-base",
        "Apache-2.0",
        _DINOV2,
        "d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841",
        scaling=IMAGENET_SCALING,
    ),
    WeightsRecord(
        "resnet18.a1_in1k",
        "timm/resnet18.a1_in1k",
        "Apache-2.0",
        _RESNET_A1,
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    ),
    WeightsRecord(
        "resnet50.a1_in1k",
        "timm/resnet50.a1_in1k",
        "Apache-2.0",
        _RESNET_A1,
        "773525d5821de224f8f30c33377b7a795d7863e08522698200d3217d3f2a41bb",
    ),
]
GENERAL_WEIGHTS = {
    record.source: record for record in (*IMAGENET_WEIGHTS.values(), *_OTHER_WEIGHTS)
}


def find_weights_record(settings: Settings) -> WeightsRecord | None:
    """Return the record of `model.weights`, without reading weights or using the network."""
    return _find_record(settings.model.weights, settings.model.backbone)


def _find_record(weights: str, backbone: str) -> WeightsRecord | None:
    if weights == "imagenet":
        return IMAGENET_WEIGHTS.get(backbone)
    if general := GENERAL_WEIGHTS.get(weights.partition("@")[0]):
        return general
    return find_pathology_encoder(weights) if backbone == "vit" else None


def find_scaling(weights: str) -> InputScaling | None:
    """Return the input scaling of a known transformer, without reading its config files."""
    record = _find_record(weights, "vit")
    return record.scaling if record else None


def get_encoder_name(settings: Settings) -> str:
    """Return a short name, such as uni2-h or dinov2-small, or "" if a pack withholds it."""
    if settings.model.weights == WITHHELD:
        return ""
    if record := find_weights_record(settings):
        return record.name
    if settings.model.weights in ("none", "imagenet"):
        return f"{settings.model.backbone}-random"
    path = Path(settings.model.weights)
    if path.name in WEIGHT_FILES:
        return path.absolute().parent.name
    if path.suffix.lower() in WEIGHT_SUFFIXES:
        return path.stem
    # An id keeps its owner, or someone/uni would be mistaken for UNI.
    return path.name if path.is_absolute() or path.exists() else path.as_posix().partition("@")[0]


def find_pathology_encoder(weights: str) -> PathologyEncoder | None:
    """Find an encoder by name or hub id, or by the name of the directory that holds a copy."""
    path = Path(weights).expanduser()
    return find_encoder_by_name(weights.partition("@")[0]) or _find_encoder_by_path(path)


def find_encoder_by_name(name: str) -> PathologyEncoder | None:
    """Find an encoder by its name here, in TRIDENT or on the hub, ignoring case."""
    encoders = PATHOLOGY_ENCODERS.values()
    return next((encoder for encoder in encoders if name.lower() in _list_names(encoder)), None)


def _find_encoder_by_path(path: Path) -> PathologyEncoder | None:
    directory = path.parent if path.name in WEIGHT_FILES else path
    if not (directory.is_absolute() or directory.is_dir()):  # lab/uni may be anyone's repository
        return None
    for candidate in (directory.absolute(), directory.resolve()):
        is_cached = candidate.parent.name == "snapshots"
        name = candidate.parent.parent.name if is_cached else candidate.name
        name = name.lower().removeprefix("models--").replace("--", "/")
        for encoder in PATHOLOGY_ENCODERS.values():
            if any(name in (alias, alias.rpartition("/")[2]) for alias in _list_names(encoder)):
                return encoder
    return None


def _list_names(encoder: PathologyEncoder) -> list[str]:
    return [name.lower() for name in (encoder.name, encoder.source, *encoder.aliases)]
