"""transformers' own calls, and `qfx.from_pretrained`, on small models with random weights."""

import copy
import json
import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM

import qfx
from tests.checkpoints.common import INPUT_IDS, assert_same_tensors, read_file, write_file
from tests.helpers import assert_all_fused, assert_near, create_reference, get_tolerance, run_python
from tests.language_models import SMALL_CONFIG, assert_generates_as_reference, create_gpt2, create_llama
from tests.third_party import THIRD_PARTY_DIRECTORY, assert_same_values, load_reference_weights


def create_mixtral():
    config = transformers.MixtralConfig(
        **SMALL_CONFIG, intermediate_size=96, num_key_value_heads=2, num_local_experts=11
    )
    return transformers.MixtralForCausalLM(config).eval()


def create_t5():
    config = transformers.T5Config(vocab_size=300, d_model=64, d_kv=16, d_ff=96, num_layers=1, num_heads=4)
    return transformers.T5ForConditionalGeneration(config).eval()


def create_bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**SMALL_CONFIG, intermediate_size=96)).eval()


def get_tied_names(model):
    names = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(weight), []).append(name)
    return sorted(names.values())


def create_from_config_on_meta(model):
    with torch.device("meta"):
        return type(model)(model.config).eval()


@pytest.mark.parametrize("shard_size", ["1GB", "40KB"])
@pytest.mark.parametrize("build", [create_llama, create_gpt2, create_mixtral, create_t5, create_bert])
def test_all_save_and_load_functions_agree(build, shard_size, tmp_path):
    saved = qfx.quantize(build(), "int4", calibration=None)
    before = saved.config.to_dict()
    saved.save_pretrained(tmp_path / "transformers", max_shard_size=shard_size)
    qfx.save(saved, tmp_path / "qfx")
    assert saved.config.to_dict() == before
    assert (len(list(tmp_path.glob("transformers/*.safetensors"))) > 1) == (shard_size == "40KB")
    for directory in tmp_path.iterdir():
        model, info = type(saved).from_pretrained(directory, output_loading_info=True)
        assert not any(info.values())
        for loaded in (model, qfx.from_pretrained(directory), qfx.load(create_from_config_on_meta(saved), directory)):
            assert type(loaded) is type(saved) and get_tied_names(loaded) == get_tied_names(saved)
            assert_same_tensors(loaded, saved)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("build", [create_llama, create_gpt2, create_mixtral, create_t5, create_bert])
def test_quantizing_while_loading_equals_quantizing_afterwards(build, dtype, tmp_path):
    (original := build()).save_pretrained(tmp_path, max_shard_size="200KB")
    options = {"format": "nf4", "calibration": None, "group_size": 32}
    model = type(original).from_pretrained(tmp_path, dtype=dtype, quantization_config=qfx.QfxConfig(**options))
    expected = qfx.quantize(type(original).from_pretrained(tmp_path, dtype=dtype), **options)
    assert_same_tensors(model, expected)
    assert get_tied_names(model) == get_tied_names(expected)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (create_gpt2, {"skip": "lm_head", "overrides": {"c_fc": "fp8"}}),
        (create_mixtral, {"format": "int4", "calibration": [INPUT_IDS, INPUT_IDS + 1]}),
        (create_llama, {"bits": 6.0, "calibration": [INPUT_IDS, INPUT_IDS + 1]}),
        (create_llama, {"bits": 6.0, "calibration": None}),
    ],
)
def test_qfx_config_arguments_match_those_of_quantize(build, options, tmp_path):
    build().save_pretrained(tmp_path)
    options = {"kernels": "reference", **options}
    one_shot_batches = {"calibration": iter(options["calibration"])} if options.get("calibration") else {}
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=qfx.QfxConfig(**options | one_shot_batches), device_map="auto"
    )
    assert_same_tensors(model, qfx.quantize(AutoModelForCausalLM.from_pretrained(tmp_path), **options))
    json.loads(model.config.to_json_string())


@pytest.mark.filterwarnings("error::qfx.QfxWarning")
def test_a_4_bit_load_calibrates_on_its_own_text(tmp_path):
    original, generator = create_llama(), torch.Generator().manual_seed(1)
    # Calibration helps only if inputs are nearly low-rank, as in a trained model.
    original.model.embed_tokens.weight.copy_(torch.randn(300, 4) @ torch.randn(4, 64))
    original.save_pretrained(tmp_path)
    ids, errors, state = torch.randint(300, (4, 32), generator=generator), {}, torch.get_rng_state()
    for calibration in ("auto", None):
        config = qfx.QfxConfig("int4", calibration=calibration, kernels="reference", skip=["embed_tokens", "lm_head"])
        model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
        assert model.model.layers[0].mlp.up_proj.weight.format == "int4"
        errors[calibration] = (model(ids).logits - original(ids).logits).norm()
    assert errors["auto"] < 0.7 * errors[None]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.filterwarnings("error::qfx.QfxWarning")
