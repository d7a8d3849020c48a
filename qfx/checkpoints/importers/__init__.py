"""Importers of third-party quantized checkpoints. They repack codes, and never requantize."""

from collections.abc import Mapping

from ...errors import QfxError
from . import bitsandbytes, compressed_tensors, config_fields, floating_point, integer
from .base import Checkpoint, Config, ThirdPartyWeights, create_unsupported_error, find_by_suffix

# For each `quant_method`, its importer and the config fields that the importer interprets.
_IMPORTERS = {
    "auto-round": (integer.find_auto_round_weights, config_fields.GPTQ_FIELDS | config_fields.AWQ_FIELDS),
    "awq": (integer.find_awq_weights, config_fields.AWQ_FIELDS),
    "bitsandbytes": (bitsandbytes.find_bitsandbytes_weights, config_fields.BITSANDBYTES_FIELDS),
    "compressed-tensors": (compressed_tensors.find_compressed_tensors_weights, config_fields.COMPRESSED_TENSORS_FIELDS),
    "fbgemm_fp8": (floating_point.find_fp8_weights, config_fields.FP8_FIELDS),
    "fp8": (floating_point.find_fp8_weights, config_fields.FP8_FIELDS),
    "gptq": (integer.find_gptq_weights, config_fields.GPTQ_FIELDS),
    "mxfp4": (floating_point.find_mxfp4_weights, set()),
}
# Configs that predate `quant_method` are identified by a field that only their library writes.
_LEGACY_FIELDS = {"load_in_4bit": "bitsandbytes", "load_in_8bit": "bitsandbytes", "w_bit": "awq", "bits": "gptq"}
# Several formats share these suffixes, so only a config can identify them.
_AMBIGUOUS_SUFFIXES = ("qweight", "weight_packed", "weight_scale_inv")


def find_weights(checkpoint: Checkpoint, config: Config | None) -> ThirdPartyWeights:
    """Returns the quantized weights in `checkpoint`, by float parameter name, without reading any tensor.

    `config` is the `quantization_config` of config.json, or the contents of quantize_config.json.
    """
    if config is None:
        for suffix in _AMBIGUOUS_SUFFIXES:
            for tensors in find_by_suffix(checkpoint, suffix):
                raise tensors.create_error(suffix, "is quantized, but the checkpoint has no quantization_config")
        return (
            bitsandbytes.find_bitsandbytes_weights(checkpoint, {})
            | bitsandbytes.find_moshi_weights(checkpoint)
            | floating_point.find_mxfp4_weights(checkpoint, None)
        )
    if not isinstance(config, Mapping):
        raise QfxError(f"quantization_config must be a JSON object, but is {config!r:.80}")
    legacy_method = next((name for key, name in _LEGACY_FIELDS.items() if key in config), None)
    method = config.get("quant_method") or config.get("method") or legacy_method
    method = getattr(method, "value", method)  # transformers stores it as an enum
    if not isinstance(method, str) or method.lower() not in _IMPORTERS:
        raise create_unsupported_error(f"quant_method {method!r:.80}", ", ".join(_IMPORTERS))
    find_method_weights, known_fields = _IMPORTERS[method.lower()]
    weights = find_method_weights(checkpoint, config)  # first, since its errors name the unsupported variant
    config_fields.check_fields(config, known_fields)
    return weights
