"""The CPU benchmark of single linears: `python -m bench.linear`."""
