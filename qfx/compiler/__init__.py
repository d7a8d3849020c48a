"""qfx inside `torch.compile`.

`in_place` gives each block of a model a compiled `forward`, which enters Dynamo through `block_compiler`. Dynamo
hands each graph to `backend`, and `inductor` compiles it. `fast_path` removes the Python overhead of a warm call, and
`capture` records a whole decode step.
"""
