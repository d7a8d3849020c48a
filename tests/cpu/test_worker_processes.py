"""A quantized model can be passed to a worker process, which shares its weights as it would a float model's."""

import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.multiprocessing
from torch import nn

import qfx
from tests.helpers import Block, assert_near, create_reference, get_tolerance

TIMEOUT_SECONDS = 180


def run_worker(models, x, outputs):
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for model, output in zip(models, outputs, strict=True):
            output.copy_(model(x))


@pytest.mark.parametrize("start_method", ["spawn", "forkserver"])
def test_a_model_is_an_argument_of_a_new_process(start_method):
    models = [qfx.quantize(Block(), "int4"), qfx.quantize_compile(Block(), "int4")]
    x, outputs = torch.randn(3, 64), torch.zeros(2, 3, 64).share_memory_()
    context = torch.multiprocessing.get_context(start_method)
    process = context.Process(target=run_worker, args=(models, x, outputs), daemon=True)
    process.start()
    process.join(TIMEOUT_SECONDS)
    assert process.exitcode == 0
    for model, output in zip(models, outputs, strict=True):
        assert_near(output, create_reference(model)(x), get_tolerance("int4"))


def test_a_sent_model_keeps_its_ties_and_shares_its_memory():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model[1].weight = model[0].weight
    qfx.quantize(model)
    received = pickle.loads(ForkingPickler.dumps(model))
    assert received[1].weight is received[0].weight and isinstance(received[0].weight, nn.Parameter)
    assert received[0].weight.codes.data_ptr() == model[0].weight.codes.data_ptr()
    assert torch.equal(received[0].weight.dequantize(), model[0].weight.dequantize())
