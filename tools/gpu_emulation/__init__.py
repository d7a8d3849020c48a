"""Runs and compiles qfx's Triton path on a machine with no GPU. All but `launches` needs a CUDA build of torch.

- `emission`: makes Inductor generate its source for a GPU, from fake CUDA tensors.
- `program`: runs that source in Triton's interpreter, or the model itself if there is a GPU.
- `machine_code`: compiles that source for real GPUs.
- `launches`: lists the kernels that generated source calls.
"""
