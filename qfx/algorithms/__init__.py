"""Quantization algorithms: the scale search, GPTQ, and bit allocation across weights."""

from .matrix import check_weight_values, quantize_matrix

__all__ = ["check_weight_values", "quantize_matrix"]
