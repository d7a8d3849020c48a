"""Maps a checkpoint's names to a model's, and validates the shapes and dtypes that the mapping pairs.

For a transformers model, the mapping follows transformers' `WeightRenaming`s and its `WeightConverter`s, which merge or
split tensors such as per-expert weights.
"""

import collections
import copy
import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from ..errors import QfxError
from ..formats.importing import CanonicalWeight, stack_weights
from ..kernels.backends import WEIGHT_DTYPES
from ..tensor import QuantizedTensor
from .overflow import overflows_dtype
from .reader import CheckpointReader, wrap_matrix
from .state_dict import StateDictEntry, Tensors


@dataclass(frozen=True)
class KeyGroup:
    """The unit of loading. Without a `conversion`, it has one source, and its targets are tied to each other."""

    source_names: list[str]  # in the checkpoint
    target_names: list[str]  # in the model
    conversion: "Conversion | None" = None


class KeyMapping:
    """Partitions a checkpoint into `groups` and `unexpected_names`, without reading any weight.

    `transforms` are transformers' renamings and converters for `model`. If it is None, names must match exactly.
    """

    def __init__(
        self, reader: CheckpointReader, model: Any, entries: dict[str, StateDictEntry], transforms: list[Any] | None
    ) -> None:
        self.reader, self.model, self.entries, self.transforms = reader, model, entries, transforms
        self.groups: list[KeyGroup] = []
        self.unexpected_names: dict[str, str] = {}  # maps each to the name that the model would have for it
        self.skip_reasons: dict[str, str] = {}  # by target name
        conversions: dict[str, Conversion] = {}
        aliases = collections.defaultdict(list)
        for alias, name in reader.manifest.tied.items():
            aliases[name].append(alias)
        expected_names = set(reader.manifest.buffers)  # a model may lack a non-persistent buffer
        for name in reader.names:
            targets = []
            for alias in (name, *aliases[name]):
                target, converter, pattern = self._rename_source(alias)
                if target not in entries:
                    continue
                expected_names.add(name)
                if converter:
                    conversion = conversions.setdefault(target, Conversion(model, converter, target))
                    conversion.source_patterns[alias] = pattern
                elif entries[target].is_persistent or reader.has_manifest:
                    targets.append(target)
                    self.skip_reasons[target] = reader.manifest.notes.get(alias, "")
            if targets:
                self.groups.append(KeyGroup([name], targets))
            elif name not in expected_names and not reader.is_ignorable(name):
                self.unexpected_names[name] = self._rename_source(name)[0]
        for conversion in conversions.values():
            self.groups.append(KeyGroup(conversion.source_names, conversion.target_names, conversion))
        self._check_unique_sources()

    def _check_unique_sources(self) -> None:
        """Rejects different tensors that map to one name, such as with and without the base model's prefix."""
        first_groups: dict[str, KeyGroup] = {}
        for group in self.groups:
            for target in group.target_names:
                if (first := first_groups.setdefault(target, group)) is group:
                    continue
                names = first.source_names[0], group.source_names[0]
                is_plain = not any(other.conversion or self.is_quantized(other) for other in (first, group))
                if not (is_plain and torch.equal(*(self.reader.files[name].double() for name in names))):
                    raise self.reader.create_error(names[1], f"and {names[0]} are both the model's {target}")

    def _rename_source(self, name: str) -> tuple[str, Any, str]:
        """Returns the target name and, if a converter produces it, that converter and its matching pattern."""
        if self.transforms is None:
            return name, None, ""
        from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

        renamings = [transform for transform in self.transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in self.transforms if isinstance(transform, WeightConverter)]
        prefix = self.model.base_model_prefix
        rename = functools.partial(rename_source_key, name, base_model_prefix=prefix, meta_state_dict=self.entries)
        unconverted = rename([], [])[0]  # only adds or removes `prefix`
        if self.reader.has_manifest:  # qfx stores tensors as the model holds them, so no converter applies
            return unconverted if unconverted in self.entries else rename(renamings, [])[0], None, ""
        target, pattern = rename(renamings, converters)
        if target not in self.entries and name in self.entries:
            return unconverted, None, ""
        matches = (converter for converter in reversed(converters) if pattern in converter.source_patterns)
        return target, next(matches, None), pattern

    def get_groups_by_target(self) -> dict[str, KeyGroup]:
        return {name: group for group in self.groups for name in group.target_names}

    def get_tensor_ids(self, names: Iterable[str]) -> set[int]:
        return {id(self.entries[name].tensor) for name in names if name in self.entries}

    def find_missing_names(self, unapplied_ties: Mapping[str, str]) -> set[str]:
        """Returns the persistent names that no group loads, even after the model applies `unapplied_ties`."""
        loaded_ids = self.get_tensor_ids(self.get_groups_by_target())
        for pair in 2 * [self.get_tensor_ids(pair) for pair in unapplied_ties.items()]:  # twice, for indirect ties
            if pair & loaded_ids:
                loaded_ids |= pair
        entries = self.entries.items()
        return {name for name, entry in entries if entry.is_persistent and id(entry.tensor) not in loaded_ids}

    def check_names(self, missing: set[str], unexpected: set[str]) -> None:
        """Raises if the checkpoint lacks the model's `missing` tensors, or the model lacks the `unexpected` ones."""
        if missing:
            hint = f"; the checkpoint has {min(unexpected)}, which the model does not" if unexpected else ""
            raise self.reader.files.create_error(min(missing), f"is missing{describe_remaining(missing)}{hint}")
        if unexpected:
            raise self.reader.create_error(min(unexpected), f"is not in the model{describe_remaining(unexpected)}")

    def is_quantized(self, group: KeyGroup) -> bool:
        return any(name in self.reader.quantized_weights for name in group.source_names)

    def check_header_shapes(self) -> None:
        """Validates every shape that is known without reading a tensor."""
        for group in self.groups:
            if not group.conversion and (shape := self.reader.get_shape(group.source_names[0])) is not None:
                for name in group.target_names:
                    self._check_shape(group, name, shape)

    def read_group(self, group: KeyGroup, check_shapes: bool) -> Tensors:
        """Returns the group's tensors by target name, validated, as `CheckpointReader.read` provides them."""
        if group.conversion:
            tensors = group.conversion.read(self.reader, self.entries)
        else:
            tensor = self.reader.read(group.source_names[0], self.entries[group.target_names[0]])
            tensors = dict.fromkeys(group.target_names, tensor)
        for name, tensor in tensors.items():
            if name in self.entries and (check_shapes or tensor.shape == self.entries[name].tensor.shape):
                self._check_shape(group, name, tensor.shape)
                self._check_dtype(group, name, tensor)
        return tensors

    def _check_shape(self, group: KeyGroup, name: str, shape: Sequence[int]) -> None:
        if tuple(shape) != (expected := tuple(self.entries[name].tensor.shape)):
            problem = f"has shape {tuple(shape)}, but the model's {name} has {expected}"
            raise self.reader.create_error(group.source_names[0], problem)

    def _check_dtype(self, group: KeyGroup, name: str, tensor: torch.Tensor) -> None:
        """Prevents codes whose scales are missing from being cast to float weights."""
        target = self.entries[name].tensor
        is_float_target = target.dtype in WEIGHT_DTYPES
        if isinstance(tensor, QuantizedTensor):
            is_valid = is_float_target and bool(self.entries[name].refs)
        else:
            is_valid = not isinstance(target, nn.Parameter) or (tensor.dtype in WEIGHT_DTYPES) == is_float_target
        if not is_valid:
            problem = f"is {getattr(tensor, 'format', tensor.dtype)}, and cannot be the model's {target.dtype} {name}"
            raise self.reader.create_error(group.source_names[0], problem)
        # A buffer may be a mask, for which -inf is as good as a large negative value.
        if isinstance(target, nn.Parameter) and overflows_dtype(tensor, target.dtype):
            problem = f"has values that overflow the model's {target.dtype} {name}; load it in a wider dtype"
            raise self.reader.create_error(group.source_names[0], problem)


