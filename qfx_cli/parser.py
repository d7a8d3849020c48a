"""Defines the command's arguments, and runs all validation that needs no torch."""

import argparse
import contextlib
import functools
import math
import os
import sys
from argparse import ArgumentTypeError
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

# Copies of the constants in `qfx.formats` and `qfx.kernels`, which import torch. A test checks that they are equal.
FORMATS = ("int8", "int4", "nf4", "fp4", "mxfp4", "fp8", "int4z", "int4s")
KERNELS = ("auto", "triton", "cpp", "reference")
ACTIVATIONS = ("auto", "exact", "int8", "fp8")

_EXAMPLES = """examples:
  qfx generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
  qfx quantize HuggingFaceTB/SmolLM2-135M-Instruct --format int4 -o smollm-int4
  qfx bench smollm-int4 --against HuggingFaceTB/SmolLM2-135M-Instruct

`qfx COMMAND --help` lists a command's options."""


class UsageError(Exception):
    """The command-line arguments are invalid, independently of the model."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


class _VersionAction(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *args: Any) -> None:  # type: ignore[override]
        import importlib.metadata

        distribution = next(iter(importlib.metadata.distributions(name="qfx")), None)
        print("qfx", distribution.version if distribution else "not installed")
        parser.exit()


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="qfx",
        description="Makes a transformers model smaller and faster.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="show qfx's version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary, add_arguments in (
        ("quantize", "write a quantized checkpoint", _add_quantize_arguments),
        ("generate", "answer a prompt", _add_generate_arguments),
        ("explain", "show what happens to each weight, and why", _add_explain_arguments),
        ("bench", "measure size, speed and error against float", _add_bench_arguments),
        ("check", "verify every kernel on this machine", _add_check_arguments),
    ):
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        add_arguments(command)
        command.add_argument("--debug", action="store_true", help="show tracebacks and other libraries' logs")
    return parser.parse_args(argv)


def _add_quantize_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", metavar="DIRECTORY", type=_parse_directory, required=True, help="new or empty"
    )
    _add_model_arguments(parser, runs_model=False)


def _add_generate_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_arguments(parser)
    add = parser.add_argument
    add("prompt", metavar="PROMPT", type=_parse_prompt, help="the text to answer, or - to read it from standard input")
    add("-n", "--max-new-tokens", metavar="N", type=_parse_count, default=256, help="default: %(default)s")
    add("--temperature", metavar="T", type=_parse_temperature, default=0.0, help="default: 0, greedy decoding")
    add("--seed", type=_parse_seed, help="random seed for sampling")
    add("--raw", action="store_true", help="continue the text, with no chat template")


def _add_explain_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_arguments(parser)
    parser.add_argument("--html", metavar="FILE", type=_parse_output_file, help="also write the report as one web page")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def _add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_arguments(parser)
    add = parser.add_argument
    add("--against", metavar="FLOAT_MODEL", type=_parse_model_name, help="the original of a quantized MODEL")
    add("--text", metavar="FILE", type=_read_text_file, help="the input; default: a built-in passage")
    add("--tokens", metavar="N", type=_parse_count, default=256, help="maximum input length; default: %(default)s")
    add("--rounds", metavar="N", type=_parse_count, default=3, help="timing rounds per model; default: %(default)s")
    add("--json", action="store_true", help="print JSON instead of a table")


def _add_check_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu or cuda:N; default: all")
    parser.add_argument("--format", choices=FORMATS, help="default: all")


def _add_model_arguments(parser: argparse.ArgumentParser, runs_model: bool = True) -> None:
    """Adds MODEL and its options. Omitted ones stay out of the namespace, so `qfx.from_pretrained`'s defaults apply."""
    parser.add_argument("model", metavar="MODEL", type=_parse_model_name, help="a Hub name or a directory")

    def create_group(title: str) -> Callable[..., object]:
        return functools.partial(parser.add_argument_group(title).add_argument, default=argparse.SUPPRESS)

    add = create_group("quantizing")
    add("-f", "--format", choices=FORMATS, help="default: int8; already quantized weights keep their codes")
    add("--group-size", type=int, choices=(32, 64, 128), help="weights per scale")
    add("--double-quant", action="store_true", help="store the scales of a 4-bit format in 8 bits")
    add("--bits", type=_parse_bits, help="mix 4 and 8 bits to reach this average, such as 5.5")
    add("--skip", metavar="PATTERN", action="append", help="leave these weights in float; repeatable")
    add("--override", metavar="PATTERN=FORMAT", dest="overrides", type=_parse_pair, action="append", help="repeatable")
    add("--no-calibration", dest="calibration", action="store_const", const=None, help="faster, less accurate")
    add = create_group("loading")
    add("--device", help="default: the first GPU, or else the CPU")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="of activations; default: the checkpoint's")
    add("--revision", help="a branch, tag or commit on the Hub")
    add("--trust-remote-code", action="store_true", help="run the custom code in MODEL")
    if runs_model:
        add = create_group("running")
        add("--no-compile", dest="disable", action="store_true", help="run eagerly: starts faster, runs slower")
        add("--kernels", choices=KERNELS, help="default: auto")
        activations_help = "exact disables activation rounding on CPU; int8 and fp8 use a GPU's 8-bit tensor cores"
        add("--activations", choices=ACTIVATIONS, help=activations_help)


