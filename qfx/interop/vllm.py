"""Recognizes, by name, the weights that vLLM merges into one layer, and that therefore need one format."""

import re

# Sibling linears that read the same input. vLLM lists them in each model's `packed_modules_mapping`.
_MERGED_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q", "k", "v"),
    ("gate_proj", "up_proj", "dense_h_to_4h"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_FIRST_SIBLINGS = {name: siblings[0] for siblings in _MERGED_SIBLINGS for name in siblings}
_QUERY_NAMES = ("q_proj", "query", "wq", "q")
_CROSS_ATTENTION_PATTERN = re.compile(r"encoder_attn|cross_?att|EncDecAttention")
_EXPERTS_PATTERN = re.compile(r"((?:.+?\.)??experts)\.")
_EXPERT_PROJECTION_NAMES = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")

type MergeKey = tuple[str | int, ...]


def get_merge_key(weight_name: str, column_count: int) -> MergeKey:
    """Returns a key that is equal for the weights of one merged layer: q, k and v; gate and up; or all experts."""
    experts_name = find_experts_name(weight_name)
    return (experts_name,) if experts_name else get_shared_input_key(weight_name, column_count)


def get_shared_input_key(weight_name: str, column_count: int) -> MergeKey:
    """Returns a key that is equal for sibling linears that read the same input."""
    parent_name, _, name = weight_name.removesuffix(".weight").removesuffix(".base_layer").rpartition(".")
    if name not in _FIRST_SIBLINGS or (name in _QUERY_NAMES and _CROSS_ATTENTION_PATTERN.search(parent_name)):
        return (weight_name,)
    return parent_name, _FIRST_SIBLINGS[name], column_count


def find_experts_name(weight_name: str) -> str | None:
    """Returns the name of the module that holds a layer's routed experts, if `weight_name` is inside one."""
    match = _EXPERTS_PATTERN.match(weight_name)
    return match[1] if match else None


def get_expert_lookup_names(experts_name: str) -> list[str]:
    """Returns the names by which vLLM looks up the scheme of all these experts, whatever the checkpoint calls them.

    It checks only expert 0. Which projection names it uses depends on the model and on its release.
    """
    return [f"{experts_name}.0.{name}" for name in _EXPERT_PROJECTION_NAMES]