def describe_remaining(names: set[str]) -> str:
    return f" (and {len(names) - 1} more)" if len(names) > 1 else ""


@dataclass
class Conversion:
    """One application of `converter`, from the checkpoint's `source_names` to the model's `target_names`."""

    model: Any
    converter: Any
    first_target: str
    source_patterns: dict[str, str] = field(default_factory=dict)  # the converter's pattern for each source name

    @property
    def source_names(self) -> list[str]:
        from transformers.core_model_loading import dot_natural_key

        return sorted(self.source_patterns, key=dot_natural_key)

    @property
    def target_names(self) -> list[str]:
        first_pattern = self.converter.target_patterns[0]
        return [self.first_target.replace(first_pattern, pattern) for pattern in self.converter.target_patterns]

    def read(self, reader: CheckpointReader, entries: Mapping[str, StateDictEntry]) -> Tensors:
        try:
            self._check_indices()
            if any(name in reader.quantized_weights for name in self.source_patterns):
                return self._read_quantized(reader, entries)
            return self._run_converter(reader.files)
        except QfxError:
            raise
        except (RuntimeError, ValueError, LookupError) as error:
            problem = f"cannot be converted to {self.first_target}: {error}"
            raise reader.create_error(self.source_names[0], problem) from error

    def _check_indices(self) -> None:
        """A converter stacks its sources in sorted order, so a gap in their indices would shift the later experts."""
        for pattern in set(self.source_patterns.values()):
            names = [name for name, other in self.source_patterns.items() if other == pattern and "*" in pattern]
            for numbers in zip(*(map(int, re.findall(r"\d+", name)) for name in names), strict=False):
                if len(set(numbers)) > 1 and (absent := set(range(len(set(numbers)))) - set(numbers)):
                    raise ValueError(f"{pattern} is missing for index {min(absent)}")

    def _run_converter(self, tensors: Mapping[str, torch.Tensor]) -> Tensors:
        converter = copy.deepcopy(self.converter)
        for name in self.source_names:
            read_tensor = functools.partial(tensors.__getitem__, name)
            converter.add_tensor(self.first_target, name, self.source_patterns[name], read_tensor)
        outputs = converter.convert(self.first_target, model=self.model, config=self.model.config)
        return {name: output[0] if isinstance(output, list) else output for name, output in outputs.items()}

    def _read_quantized(self, reader: CheckpointReader, entries: Mapping[str, StateDictEntry]) -> Tensors:
        sources = self.source_names
        if name := next((name for name in sources if name not in reader.quantized_weights), None):
            raise reader.create_error(name, f"is not quantized, but other sources of {self.first_target} are")
        shapes = [entries[name].matrix_shape for name in self.target_names if name in entries]
        row_count, remainder = divmod(sum(shape[0] for shape in shapes), len(sources))  # of each source
        target = entries[self.first_target].tensor
        is_per_expert = target.ndim == 3 and len(shapes) == 1 and "*" in self.source_patterns[sources[0]]
        is_expert_missing = is_per_expert and len(sources) != len(target) * len(self.converter.source_patterns)
        if remainder or not row_count or is_expert_missing:
            raise ValueError(f"its {len(sources)} source tensors do not fill it; is one missing?")
        matrices = [reader.import_matrix(name, (row_count, shapes[0][1])) for name in sources]
        traced = trace_rows(self._run_converter, sources, [row_count], lambda name: entries[name].input_axes[-1])
        if traced is None or any(rows.numel() != entries[name].matrix_shape[0] for name, rows in traced.items()):
            raise ValueError("the conversion splits rows, which qfx does not support for quantized weights")
        return {
            name: wrap_matrix(_gather_rows(matrices, row_count, rows.flatten()), entries[name])
            for name, rows in traced.items()
        }


