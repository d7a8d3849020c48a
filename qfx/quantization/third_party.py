"""Imports the weights that torchao or bitsandbytes quantized in a live model, keeping their codes."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from ..errors import QfxError
from ..interop import bitsandbytes, torchao
from ..interop.transformers import remove_third_party_quantizer
from ..kernels import PackedWeightSpec
from ..kernels.backends import KERNEL_DTYPES
from ..tensor import QuantizedTensor
from ..torch_compat.modules import get_parameter_dict
from .config import QuantizationConfig
from .convert import update_load_hook
from .discovery.roles import ParameterRef, find_weights


@contextlib.contextmanager
def import_third_party_weights(model: nn.Module, config: QuantizationConfig) -> Iterator[None]:
    """Replaces third-party weights with `QuantizedTensor`s. Restores them, and their layers, if the body raises."""
    weights = _find_third_party_weights(model)
    dtype, imported_count = _infer_activation_dtype(model) if weights else None, 0
    originals = []  # each changed module, with its class and its parameters before the change
    try:
        for weight, refs in weights:
            is_excluded = weight.is_meta or config.find_skip_pattern([ref.name for ref in refs])
            if not is_excluded and (imported := _import_weight(weight, refs[0], dtype, config)) is not None:
                imported_count += 1
                for ref in refs:
                    originals.append((ref.module, type(ref.module), dict(get_parameter_dict(ref.module))))
                    _install_weight(imported, ref)
        yield
    except BaseException:
        for module, module_class, parameters in reversed(originals):
            bitsandbytes.set_class(module, module_class)
            get_parameter_dict(module).update(parameters)
        raise
    for module, module_class, _ in originals:
        (torchao if type(module) is module_class else bitsandbytes).remove_quantization_state(module)
        update_load_hook(module)
    if weights and imported_count == len(weights):
        remove_third_party_quantizer(model)


def _find_third_party_weights(model: nn.Module) -> list[tuple[nn.Parameter, list[ParameterRef]]]:
    def is_third_party(weight: nn.Parameter, ref: ParameterRef) -> bool:
        return torchao.is_weight(weight) or (bitsandbytes.is_layer(ref.module) and ref.attribute == "weight")

    has_any = any(map(bitsandbytes.is_layer, model.modules())) or any(map(torchao.is_weight, model.parameters()))
    return find_weights(model, is_third_party) if has_any else []


@torch.inference_mode(False)
@torch.no_grad()
def _import_weight(
    weight: torch.Tensor, ref: ParameterRef, dtype: torch.dtype | None, config: QuantizationConfig
) -> nn.Parameter | None:
    """Returns None if qfx has no format for `weight`."""
    if torchao.is_weight(weight):
        input_axes = (ref.usage and ref.usage.input_axes) or (weight.ndim - 1,)
        axis_order = [*(axis for axis in range(weight.ndim) if axis not in input_axes), *input_axes]
        imported = torchao.import_weight(weight, axis_order, len(input_axes))
        shape, dtype = list(weight.shape), weight.dtype
    else:
        imported = bitsandbytes.import_weight(ref.module)
        axis_order = [1, 0] if bitsandbytes.is_replaced_conv1d(ref.module) else [0, 1]
        shape = [imported[0].shape[axis] for axis in axis_order] if imported else []
        dtype = dtype or bitsandbytes.get_original_dtype(ref.module) or torch.get_default_dtype()
    if imported is None:
        return None
    spec, inner_tensors = imported
    if inner_tensors["scales"].isnan().any():
        raise QfxError(f"{ref.name} has NaN among its scales")
    packed_spec = PackedWeightSpec.create(spec, weight.device, config.kernels, config.activations)
    stride = torch.empty_permuted(shape, axis_order, device="meta").stride()
    packed = packed_spec.layout.pack(spec, inner_tensors)
    tensor = QuantizedTensor.from_inner_tensors(packed, packed_spec, dtype, shape, stride, label=ref.name)
    return nn.Parameter(tensor, requires_grad=False)


def _install_weight(weight: nn.Parameter, ref: ParameterRef) -> None:
    parameters = get_parameter_dict(ref.module)
    if bitsandbytes.is_layer(ref.module):
        bitsandbytes.restore_original_class(ref.module)
        if (bias := parameters.get("bias")) is not None and bias.dtype != weight.dtype:
            parameters["bias"] = nn.Parameter(bias.detach().to(weight.dtype), bias.requires_grad)
    parameters[ref.attribute] = weight


def _infer_activation_dtype(model: nn.Module) -> torch.dtype | None:
    """Returns the dtype of the largest float parameter outside bitsandbytes' layers, which accept any input dtype."""
    modules = [module for module in model.modules() if not bitsandbytes.is_layer(module)]
    parameters = [parameter for module in modules for parameter in module.parameters(recurse=False)]
    floats = [tensor for tensor in parameters if tensor.dtype in KERNEL_DTYPES and not nn.parameter.is_lazy(tensor)]
    return max(floats, key=torch.Tensor.numel).dtype if floats else None
