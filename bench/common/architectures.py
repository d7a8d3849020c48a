"""Widely used architectures, each as a small float32 model with seeded random weights and example inputs."""

import dataclasses
import functools
from collections.abc import Callable

import torch
import transformers
from torch import nn

HIDDEN_SIZE, INTERMEDIATE_SIZE, VOCABULARY_SIZE = 64, 128, 300
LAYER_COUNT, HEAD_COUNT, EXPERT_COUNT = 2, 4, 4
BATCH_SIZE, SEQUENCE_LENGTH = 2, 7
IMAGE_SIZE, PATCH_SIZE = 32, 8
MEL_BIN_COUNT, FRAME_COUNT = 32, 48
CODEBOOK_COUNT, CODEBOOK_SIZE = 4, 256
PAD_TOKEN_ID, BOS_TOKEN_ID, EOS_TOKEN_ID, IMAGE_TOKEN_ID = range(4)
WEIGHT_STD = 0.1  # near 1 / sqrt(HIDDEN_SIZE), so a block's output has about its input's magnitude

# Each key lists the config fields that take its value.
_SIZES = {
    "hidden_size d_model n_embd dim projection_dim": HIDDEN_SIZE,
    "intermediate_size intermediate_size_mlp d_ff d_inner hidden_dim": INTERMEDIATE_SIZE,
    "ffn_dim encoder_ffn_dim decoder_ffn_dim": INTERMEDIATE_SIZE,
    "moe_intermediate_size shared_expert_intermediate_size": HIDDEN_SIZE,
    "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers": LAYER_COUNT,
    "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads": HEAD_COUNT,
    "num_key_value_heads": HEAD_COUNT // 2,
    "head_dim d_kv": HIDDEN_SIZE // HEAD_COUNT,
    "num_experts num_local_experts n_routed_experts": EXPERT_COUNT,
    "num_experts_per_tok": 2,
    "vocab_size": VOCABULARY_SIZE,
    "pad_token_id": PAD_TOKEN_ID,
    "bos_token_id cls_token_id decoder_start_token_id": BOS_TOKEN_ID,
    "eos_token_id sep_token_id": EOS_TOKEN_ID,
    "image_size": IMAGE_SIZE,
    "patch_size": PATCH_SIZE,
    "num_mel_bins": MEL_BIN_COUNT,
}
SHARED_SIZES = {name: size for names, size in _SIZES.items() for name in names.split()}


@dataclasses.dataclass(frozen=True)
class Architecture:
    kind: str
    create_model: Callable[[], nn.Module]
    create_inputs: Callable[[], dict[str, torch.Tensor]]

    def build(self):
        """Returns `(model, keyword_inputs)`, deterministically."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = self.create_model().eval()
            torch.manual_seed(0)  # makes the weights independent of the library's own initialization
            randomize_parameters(model)
            return model, self.create_inputs()


@torch.no_grad()
def randomize_parameters(model):
    """Overwrites every parameter: zero-initialized weights and tiny layer scales would hide a layer's errors."""
    convolution_weights = {module.weight for module in model.modules() if isinstance(module, nn.Conv1d | nn.Conv2d)}
    for name, weight in model.named_parameters():
        is_scale = weight.ndim <= 1 and not name.endswith("bias")
        std = weight[0].numel() ** -0.5 if weight in convolution_weights else WEIGHT_STD
        weight.normal_(1.0 if is_scale else 0.0, std)


def create_small_config(config_class, **overrides):
    """Returns a config with `SHARED_SIZES` and `overrides`. A callable override is replaced by its result."""
    sizes = {
        field.name: SHARED_SIZES[field.name] for field in dataclasses.fields(config_class) if field.name in SHARED_SIZES
    }
    return config_class(**sizes | {name: value() if callable(value) else value for name, value in overrides.items()})


def define_subconfig(config_name, **overrides):
    """Returns a factory, so that models do not share one sub-config object."""
    return lambda: create_small_config(getattr(transformers, config_name), **overrides).to_dict()


def create_token_ids():
    return torch.randint(IMAGE_TOKEN_ID + 1, VOCABULARY_SIZE, (BATCH_SIZE, SEQUENCE_LENGTH))


def create_text_inputs():
    return {"input_ids": create_token_ids()}


def create_seq2seq_inputs():
    return create_text_inputs() | {"decoder_input_ids": create_token_ids()}


def create_image_inputs():
    return {"pixel_values": torch.randn(BATCH_SIZE, 3, IMAGE_SIZE, IMAGE_SIZE)}


def create_text_image_inputs():
    return create_text_inputs() | create_image_inputs()


