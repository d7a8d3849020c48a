"""Why a weight stays float, or why it was not quantized as requested."""

import enum
import re

_DISCOVERY_ADVICE = "before a call showed how it is used; pass example_inputs= to find it sooner"


class Reason(enum.Enum):
    """Each value is the template of the message that `explain` shows.

    Checkpoints and pickles store the message, so rewording one makes `from_message` miss it in existing files.
    """

    # Float by intent. `overrides` takes precedence, except over a pattern in the same call's `skip`.
    SKIPPED = "it matches the skip pattern {}"
    ROUTER = "it routes tokens to experts, where a small error picks another expert"
    ADAPTER = "it is an adapter, which is meant to be trained"
    NOT_IN_CHECKPOINT = "it is not in the checkpoint, and is meant to be trained"

    # The module or the parameter is not supported.
    LAZY = "it is lazy, and has no shape until the model has run"
    RECURRENT = "a recurrent layer's own kernel reads it"
    CONVOLUTION = "it is a convolution that is grouped, transposed or has overlapping windows"
    MAX_NORM = "max_norm makes every lookup write to it"
    SHARDED = "it is already sharded; quantize before sharding"
    NOT_DENSE = "it is a {}, not a plain dense parameter"
    UNSUPPORTED_DTYPE = "its dtype is {}"
    EMPTY = "it is empty"
    OFFLOADED = "it is offloaded, and its module's type does not show how it is used"

    # The state of a weight whose usage only a call can show.
    UNKNOWN_USAGE = "no call has shown how it is used; pass example_inputs= that reach it"
    NOT_LINEAR = "no linear op reads it directly"
    PARTIAL_ROWS = "a matmul reads only part of each of its rows"
    COMPUTED = "its matmul reads a tensor that is computed from it, as by weight_norm; fold that into the weight first"
    MUTATED = "the model writes to it"
    SHARDED_WHILE_DEFERRED = f"it was sharded {_DISCOVERY_ADVICE}"
    OFFLOADED_WHILE_DEFERRED = f"it was offloaded {_DISCOVERY_ADVICE}"
    READ_WHILE_DEFERRED = f"another op read its float values {_DISCOVERY_ADVICE}"
    HELD_BY_OPTIMIZER = f"an optimizer or DDP took it {_DISCOVERY_ADVICE}"

    # It was quantized, and is float again.
    WRITTEN = "it was written to or replaced after it was quantized, as by merging an adapter"

    # Quantized, but not as requested.
    ALREADY_QUANTIZED = "it was already {} and keeps its codes"
    DATA_FREE = "data-free fit: {}"
    PARTLY_DATA_FREE = "data-free fit for {} of its {} rows: no calibration input reached them"

    @classmethod
    def from_message(cls, message: str) -> "Reason | None":
        """Decodes a stored message. Returns None if `message` is empty or starts with no known template."""
        return next((reason for reason, pattern in _PATTERNS.items() if pattern.match(message)), None)


_PATTERNS = {reason: re.compile(".*".join(map(re.escape, reason.value.split("{}")))) for reason in Reason}