def test_a_device_map_that_offloads_to_the_cpu(tmp_path):
    """accelerate treats any `torch.device` as an accelerator, and offloads only for the string "cpu"."""
    create_llama().save_pretrained(tmp_path / "float")
    device_map = {"model.layers.1": "cpu", "lm_head": "cpu"}
    device_map |= {
        f"model.{name}": torch.device("cpu") for name in ("embed_tokens", "layers.0", "layers.2", "norm", "rotary_emb")
    }
    config = qfx.QfxConfig("int4", kernels="reference", calibration=[INPUT_IDS])
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=config, device_map=device_map)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=config)
    assert model.lm_head.weight.is_meta and torch.equal(model(INPUT_IDS).logits, expected(INPUT_IDS).logits)
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(AutoModelForCausalLM.from_pretrained(tmp_path / "saved"), expected)


def test_provisional_weights_get_the_data_free_fit_if_calibration_fails(tmp_path, monkeypatch):
    create_llama().save_pretrained(tmp_path)
    monkeypatch.setattr("qfx.quantization.calibration.calibrator.run_gptq_on_batches", lambda *_: 1 / 0)
    with pytest.warns(qfx.QfxWarning, match="data-free fit"):
        model = qfx.from_pretrained(tmp_path, "int4", kernels="reference")
    assert_same_tensors(model, qfx.quantize(AutoModelForCausalLM.from_pretrained(tmp_path), "int4", calibration=None))


def test_from_pretrained_returns_a_compiled_model(tmp_path):
    (original := create_llama()).save_pretrained(tmp_path)
    model = qfx.from_pretrained(tmp_path, device="cpu", dtype="float32", attn_implementation="eager", use_cache=False)
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert_same_tensors(model, qfx.quantize(original))
    report = qfx.explain(model, INPUT_IDS)
    assert_all_fused(report)
    assert len(report.graphs) == 1
    assert_near(model(INPUT_IDS).logits, create_reference(original)(INPUT_IDS).logits, get_tolerance())


def test_format_quantizes_only_the_unskipped_float_weights_of_a_quantized_checkpoint(tmp_path):
    original = create_llama()
    qfx.quantize(original.model, "nf4", skip="embed_tokens")
    qfx.save(original, tmp_path)
    assert_same_tensors(qfx.from_pretrained(tmp_path), original)
    model = qfx.from_pretrained(tmp_path, "fp8")
    assert model.lm_head.weight.format == "fp8" and type(model.model.embed_tokens.weight) is nn.Parameter
    assert_same_tensors(model.model, original.model)


def test_static_cache_compile_uses_the_qfx_backend(tmp_path):
    config = transformers.LlamaConfig(**SMALL_CONFIG | {"num_hidden_layers": 1}, intermediate_size=64)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    model, compile_config = (
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=qfx.QfxConfig()),
        transformers.CompileConfig(),
    )
    compile_config._compile_all_devices = True
    kwargs, reference = {"cache_implementation": "static", "compile_config": compile_config}, create_reference(model)
    report = qfx.explain(model, run=lambda: assert_generates_as_reference(model, reference, INPUT_IDS + 3, **kwargs))
    assert_all_fused(report)
    assert [len(graph.layers) for graph in report.graphs] == [9] and compile_config.backend == "inductor"


def test_without_qfx_a_checkpoint_fails_and_either_import_order_opens_it(tmp_path):
    for build in (create_mixtral, create_gpt2):
        qfx.quantize(build()).save_pretrained(tmp_path / build.__name__.removeprefix("create_"))
    script = """
        import sys, pytest
        if sys.argv[2] == "first":
            import qfx
        from transformers import AutoModel, AutoModelForCausalLM

        if sys.argv[2] == "last":
            for auto in (AutoModel, AutoModelForCausalLM):
                for name in ("mixtral", "gpt2"):
                    with pytest.raises(RuntimeError, match="mismatched"):
                        auto.from_pretrained(f"{sys.argv[1]}/{name}")
            import qfx
        assert AutoModel.from_pretrained(sys.argv[1] + "/gpt2").wte.weight.format == "int8"
    """
    assert "Unknown quantization type, got qfx" in run_python(script, tmp_path, "last").stderr
    run_python(script, tmp_path, "first")


