"""`Report` and `Comparison`: the records with their text, JSON and HTML views.

The HTML page embeds the record as JSON. The scripts in `web/` render it, and insert every string as a text node.
"""

import base64
import dataclasses
import hashlib
import html
import importlib.resources
import json
import math
import os
import pathlib
import re
import string
from typing import Any

from ..errors import QfxError
from .records import ComparisonData, ReportData, group_layers

_KERNEL_PATH = re.compile(r"(?<=^# kernel path:).*", re.MULTILINE)
_SCRIPTS = ("common.js", "source.js", "graph.js", "weights.js", "page.js")


class _Views:
    def to_json(self) -> str:
        """Returns every field as JSON text, with `null` for an error that is not finite."""
        return json.dumps(_convert_to_dict(self), indent=1)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """Returns a self-contained HTML page, which needs no network.

        Args:
            path: A file to which the page is also written. Default: `None`.
        """
        if path is not None and not isinstance(path, str | os.PathLike):
            raise QfxError(f"path must be a str or os.PathLike, not {type(path).__name__}")
        page = _render_page(self)
        if path is not None:
            try:
                pathlib.Path(path).write_text(page, encoding="utf-8")
            except (OSError, ValueError) as error:
                raise QfxError(f"path {os.fspath(path)!r} cannot be written: {error}") from None
        return page

    def _repr_html_(self) -> str:
        # The iframe isolates the page from a notebook's own styles and scripts.
        style, page = "width:100%;height:820px;border:0;resize:vertical", html.escape(self.to_html())
        return f'<iframe title="qfx report" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'

    def __rich__(self: Any) -> Any:
        from .text import create_renderable  # `import qfx` must not import rich

        return create_renderable(self)

    def __repr__(self) -> str:
        from .text import render_plain_text

        return render_plain_text(self.__rich__())


class Report(_Views, ReportData):
    """The result of `qfx.explain`: each weight's status and kernels in `layers`, and the compiled `graphs`."""


class Comparison(_Views, ComparisonData):
    """The result of `qfx.compare`: each weight's output error in `layers`, and suggested `overrides`."""

    report: Report


def _convert_to_dict(record: Any) -> dict[str, Any]:
    def replace_non_finite(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        return {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in fields}

    return dataclasses.asdict(record, dict_factory=replace_non_finite)


def _render_page(result: Any) -> str:
    data, report, comparison = _convert_to_dict(result), result, None
    if isinstance(result, Comparison):
        comparison, data, report = data, data.pop("report"), result.report
        comparison["overrides"] = f"overrides={result.overrides!r}" if result.overrides else None
        comparison["has_output"] = result.output_error is not None  # in JSON, infinity is null too
    _remove_local_paths(data)
    indices = {layer.name: index for index, layer in enumerate(report.layers)}
    groups = [
        {"name": name, "layers": [indices[layer.name] for layer in layers]}
        for name, layers in group_layers(report.layers)
    ]
    data |= {"groups": groups, "comparison": comparison}
    script = "\n".join(map(_read_asset, _SCRIPTS))
    return string.Template(_read_asset("page.html")).substitute(
        title=html.escape(report.model),
        style=_read_asset("page.css"),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _remove_local_paths(data: dict[str, Any]) -> None:
    """Removes directory names from a report's dict, because pages get shared."""
    entries = [*data["layers"], *data["graph_breaks"]]
    for graph in data["graphs"]:
        del graph["before"], graph["after"]  # the page draws the nodes instead
        graph["code"] = _KERNEL_PATH.sub("", graph["code"])
        graph["kernels"] = {name: _KERNEL_PATH.sub("", source) for name, source in graph["kernels"].items()}
        entries += [*graph["nodes_before"], *graph["nodes_after"]]
    for source in filter(None, (entry["source"] for entry in entries)):
        source["file"] = pathlib.PurePath(source["file"]).name


def _read_asset(name: str) -> str:
    return (importlib.resources.files(__package__) / "web" / name).read_text(encoding="utf-8")
