"""Whether `fp32_modules` took, and where it is offered."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn

from integration_tests.support import plain_loop
from integration_tests.test_trl import load, saved_model, trainer_for, trl  # noqa: F401
from precision_hooks import PrecisionGuard, compare_to_float32, guard_accelerator, guard_model
from tests.support import BF16, FP32, ROOT, finding, language_loss, llama, points, reset_accelerate, rules, sentences

pytestmark = pytest.mark.filterwarnings("ignore")


class Block(nn.Linear):
    def __init__(self, code):
        super().__init__(16, 16)
        self.code = code

    def forward(self, x):
        return self.code(self, x)


class Model(nn.Module):
    def __init__(self, inner=nn.Linear.forward, use=lambda block, x: block(x)):
        super().__init__()
        self.first, self.block, self.last, self.use = nn.Linear(8, 16), Block(inner), nn.Linear(16, 1), use

    def forward(self, x):
        return self.last(self.use(self.block, self.first(x)))


def train(net, patterns=("block",), *, dtype=FP32, compiled=False, after_guard=lambda net: None):
    with guard_model(
        net.to(dtype), fp32_modules=list(patterns), fail_on="never", severity={"lost-updates": "off"}
    ) as guard:
        after_guard(net)
        called = torch.compile(net, backend="aot_eager") if compiled else net
        plain_loop(
            called, torch.optim.SGD(net.parameters(), 0.01), points(4, dtype), autocast=BF16 if dtype == FP32 else None
        )
    return guard.report


def own_autocast(block, x):
    with torch.autocast("cpu", BF16):
        return F.linear(x, block.weight)


FAULTS = {
    "promoted": ({"inner": lambda block, x: F.linear(x.bfloat16() * block.bias, block.weight)}, "remove that cast"),
    "there and back": ({"inner": lambda block, x: F.linear(x.bfloat16().float(), block.weight)}, "remove that cast"),
    "casts": ({"inner": lambda block, x: F.linear(x.to(BF16), block.weight.to(BF16))}, "remove that cast"),
    "autocast": ({"inner": own_autocast}, "autocast"),
    "weight": ({"use": lambda block, x: x @ block.weight.t()}, "call the module there"),
    "pieces": (
        {"use": lambda block, x: torch.cat([x @ w.t() for w in block.weight.to(BF16).chunk(2)], -1)},
        "call the",
    ),
}


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("fault", FAULTS)
def test_work_that_still_runs_in_fewer_bits_is_told(fault, compiled):
    if compiled and torch.__version__ < "2.13":
        pytest.skip("graphs are replayed from torch 2.13 on")
    if compiled and fault == "there and back":
        pytest.skip("in a graph, that looks like the casts between two calls")
    parts, fix = FAULTS[fault]
    found = finding(train(Model(**parts), compiled=compiled), "precision-ignored")
    assert (found.names, found.severity) == (("block",), "warning") and fix in found.fix
    assert "did not take" in found.message and found.evidence[0].startswith(f"at {__file__}:")


SOUND = {
    "called": {},
    "twice": {"use": lambda block, x: block(block(x))},
    "its result is cast": {"inner": lambda block, x: F.linear(x, block.weight).to(BF16)},
    "its weight is copied": {"use": lambda block, x: block(x) + 0 * block.weight.detach().to(BF16).sum()},
    "by hand": {"use": torch.autocast("cpu", enabled=False)(lambda block, x: (x.float() @ block.weight).to(x.dtype))},
}


@pytest.mark.parametrize(("dtype", "compiled"), [(FP32, False), (BF16, False), (BF16, True)])
@pytest.mark.parametrize("case", SOUND)
def test_sound_uses_are_quiet(case, dtype, compiled):
    assert "precision-ignored" not in rules(train(Model(**SOUND[case]), dtype=dtype, compiled=compiled))


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("pattern", ["embed_tokens", "lm_head", "self_attn", "norm", "layers.1"])
def test_a_llama_with_tied_weights_is_quiet(pattern, dtype):
    net = llama(tie_word_embeddings=True).to(dtype)
    with guard_model(net, fp32_modules=pattern, fail_on="never") as guard:
        optimizer = torch.optim.SGD(net.parameters(), 0.01)
        plain_loop(net, optimizer, sentences(2), autocast=BF16 if dtype == FP32 else None, loss=language_loss)
    assert "precision-ignored" not in rules(guard.report)


@pytest.mark.parametrize("kind", ["DPO", "GRPO"])
def test_a_reference_model_computes_as_the_trained_one_does(kind):
    guard = PrecisionGuard(fp32_modules=["*.mlp"])
    trainer, dtypes = trainer_for(kind, load(), guard), set()
    inner = trainer.ref_model.model.layers[0].mlp.up_proj
    inner.register_forward_hook(lambda module, args, result: dtypes.add(result.dtype))
    trainer.train()
    assert dtypes == {FP32} and rules(guard.report) == []


@pytest.mark.skipif(trl.__version__.startswith("0."), reason="this TRL calls the head")
def test_grpo_reads_the_heads_weight_and_its_own_setting_cures_that():
    def report_of(**settings):
        guard = PrecisionGuard(fp32_modules=["lm_head"])
        trainer = trainer_for("GRPO", load(), guard)
        if settings:
            arguments = copy.copy(trainer.args)
            vars(arguments).update(settings)
            parts = {"train_dataset": trainer.train_dataset, "processing_class": trainer.processing_class}
            guard = PrecisionGuard(fp32_modules=["lm_head"])
            trainer = type(trainer)(load(), trainer.reward_funcs, arguments, callbacks=[guard], **parts)
        trainer.train()
        return guard.report

    found = finding(report_of(), "precision-ignored")
    assert found.names == ("lm_head",) and found.fix.startswith("set cast_lm_head_to_fp32=True in the GRPOConfig")
    assert "--> trl/" in str(found) and rules(report_of(cast_lm_head_to_fp32=True)) == []


def to_fp8(net, **config):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    settings = Float8LinearConfig(emulate=True, **config)
    return convert_to_float8_training(net, config=settings, module_filter_fn=lambda _, name: name in ("1", "2"))


def layers():
    return nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 1))


@pytest.mark.parametrize("all_gather", [False, True])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_an_fp8_layer_is_kept_in_float32(all_gather, compiled):
    pytest.importorskip("torchao")
    plain, x = layers(), torch.randn(16, 16)
    net = to_fp8(copy.deepcopy(plain), enable_fsdp_float8_all_gather=all_gather)
    with guard_model(net, fp32_modules="re:^1$"), torch.autocast("cpu"), torch.no_grad():
        kept, other = net[1](x), net[2](x)
    assert torch.equal(kept, plain[1](x)) and (other - plain[2](x)).norm() > 0.01 * other.norm()
    before = net[1].weight.detach() + 0
    assert "precision-ignored" not in rules(train(net, ["re:^1$"], compiled=compiled))
    assert not torch.equal(net[1].weight + 0, before)


@pytest.mark.parametrize("guard_comes_first", [True, False])
def test_an_fp8_layer_under_the_fp8_all_gather_is_kept_or_told(guard_comes_first, one_rank):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    pytest.importorskip("torchao")
    plain, seen = layers(), []
    net = to_fp8(copy.deepcopy(plain), enable_fsdp_float8_all_gather=True)
    net[1].register_forward_hook(lambda module, args, result: seen.append((args[0].float(), result.float())))
    if not guard_comes_first:
        fully_shard(net, mp_policy=MixedPrecisionPolicy(BF16))
    with guard_model(net, fp32_modules="re:^1$", fail_on="never") as guard:
        if guard_comes_first:
            fully_shard(net, mp_policy=MixedPrecisionPolicy(BF16))
        plain_loop(net, torch.optim.SGD(net.parameters(), 0.01), points(4))
    assert torch.equal(seen[0][1], plain[1](seen[0][0])) == guard_comes_first
    assert ("precision-ignored" in rules(guard.report)) != guard_comes_first


def test_an_fp8_layer_that_accelerate_converts_is_kept():
    from accelerate.utils import AORecipeKwargs

    pytest.importorskip("torchao")
    reset_accelerate()
    recipe = AORecipeKwargs(enable_fsdp_float8_all_gather=False)
    accelerator, plain = Accelerator(mixed_precision="fp8", cpu=True, kwargs_handlers=[recipe]), layers()
    with guard_accelerator(accelerator, fp32_modules="re:^1$"), torch.no_grad():
        net, x = accelerator.prepare(copy.deepcopy(plain)), torch.randn(16, 16)
        assert type(net[1]).__name__ == "Float8Linear" and torch.equal(net[1](x), plain[1](x))


def test_a_layer_that_went_to_fp8_after_the_guard_is_told():
    pytest.importorskip("torchao")
    net = layers()
    guard = guard_model(net, fp32_modules="re:^1$", fail_on="never")
    with guard:
        plain_loop(to_fp8(net), torch.optim.SGD(net.parameters(), 0.01), points(4), autocast=BF16)
    assert "convert the model before you guard it" in finding(guard.report, "precision-ignored").fix


class Waves(nn.Module):
    dtype = BF16

    def __init__(self, how):
        super().__init__()
        self.how, self.scale = how, nn.Parameter(torch.ones(8))

    def forward(self, x, times):
        wanted = x.dtype
        if self.how == "named":
            times = times.to(torch.bfloat16)
        elif self.how == "setting":
            times = times.to(self.dtype)
        elif self.how == "autocast":
            with torch.autocast("cpu", BF16):
                times = times @ torch.eye(8)
        elif self.how == "variable":
            times = times.to(wanted)
        else:
            times = times.type_as(x)
        return x + times.float().cos() * self.scale


@pytest.mark.parametrize("how", ["named", "setting", "autocast", "variable", "type_as"])
def test_fp32_modules_is_offered_only_where_it_cures(how):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.waves = nn.Linear(8, 8), Waves(how)

        def forward(self, x):
            return self.waves(self.first(x), 1000 * x)

    def findings(net):
        with compare_to_float32(net) as comparison, torch.autocast("cpu"):
            net(torch.rand(64, 8))
        return comparison.findings

    (found,) = findings(net := Net())
    with guard_model(net, fp32_modules="waves", fail_on="never"), torch.autocast("cpu"):
        net(torch.rand(4, 8)).sum().backward()
    assert ("fp32_modules" in found.fix) == (not findings(net)) == (how in ("variable", "type_as"))


def test_a_pickle_of_the_first_release_gets_todays_casts():
    setstate = nn.Module.__setstate__
    net, x = torch.load(ROOT / "tests/released/kept_model.pt", weights_only=False), points(1, BF16)[0][0]
    assert nn.Module.__setstate__ is setstate
    assert b"edges" not in (again := pickle.dumps(net)) and torch.equal(pickle.loads(again)(x), net(x))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="FSDP2 keeps float32 modules from torch 2.13 on")
def test_the_memory_tracker_of_fsdp_counts_the_kept_parameters(one_rank):
    from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    from precision_hooks import shard_fp32_modules

    def tracked(patterns):
        net, x = layers(), points(1)[0][0]
        if patterns:
            shard_fp32_modules(net, patterns)
        fully_shard(net, mp_policy=MixedPrecisionPolicy(BF16, FP32))
        optimizer = torch.optim.AdamW(net.parameters())
        with (tracker := FSDPMemTracker(net, optimizer)):
            net(x).float().sum().backward()
            optimizer.step()
        net(x).float().sum().backward()
        return {
            str(getattr(kind, "value", kind)): size for kind, size in tracker.get_tracker_snapshot()[x.device].items()
        }

    kept, plain = tracked(["re:^1$"]), tracked([])
    assert kept["Sharded Param"] == plain["Sharded Param"] > 0 and kept["OptState"] == plain["OptState"]
