"""`fp32_modules` under the real frameworks."""

import copy
import functools
import json
import pickle
from pathlib import Path

import lightning
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from integration_tests.by_hand import Spy, cast_by_hand
from integration_tests.support import RUN, Task, fit, loop
from precision_hooks import PrecisionError, PrecisionGuard
from tests.support import (
    BF16,
    FP32,
    Net,
    adamw,
    finding,
    language_loss,
    llama,
    points,
    python,
    rules,
    sentences,
    squared_error,
)

pytestmark = pytest.mark.filterwarnings("ignore::precision_hooks.PrecisionWarning", "ignore:.*deprecated")
each_precision = pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
CHOSEN = ["block.1", "block.2"]


class Gram(nn.Module):
    """Has a matmul, and no tensors."""

    def __init__(self, breaks_graph=False):
        super().__init__()
        self.breaks_graph = breaks_graph

    def forward(self, x):
        scores = x.T @ x
        if self.breaks_graph:
            torch._dynamo.graph_break()
        return x @ scores.softmax(-1)


class Deep(nn.Module):
    def __init__(self, reentrant=None, breaks_graph=False):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.head, self.reentrant = nn.Linear(8, 8), nn.Linear(8, 1), reentrant
        inner = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU())
        self.block = nn.Sequential(nn.Linear(8, 8), inner, Gram(breaks_graph))

    def forward(self, x):
        x = self.up(x)
        x = self.block(x) if self.reentrant is None else checkpoint(self.block, x, use_reentrant=self.reentrant)
        return self.head(x)


def assert_same_bits(net, other):
    for ours, theirs in zip(net.parameters(), other.parameters(), strict=True):
        torch.testing.assert_close((ours, ours.grad), (theirs, theirs.grad), atol=0, rtol=0)


def under_fabric(net, precision, patterns=(), **compiling):
    """The loss of one batch. The gradients are left on the model."""
    guard = PrecisionGuard(fp32_modules=patterns, fail_on="never")
    fabric = lightning.Fabric(accelerator="cpu", precision=precision, callbacks=[guard])
    if compiling:
        torch._dynamo.reset()
        net.compile(backend="aot_eager", **compiling)
    fabric.backward(loss := squared_error(fabric.setup_module(net), points(1)[0]))
    guard.close()
    return loss.item()


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-true"])
@pytest.mark.parametrize("reentrant", [None, True, False])
def test_training_equals_casts_by_hand(precision, reentrant):
    def task(net):
        return Task(net, optimizer=adamw(eps=1e-3))

    guarded, by_hand, plain = task(Deep(reentrant)), task(cast_by_hand(Deep(reentrant), *CHOSEN)), task(Deep())
    report = fit(guarded, points(4), options={"fp32_modules": CHOSEN}, precision=precision)
    for other in (by_hand, plain):
        fit(other, points(4), precision=precision)
    assert guarded.losses == by_hand.losses != plain.losses
    assert_same_bits(guarded, by_hand)
    assert not {"precision-ignored", "param-dtype", "unused-pattern"} & set(rules(report))
    assert "computes 2 modules in float32 (net.block." in report.headline
    assert ("keeps 4 tensors" in report.headline) == precision.endswith("true")


@each_precision
@pytest.mark.parametrize(
    ("reentrant", "breaks_graph"), [(None, False), (True, False), (False, False), (None, True), (False, True)]
)
def test_compiled_code_equals_casts_by_hand(precision, reentrant, breaks_graph):
    net, by_hand = Deep(reentrant, breaks_graph), cast_by_hand(Deep(reentrant, breaks_graph), *CHOSEN)
    loss = under_fabric(net, precision, CHOSEN, fullgraph=not breaks_graph)
    assert loss == under_fabric(by_hand, precision, fullgraph=not breaks_graph)
    assert_same_bits(net, by_hand)


@pytest.mark.parametrize(("mode", "dtype"), [("bf16", FP32), ("no", BF16)])
def test_accelerate_equals_casts_by_hand(mode, dtype):
    net, by_hand = Deep().to(dtype), cast_by_hand(Deep().to(dtype), *CHOSEN)
    for name in CHOSEN:
        by_hand.get_submodule(name).to(dtype).inner.float()
    run = loop(net, points(4, dtype), mode, options={"fp32_modules": CHOSEN})
    assert run.losses == loop(by_hand, points(4, dtype), mode, options=False).losses and rules(run.report) == []
    assert run.report.precision == ("bf16-mixed" if mode == "bf16" else "bf16-true")


def test_the_root_is_out_of_accelerates_autocast_too():
    class Root(Net):
        def forward(self, x):
            assert not torch.is_autocast_enabled("cpu")
            return super().forward(x)

    run = loop(Root(), points(4), "bf16", options={"fp32_modules": Root})
    assert rules(run.report) == [] and run.report.changes == ["computes 1 module in float32 (the model)"]
    assert run.accelerator.unwrap_model(run.net, keep_fp32_wrapper=False)(points(1)[0][0]).dtype == FP32


@each_precision
@pytest.mark.parametrize("pattern", ["net", nn.Linear, Task], ids=str)
def test_a_run_with_only_float32_matmuls_is_sound(precision, pattern):
    report = fit(Task(Net()), points(4), options={"fp32_modules": pattern}, precision=precision)
    assert not {"precision-ignored", "param-dtype"} & set(rules(report)) and report.not_checked == []


