"""The command line of `python -m bench.gpu`."""

import argparse

import torch

from .linear import LLAMA_SHAPES, ROW_COUNTS, SQUARE_SHAPE
from .linear_contenders import LINEAR_CONTENDERS
from .llama import LAYER_COUNT, WORKLOADS
from .model_contenders import MODEL_CONTENDERS

_DEFAULT_PARTS = ["linear", "generate", "calibration"]
_REHEARSAL_DEFAULTS = {"shapes": [(48, 256)], "rows": [1], "generate_layers": 3, "layers": 1}


def parse_options(description, arguments=None):
    parser = _create_parser(description)
    if parser.parse_args(arguments).rehearse:
        parser.set_defaults(**_REHEARSAL_DEFAULTS)
    elif not torch.cuda.is_available():
        parser.error("there is no GPU; --rehearse runs without one")
    options = parser.parse_args(arguments)
    options.device = "cpu" if options.rehearse else "cuda"
    options.workloads = list(dict.fromkeys(options.workloads))
    options.linear_contenders = _select_contenders(LINEAR_CONTENDERS, options)
    options.model_contenders = _select_contenders(MODEL_CONTENDERS, options)
    if options.dtype != "bfloat16" and "torchao-int4" in options.linear_contenders:  # its kernel has no other dtype
        options.linear_contenders.remove("torchao-int4")
    return options


def _select_contenders(contenders, options):
    """A contender that `--contenders` names runs even if it is unavailable, so that its error is recorded."""
    if options.contenders:
        return [name for name in contenders if name in options.contenders]
    selected = [name for name, contender in contenders.items() if contender.is_default]
    if skipped := [name for name in selected if not contenders[name].is_available(options.device)]:
        print(f"Skipping contenders that need a GPU or a missing package: {', '.join(skipped)}")
    return [name for name in selected if name not in skipped]


def _parse_shape(text):
    n, k = map(int, text.split("x"))
    return n, k


def _create_parser(description):
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=description)
    add = parser.add_argument
    add("--out", default="gpu.jsonl", help="the file for the JSON records")
    add("--parts", nargs="+", choices=["check", *_DEFAULT_PARTS], default=_DEFAULT_PARTS, help="default: all but check")
    names = list(LINEAR_CONTENDERS | MODEL_CONTENDERS)
    add("--contenders", nargs="+", choices=names, metavar="NAME", help=f"any of {', '.join(names)}")
    add("--total-timeout", type=float, default=470, metavar="SECONDS", help="bounds every other timeout")
    add("--rehearse", action="store_true", help="tiny sizes in Triton's interpreter, with no GPU")

    add = parser.add_argument_group("linear").add_argument
    add("--shapes", nargs="+", type=_parse_shape, default=[*LLAMA_SHAPES, SQUARE_SHAPE], metavar="NxK")
    add("--rows", nargs="+", type=int, default=ROW_COUNTS, metavar="M")
    add("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    add("--linear-timeout", type=float, default=90, metavar="SECONDS", help="to compile one shape at one row count")

    add = parser.add_argument_group("generate").add_argument
    add("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    add("--generate-layers", type=int, default=LAYER_COUNT, metavar="COUNT")
    add("--tune-peers", action="store_true", help="compile the peers with coordinate descent tuning, which is slow")
    add("--generate-timeout", type=float, default=240, metavar="SECONDS", help="to compile one workload")

    add = parser.add_argument_group("calibration").add_argument
    add("--layers", type=int, default=LAYER_COUNT, metavar="COUNT")
    add("--calibration-timeout", type=float, default=330, metavar="SECONDS")
    return parser
