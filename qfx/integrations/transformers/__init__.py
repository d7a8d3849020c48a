"""qfx inside transformers: its quantizer, `from_pretrained`, `save_pretrained` and `generate()`."""