def test_missing_autocast_elsewhere_is_still_an_error():
    def bypass(net, batch):
        return squared_error(functools.partial(Net.forward, net), batch)

    report = loop(Net(), points(4), "bf16", loss=bypass, options={"fp32_modules": "up"}).report
    assert finding(report, "precision-ignored").severity == "error"


@each_precision
def test_a_pattern_must_match_a_module(precision):
    task, patterns = Task(Net()), ["dropout", "net.norm.", "up.weight", "typo", nn.Conv2d]
    report = fit(task, points(1), options={"fp32_modules": patterns}, precision=precision)
    assert "in fp32_modules, 'up.weight', 'typo', Conv2d matched no module" in str(finding(report, "unused-pattern"))
    assert task.net.up.weight.dtype == task.net.head.weight.dtype


def test_keep_fp32_beside_it_still_changes_nothing_in_a_mixed_run():
    tasks = [Task(Deep()), Task(Deep())]
    for task, keep in zip(tasks, ([], ["norm", "block.1.1"]), strict=True):
        fit(task, points(2), options={"fp32_modules": "head", "keep_fp32": keep}, precision="bf16-mixed")
    assert tasks[0].losses == tasks[1].losses


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_autocast_comes_back_when_forward_raises(error):
    class Failing(nn.Linear):
        def forward(self, x):
            if len(x) == 1:
                raise error
            return super().forward(x)

    under_fabric(net := Failing(8, 1), "bf16-mixed", Failing)
    with torch.autocast("cpu", BF16):
        with pytest.raises(error):
            net(torch.ones(1, 8))
        assert torch.is_autocast_enabled("cpu") and net(torch.ones(2, 8, dtype=BF16)).dtype == FP32


@each_precision
def test_it_survives_a_second_fit_a_copy_and_a_pickle(precision):
    task, by_hand = Task(Deep()), Task(cast_by_hand(Deep(), *CHOSEN))
    for other in (lambda net: net, copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net)), lambda net: net):
        task.net = other(task.net)
        with torch.autocast("cpu", BF16, enabled=precision == "bf16-mixed"):
            x = points(1, task.net.up.weight.dtype)[0][0]
            assert not task.losses or torch.equal(task.net(x), by_hand.net(x))
        fit(task, points(1), options={"fp32_modules": CHOSEN}, precision=precision)
        fit(by_hand, points(1), precision=precision)
    assert task.losses == by_hand.losses and len(task.net.block[2]._forward_pre_hooks) == 1


def test_a_later_guard_names_the_casts_or_replaces_them():
    task = Task(nn.Sequential(nn.Linear(8, 1), spy := Spy()))
    fit(task, points(1), options={"fp32_modules": Spy}, precision="bf16-mixed")
    assert fit(task, points(1), precision="bf16-mixed").changes == ["computes 1 module in float32 (net.1)"]
    assert spy.seen == {(FP32, False)}
    fit(task, points(1), options={"fp32_modules": "net.0"}, precision="bf16-mixed")
    assert (FP32, True) in spy.seen and "forward" not in vars(spy)


@pytest.mark.parametrize(
    ("precision", "pattern"), [("bf16-mixed", "rotary_emb"), ("bf16-true", "self_attn"), ("bf16-true", "re:model$")]
)
def test_a_llama_trains_and_compiles_whole(precision, pattern):
    net, ids = llama(tie_word_embeddings=True, num_hidden_layers=1), sentences(1)[0]
    net.gradient_checkpointing_enable()
    task = Task(net, language_loss)
    report = fit(task, sentences(3), options={"fp32_modules": pattern}, precision=precision)
    assert task.losses[-1] < task.losses[0] and not {"precision-ignored", "param-dtype"} & set(rules(report))
    net.model.embed_tokens._forward_hooks.clear()  # checkpointing has left one, which only a new dynamo can trace
    torch._dynamo.reset()
    with torch.no_grad(), torch.autocast("cpu", BF16, enabled=precision == "bf16-mixed"):
        whole = torch.__version__ >= "2.13" or pattern != "re:model$"  # before that, a ModelOutput breaks the graph
        assert torch.equal(torch.compile(net.eval(), backend="eager", fullgraph=whole)(ids).logits, net(ids).logits)


def test_torchscript_is_refused_unless_a_python_module_around_it_is_chosen():
    task = Task(Net())
    task.net.norm = torch.jit.script(task.net.norm)
    with pytest.raises(PrecisionError, match=r"fp32_modules needs casts around net\.norm .*TorchScript"):
        fit(task, points(1), options={"fp32_modules": "norm"}, precision="bf16-mixed")
    fit(task, points(1), options={"fp32_modules": "net"}, precision="bf16-mixed")
    assert len(task.losses) == 1


def test_the_flag_repeats_and_beats_the_config_file():
    Path("train.py").write_text(
        "from accelerate import Accelerator\n"
        "from tests.support import Net\n"
        "accelerator = Accelerator(cpu=True, mixed_precision='bf16')\n"
        "net = accelerator.prepare(Net())\n"
    )
    Path("precision.yaml").write_text("fp32_modules: [norm]\nreport_path: report.json\n")
    result = python(*RUN, "--config", "precision.yaml", "--fp32-modules", "up", "--fp32-modules", "head", "train.py")
    assert result.returncode == 0, result.stderr
    assert json.loads(Path("report.json").read_text())["changes"] == ["computes 2 modules in float32 ({up,head})"]
