"""Saving and loading of checkpoints: qfx's own, float ones, and those of other quantization libraries.

A weight reaches a model through `files` (tensors by key), `reader` (weights by name, decoded by `manifest` or
`importers`), `key_mapping` (checkpoint names to model names) and `loader` (device, dtype and kernel layout).
"""
