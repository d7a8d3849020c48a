"""The contenders of the `linear` part."""

import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

import qfx
from qfx.check import VARIANTS

from . import peers


@dataclass(frozen=True)
class LinearContender:
    convert: Callable  # (float linear, row_counts) -> module
    package: str | None = None  # a peer's import name; those peers need a GPU
    compiles_kernels: bool = True
    is_default: bool = True

    def is_available(self, device):
        return self.package is None or (device != "cpu" and importlib.util.find_spec(self.package) is not None)


def _create_contender(quantize, **fields):
    return LinearContender(lambda linear, row_counts: quantize(linear), **fields)


def _create_humming_contender(weight_config, **tuning_overrides):
    convert = functools.partial(
        peers.quantize_with_humming, weight_config=weight_config, tuning_overrides=tuning_overrides
    )
    return LinearContender(convert, package="humming")


_HUMMING_INT4 = {"dtype": "uint4", "group_size": peers.GROUP_SIZE, "has_zero_point": True}

LINEAR_CONTENDERS = {
    "cublas": _create_contender(lambda linear: linear, compiles_kernels=False),
    "torchao-int4": _create_contender(peers.quantize_with_tinygemm, package="torchao", compiles_kernels=False),
    "humming-int4": _create_humming_contender(_HUMMING_INT4),
    # Humming supports programmatic dependent launch on sm_90, but its heuristics leave it off there.
    "humming-int4-pdl": _create_humming_contender(_HUMMING_INT4, use_pdl=True),
    "humming-int8": _create_humming_contender({"dtype": "uint8"}),
    "gemlite": _create_contender(peers.quantize_with_gemlite, package="gemlite", is_default=False),
    "bitsandbytes": _create_contender(
        peers.quantize_with_bitsandbytes, package="bitsandbytes", compiles_kernels=False, is_default=False
    ),
} | {
    f"qfx-{variant.replace(' ', '-')}": _create_contender(
        functools.partial(qfx.quantize, kernels="triton", **keywords),
        is_default=variant in ("int4 g128", "int4", "int8"),
    )
    for variant, keywords in VARIANTS.items()
}
