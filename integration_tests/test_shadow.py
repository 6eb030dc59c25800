"""The float32 shadow under real guards: what it covers, what it tells, and that its fixes work."""

import ast
import copy
import json
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from integration_tests import sizes
from integration_tests.support import Task, fit, fp16_plugin, loop
from precision_hooks import Report, compare_to_float32, guard_model
from precision_hooks.observe import passes as budget
from precision_hooks.shadow.recorder import Recorder
from tests.shadow.cases import waves
from tests.support import BF16, FP16, FP32, Moments, Net, finding, points, rules, squared_error, stack_of


def with_timesteps(dtype):
    def loss(net, batch):
        time = (1000 * torch.rand(32, device="cpu")).to(dtype)
        return squared_error(net, (batch[0] + waves(time, 4).to(batch[0].device), batch[1]))

    return loss


class Encoder(nn.Module):
    """Frozen, and too large for float16 inside."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8)
        self.requires_grad_(False)
        self.up.weight *= 1e3
        self.down.weight *= 1e3

    def encode(self, x):
        return self.norm(self.down(self.up(x)))

    forward = encode


def on_latents(encoder, dtype=FP16):
    def loss(net, batch):
        with torch.no_grad():
            latents = encoder.encode(batch[0].to(dtype)).float().nan_to_num(0.0)
        return squared_error(net, (latents, batch[1]))

    return loss


@pytest.fixture
def passes(monkeypatch):
    finished, finish = [], Recorder.finish
    monkeypatch.setattr(Recorder, "finish", lambda *args, **how: finished.append(finish(*args, **how)) or finished[-1])
    return finished


# What it covers


@pytest.mark.also_on_cuda
def test_the_loss_code_before_the_model_is_covered_and_the_fix_names_the_cast():
    found = finding(loop(Net(), points(3), "bf16", loss=with_timesteps(BF16)).report, "amplified-rounding")
    assert re.fullmatch(r"cos turned an error of 0\.\d+% into \d\d%", found.message) and "fp32_modules" not in found.fix
    line = re.search(r"float32 from \S*test_shadow.py:(\d+) up to cos", found.fix)[1]
    assert ".to(dtype)" in Path(__file__).read_text().splitlines()[int(line) - 1]
    assert rules(loop(Net(), points(3), "bf16", loss=with_timesteps(FP32)).report) == []


def test_a_frozen_encoder_that_the_framework_never_saw_is_covered_and_the_fix_works():
    found = finding(loop(Net(), points(3), loss=on_latents(Encoder().half())).report, "hidden-overflow")
    assert (found.model, found.names) == ("Encoder", ("down",)) and "nan_to_num hid it" in found.message
    assert found.fix.startswith("keep Encoder and its input in float32")
    assert rules(loop(Net(), points(3), loss=on_latents(Encoder(), FP32)).report) == []


@pytest.mark.parametrize("steps", [1, 3])
def test_one_pass_is_shadowed(steps, passes):
    assert rules(loop(stack_of(1, Moments), points(steps), "bf16").report) == ["amplified-rounding"]
    assert rules(fit(Task(stack_of(1, Moments)), points(steps), precision="bf16-mixed")) == ["amplified-rounding"]
    assert len(passes) == 2


SHADOW_RULES = ("amplified-rounding", "hidden-overflow", "decision-rounded", "result-rounded")


@pytest.mark.parametrize("options", [{"compare": "off"}, {"severity": dict.fromkeys(SHADOW_RULES, "off")}])
def test_it_can_be_turned_off(options, passes):
    assert rules(loop(stack_of(1, Moments), points(3), "bf16", options=options).report) == passes == []


def test_long_work_before_the_model_does_not_use_up_the_pass(monkeypatch):
    def loss(net, batch):
        with torch.no_grad():
            for _ in range(10):
                net(batch[0])
        torch.clear_autocast_cache()  # Lightning 2.4 leaves the cache on, and these casts have no gradient
        return squared_error(net, batch)

    monkeypatch.setattr(budget, "_MOST_OPS_AHEAD", 20)
    report = fit(Task(stack_of(2, Moments), loss), points(3), precision="bf16-mixed")
    assert (rules(report), report.not_checked) == (["amplified-rounding"], [])


def test_the_updates_of_further_optimizers_do_not_use_up_the_pass(monkeypatch):
    monkeypatch.setattr(budget, "_MOST_OPS_AHEAD", 40)
    net = Net().to(BF16)
    optimizers = [torch.optim.AdamW([parameter], lr=1e-2) for parameter in net.parameters()]
    with guard_model(net, optimizers) as guard:
        for x, y in points(4, BF16):
            time = (1000 * torch.rand(32)).to(BF16)
            squared_error(net, (x + waves(time, 4).to(BF16), y)).backward()
            for optimizer in optimizers:
                optimizer.step()
    assert any(found.message.startswith("cos turned") for found in guard.report.findings)


def test_a_pass_that_is_cut_short_is_listed(monkeypatch):
    monkeypatch.setattr(budget, "_MOST_OPS_AHEAD", 5)
    monkeypatch.setattr(budget, "_MOST_OPS", 5)
    report = fit(Task(Net()), points(3), precision="bf16-mixed")
    assert re.fullmatch(
        r".*amplified-rounding, hidden-overflow.*: a pass had more ops than are watched", *report.not_checked
    )


@pytest.mark.parametrize("compare", ["light", "full"])
def test_code_beside_a_compiled_model_is_covered_and_nothing_compiles_again(compare):
    def run(options):
        torch.manual_seed(0)
        torch.compiler.reset()
        graphs = []
        net = torch.compile(Net(), backend=lambda graph, inputs: graphs.append(graph) or graph)
        done = loop(net, points(5), "bf16", loss=with_timesteps(BF16), options=options)
        return done.losses, len(graphs), done.report

    *guarded, report = run({"compare": compare})
    assert guarded == [*run(False)[:2]] and bool(report.not_checked) == (torch.__version__ < "2.13")
    assert rules(report) == ["amplified-rounding"] or (torch.__version__ < "2.13" and rules(report) == [])


# One cause is one finding


def test_eighty_equal_layers_give_one_finding():
    found = finding(loop(stack_of(80, Moments), points(2), "bf16").report, "amplified-rounding")
    assert found.names == tuple(f"layers.{at}.norm" for at in range(80)) and "fp32_modules=['norm']" in found.fix


class Rotary(nn.Module):
    def forward(self, x):
        angles = (torch.arange(1024.0)[:, None] @ torch.logspace(0, -2, 4)[None]).float()
        return x * torch.cat([angles.cos(), angles.sin()], 1)[-len(x) :].to(x.dtype)


@pytest.mark.parametrize(
    ("name", "source"),
    [("alibi_from_absolute_positions", "the cast to bfloat16"), ("offset_keys_in_attention_with_padding", "linear")],
)
def test_attentions_error_is_traced_to_its_bias_or_to_its_keys(name, source):
    net, x = sizes.CASES[name].make(sizes.TOY, True)
    with compare_to_float32(net) as comparison, torch.autocast("cpu"):
        net(x)
    assert f"the rounding came in with {source}" in str(finding(comparison, "amplified-rounding"))


def test_rounded_positions_are_told_once():
    report = loop(nn.Sequential(Rotary(), Net()), points(3), "bf16").report
    assert rules(report) == ["integers-rounded"] and "cos in" in str(finding(report, "integers-rounded").evidence)


def test_a_rounded_batch_is_told_once():
    def loss(net, batch):
        angles = batch[2][:, None] * torch.logspace(0, -3, 8)
        return squared_error(net, (batch[0] + angles.cos(), batch[1]))

    batches = [(*points(1)[0], torch.arange(968.0, 1000))] * 3
    report = fit(Task(Net(), loss), batches, precision="bf16-true")
    assert "amplified-rounding" not in rules(report) and "cos " in str(finding(report, "input-rounded").evidence)


# The full comparison


@pytest.mark.also_on_cuda
def test_the_full_comparison_is_in_the_report_and_changes_nothing():
    def run(options):
        torch.manual_seed(0)
        return loop(Net(dropout=0.2), points(4), "bf16", options=options)

    full = run({"compare": "full", "report_path": "report.json"})
    assert full.losses == run(False).losses and full.report.not_checked == []
    table = Report.from_dict(json.loads(Path("report.json").read_text())).comparison
    assert table == full.report.comparison and table.loss == full.losses[0] and table.gradient_cosine > 0.99
    assert "by their share of the error" in str(full.report) and run({}).report.comparison is None


def test_the_full_comparison_under_a_loss_scaler():
    task = Task(Net())
    table = fit(task, points(4), plugins=[fp16_plugin()], options={"compare": "full"}).comparison
    assert table.loss == task.losses[0] and [row.name for row in table.rows][-2:] == ["net.head", "net"]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp1", "fsdp2", "tensor parallel"])
def test_under_distributed_wrappers(wrapper, one_rank):
    from torch.distributed import fsdp
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
    wrap = {
        "ddp": nn.parallel.DistributedDataParallel,
        "fsdp1": lambda net: fsdp.FullyShardedDataParallel(
            net, mixed_precision=fsdp.MixedPrecision(BF16), device_id=torch.device("cpu")
        ),
        "fsdp2": lambda net: fsdp.fully_shard(net, mesh=mesh, mp_policy=fsdp.MixedPrecisionPolicy(BF16)),
        "tensor parallel": lambda net: parallelize_module(net, mesh, {"layers.0.mix": ColwiseParallel()}),
    }[wrapper]

    def step(net):
        with torch.autocast("cpu"):
            loss = squared_error(net, points(1)[0])
        loss.backward()
        return [loss.item(), *(getattr(p.grad, "_local_tensor", p.grad).tolist() for p in net.parameters())]

    expected = step(wrap(copy.deepcopy(net := stack_of(1, Moments))))
    with compare_to_float32(net := wrap(net)) as comparison:
        assert step(net) == expected
    assert [found.names for found in comparison.findings] == [("layers.0.norm",)]
    assert not any("failed" in entry for entry in comparison.not_checked)
    if "fsdp" in wrapper:  # it rounds the weights out of sight
        assert comparison.gradient_error is None and "gradients           at least" in str(comparison)
    else:
        assert comparison.gradient_cosine < 1


# The printed fixes


def offset_norm():
    return stack_of(2, lambda: nn.LayerNorm(8), offset=60)


def overflowing():
    class Cleaned(nn.Sequential):
        def forward(self, x):
            return self.head(self.encoder(x).nan_to_num(0.0))

    net = Cleaned()
    net.encoder, net.head = Encoder(), nn.Linear(8, 1)
    return net


FIXABLE = {
    "two moments, mixed": (lambda: stack_of(2, Moments), "bf16-mixed", "layers.0.norm"),
    "two moments, true": (lambda: stack_of(2, Moments), "bf16-true", "layers.0.norm"),
    "a norm after an offset, mixed": (offset_norm, "bf16-mixed", "layers.0"),
    "a norm after an offset, true": (offset_norm, "bf16-true", "layers.0"),
    "angles under autocast": (lambda: nn.Sequential(Rotary(), Net()), "bf16-mixed", "0"),
    "an overflow": (overflowing, "16-mixed", "encoder"),
}


@pytest.mark.parametrize("case", FIXABLE)
def test_the_printed_fp32_modules_take_the_damage_away(case):
    make, precision, watched = FIXABLE[case]

    def run(**options):
        torch.manual_seed(0)
        net, outputs = make(), []
        exact = copy.deepcopy(net)
        for each in (exact, net):
            each.get_submodule(watched).register_forward_hook(lambda _, x, y: outputs.append(y.detach().float()))
        exact(points(1)[0][0])
        settings = {"plugins": [fp16_plugin()]} if precision == "16-mixed" else {"precision": precision}
        report = fit(Task(net), points(2), options={"severity": {"integers-rounded": "off"}, **options}, **settings)
        error = (outputs[1].nan_to_num(0.0) - outputs[0]).norm() / outputs[0].norm()
        return [found for found in report.findings if found.rule in ("amplified-rounding", "hidden-overflow")], error

    (found,), before = run()
    found, after = run(fp32_modules=ast.literal_eval(re.search(r"fp32_modules=(\[.*?'\])", found.fix)[1]))
    assert found == [] and before > 0.1 and after < before / 3
