"""Creates an export's `quantization_config`, from which vLLM and transformers look up each layer's scheme by name."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...errors import QfxError
from ...interop.vllm import MergeKey, find_experts_name, get_expert_lookup_names, get_merge_key


@dataclass(frozen=True)
class Scheme:
    bits: int
    group_size: int | None  # None for one scale per row
    is_symmetric: bool

    def __str__(self) -> str:
        scales = f"group_size={self.group_size}" if self.group_size else "one scale per row"
        return f"{'symmetric' if self.is_symmetric else 'asymmetric'} {self.bits}-bit with {scales}"


class WeightDescription(NamedTuple):
    name: str  # in the model or in the checkpoint
    column_count: int
    scheme: Scheme | None  # None if the weight is exported in float


def create_config(weights: Sequence[WeightDescription]) -> dict[str, Any]:
    _check_merged_weights(weights)
    names_by_scheme: dict[Scheme | None, set[str]] = collections.defaultdict(set)
    expert_counts: collections.Counter[Scheme | None] = collections.Counter()
    for name, _, scheme in weights:
        names_by_scheme[scheme].add(name.removesuffix(".weight"))
        if experts_name := find_experts_name(name):
            names_by_scheme[scheme].update(get_expert_lookup_names(experts_name))
            expert_counts[scheme] += 1
    # transformers reads all experts with the first group's scheme.
    schemes = sorted(filter(None, names_by_scheme), key=lambda s: (-expert_counts[s], -len(names_by_scheme[s])))
    groups = {
        f"group_{index}": {
            "targets": sorted(names_by_scheme[scheme]) if len(schemes) > 1 else ["Linear"],
            "weights": {
                "type": "int",
                "num_bits": scheme.bits,
                "symmetric": scheme.is_symmetric,
                "strategy": "group" if scheme.group_size else "channel",
                "group_size": scheme.group_size,
                "dynamic": False,
            },
            "input_activations": None,
            "output_activations": None,
            "format": "pack-quantized",
        }
        for index, scheme in enumerate(schemes)
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": sorted(names_by_scheme[None]),  # a server expects packed tensors in every other linear
    }


def _check_merged_weights(weights: Sequence[WeightDescription]) -> None:
    """Raises if weights that vLLM merges have different schemes: it would read all of them with the first one's."""
    first_weights: dict[MergeKey, WeightDescription] = {}
    for weight in weights:
        first = first_weights.setdefault(get_merge_key(weight.name, weight.column_count), weight)
        if first.scheme != weight.scheme:
            raise QfxError(
                f"{first.name} is {first.scheme or 'float'} and {weight.name} is {weight.scheme or 'float'}, but vLLM "
                "merges them into one layer; quantize them to the same format and group_size, or skip both"
            )
