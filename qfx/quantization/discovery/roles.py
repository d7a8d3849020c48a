"""Infers the role of each parameter from module types: linear, embedding, output head, router or adapter."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import nn

from ...interop.transformers import get_expert_input_axis, get_output_head, is_conv1d
from ...tensor.decompositions import is_linear_convolution
from ...torch_compat.modules import ConvolutionBase, get_parameter_dict, get_submodule_dict
from ..reasons import Reason
from .usage import WeightUsage

_LINEAR, _VOCABULARY = WeightUsage((1,)), WeightUsage((1,), is_embedding_or_head=True)
_ATTENTION_WEIGHT_NAMES = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
_HEAD_NAMES = ("lm_head", "embed_out")
_MIN_HIDDEN_SIZE = 256  # a square matrix of this size is no router: only toy models have hidden_size == expert count


@dataclass(frozen=True)
class ParameterRef:
    """A module attribute that holds a parameter. A tied parameter has several."""

    name: str
    module: nn.Module
    attribute: str
    usage: WeightUsage | None = None  # None if the module's type does not show it
    skip_reason: Reason | None = None  # why the parameter stays float unless `overrides` names it


def iterate_weights(model: nn.Module) -> Iterator[tuple[nn.Parameter, ParameterRef]]:
    """Yields every parameter with two or more dimensions, once for each of its names."""
    skip_reasons = _find_routers_and_adapters(model)
    head_ids = _find_output_heads(model, skip_reasons)
    for path, module in model.named_modules(remove_duplicate=False):
        for attribute, weight in _get_own_weights(module, include_lazy=True).items():
            name = remove_compile_prefix(f"{path}.{attribute}".removeprefix("."))
            is_head = id(module) in head_ids and attribute == "weight"
            usage = _VOCABULARY if is_head else _infer_usage(module, attribute, weight)
            yield weight, ParameterRef(name, module, attribute, usage, skip_reasons.get(id(weight)))


def find_weights(
    model: nn.Module, predicate: Callable[[nn.Parameter, ParameterRef], bool] | None = None
) -> list[tuple[nn.Parameter, list[ParameterRef]]]:
    """Returns each distinct weight with its references, or only with those that satisfy `predicate`."""
    weights: dict[int, tuple[nn.Parameter, list[ParameterRef]]] = {}
    for weight, ref in iterate_weights(model):
        if predicate is None or predicate(weight, ref):
            weights.setdefault(id(weight), (weight, []))[1].append(ref)
    return list(weights.values())


def remove_compile_prefix(name: str) -> str:
    return name.replace("_orig_mod.", "")


def _get_own_weights(module: nn.Module, include_lazy: bool = False) -> dict[str, nn.Parameter]:
    return {
        attribute: parameter
        for attribute, parameter in get_parameter_dict(module).items()
        if parameter is not None and (include_lazy if nn.parameter.is_lazy(parameter) else parameter.ndim >= 2)
    }


def _infer_usage(module: nn.Module, attribute: str, weight: nn.Parameter) -> WeightUsage | None:
    if nn.parameter.is_lazy(weight):
        return WeightUsage(reason=Reason.LAZY)
    if isinstance(module, nn.MultiheadAttention) and attribute in _ATTENTION_WEIGHT_NAMES:
        return _LINEAR
    if isinstance(module, nn.RNNBase):
        return WeightUsage(reason=Reason.RECURRENT)
    if weight.ndim == 3 and (axis := get_expert_input_axis(module)):
        return WeightUsage((axis,))
    if attribute != "weight":
        return None
    if isinstance(module, ConvolutionBase):
        if is_linear_convolution(module.kernel_size, module.stride, module.dilation, module.transposed, module.groups):
            return WeightUsage(tuple(range(1, weight.ndim)))
        return WeightUsage(reason=Reason.CONVOLUTION)
    if weight.ndim != 2:
        return None
    if isinstance(module, nn.Embedding):
        return _VOCABULARY if module.max_norm is None else WeightUsage(reason=Reason.MAX_NORM)
    return _LINEAR if isinstance(module, nn.Linear) else WeightUsage((0,)) if is_conv1d(module) else None


def _find_output_heads(model: nn.Module, skip_reasons: dict[int, Reason]) -> set[int]:
    """Returns the ids of the linears that are named as heads, and of the last one if it outputs the vocabulary."""
    heads, last_linear, vocabulary_size = [], None, 0
    for module in model.modules():
        heads += [get_output_head(module), *map(get_submodule_dict(module).get, _HEAD_NAMES)]
        if isinstance(module, nn.Linear) and id(get_parameter_dict(module).get("weight")) not in skip_reasons:
            last_linear = module
        if isinstance(module, nn.Embedding):  # the largest, because position embeddings have this type too
            vocabulary_size = max(vocabulary_size, module.num_embeddings)
    if last_linear is not None and vocabulary_size and last_linear.out_features == vocabulary_size:
        heads.append(last_linear)
    return {id(head) for head in heads if isinstance(head, nn.Linear)}


def _find_routers_and_adapters(model: nn.Module) -> dict[int, Reason]:
    """Returns their skip reasons by parameter id. A router is a matrix beside E experts that has E outputs."""
    reasons: dict[int, Reason] = {}
    for parent in model.modules():
        if expert_counts := _find_expert_counts(parent):
            candidates = _iterate_router_candidates(parent)
            reasons |= {id(weight): Reason.ROUTER for weight, n in candidates if n in expert_counts}
        for name in getattr(parent, "adapter_layer_names", ()):  # set by PEFT
            if adapters := get_submodule_dict(parent).get(name):
                reasons |= {id(weight): Reason.ADAPTER for weight in adapters.parameters()}
        weights = _get_own_weights(parent, include_lazy=True)
        reasons |= {id(weight): Reason.ADAPTER for name, weight in weights.items() if name.startswith("lora_")}
    return reasons


def _find_expert_counts(parent: nn.Module) -> set[int]:
    """Returns the length of each list of experts, and dimension 0 of each 3-D weight, in `parent` or its children."""
    counts = set()
    for name, module in (("", parent), *parent.named_children()):
        if "experts" in name and isinstance(module, nn.ParameterList):
            counts.add(len(module))
        elif "experts" in name and isinstance(module, nn.ModuleList | nn.ModuleDict):
            counts |= {len(module), sum(any(True for _ in child.parameters()) for child in module.children())}
        elif name == "experts" and isinstance(count := getattr(module, "num_experts", None), int):
            counts.add(count)
        if not isinstance(module, ConvolutionBase):
            weights = _get_own_weights(module).values()
            counts |= {len(weight) for weight in weights if weight.ndim == 3 and min(weight.shape) > 1}
    return counts


def _iterate_router_candidates(parent: nn.Module) -> Iterator[tuple[nn.Parameter, int]]:
    """Yields each matrix of `parent`, or that is the only weight of one of its children, with its output count."""
    owners = [parent]
    for child in parent.children():
        weight_owners = [module for module in child.modules() for _ in _get_own_weights(module)]
        owners += weight_owners if len(weight_owners) == 1 else []
    for owner in owners:
        for attribute, weight in _get_own_weights(owner).items():
            is_large_square = weight.shape[0] == weight.shape[1] >= _MIN_HIDDEN_SIZE
            if weight.ndim == 2 and not ("bias" in attribute or isinstance(owner, nn.Embedding) or is_large_square):
                yield weight, len(weight) if isinstance(owner, nn.Linear) else min(weight.shape)
