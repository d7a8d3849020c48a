"""Runs `CheckpointLoader` inside transformers' `from_pretrained`, which requests and assigns one weight at a time.

Each float weight is quantized as it is read, so the float model is never in memory. If it is to be calibrated, that
data-free result is provisional: it lets the whole model run, and calibration then reads the float weight again.
"""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from transformers.core_model_loading import WeightConverter, build_glob_alternation
from transformers.integrations.accelerate import get_device

from ...algorithms import check_weight_values
from ...checkpoints.atomic import finish_interrupted_save
from ...checkpoints.files import read_json
from ...checkpoints.key_mapping import KeyMapping
from ...checkpoints.loader import CheckpointLoader, is_same_tensor
from ...checkpoints.reader import CheckpointReader
from ...checkpoints.state_dict import get_state_dict_entries
from ...errors import QfxError
from ...interop.transformers import filter_ignored_keys
from ...quantization import WeightPlan, create_plans
from ...quantization.convert import create_packed_spec, update_load_hook
from ...quantization.pipeline import apply_plan
from ...quantization.plan import set_skip_reason
from ...quantization.reasons import Reason
from ...tensor import QuantizedTensor
from ...torch_compat.modules import get_parameter_dict
from ...utils import release_freed_memory
from .config import QfxConfig
from .key_validation import check_unloaded_names


