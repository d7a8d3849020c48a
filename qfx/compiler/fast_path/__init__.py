"""Removes the Python overhead of a warm call, if gradients and autocast are off.

Streaming a block's weights evicts the interpreter from the CPU caches, so each Python line around a kernel costs
microseconds. Each module bypasses one layer of `torch.compile`. Milliseconds per `forward()` of SmolLM2-135M (int4,
bfloat16, 2 Zen 3 cores, best of 15), which takes 11.2 with all of them:

    replay    Dynamo's frame evaluation     14.7 without it, and 12.7 without `block_loop`'s shared guards
    direct    AOTAutograd's wrappers        12.2 without it and `native`
    native    Inductor's Python wrapper     11.7 without it

`QFX_FAST_PATH=0` disables all three.
"""

import os

IS_ENABLED = os.environ.get("QFX_FAST_PATH") != "0"
