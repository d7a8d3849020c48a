"""The GPU benchmark: `python -m bench.gpu`."""
