"""The precision you asked for is the precision you get; if not, you hear it in the first seconds.

Names load on first use, so importing the package imports neither torch nor a framework.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.4.0"

if TYPE_CHECKING:
    from .adapters.accelerate.accelerator import guard_accelerator as guard_accelerator
    from .adapters.precision_guard import PrecisionGuard as PrecisionGuard
    from .adapters.pytorch.model import guard_model as guard_model
    from .api.compare import compare_to_float32 as compare_to_float32
    from .api.implementations import compare_implementations as compare_implementations
    from .report.parity import Parity as Parity
    from .api.rollout import compare_rollout as compare_rollout
    from .report.rollout import Rollout as Rollout
    from .api.recommend import recommend_precision as recommend_precision
    from .report.recommendation import Plan as Plan, Recommendation as Recommendation
    from .enforce.sharded import shard_fp32_modules as shard_fp32_modules
    from .errors import PrecisionError as PrecisionError, PrecisionWarning as PrecisionWarning
    from .policy.devices import device_support as device_support, verify_bf16_support as verify_bf16_support
    from .policy.fsdp import fsdp_policy as fsdp_policy
    from .policy.matmul import set_float32_matmul_precision as set_float32_matmul_precision
    from .policy.precision import Precision as Precision
    from .policy.resolve import get_dtype as get_dtype, resolve_precision as resolve_precision
    from .policy.resolve import set_default_dtype as set_default_dtype, supported_precisions as supported_precisions
    from .report import Finding as Finding, Report as Report
    from .api.validate import validate_param_dtypes as validate_param_dtypes
else:
    _EXPORTS = {
        "adapters.accelerate.accelerator": ["guard_accelerator"],
        "adapters.precision_guard": ["PrecisionGuard"],
        "adapters.pytorch.model": ["guard_model"],
        "api.compare": ["compare_to_float32"],
        "api.implementations": ["compare_implementations"],
        "report.parity": ["Parity"],
        "api.rollout": ["compare_rollout"],
        "report.rollout": ["Rollout"],
        "api.recommend": ["recommend_precision"],
        "report.recommendation": ["Plan", "Recommendation"],
        "enforce.sharded": ["shard_fp32_modules"],
        "errors": ["PrecisionError", "PrecisionWarning"],
        "policy.devices": ["device_support", "verify_bf16_support"],
        "policy.fsdp": ["fsdp_policy"],
        "policy.matmul": ["set_float32_matmul_precision"],
        "policy.precision": ["Precision"],
        "policy.resolve": ["get_dtype", "resolve_precision", "set_default_dtype", "supported_precisions"],
        "report": ["Finding", "Report"],
        "api.validate": ["validate_param_dtypes"],
    }
    _HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
