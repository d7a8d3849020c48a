"""The report of a real model. `make test-models` runs this."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qfx
from bench.common.model_ids import SMOLLM2_135M
from tests.browser import launch_chromium, open_page

pytestmark = pytest.mark.pretrained

# performance.now() counts from the navigation, and the second frame begins after the first is painted.
SECONDS_UNTIL_PAINTED = """async () => {
    await new Promise(requestAnimationFrame);
    await new Promise(requestAnimationFrame);
    return performance.now() / 1000;
}"""


def test_smollm2_page_is_small_and_renders_quickly(tmp_path):
    original, path = AutoModelForCausalLM.from_pretrained(SMOLLM2_135M, dtype=torch.float32), tmp_path / "page.html"
    model = qfx.quantize_compile(copy.deepcopy(original), "int4", calibration=None)
    inputs = AutoTokenizer.from_pretrained(SMOLLM2_135M)("One, two, three, four, five,", return_tensors="pt")
    report = qfx.explain(model, run=lambda: model.generate(**inputs, max_new_tokens=3, do_sample=False))
    report.to_html(path)
    with launch_chromium() as browser, open_page(browser, path) as page:
        seconds = page.evaluate(SECONDS_UNTIL_PAINTED)
        assert page.locator(".bar").count() == 211
        assert page.locator("tbody tr").count() == 8
        page.click("tr.group:has-text('gate_proj')")
        page.locator("tr.detail button").last.click()
        assert "silu, mul fused in" in page.text_content("#source .kernel")
        assert "modeling_llama.py" in page.text_content("#source .line")
        assert "qfx::run" in page.text_content("#source pre")
        page.check("#all-nodes")
        page.click("#after .node:has-text('attention')")
        assert page.text_content("#source .kernel").startswith("cpp_fused")
    print(f"{path.stat().st_size / 1e6:.2f} MB, opened in {seconds:.2f} s")
    assert path.stat().st_size < 3e6 and seconds < 2

    corrupted = model.model.layers[17].self_attn.o_proj
    corrupted.load_state_dict({"weight": corrupted.weight.dequantize().roll(1, 0)})
    comparison = qfx.compare(original, model, run=lambda module: module.generate(**inputs, max_new_tokens=1))
    print(comparison)
    assert comparison.layers[0].name == "model.layers.17.self_attn.o_proj.weight"
