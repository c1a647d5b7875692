"""index.html: all predictions in an output directory of `predict`, by review priority."""

import collections
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bach_jax.core.files import replace_atomically
from bach_jax.reports import page_files
from bach_jax.reports.formatting import (
    format_count,
    format_number,
    format_percent,
    format_risk,
    join_words,
)
from bach_jax.reports.page import render_page
from bach_jax.reports.page_files import ASSET_DIRECTORY, INDEX_FILE, THUMBNAIL_SUFFIX, LinkedFile
from bach_jax.reports.priority import (
    FLAG_DESCRIPTIONS,
    ReviewPriority,
    get_output,
    get_probability,
    list_flags,
)
from bach_jax.reports.tables import Row
from bach_jax.reports.viewer import create_relative_url, get_viewer_context


class IndexEntry(NamedTuple):
    row: Row  # of predictions.csv
    input_file: LinkedFile
    page: Path | None = None  # a slide's page, relative to the output directory

    @property
    def url(self) -> str:
        return create_relative_url(self.page) if self.page else f"#{self.input_file.key}"


class IndexPage:
    def __init__(
        self,
        entries: Sequence[IndexEntry],
        classes: Sequence[str],
        previews: Mapping[str, dict[str, Any]],
    ) -> None:
        """`previews` is the `PreviewWriter.metadata` of the entries that have no page."""
        self._classes, self._previews, self._priority = classes, previews, ReviewPriority(classes)
        self._entries = sorted(entries, key=lambda entry: self._priority(entry.row), reverse=True)
        self._names = _strip_common_directory([str(entry.row["file"]) for entry in self._entries])

    def write_page(self, temporary_directory: Path, output_directory: Path) -> None:
        """Writes index.html to `temporary_directory`, with links for `output_directory`."""
        rows = [entry.row for entry in self._entries]
        flags = {flag for row in rows for flag in list_flags(row)}
        cells = list(map(self._format_cells, rows))
        has_classes = all("prediction" in row for row in rows)
        assets = {path.name for path in (output_directory / ASSET_DIRECTORY).glob("*")}
        names = (entry.input_file.key + THUMBNAIL_SUFFIX for entry in self._entries)
        thumbnails = [name if name in assets else None for name in names]
        input_types = list(map(self._get_input_type, self._entries))
        input_counts = collections.Counter(input_types).most_common()
        categories = (row.get("prediction", row.get("risk_group")) for row in rows)
        render_page(
            temporary_directory / INDEX_FILE,
            "index.html",
            **get_viewer_context(self._classes, Path(INDEX_FILE), has_classes),
            inputs=join_words([format_count(count, name) for name, count in input_counts]),
            category_counts=collections.Counter(filter(None, categories)).items(),
            flagged_count=sum(bool(row["review"]) for row in rows),
            cancer_classes=self._priority.cancer_classes,
            flags={flag: text for flag, text in FLAG_DESCRIPTIONS.items() if flag in flags},
            previews=self._previews,
            list_flags=list_flags,
            column_names=list(cells[0]) if cells else [],
            has_types=len(input_counts) > 1,
            entries=zip(self._entries, self._names, thumbnails, cells, input_types, strict=True),
        )

    def write_links(self, output_directory: Path) -> None:
        """Writes the slide pages' navigation and the server's file list. Call it last."""
        count = len(self._entries)
        neighbors = {
            index: {"name": name, "href": entry.url if entry.page else INDEX_FILE + entry.url}
            for index, (entry, name) in enumerate(zip(self._entries, self._names, strict=True))
        }
        slide_indices = [index for index, entry in enumerate(self._entries) if entry.page]
        links: dict[str, dict[str, Any]] = {
            self._entries[index].url: {
                "position": f"{index + 1:,} of {count:,}",
                "previous": neighbors.get(index - 1),
                "next": neighbors.get(index + 1),
            }
            for index in slide_indices
        }
        for first, second in itertools.pairwise(slide_indices):
            if second > first + 1:  # these links skip the images in between
                links[self._entries[first].url]["next-slide"] = neighbors[second]
                links[self._entries[second].url]["previous-slide"] = neighbors[first]
        path = output_directory / ASSET_DIRECTORY / page_files.LINKS_FILE
        with replace_atomically(path) as temporary_path:
            temporary_path.write_text(f"window.links = {json.dumps(links)};\n")
        input_files = [entry.input_file for entry in self._entries]
        page_files.write_input_files(output_directory, input_files)
        preview_keys = {key for key, values in self._previews.items() if "hasPreview" in values}
        keys = {file.key for file in input_files}
        page_files.delete_unused_assets(output_directory, keys, preview_keys)

    def _format_cells(self, row: Row) -> dict[str, str]:
        """Returns the text of a row's prediction, by column title."""
        if "risk" in row:
            return {"Risk group": str(row["risk_group"]), "Risk": format_risk(get_output(row))}
        if "value" in row:
            return {"Value": format_number(get_output(row))}
        name, cancer_classes = str(row["prediction"]), self._priority.cancer_classes
        cells = {
            "Prediction": name,
            "Probability": f"{format_percent(get_probability(row, name))}%",
        }
        if cancer_classes:
            cells["Cancer"] = f"{format_percent(get_probability(row, *cancer_classes))}%"
        return cells

    def _get_input_type(self, entry: IndexEntry) -> str:
        if entry.page:
            return "slides"
        return "images" if "hasPixels" in self._previews[entry.input_file.key] else "feature files"


def _strip_common_directory(files: Sequence[str]) -> list[str]:
    paths = [Path(file).parts for file in files]
    levels = zip(*(parts[:-1] for parts in paths), strict=False)
    depth = sum(1 for _ in itertools.takewhile(lambda names: len(set(names)) == 1, levels))
    return [str(Path(*parts[depth:])) for parts in paths]
