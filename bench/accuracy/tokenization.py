"""Converts a text into the token ID tensors that the benchmark evaluates and calibrates on."""

import sys

import torch
from transformers import AutoTokenizer

SEQUENCE_COUNT, SEQUENCE_LENGTH = 4, 512  # for a language model
PASSAGE_COUNT, PASSAGE_LENGTH = 64, 64  # for an encoder


def tokenize_sequences(text, model_id):
    """Returns the first tokens of `text`, as [SEQUENCE_COUNT, SEQUENCE_LENGTH]."""
    token_count = SEQUENCE_COUNT * SEQUENCE_LENGTH
    return _tokenize_text(text, model_id, token_count)[:token_count].view(SEQUENCE_COUNT, SEQUENCE_LENGTH)


def tokenize_windows(text, model_id, window_count, window_length):
    """Returns [window_count, window_length] token IDs from evenly spaced positions in `text`."""
    token_ids = _tokenize_text(text, model_id, window_count * window_length)
    return token_ids.unfold(0, window_length, len(token_ids) // window_count)[:window_count]


def tokenize_passages(text, model_id, passage_count):
    """Returns [passage_count, PASSAGE_LENGTH] token IDs: evenly spaced windows, each between [CLS] and [SEP]."""
    windows = tokenize_windows(text, model_id, passage_count, PASSAGE_LENGTH - 2)
    tokenizer = AutoTokenizer.from_pretrained(model_id)
    cls_column = torch.full((passage_count, 1), tokenizer.cls_token_id)
    sep_column = torch.full((passage_count, 1), tokenizer.sep_token_id)
    return torch.cat([cls_column, windows, sep_column], 1)


def _tokenize_text(text, model_id, min_token_count):
    token_ids = AutoTokenizer.from_pretrained(model_id)(text, return_tensors="pt", verbose=False).input_ids[0]
    if len(token_ids) < min_token_count:
        sys.exit(f"an input text has {len(token_ids)} tokens; at least {min_token_count} are required")
    return token_ids
