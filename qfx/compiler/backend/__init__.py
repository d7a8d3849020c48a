"""The `torch.compile` backend, and the packed copies on which it runs a float model."""
