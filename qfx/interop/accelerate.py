"""Weights that accelerate has offloaded: the module's parameter is on the meta device, and a hook holds its values."""

import collections
import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..torch_compat.modules import get_parameter_dict


@dataclass(frozen=True)
class OffloadedWeight:
    hook: Any  # an `AlignDevicesHook`
    key: str  # in `hook.weights_map`

    @property
    def device(self) -> torch.device:
        """The device that the hook moves the weight to for a forward pass."""
        device = self.hook.execution_device
        return torch.device("cpu" if device is None else device)

    def load(self) -> torch.Tensor:
        return self.hook.weights_map[self.key]

    def store(self, values: torch.Tensor) -> None:
        """Replaces the offloaded values. Those on disk are shadowed, so the user's files are never modified."""
        if not isinstance(self.hook.weights_map, collections.ChainMap):
            self.hook.weights_map = collections.ChainMap({}, self.hook.weights_map)
        _, in_memory, key = self._find_loader()
        if key in in_memory:
            in_memory[key] = values
        else:
            self.hook.weights_map[self.key] = values

    def offload_tensors(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Returns `tensors`, memory-mapped from an unlinked temporary file if this weight is offloaded to disk."""
        loader, in_memory, key = self._find_loader()
        if key in in_memory:
            return tensors
        descriptor, path = tempfile.mkstemp(".qfx", dir=getattr(loader, "save_folder", None))
        os.close(descriptor)
        try:
            torch.save(tensors, path)
            return torch.load(path, mmap=os.name == "posix", weights_only=True)
        finally:
            os.unlink(path)

    def _find_loader(self) -> tuple[Any, Any, str]:
        """Unwraps `PrefixedDataset`s. Returns the innermost mapping, its in-memory tensors and the key in both."""
        weights_map, key = self.hook.weights_map, self.key
        loader: Any = weights_map.maps[-1] if isinstance(weights_map, collections.ChainMap) else weights_map
        while hasattr(loader, "prefix"):
            loader, key = loader.dataset, loader.prefix + key
        return loader, getattr(loader, "state_dict", loader), key


def find_offloaded_weights(model: nn.Module) -> dict[tuple[int, str], OffloadedWeight]:
    """Returns the offloaded parameters of `model`, keyed by `(id(module), attribute)`."""
    return {
        (id(owner), attribute): OffloadedWeight(hook, f"{path}.{attribute}".removeprefix("."))
        for module in model.modules()
        for hook in _get_offloading_hooks(module)
        for path, owner in (module.named_modules() if hook.place_submodules else [("", module)])
        for attribute in get_parameter_dict(owner)
    }


@contextlib.contextmanager
def pause_offloading(model: nn.Module) -> Iterator[None]:
    """Stops the hooks from swapping parameters. They still move inputs between devices."""
    hooks = [hook for module in model.modules() for hook in _get_offloading_hooks(module)]
    try:
        for hook in hooks:
            hook.offload = False
        yield
    finally:
        for hook in hooks:
            hook.offload = True


def has_offloading_hooks(module: nn.Module) -> bool:
    """Returns whether a hook in `module` swaps parameters during a forward pass, which Dynamo cannot trace."""
    return any(map(_get_offloading_hooks, module.modules()))


def is_offloaded(module: nn.Module, outer_modules: Iterable[nn.Module]) -> bool:
    """Returns whether a hook of `module`, or a `place_submodules` hook of one of `outer_modules`, offloads it."""
    roots = (outer for outer in outer_modules if any(hook.place_submodules for hook in _get_offloading_hooks(outer)))
    return bool(_get_offloading_hooks(module)) or any(module in root.modules() for root in roots)


def _get_offloading_hooks(module: nn.Module) -> list[Any]:
    top_hook = module.__dict__.get("_hf_hook")  # a `SequentialHook` holds several
    return [hook for hook in getattr(top_hook, "hooks", [top_hook]) if getattr(hook, "offload", False)]
