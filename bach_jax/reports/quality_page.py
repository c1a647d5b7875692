"""The page of a cohort's tissue masks, with its worst slides first."""

from collections.abc import Mapping
from typing import Any

from bach_jax.images.tile_quality import ARTIFACT_DESCRIPTIONS, MAX_QUIET_FRACTION, describe_counts
from bach_jax.io.mask_thumbnails import SUFFIX, TileCounts
from bach_jax.reports import tissue_thumbnail
from bach_jax.reports.page import TEMPLATES
from bach_jax.reports.viewer import create_relative_url

QUALITY_PAGE = "quality.html"
QUALITY_PAGE_MARK = b'<meta name="generator" content="bach-jax embed">'


def render_quality_page(counts_by_thumbnail: Mapping[str, TileCounts | None]) -> str:
    """The keys are paths relative to the page. A slide without counts comes last."""
    slides: list[dict[str, Any]] = [
        {
            "name": path.removesuffix(SUFFIX),
            "url": create_relative_url(path),
            "counts": counts,
            "fraction": _compute_artifact_fraction(counts) if counts else 0.0,
            "description": describe_counts(counts.artifacts) if counts else "",
        }
        for path, counts in counts_by_thumbnail.items()
    ]
    slides.sort(key=lambda slide: (not slide["counts"], -slide["fraction"], slide["name"]))
    legend = {
        ARTIFACT_DESCRIPTIONS[name].capitalize(): color
        for name, color in tissue_thumbnail.ARTIFACT_COLORS.items()
        if name != "damaged"
    }
    return TEMPLATES.get_template("quality.html").render(
        mark=QUALITY_PAGE_MARK.decode(),
        slides=slides,
        max_quiet_fraction=MAX_QUIET_FRACTION,
        legend={
            "Outline of the embedded tiles": tissue_thumbnail.TILE_COLOR,
            **legend,
            "Tissue outside the tiles": tissue_thumbnail.TISSUE_COLOR,
            "Background": tissue_thumbnail.BACKGROUND_COLOR,
        },
    )


def _compute_artifact_fraction(counts: TileCounts) -> float:
    """A slide without tiles is the worst."""
    return sum(counts.artifacts.values()) / counts.total if counts.total else 1.0
