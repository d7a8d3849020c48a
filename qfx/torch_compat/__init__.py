"""The private torch names that qfx uses, and its patches of torch. Each has a contract test in tests/torch_compat."""
