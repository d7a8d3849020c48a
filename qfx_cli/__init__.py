"""The `qfx` command.

This package is outside `qfx` because `import qfx` imports torch, which takes seconds. `main`, `parser` and `terminal`
import neither at module level, so `--help` and argument errors return at once.
"""