def _gather_rows(matrices: Sequence[CanonicalWeight], row_count: int, row_indices: torch.Tensor) -> CanonicalWeight:
    """Returns `torch.cat(matrices)[row_indices]`, for quantized `matrices` with `row_count` rows each."""
    matrix_indices, run_lengths = (row_indices // row_count).unique_consecutive(return_counts=True)
    runs = []
    for index, rows in zip(matrix_indices.tolist(), (row_indices % row_count).split(run_lengths.tolist()), strict=True):
        spec, inner_tensors = matrices[index]
        selected = {name: inner_tensors[name][rows] for name in spec.kernel_tensor_names}
        runs.append((replace(spec, shape=(len(rows), spec.column_count)), inner_tensors | selected))
    if (stacked := stack_weights(runs)) is None:
        raise ValueError("its source tensors have different formats or group sizes")
    return stacked


def trace_rows(
    convert: Callable[[Tensors], Tensors],
    input_names: Sequence[str],
    row_shape: Sequence[int],
    get_column_axis: Callable[[str], int] = lambda name: -1,
) -> Tensors | None:
    """Returns, for each output of `convert`, the input row that each of its rows comes from, or None if rows are split.

    A converter cannot run on packed codes, so it runs on labels: inputs of shape [*row_shape, 2], in which row i holds
    2i and 2i + 1. Rows are numbered across all inputs.
    """
    shape = (len(input_names), *row_shape, 2)
    labels = torch.arange(math.prod(shape), dtype=torch.float64, device="cpu").view(shape)
    row_indices = {}
    for name, output in convert(dict(zip(input_names, labels, strict=True))).items():
        pairs = output.long().movedim(get_column_axis(name), -1)
        if pairs.shape[-1] != 2 or (pairs.diff() != 1).any():
            return None
        row_indices[name] = pairs[..., 0] // 2
    return row_indices
