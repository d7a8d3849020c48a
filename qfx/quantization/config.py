"""Validates the arguments of `qfx.quantize`."""

import difflib
import fnmatch
import inspect
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from ..errors import QfxError, get_first_line
from ..formats import FORMATS, WeightSpec
from ..kernels import ACTIVATION_OPTIONS, KERNEL_OPTIONS

DEFAULT_FORMAT = "int8"
AUTO = "auto"


@dataclass(frozen=True)
class FormatConfig:
    """A format and its options, independent of any weight's shape."""

    format: str
    group_size: int | None
    double_quant: bool = False

    @classmethod
    def create(cls, format: Any, group_size: Any = None, double_quant: Any = False, location: str = "") -> Self:
        """Validates the arguments. Error messages put `location` after the argument's name."""
        _require_one_of(f"format{location}", format, FORMATS)
        if not isinstance(double_quant, bool):
            raise QfxError(f"double_quant{location} must be True or False, but is {double_quant!r}")
        if double_quant and not FORMATS[format].can_double_quant:
            valid = ", ".join(name for name in FORMATS if FORMATS[name].can_double_quant)
            raise QfxError(f"double_quant=True{location} does not apply to {format}; it shrinks the scales of {valid}")
        group_sizes = FORMATS[format].group_sizes
        if group_size is not None and (type(group_size) is not int or group_size not in group_sizes):
            valid = ", ".join(map(str, sorted(filter(None, group_sizes))))
            raise QfxError(f"bad group_size {group_size!r}{location}: {format} takes {valid}, or None for its default")
        return cls(format, group_sizes[0] if group_size is None else group_size, double_quant)

    @property
    def is_sub_byte(self) -> bool:
        return FORMATS[self.format].bits < 8

    def create_spec(self, shape: tuple[int, ...], has_column_affine: bool) -> WeightSpec:
        return WeightSpec.create(self.format, shape, self.group_size, has_column_affine, self.double_quant)


@dataclass(frozen=True)
class BitBudget:
    """The average bits per weight that `bits=` requests, and the formats that are mixed to meet it."""

    bits: float
    candidates: tuple[FormatConfig, ...]  # the 4-bit formats by increasing group size, then one 8-bit format

    @classmethod
    def create(cls, bits: Any, requested: FormatConfig, group_size: int | None) -> Self:
        """Validates the arguments. `requested` replaces int4 or int8, whichever has its bit width."""
        if isinstance(bits, bool) or not isinstance(bits, numbers.Real) or not 4 <= float(bits) <= 16:
            raise QfxError(f"bits must be a number from 4 to 16, such as 5.5, but is {bits!r}")
        if group_size is not None:
            raise QfxError(f"bits chooses each weight's group_size; to set group_size={group_size}, use overrides")
        narrow = FORMATS[requested.format if requested.is_sub_byte else "int4"]
        wide = FormatConfig.create(DEFAULT_FORMAT) if requested.is_sub_byte else requested
        group_sizes = [size for size in (32, 64, 128) if size in narrow.group_sizes]
        return cls(float(bits), (*(FormatConfig(narrow.name, n, narrow.can_double_quant) for n in group_sizes), wide))


