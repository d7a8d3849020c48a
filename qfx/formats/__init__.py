"""Quantization formats, weight specs and the reference dequantization. Independent of kernels, graphs and modules."""

from .description import FORMATS, WORD_BITS, Format, SourceExpression
from .spec import COLUMN_ALIGNMENT, ROW_ALIGNMENT, SECOND_LEVEL_SCALES, InnerTensors, WeightSpec

__all__ = [
    "COLUMN_ALIGNMENT", "FORMATS", "ROW_ALIGNMENT", "SECOND_LEVEL_SCALES", "WORD_BITS",
    "Format", "InnerTensors", "SourceExpression", "WeightSpec",
]  # fmt: skip
