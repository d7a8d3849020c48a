"""The tensor subclass that replaces a float weight."""

from .quantized import QuantizedTensor

__all__ = ["QuantizedTensor"]
