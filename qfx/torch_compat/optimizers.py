"""Tracks the live optimizers and DDP wrappers, which keep their own references to a model's parameters.

A parameter has no reference to them, and torch's earliest hook, `register_optimizer_step_pre_hook`, runs after the
forward pass that would replace the parameter. So importing this module wraps `__init__` and `__setstate__` of both.
"""

import functools
import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

_instances: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def get_trained_parameter_ids() -> set[int]:
    parameters: list[torch.Tensor] = []
    for reference in _instances.valuerefs():
        instance = reference()
        parameters += getattr(instance, "_module_parameters", ())
        parameters += (parameter for group in getattr(instance, "param_groups", ()) for parameter in group["params"])
    return set(map(id, parameters))


def _track_instances(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def track_instance(self: Any, /, *args: Any, **kwargs: Any) -> None:
        method(self, *args, **kwargs)
        _instances[id(self)] = self

    return track_instance


def _get_class_tree(base: Any) -> list[Any]:
    return [base, *(descendant for child in base.__subclasses__() for descendant in _get_class_tree(child))]


def _install_instance_tracking() -> None:
    for base in (Optimizer, DistributedDataParallel):
        for name in ("__init__", "__setstate__"):
            setattr(base, name, _track_instances(getattr(base, name)))
    # Only a heap search finds instances that predate this import. It runs once, and only if there may be any:
    # torch marks the `step` of each optimizer class that was instantiated, and DDP needs a process group.
    classes = [cls for cls in _get_class_tree(Optimizer) if getattr(cls.step, "hooked", False)]
    classes += _get_class_tree(DistributedDataParallel) if dist.is_available() and dist.is_initialized() else []
    if classes:
        _instances.update((id(value), value) for value in _find_referrers(classes) if type(value) in classes)


def _find_referrers(classes: list[type]) -> list[Any]:
    """Also searches the objects that `gc.freeze()` has hidden. An instance can be frozen only if its class is."""
    if not gc.get_freeze_count() or any(value is Optimizer for value in gc.get_objects()):
        return gc.get_referrers(*classes)
    gc.collect()  # garbage must not be frozen below
    gc.unfreeze()
    try:
        return gc.get_referrers(*classes)
    finally:
        gc.freeze()


_install_instance_tracking()
