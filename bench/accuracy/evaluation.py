"""Quantizes a model with each method, compares it with the float32 model, and prints a Markdown table."""

import copy
from typing import NamedTuple

import torch
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM

import qfx
from qfx.measure import AccuracyMetrics, compute_log_probabilities, count_parameter_bytes, measure_accuracy

from . import peers
from .tokenization import (
    PASSAGE_COUNT,
    PASSAGE_LENGTH,
    SEQUENCE_LENGTH,
    tokenize_passages,
    tokenize_sequences,
    tokenize_windows,
)

CALIBRATION_TOKEN_COUNT = 8192
CALIBRATION_BATCHES = object()  # sentinel for the batches from --calibration

# Keyword arguments of `qfx.quantize`, by method.
QFX_METHODS = {
    "int8": {"format": "int8"},
    "fp8": {"format": "fp8"},
    "int4": {"format": "int4"},
    "int4, 8,192 tokens": {"format": "int4", "calibration": CALIBRATION_BATCHES},
    "int4, no data": {"format": "int4", "calibration": None},
    "int4, double_quant, 32": {"format": "int4", "double_quant": True, "group_size": 32},
    "int4z": {"format": "int4z"},
    "int4s": {"format": "int4s"},
    "nf4": {"format": "nf4"},
    "nf4, no data": {"format": "nf4", "calibration": None},
    "fp4": {"format": "fp4"},
    "mxfp4": {"format": "mxfp4"},
    "bits=5.5": {"bits": 5.5},
    "bits=6.5": {"bits": 6.5},
}


class MethodResult(NamedTuple):
    block_bits: float  # per weight, excluding the embeddings and the head
    overall_bits: float | None  # per weight, including them; None for a peer
    size_ratio: float  # stored bytes relative to float32
    text: AccuracyMetrics
    code: AccuracyMetrics
    rounding_kl_increase: float | None  # relative increase of text.kl from activation rounding; None for a peer


def evaluate_language_model(model_id, methods, text, code, calibration_text):
    """Prints the model's table. Returns a `MethodResult` by method."""
    float_model = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    text_ids, code_ids = tokenize_sequences(text, model_id), tokenize_sequences(code, model_id)
    text_expected = list(compute_log_probabilities(float_model, text_ids))
    code_expected = list(compute_log_probabilities(float_model, code_ids))
    window_count = CALIBRATION_TOKEN_COUNT // SEQUENCE_LENGTH
    batches = calibration_text and tokenize_windows(calibration_text, model_id, window_count, SEQUENCE_LENGTH).split(4)
    _print_header(model_id, "KL", "Perplexity", "Same top token", "KL on code", "Rounding adds")
    float_perplexity = measure_accuracy(text_expected, float_model, text_ids).perplexity
    _print_row("float32", "32", "32", "", f"{float_perplexity:.2f}", "", "", "")
    results = {}
    for method in methods:
        model, block_bits, overall_bits = _quantize_copy(float_model, method, batches)
        text_metrics = measure_accuracy(text_expected, model, text_ids)
        code_metrics = measure_accuracy(code_expected, model, code_ids)
        size_ratio, kl_increase = count_parameter_bytes(model) / count_parameter_bytes(float_model), None
        if method not in peers.PEERS:
            kl_increase = text_metrics.kl / measure_accuracy(text_expected, qfx.dequantize(model), text_ids).kl - 1
        results[method] = MethodResult(block_bits, overall_bits, size_ratio, text_metrics, code_metrics, kl_increase)
        cells = [(block_bits, ".2f"), (overall_bits, ".2f"), (text_metrics.kl, ".4f"), (text_metrics.perplexity, ".2f")]
        cells += [(text_metrics.top1_match_rate, ".1%"), (code_metrics.kl, ".4f"), (kl_increase, ".1%")]
        _print_row(method, *(_format_cell(*cell) for cell in cells))
    return results


def evaluate_encoder(model_id, methods, text, calibration_text):
    """Prints the cosine similarity of each method's mean-pooled embeddings to the float32 model's."""
    float_model = AutoModel.from_pretrained(model_id, dtype=torch.float32)
    passages = tokenize_passages(text, model_id, PASSAGE_COUNT)
    passage_count = CALIBRATION_TOKEN_COUNT // PASSAGE_LENGTH
    batches = calibration_text and tokenize_passages(calibration_text, model_id, passage_count).split(32)
    expected = float_model(passages).last_hidden_state.mean(1)
    _print_header(model_id, "Mean cosine", "Minimum cosine")
    for method in methods:
        model, block_bits, overall_bits = _quantize_copy(float_model, method, batches)
        cosines = torch.cosine_similarity(model(passages).last_hidden_state.mean(1), expected)
        cells = [(block_bits, ".2f"), (overall_bits, ".2f"), (cosines.mean(), ".4f"), (cosines.min(), ".4f")]
        _print_row(method, *(_format_cell(*cell) for cell in cells))


def _quantize_copy(float_model, method, batches):
    """Returns the quantized copy, and its `block_bits` and `overall_bits`."""
    model = copy.deepcopy(float_model)
    if method in peers.PEERS:
        bytes_by_id = peers.fake_quantize_model(method, model)
    else:
        keywords = QFX_METHODS[method]
        if keywords.get("calibration") is CALIBRATION_BATCHES:
            keywords = keywords | {"calibration": batches}
        qfx.quantize(model, **keywords)
        weights = [weight for weight in model.parameters() if isinstance(weight, qfx.QuantizedTensor)]
        bytes_by_id = {id(weight): weight.nbytes for weight in weights}
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    non_block_ids = {id(module.weight) for module in (*embeddings, model.get_output_embeddings()) if module is not None}

    def compute_bits_per_weight(weight_ids):
        element_count = sum(weight.numel() for weight in model.parameters() if id(weight) in weight_ids)
        return 8 * sum(bytes_by_id[weight_id] for weight_id in weight_ids) / element_count

    overall_bits = None if method in peers.PEERS else compute_bits_per_weight(bytes_by_id.keys())
    return model, compute_bits_per_weight(bytes_by_id.keys() - non_block_ids), overall_bits


def _format_cell(value, format_spec):
    return "" if value is None else format(value, format_spec).replace("-0.0%", "0.0%")


def _print_header(model_id, *columns):
    print(f"\n### {model_id.rpartition('/')[2]}\n")
    _print_row("Method", "Bits in blocks", "Bits overall", *columns)
    print("|---" * (3 + len(columns)) + "|")


def _print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)