def test_a_loaded_model_can_be_cast_copied_and_dequantized(tmp_path):
    create_mixtral().save_pretrained(tmp_path / "float")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=qfx.QfxConfig())
    for model in (copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
        model.half().save_pretrained(tmp_path / "half")
        assert AutoModelForCausalLM.from_pretrained(tmp_path / "half").lm_head.weight.dtype == torch.float16
    qfx.dequantize(model := copy.deepcopy(loaded)).save_pretrained(tmp_path / "back")
    assert "quantization_config" not in (tmp_path / "back" / "config.json").read_text()
    files = [load_file(tmp_path / name / "model.safetensors") for name in ("back", "float")]
    torch.testing.assert_close(*files, rtol=0, atol=1e-3)
    assert not {"save_pretrained", "get_compiled_call", "hf_quantizer"} & vars(model).keys()
    assert type(loaded.dequantize().lm_head.weight) is nn.Parameter


def test_a_model_whose_submodules_copied_the_load_options_can_be_pickled(tmp_path):
    create_t5().save_pretrained(tmp_path)
    model = qfx.from_pretrained(tmp_path, disable=True)
    assert model.encoder.config.quantization_config.load_options.is_qfx_call
    assert_same_tensors(pickle.loads(pickle.dumps(model)), model)


def test_config_names_the_format_only_while_the_model_is_quantized(tmp_path):
    qfx.save(qfx.quantize(create_llama(), "nf4", calibration=None), tmp_path)
    assert qfx.from_pretrained(tmp_path).config.quantization_config.format == "nf4"
    model = qfx.load(AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path)), tmp_path)
    qfx.dequantize(model).save_pretrained(tmp_path)
    assert type(AutoModelForCausalLM.from_pretrained(tmp_path).lm_head.weight) is nn.Parameter


def test_a_new_head_stays_float_and_trains(tmp_path):
    qfx.quantize(create_bert()).save_pretrained(tmp_path / "qfx")
    create_bert().save_pretrained(tmp_path / "float")
    for name, config in [("qfx", None), ("float", qfx.QfxConfig())]:
        model = transformers.BertForTokenClassification.from_pretrained(tmp_path / name, quantization_config=config)
        assert model.bert.encoder.layer[0].output.dense.weight.format == "int8"
        assert type(model.classifier.weight) is nn.Parameter and model.classifier.weight.requires_grad
    qfx.quantize(model).save_pretrained(tmp_path / "two")
    with pytest.raises(qfx.QfxError, match=r"classifier\.weight has shape \(2, 64\)"):
        type(model).from_pretrained(tmp_path / "two", num_labels=5)
    model = type(model).from_pretrained(tmp_path / "two", num_labels=5, ignore_mismatched_sizes=True)
    assert model.classifier.weight.shape == (5, 64) and model.classifier.weight.isfinite().all()


def test_pickled_checkpoint_with_both_tied_names_loads_tied(tmp_path):
    (original := create_gpt2()).config.save_pretrained(tmp_path)
    torch.save(original.state_dict(), tmp_path / "pytorch_model.bin")
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=qfx.QfxConfig())
    assert_same_tensors(model, qfx.quantize(original))
    assert model.lm_head.weight is model.transformer.wte.weight


def test_an_adapter_is_saved_alone_and_loads_over_a_quantized_base(tmp_path):
    peft = pytest.importorskip("peft")
    qfx.quantize(create_llama(), kernels="reference").save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path / "adapter")
    assert all("lora_" in key for key in load_file(tmp_path / "adapter" / "adapter_model.safetensors"))
    assert torch.equal(
        AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")(INPUT_IDS).logits, model.eval()(INPUT_IDS).logits
    )


def test_a_sentence_transformer_with_a_dense_layer(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.modules import Dense

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "small", "test"]
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(tmp_path / "float")
    transformers.BertModel(create_bert().config).save_pretrained(tmp_path / "float")
    model = library.SentenceTransformer(str(tmp_path / "float"), device="cpu").append(Dense(64, 32))
    qfx.quantize(model, "int4", activations="exact").save(str(tmp_path / "saved"), create_model_card=False)
    loaded = library.SentenceTransformer(str(tmp_path / "saved"), device="cpu")
    assert_same_tensors(loaded[0], model[0])
    assert model[2].linear.weight.format == "int4"
    assert_near(*(encoder.encode(["a small test"], convert_to_tensor=True) for encoder in (loaded, model)), 1e-5)


