import huggingface_hub
import pytest
import torch
import transformers

from tests.docs.pages import CHAT_MODEL, ENCODER

# All layers have one size, so that these tests share a few kernels.
SIZES = {
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def create_byte_tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    vocabulary = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>"
    )
    tokenizer.chat_template = "{% for message in messages %}<s>{{ message.content }}{% endfor %}\nAnswer:"
    return tokenizer


@pytest.fixture(scope="session")
def hub(tmp_path_factory):
    """Tiny random models, in directories named after the Hub models in the docs."""
    root = tmp_path_factory.mktemp("hub")
    torch.manual_seed(0)
    chat_config = transformers.LlamaConfig(**SIZES, bos_token_id=0, eos_token_id=1, max_position_embeddings=512)
    models = {
        CHAT_MODEL: transformers.LlamaForCausalLM(chat_config),
        ENCODER: transformers.BertModel(transformers.BertConfig(**SIZES)),
    }
    for name, model in models.items():
        model.save_pretrained(root / name)
        create_byte_tokenizer().save_pretrained(root / name)
    return root


@pytest.fixture
def workspace(hub, tmp_path, monkeypatch):
    """The working directory. A local directory takes precedence over a Hub name, so the docs' code runs offline."""
    directory = tmp_path / "work"
    directory.mkdir()
    for organization in hub.iterdir():
        (directory / organization.name).symlink_to(organization)
    monkeypatch.chdir(directory)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return directory
