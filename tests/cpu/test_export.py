"""`torch.export` and AOTInductor."""

import pytest
import torch
from torch import nn

import qfx
from tests.helpers import TinyLanguageModel, assert_near, create_reference, get_tolerance, run_python
from tests.third_party import (
    create_imported_weight,
    import_weights,
    load_checkpoint,
    load_reference_weights,
    wrap_in_linear,
)

DYNAMIC_BATCH = ({0: torch.export.Dim("batch")},)


def count_stored_bytes(program):
    return sum(tensor.nbytes for tensor in (*program.state_dict.values(), *program.constants.values()))


def get_node_targets(program):
    return {str(node.target) for node in program.graph.nodes}


@pytest.mark.parametrize(("entry_point", "strict"), [(qfx.quantize, False), (qfx.quantize_compile, True)])
def test_a_program_keeps_its_weights_packed_and_takes_any_batch(entry_point, strict, tmp_path):
    model, ids = entry_point(TinyLanguageModel(depth=1), "int4"), torch.randint(300, (9, 5))
    reference, original_parameters = create_reference(model), list(model.parameters())
    torch.export.save(
        torch.export.export(model, (ids[:3],), dynamic_shapes=DYNAMIC_BATCH, strict=strict), tmp_path / "m.pt2"
    )
    program = torch.export.load(tmp_path / "m.pt2")
    assert program.state_dict["layers.0.up.weight"].format == "int4"
    assert (tmp_path / "m.pt2").stat().st_size < sum(tensor.nbytes for tensor in reference.parameters()) * 0.6
    decomposed = program.run_decompositions()
    assert "qfx.linear.default" in get_node_targets(decomposed) and not {
        "aten.mm.default",
        "aten.addmm.default",
    } & get_node_targets(decomposed)
    assert count_stored_bytes(decomposed) < 2 * sum(tensor.nbytes for tensor in model.parameters())
    for batch in (ids[:1], ids):
        assert_near(program.module()(batch), reference(batch), get_tolerance("int4"))
        assert_near(decomposed.module()(batch), reference(batch), get_tolerance("int4"))
    with pytest.raises(IndexError):
        decomposed.module()(ids + 300)
    assert all(actual is original for actual, original in zip(model.parameters(), original_parameters, strict=True))


class MixedWeightsModel(nn.Module):
    """An embedding and a head with column scales, experts, and an imported weight in activation order."""

    def __init__(self):
        super().__init__()
        self.embed, self.lm_head = nn.Embedding(300, 64), nn.Linear(96, 300)
        self.experts = nn.Parameter(torch.randn(3, 64, 64) / 8)
        weights = import_weights(*load_checkpoint("gptq-v2-act-order"), load_reference_weights("gptq-v2-act-order"))
        self.up = wrap_in_linear(create_imported_weight(weights["model.layers.0.mlp.up_proj.weight"], "cpp"))

    def forward(self, ids):
        gathered = torch.bmm(self.embed(ids), self.experts[ids[:, 0] % 3].mT)
        broadcast = torch.bmm(gathered.flatten(0, 1).expand(3, -1, -1), self.experts.mT)
        return self.lm_head(self.up(broadcast.sum(0).view_as(gathered)).relu())


def test_aotinductor_builds_a_library_that_needs_no_qfx(tmp_path):
    ids = torch.randint(300, (40, 5))
    model = qfx.quantize(MixedWeightsModel(), "int4z", example_inputs=ids)
    assert model.experts.format == "int4z"
    torch.export.save(torch.export.export(model, (ids[:3],), dynamic_shapes=DYNAMIC_BATCH), tmp_path / "program.pt2")
    package = str(tmp_path / "package.pt2")
    torch._inductor.aoti_compile_and_package(torch.export.load(tmp_path / "program.pt2"), package_path=package)
    torch.save(ids, tmp_path / "ids.pt")
    run_python(
        """
        import sys, torch
        from torch._C._aoti import AOTIModelPackageLoader

        compiled, ids = AOTIModelPackageLoader(sys.argv[1], "model", False, 1, -1), torch.load(sys.argv[2])
        torch.save([compiled.run([ids[:size]])[0] for size in (1, 3, 40)], sys.argv[2])
        assert "qfx" not in sys.modules
        """,
        package,
        tmp_path / "ids.pt",
    )
    reference = create_reference(model)
    for logits in torch.load(tmp_path / "ids.pt"):
        assert_near(logits, reference(ids[: len(logits)]), 2 * get_tolerance("int4"))
