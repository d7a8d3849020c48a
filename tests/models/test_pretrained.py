"""Tests on pretrained models, which are downloaded from the Hugging Face Hub. `make test-models` runs them."""

import copy
from pydoc_data.topics import topics

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    AutoTokenizer,
)

import qfx
from bench.accuracy import peers
from bench.accuracy.targets import INT8_MAX_KL, INT8_MAX_SIZE_RATIO
from bench.accuracy.tokenization import tokenize_sequences
from bench.common.model_ids import DISTILBERT, GPT2, MINILM, SMOLLM2_135M, SMOLLM2_360M
from qfx.integrations.transformers.decode.diagnostics import record_decode_paths
from qfx.measure import compute_log_probabilities, count_parameter_bytes, measure_accuracy
from tests.helpers import assert_all_fused, assert_near, create_reference

pytestmark = pytest.mark.pretrained

TEXT = " ".join((topics["execmodel"] + topics["objects"] + topics["types"]).split())  # from Python's docs


@pytest.mark.parametrize("format", ["int8", "int4"])
@pytest.mark.parametrize("model_id", [SMOLLM2_135M, GPT2])
def test_language_model_is_fused_and_meets_accuracy_targets(model_id, format):
    float_model = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    model, sequences = qfx.quantize_compile(copy.deepcopy(float_model), format), tokenize_sequences(TEXT, model_id)
    tokenizer = AutoTokenizer.from_pretrained(model_id)
    inputs, outputs = tokenizer("One, two, three, four, five,", return_tensors="pt"), []
    report = qfx.explain(model, run=lambda: outputs.append(model.generate(**inputs, max_new_tokens=4, do_sample=False)))
    assert_all_fused(report)
    assert len(report.graphs) == 2 and "six" in tokenizer.decode(outputs[0][0])
    reference_log_probabilities = compute_log_probabilities(create_reference(model), sequences)
    assert measure_accuracy(reference_log_probabilities, model, sequences).kl <= 0.003
    expected = list(compute_log_probabilities(float_model, sequences))
    kl = measure_accuracy(expected, model, sequences).kl
    if format == "int8":
        assert kl <= INT8_MAX_KL
        assert count_parameter_bytes(model) <= INT8_MAX_SIZE_RATIO * count_parameter_bytes(float_model)
    else:
        peers.fake_quantize_model("torchao int4", float_model)  # round-to-nearest, at the same size
        assert kl <= measure_accuracy(expected, float_model, sequences).kl / 2


@pytest.mark.parametrize("model_id", [SMOLLM2_360M, "google-t5/t5-small", "openai/whisper-tiny"])
def test_replayed_decode_step_matches_reference_logits(model_id):
    if "whisper" in model_id:
        model, inputs = (
            AutoModelForSpeechSeq2Seq.from_pretrained(model_id),
            {"input_features": torch.randn(1, 80, 3000)},
        )
    else:
        model_class = AutoModelForSeq2SeqLM if "t5" in model_id else AutoModelForCausalLM
        model = model_class.from_pretrained(model_id, dtype=torch.float32)
        inputs = AutoTokenizer.from_pretrained(model_id)(TEXT[:200], return_tensors="pt")
    qfx.quantize_compile(model)
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    with record_decode_paths() as paths:
        actual = model.generate(**inputs, **options, do_sample=False)
    expected = create_reference(model).generate(**inputs, **options, do_sample=False)
    assert "replayed" in paths and torch.equal(actual.sequences, expected.sequences)
    assert_near(torch.stack(actual.logits), torch.stack(expected.logits), 1e-3)


def test_sentence_embeddings_match_float_model():
    from sentence_transformers import SentenceTransformer

    model, texts = SentenceTransformer(MINILM, device="cpu"), TEXT.split(". ")[:40]
    expected = model.encode(texts, convert_to_tensor=True)
    actual = qfx.quantize_compile(model).encode(texts, convert_to_tensor=True)
    assert torch.cosine_similarity(actual, expected).min() > 0.998
    report = qfx.explain(model, run=lambda: model.encode(texts))
    assert_all_fused(report)
    assert len(report.graphs) == 1 and len(report.graphs[0].layers) == 36


def test_calibration_reduces_sentence_embedding_error():
    from sentence_transformers import SentenceTransformer

    float_model, texts = SentenceTransformer(MINILM, device="cpu"), TEXT.split(". ")
    expected, distances = float_model.encode(texts[:40], convert_to_tensor=True), []
    for calibration in (None, [(float_model.preprocess(texts[start : start + 50]),) for start in (40, 90, 140)]):
        model = qfx.quantize(copy.deepcopy(float_model), "int4", calibration=calibration)
        distances.append(1 - torch.cosine_similarity(model.encode(texts[:40], convert_to_tensor=True), expected).mean())
    assert distances[1] < 0.6 * distances[0]


def test_t5_translates_and_matches_reference():
    model_id = "google-t5/t5-small"
    float_model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(model_id), AutoTokenizer.from_pretrained(model_id)
    model = qfx.quantize_compile(copy.deepcopy(float_model))
    inputs = tokenizer("translate English to German: The house is wonderful.", return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=20)
    assert tokenizer.decode(output[0], skip_special_tokens=True) == "Das Haus ist wunderbar."
    assert_all_fused(qfx.explain(model, run=lambda: model.generate(**inputs, max_new_tokens=20)))
    actual = model(**inputs, decoder_input_ids=output).logits
    expected = create_reference(model)(**inputs, decoder_input_ids=output).logits
    assert_near(actual, expected, 1e-3)


def test_distilbert_fills_mask_and_matches_reference():
    float_model, tokenizer = AutoModelForMaskedLM.from_pretrained(DISTILBERT), AutoTokenizer.from_pretrained(DISTILBERT)
    model = qfx.quantize_compile(copy.deepcopy(float_model))
    inputs = tokenizer(["Paris is the [MASK] of France.", "Two and [MASK]."], return_tensors="pt", padding=True)
    logits = model(**inputs).logits
    assert tokenizer.decode(logits[inputs["input_ids"] == tokenizer.mask_token_id][0].argmax()) == "capital"
    assert_near(logits, create_reference(model)(**inputs).logits, 1e-3)
    assert_near(logits, float_model(**inputs).logits, 0.03)
    assert_all_fused(qfx.explain(model, **inputs))


def test_calibrating_while_loading_is_as_accurate_as_in_memory(tmp_path):
    float_model = AutoModelForCausalLM.from_pretrained(SMOLLM2_135M, dtype=torch.float32)
    sequences = tokenize_sequences(TEXT, SMOLLM2_135M)
    expected = list(compute_log_probabilities(float_model, sequences))
    qfx.save(qfx.from_pretrained(SMOLLM2_135M, "int4", dtype=torch.float32), tmp_path)
    models = AutoModelForCausalLM.from_pretrained(tmp_path), qfx.quantize(float_model, "int4")
    streamed_kl, in_memory_kl = (measure_accuracy(expected, model, sequences).kl for model in models)
    print(f"KL {streamed_kl:.4f} while loading, and {in_memory_kl:.4f} in memory")
    assert streamed_kl <= 1.1 * in_memory_kl
