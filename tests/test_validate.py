import random
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from precision_hooks import PrecisionError, validate_param_dtypes
from precision_hooks.api import validate
from precision_hooks.observe.model.tensors import read_tensors
from precision_hooks.util.patterns import Patterns
from tests.support import BF16, FP16, FP32, Net, Waves, python


def offenders(model, dtype=BF16, **settings):
    try:
        validate_param_dtypes(model, dtype, **settings)
    except ValueError as error:
        assert isinstance(error, PrecisionError)
        (found,) = error.report.findings
        assert (found.rule, found.severity) == ("param-dtype", "error")
        return list(found.names)
    return []


def mostly_bf16():
    net = Net().to(BF16)
    net.norm.float()
    return net


def test_the_message():
    net = mostly_bf16()
    net.head.half()
    with pytest.raises(ValueError) as caught:
        validate_param_dtypes(net, BF16)
    assert str(caught.value).splitlines() == [
        "error[param-dtype]: 4 parameters are float32 and float16, expected bfloat16",
        "    {norm,head}.{weight,bias}",
        "  evidence: float32: norm.{weight,bias}",
        "  evidence: float16: head.{weight,bias}",
        "  fix: load with dtype=torch.bfloat16 (as in from_pretrained), or cast with model.to(torch.bfloat16); "
        "or if that is meant, pass exclude=['head', 'norm']",
    ]


@pytest.mark.parametrize(
    "exclude", ["norm", ["typo", "orm."], "n*", ["norm.[wb]*"], re.compile("^no"), r"re:m\.", nn.LayerNorm, Net]
)
def test_each_kind_of_pattern(exclude):
    assert offenders(mostly_bf16(), exclude=exclude) == []


@pytest.mark.parametrize("exclude", ["Norm", "orm*", "re:^orm", nn.Linear])
def test_patterns_that_do_not_match(exclude):
    assert offenders(mostly_bf16(), exclude=exclude) == ["norm.weight", "norm.bias"]


@pytest.mark.parametrize(
    "form", [lambda m: m.named_parameters(), lambda m: m.state_dict(), lambda m: list(m.named_parameters())]
)
def test_pairs_and_mappings(form):
    assert offenders(form(torch.compile(mostly_bf16(), backend="eager")), exclude="bias") == ["norm.weight"]


@pytest.mark.parametrize("pattern", ["class:LayerNorm", "class:nn.LayerNorm", "class: torch.nn.LayerNorm"])
def test_a_class_written_as_text(pattern):
    class Mine(nn.LayerNorm):
        pass

    model = nn.Sequential(nn.Linear(2, 2).bfloat16(), nn.LayerNorm(2), Mine(2))
    validate_param_dtypes(model, torch.bfloat16, exclude=pattern)
    with pytest.raises(ValueError, match="4 parameters"):
        validate_param_dtypes(model, torch.bfloat16, exclude=pattern.replace("Layer", "Group"))
    with pytest.raises(ValueError, match="names no class"):
        validate_param_dtypes(model, torch.bfloat16, exclude=f"{pattern}()")


def test_a_tied_tensor_is_named_once_and_excluded_by_any_name():
    net = nn.ModuleDict({"embed": nn.Embedding(4, 4), "head": nn.Linear(4, 4, bias=False)})
    net.head.weight = net.embed.weight
    assert offenders(net) == ["embed.weight"]
    assert offenders(net, exclude="head") == offenders(net, exclude=nn.Linear) == []
    assert offenders(net.state_dict(keep_vars=True), exclude="head") == []


def test_wrappers_leave_no_prefix_but_a_child_called_module_keeps_its_name(one_rank):
    net = nn.ModuleDict({"module": checkpoint_wrapper(mostly_bf16())})
    wrapped = torch.compile(nn.parallel.DistributedDataParallel(net), backend="eager")
    assert offenders(wrapped) == ["module.norm.weight", "module.norm.bias"]
    assert offenders(wrapped, exclude="module.norm.*") == [] != offenders(wrapped, exclude="_orig_mod")


