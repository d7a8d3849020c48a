"""Plans which weights of a model are quantized and in which format, calibrates them, and replaces them in place."""

from .config import QuantizationConfig
from .convert import dequantize_weights
from .pipeline import quantize_weights
from .plan import WeightPlan, create_plans

__all__ = ["QuantizationConfig", "WeightPlan", "create_plans", "dequantize_weights", "quantize_weights"]
