"""The output's error, its shares, and recommendations; each against a run that uses none of that code."""

import copy
import json
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from integration_tests.support import RUN, Task, write
from precision_hooks import PrecisionError, Report, compare_to_float32, guard_model, recommend_precision
from tests.support import BF16, FP16, ROOT, Moments, Net, Waves, device, finding, llama, python, sentences, stack_of

pytestmark = pytest.mark.filterwarnings("ignore")
RECOMMEND = ("-m", "precision_hooks", "recommend")


def nats(real, exact):
    logs = exact.double().log_softmax(-1)
    return (logs.exp() * (real.double().log_softmax(-1) - logs).square()).sum(-1).mean().sqrt().item()


def relative(real, exact):
    return ((real.double() - exact).norm() / exact.norm()).item()


def offset_llama(**config):
    """Its logits share a large offset, as GPT-2's do."""
    net = llama(use_cache=False, **config)
    net.lm_head = nn.Linear(32, 48)
    nn.init.constant_(net.lm_head.bias, 60.0)
    return net.to(device()).eval()


def compare(net, *args, dtype=BF16, after=lambda result: None):
    with compare_to_float32(net) as comparison, torch.autocast(device(), dtype):
        after(result := net(*args))
    return comparison, result


@pytest.mark.also_on_cuda
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_error_of_logits_is_in_nats_and_the_head_has_its_share(mode):
    net, ids = offset_llama(), sentences(1)[0].to(device())
    exact = net(ids).logits
    with mode():
        comparison, real = compare(net, ids)
    logs, real_logs = exact.double().log_softmax(-1), real.logits.double().log_softmax(-1)
    assert (comparison.output_unit, comparison.output_error) == (
        "nats",
        pytest.approx(nats(real.logits, exact), rel=1e-3),
    )
    assert comparison.table.kl_divergence == pytest.approx(
        (logs.exp() * (logs - real_logs)).sum(-1).mean().item(), rel=1e-2
    )
    assert comparison.table.top_picks_differ == (real.logits.argmax(-1) != exact.argmax(-1)).float().mean().item()
    assert comparison.modules["lm_head"].share > 0.95 and abs(comparison.table.unexplained) < 0.05
    assert comparison.table.groups()[0].name == "lm_head" and 'class="bar"' in comparison.to_html()
    assert Report.from_dict(json.loads(json.dumps(comparison.report.to_dict()))) == comparison.report


def test_an_output_counts_as_logits_only_if_it_feeds_a_softmax():
    net, x = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 10)), torch.randn(64, 8)
    plain, real = compare(net, x)
    scored, _ = compare(net, x, after=lambda y: F.cross_entropy(y.float(), torch.arange(64) % 10).backward())
    assert (plain.output_unit, plain.output_error) == ("relative", pytest.approx(relative(real, net(x)), rel=1e-3))
    assert (scored.output_unit, scored.output_error) == ("nats", pytest.approx(nats(real, net(x)), rel=1e-3))


