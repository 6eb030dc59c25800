"""Hand op lists to Gaudi's own autocast. This needs no torch, because importing torch loads Gaudi's library."""

import atexit
import os
import shutil
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

LOWER_VARIABLE = "PT_HPU_AUTOCAST_LOWER_PRECISION_OPS_LIST"
FP32_VARIABLE = "PT_HPU_AUTOCAST_FP32_OPS_LIST"

# A file replaces the default list, so ours must hold the defaults too. These are those of the 1.19 bridge.
_DEFAULTS = {
    LOWER_VARIABLE: """addmm addbmm batch_norm baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d
        conv_transpose3d dot dropout feature_dropout group_norm instance_norm layer_norm leaky_relu linear matmul mean
        mm mul mv softmax log_softmax scaled_dot_product_attention""",
    FP32_VARIABLE: """acos addcdiv asin atan2 bilinear binary_cross_entropy binary_cross_entropy_with_logits cdist cosh
        cosine_embedding_loss cosine_similarity cross_entropy_loss dist div divide embedding embedding_bag erfinv exp
        expm1 hinge_embedding_loss huber_loss kl_div l1_loss log log10 log1p log2 logsumexp margin_ranking_loss mse_loss
        multi_margin_loss multilabel_margin_loss nll_loss pdist poisson_nll_loss pow reciprocal renorm rsqrt sinh
        smooth_l1_loss soft_margin_loss softplus tan topk triplet_margin_loss truediv true_divide""",
}
_ATEN_NAMES = {"cross_entropy": ("cross_entropy_loss",), "div": ("div", "divide", "truediv", "true_divide")}
_MARK = "precision_hooks-ops-"


def hand_over(fp32_ops: Collection[str], low_precision_ops: Collection[str]) -> bool:
    """Write the lists where Gaudi's library will read them. False if it is loaded already, without these lists."""
    wide, low = _aten_names(fp32_ops), _aten_names(low_precision_ops)
    wanted = {LOWER_VARIABLE: (low, wide), FP32_VARIABLE: (wide, low)}
    lists = {
        variable: list(dict.fromkeys(op for op in (*_present(variable), *added) if op not in removed))
        for variable, (added, removed) in wanted.items()
    }
    if all(_MARK in os.environ.get(variable, "") and _present(variable) == ops for variable, ops in lists.items()):
        return True
    if "habana_frameworks.torch" in sys.modules:
        return False
    folder = tempfile.mkdtemp(prefix=_MARK)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for variable, ops in lists.items():
        path = Path(folder, f"{variable}.txt")
        path.write_text("".join(f"{op}\n" for op in ops))
        os.environ[variable] = str(path)
    return True


def _aten_names(ops: Collection[str]) -> list[str]:
    return [name for op in ops for name in _ATEN_NAMES.get(op, (op,))]


def _present(variable: str) -> list[str]:
    """The list that Gaudi would use now: the file that the variable names, or else its default."""
    try:
        return Path(os.environ[variable]).read_text().split()
    except (KeyError, OSError, ValueError):
        return _DEFAULTS[variable].split()
