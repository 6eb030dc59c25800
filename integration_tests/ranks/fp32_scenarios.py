"""`fp32_modules` and `keep_fp32` under FSDP and DeepSpeed, on two real ranks."""

import ast
import copy
import functools
import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from integration_tests.ranks import accelerate_scenarios, lightning_scenarios
from integration_tests.ranks.plain_scenarios import deepspeed_engine, policy, train
from integration_tests.ranks.worker import variants
from integration_tests.support import Task, hf_trainer, loader, trainer_with
from precision_hooks import PrecisionError, PrecisionGuard, guard_model, shard_fp32_modules
from precision_hooks.compat.distributed import param_groups
from tests.support import BF16, FP16, FP32, Net, finding, language_loss, llama, points, rules, sentences, squared_error

KINDS = ("fsdp1", "fsdp1-flat", "fsdp2")


def shard(net, kind, blocks=(), **settings):
    if kind == "fsdp2":
        for part in (*blocks, net):
            fully_shard(part, **{"mp_policy": policy(BF16), **settings})
        return net
    settings |= {"auto_wrap_policy": ModuleWrapPolicy({type(block) for block in blocks})} if blocks else {}
    settings |= {"device_id": torch.device("cpu"), "use_orig_params": kind == "fsdp1"}
    return FullyShardedDataParallel(net, mixed_precision=policy(BF16, version=1), **settings)


def full_weights(net, optimizer=()):
    return get_state_dict(net, optimizer, options=StateDictOptions(full_state_dict=True))[0]


def by_hand(weights, x, *, is_true):
    """`Net` with `up` and `head` in float32."""
    x = F.linear(x.to(BF16).float(), weights["up.weight"], weights["up.bias"])
    x = F.gelu(F.layer_norm(x.to(BF16), (32,), weights["norm.weight"].to(BF16), weights["norm.bias"].to(BF16)))
    return F.linear(x.float(), weights["head.weight"], weights["head.bias"]).to(BF16 if is_true else FP32)


@variants(*KINDS, *(f"{kind}+true" for kind in KINDS))
def scenario_outputs_and_gradients_equal_casts_by_hand(variant):
    kind, is_true = variant.partition("+")[::2]
    net, (x, _) = Net().to(BF16 if is_true else FP32), points(1)[0]
    weights = {name: value.detach().float().requires_grad_() for name, value in net.named_parameters()}
    with guard_model(net, fp32_modules=["up", "head"], precision="bf16-true" if is_true else None) as guard:
        net = shard(net, kind)
        (output := net(x)).float().square().sum().backward()
        (optimizer := torch.optim.SGD(net.parameters(), 1.0)).step()
    (expected := by_hand(weights, x, is_true=is_true)).float().square().sum().backward()
    assert output.dtype == expected.dtype and torch.equal(output, expected)
    after = full_weights(net, optimizer)
    assert after.keys() == weights.keys()
    for name in ("up.weight", "head.weight", "head.bias"):
        assert torch.equal(after[name], weights[name] - weights[name].grad), name
    assert "added 1 float32 FSDP unit" in guard.report.headline and "precision-ignored" not in rules(guard.report)


def spy_on(module):
    """The dtypes of its weight and its output at each call."""
    module.register_forward_hook(lambda module, args, output: seen.add((module.weight.dtype, output.dtype)))
    return (seen := set())


def sharded_llama(kind, patterns, prepare=lambda net: net, config=None, **settings):
    torch.compiler.reset()
    torch.manual_seed(0)
    net = llama(use_cache=False, **config or {})
    outer = prepare(net) or net
    names = shard_fp32_modules(outer, patterns) if patterns else []
    return net, shard(outer, kind, net.model.layers, **settings), names


@variants(*KINDS)
def scenario_a_tied_head(kind):
    net, model, names = sharded_llama(kind, "lm_head", config={"tie_word_embeddings": True})
    head, layer = spy_on(net.lm_head), spy_on(net.model.layers[0].mlp.up_proj)
    losses, report = train(model, sentences(4), language_loss)
    assert (names, head, layer, rules(report)) == (["lm_head"], {(FP32, FP32)}, {(BF16, BF16)}, [])
    weights = full_weights(model)
    assert losses[-1] < losses[0] and torch.equal(weights["lm_head.weight"], weights["model.embed_tokens.weight"])


def with_lora(net):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(net, LoraConfig(r=2, target_modules=["q_proj"]))


def in_parallel(net):
    for layer in net.model.layers:
        plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        parallelize_module(layer.mlp, two_dimensions()["tp"], plan)


@functools.cache
def two_dimensions():
    return init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))


def compile_blocks(net):
    for layer in net.model.layers:
        layer.compile(backend="aot_eager", fullgraph=False)


FEATURES = {
    "checkpointing": lambda net: net.gradient_checkpointing_enable(),
    "compile": compile_blocks,
    "lora": with_lora,
    "tp": in_parallel,
}


