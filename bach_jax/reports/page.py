"""Renders the templates: self-contained HTML pages, and the model card in Markdown."""

import base64
import json
import re
from pathlib import Path
from typing import Any

import jinja2

from bach_jax.core.files import replace_atomically
from bach_jax.reports import formatting


def _escape_markdown(value: object) -> str:
    """Escapes user text, such as a class name, so that Markdown displays it literally."""
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", " ".join(str(value).split()))


def _sort_subgroups(subgroups: dict[str, Any]) -> list[tuple[str, Any]]:
    """A table that does not fit on one page of 20 rows starts with the largest subgroups."""
    items = list(subgroups.items())
    return sorted(items, key=lambda item: -item[1]["photos"]) if len(items) > 20 else items


TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("bach_jax.reports"),
    autoescape=jinja2.select_autoescape(disabled_extensions=["md"], default=True),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
TEMPLATES.filters.update(
    format_count=formatting.format_count,
    format_percent=formatting.format_percent,
    format_value=formatting.format_value,
    format_interval=formatting.format_interval,
    format_metric=formatting.format_metric,
    format_number=formatting.format_number,
    format_p_value=formatting.format_p_value,
    get_unit_symbol=formatting.get_unit_symbol,
    format_class_count=formatting.format_class_count,
    join_words=formatting.join_words,
    sort_subgroups=_sort_subgroups,
    escape_markdown=_escape_markdown,
    quote_yaml=json.dumps,
)


def render_page(path: Path, template: str, **context: Any) -> None:
    html = TEMPLATES.get_template(template).render(**context)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(html, "utf-8", "replace")


def create_data_url(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
