"""Op lists: their files, and the names that Gaudi, ATen and Python give to the same op.

Reading needs no torch, because Gaudi's library must be given the lists before torch loads it.
"""

import functools
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from ..errors import PrecisionValueError, unknown
from ..util.files import read_text

_ALIASES = {
    "iadd": "add_",
    "isub": "sub_",
    "imul": "mul_",
    "idiv": "div_",
    "itruediv": "div_",
    "ipow": "pow_",
    "radd": "add",
    "rmul": "mul",
    "rpow": "pow",
    "rmatmul": "matmul",
    "truediv": "div",
    "rdiv": "div",
    "rtruediv": "div",
    "divide": "div",
    "true_divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "concat": "cat",
    "concatenate": "cat",
    "cross_entropy_loss": "cross_entropy",
    "logsigmoid": "log_sigmoid",
    "linalg_matmul": "matmul",
    "special_softmax": "softmax",
    "special_log_softmax": "log_softmax",
    "special_logsumexp": "logsumexp",
}
_NAMESPACES = re.compile(r"^(aten::|(torch\.)?(ops\.aten\.|nn\.functional\.|tensor\.)?|f\.)(?=\w+$)")


class ListedOp(NamedTuple):
    name: str
    origin: str  # the file and line, or nothing for a name given directly


def canonical(name: str) -> str:
    """One name for an op, whether a user lists it or torch calls it."""
    name = _NAMESPACES.sub("", name.strip().lower())
    if name.startswith("__") and name.endswith("__"):
        name = name[2:-2]
    return _ALIASES.get(name, name)


def read_ops(value: object) -> list[ListedOp]:
    """The ops in a list of names and paths. One name or one path may stand alone."""
    if value is None:
        return []
    items = value if isinstance(value, Iterable) and not isinstance(value, str | bytes | dict) else [value]
    listed: list[ListedOp] = []
    for item in items:
        if not isinstance(item, str | os.PathLike):
            raise PrecisionValueError(
                f"an op is given by its name, or by the path of a file of names, not {item!r:.60}"
            )
        if isinstance(item, str) and re.fullmatch(r"\w+", name := canonical(item)) and not _is_file_not_op(item):
            listed.append(ListedOp(name, ""))
            continue
        for number, line in enumerate(read_text(item).split("\n"), start=1):
            if name := canonical(line.partition("#")[0]):
                listed.append(ListedOp(name, f"{os.fspath(item)}, line {number}: "))
    return listed


def parse_ops(value: object) -> tuple[str, ...]:
    """The canonical names in a list, each checked against the ops that torch has."""
    listed = read_ops(value)
    for name, origin in listed:
        if name not in _known():
            raise PrecisionValueError(f"{origin}{unknown('op', name, _known(), list_all=False)}")
    return tuple(dict.fromkeys(op.name for op in listed))


def _is_file_not_op(text: str) -> bool:
    return os.path.isfile(text) and canonical(text) not in _known()


@functools.cache
def _known() -> frozenset[str]:
    import torch

    functions = [f for group in torch.overrides.get_overridable_functions().values() for f in group]
    names = {getattr(f, "__name__", "") for f in functions} | {"scaled_dot_product_attention", "hardswish"}
    names |= {name for name in dir(torch.nn.functional) if name.islower() and hasattr(torch.ops.aten, name)}
    return frozenset(canonical(name) for name in names if name) - {"get", "set", "backward", "getitem", "setitem"}
