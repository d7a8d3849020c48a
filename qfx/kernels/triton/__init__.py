"""Triton source generators for GPUs. A function named `emit_*` returns Triton source text."""
