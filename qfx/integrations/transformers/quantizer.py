"""The `HfQuantizer` that transformers' `from_pretrained` calls. Importing this module registers it.

transformers calls `validate_environment`, `_process_model_before_weight_loading` and `update_weight_conversions`, then
loads the weights, and finally calls `_process_model_after_weight_loading`.
"""

import copy
from typing import Any

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer

from ...checkpoints.manifest import QUANT_METHOD, create_quantization_config
from ...errors import QfxError
from ...quantization import quantize_weights
from ...tensor import QuantizedTensor
from ...torch_compat.call_stack import find_caller_frame
from ...utils import pickle_by_stable_name
from .config import LoadOptions, QfxConfig
from .methods import override_library_methods, restore_float_model


@pickle_by_stable_name
class QfxQuantizer(HfQuantizer):
    """Handles only loading. For saving, `override_library_methods` gives the model its own `save_pretrained`."""

    quantization_config: QfxConfig
    is_trainable = is_compileable = True
    # These are set only during a load.
    _checkpoint_files: list[str] | None = None
    _loader: Any = None  # a `StreamingLoader`

    def __init__(self, quantization_config: QfxConfig, pre_quantized: bool = False, **kwargs: Any) -> None:
        # With `pre_quantized=True`, transformers would prefetch tensors in a thread pool.
        super().__init__(quantization_config, pre_quantized=False)
        self._is_stored_config, self._device_map = pre_quantized, None

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        """Runs before the model is built, and again once a `device_map` such as "auto" is resolved."""
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise QfxError("qfx cannot load with a device_map that offloads to disk; offload in float, then quantize")
        self._device_map = device_map
        if self._loader:
            self._loader.device_map = device_map

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        if getattr(model.config, "distributed_config", None):
            raise QfxError("qfx cannot load with a distributed_config; load the whole model, then shard it")
        if shard_paths := self.quantization_config.load_options.shard_paths:
            del model.config.transformers_weights
            checkpoint_files[:] = dict.fromkeys([*shard_paths, *checkpoint_files[1:]])  # transformers reads this list
        self._checkpoint_files = checkpoint_files

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        """Replaces transformers' conversions by a single converter, through which qfx reads every tensor."""
        from .streaming import StreamingLoader  # deferred: transformers may be mid-import when this module loads

        paths, self._checkpoint_files = self._checkpoint_files, None
        if not paths:  # the caller passed a `state_dict`, which is quantized after it is loaded
            return weight_conversions
        self._loader = StreamingLoader(
            model, paths, weight_conversions, self.quantization_config, self._is_stored_config, _is_mismatch_ignored()
        )
        self._loader.device_map = self._device_map
        return self._loader.transforms

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        return (self._loader and self._loader.get_element_size(param_name)) or param.element_size()

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        config, loader, self._loader = self.quantization_config, self._loader, None
        if config.load_options.generation_fields is not None and model.can_generate():
            model.generation_config = _create_generation_config(config.load_options)
        if loader:
            loader.finalize_model()
        else:
            quantize_weights(model, config.to_quantization_config(), config.example_inputs, None, can_defer=False)
        fields = config.to_dict()  # drops the references to the caller's batches
        if loader and loader.reader.quantized_weights:
            formats = (weight.format for weight in model.parameters() if isinstance(weight, QuantizedTensor))
            fields |= create_quantization_config(formats)
        model.config.quantization_config = self.quantization_config = QfxConfig.from_dict(fields)
        del model.is_quantized  # with this flag, transformers rejects `half()` and `float()`
        override_library_methods(model)
        return model

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        restore_float_model(model)
        return model if dtype is None else model.to(dtype)

    def is_serializable(self) -> bool:
        return True


def _create_generation_config(options: LoadOptions) -> Any:
    """Returns what `GenerationConfig.from_pretrained` would return for the file that qfx has parsed."""
    from transformers import GenerationConfig  # deferred: transformers may be mid-import when this module loads

    fields: Any = copy.deepcopy(options.generation_fields)
    if not options.has_generation_config_file:
        return GenerationConfig.from_model_config(fields)
    generation_config = GenerationConfig.from_dict(fields)
    generation_config._original_object_hash = hash(generation_config)  # saving validates only a modified one strictly
    return generation_config


def _is_mismatch_ignored() -> bool:
    """Returns `from_pretrained`'s `ignore_mismatched_sizes`, which transformers passes to no quantizer hook."""
    frame = find_caller_frame("transformers.modeling_utils", "from_pretrained")
    return bool(frame and frame.f_locals.get("ignore_mismatched_sizes"))


register_quantization_config(QUANT_METHOD)(QfxConfig)
register_quantizer(QUANT_METHOD)(QfxQuantizer)