@variants(*(f"fsdp2+{name}" for name in FEATURES), "fsdp1+checkpointing", "fsdp1+lora")
def scenario_it_works_beside(variant):
    kind, _, feature = variant.partition("+")
    settings = {"mesh": two_dimensions()["dp"]} if feature == "tp" else {}
    patterns = ["norm", "lm_head", "up_proj"]
    _, model, _ = sharded_llama(kind, patterns, FEATURES[feature], **settings)
    losses, report = train(model, sentences(4), language_loss, fp32_modules=patterns)
    alone = train(sharded_llama(kind, None, FEATURES[feature], **settings)[1], sentences(4), language_loss)[0]
    assert rules(report) == [] and losses != alone and losses == pytest.approx(alone, rel=0.01)


def scenario_meta_initialisation_accumulation_clipping_and_the_parents_settings_under_fsdp2():
    with torch.device("meta"):
        net = Net()
    shard_fp32_modules(net, "norm")
    shard(net, "fsdp2", offload_policy=(offload := CPUOffloadPolicy(pin_memory=False)), reshard_after_forward=False)
    for module in net.to_empty(device="cpu").modules():
        getattr(module, "reset_parameters", bool)()
    for syncs, batch in zip((False, True), points(2), strict=True):
        net.set_requires_gradient_sync(syncs)
        squared_error(net, batch).backward()
    assert nn.utils.clip_grad_norm_(net.parameters(), 0.1).full_tensor() > 0.1 and net.norm.weight.grad.dtype == FP32
    assert [(each.offload_policy, each.post_forward_mesh_info) for each in param_groups(net)] == [(offload, None)] * 2


@variants(*KINDS)
def scenario_checkpoints_load_with_and_without(kind):
    def build(patterns):
        model = sharded_llama(kind, patterns)[1]
        optimizer = torch.optim.AdamW(model.parameters())
        return model, optimizer

    for saver, reader in ((build(["norm", "lm_head"]), build(None)), (build(None), build(["norm", "lm_head"]))):
        language_loss(saver[0], sentences(1)[0]).backward()
        saver[1].step()
        dcp.save(dict(zip("mo", get_state_dict(*saver), strict=True)), checkpoint_id="sharded")
        dcp.load(state := dict(zip("mo", get_state_dict(*reader), strict=True)), checkpoint_id="sharded")
        set_state_dict(*reader, model_state_dict=state["m"], optim_state_dict=state["o"])
        whole = StateDictOptions(full_state_dict=True)
        saved, loaded = (get_state_dict(*each, options=whole) for each in (saver, reader))
        torch.testing.assert_close((saved[0], saved[1]["state"]), (loaded[0], loaded[1]["state"]), rtol=0, atol=0)
        set_state_dict(*reader, model_state_dict=copy.copy(saved[0]), optim_state_dict=saved[1], options=whole)


class Hard(nn.Module):
    """A bare parameter, a weight that its parent uses itself, and an expert that only rank 0 calls."""

    def __init__(self):
        super().__init__()
        self.up, self.router, self.expert = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8).requires_grad_(False)
        self.A_log, self.seen = nn.Parameter(torch.zeros(8)), set()

    def forward(self, x):
        self.seen |= {self.A_log.dtype, self.router.weight.dtype, self.expert.weight.dtype}
        x = F.linear(self.up(x) * self.A_log.exp(), self.router.weight, self.router.bias)
        return (x if dist.get_rank() else self.expert(x))[:, :1]


@variants("fsdp1", "fsdp2")
def scenario_hard_shapes(kind):
    with guard_model(net := Hard(), keep_fp32="A_log", fp32_modules=["router", "expert"]) as guard:
        losses = train(shard(net, kind), points(4), squared_error, guarded=False)[0]
    assert net.seen == {FP32} and losses[-1] < losses[0] and rules(guard.report) == []


def scenario_an_fsdp2_unit_of_the_users_is_left_as_it_is():
    with guard_model(net := Net(), fp32_modules="head") as guard:
        fully_shard(net.head, mp_policy=MixedPrecisionPolicy(FP32, FP32))
        train(shard(net, "fsdp2"), points(4), squared_error, guarded=False)
    assert rules(guard.report) == [] and len(param_groups(net.head)) == 1


def scenario_a_cast_of_a_model_that_came_sharded_is_told_under_fsdp2():
    task = Task(shard(Net(), "fsdp2", mp_policy=MixedPrecisionPolicy()))
    with pytest.raises(PrecisionError, match=r"keep_fp32 cannot be honoured(.|\n)*shard_fp32_modules"):
        trainer_with(PrecisionGuard(keep_fp32="norm"), precision="bf16-true").fit(task, loader(points(3)))


def scenario_bad_input_to_shard_fp32_modules():
    for arguments, settings, message in (
        ((Net(), "nrom"), {}, "matches no module"),
        ((Net(), "norm"), {"mseh": None}, "mesh"),
        ((shard(Net(), "fsdp2"), "norm"), {}, "sharded already"),
    ):
        with pytest.raises(PrecisionError, match=message):
            shard_fp32_modules(*arguments, **settings)


def faulty():
    net = Net()
    net.norm = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32))
    nn.init.constant_(net.norm[0].bias, 50.0)
    return net


