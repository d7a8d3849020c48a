"""Quantizes a chat model to int4 while loading it, and streams its answer."""

from transformers import AutoTokenizer, TextStreamer

import qfx

model_id = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer, model = AutoTokenizer.from_pretrained(model_id), qfx.from_pretrained(model_id, "int4")

chat = [{"role": "user", "content": "Why is the sky blue?"}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
model.generate(**inputs, max_new_tokens=64, streamer=streamer)
