"""The settings that select a slide's tissue and tiles."""

import dataclasses
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from bach_jax.config.settings import Settings
from bach_jax.core.errors import InputError
from bach_jax.core.files import compute_file_hash, compute_short_hash
from bach_jax.images.tile_quality import ARTIFACT_LIMITS
from bach_jax.io.mask_files import MaskFiles
from bach_jax.io.slide_files import is_slide


@dataclasses.dataclass(frozen=True)
class TissueOptions:
    masks: MaskFiles | None = None  # None detects the tissue
    exclude_tiles: tuple[str, ...] = tuple(ARTIFACT_LIMITS)

    @classmethod
    def from_settings(cls, settings: Settings) -> TissueOptions:
        return cls.parse(settings.data.masks, settings.data.exclude_tiles)

    @classmethod
    def for_prediction(
        cls, settings: Settings, masks: str | Path | None, exclude_tiles: str | None
    ) -> TissueOptions:
        """The run's masks are not used, since a new slide may have a training slide's name."""
        if settings.data.masks and not masks:
            logging.getLogger(__name__).warning(
                "The run was trained within data.masks. Without --masks, slides are read whole."
            )
        names = settings.data.exclude_tiles if exclude_tiles is None else exclude_tiles.split(",")
        return cls.parse(masks, names)

    @classmethod
    def parse(cls, masks: str | Path | None, exclude_tiles: Sequence[str]) -> TissueOptions:
        names = {name.strip().lower() for name in exclude_tiles} - {""}
        if names != {"none"} and not names <= ARTIFACT_LIMITS.keys():
            raise InputError(
                f"data.exclude_tiles (--exclude-tiles) is '{','.join(exclude_tiles)}'. "
                f"Give any of {','.join(ARTIFACT_LIMITS)}, or none."
            )
        mask_files = MaskFiles(Path(masks).expanduser()) if masks else None
        return cls(mask_files, tuple(name for name in ARTIFACT_LIMITS if name in names))

    def check_slides(self, paths: Iterable[Path]) -> None:
        """Refuse one mask file for several of the slides among `paths`."""
        if self.masks:
            self.masks.check_slides(filter(is_slide, paths))

    def compute_hash(self, slide: Path) -> str:
        """Identify the options as they apply to `slide`, including the contents of its mask."""
        mask = self.masks.find_mask(slide) if self.masks and is_slide(slide) else None
        mask_hash = mask and compute_file_hash(mask, "sha256")
        return compute_short_hash((mask_hash, self.exclude_tiles))


DEFAULT_TISSUE_OPTIONS = TissueOptions()
