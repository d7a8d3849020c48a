"""Code that several benchmarks, or the tests, share."""
