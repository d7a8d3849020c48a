"""The `qfx::` custom ops, and the matmul matching that eager dispatch and the FX passes share.

An op receives a weight as its inner tensors (`parts` in the schemas) and the key of its `PackedWeightSpec` (`packing`).
Exported programs store the schemas, so op and argument names must not change.
"""
