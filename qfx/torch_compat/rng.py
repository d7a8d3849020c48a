"""Two ways to run code without advancing the default generators, which all threads share.

`torch.random.fork_rng` rewinds them, so another thread would draw again the numbers that it drew in the meantime.
"""

import contextlib
import functools
import hashlib
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .dispatch import OpOverload, TorchDispatchMode, disable_dispatch_modes
from .execution_state import push_thread_dispatch_mode

# A random op without a `generator` argument, such as fused attention, draws nothing if one of these is zero.
_DROPOUT_ARGUMENT_NAMES = ("p", "dropout", "dropout_p", "train")


class PrivateRng(TorchDispatchMode):
    """Gives random ops copies of the default generators. Prefer it wherever the code may run under a dispatch mode."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.has_drawn = False
        self._copies: dict[torch.device, torch.Generator] = {}
        self._default_states: dict[torch.device, bytes] = {}  # as of each copy

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def activate(self) -> contextlib.AbstractContextManager[None]:
        """Applies to the ops of this thread."""
        return push_thread_dispatch_mode(self)

    def continue_from_defaults(self) -> None:
        """Makes the next draws equal those that the default generators would now give, even if they are reseeded."""
        with disable_dispatch_modes():
            self._copies = {device: generator.clone_state() for device, generator in _get_default_generators().items()}
        self._default_states.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, OpOverload) or torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        schema = func._schema.arguments
        arguments = {entry.name: entry.default_value for entry in schema}
        arguments |= dict(zip(arguments, args, strict=False)) | kwargs
        tensor_devices = (value.device for value in args if isinstance(value, torch.Tensor))
        device = torch.device(arguments.get("device") or next(tensor_devices, "cpu"))
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        if arguments.get("generator") is not None or device.type == "meta":
            return func(*args, **kwargs)
        if (overload := _find_generator_overload(func)) and device in _get_default_generators():
            self.has_drawn = True
            return overload(*args, **kwargs | {"generator": self._get_copy(device)})
        if not all(arguments.get(name, True) for name in _DROPOUT_ARGUMENT_NAMES):
            return func(*args, **kwargs)
        self.has_drawn = True
        with reseed_temporarily():
            return func(*args, **kwargs)

    def _get_copy(self, device: torch.device) -> torch.Generator:
        """Copies the default generator again if it has changed, so that `torch.manual_seed` keeps its effect."""
        default = _get_default_generators()[device]
        state = _get_state_bytes(default)
        if self._default_states.setdefault(device, state) != state or device not in self._copies:
            self._copies[device], self._default_states[device] = default.clone_state(), state
        return self._copies[device]


@functools.cache
def _find_generator_overload(op: OpOverload) -> OpOverload | None:
    """Returns the overload that takes the arguments of `op` and a `generator`, which may be `op` itself."""

    def get_signature(overload: OpOverload) -> list[tuple[str, str]]:
        return [(entry.name, str(entry.type)) for entry in overload._schema.arguments if entry.name != "generator"]

    for overload in (op, *(getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())):
        has_generator = any(entry.name == "generator" for entry in overload._schema.arguments)
        if has_generator and get_signature(overload) == get_signature(op):
            return overload
    return None


def _get_default_generators() -> dict[torch.device, torch.Generator]:
    cuda_generators = enumerate(torch.cuda.default_generators)  # empty until CUDA is initialized
    generators = {torch.device("cuda", index): generator for index, generator in cuda_generators}
    return {torch.device("cpu"): torch.default_generator, **generators}


def _get_state_bytes(generator: torch.Generator) -> bytes:
    with disable_dispatch_modes():
        return bytes(generator.get_state().tolist())


_reseed_lock, _reseed_counter = threading.Lock(), itertools.count()
_reseed_scopes: set[int] = set()
_original_states: dict[torch.Generator, torch.Tensor] = {}


@contextlib.contextmanager
def reseed_temporarily() -> Iterator[None]:
    """Switches the default generators to a seed that is used only once, and then back, so no draw repeats.

    Other threads also draw from that seed in the meantime. Of overlapping calls, the last to exit switches back.
    """
    with _reseed_lock, disable_dispatch_modes():
        scope = next(_reseed_counter)
        _reseed_scopes.add(scope)
        for generator in _get_default_generators().values():
            if generator not in _original_states:
                digest = hashlib.sha256(f"{generator.initial_seed()} {generator.device} {scope}".encode()).digest()
                seed = int.from_bytes(digest[:7])
                _original_states[generator] = generator.get_state()
                generator.manual_seed(seed)
    try:
        yield
    finally:
        with _reseed_lock, disable_dispatch_modes():
            _reseed_scopes.remove(scope)
            while _original_states and not _reseed_scopes:
                generator, state = _original_states.popitem()
                generator.set_state(state)