def create_image_prompt_inputs():
    placeholders = torch.full((BATCH_SIZE, (IMAGE_SIZE // PATCH_SIZE) ** 2), IMAGE_TOKEN_ID)
    return {"input_ids": torch.cat([placeholders, create_token_ids()], dim=1)} | create_image_inputs()


def create_waveform_inputs():
    return {"input_values": torch.randn(BATCH_SIZE, 400)}


def create_spectrogram_inputs():
    return {"input_values": torch.randn(BATCH_SIZE, FRAME_COUNT, MEL_BIN_COUNT)}


def create_speech_inputs():
    return {
        "input_features": torch.randn(BATCH_SIZE, MEL_BIN_COUNT, FRAME_COUNT),
        "decoder_input_ids": create_token_ids(),
    }


def create_moshi_inputs():
    # Moshi runs its depth decoder only when it has both kinds of labels.
    names = ("user_audio_codes", "moshi_audio_codes", "audio_labels")
    codes = {name: torch.randint(CODEBOOK_SIZE, (BATCH_SIZE, CODEBOOK_COUNT, SEQUENCE_LENGTH)) for name in names}
    return create_text_inputs() | codes | {"text_labels": create_token_ids()}


def create_flux_inputs():
    return {
        "hidden_states": torch.randn(BATCH_SIZE, 16, HIDDEN_SIZE),
        "encoder_hidden_states": torch.randn(BATCH_SIZE, SEQUENCE_LENGTH, HIDDEN_SIZE),
        "pooled_projections": torch.randn(BATCH_SIZE, HIDDEN_SIZE),
        "timestep": torch.rand(BATCH_SIZE),
        "img_ids": torch.cartesian_prod(torch.zeros(1), torch.arange(4.0), torch.arange(4.0)),
        "txt_ids": torch.zeros(SEQUENCE_LENGTH, 3),
    }


def build_flux():
    from diffusers import FluxTransformer2DModel

    return FluxTransformer2DModel(
        in_channels=HIDDEN_SIZE,
        num_layers=LAYER_COUNT,
        num_single_layers=LAYER_COUNT,
        attention_head_dim=HIDDEN_SIZE // HEAD_COUNT,
        num_attention_heads=HEAD_COUNT,
        joint_attention_dim=HIDDEN_SIZE,
        pooled_projection_dim=HIDDEN_SIZE,
        axes_dims_rope=(4, 6, 6),
    )


def build_timm_resnet():
    import timm

    return timm.create_model("resnet50", layers=(1, 1, 1, 1), channels=(32, 32, 64, 64), num_classes=VOCABULARY_SIZE)


def define_architecture(kind, class_name, create_inputs=create_text_inputs, **overrides):
    def create_model():
        model_class = getattr(transformers, class_name)
        return model_class(create_small_config(model_class.config_class, **overrides))

    return Architecture(kind, create_model, create_inputs)


define_decoder = functools.partial(define_architecture, "decoder")
define_encoder = functools.partial(define_architecture, "encoder")
define_encoder_decoder = functools.partial(define_architecture, "encoder-decoder", create_inputs=create_seq2seq_inputs)
define_moe = functools.partial(define_architecture, "moe")
define_state_space = functools.partial(define_architecture, "state-space")
define_vision = functools.partial(define_architecture, "vision", create_inputs=create_image_inputs)
define_audio = functools.partial(define_architecture, "audio")

_TWO_STAGES = {"patch_size": 4, "depths": (2, 2)}
_TIME_STEP_RANK = 32  # the default, a 16th of the hidden size, would be far narrower than in any real model

ARCHITECTURES = {
    "llama": define_decoder("LlamaForCausalLM"),
    "mistral": define_decoder("MistralForCausalLM"),
    "qwen2": define_decoder("Qwen2ForCausalLM"),
    "qwen3": define_decoder("Qwen3ForCausalLM"),
    "gemma3": define_decoder("Gemma3ForCausalLM", layer_types=["sliding_attention", "full_attention"]),
    "phi3": define_decoder("Phi3ForCausalLM"),
    "gpt2": define_decoder("GPT2LMHeadModel"),
    "gpt_neox": define_decoder("GPTNeoXForCausalLM"),
    "falcon": define_decoder("FalconForCausalLM"),
    "opt": define_decoder("OPTForCausalLM"),
    "bloom": define_decoder("BloomForCausalLM"),
    "bert": define_encoder("BertForMaskedLM"),
    "distilbert": define_encoder("DistilBertForMaskedLM"),
    "xlm_roberta": define_encoder("XLMRobertaModel"),
    "modernbert": define_encoder("ModernBertForMaskedLM"),
    "deberta_v2": define_encoder(
        "DebertaV2Model",
        relative_attention=True,
        pos_att_type=["p2c", "c2p"],
        position_buckets=16,
        norm_rel_ebd="layer_norm",
        share_att_key=True,
        position_biased_input=False,
    ),
    "xlnet": define_encoder("XLNetLMHeadModel"),
    "t5": define_encoder_decoder("T5ForConditionalGeneration"),
    "bart": define_encoder_decoder("BartForConditionalGeneration"),
    "marian": define_encoder_decoder("MarianMTModel", scale_embedding=True),
    "mixtral": define_moe("MixtralForCausalLM"),
    "gpt_oss": define_moe("GptOssForCausalLM"),
    "qwen3_moe": define_moe("Qwen3MoeForCausalLM"),
    "deepseek_v3": define_moe(
        "DeepseekV3ForCausalLM",
        num_key_value_heads=HEAD_COUNT,
        first_k_dense_replace=1,
        n_routed_experts=8,
        n_group=2,
        topk_group=1,
        q_lora_rank=HIDDEN_SIZE,
        kv_lora_rank=HIDDEN_SIZE,
        qk_rope_head_dim=8,
        qk_nope_head_dim=16,
        v_head_dim=16,
    ),
    "olmoe": define_moe("OlmoeForCausalLM"),
    "granite_moe": define_moe("GraniteMoeForCausalLM"),
    "llama4": define_moe("Llama4ForCausalLM", num_experts_per_tok=1),
    "switch": define_moe(
        "SwitchTransformersForConditionalGeneration",
        create_seq2seq_inputs,
        num_sparse_encoder_layers=1,
        num_sparse_decoder_layers=1,
    ),
    "nllb_moe": define_moe(
        "NllbMoeForConditionalGeneration", create_seq2seq_inputs, encoder_sparse_step=2, decoder_sparse_step=2
    ),
    "mamba": define_state_space("MambaForCausalLM", time_step_rank=_TIME_STEP_RANK),
    "mamba2": define_state_space("Mamba2ForCausalLM", num_heads=8, n_groups=2, state_size=16, chunk_size=4),
    "jamba": define_state_space(
        "JambaForCausalLM", attn_layer_period=2, attn_layer_offset=1, mamba_dt_rank=_TIME_STEP_RANK
    ),
    "rwkv": define_state_space("RwkvForCausalLM"),
    "lfm2": define_state_space("Lfm2ForCausalLM", layer_types=["conv", "full_attention"]),
    "qwen3_next": define_state_space(
        "Qwen3NextForCausalLM",
        layer_types=["linear_attention", "full_attention"],
        linear_key_head_dim=16,
        linear_value_head_dim=16,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
    ),
    "vit": define_vision("ViTModel"),
    "dinov2": define_vision("Dinov2Model"),
    "swin": define_vision("SwinModel", **_TWO_STAGES, embed_dim=HIDDEN_SIZE, num_heads=(2, 4), window_size=4),
    "convnext": define_vision(
        "ConvNextModel", **_TWO_STAGES, num_stages=2, hidden_sizes=(HIDDEN_SIZE, 2 * HIDDEN_SIZE)
    ),
    "clip": define_vision(
        "CLIPModel",
        create_inputs=create_text_image_inputs,
        text_config=define_subconfig("CLIPTextConfig"),
        vision_config=define_subconfig("CLIPVisionConfig"),
    ),
    "siglip": define_vision(
        "SiglipModel",
        create_inputs=create_text_image_inputs,
        text_config=define_subconfig("SiglipTextConfig"),
        vision_config=define_subconfig("SiglipVisionConfig"),
    ),
    "llava": define_vision(
        "LlavaForConditionalGeneration",
        create_inputs=create_image_prompt_inputs,
        text_config=define_subconfig("LlamaConfig"),
        vision_config=define_subconfig("CLIPVisionConfig"),
        image_token_index=IMAGE_TOKEN_ID,
        vision_feature_layer=-1,  # the default skips the last layer
    ),
    "whisper": define_audio(
        "WhisperForConditionalGeneration",
        create_speech_inputs,
        max_source_positions=FRAME_COUNT // 2,
        begin_suppress_tokens=None,
    ),
    "wav2vec2": define_audio(
        "Wav2Vec2ForCTC",
        create_waveform_inputs,
        conv_dim=(HIDDEN_SIZE,) * 3,
        conv_kernel=(10, 3, 2),
        conv_stride=(5, 2, 2),
    ),
    "ast": define_audio("ASTModel", create_spectrogram_inputs, patch_size=16, max_length=FRAME_COUNT),
    "moshi": define_audio(
        "MoshiForConditionalGeneration",
        create_moshi_inputs,
        num_codebooks=CODEBOOK_COUNT,
        depth_decoder_config=define_subconfig("MoshiDepthConfig"),
        audio_encoder_config=define_subconfig(
            "MimiConfig",
            num_filters=4,
            num_quantizers=CODEBOOK_COUNT,
            codebook_size=CODEBOOK_SIZE,
            upsample_groups=HIDDEN_SIZE,
        ),
    ),
    "flux": Architecture("diffusion", build_flux, create_flux_inputs),
    "timm_resnet": Architecture("vision", build_timm_resnet, lambda: {"x": create_image_inputs()["pixel_values"]}),
}
