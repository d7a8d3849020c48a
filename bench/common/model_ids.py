"""Hugging Face Hub IDs of the pretrained models that the benchmarks use."""

SMOLLM2_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
GPT2 = "openai-community/gpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased"
