"""Whether a module would still round if it got float32 inputs and no autocast. Only its source can tell."""

import ast
import functools
import linecache
import re
from collections.abc import Iterable

from torch import nn

from ..facts import Named, OpCall
from ..util.source import code_of

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_SETTINGS = re.compile(r"(.*\.)?(self|config|cfg|args|opt|hparams)")  # their `.dtype` is a setting, and no tensor's


def casts_down_by_itself(calls: Iterable[OpCall]) -> bool:
    """For the calls at which rounding came in. If so, `fp32_modules` would not cure it, and is not to be offered."""
    for call in calls:
        if _is_stock_layer(call.site.module):  # the line is its caller's
            continue
        around = _nodes_around(call.site.line)
        if _enters_autocast(around) or (call.name == "cast" and not _follows_a_tensor(around)):
            return True
    return False


def _is_stock_layer(module: Named | None) -> bool:
    def is_layer(cls: type) -> bool:
        return cls.__module__.startswith("torch.nn.") and not issubclass(cls, _CONTAINERS)

    return module is not None and any(map(is_layer, module.classes))


def _nodes_around(line: str) -> list[ast.stmt]:
    """The statements that hold the line, from its function inwards."""
    path, _, number = line.rpartition(":")
    if not code_of(line):
        return []
    statements = _statements("".join(linecache.getlines(path)))
    around = [each for each in statements if each.lineno <= int(number) <= (each.end_lineno or each.lineno)]
    functions = [at for at, each in enumerate(around) if isinstance(each, ast.FunctionDef)]
    return around[functions[-1] :] if functions else around


@functools.lru_cache(8)
def _statements(source: str) -> list[ast.stmt]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.stmt)]
    except (SyntaxError, ValueError):  # a notebook's cell may hold magics
        return []


def _enters_autocast(around: list[ast.stmt]) -> bool:
    blocks: list[ast.expr] = []
    for statement in around:
        if isinstance(statement, ast.With):
            blocks += [item.context_expr for item in statement.items]
        elif isinstance(statement, ast.FunctionDef):
            blocks += statement.decorator_list
    autocasts = [text for text in map(ast.unparse, blocks) if "autocast(" in text]
    return bool(autocasts) and "enabled=False" not in autocasts[-1]


def _follows_a_tensor(around: list[ast.stmt]) -> bool:
    """As `x.to(weight.dtype)` does, also through a variable. In doubt it does not: the fix by hand always works."""
    if not around:
        return False
    assignments = [node for node in ast.walk(around[0]) if isinstance(node, ast.Assign) and _reads_dtype(node.value)]
    variables = {name for node in assignments for target in node.targets for name in _names(target)}
    statement = around[-1]
    if re.search(r"\.(half|bfloat16)\(\)|\.(to|type)\((dtype=)?torch\.(b?float16|half)", ast.unparse(statement)):
        return False
    return _reads_dtype(statement) or any(_is_cast_like(node, variables) for node in ast.walk(statement))


def _reads_dtype(tree: ast.AST) -> bool:
    owners = (node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute) and node.attr == "dtype")
    return any(not _SETTINGS.fullmatch(ast.unparse(owner)) for owner in owners)


def _is_cast_like(node: ast.AST, dtype_variables: set[str]) -> bool:
    """`a.type_as(b)`, `a.to(b)` for a tensor `b`, or a call that is given one of the variables."""
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
        return False
    arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
    given = [argument.id for argument in arguments if isinstance(argument, ast.Name)]
    if node.func.attr == "type_as" or not dtype_variables.isdisjoint(given):
        return True
    return node.func.attr == "to" and any(name.islower() and not re.search("type|device|16", name) for name in given)


def _names(tree: ast.AST) -> list[str]:
    return [node.id for node in ast.walk(tree) if isinstance(node, ast.Name)]
