"""Runs a model on data before it is quantized, for GPTQ and for `bits=`. The entry point is `Calibrator`."""
