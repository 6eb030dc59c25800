"""`keep_fp32` under the real frameworks."""

import copy
import pickle

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn

from integration_tests.support import Task, fit, loader, loop, trainer_with
from precision_hooks import PrecisionGuard
from tests.support import BF16, FP32, Net, Waves, adamw, language_loss, llama, points, rules, sentences, weights

TRUE = {"precision": "bf16-true"}


def at_start(seen):
    return LambdaCallback(on_train_start=lambda trainer, task: seen.update(weights(task.net)))


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_values_pass_through_the_cast_exactly(precision):
    net, seen = Net(), {}
    before = weights(net)
    task = Task(net, optimizer=adamw(eps=1e-3))
    report = fit(task, points(3), at_start(seen), precision=precision, options={"keep_fp32": "up"})
    assert torch.equal(seen["up.weight"], before["up.weight"]) and seen["head.weight"].dtype != FP32
    assert report.changes == ["keeps 2 tensors in float32"] and "param-dtype" not in rules(report)


def test_a_kept_module_equals_casts_by_hand():
    net = Net()
    by_hand = copy.deepcopy(net).to(BF16)
    by_hand.up = copy.deepcopy(net.up)
    trainer_with(PrecisionGuard(keep_fp32="net.up"), **TRUE).validate(Task(net), loader(points(1)), verbose=False)
    x = points(1, BF16)[0][0]
    assert torch.equal(net(x), by_hand.head(nn.functional.gelu(by_hand.norm(by_hand.up(x.float()).to(BF16)))))


class Mixed(nn.Module):
    """Uses tensors of its own, and of a child that it never calls, between its children."""

    def __init__(self):
        super().__init__()
        self.embed, self.waves = nn.Embedding(4, 8), Waves()
        self.projection, self.scale = nn.Parameter(torch.eye(8)), nn.Parameter(torch.tensor(1.0))
        self.gains = nn.ParameterList([torch.ones(8)])
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))

    def forward(self, x):
        x = (x + self.embed(torch.arange(len(x), device=x.device) % 4)) @ self.projection * self.gains[0] * self.scale
        return self.waves(self.normed(self.layer(x[None])[0]))


@pytest.mark.parametrize(
    "keep",
    [
        *(
            "embed",
            "projection",
            "scale",
            "gains",
            "bias",
            "frequencies",
            "running_",
            "original0",
            "*.norm?",
            "net.layer",
        ),
        *("in_proj", "out_proj", "stats.weight", "net.", nn.LayerNorm, nn.Linear, Waves, ["projection", "linear1"]),
    ],
    ids=str,
)
@pytest.mark.also_on_cuda(keep=["embed", "running_", "net.layer", nn.LayerNorm])
def test_the_model_still_runs_whatever_is_kept(keep):
    task = Task(Mixed())
    report = fit(task, points(4), options={"keep_fp32": keep}, **TRUE)
    assert task.losses[-1] < task.losses[0] and not {"unused-pattern", "param-dtype"} & set(rules(report))
    with torch.no_grad():
        assert task.net.eval()(points(1, BF16)[0][0]).isfinite().all()


def test_the_model_pickles_copies_compiles_and_loads_elsewhere():
    net, ids = llama(), sentences(1)[0]
    fit(Task(net, language_loss), sentences(2), options={"keep_fp32": ["norm", "inv_freq", "o_proj"]}, **TRUE)
    expected = net.eval()(ids).logits
    torch._dynamo.reset()
    for other in (copy.deepcopy(net), pickle.loads(pickle.dumps(net)), torch.compile(net, backend="aot_eager")):
        assert torch.equal(other(ids).logits, expected)
    assert not llama().load_state_dict(net.state_dict()).missing_keys
    assert copy.deepcopy(net).float()(ids).logits.dtype == FP32 and net(ids).logits.dtype == BF16


@pytest.mark.parametrize("built_late", [False, True])
def test_resuming_keeps_exact_values_and_float32_state(built_late):
    class Late(Task):
        def configure_model(self):
            self.net = self.net or Net()

    saving = LambdaCallback(on_train_end=lambda trainer, _: trainer.save_checkpoint("last.ckpt"))
    first, second, seen = Late(None if built_late else Net()), Late(None if built_late else Net()), {}
    report = fit(first, points(3), saving, options={"keep_fp32": "norm"}, **TRUE)
    assert any("came in already rounded" in change for change in report.changes) == built_late
    fit(second, points(3), at_start(seen), options={"keep_fp32": "norm"}, ckpt_path="last.ckpt", max_epochs=2, **TRUE)
    assert torch.equal(seen["norm.weight"], first.net.norm.weight)
    assert second.trainer.optimizers[0].state[second.net.norm.weight]["exp_avg"].dtype == FP32
    assert len(second.net.norm._forward_pre_hooks) == 1


def test_a_bf16_checkpoint_under_accelerate_is_cast_up_and_said_to_be():
    run = loop(Net().to(BF16), points(4, BF16), optimizer=adamw(1e-3), options={"keep_fp32": nn.LayerNorm})
    assert "cast 2 tensors up to float32 that came in already rounded (norm.{weight,bias})" in run.report.headline
    assert run.optimizer.state[run.net.norm.weight]["exp_avg"].dtype == FP32 and (run.net.norm.weight != 1).all()
    assert (run.report.precision, rules(run.report)) == ("bf16-true", [])


def test_in_a_mixed_run_there_is_nothing_to_do():
    net = Net()
    report = fit(Task(net), points(2), precision="bf16-mixed", options={"keep_fp32": "norm"})
    assert not net.norm._forward_pre_hooks and report.changes == [] and "keeps" not in report.headline
