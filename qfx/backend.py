"""The entry point of `torch.compile(model, backend="qfx")`."""

from .compiler.backend.entry_point import backend, register_backend

__all__ = ["backend", "register_backend"]
