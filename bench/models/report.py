"""Collects the measurements, and formats them as Markdown tables and a bar chart."""

from ..common.charts import format_number, render_bar_chart
from .contenders import CONTENDERS

BASELINES = ("fp32", "fp32-compiled", "Q8_0", "Q4_0")
FAMILY_COLORS, PEER_COLOR = {"qfx": "#0072b2", "float": "#999999"}, "#d55e00"


class Report:
    def __init__(self):
        self.measurements = {}  # by (model ID, part, contender name)
        self.failures, self._chart_panels = [], {}

    def record_throughput(self, model_id, part, title, rates, extra_columns):
        """Records `rates`, in tokens/s by contender name, and prints their table."""
        self.measurements |= {(model_id, part, name): rate for name, rate in rates.items()}
        title = f"{get_short_name(model_id)}: {title}"
        self._chart_panels[f"{title}, tokens/s"] = [
            (CONTENDERS[name].label, FAMILY_COLORS.get(CONTENDERS[name].family, PEER_COLOR), rate)
            for name, rate in rates.items()
        ]
        speedup_columns = {
            f"x {CONTENDERS[baseline].label}": {name: rate / rates[baseline] for name, rate in rates.items()}
            for baseline in BASELINES
            if baseline in rates
        }
        print_table(title, {"Tokens/s": rates, **extra_columns, **speedup_columns})

    def record_failure(self, model_id, name, error):
        self.failures.append(f"{model_id}: {name} failed: {error}")

    def render_chart(self, caption):
        return render_bar_chart(caption, {title: bars for title, bars in self._chart_panels.items() if bars})


def get_short_name(model_id):
    return model_id.rstrip("/").rpartition("/")[2]


def print_table(title, columns):
    """Prints a Markdown table. `columns` maps a heading to a dict of numbers by contender name."""
    names = [name for name in CONTENDERS if any(name in column for column in columns.values())]
    if not names:
        return
    rows = [["Contender", *columns]]
    for name in names:
        cells = [format_number(column[name]) if name in column else "" for column in columns.values()]
        rows.append([CONTENDERS[name].label, *cells])
    label_width, *widths = (max(3, *map(len, cells)) for cells in zip(*rows, strict=True))
    rows.insert(1, ["-" * label_width, *("-" * (width - 1) + ":" for width in widths)])
    print(f"\n{title}\n")
    for label, *cells in rows:
        print("|", " | ".join([label.ljust(label_width), *map(str.rjust, cells, widths)]), "|", flush=True)
