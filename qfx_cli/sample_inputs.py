"""Creates inputs for a transformers model from its config."""

from typing import Any

import torch

from qfx.errors import QfxError
from qfx.interop.language_models import get_token_limits

# Mixes prose, a question and code, because calibration can favor one kind of text.
SAMPLE_TEXT = '''\
The ferry left the harbour at six, before the fog had lifted. Most of the passengers were asleep, but a girl in a \
yellow coat stood at the rail and counted the buoys as they passed. Her grandfather had told her that there were \
forty of them between the island and the mainland, and she wanted to know whether he was right.

Tides are caused mainly by the Moon, whose gravity pulls harder on the near side of the Earth than on the far side. \
Most coasts therefore have two high tides a day, about twelve hours and twenty-five minutes apart. When the Sun and \
the Moon are in line, their effects add up, and the water rises higher than usual.

Question: A boat travels 18 kilometres in 45 minutes. What is its average speed?
Answer: 45 minutes is three quarters of an hour, so the speed is 18 / 0.75 = 24 kilometres per hour.

def moving_average(readings, width):
    """Returns the mean of each run of `width` readings."""
    averages = []
    for start in range(len(readings) - width + 1):
        averages.append(sum(readings[start:start + width]) / width)
    return averages
'''
_AUDIO_SAMPLE_COUNT = 16_000  # one second


def create_inputs(model: Any, tokenizer: Any, text: str, max_tokens: int) -> dict[str, torch.Tensor]:
    """Returns the keyword arguments of one forward pass. Images and audio are Gaussian noise."""
    config, input_name = model.config, model.main_input_name
    inputs = {}
    if input_name == "input_ids":
        inputs[input_name] = _create_token_ids(model, tokenizer, text, max_tokens)[None]
    elif input_name == "input_values":
        inputs[input_name] = _create_noise(model, _AUDIO_SAMPLE_COUNT)
    elif input_name == "input_features" and config.model_type == "whisper":
        inputs[input_name] = _create_noise(model, config.num_mel_bins, 2 * config.max_source_positions)
    elif input_name != "pixel_values":
        raise QfxError(f"cannot create a sample {input_name} input for {type(model).__name__}; use qfx from Python")
    if input_name == "pixel_values" or (hasattr(config, "vision_config") and not model.can_generate()):
        vision_config = getattr(config, "vision_config", config)
        size = getattr(vision_config, "image_size", 224)
        image_shape = (size, size) if isinstance(size, int) else size
        inputs["pixel_values"] = _create_noise(model, getattr(vision_config, "num_channels", 3), *image_shape)
    if config.is_encoder_decoder and hasattr(config, "vocab_size"):
        start_token_id = getattr(config, "decoder_start_token_id", None) or 0
        inputs["decoder_input_ids"] = inputs.get("input_ids", torch.tensor([[start_token_id]], device=model.device))
    return inputs


def _create_token_ids(model: Any, tokenizer: Any, text: str, max_tokens: int) -> torch.Tensor:
    """Returns one sequence that leaves a position for a generated token. Without a tokenizer, the ids are random."""
    vocabulary_size, max_length = get_token_limits(model)
    length = min(max_tokens, max_length - 2)  # RoBERTa reserves two positions
    if tokenizer is None:
        return torch.randint(vocabulary_size, (length,), generator=torch.Generator().manual_seed(0)).to(model.device)
    return torch.tensor(tokenizer(text, truncation=True, max_length=length)["input_ids"], device=model.device)


def _create_noise(model: Any, *shape: int) -> torch.Tensor:
    return torch.randn(1, *shape, generator=torch.Generator().manual_seed(0)).to(model.device, model.dtype)