def test_meta_lazy_scripted_and_unusual_tensors():
    class Params4bit(nn.Parameter):
        """bitsandbytes' class of this name may pack its values into a float dtype."""

    odd = nn.Module()
    for name, dtype in {"codes": torch.int8, "phase": torch.complex64, "packed": torch.float8_e4m3fn}.items():
        odd.register_parameter(name, nn.Parameter(torch.zeros(2, dtype=dtype), requires_grad=False))
    odd.four_bit, odd.lazy, odd.meta = (
        Params4bit(torch.zeros(2)),
        nn.LazyLinear(2, bias=False),
        nn.Linear(2, 2, False, "meta"),
    )
    assert offenders(odd) == ["lazy.weight", "meta.weight"] and offenders(odd, FP32) == []
    assert offenders(torch.jit.script(mostly_bf16())) == ["norm.weight", "norm.bias"]


def test_buffers_and_frozen_parameters_on_request():
    net = Waves().to(BF16)
    net.frequencies = net.frequencies.float()
    net.head.float().requires_grad_(False)
    assert offenders(net, trainable_only=True) == [] and offenders(net) == ["head.weight", "head.bias"]
    assert offenders(net, trainable_only=True, buffers=True) == ["frequencies"]


@pytest.mark.parametrize(
    ("model", "dtype", "message"),
    [
        (iter(()), BF16, "no tensors to check .a generator"),
        (nn.GELU(), BF16, "no tensors"),
        (Net().parameters(), BF16, "named_parameters.*but got Parameter"),
        (None, BF16, "but got NoneType"),
        (Net(), "bf17", "unknown dtype"),
    ],
)
def test_bad_input(model, dtype, message):
    with pytest.raises(PrecisionError, match=message):
        validate_param_dtypes(model, dtype)


def test_ten_thousand_offenders_fit_one_screen_and_are_all_in_the_report():
    tensors = {f"block{n}.part{n}": torch.ones(1) for n in range(10_000)}
    with pytest.raises(ValueError) as caught:
        validate_param_dtypes(tensors, BF16)
    assert len(str(caught.value)) < 800 and list(caught.value.report.findings[0].names) == list(tensors)


def test_pytest_shows_the_callers_line():
    Path("test_mine.py").write_text(
        "import torch, precision_hooks\n"
        "def test_mine():\n"
        "    precision_hooks.validate_param_dtypes(torch.nn.Linear(1, 1), torch.bfloat16)\n"
    )
    out = python("-m", "pytest", "test_mine.py").stdout
    assert "test_mine.py:3: PrecisionValueError" in out and "validate.py" not in out


class Special(nn.Module):
    pass


def random_graph(rng):
    """Shared modules, tied tensors and cycles, and sometimes a chain 2,000 deep."""
    modules = [rng.choice([nn.Module, nn.Module, Special])() for _ in range(rng.randint(1, 6))]
    tensors = [nn.Parameter(torch.zeros(1, dtype=rng.choice([BF16] * 6 + [FP32, FP16]))) for _ in range(5)]
    for module in modules:
        for key in rng.sample("abc", rng.randint(0, 2)):
            module.add_module(key, rng.choice([*modules, None]))
        module.register_parameter(rng.choice("xy"), rng.choice(tensors))
    for _ in range(2000 if rng.random() < 0.03 else 0):
        modules.insert(0, nn.ModuleDict({"d": modules[0]}))
    return modules[0]


def plain_walk(root, exclude):
    wrong, excused, stack = set(), set(), [("", [root])]
    while stack:
        prefix, path = stack.pop()
        for key, tensor in path[-1]._parameters.items():
            if tensor.dtype != BF16:
                (excused if exclude.match([prefix + key], map(type, path)) else wrong).add(tensor)
        stack += [
            (f"{prefix}{k}.", [*path, m]) for k, m in path[-1]._modules.items() if m is not None and m not in path[-8:]
        ]
    return len(wrong - excused)


def test_the_fast_path_agrees_with_a_plain_walk(monkeypatch):
    rng, close_looks = random.Random(0), []
    monkeypatch.setattr(validate, "read_tensors", lambda *args: close_looks.append(1) or read_tensors(*args))
    for _ in range(400):
        root, exclude = random_graph(rng), rng.sample(["a.", "b.x", "*c.y", "y", Special], rng.randint(0, 2))
        assert len(offenders(root, exclude=exclude)) == plain_walk(root, Patterns(exclude))
    assert 20 < len(close_looks) < 300
