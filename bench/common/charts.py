"""SVG charts: a scatter plot of KL divergence against bits per weight, and bar charts."""

import math
from typing import NamedTuple
from xml.sax.saxutils import escape

WIDTH, HEIGHT = 760, 520
LEFT_MARGIN, RIGHT_MARGIN, TOP_MARGIN, BOTTOM_MARGIN = 64, 24, 64, 48
LABEL_HEIGHT = 13
BAR_PITCH, BAR_LEFT = 20, 270
SERIES_COLORS = {"qfx, calibrated": "#0072b2", "qfx, no data": "#009e73", "other libraries": "#d55e00"}
KL_TICKS = [step * 10.0**power for power in range(-5, 2) for step in (1, 2, 5)]


class ScatterPoint(NamedTuple):
    label: str
    series: str  # a key of SERIES_COLORS
    bits: float
    kl: float


def format_number(value):
    """Formats `value` with about three significant digits."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def render_scatter_plot(title, points):
    """Returns an SVG document that plots each `ScatterPoint`, with KL on a logarithmic axis."""
    bit_counts, kls = [point.bits for point in points], [point.kl for point in points]
    min_bits, max_bits = math.floor(min(bit_counts)), math.ceil(max(bit_counts) + 0.5)
    min_log_kl, max_log_kl = math.log(min(kls) / 1.4), math.log(max(kls) * 1.4)
    plot_right, plot_bottom = WIDTH - RIGHT_MARGIN, HEIGHT - BOTTOM_MARGIN

    def get_x(bits):
        return LEFT_MARGIN + (bits - min_bits) / (max_bits - min_bits) * (plot_right - LEFT_MARGIN)

    def get_y(kl):
        return TOP_MARGIN + (max_log_kl - math.log(kl)) / (max_log_kl - min_log_kl) * (plot_bottom - TOP_MARGIN)

    elements = [_render_heading(LEFT_MARGIN, 24, title)]
    for index, (series, color) in enumerate(SERIES_COLORS.items()):
        x = LEFT_MARGIN + 130 * index
        elements += [_render_dot(x + 4, 44, color), _render_text(x + 13, 48, series)]
    for bits in range(min_bits, max_bits + 1):
        x = get_x(bits)
        elements.append(_render_line(x, TOP_MARGIN, x, plot_bottom))
        elements.append(_render_text(x, plot_bottom + 16, str(bits), "middle"))
    for kl in (tick for tick in KL_TICKS if min_log_kl <= math.log(tick) <= max_log_kl):
        y = get_y(kl)
        elements.append(_render_line(LEFT_MARGIN, y, plot_right, y))
        elements.append(_render_text(LEFT_MARGIN - 6, y + 4, f"{kl:g}", "end"))
    elements.append(_render_text(WIDTH / 2, HEIGHT - 12, "bits per weight in the blocks", "middle"))
    elements.append(_render_text(-HEIGHT / 2, 18, "KL from float32", "middle", attributes=' transform="rotate(-90)"'))
    # Points with the same floor(bits) share a column of labels. A label moves down to avoid overlapping the last one.
    last_y_by_column = {}
    for label, series, bits, kl in sorted(points, key=lambda point: -point.kl):
        column, color = math.floor(bits), SERIES_COLORS[series]
        label_x = get_x(max(bit_count for bit_count in bit_counts if math.floor(bit_count) == column)) + 20
        last_y_by_column[column] = label_y = max(get_y(kl), last_y_by_column.get(column, 0) + LABEL_HEIGHT)
        elements.append(_render_line(get_x(bits), get_y(kl), label_x - 3, label_y, "#bbb"))
        elements += [_render_dot(get_x(bits), get_y(kl), color), _render_text(label_x, label_y + 4, label, color=color)]
    return _render_document(elements, HEIGHT)


def render_bar_chart(caption, panels):
    """Returns an SVG document. `panels` maps a title to a list of (label, color, value), which has its own scale."""
    elements, y = [], 0
    for title, bars in panels.items():
        y += 2 * BAR_PITCH
        elements.append(_render_heading(RIGHT_MARGIN, y - 8, title))
        scale = (WIDTH - BAR_LEFT - LEFT_MARGIN) / max(value for *_, value in bars)
        for label, color, value in bars:
            elements.append(_render_text(BAR_LEFT - 8, y + 12, label, "end"))
            elements.append(_render_bar(BAR_LEFT, y, value * scale, color))
            elements.append(_render_text(BAR_LEFT + value * scale + 6, y + 12, format_number(value)))
            y += BAR_PITCH
    elements.append(_render_text(RIGHT_MARGIN, y + BAR_PITCH, caption, color="#666"))
    return _render_document(elements, y + 2 * BAR_PITCH)


def _render_text(x, y, text, anchor="start", color="#222", attributes=""):
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{color}"{attributes}>{escape(text)}</text>'


def _render_heading(x, y, text):
    return _render_text(x, y, text, attributes=' font-size="15"')


def _render_line(x1, y1, x2, y2, color="#e4e4e4"):
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}" stroke="{color}"/>'


def _render_dot(x, y, color):
    return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" fill="{color}"/>'


def _render_bar(x, y, width, color):
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{BAR_PITCH - 4}" fill="{color}"/>'


def _render_document(elements, height):
    font = 'font-family="sans-serif" font-size="12"'
    opening_tag = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" {font}>'
    return "\n".join([opening_tag, '<rect width="100%" height="100%" fill="white"/>', *elements, "</svg>", ""])
