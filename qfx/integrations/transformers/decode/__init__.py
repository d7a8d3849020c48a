"""The replayed decode step: `generate()` runs each token after the first as one captured graph.

`session` enters `generate()` through transformers' `get_compiled_call`, if `eligibility` accepts the call. After the
prefill, it copies the cache into `buffers`, and replays a captured `step` for each token. `snapshot` detects changes
to the model, and `binding` keeps the caller's cache consistent. Any other call takes the fallback path, which calls
each compiled block from Python.
"""
