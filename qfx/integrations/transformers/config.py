"""`qfx.QfxConfig`: the arguments of `qfx.quantize`, as a transformers quantization config."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...checkpoints.manifest import FORMAT_VERSION, QUANT_METHOD, check_format_version
from ...errors import QfxError
from ...quantization.config import AUTO, CONFIG_ARGUMENT_NAMES, DEFAULT_FORMAT, QuantizationConfig
from ...utils import pickle_by_stable_name


@pickle_by_stable_name
@dataclass(frozen=True)
class LoadOptions:
    """What `qfx.from_pretrained` passes through transformers to the loader, besides `QfxConfig`'s arguments."""

    device: torch.device | None = None
    third_party_config: Any = None
    is_qfx_call: bool = False  # if so, the model is compiled after loading
    keep_float_weights: bool = False  # applies only to a checkpoint that has quantized weights
    shard_paths: tuple[str, ...] = ()  # if set, transformers was given only the first, as `transformers_weights`
    generation_fields: dict[str, Any] | None = None  # the contents of generation_config.json, or else of config.json
    has_generation_config_file: bool = False


@pickle_by_stable_name
class QfxConfig(QuantizationConfigMixin):
    """Makes transformers' `from_pretrained` quantize each weight as it is read.

    Args:
        format: the weight format. Default: `"int8"`.
        group_size: the number of input channels that share a scale. Default: the format's own.
        double_quant: whether the scales are quantized too. Default: `False`.
        calibration: batches of inputs, `None` for no calibration, or `"auto"` (the default).
        bits: an average number of bits per weight, met by mixing formats. Default: `None`.
        skip, overrides, kernels, activations, example_inputs: as in `qfx.quantize`, with the same defaults.

    Example:
        >>> AutoModelForCausalLM.from_pretrained(name, quantization_config=qfx.QfxConfig("int4"))
    """

    load_options = LoadOptions()

    def __init__(
        self,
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
    ) -> None:
        validated = QuantizationConfig.create(
            format, group_size, skip, overrides, kernels, activations, double_quant, calibration, bits
        )
        self.quant_method, self.version = QUANT_METHOD, FORMAT_VERSION
        self.format, self.group_size, self.double_quant, self.bits = format, group_size, double_quant, bits
        self.skip, self.overrides = list(validated.skip), overrides and dict(overrides)
        self.kernels, self.activations = kernels, activations
        self.calibration, self.example_inputs = calibration, example_inputs

    def to_quantization_config(self) -> QuantizationConfig:
        return QuantizationConfig.create(**{name: getattr(self, name) for name in CONFIG_ARGUMENT_NAMES})

    def to_dict(self) -> dict[str, Any]:
        """Returns the non-default arguments, without calibration batches and example inputs, which are not JSON."""
        defaults = QfxConfig()
        names = [name for name in CONFIG_ARGUMENT_NAMES if name != "calibration" or self.calibration is None]
        changed = {name: getattr(self, name) for name in names if getattr(self, name) != getattr(defaults, name)}
        return copy.deepcopy({"quant_method": QUANT_METHOD, "version": FORMAT_VERSION, "format": self.format} | changed)

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        source, fields = "quantization_config in config.json", dict(config_dict)
        check_format_version(fields.pop("version", FORMAT_VERSION), source)
        fields.pop("quant_method", None)
        if unknown := [name for name in fields if name not in CONFIG_ARGUMENT_NAMES]:
            raise QfxError(f"{source} has the unknown key {unknown[0]!r}; it takes {', '.join(CONFIG_ARGUMENT_NAMES)}")
        try:
            return super().from_dict(fields, return_unused_kwargs, **kwargs)
        except QfxError as error:
            raise QfxError(f"{source}: {error}") from None

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QfxConfig) and self.to_dict() == other.to_dict()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy.copy(self)  # transformers deep-copies the config, and `calibration` may be a generator
