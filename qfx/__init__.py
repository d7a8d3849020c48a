"""Makes any PyTorch model smaller and faster: `model = quantize_compile(model)`."""

from typing import TYPE_CHECKING, Any

from .api import dequantize, export_compressed_tensors, from_pretrained, load, quantize, quantize_compile, save, warmup
from .api import require_transformers as _require_transformers
from .errors import QfxError, QfxWarning
from .integrations.transformers.registration import register_with_transformers
from .ops.library import aot_inductor_hooks
from .pickling import register_pickled_names
from .report import compare, explain, register_debug_reports
from .tensor import QuantizedTensor


def _import_lowerings() -> None:
    from . import lowering  # noqa: F401  (deferred, because it imports Inductor)


# The imports above have registered the qfx ops and compile cache artifacts with torch.
register_pickled_names()
register_with_transformers()
register_debug_reports()
aot_inductor_hooks.append(_import_lowerings)

if TYPE_CHECKING:
    from .integrations.torchao import TorchAoConfig as TorchAoConfig
    from .integrations.transformers.config import QfxConfig as QfxConfig

# QfxConfig and TorchAoConfig are public too, but `import *` must not import transformers or torchao.
__all__ = [
    "QfxError",
    "QfxWarning",
    "QuantizedTensor",
    "compare",
    "dequantize",
    "explain",
    "export_compressed_tensors",
    "from_pretrained",
    "load",
    "quantize",
    "quantize_compile",
    "save",
    "warmup",
]


def __getattr__(name: str) -> Any:
    if name == "TorchAoConfig":
        from .integrations.torchao import TorchAoConfig

        return TorchAoConfig
    if name == "QfxConfig":
        _require_transformers("qfx.QfxConfig")
        from .integrations.transformers.quantizer import QfxConfig  # this module also registers the quantizer

        return QfxConfig
    raise AttributeError(f"module 'qfx' has no attribute {name!r}")