@dataclass(frozen=True)
class QuantizationConfig:
    """The validated arguments of `qfx.quantize`."""

    default_format: FormatConfig
    skip: tuple[str, ...]
    overrides: tuple[tuple[str, FormatConfig], ...]
    kernels: str
    activations: str
    calibration: Any  # AUTO, None, or the user's iterable of batches, not yet consumed
    budget: BitBudget | None

    @classmethod
    def create(
        cls,
        format: str = DEFAULT_FORMAT,
        group_size: int | None = None,
        skip: str | Iterable[str] | None = None,
        overrides: Mapping[str, str | Mapping[str, Any]] | None = None,
        kernels: str = "auto",
        activations: str = "auto",
        double_quant: bool = False,
        calibration: Any = AUTO,
        bits: float | None = None,
    ) -> Self:
        is_implied = bits is not None and double_quant is True  # bits= uses double_quant wherever it applies
        default = FormatConfig.create(format, group_size, False if is_implied else double_quant)
        if is_implied and FORMATS[default.format].can_double_quant:
            default = FormatConfig.create(format, group_size, True)
        budget = None if bits is None else BitBudget.create(bits, default, group_size)
        if isinstance(calibration, str | bytes) and calibration != AUTO:
            raise QfxError(
                f"unknown calibration: {calibration[:40]!r}; pass 'auto', None, or an iterable of the model's inputs, "
                "such as tokenized text"
            )
        _require_one_of("kernels", kernels, KERNEL_OPTIONS)
        _require_one_of("activations", activations, ACTIVATION_OPTIONS)
        if overrides is not None and not isinstance(overrides, Mapping):
            raise QfxError(f"overrides must map name patterns to formats, but is {overrides!r}")
        entries = zip(_parse_patterns("overrides", overrides), (overrides or {}).values(), strict=True)
        formats = tuple((pattern, _parse_override(pattern, value, default)) for pattern, value in entries)
        default = budget.candidates[0] if budget else default  # overrides do not inherit from this trial format
        return cls(default, _parse_patterns("skip", skip), formats, kernels, activations, calibration, budget)

    @property
    def has_batches(self) -> bool:
        return not isinstance(self.calibration, str | None)

    def find_skip_pattern(self, names: Sequence[str]) -> str | None:
        return next((pattern for pattern in self.skip if _matches_pattern(pattern, names)), None)

    def find_override(self, names: Sequence[str]) -> FormatConfig | None:
        return next((format for pattern, format in self.overrides if _matches_pattern(pattern, names)), None)

    def require_pattern_matches(self, names: Sequence[str]) -> None:
        """Raises if a pattern in `skip` or `overrides` matches none of the weight `names`."""
        for argument, patterns in (("skip", self.skip), ("overrides", dict(self.overrides))):
            for pattern in patterns:
                if not _matches_pattern(pattern, names):
                    nearest = sorted(names, key=lambda name: _compute_similarity(pattern, name), reverse=True)
                    hint = f"the nearest names are: {', '.join(nearest[:3]) or 'none'}"
                    raise QfxError(f"{argument} pattern {pattern!r} matches no weight; {hint}")


CONFIG_ARGUMENT_NAMES = tuple(inspect.signature(QuantizationConfig.create).parameters)


def require_module(model: object) -> None:
    """Raises unless `model` is an `nn.Module` whose parameters can be replaced."""
    if not isinstance(model, nn.Module):
        attributes = getattr(model, "__dict__", {})
        modules = ", ".join(f"model.{name}" for name, value in attributes.items() if isinstance(value, nn.Module))
        advice = f"; pass its modules one at a time: {modules}" if modules else ""
        raise QfxError(f"model must be a torch.nn.Module, but is a {type(model).__name__}{advice}")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise QfxError("model holds TorchScript modules, whose weights cannot be replaced; pass the original")


def resolve_device(device: Any) -> torch.device:
    """Returns `device` with its index filled in. Raises if no tensor can be allocated on it."""
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        raise QfxError(f"device={device!r} cannot be used: {get_first_line(error)}") from None


def _require_one_of(argument: str, value: Any, valid_values: Iterable[str]) -> None:
    if not isinstance(value, str) or value not in valid_values:
        raise QfxError(f"unknown {argument}: {value!r}; choose from {', '.join(valid_values)}")


def _parse_patterns(argument: str, value: Any) -> tuple[str, ...]:
    if value is None:
        return ()
    patterns = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    for pattern in patterns:
        if not isinstance(pattern, str) or not pattern:
            raise QfxError(f"{argument} takes name patterns such as 'lm_head', but got {pattern!r}")
    return patterns


def _parse_override(pattern: str, value: Any, default: FormatConfig) -> FormatConfig:
    """Parses `overrides[pattern]`. Omitted options come from `default` if it has the same format."""
    location = f" in overrides[{pattern!r}]"
    fields = dict(value) if isinstance(value, Mapping) else {"format": value}
    format = fields.pop("format", default.format)
    group_size = fields.pop("group_size", default.group_size if format == default.format else None)
    double_quant = fields.pop("double_quant", default.double_quant and format == default.format)
    if fields:
        raise QfxError(f"unknown key {next(iter(fields))!r}{location}; use 'format', 'group_size' and 'double_quant'")
    return FormatConfig.create(format, group_size, double_quant, location)


def _matches_pattern(pattern: str, names: Iterable[str]) -> bool:
    """Returns whether `pattern` matches whole consecutive components of a dotted name. Only `*` is a wildcard."""
    escaped = re.sub(r"[\[?]", r"[\g<0>]", pattern)
    return any(fnmatch.fnmatchcase(f".{name}.", f"*.{escaped}.*") for name in names)


def _compute_similarity(pattern: str, name: str) -> float:
    """Returns the best difflib ratio between `pattern` and as many consecutive components of `name`."""
    literal, components = pattern.replace("*", "").strip("."), name.split(".")
    windows = {".".join(components[start : start + literal.count(".") + 1]) for start in range(len(components))}
    return max(difflib.SequenceMatcher(None, literal, window).ratio() for window in windows)