class StreamingLoader(CheckpointLoader):
    """`model` is on the meta device. The constructor raises every error that the files' headers reveal."""

    def __init__(
        self,
        model: Any,
        paths: Sequence[str],
        transforms: list[Any],
        config: QfxConfig,
        is_stored_config: bool,
        ignore_mismatched_sizes: bool,
    ) -> None:
        self.options, self.example_inputs = config.load_options, config.example_inputs
        self.original_transforms = transforms
        if finish_interrupted_save(directory := Path(paths[0]).parent):
            raise QfxError(f"a save to {directory} had been interrupted, and is now complete; load it again")
        reader = CheckpointReader(map(Path, paths), lambda: self.options.third_party_config)
        _apply_dtype_plan(model)
        entries = {name: entry for name, entry in get_state_dict_entries(model).items() if entry.is_persistent}
        mapping = KeyMapping(reader, model, entries, transforms)
        super().__init__(mapping, config.to_quantization_config(), self.options.device)
        self.check_shapes = not ignore_mismatched_sizes
        if self.check_shapes:
            mapping.check_header_shapes()
        missing_names = mapping.find_missing_names(model.all_tied_weights_keys)
        self.missing_names, _ = filter_ignored_keys(model, missing_names, set())
        config_path = directory / "config.json"  # the caller may have changed `model.config`
        stored_config = read_json(config_path) if config_path.is_file() else model.config.to_dict()
        check_unloaded_names(mapping, self.missing_names, stored_config)
        for name, skip_reason in mapping.skip_reasons.items():
            for ref in entries[name].refs:
                set_skip_reason(ref, skip_reason)
        self.groups = mapping.get_groups_by_target()
        # A config from the checkpoint's config.json describes stored weights, and requests no quantization.
        self.should_quantize = not (is_stored_config or (reader.quantized_weights and self.options.keep_float_weights))
        self.plans = self._plan_float_weights() if self.should_quantize else {}
        self.device_map: Any = None
        self.transforms: list[Any] = [_LoaderConverter(self)]
        self._tied_tensors: dict[str, torch.Tensor] = {}

    def _plan_float_weights(self) -> dict[str, WeightPlan]:
        """Returns the plans of the float weights to quantize as they are read, under each of their names."""
        with contextlib.ExitStack() as undo:  # plans depend on ties, which transformers applies only after loading
            for target, source in self.model.all_tied_weights_keys.items():
                path, _, attribute = target.rpartition(".")
                if attribute in (parameters := get_parameter_dict(self.model.get_submodule(path))):
                    undo.callback(parameters.__setitem__, attribute, parameters[attribute])
                    parameters[attribute] = self.model.get_parameter(source)
            plans = create_plans(self.model, self.config)
        float_names = {name for name, group in self.groups.items() if not self.mapping.is_quantized(group)}
        return {ref.name: plan for plan in plans if plan.spec for ref in plan.parameter_refs if ref.name in float_names}

    def get_element_size(self, name: str) -> float | None:
        """Returns the bytes per element of a weight that will be quantized, for `device_map="auto"`."""
        if name in self.plans and (spec := self.plans[name].spec):
            budget = self.config.budget
            return max(spec.nbytes / (spec.row_count * spec.column_count), budget.bits / 8 if budget else 0)
        if name in self.groups and self.mapping.is_quantized(self.groups[name]):
            keys = [key for source in self.groups[name].source_names for key in self.reader.get_keys(source)]
            return sum(self.reader.files.headers[key].nbytes for key in keys) / self.entries[name].tensor.numel()
        return None

    def get_sharing_key(self, name: str) -> None:
        """Tied names always share one tensor, even if `device_map` separates them."""

    def get_device(self, name: str) -> torch.device:
        return self.device or torch.device(get_device(self.device_map, name))

    def create_tensor(self, name: str, source: torch.Tensor) -> torch.Tensor:
        """Quantizes `source` if it has a plan. An unexpected name or shape is left for transformers to report."""
        if name not in self.entries:
            return source
        if source.shape != (target := self.entries[name].tensor).shape:
            self.missing_names.add(name)
            return torch.empty(source.shape, device="meta")
        device = self.get_device(name)
        if (plan := self.plans.get(name)) and (packed_spec := create_packed_spec(plan, self.config, device)):
            tensor = source.to(device, target.dtype)
            check_weight_values(name, tensor)
            tensor = QuantizedTensor.from_float(tensor, packed_spec, plan.axis_order, plan.name)
            release_freed_memory()
        else:
            tensor = super().create_tensor(name, source)
        requires_grad = tensor.is_floating_point() and not isinstance(tensor, QuantizedTensor)
        return nn.Parameter(tensor, requires_grad) if isinstance(target, nn.Parameter) else tensor

    def load_deduplicated_group(self, name: str) -> dict[str, torch.Tensor]:
        """Loads `name`'s group, and omits any tensor that equals an earlier one to which the model ties it.

        transformers ties the omitted name. Given both tensors, it would dequantize them to compare them.
        """
        tensors, ties = self.load_group(self.groups[name], self.check_shapes), self.model.all_tied_weights_keys
        for target in [target for target in tensors if target in ties or target in ties.values()]:
            if (source := ties.get(target, target)) not in self._tied_tensors:
                self._tied_tensors[source] = tensors[target]
            elif is_same_tensor(self._tied_tensors[source], tensors[target]):
                del tensors[target]
        return tensors

    def finalize_model(self) -> None:
        """Calibrates, and quantizes the weights whose usage only a run of the whole model shows."""
        model: Any = self.model
        self._tied_tensors.clear()
        self.transforms[:] = self.original_transforms  # transformers reuses this list to load an adapter
        used_transforms = [transform for transform in self.original_transforms if transform.was_used()]
        model._weight_conversions = None if self.reader.quantized_weights else used_transforms
        for module in model.modules():
            update_load_hook(module)
        if self.device is not None:
            model.to(self.device)
        if self.should_quantize:
            plans = [self._revise_plan(plan) for plan in create_plans(model, self.config)]
            can_defer = self.options.is_qfx_call  # only a compiled model can quantize weights during its first call
            apply_plan(model, plans, self.config, self.example_inputs, None, can_defer)
        else:  # a later `quantize_compile` reads this record, and leaves a new head trainable
            for name in self.missing_names:
                for ref in self.entries[name].refs if self.entries[name].tensor.ndim >= 2 else ():
                    set_skip_reason(ref, Reason.NOT_IN_CHECKPOINT.value)

    def _revise_plan(self, plan: WeightPlan) -> WeightPlan:
        """Keeps a newly initialized weight in float, and lets calibration requantize a provisional one."""
        weight, refs = plan.weight, plan.parameter_refs
        if any(ref.name in self.missing_names for ref in refs):
            return WeightPlan(weight, refs).with_reason(Reason.NOT_IN_CHECKPOINT)
        name = next((ref.name for ref in refs if ref.name in self.plans), None)
        if name is None or not isinstance(weight, QuantizedTensor):
            return plan
        load_float_weight = functools.partial(self._read_float_weight, name, weight.dtype)
        return replace(self.plans[name], weight=weight, parameter_refs=refs, load_float_weight=load_float_weight)

    def _read_float_weight(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        return self.mapping.read_group(self.groups[name], check_shapes=False)[name].to(dtype, copy=True)


class _LoaderConverter(WeightConverter):
    """The only converter that transformers gets. It matches every expected key, and delegates to `loader`."""

    def __init__(self, loader: StreamingLoader) -> None:
        self.source_patterns = self.target_patterns = ["qfx"]
        self.loader, self.force_cpu = loader, False
        self.collected_tensors: dict[str, Any] = {}
        reader, groups = loader.reader, loader.mapping.groups
        # Expected names that no group loads, such as buffers that transformers recomputes, go to an arbitrary target.
        expected_names = set(reader.names).difference(loader.mapping.unexpected_names)
        self.target_by_key = dict.fromkeys(expected_names, groups[0].target_names[0]) if groups else {}
        for group in groups:
            for name in group.source_names:
                self.target_by_key |= dict.fromkeys(reader.get_keys(name), group.target_names[0])

    def rename_source_key(self, key: str) -> tuple[str, str | None]:
        return (self.target_by_key[key], "qfx") if key in self.target_by_key else (key, None)

    def add_tensor(self, *args: Any) -> None:
        """Ignores transformers' tensors, which are mapped from the whole file and would stay resident once read."""

    def convert(self, name: str, **kwargs: Any) -> dict[str, torch.Tensor]:
        return self.loader.load_deduplicated_group(name)

    def was_used(self) -> bool:
        return False

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def _apply_dtype_plan(model: Any) -> None:
    """Casts the modules that transformers keeps in float32, whatever the model's dtype."""
    for pattern, dtype in model._get_dtype_plan(model.config.dtype).items():
        regex = build_glob_alternation([pattern])[0]
        for name, tensor in model.state_dict(keep_vars=True).items():
            if regex.search(name) and tensor.is_floating_point():
                tensor.data = tensor.data.to(dtype)
