"""Calibrates an int4 encoder on sample texts, and compares a new sentence's embedding with the float model's."""

import torch
from transformers import AutoModel, AutoTokenizer

import qfx

model_id = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer, model = AutoTokenizer.from_pretrained(model_id), AutoModel.from_pretrained(model_id)


@torch.no_grad()
def embed_text(text):
    return model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)


# In practice, use a few thousand tokens that are representative of the model's inputs.
texts = ["The parcel has not arrived.", "How do I change my address?", "I was charged twice for one order."]
question = "Where is my order?"

float_embedding = embed_text(question)
qfx.quantize_compile(model, "int4", calibration=[tokenizer(text, return_tensors="pt") for text in texts])
similarity = torch.cosine_similarity(float_embedding, embed_text(question), dim=0)
print(f"Cosine with the float embedding: {similarity:.4f}")
