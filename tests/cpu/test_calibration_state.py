"""Calibration restores the state that a `forward` sets, and isolates that state between interleaved batches."""

import copy
import threading

import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import qfx
from qfx.interop.language_models import split_batch
from qfx.quantization.calibration import hessians, scheduler
from tests.helpers import ParameterWrapper, assert_unchanged, snapshot_parameters

pytestmark = pytest.mark.filterwarnings("error::qfx.QfxWarning")

IDS = torch.randint(4, 300, (4, 12), generator=torch.Generator().manual_seed(0))


class TwoLayers(nn.Module):
    """Batches suspend before the second layer."""

    def __init__(self, function):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(nn.Sequential(nn.Linear(64, 64)) for _ in range(2))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return self.function(self, x)


@pytest.fixture(autouse=True)
def one_block_at_a_time(monkeypatch):
    monkeypatch.setattr(hessians, "_MAX_CPU_HESSIAN_BYTES", 1)


def calibrate(model, *batches):
    return qfx.quantize(model, "int4", calibration=batches or [torch.randn(3, 64), torch.randn(5, 64)])


def create_language_model(model_type, **options):
    sizes = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3}
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **sizes, **options)
    )


def test_module_attributes_are_isolated_per_batch_and_restored():
    def forward(self, x):
        self.hidden, self.cached = self.layers[0](x), self.layers[0][0].weight.t()
        return self.layers[1](x) + self.hidden

    assert not {"hidden", "cached"} & vars(calibrate(TwoLayers(forward))).keys()


def test_global_flags_are_isolated_per_batch_and_restored():
    observed = []

    def forward(self, x):
        observed.append(torch.backends.cuda.flash_sdp_enabled())
        with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
            y = self.layers[1](self.layers[0](x))
            observed.append(torch.backends.cuda.flash_sdp_enabled())
        return y

    calibrate(TwoLayers(forward))
    assert observed == [True, True, False, False]
    assert torch.backends.cuda.flash_sdp_enabled() and torch.backends.cudnn.enabled


def test_a_lock_raises_and_does_not_hang(monkeypatch):
    def forward(self, x, lock=threading.Lock()):  # noqa: B008
        with lock:
            return self.layers[1](self.layers[0](x))

    monkeypatch.setattr(scheduler, "_DEADLOCK_TIMEOUT_SECONDS", 0.5)
    model = TwoLayers(forward)
    before = snapshot_parameters(model)
    with pytest.raises(qfx.QfxError, match="lock"):
        calibrate(model)
    assert_unchanged(model, before)


def test_buffers_are_restored_after_an_error():
    model = TwoLayers(lambda self, x: self.layers[0](x + self.calls.add_(1))).eval()
    with pytest.raises(qfx.QfxError, match="batch 1"):
        calibrate(model, torch.randn(3, 64), torch.randn(3, 63))
    assert model.calls == 0


def test_batch_threads_inherit_the_default_device_and_keep_the_compiler_stance():
    observed, x = [], torch.randn(3, 64)

    def forward(self, x):
        observed.append((torch.empty(0).device.type, torch._dynamo.eval_frame._stance.stance))
        return self.layers[1](self.layers[0](x))

    model = TwoLayers(forward)
    with torch.device("meta"):
        calibrate(model, x)
    assert observed == [("meta", "default")]


@pytest.mark.parametrize("skip", [None, "attention.output"])
def test_a_model_that_rescales_its_own_weights(skip):
    model = create_language_model("rwkv", attention_hidden_size=64, rescale_every=1)
    before, expected = (
        snapshot_parameters(model),
        qfx.quantize(copy.deepcopy(model), "int4", skip=skip, calibration=None),
    )
    with pytest.raises(qfx.QfxError, match="writes to its own"):
        qfx.quantize(model, "int4", skip=skip, calibration=[IDS])
    assert_unchanged(model, before)
    with pytest.warns(qfx.QfxWarning, match="writes to its own"):
        qfx.quantize(model, "int4", skip=skip)
    assert torch.equal(model.eval()(IDS).logits, expected.eval()(IDS).logits)


@pytest.mark.parametrize(
    ("calibration", "message"),
    [({"input_ids": IDS, "attention_mask": IDS * 0}, "no calibration input"), ((IDS, IDS * 0 + 1), "in a list")],
)
def test_a_fully_masked_batch_and_a_bare_argument_tuple_raise(calibration, message):
    with pytest.raises(qfx.QfxError, match=message):
        qfx.quantize(create_language_model("llama", num_attention_heads=2), "int4", calibration=calibration)


def test_a_budget_warns_about_deferred_weights():
    model = nn.Sequential(nn.Linear(256, 256), ParameterWrapper(lambda w, x: x @ w, 256, 256))
    with pytest.warns(qfx.QfxWarning, match=r"leaves out .* 1\.weight"):
        qfx.quantize_compile(model, bits=8.1, double_quant=True, calibration=None)


def test_a_long_sequence_is_truncated_after_skipping_its_padding():
    ids = torch.arange(10)[None]
    (micro_batch,) = split_batch((), {"input_ids": ids, "attention_mask": ids > 4}, 3)
    assert micro_batch["input_ids"].tolist() == [[5, 6, 7]]
