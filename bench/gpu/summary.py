"""The tables that the benchmark prints last."""

from .results import format_record, select_records

_MAX_FAILURE_COUNT, _MAX_FAILURE_LENGTH = 10, 240


def format_summary(records, target_results):
    failures = [format_record(record)[:_MAX_FAILURE_LENGTH] for record in records if "failure" in record]
    sections = {
        f"Failures: {len(failures)}": "\n".join(failures[:_MAX_FAILURE_COUNT]),
        "Linears, microseconds (qfx: speedup over the faster Humming setting, GB/s)": _format_linear_table(records),
        "Llama (workloads in tokens/s)": _format_model_table(records),
        "Targets": "\n".join(
            f"{'met   ' if result.is_met else 'MISSED'} {result.description}" for result in target_results
        ),
    }
    return "".join(f"\n{title}\n{body}\n" for title, body in sections.items() if body)


def _format_linear_table(records):
    cells = {}
    for record in select_records(records, kind="linear"):
        cell = f"{record['us']:.1f}"
        if record["name"].startswith("qfx"):
            speedup = f"{record['vs_humming']:.2f}x " if "vs_humming" in record else ""
            cell += f" ({speedup}{record['gb_per_s']:.0f})"
        cells[f"{record['n']}x{record['k']} m={record['m']}", record["name"]] = cell
    return _format_table(cells)


def _format_model_table(records):
    cells = {
        (record["name"], record["workload"]): f"{record['tokens_per_s']:.0f}"
        for record in select_records(records, kind="generate")
    }
    for record in select_records(records, kind="first_call"):
        cells[record["name"], "first call, s"] = f"{record['seconds']:.1f}"
    for record in select_records(records, kind="calibration"):
        cells[record["name"], f"calibration of {record['layers']} layers, s"] = f"{record['seconds']:.1f}"
    return _format_table(cells)


def _format_table(cells):
    """`cells` maps (row label, column label) to text."""
    if not cells:
        return ""
    row_labels, column_labels = (list(dict.fromkeys(labels)) for labels in zip(*cells, strict=True))
    rows = [["", *column_labels]]
    rows += [[row, *(cells.get((row, column), "-") for column in column_labels)] for row in row_labels]
    label_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([label.ljust(label_width), *map(str.rjust, row, widths)]) for label, *row in rows)
