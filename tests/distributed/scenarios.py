"""The scenarios that each of two ranks runs under `torchrun`. Each one that passes writes a marker file."""

import contextlib
import copy
import pathlib
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import qfx
from bench.common.architectures import ARCHITECTURES
from qfx.interop import distributed
from tests.helpers import ParameterWrapper, assert_all_fused, assert_near, create_reference

EXACT_TOLERANCE = 1e-5


class ResidualBlock(nn.Module):
    """Has quantizable linears, and a norm that stays float and gets gradients."""

    def __init__(self, width, hidden):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(width, hidden), nn.Linear(hidden, width), nn.LayerNorm(width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def create_quantized_blocks(entry_point=qfx.quantize, format="int4", width=256, hidden=512):
    model = nn.Sequential(ResidualBlock(width, hidden), ResidualBlock(width, hidden))
    return entry_point(model, format, double_quant=format == "nf4", activations="exact")


def count_packed_bytes(model):
    weights = (getattr(weight, "_local_tensor", weight) for weight in model.parameters())
    return sum(weight.nbytes for weight in weights if isinstance(weight, qfx.QuantizedTensor))


def check_synced_generation(directory):
    original, _ = ARCHITECTURES["phi3"].build()
    original.save_pretrained(directory)  # only rank 0 writes
    dist.barrier()
    ids = torch.arange(5, 10)[None] + dist.get_rank()
    # Rank 0 finishes first, and must keep running forward passes until rank 1 finishes.
    options = {"max_new_tokens": 3 + 2 * dist.get_rank(), "do_sample": False, "eos_token_id": None}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    expected = qfx.quantize(copy.deepcopy(original), "int4", activations="exact").generate(ids, **options)
    for model in (original, type(original).from_pretrained(directory, device_map={"": "cpu"})):
        output = qfx.quantize_compile(model, "int4", activations="exact").generate(ids, synced_gpus=True, **options)
        assert torch.equal(output.sequences, expected.sequences)
        assert_near(torch.stack(output.logits), torch.stack(expected.logits), EXACT_TOLERANCE)
        assert_all_fused(qfx.explain(model, ids))


def assert_mean_gradients(model, wrapped, reference):
    batches = torch.randn(2, 3, 256)
    with torch.enable_grad():
        wrapped(batches[dist.get_rank()]).square().mean().backward()
        reference(batches).square().mean().backward()
    for actual, expected in zip(model, reference, strict=True):
        gradient = actual.norm.weight.grad
        assert_near(
            gradient.full_tensor() if isinstance(gradient, DTensor) else gradient, expected.norm.weight.grad, 1e-4
        )


def check_ddp_broadcasts_codes_and_averages_gradients(directory):
    for entry_point in (qfx.quantize, qfx.quantize_compile):
        candidates = [create_quantized_blocks(entry_point) for _ in range(2)]
        model, reference = candidates[dist.get_rank()], create_reference(candidates[0])
        wrapped = nn.parallel.DistributedDataParallel(model)
        assert all(map(torch.equal, model.parameters(), reference.parameters()))
        assert_mean_gradients(model, wrapped, reference)
        assert_all_fused(qfx.explain(model, torch.randn(3, 256)))


def check_weights_wrapped_before_the_first_call_stay_float(directory):
    def create_model():
        return qfx.quantize_compile(nn.Sequential(*(ParameterWrapper(lambda w, x: x @ w, 64, 64) for _ in range(2))))

    x, wrapped = torch.randn(2, 3, 64)[dist.get_rank()], nn.parallel.DistributedDataParallel(create_model())
    for _ in range(2):
        with torch.enable_grad():
            wrapped(x).sum().backward()
        gradients = [torch.empty(64, 64) for _ in range(2)]
        dist.all_gather(gradients, wrapped.module[0].weight.grad)
        assert torch.equal(*gradients)
    model = create_model()
    expected = x @ model[0].weight @ model[1].weight
    for module in (*model, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    for _ in range(2):
        assert_near(model(x), expected, EXACT_TOLERANCE)
    assert all("sharded" in layer.reason for layer in qfx.explain(model, x).layers)


def apply_tensor_parallel(model):
    plan = {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()}
    return parallelize_module(model, init_device_mesh("cpu", (2,)), plan)


def check_tensor_parallel_halves_the_bytes(directory):
    for entry_point, format in ((qfx.quantize, "int8"), (qfx.quantize, "int4"), (qfx.quantize_compile, "int4")):
        model, x = create_quantized_blocks(entry_point, format), torch.randn(2, 3, 256)
        expected, unsharded_bytes = create_reference(model)(x), count_packed_bytes(model)
        assert_near(apply_tensor_parallel(model)(x), expected, EXACT_TOLERANCE)
        assert 0.5 <= count_packed_bytes(model) / unsharded_bytes <= 0.505
        assert_all_fused(qfx.explain(model, x))
        assert_near(qfx.dequantize(model)(x), expected, EXACT_TOLERANCE)


def check_tensor_parallel_splits_a_group(directory):
    for format in ("int4", "nf4", "mxfp4", "fp8"):
        model, x = create_quantized_blocks(format=format, width=100, hidden=200), torch.randn(3, 100)
        reference = create_reference(model)
        assert_near(apply_tensor_parallel(model)(x), reference(x), EXACT_TOLERANCE)
        assert torch.equal(model[0].down.weight.full_tensor(), reference[0].down.weight)
        assert_all_fused(qfx.explain(model, x))


def check_fsdp_shards_packed_weights_and_trains(directory):
    cases = [(qfx.quantize, "int4", 512), (qfx.quantize, "int4", 333), (qfx.quantize_compile, "int4", 512)]
    for entry_point, format, hidden in (*cases, (qfx.quantize, "nf4", 333), (qfx.quantize, "mxfp4", 512)):
        model, mesh = create_quantized_blocks(entry_point, format, hidden=hidden), init_device_mesh("cpu", (2,))
        reference, unsharded_bytes, x = create_reference(model), count_packed_bytes(model), torch.randn(3, 256)
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        assert count_packed_bytes(model) / unsharded_bytes < 0.53
        for _ in range(2):
            assert_near(model(x), reference(x), EXACT_TOLERANCE)
        assert_mean_gradients(model, model, reference)
        assert_all_fused(qfx.explain(model, x))


def assert_same_on_both_ranks(model):
    values = torch.cat([weight.flatten() for weight in create_reference(model).parameters()])
    gathered = [torch.empty_like(values) for _ in range(2)]
    dist.all_gather(gathered, values)
    assert torch.equal(*gathered)


def check_ranks_share_rank_zero_calibration(directory):
    original, batches = ResidualBlock(64, 128), torch.randn(2, 50, 64)
    with (
        mock.patch.object(distributed, "_CHUNK_BYTES", 1000),
        mock.patch.object(distributed, "JOIN_TIMEOUT_SECONDS", 60),
    ):
        for options in ({}, {}, {"bits": 7}):
            model = qfx.quantize(copy.deepcopy(original), "int4", calibration=[batches[dist.get_rank()]], **options)
            assert_same_on_both_ranks(model)
        assert_same_on_both_ranks(qfx.quantize(ARCHITECTURES["llama"].build()[0], "int4"))


def check_absent_or_failing_rank_blocks_no_other(directory):
    models, x = [ResidualBlock(64, 128) for _ in range(4)], torch.randn(2, 50, 64)[dist.get_rank()]
    with mock.patch.object(distributed, "JOIN_TIMEOUT_SECONDS", 0.2):
        for rank in range(2):
            if dist.get_rank() == rank:
                assert count_packed_bytes(qfx.quantize(models[rank], "int4", calibration=[x]))
            dist.barrier()
    with mock.patch.object(distributed, "JOIN_TIMEOUT_SECONDS", 60):
        for rank, model in enumerate(models[2:]):
            should_fail = dist.get_rank() == rank
            with pytest.raises(qfx.QfxError, match="failed on") if should_fail else contextlib.nullcontext():
                qfx.quantize(model, "int4", calibration=[x[:, :5] if should_fail else x])
            assert bool(count_packed_bytes(model)) != should_fail
            dist.barrier()


def check_late_rank_with_other_codes_warns(directory):
    for order in ((0, 1), (1, 0)):
        model, x = ResidualBlock(64, 128), torch.randn(2, 50, 64)[dist.get_rank()]
        with mock.patch.object(distributed, "JOIN_TIMEOUT_SECONDS", 0):
            for index, rank in enumerate(order):
                if dist.get_rank() == rank:
                    with pytest.warns(qfx.QfxWarning, match="could not share") if index else contextlib.nullcontext():
                        qfx.quantize(model, "int4", calibration=[x])
                dist.barrier()


def check_late_rank_with_other_formats_raises(directory):
    with mock.patch.object(distributed, "JOIN_TIMEOUT_SECONDS", 0):
        for rank, formats in enumerate((["int4", "int8"], ["int8", "int4"])):
            if dist.get_rank() == rank:
                with pytest.raises(qfx.QfxError, match="other formats") if rank else contextlib.nullcontext():
                    distributed.run_with_rank_zero_result(lambda: ["late"], formats.copy, list)
            dist.barrier()


SCENARIOS = [
    check_ranks_share_rank_zero_calibration,
    check_absent_or_failing_rank_blocks_no_other,
    check_late_rank_with_other_codes_warns,
    check_late_rank_with_other_formats_raises,
    check_synced_generation,
    check_ddp_broadcasts_codes_and_averages_gradients,
    check_weights_wrapped_before_the_first_call_stay_float,
    check_tensor_parallel_halves_the_bytes,
    check_tensor_parallel_splits_a_group,
    check_fsdp_shards_packed_weights_and_trains,
]

if __name__ == "__main__":
    dist.init_process_group("gloo")
    directory = pathlib.Path(sys.argv[1])
    for scenario in SCENARIOS:
        torch.manual_seed(0)
        with torch.no_grad():
            scenario(directory)
        (directory / f"{scenario.__name__}-{dist.get_rank()}").touch()
    dist.destroy_process_group()
