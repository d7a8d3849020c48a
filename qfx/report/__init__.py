"""`explain` and `compare`: each weight's status, kernels and error, and the compiled graphs."""

from .comparison import compare
from .explanation import explain, register_debug_reports
from .records import Graph, Layer
from .views import Comparison, Report

__all__ = ["Comparison", "Graph", "Layer", "Report", "compare", "explain", "register_debug_reports"]
