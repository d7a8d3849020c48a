"""FX passes over the joint ATen graph, which run before Inductor's own. A rule rewrites one node, or does nothing."""

from torch import fx

from .activations import quantize_activations
from .attention import replace_attention
from .decode_attention import fuse_decode_attention, replace_masked_sdpa
from .dequantize_fusion import fuse_embedding, fuse_index, fuse_matmul, inline_embedding, inline_input_transform
from .horizontal_fusion import merge_linears
from .normalization import fuse_rms_norm
from .rewriting import apply_rules
from .weights import get_dequantized_inputs, recompute_in_backward

__all__ = ["fuse_quantized_ops", "get_dequantized_inputs", "prepare_for_lowering", "replace_masked_sdpa"]


def fuse_quantized_ops(graph: fx.Graph) -> None:
    """Fuses each `qfx::dequantize` into its consumer where possible, then fuses the resulting ops further."""
    apply_rules(graph, (fuse_matmul, fuse_embedding, fuse_index))
    merge_linears(graph)
    apply_rules(graph, (fuse_rms_norm, fuse_decode_attention))


def prepare_for_lowering(graph: fx.Graph) -> None:
    """Selects the attention and W8A8 ops, and decomposes into ATen ops whatever needs no qfx kernel."""
    replace_attention(graph)
    apply_rules(graph, (inline_input_transform, inline_embedding))
    quantize_activations(graph)
    recompute_in_backward(graph)