def under_lightning(kind, **options):
    settings = {"policy": policy(BF16, version=int(kind[4]))} if "true" not in kind else {}
    precision = "bf16-true" if "true" in kind else "bf16-mixed"
    net = (lambda: faulty().to(BF16)) if kind == "fsdp1+true" else faulty  # Lightning 2.4 does not cast under FSDP1
    lightning_scenarios.train(kind[:5], guard := PrecisionGuard(**options), net, precision=precision, **settings)
    return guard.report


def under_trainer(kind, **options):
    accelerate_scenarios.as_if_on_gpus(kind)
    net = llama(tie_word_embeddings=True)
    net.model.layers[1].mlp.down_proj = faulty().norm
    config = {"version": 2, "transformer_layer_cls_to_wrap": ["LlamaDecoderLayer"], "cpu_ram_efficient_loading": False}
    hf_trainer(
        net, guard := PrecisionGuard(**options), bf16=True, fsdp="full_shard auto_wrap", fsdp_config=config
    ).train()
    assert guard.report.policy["engine"] == "FSDP2"
    return guard.report


def under_fabric(kind, **options):
    import lightning

    strategy = lightning.fabric.strategies.ModelParallelStrategy(lambda net, mesh: shard(net, kind), 2, 1)
    fabric = lightning.Fabric(
        accelerator="cpu",
        strategy=strategy,
        devices=2,
        precision="bf16-mixed",
        callbacks=[guard := PrecisionGuard(**options)],
    )
    fabric.launch()
    optimizer = fabric.setup_optimizers(torch.optim.SGD((net := fabric.setup(faulty())).parameters(), 0.01))
    for batch in points(3):
        fabric.backward(squared_error(net, batch))
        optimizer.step()
    guard.close()
    return guard.report


WAYS = {
    "lightning": under_lightning,
    "accelerate": lambda kind, **options: accelerate_scenarios.train(kind, options, faulty)[1],
    "trainer": under_trainer,
    "fabric": under_fabric,
}


@variants(
    *("lightning fsdp1", "lightning fsdp2", "lightning fsdp1+true", "lightning fsdp2+true"),
    *("accelerate fsdp1", "accelerate fsdp2", "trainer fsdp2", "fabric fsdp2"),
)
def scenario_the_printed_fix_works(variant):
    way, kind = variant.split()
    quiet = {"severity": {"lost-updates": "off"}}
    fix = finding(WAYS[way](kind, **quiet), "amplified-rounding").fix
    patterns = ast.literal_eval(re.search(r"pass the guard fp32_modules=(\[.*?\])", fix)[1])
    assert rules(report := WAYS[way](kind, fp32_modules=patterns, **quiet)) == [] and "float32 FSDP" in report.headline


@variants("fsdp1", "fsdp2")
def scenario_the_fix_for_a_model_that_came_sharded_works(kind):
    import precision_hooks  # noqa: F401

    fix = finding(train(shard(faulty(), kind), points(3), squared_error)[1], "amplified-rounding").fix
    model = faulty()
    eval(re.match(r"call (.*\)) before you shard", fix)[1])
    assert rules(train(shard(model, kind), points(3), squared_error)[1]) == []


@variants("zero2", "zero3")
def scenario_the_fix_under_deepspeed_works(kind):
    fix = finding(
        train(deepspeed_engine(faulty(), 2, BF16), points(3, BF16), squared_error)[1], "amplified-rounding"
    ).fix
    setting, patterns = re.match(r'put (.*) in place of "bf16" .* fp32_modules=(\[.*?\])', fix).groups()
    config = ast.literal_eval(f"{{{setting.replace('true', 'True')}}}") | {"bf16": {"enabled": False}}
    with guard_model(net := faulty(), fp32_modules=ast.literal_eval(patterns)):
        engine = deepspeed_engine(net, int(kind[-1]), BF16, **config)
    assert rules(train(engine, points(3), squared_error, fp32_modules=ast.literal_eval(patterns))[1]) == []


@variants("fsdp2", "zero2")
def scenario_the_fix_for_an_overflow_names_the_engines_setting(kind):
    net = Net()
    nn.init.constant_(net.up.weight, 3e4)
    model = fully_shard(net, mp_policy=policy(FP16)) if kind == "fsdp2" else deepspeed_engine(net, 2, FP16)
    fix = finding(train(model, points(3, FP16), squared_error)[1], "non-finite").fix
    assert ('fsdp_policy("bf16-mixed", version=2)' if kind == "fsdp2" else '"bf16": {"enabled": true}') in fix


def scenario_the_reduce_dtype_reaches_a_plain_fsdp1_model():
    mixed = policy(BF16, version=1, reduce_dtype="bfloat16")
    model = FullyShardedDataParallel(Net(), mixed_precision=mixed, device_id=torch.device("cpu"))
    report = train(model, points(3), squared_error, fsdp_reduce_dtype="float32")[1]
    assert report.policy["reduced"] == "float32" and model._handle._reduce_dtype == FP32
