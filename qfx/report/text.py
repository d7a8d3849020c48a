"""Renders results for a terminal. Strings from the model are wrapped in `Text`, which rich does not parse as markup."""

import collections
import io
import shutil
import sys
from collections.abc import Iterator, Sequence

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from ..errors import escape_control_characters
from .records import ComparisonData, Layer, ReportData, group_layers

_STATUS_STYLES = {"fused": "green", "dequantized": "bold red", "float": "yellow", "unused": "dim"}
_RIGHT_ALIGNED = ("count", "size", "error", "weight error", "output error")
_MAX_COMPARISON_ROWS, _BAR_WIDTH = 20, 20
_UNLIMITED_WIDTH = 10_000


def create_renderable(result: ReportData | ComparisonData) -> RenderableType:
    return Group(*(_render_report(result) if isinstance(result, ReportData) else _render_comparison(result)))


def render_plain_text(renderable: RenderableType) -> str:
    """Returns text without color, since it may be written to a file. Lines wrap only if stdout is a terminal."""
    is_terminal = sys.stdout is not None and sys.stdout.isatty()
    width, buffer = shutil.get_terminal_size().columns if is_terminal else _UNLIMITED_WIDTH, io.StringIO()
    Console(file=buffer, width=width, color_system=None, force_jupyter=False).print(renderable, crop=False)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _render_report(report: ReportData) -> Iterator[RenderableType]:
    groups = group_layers(report.layers)
    table = _create_table("weight", "count", "shape", "format", "size", "error", "status", "fused ops")
    for name, layers in groups:
        first = layers[0]
        mode = f" ({first.kernels}, {'compiled' if first.compiled else 'eager'})" if first.status == "fused" else ""
        table.add_row(
            _create_text(name),
            str(len(layers)),
            "x".join(map(str, first.shape)),
            first.format,
            _format_size(sum(layer.nbytes for layer in layers)),
            _format_max_error(layers),
            Text.assemble((first.status, _STATUS_STYLES[first.status]), (mode, "dim")),
            _create_text(", ".join(first.fused_ops)),
        )
    yield table
    for name, (first, *_) in groups:
        if message := "; ".join(filter(None, (first.reason, *(f"tied to {other}" for other in first.tied)))):
            yield from _render_note(name, message, first.source if first.reason else None, first.advice)
    for graph_break in report.graph_breaks:
        yield from _render_note("graph break", graph_break.reason, graph_break.source)
    for guard, count in collections.Counter(report.recompiles).items():
        subject = "recompile" if count == 1 else f"{count} recompiles"
        yield from _render_note(subject, f"the guard that failed is {guard}")
    for decode_path in report.decode_steps:
        yield from _render_note("decode step", decode_path)
    yield Text()
    yield _create_text(_format_summary(report), "bold")


def _format_summary(report: ReportData) -> str:
    counts = collections.Counter(layer.status for layer in report.layers)
    statuses = ", ".join(f"{count} {status}" for status, count in counts.most_common()) or "no weights"
    sizes = f"{_format_size(report.nbytes)}, against {_format_size(report.float_nbytes)} in float"
    return (
        f"{statuses}; {sizes}{', which the backend keeps too' if report.keeps_float else ''}; graph breaks: "
        f"{len(report.graph_breaks)}, recompiles: {len(report.recompiles)}, compiled graphs: {len(report.graphs)}"
    )


def _render_comparison(comparison: ComparisonData) -> Iterator[RenderableType]:
    layers, max_error = {layer.name: layer for layer in comparison.report.layers}, comparison.layers[0].error
    table = _create_table("weight", "format", "weight error", "output error", "")
    for row in comparison.layers[:_MAX_COMPARISON_ROWS]:
        fraction = 1 if max_error and row.error == max_error else row.error / (max_error or 1)  # avoids inf / inf
        weight_error, bar = _format_max_error([layers[row.name]]), "#" * round(_BAR_WIDTH * fraction)
        table.add_row(_create_text(row.name), row.format, weight_error, f"{row.error:.2%}", bar)
    yield table
    if omitted := comparison.layers[_MAX_COMPARISON_ROWS:]:
        yield Text(f"and {len(omitted)} more, from {omitted[0].error:.2%} to {omitted[-1].error:.2%}", "dim")
    yield Text()
    if comparison.output_error is not None:
        yield Text(f"The model's output error is {comparison.output_error:.2%}.", "bold")
    advice = "To reduce the largest errors, quantize the float model with:"
    yield Text(advice if comparison.overrides else "No more precise format exists; skip= leaves a weight in float.")
    # Never wrapped, because a line break inside a name would break the pasted code.
    yield Text(f"overrides={comparison.overrides!r}", "cyan", no_wrap=True, overflow="ignore")


def _create_table(*headers: str) -> Table:
    columns = [Column(name, justify="right" if name in _RIGHT_ALIGNED else "left", overflow="fold") for name in headers]
    return Table(*columns, box=None, pad_edge=False)


def _render_note(subject: str, message: str, *details: object) -> Iterator[RenderableType]:
    yield Text()
    yield Text.assemble(_create_text(subject, "bold"), ": ", _create_text(message))
    yield from (Padding.indent(_create_text(str(detail), "dim"), 4) for detail in details if detail)


def _create_text(text: str, style: str = "") -> Text:
    return Text(escape_control_characters(text), style)


def _format_max_error(layers: Sequence[Layer]) -> str:
    errors = [layer.error for layer in layers if layer.error is not None]
    return f"{max(errors):.2%}" if errors else "" if layers[0].status == "float" else "unknown"


def _format_size(nbytes: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= size:
            return f"{nbytes / size:.1f} {unit}"
    return f"{nbytes} B"
