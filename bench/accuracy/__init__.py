"""The accuracy benchmark: `python -m bench.accuracy`."""