def _create_number_parser(number_type: type, minimum: float, maximum: float, expected: str) -> Callable[[str], Any]:
    def parse_number(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if minimum <= (number := number_type(text)) <= maximum:
                return number
        raise ArgumentTypeError(f"must be {expected}, but is {text!r}")

    return parse_number


_parse_count = _create_number_parser(int, 1, math.inf, "a positive integer")
_parse_seed = _create_number_parser(int, 0, 2**63 - 1, "an integer from 0 to 2**63 - 1")
_parse_bits = _create_number_parser(float, 4, 16, "a number from 4 to 16")
_parse_temperature = _create_number_parser(float, 0, sys.float_info.max, "a non-negative number")


def _parse_pair(text: str) -> tuple[str, str]:
    pattern, _, format = text.rpartition("=")
    if not pattern or format not in FORMATS:
        raise ArgumentTypeError(f"{text!r} is not PATTERN=FORMAT; choose FORMAT from {', '.join(FORMATS)}")
    return pattern, format


def _parse_model_name(text: str) -> str:
    if os.path.isdir(text):
        if not os.path.exists(os.path.join(text, "config.json")) and not any(Path(text).glob(".qfx-*")):
            raise ArgumentTypeError(f"{text} has no config.json, so it is not a transformers checkpoint")
    elif os.path.exists(text):
        raise ArgumentTypeError(f"{text} is a file; pass the checkpoint's directory")
    elif not text or text[0] in ".~" or os.path.isabs(text) or text.count("/") > 1 or text.endswith("/"):
        raise ArgumentTypeError(f"directory {text!r} does not exist")
    return text


def require_empty_directory(directory: Path) -> None:
    # These two belong to a save in progress, or to an interrupted one, which the next save cleans up.
    if directory.is_dir() and {entry.name for entry in directory.iterdir()} - {".qfx-staging", ".qfx-lock"}:
        raise UsageError(f"{directory} is not empty; pass a new or empty directory to --output")


def _parse_directory(text: str) -> Path:
    directory = Path(text).expanduser()  # shells do not expand the ~ in --output=~/name
    require_empty_directory(directory)
    _require_writable(next(filter(os.path.lexists, (directory, *directory.absolute().parents))))
    return directory


def _parse_output_file(text: str) -> Path:
    if (path := Path(text).expanduser()).is_dir():
        raise ArgumentTypeError(f"{text!r} is a directory; pass a file name")
    _require_writable(path.parent)
    return path


def _require_writable(directory: Path) -> None:
    if not directory.is_dir():
        raise ArgumentTypeError(f"{directory} is not a directory")
    if not os.access(directory, os.W_OK | os.X_OK):
        raise ArgumentTypeError(f"cannot write to {directory}")


def _parse_prompt(text: str) -> str:
    prompt = sys.stdin.read() if text == "-" else text
    if not prompt.strip():
        raise ArgumentTypeError("is empty")
    if any("\ud800" <= character <= "\udfff" for character in prompt):  # surrogate escapes of undecodable bytes
        raise ArgumentTypeError("is not valid text in this locale's encoding")
    return prompt


def _read_text_file(path: str) -> str:
    try:
        text = Path(path).read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise ArgumentTypeError(f"cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8')}") from None
    if not text.strip():
        raise ArgumentTypeError(f"{path} is empty")
    return text
