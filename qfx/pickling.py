"""The one module that qfx's pickles name, and the migration of pickles that name other modules.

pickle stores a class or function as its `__module__` and `__qualname__`. Each definition that a saved weight or model
refers to is marked with `utils.pickle_by_stable_name`, which makes this module its `__module__`. To move one, update
`_DEFINITIONS`. Its name is part of the file format.
"""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

import torch

from .tensor.quantized import restore_weight

_METHOD_NAMES = (
    "save_pretrained",
    "save_torch_weights",
    "get_compiled_call",
    "_merge_criteria_processor_list",
    "_valid_auto_compile_criteria",
    "_validate_generation_mode",
)
# Name -> the module that defines it. Several import Dynamo, transformers or torchao, so each is imported on use.
_DEFINITIONS = {
    "restore_weight": "tensor.quantized",
    "keep_weights_quantized": "quantization.convert",
    "load_deferred_weights": "quantization.discovery.deferred",
    "record_float_weights": "tensor.state_dict",
    "run_block_loop": "compiler.fast_path.block_loop",
    "BlockCompiler": "compiler.block_compiler",
    "CompiledForward": "compiler.in_place",
    "DiscoveryForward": "compiler.in_place",
    "TorchAoConfig": "integrations.torchao",
    "LoadOptions": "integrations.transformers.config",
    "QfxConfig": "integrations.transformers.config",
    "QfxQuantizer": "integrations.transformers.quantizer",
    **dict.fromkeys(("reduce_module", "create_empty_module", "replicate_module"), "torch_compat.copying"),
    **dict.fromkeys(_METHOD_NAMES, "integrations.transformers.methods"),
}
# Module -> stored name -> name in `_DEFINITIONS`, for format version 1.
_STORED_NAMES = {
    "qfx.tensor.quantized": {"restore": "restore_weight"},
    "qfx.model.loading": {"keep_quantized": "keep_weights_quantized"},
    "qfx.model.waiting": {"keep_saved_codes": "load_deferred_weights"},
    "qfx.runtime.compiler": {"Compiler": "BlockCompiler"},
    "qfx.runtime.in_place": {"CompiledForward": "CompiledForward", "WatchedForward": "DiscoveryForward"},
    "qfx.pretrained.config": {"QfxConfig": "QfxConfig", "Request": "LoadOptions"},
    "qfx.pretrained.methods": {name: name for name in _METHOD_NAMES},
    "qfx.pretrained.quantizer": {"QfxQuantizer": "QfxQuantizer"},
    "qfx.torchao_config": {"TorchAoConfig": "TorchAoConfig"},
}


def __getattr__(name: str) -> Any:
    if name not in _DEFINITIONS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_DEFINITIONS[name]}", __package__), name)


def _resolve_stored_name(module_name: str, stored_name: str) -> Any:
    if stored_name not in _STORED_NAMES[module_name]:
        raise AttributeError(f"module {module_name!r} has no attribute {stored_name!r}")
    return __getattr__(_STORED_NAMES[module_name][stored_name])


def register_pickled_names() -> None:
    """Makes the names in older pickles resolve, and lets `torch.load(weights_only=True)` restore weights."""
    for module_name in _STORED_NAMES:
        # An unpickler imports the parent package first, and each import checks `sys.modules` after importing `qfx`.
        for name in (module_name.rpartition(".")[0], module_name):
            module = sys.modules.setdefault(name, ModuleType(name))
        vars(module)["__getattr__"] = functools.partial(_resolve_stored_name, module_name)
    torch.serialization.add_safe_globals([restore_weight, (restore_weight, "qfx.tensor.quantized.restore")])
