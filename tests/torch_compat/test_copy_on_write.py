"""What qfx assumes of copy-on-write storages."""

import numpy
import pytest
import torch

from qfx.torch_compat.copy_on_write import get_data_address, get_storage_address, is_copy_on_write, mark_copy_on_write


@pytest.mark.parametrize("write", [lambda x: x.add_(1), lambda x: x.data[0].zero_(), torch.Tensor.data_ptr])
def test_a_write_clears_the_flag_and_reads_do_not(write):
    tensor = torch.ones(4)
    address = tensor.data_ptr()
    mark_copy_on_write(tensor)
    assert tensor.sum() == 4 and get_data_address(tensor) == address
    assert get_storage_address(tensor) == get_storage_address(tensor[1:]) != get_storage_address(torch.ones(4))
    assert is_copy_on_write(tensor)
    write(tensor)
    assert not is_copy_on_write(tensor)


def test_external_memory_is_copied_and_then_marked():
    array = numpy.ones(4)
    tensor = torch.from_numpy(array)
    mark_copy_on_write(tensor)
    assert is_copy_on_write(tensor) and get_data_address(tensor) != array.ctypes.data and tensor.sum() == 4
