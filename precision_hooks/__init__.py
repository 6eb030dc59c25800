"""The precision you asked for is the precision you get; if not, you hear it in the first seconds.

Names load on first use, so importing the package imports neither torch nor a framework.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from .adapters.accelerate.accelerator import guard_accelerator
    from .adapters.lightning.callback import PrecisionGuard
    from .errors import PrecisionError, PrecisionWarning
    from .policy.devices import device_support, verify_bf16_support
    from .policy.fsdp import fsdp_policy
    from .policy.matmul import set_float32_matmul_precision
    from .policy.precision import Precision
    from .policy.resolve import get_dtype, resolve_precision, set_default_dtype, supported_precisions
    from .report import Finding, Report
    from .validate import validate_param_dtypes

_HOMES = {
    "Finding": "report",
    "Precision": "policy.precision",
    "PrecisionError": "errors",
    "PrecisionGuard": "adapters.lightning.callback",
    "PrecisionWarning": "errors",
    "Report": "report",
    "device_support": "policy.devices",
    "fsdp_policy": "policy.fsdp",
    "get_dtype": "policy.resolve",
    "guard_accelerator": "adapters.accelerate.accelerator",
    "resolve_precision": "policy.resolve",
    "set_default_dtype": "policy.resolve",
    "set_float32_matmul_precision": "policy.matmul",
    "supported_precisions": "policy.resolve",
    "validate_param_dtypes": "validate",
    "verify_bf16_support": "policy.devices",
}

__all__ = [
    "Finding",
    "Precision",
    "PrecisionError",
    "PrecisionGuard",
    "PrecisionWarning",
    "Report",
    "device_support",
    "fsdp_policy",
    "get_dtype",
    "guard_accelerator",
    "resolve_precision",
    "set_default_dtype",
    "set_float32_matmul_precision",
    "supported_precisions",
    "validate_param_dtypes",
    "verify_bf16_support",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