class Writes(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.conv, self.norm, self.b = nn.Linear(8, 32), nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.Linear(6, 64)

    def forward(self, x):
        x = self.a(x).relu_()
        x[:, :16] *= 1.7
        x = self.norm(self.conv(x.view(-1, 4, 8)))
        return self.b(F.dropout(x + x.mean(1, True).expand_as(x), 0.2))


def test_a_share_is_the_projection_of_the_error_that_one_module_alone_would_cause():
    net, x = nn.Sequential(*(nn.Linear(32, 32) for _ in range(3))), torch.randn(256, 32)
    comparison, real = compare(net, x)
    with torch.no_grad():
        error, value = real.float() - net(x), x
        for at, layer in enumerate(net):
            with torch.autocast("cpu"):
                rounded = layer(value).float()
            caused = net[at + 1 :](rounded) - net[at:](value)
            share, value = ((caused * error).sum() / error.square().sum()).item(), rounded
            assert comparison.modules[str(at)].share == pytest.approx(share, abs=0.002)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_shares_add_up_through_writes_views_and_dropout(dtype):
    assert abs(compare(Writes().requires_grad_(False), torch.randn(256, 8), dtype=dtype)[0].table.unexplained) < 0.03


def test_behind_a_jump_there_are_no_shares():
    comparison, _ = compare(stack_of(2, Moments), torch.randn(64, 8))
    assert "no shares: " in str(comparison) and all(module.share is None for module in comparison.modules.values())


def test_check_with_a_tolerance():
    comparison, _ = compare(offset_llama(), sentences(1)[0])
    comparison.check(tolerance=1)
    with pytest.raises(PrecisionError, match=r"nats, and the tolerance is 0.02; the largest shares: lm_head \d\d"):
        comparison.check(tolerance=0.02)


def test_a_fix_names_only_the_layer_that_needs_it():
    net = stack_of(6, lambda: nn.Sequential(nn.LayerNorm(8)), offset=0.0)
    nn.init.constant_(net.layers[3].mix.bias, 100.0)
    assert "fp32_modules=['layers.3']" in finding(compare(net, torch.randn(64, 8))[0], "amplified-rounding").fix


def error_of(plan, net, run, measure):
    """With nothing of ours but the option."""
    exact, net = run(net), copy.deepcopy(net)
    dtype = BF16 if plan.precision.startswith("bf16") else FP16
    with guard_model(net, **plan.options, fail_on="never"), torch.no_grad(), torch.autocast(device(), dtype):
        return measure(run(net), exact)


@pytest.mark.also_on_cuda
def test_each_plan_is_what_a_run_of_it_gives():
    net, ids = offset_llama(), sentences(1)[0].to(device())
    found = recommend_precision(net, lambda: net(ids, labels=ids).loss, tolerance=0.01, precisions=["bf16-mixed"])
    assert found.best.options == {"precision": "bf16-mixed", "fp32_modules": ["lm_head"]}
    for plan in found.plans[:-1]:
        assert plan.error == pytest.approx(error_of(plan, net, lambda net: net(ids).logits, nats), rel=1e-3)
    layers = 2 * (7 * 32 * 32 + 2 * 16 * 32)
    if device() == "cpu":  # a card's attention may be in float32
        assert found.best.float32_flops == pytest.approx(32 * 48 / (32 * 48 + layers), rel=0.02)
    assert len(str(found).splitlines()) < 40 and "one batch" in str(found) and "<table>" in found._repr_html_()


def test_the_order_of_the_precisions_settles_a_tie_and_float32_is_the_last_resort():
    net, x = Net(), torch.randn(64, 8)
    for order in (["16-mixed", "bf16-true"], ["bf16-true", "16-true"]):
        assert recommend_precision(net, lambda: net(x), precisions=order).best.precision == order[0]
    assert (
        recommend_precision(net, lambda: net(x), tolerance=1e-9, precisions=["bf16-true"]).best.precision == "32-true"
    )


def test_a_float16_overflow_is_cured_where_it_starts():
    net = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(4)))
    net[1][0].weight.data *= 1e5
    x = torch.randn(64, 8)
    found = recommend_precision(net, lambda: net(x), precisions=["16-mixed"])
    assert found.plans[0].error == float("inf") and "overflows" in str(found) and "loss scaler" in str(found)
    assert found.best.float32_flops == 0.25 and found.best.largest < 100
    assert found.best.error == pytest.approx(error_of(found.best, net, lambda net: net(x), relative), rel=1e-3)


def test_the_number_of_runs_does_not_grow_with_the_layers():
    def runs(layers):
        net, calls = offset_llama(num_hidden_layers=layers), []
        recommend_precision(net, lambda: calls.append(1) or net(sentences(1)[0]))
        return len(calls)

    assert max(runs(2), runs(12)) <= 14


@pytest.mark.parametrize("error", [None, KeyboardInterrupt])
def test_the_model_is_left_as_it_was(error):
    def forward():
        if error and len(calls) == 3:
            raise error
        calls.append(random.random())
        return net(x + torch.zeros_like(x).uniform_(0, 1e-9))

    net, x, calls = Waves(), torch.randn(64, 8), []
    net(x).sum().backward()

    def state():
        tensors = [*net.state_dict().values(), *(p.grad for p in net.parameters()), torch.get_rng_state()]
        tables = [(list(vars(module)), len(module._forward_pre_hooks)) for module in net.modules()]
        return [(t.dtype, t.tolist()) for t in tensors], list(map(id, net.parameters())), tables, random.getstate()

    before = state()
    with pytest.raises(error) if error else torch.enable_grad():
        recommend_precision(net, forward, tolerance=1e-4, precisions=["bf16-mixed", "bf16-true"])
    assert state() == before and torch.is_grad_enabled()


