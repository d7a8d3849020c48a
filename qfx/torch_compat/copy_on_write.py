"""Copy-on-write storages. Any write through torch clears the flag, as does `data_ptr()`; these functions do not."""

import torch

get_data_address = torch._C._data_address  # type: ignore[attr-defined]
get_storage_address = torch._C._storage_address  # type: ignore[attr-defined]
is_copy_on_write = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def mark_copy_on_write(tensor: torch.Tensor) -> None:
    """Sets the flag. Memory that torch does not own, such as a mapped file, cannot have it and is first copied."""
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        with torch.inference_mode(tensor.is_inference()):
            tensor.data = tensor.detach().clone()
        torch._lazy_clone(tensor.detach())
