"""The configurations that the benchmark compares, and how each one's worker process starts."""

import importlib.util
from dataclasses import dataclass

from ..common.worker import Worker
from .model_cache import GGUF_TYPES, ensure_checkpoint, ensure_gguf_file


@dataclass(frozen=True)
class Contender:
    label: str
    family: str  # a selector for --contenders, and the key of the chart's color
    method: str  # "gguf", or the suffix of one of TorchRunner's `_apply_*` methods
    format: str | None = None
    dtype: str | None = "float32"  # None selects bfloat16 if the CPU has AVX512-BF16, and otherwise float32
    packages: tuple[str, ...] = ()


def _create_qfx_contenders(format):
    return {
        format: Contender(f"qfx {format}", "qfx", "quantize_compile", format),
        f"{format}-eager": Contender(f"qfx {format}, eager", "qfx", "quantize", format),
        f"{format}-backend": Contender(f"qfx {format}, backend", "qfx", "backend", format),
    }


def _create_torchao_contender(label, config_name):
    return Contender(f"torchao {label}, compiled", "torchao", "torchao", config_name, None, ("torchao",))


CONTENDERS = {
    "fp32": Contender("float32", "float", "float"),
    "bf16": Contender("bfloat16", "float", "float", dtype="bfloat16"),
    "fp32-compiled": Contender("float32, compiled", "float", "torch_compile"),
    "torchao-w8": _create_torchao_contender("int8", "Int8WeightOnlyConfig"),
    "torchao-w8a8": _create_torchao_contender("int8 with int8 activations", "Int8DynamicActivationInt8WeightConfig"),
    "bitsandbytes": Contender("bitsandbytes NF4", "bitsandbytes", "bitsandbytes", "nf4", None, ("bitsandbytes",)),
    **{
        gguf_type: Contender(f"llama.cpp {gguf_type}", "llama.cpp", "gguf", gguf_type, packages=("llama_cpp", "gguf"))
        for gguf_type in reversed(GGUF_TYPES)
    },
    **_create_qfx_contenders("int8"),
    **_create_qfx_contenders("int4"),
}
SELECTORS = list(dict.fromkeys([*CONTENDERS, *(contender.family for contender in CONTENDERS.values()), "all"]))


def resolve_selectors(selectors):
    """Returns the names of the contenders that match any of `selectors`: a name, a family or "all"."""
    return [name for name, contender in CONTENDERS.items() if {name, contender.family, "all"} & set(selectors)]


def find_missing_packages(name):
    return [package for package in CONTENDERS[name].packages if not importlib.util.find_spec(package)]


def start_worker(name, model_id, thread_count, *, is_decoder=True, qfx_options=None, environment=None):
    """Returns a worker whose `Runner` has finished its imports, and has not loaded the model yet."""
    contender = CONTENDERS[name]
    if contender.method == "gguf":
        factory = "llama_cpp_runner:LlamaCppRunner"
        arguments = ensure_gguf_file(model_id, contender.format), thread_count
    else:
        factory = "torch_runner:TorchRunner"
        arguments = contender, ensure_checkpoint(model_id), is_decoder, qfx_options or {}
    return Worker(f"{__package__}.{factory}", *arguments, environment=environment)