class Picks(Net):
    def forward(self, x):
        return super().forward(x).argmax(0)


def on_meta():
    with torch.device("meta"):
        return Net()


@pytest.mark.parametrize(
    ("make", "forward", "settings", "message"),
    [
        (Net, lambda net, batches: torch.ones(1), {}, "never called the model"),
        (Picks, lambda net, batches: net(torch.ones(4, 8)), {}, "no floating-point tensor"),
        (Net, lambda net, batches: net(next(batches)), {}, "differs from one call to the next"),
        (on_meta, None, {}, "meta device"),
        (lambda: Net().to(torch.float8_e4m3fn), None, {}, "quantized"),
        (Net, None, {"tolerance": -1}, "above 0"),
        (Net, None, {"tolerance": "0.1"}, "above 0"),
        (Net, None, {"tolerance": float("nan")}, "above 0"),
        (Net, None, {"precisions": ["64-true"]}, "among bf16-mixed"),
        (Net, None, {"precisions": ["bf61"]}, "bf61"),
    ],
)
def test_bad_input(make, forward, settings, message):
    net, batches = make(), iter(torch.randn(20, 4, 8))
    with pytest.raises(PrecisionError, match=message):
        recommend_precision(net, lambda: forward(net, batches), **settings)


def test_a_sharded_model_is_refused(one_rank):
    from torch.distributed.fsdp import fully_shard

    with pytest.raises(PrecisionError, match="sharded"):
        recommend_precision(net := fully_shard(Net()), lambda: net(torch.ones(1, 8)))


def test_a_lightning_module_gets_its_own_spelling():
    task, x = Task(Net()), torch.randn(64, 8)
    assert "Trainer(callbacks=[PrecisionGuard(precision='bf16-mixed')])" in str(
        recommend_precision(task, lambda: task.net(x))
    )


def test_the_command_writes_a_config_that_ends_the_finding():
    script, quiet = ROOT / "docs/examples/faulty.py", ("--severity", "emulated-precision=off")
    for _ in range(2):  # it may overwrite its own file
        done = python(
            *RECOMMEND, "--precisions", "16-mixed", "bf16-mixed", "--write", "plan.yaml", "--html", "p.html", script
        )
        assert done.returncode == 0 and "change the script to torch.autocast" in done.stdout, done.stderr
    assert '"bf16-mixed"' in Path("plan.yaml").read_text() and "<table>" in Path("p.html").read_text()
    assert "100 steps, no findings" in python(*RUN, "--config", "plan.yaml", *quiet, script).stderr
    Path("plan.yaml").write_text(mine := "exclude: [head]\n")
    refused = python(*RECOMMEND, "--write", "plan.yaml", script)
    assert refused.returncode == 2 and "something else" in refused.stderr and Path("plan.yaml").read_text() == mine


WAYS = {
    "lightning": "trainer_with().fit(Task(net), loader(points(3)))",
    "accelerate": "loop(net, points(3), 'bf16', options=False)",
    "transformers": "hf_trainer(llama(), bf16=True).train()",
    "generate": "llama().bfloat16().generate(sentences(1)[0], max_new_tokens=3)",
}


@pytest.mark.parametrize("way", WAYS)
def test_the_command_under_each_way_in(way):
    imports = "from integration_tests.support import *\nfrom tests.support import *"
    write("train.py", f"{imports}\nnet = stack_of(2, Moments)\n{WAYS[way]}\nprint('went on')")
    done = python(*RECOMMEND, "--write", "plan.yaml", "train.py")
    assert done.returncode == 0 and "Use: " in done.stdout and "went on" not in done.stdout, done.stderr
    after = python(*RUN, "--config", "plan.yaml", "--severity", "emulated-precision=off", "train.py")
    assert "no findings" in after.stderr and "went on" in after.stdout, after.stderr
