"""Registers qfx's formats with `torchao.quantization.quantize_`. Importing this module imports torchao."""

from dataclasses import asdict, dataclass

from torch import nn
from torchao.core.config import AOBaseConfig
from torchao.quantization.transform_module import register_quantize_module_handler

from ..errors import QfxError
from ..quantization import QuantizationConfig, create_plans
from ..quantization.config import DEFAULT_FORMAT
from ..quantization.convert import convert_weights, validate_plan
from ..quantization.discovery.usage import WeightUsage
from ..torch_compat.modules import get_parameter_dict
from ..utils import pickle_by_stable_name


@pickle_by_stable_name
@dataclass
class TorchAoConfig(AOBaseConfig):
    """Makes torchao's `quantize_` use a qfx format. torchao selects the weights, and they get the data-free fit.

    Args:
        format: as in `qfx.quantize`, but it also applies to embeddings and heads. Default: `"int8"`.
        group_size: the number of weights per scale. Default: `None`, the format's own default.
        double_quant: whether to store scales in 8 bits. Default: `False`.
        kernels: as in `qfx.quantize`. Default: `"auto"`.
        activations: as in `qfx.quantize`. Default: `"auto"`.

    Example:
        >>> torchao.quantization.quantize_(model, qfx.TorchAoConfig("int4", group_size=128))
    """

    format: str = DEFAULT_FORMAT
    group_size: int | None = None
    double_quant: bool = False
    kernels: str = "auto"
    activations: str = "auto"

    def __post_init__(self) -> None:
        QuantizationConfig.create(**asdict(self))


@register_quantize_module_handler(TorchAoConfig)
def _quantize_parameter(module: nn.Module, config: TorchAoConfig, *, parameter_name: str = "weight") -> nn.Module:
    weight = get_parameter_dict(module).get(parameter_name)
    if weight is None or weight.ndim < 2:
        raise QfxError(f"quantize_ chose a {type(module).__name__}, which has no matrix named {parameter_name}")
    # The override makes the format apply to an embedding too.
    qfx_config = QuantizationConfig.create(**asdict(config), overrides={parameter_name: {}})
    (plan,) = (plan for plan in create_plans(module, qfx_config) if plan.weight is weight)
    plan = plan.with_usage(WeightUsage((weight.ndim - 1,)))  # torchao's convention, if the module's type shows no usage
    if not plan.spec and not hasattr(weight, "packing"):
        raise QfxError(f"quantize_ chose a {type(module).__name__}'s {parameter_name}, but {plan.message}")
    convert_weights([validate_plan(plan, qfx_config, {})], {})
    return module
