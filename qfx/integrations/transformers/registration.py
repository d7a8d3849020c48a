"""Registers qfx's quantizer with transformers in either import order, without importing it, which takes seconds."""

import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_REGISTRY_MODULE = "transformers.quantizers.auto"


def register_with_transformers() -> None:
    if sys.modules.get(_REGISTRY_MODULE):
        _import_quantizer()
    else:
        sys.meta_path.insert(0, _PostImportHook())


def _import_quantizer() -> None:
    # The rest of qfx must work with a transformers that is too old for the quantizer.
    if importlib.util.find_spec("transformers.core_model_loading"):
        from . import quantizer  # noqa: F401  (registers itself, even if its own import triggered this hook)


class _PostImportHook(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Delegates to the regular finder and loader of `_REGISTRY_MODULE`, and then imports the quantizer."""

    def __init__(self, loader: Any = None) -> None:
        self.loader = loader

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _REGISTRY_MODULE:
            return None
        finders = (finder for finder in sys.meta_path if not isinstance(finder, _PostImportHook))
        specs = (finder.find_spec(name, path, target) for finder in finders if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader = _PostImportHook(spec.loader)
        return spec

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        _import_quantizer()
