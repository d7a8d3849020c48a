"""The public functions that quantize, compile, save and load a model."""

import importlib.util
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from .checkpoints.exporters.compressed_tensors import export_model
from .checkpoints.files import parse_path
from .checkpoints.loader import load_model
from .checkpoints.save import save_model
from .checkpoints.state_dict import unwrap_model
from .errors import QfxError
from .integrations.transformers.methods import override_library_methods, restore_float_model
from .quantization import QuantizationConfig, quantize_weights
from .quantization.config import AUTO, DEFAULT_FORMAT, require_module
from .quantization.pipeline import resolve_device


def quantize[Model: nn.Module](
    model: Model,
    format: str = DEFAULT_FORMAT,
    *,
    group_size: int | None = None,
    double_quant: bool = False,
    calibration: Iterable[Any] | str | None = AUTO,
    bits: float | None = None,
    skip: str | Iterable[str] | None = None,
    overrides: Mapping[str, str | Mapping[str, Any]] | None = None,
    kernels: str = "auto",
    activations: str = "auto",
    example_inputs: Any = None,
    device: torch.device | str | int | None = None,
) -> Model:
    """Quantizes a model's linear and embedding weights in place, and returns the model.

    Args:
        model: Any `nn.Module`. Weights that are already quantized keep their codes.
        format: `"int8"`, `"fp8"`, or a 4-bit format: `"int4"`, `"nf4"`, `"fp4"`, `"mxfp4"`, or the exportable `"int4s"`
            and `"int4z"`. With a 4-bit format, embeddings and the output head use int8. Default: `"int8"`.
        group_size: Weights per scale: 32, 64 or 128. Default: a whole row for 8-bit formats, 32 for mxfp4 (its only
            size), and 64 for the others.
        double_quant: Stores the scales of int4, int4s, nf4 or fp4 in 8 bits instead of 16. Default: `False`.
        calibration: An iterable of inputs for GPTQ, each like `example_inputs`, or `None` for data-free quantization.
            Default: `"auto"`, with which a transformers causal language model calibrates its 4-bit weights on text
            that it samples itself, and other models are data-free.
        bits: A target for the average stored bits per quantized weight. Each weight gets 4 or 8 bits and a group
            size, by how much its error changes the output on the calibration inputs. Default: `None`.
        skip: Name patterns of weights to leave in float. Default: `None`.
        overrides: Maps name patterns to a format, or to a dict of `format`, `group_size` and `double_quant`. The first
            match wins. Default: `None`.
        kernels: `"auto"`, `"triton"`, `"cpp"` or `"reference"`. Default: `"auto"`, which chooses by device.
        activations: `"exact"` disables activation rounding in the CPU kernels. `"int8"` or `"fp8"` quantizes them per
            token in compiled GPU linears with many rows, for 8-bit tensor cores, which adds error. Default: `"auto"`.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments. The model runs on it once, to
            find weights that module types do not reveal, such as bare parameters. Default: `None`.
        device: Moves the model to this device, each weight as it is quantized. Default: `None`, which moves nothing.

    Example:
        >>> qfx.quantize(model, "int4", skip=["lm_head"], overrides={"*.down_proj": "int8"})
        >>> qfx.quantize(model, bits=5.5, calibration=[tokenizer(text, return_tensors="pt") for text in texts])
    """
    require_module(model)
    config = QuantizationConfig.create(
        format, group_size, skip, overrides, kernels, activations, double_quant, calibration, bits
    )
    quantize_weights(model, config, example_inputs, device, can_defer=False)
    override_library_methods(model)
    return model


def quantize_compile[Model: nn.Module](
    model: Model,
    format: str = DEFAULT_FORMAT,
    *,
    group_size: int | None = None,
    double_quant: bool = False,
    calibration: Iterable[Any] | str | None = AUTO,
    bits: float | None = None,
    skip: str | Iterable[str] | None = None,
    overrides: Mapping[str, str | Mapping[str, Any]] | None = None,
    kernels: str = "auto",
    activations: str = "auto",
    example_inputs: Any = None,
    device: torch.device | str | int | None = None,
    **compile_keywords: Any,
) -> Model:
    """Quantizes and compiles a model in place, and returns the model.

    The first call builds the kernels, and finds and quantizes the weights that module types do not reveal.

    Args:
        **compile_keywords: `mode`, `dynamic`, `fullgraph`, `options` and `disable`, as in `torch.compile`.
            All other arguments and their defaults are those of `quantize`.

    Example:
        >>> model = qfx.quantize_compile(model)
        >>> model.generate(**inputs)
    """
    # Dynamo and Inductor take seconds to import, so `import qfx` does not import the compiler.
    from .compiler.block_compiler import check_compile_keywords
    from .compiler.in_place import compile_in_place

    require_module(model)
    check_compile_keywords(compile_keywords)
    config = QuantizationConfig.create(
        format, group_size, skip, overrides, kernels, activations, double_quant, calibration, bits
    )
    quantize_weights(model, config, example_inputs, device, can_defer=True)
    override_library_methods(model)
    compile_in_place(model, compile_keywords)
    return model


