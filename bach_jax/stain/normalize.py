"""One interface to the three methods: fit a stain, compute a color map, and apply it."""

from collections.abc import Callable, Sequence

import numpy as np

from bach_jax.stain import reinhard, separation
from bach_jax.stain.planes import Planes, materialize_planes, mix_planes
from bach_jax.stain.tissue import (
    Array,
    TissuePixels,
    compute_transmittance,
    find_tissue,
    sample_pixels,
)

StainFit = separation.Stains | reinhard.Moments

_FITTERS: dict[str, Callable[[TissuePixels], StainFit]] = {
    "vahadane": separation.fit_vahadane,
    "macenko": separation.fit_macenko,
    "reinhard": reinhard.fit_reinhard,
}
METHODS = tuple(_FITTERS)

# A color map is [5, 3]: the glass color, then a 3×3 matrix and a shift in the method's color space.
IDENTITY_COLOR_MAP = np.vstack([np.full(3, 255), np.eye(3), np.zeros(3)]).astype(np.float32)


def fit_stain(method: str, image: Array) -> StainFit:
    """Fit the stain of an RGB image [h, w, 3] with values from 0 to 255."""
    return _FITTERS[method](find_tissue(sample_pixels(image)))


def has_tissue(stain: StainFit) -> Array:
    return (stain.spread if isinstance(stain, reinhard.Moments) else stain.strengths).any()


def compute_color_map(source: StainFit, target: StainFit) -> Array:
    """Return the color map [5, 3] from `source` to `target`; the identity if `source` is blank."""
    xp = source.white.__array_namespace__()
    if isinstance(source, reinhard.Moments):
        assert isinstance(target, reinhard.Moments)
        matrix, shift = reinhard.compute_mapping(source, target)
    else:
        assert isinstance(target, separation.Stains)
        matrix, shift = separation.compute_mapping(source, target), xp.zeros(3)
    values = xp.concatenate([source.white[None], matrix, shift[None]])
    return xp.where(has_tissue(source), values, IDENTITY_COLOR_MAP).astype("float32")


def get_color_map(stain: StainFit | None, reference: StainFit | None) -> Array:
    """Like `compute_color_map`, but both fits are None in a run that does not normalize."""
    if stain is None or reference is None:
        return IDENTITY_COLOR_MAP
    return compute_color_map(stain, reference)


def apply_color_map(method: str, image: Array, color_map: Array) -> Array:
    """Apply `color_map` [5, 3] to each pixel of [..., 3]. Return float32 from 0 to 255."""
    if method == "none":
        return image.astype("float32")
    planes = materialize_planes(apply_color_map_to_planes(method, image.reshape(-1, 3), color_map))
    return image.__array_namespace__().stack(planes, axis=1).reshape(image.shape)


def apply_color_map_to_planes(method: str, pixels: Array, color_map: Array) -> Planes:
    """Like `apply_color_map`, from `pixels` [pixels, 3] to three planes."""
    xp = pixels.__array_namespace__()
    white, matrix, shift = color_map[0], color_map[1:4], color_map[4]
    rgb = [compute_transmittance(pixels[:, i].astype("float32"), white[i]) for i in range(3)]
    if method != "reinhard":
        logs = mix_planes(materialize_planes([xp.log(v) for v in rgb]), matrix)
        return [255 * xp.minimum(xp.exp(v - shift[i]), 1) for i, v in enumerate(logs)]
    lab = mix_planes(reinhard.to_lab(rgb), matrix)
    mapped = reinhard.from_lab([v + shift[i] for i, v in enumerate(lab)])
    # The shift would tint the glass, so its weight falls to zero near white.
    weight = xp.clip((0.98 - xp.minimum(xp.minimum(rgb[0], rgb[1]), rgb[2])) / 0.1, 0, 1)
    return [255 * (old + weight * (new - old)) for old, new in zip(rgb, mapped, strict=True)]


def find_most_typical(fits: Sequence[StainFit]) -> int:
    """Return the index of the non-blank fit that is nearest to the median of `fits`."""
    values = np.array([np.concatenate([part.ravel() for part in stain[1:]]) for stain in fits])
    deviations = np.abs(values - np.median(values, axis=0)) / (values.std(axis=0) + 1e-6)
    is_valid = [has_tissue(stain) for stain in fits]
    return int(np.argmin(np.where(is_valid, deviations.sum(axis=1), np.inf)))


def to_json(stain: StainFit) -> dict[str, list]:
    return {name: part.tolist() for name, part in stain._asdict().items()}


def from_json(stored: dict[str, list]) -> StainFit:
    kind = reinhard.Moments if "spread" in stored else separation.Stains
    return kind(**{name: np.array(part, np.float32) for name, part in stored.items()})
