"""Benchmarks and their speed and accuracy targets. Every module or package here but `common` is a command."""
