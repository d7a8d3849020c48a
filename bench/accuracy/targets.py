"""The accuracy and size targets for language models."""

from ..common.model_ids import SMOLLM2_135M

INT8_MAX_KL = 0.004
INT8_MAX_SIZE_RATIO = 0.27
MAX_ROUNDING_KL_INCREASE = 0.05

# A target is (description, methods, predicate). The predicate takes each method's `MethodResult`.
_INT4_AND_PEER = ["int4", "bitsandbytes NF4"]
_COMMON_TARGETS = [
    ("at most half of bitsandbytes' KL", _INT4_AND_PEER, lambda int4, peer: int4.text.kl <= peer.text.kl / 2),
    ("at most half of bitsandbytes' KL on code", _INT4_AND_PEER, lambda int4, peer: int4.code.kl <= peer.code.kl / 2),
    (f"KL <= {INT8_MAX_KL}", ["int8"], lambda int8: int8.text.kl <= INT8_MAX_KL),
    (f"at most {INT8_MAX_SIZE_RATIO:.0%} of the bytes", ["int8"], lambda int8: int8.size_ratio <= INT8_MAX_SIZE_RATIO),
]
_SMOLLM2_135M_TARGETS = [
    ("KL <= 0.08 in 4.5 bits", ["int4"], lambda int4: int4.text.kl <= 0.08 and int4.block_bits <= 4.5),
    ("KL <= 0.05", ["int4, 8,192 tokens"], lambda int4: int4.text.kl <= 0.05),
    ("KL <= 0.17", ["nf4, no data"], lambda nf4: nf4.text.kl <= 0.17),
    ("at most 0.6 of int4's KL", ["bits=5.5", "int4"], lambda mixed, int4: mixed.text.kl <= 0.6 * int4.text.kl),
    ("a size within 1% of its budget", ["bits=5.5"], lambda mixed: abs(mixed.overall_bits / 5.5 - 1) <= 0.01),
]


def find_missed_targets(model_id, results):
    """Returns a message for each missed target. Skips a target unless `results` has all its methods."""
    rounding_description = f"at most {MAX_ROUNDING_KL_INCREASE:.0%} more KL from activation rounding"
    targets = [*_COMMON_TARGETS, *((rounding_description, [method], _is_rounding_within_limit) for method in results)]
    if model_id == SMOLLM2_135M:
        targets += _SMOLLM2_135M_TARGETS
    return [
        f"{model_id}: {methods[0]} must have {description}"
        for description, methods, is_met in targets
        if results.keys() >= {*methods} and not is_met(*(results[method] for method in methods))
    ]


def _is_rounding_within_limit(result):
    return (result.rounding_kl_increase or 0) <= MAX_ROUNDING_KL_INCREASE
