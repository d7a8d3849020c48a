"""The fields that each library writes in a quantization config.

An unknown field is an error, since it may change what the tensors mean, as GPTQModel's `weight_scale_semantics` does.
"""

from collections.abc import Mapping, Set

from ...errors import QfxError
from .base import Config, create_unsupported_error

_PROVENANCE_FIELDS = {
    "quant_method", "method", "meta", "provider", "autoround_version", "transformers_version", "model_name_or_path",
    "model_file_base_name", "global_compression_ratio", "quantization_status", "is_checkpoint_fp8_serialized",
}  # fmt: skip
# How the codes were chosen, which does not affect how they are decoded.
_CALIBRATION_FIELDS = {
    "dataset", "tokenizer", "batch_size", "pad_token_id", "model_seqlen", "seqlen", "nsamples", "n_samples", "seed",
    "damp_percent", "damp_auto_increment", "percdamp", "true_sequential", "static_groups", "act_group_aware", "mse",
    "cache_block_outputs", "module_name_preceding_first_block", "hessian", "gptaq", "foem", "fallback", "pack_impl",
    "iters", "lr", "minmax_lr", "amp", "train_bs", "gradient_accumulate_steps", "low_gpu_mem_usage", "use_quant_input",
    "enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input", "enable_alg_ext", "enable_torch_compile",
    "observer", "observer_kwargs",
}  # fmt: skip
# Which layers are quantized, and the dtypes of their tensors. The tensors themselves show both.
_SELECTION_FIELDS = {
    "modules_to_not_convert", "modules_to_convert", "ignored_layers", "ignore", "targets", "lm_head", "quant_lm_head",
    "block_name_to_quantize", "modules_in_block_to_quantize", "inside_layer_modules", "to_quant_block_names",
    "quant_block_list", "supported_types", "fixed_by_user", "in_blocks", "packed_modules_mapping",
    "scale_dtype", "zp_dtype",
}  # fmt: skip
# The other library's kernels, and its quantization of activations and the KV cache, which qfx keeps in float.
_RUNTIME_FIELDS = {
    "backend", "use_cuda_fp16", "use_exllama", "disable_exllama", "exllama_config", "max_input_length", "do_fuse",
    "fuse_max_seq_len", "modules_to_fuse", "dequantize", "run_compressed", "use_optimized_inference",
    "activation", "activation_scheme", "activation_scale_ub", "act_per_tensor", "act_bits", "act_data_type",
    "act_dynamic", "act_group_size", "act_sym", "input_activations", "output_activations", "kv_cache_scheme",
    "attention_input_activations", "static_kv_dtype", "static_kv_granularity", "static_attention_dtype",
    "static_attention_granularity",
}  # fmt: skip
_INFORMATIONAL_FIELDS = _PROVENANCE_FIELDS | _CALIBRATION_FIELDS | _SELECTION_FIELDS | _RUNTIME_FIELDS

# These map a layer's name or pattern to the fields that differ for it.
_OVERRIDE_TABLES = ("dynamic", "extra_config", "regex_config")
# An importer infers these from each layer's tensors, so they may differ between layers.
_PER_LAYER_FIELDS = {"bits", "group_size", "sym", "desc_act", "data_type", "weight_scale_method", "weight_block_size"}

# GPTQModel and AutoRound write these, whatever the `quant_method`.
_COMMON_FIELDS = {
    "bits", "group_size", "sym", "desc_act", "data_type", "format", "checkpoint_format", "pack_dtype", "packing_format",
    *_OVERRIDE_TABLES,
}  # fmt: skip
GPTQ_FIELDS = _COMMON_FIELDS | {"is_marlin_format"}
AWQ_FIELDS = _COMMON_FIELDS | {"version", "zero_point", "w_bit", "q_group_size"}
FP8_FIELDS = _COMMON_FIELDS | {
    "fmt", "scale_fmt", "expert_dtype", "store_dtype", "weight_block_size", "weight_per_tensor", "weight_scale_method",
    "weight_scale_semantics",
}  # fmt: skip
BITSANDBYTES_FIELDS = {
    "load_in_4bit", "load_in_8bit", "_load_in_4bit", "_load_in_8bit", "bnb_4bit_compute_dtype", "bnb_4bit_quant_type",
    "bnb_4bit_quant_storage", "bnb_4bit_use_double_quant", "llm_int8_enable_fp32_cpu_offload",
    "llm_int8_has_fp16_weight", "llm_int8_skip_modules", "llm_int8_threshold",
}  # fmt: skip
COMPRESSED_TENSORS_FIELDS = {"config_groups", "format", "sparsity_config", "version"}
COMPRESSED_TENSORS_GROUP_FIELDS = {"weights", "format"}
COMPRESSED_TENSORS_WEIGHT_FIELDS = {
    "num_bits", "type", "symmetric", "group_size", "strategy", "block_structure", "dynamic", "actorder",
}  # fmt: skip


def check_fields(config: Config, known_fields: Set[str], path: str = "quantization_config") -> None:
    """Rejects a field that is neither in `known_fields` nor informational. A null or empty field counts as absent."""
    for name, value in config.items():
        if name not in known_fields and name not in _INFORMATIONAL_FIELDS and value not in (None, {}, []):
            raise QfxError(
                f"{path}.{name:.80} is {value!r:.80}, but qfx does not support that field, which may change the "
                "weights' values; if it does not, remove it from the config"
            )
    for table_name in _OVERRIDE_TABLES:
        if isinstance(table := config.get(table_name), Mapping):
            for layer, overrides in table.items():
                _check_overrides(config, overrides, f"{path}.{table_name}[{layer!r:.80}]")


def _check_overrides(config: Config, overrides: object, path: str) -> None:
    if not isinstance(overrides, Mapping) or overrides.get("bits") in (16, 32):  # the layer is not quantized
        return
    changed = {name: value for name, value in overrides.items() if value != config.get(name)}
    check_fields(changed, _PER_LAYER_FIELDS, path)
    if config.get("quant_method") != "fp8":
        check_integer_data_type(changed, path)


def check_integer_data_type(config: Config, path: str = "quantization_config") -> None:
    """AutoRound can pack float codes into tensors with the same names and shapes as integer ones."""
    if (data_type := config.get("data_type") or "int") not in ("int", "int_sym", "int_asym"):
        raise create_unsupported_error(f"{path}.data_type {data_type!r:.80}", "int, int_sym and int_asym")
