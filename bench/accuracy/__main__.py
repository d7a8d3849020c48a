"""Measures each format's error and stored size on qfx's CPU kernels, and compares them with other libraries'.

Prints Markdown tables, and exits non-zero if a target is missed.
"""

import argparse
import pathlib
import sys

import torch

from ..common.charts import ScatterPoint, render_scatter_plot
from ..common.model_ids import GPT2, MINILM, SMOLLM2_135M, SMOLLM2_360M
from . import peers
from .evaluation import CALIBRATION_BATCHES, QFX_METHODS, evaluate_encoder, evaluate_language_model
from .targets import find_missed_targets

DEFAULT_MODELS = [SMOLLM2_135M, SMOLLM2_360M, GPT2, MINILM]
# By default, the first language model runs ALL_METHODS, and later ones MAIN_METHODS.
ALL_METHODS = [*QFX_METHODS, *peers.PEERS]
MAIN_METHODS = ["int8", "int4", "int4, no data", *peers.PEERS]
ENCODER_METHODS = ["int8", "int4, 8,192 tokens", "int4, no data", "nf4, no data", *peers.PEERS]


def read_utf8_file(path):
    try:
        return pathlib.Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path} as UTF-8: {error}") from None


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m bench.accuracy", description=__doc__)
    add = parser.add_argument
    add("--text", type=read_utf8_file, required=True, metavar="FILE", help="the evaluation text")
    add("--code", type=read_utf8_file, default=argparse.__file__, metavar="FILE", help="the evaluation source code")
    add("--calibration", type=read_utf8_file, metavar="FILE", help="the text for methods with calibration batches")
    add("--models", nargs="+", default=DEFAULT_MODELS)
    add("--methods", nargs="+", choices=ALL_METHODS, metavar="NAME", help="; ".join(ALL_METHODS))
    add("--chart", type=pathlib.Path, metavar="SVG", help="plots the first language model's results")
    return parser.parse_args()


def find_unavailable_methods(options):
    """Returns the action that would make each unavailable method available, by method."""
    actions = {method: "install the peers extra" for method in peers.PEERS if not peers.is_installed(method)}
    for method, keywords in QFX_METHODS.items():
        if not options.calibration and keywords.get("calibration") is CALIBRATION_BATCHES:
            actions[method] = "pass --calibration"
    return actions


def get_chart_series(method):
    if method in peers.PEERS:
        return "other libraries"
    keywords = QFX_METHODS[method]
    is_calibrated = keywords.get("calibration", "auto") and keywords.get("format") not in ("int8", "fp8")
    return "qfx, calibrated" if is_calibrated else "qfx, no data"


def write_chart(path, model_id, results):
    points = [
        ScatterPoint(method, get_chart_series(method), result.block_bits, result.text.kl)
        for method, result in results.items()
    ]
    path.write_text(render_scatter_plot(model_id.rpartition("/")[2], points))


@torch.no_grad()
def main():
    options = parse_options()
    unavailable_methods = find_unavailable_methods(options)
    for method, action in unavailable_methods.items():
        print(f"For {method}, {action}.")

    def select_methods(default_methods):
        return [method for method in options.methods or default_methods if method not in unavailable_methods]

    missed_targets = []
    for index, model_id in enumerate(model_id for model_id in options.models if model_id != MINILM):
        methods = select_methods(ALL_METHODS if index == 0 else MAIN_METHODS)
        results = evaluate_language_model(model_id, methods, options.text, options.code, options.calibration)
        missed_targets += find_missed_targets(model_id, results)
        if options.chart and results and index == 0:
            write_chart(options.chart, model_id, results)
    if MINILM in options.models:
        evaluate_encoder(MINILM, select_methods(ENCODER_METHODS), options.text, options.calibration)
    sys.exit("\n".join(missed_targets) or None)


if __name__ == "__main__":
    main()