def warmup[Model: nn.Module](model: Model, examples: Any = None) -> Model:
    """Compiles a `quantize_compile` model's graphs now, so that no later call compiles. Returns the model.

    Args:
        model: The model to run.
        examples: A list of inputs (each a tensor, a tuple of arguments or a dict of keyword arguments) or of functions
            that call the model. Inputs also run with other batch sizes and paddings. Default: `None`, which is
            enough for a transformers causal language model.

    Example:
        >>> qfx.warmup(qfx.quantize_compile(language_model))
        >>> qfx.warmup(encoder, [tokenizer(texts, return_tensors="pt", padding=True)])
    """
    from .compiler.warmup import warm_up_model

    require_module(model)
    warm_up_model(model, examples)
    return model


def dequantize[Model: nn.Module](model: Model) -> Model:
    """Replaces quantized weights with trainable float parameters of the same values, and returns the model.

    Args:
        model: A quantized model. It is modified in place, and is no longer compiled afterwards.
    """
    require_module(model)
    restore_float_model(model)
    return model


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes a checkpoint that loads on any device: `model.safetensors`, and a transformers model's config files.

    Args:
        model: The model to save.
        folder: The output directory. A checkpoint of this model, or one that qfx wrote, is replaced atomically.
            Other files are kept.

    Example:
        >>> qfx.save(qfx.quantize(model, "int4"), "model-int4")
    """
    require_module(model)
    save_model(unwrap_model(model), parse_path("folder", folder))


def export_compressed_tensors(
    model: nn.Module, folder: str | os.PathLike[str], *, requantize: str | None = None
) -> None:
    """Writes a transformers model as a compressed-tensors checkpoint, which vLLM serves.

    int8, int4s and int4z linears keep their exact values. Embeddings and the output head are written in float.

    Args:
        model: A quantized transformers model. It is not modified.
        folder: The output directory.
        requantize: `"int4s"` or `"int4z"`: the format to which int4 weights are rounded again, because
            compressed-tensors has no float offsets. A warning reports the added error. Default: `None`.

    Example:
        >>> qfx.export_compressed_tensors(qfx.quantize(model, "int4z", group_size=128), "model-w4a16")
    """
    require_module(model)
    export_model(unwrap_model(model), parse_path("folder", folder), requantize)


def load[Model: nn.Module](
    model: Model,
    folder: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    kernels: str = "auto",
    activations: str = "auto",
) -> Model:
    """Loads a qfx or third-party checkpoint into a model in place, and returns the model.

    The checkpoint determines which weights are quantized, and those are never materialized in float.

    Args:
        model: A float or quantized model, which may be on the meta device. It keeps its dtypes.
        folder: A checkpoint directory, or one safetensors file.
        device: The target device. Default: `None`, which keeps each tensor's device and loads meta tensors on the CPU.
        kernels: As in `quantize`. Default: `"auto"`.
        activations: As in `quantize`. Default: `"auto"`.

    Example:
        >>> with torch.device("meta"):
        ...     model = Model()
        >>> qfx.quantize_compile(qfx.load(model, "model-int4", device="cuda"))
    """
    require_module(model)
    config = QuantizationConfig.create(kernels=kernels, activations=activations)
    load_model(unwrap_model(model), parse_path("folder", folder), config, _resolve_load_device(device))
    override_library_methods(model)
    return model


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    format: str | None = None,
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    revision: str | None = None,
    **keywords: Any,
) -> Any:
    """Loads, quantizes and compiles a transformers model of the class that its config names, and returns it.

    Weights are quantized as they are read, so the whole float model is never in memory.

    Args:
        name_or_folder: The Hub name or directory of a float, qfx or third-party checkpoint.
        format: The format for float weights. Quantized weights always keep their codes. Default: `None`, which
            quantizes a float checkpoint to int8 and loads a quantized one unchanged.
        device: The target device. Default: `None`, which leaves placement to transformers' `device_map`.
        dtype: The dtype of activations and float weights. Default: the checkpoint's.
        revision: A branch, tag or commit on the Hub. Default: the main branch.
        **keywords: Keyword arguments of `quantize_compile` and of transformers' `from_pretrained`.

    Example:
        >>> model = qfx.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", "int4", device="cuda")
    """
    from .compiler.block_compiler import COMPILE_KEYWORDS, check_compile_keywords
    from .compiler.in_place import compile_in_place

    require_transformers("qfx.from_pretrained")
    from .integrations.transformers.pretrained import load_pretrained

    path = parse_path("name_or_folder", name_or_folder)
    compile_keywords = {key: keywords.pop(key) for key in COMPILE_KEYWORDS if key in keywords}
    check_compile_keywords(compile_keywords)
    keywords |= {"format": format, "dtype": dtype, "revision": revision}
    model = load_pretrained(str(path if path.exists() else name_or_folder), _resolve_load_device(device), keywords)
    compile_in_place(model, compile_keywords)
    return model


def _resolve_load_device(device: Any) -> torch.device | None:
    target = None if device is None else resolve_device(device)
    if target and target.type == "meta":
        raise QfxError("device='meta' cannot store loaded values; pass a real device")
    return target


def require_transformers(feature: str) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise QfxError(f"{feature} needs transformers: pip install 'transformers>=5.27'")