@pytest.mark.parametrize("name", ["gptq-v1-mixtral", "fp8-mixtral"])
def test_third_party_experts_are_merged_and_saved_in_qfx_format(name, tmp_path):
    model, expected = (
        qfx.from_pretrained(THIRD_PARTY_DIRECTORY / name, dtype=torch.float32),
        load_reference_weights(name),
    )
    experts, prefix = model.model.layers[0].mlp.experts, "model.layers.0.block_sparse_moe.experts"
    for index in range(len(experts.down_proj)):
        w1, w2, w3 = (expected[f"{prefix}.{index}.w{linear}.weight"] for linear in (1, 2, 3))
        assert_same_values(experts.gate_up_proj.dequantize()[index], torch.cat([w1, w3]))
        assert_same_values(experts.down_proj.dequantize()[index], w2)
    assert_same_tensors(qfx.load(create_from_config_on_meta(model), THIRD_PARTY_DIRECTORY / name), model)
    model.save_pretrained(tmp_path)
    assert_same_tensors(AutoModelForCausalLM.from_pretrained(tmp_path), model)


def test_third_party_checkpoint_with_a_missing_tensor_is_rejected(tmp_path):
    (tmp_path / "config.json").write_bytes((THIRD_PARTY_DIRECTORY / "gptq-v1-mixtral" / "config.json").read_bytes())
    tensors = load_file(THIRD_PARTY_DIRECTORY / "gptq-v1-mixtral" / "model.safetensors")
    for removed, message in [
        ("q_proj.scales", "q_proj.scales"),
        ("q_proj", "q_proj"),
        ("experts.1.", "cannot be converted"),
    ]:
        save_file(
            {key: tensor for key, tensor in tensors.items() if removed not in key}, tmp_path / "model.safetensors"
        )
        with pytest.raises(qfx.QfxError, match=rf"model\.safetensors: .*{message}"):
            qfx.from_pretrained(tmp_path)


@pytest.mark.parametrize("load", [AutoModelForCausalLM.from_pretrained, qfx.from_pretrained])
def test_from_pretrained_names_the_corrupt_file(load, tmp_path):
    qfx.quantize(create_llama()).save_pretrained(tmp_path / "other", max_shard_size="80KB")
    qfx.quantize(create_llama(), "fp8").save_pretrained(tmp_path, max_shard_size="80KB")
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    for key in ("model.norm.weight", "lm_head.weight.qfx.scales"):
        data, (tensors, manifest) = (path := tmp_path / index[key]).read_bytes(), read_file(path)
        del tensors[key]
        write_file(path, tensors, manifest)
        with pytest.raises(qfx.QfxError, match=f"{tmp_path}.*{key} is missing"):
            load(tmp_path)
        path.write_bytes(data)
    for corrupt_data, message in [
        (data[:-9], "is corrupt"),
        ((tmp_path / "other" / path.name).read_bytes(), "same save"),
    ]:
        path.write_bytes(corrupt_data)
        with pytest.raises(qfx.QfxError, match=f"{path.name}.*{message}"):
            load(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "qfx", "version": 9}})
    )
    with pytest.raises(qfx.QfxError, match=r"config\.json has format version 9"):
        load(tmp_path)


def test_invalid_arguments_and_weights_are_rejected(tmp_path):
    (original := create_llama()).model.layers[1].mlp.up_proj.weight[0, 0] = torch.inf
    original.save_pretrained(tmp_path)
    to_disk = {"quantization_config": qfx.QfxConfig(), "device_map": {"": "disk"}}
    for call, message in [
        (lambda: qfx.QfxConfig("int3"), "unknown format"),
        (lambda: qfx.from_pretrained(tmp_path), r"layers\.1\.mlp\.up_proj\.weight holds inf"),
        (lambda: qfx.from_pretrained(tmp_path, skip="up_prj"), "matches no weight"),
        (lambda: qfx.from_pretrained(tmp_path, groupsize=32), "groupsize"),
        (lambda: qfx.from_pretrained(tmp_path, dtype=torch.int8), "dtype"),
        (lambda: qfx.from_pretrained(tmp_path, device="cpu", device_map="auto"), "either device or device_map"),
        (lambda: qfx.from_pretrained(tmp_path / "nowhere"), "nowhere"),
        (lambda: AutoModelForCausalLM.from_pretrained(tmp_path, **to_disk), "disk"),
    ]:
        with pytest.raises(qfx.QfxError, match=message):
            call()


def test_remote_code_is_not_executed_by_default(tmp_path):
    create_llama().save_pretrained(tmp_path)
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((tmp_path / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    for edit in ({"architectures": ["Model"]}, {"architectures": ["pipeline"]}, {"model_type": "custom"}):
        (tmp_path / "config.json").write_text(json.dumps(config | edit))
        with pytest.raises(qfx.QfxError, match="trust_remote_code"):
            qfx.from_pretrained(tmp_path)
    assert not (tmp_path / "ran").exists()
