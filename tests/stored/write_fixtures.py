"""Writes the fixtures of a new format version: `python -m tests.stored.write_fixtures tests/data/stored-vN`."""

import pathlib
import sys

import torch
import transformers

import qfx
from tests.stored.models import BareWeightModel, create_mlp

ARGUMENTS = {"format": "int4", "activations": "exact", "calibration": None}


@torch.no_grad()
def write_fixtures(directory):
    torch.manual_seed(0)
    directory.mkdir()
    x, ids = torch.randn(3, 64), torch.randint(64, (1, 5))

    mlp = qfx.quantize(create_mlp(), skip=["1.0"], **ARGUMENTS)
    qfx.save(mlp, directory / "mlp")
    torch.save(mlp.state_dict(), directory / "mlp_state_dict.pt")
    torch.export.save(torch.export.export(mlp, (x,)), directory / "mlp.pt2")
    torch.save(qfx.quantize_compile(mlp, **ARGUMENTS), directory / "mlp_compiled.pt")

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))
    qfx.quantize(llama, **ARGUMENTS).save_pretrained(directory / "llama")
    llama = qfx.from_pretrained(directory / "llama", activations="exact")
    torch.save(llama, directory / "llama_compiled.pt")
    torch.save({"x": x, "ids": ids, "mlp": mlp(x), "llama": llama(ids).logits}, directory / "expected.pt")

    deferred = qfx.quantize_compile(BareWeightModel(), **ARGUMENTS)
    torch.save(deferred, directory / "deferred_compiled.pt")
    torch.save({"x": x, "output": deferred(x)}, directory / "deferred_expected.pt")


if __name__ == "__main__":
    write_fixtures(pathlib.Path(sys.argv[1]))
