"""Rules on settings that do not take effect."""

import torch

from ..facts import OPTION, Matmuls, Model, PatternUse, Replicas, Requests, Run
from ..policy.formats import is_16_bit
from ..policy.precision import FP8
from ..util.names import count
from ..util.patterns import as_text
from .base import Findings, Rule
from .fp8_wording import how_to_convert, in_words, left_out
from .wording import ask_for, dtypes, either, name_of, needs_newer_torch, shard_first, use_torch_autocast

# Below this share of the layers' work, fp8 cannot make a run even a third faster, and a filter has likely missed them.
_LITTLE_FP8 = 0.5

IGNORED = Rule(
    "precision-ignored",
    "What runs is not the precision that was asked for.",
    severity="error",
    what="""What runs is not what was asked. Either another setting wins (a strategy's own plugin, an FSDP policy,
        DeepSpeed's JSON, the script over the launcher), or no matmul or convolution of the watched steps ran in the
        16-bit compute dtype, or most of their work did not run in a wider one that you asked for, or an engine cannot
        honour `keep_fp32` or `fp32_modules`. For fp8, no matmul had both operands in 8 bits; or, as a warning, less
        than half of the layers' work did, without the first and last layer, attention, and layers in `exclude`.
        It is also a warning if the work of a module in `fp32_modules` still runs in fewer bits; see
        [When it does not take](fixing.md#when-it-does-not-take).""",
    why="The run is slower, larger or less exact than you believe, and its logs name the wrong precision.",
    example="""
        model = accelerator.prepare(model)  # autocast wraps model.forward, and nothing else
        loss = model.encode(batch).mean()   # so this runs in float32
    """,
    fix="""Change the setting that the finding names as the winner. Under Accelerate, call other methods than
        `forward` inside `with accelerator.autocast():`. For fp8, convert the layers that the finding lists.""",
    limits="""One op in the compute dtype is enough, so float32 islands pass. Where ops may be hidden (a failed replay,
        other threads as under `nn.DataParallel`, custom kernels, training under `no_grad`), and for cuDNN's RNNs, which
        autocast always runs in float16, the finding is a warning. On a CPU, Lightning turns 16-mixed into bf16-mixed
        before any callback can see the request; pass it as the guard's `precision` too.""",
    applies=lambda run: bool(run.requests) or run.fp8.is_present,
)

UNUSED = Rule(
    "unused-pattern",
    "A pattern or a listed op matches nothing.",
    what="""By step 1, a pattern in `exclude` or `keep_fp32` has matched no tensor of any guarded model, or one in
        `fp32_modules` no module; or an op in `fp32_ops` or `low_precision_ops` has not run in the watched steps.""",
    why="A misspelt pattern does nothing, and you go on believing that it does.",
    example='PrecisionGuard(keep_fp32=["LayerNorm"])  # the names say "layernorm"',
    fix="Correct or remove it. Names are relative to the LightningModule, or to the module given to `prepare`.",
    limits="An op inside a composite function, such as the `log_softmax` in `cross_entropy`, does not count as run.",
)


@IGNORED.check
def overruled(fact: Requests, run: Run) -> Findings:
    if not fact.chain:
        return
    asked, last = fact.chain[0], fact.chain[-1]
    if last.misspelt:
        yield IGNORED.finding(
            f"{last.source} is {last.misspelt!r}, which the framework does not know, so the run is {last.precision}",
            why="an unknown value is dropped without a word",
            fix=last.fix,
        )
        return
    runs = last.precision
    if asked.precision == runs:
        return
    winner = next(request for request in fact.chain if request.precision == runs)
    drop = (
        f"drop the guard's {name_of('precision', run)} option"
        if asked.source == OPTION
        else f"ask for {runs} if you mean it"
    )
    yield IGNORED.finding(
        f"{asked.source} asks for {asked.precision}, but {winner.source} wins, and the run is {runs}",
        why="the setting that loses is dropped without a word",
        fix=f"{winner.fix or f'use {ask_for(asked.precision, run)}'}; or {drop}",
        severity="warning" if winner.may_be_meant and asked.source != OPTION else None,
    )


@IGNORED.check
def never_computed(fact: Matmuls, run: Run) -> Findings:
    if run.fp8.is_asked and fact.shares:
        yield from _little_fp8(fact, run) if "float8" in fact.shares or "float4" in fact.shares else _no_fp8(fact, run)
    wanted = run.precision.compute_dtype
    if not run.requests or run.precision == FP8 or not fact.first_wrong:
        return
    others = {dtype: work for dtype, work in fact.work.items() if dtype != wanted}
    if not fact.counts.get(wanted):
        what = f"all {count(sum(fact.counts.values()), 'matmul')} and convolutions"
    elif not is_16_bit(wanted) and sum(others.values()) > fact.work.get(wanted, 0):
        what = f"{sum(others.values()) / sum(fact.work.values()):.0%} of the work in the matmuls and convolutions"
    else:
        return
    if not is_16_bit(wanted):
        fix = "remove the autocast block or the casts around the model, or ask for the precision that they give"
    elif run.weight_dtype == wanted:
        fix = f"cast the model and its inputs to {dtypes([wanted])}, and remove any other autocast"
    elif run.settings.is_by_hand:
        fix = f"put the forward pass and the loss inside {ask_for(run.precision, run)}"
    else:
        fix = run.settings.wording.autocast
    yield IGNORED.finding(
        f"{run.precision} was asked for, but {what} of the watched steps ran in "
        + dtypes(dtype for dtype in fact.counts if dtype != wanted),
        why=f"{'little' if wanted in fact.counts else 'nothing'} is computed in {dtypes([wanted])}",
        fix=fix,
        at=fact.first_wrong,
        evidence=[f"this is only a warning, since {fact.doubt}"] if fact.doubt else [],
        severity="warning" if fact.doubt else None,
        explained_by=lambda cause: cause.rule == "param-dtype" and run.weight_dtype == wanted,
    )


def _no_fp8(fact: Matmuls, run: Run) -> Findings:
    layers = [layer for layer in fact.layers if not run.excludes(layer.module)]
    doubt = [f"this is only a warning, since {fact.doubt}"] if fact.doubt else []
    yield IGNORED.finding(
        f"fp8 was asked for, but no matmul of the watched steps ran in it (the work: {in_words(fact.shares)})",
        why="fp8 is a matter of layers, and none of those that ran computes in it",
        fix=how_to_convert(layers, run),
        about=[layer.module for layer in layers],
        evidence=[*left_out(layers, sum(layer.flops for layer in layers)), *doubt],
        severity="warning" if fact.doubt else None,
    )


def _little_fp8(fact: Matmuls, run: Run) -> Findings:
    kept = run.options.fp32_modules
    layers = [
        layer
        for layer in fact.layers
        if layer.fp8_flops or not layer.is_first_or_last
        if not (run.excludes(layer.module) or kept.match_module(layer.module.names, layer.module.classes))
    ]
    total, in_fp8 = sum(layer.flops for layer in layers), sum(layer.fp8_flops for layer in layers)
    others = sorted((layer for layer in layers if not layer.fp8_flops), key=lambda layer: -layer.flops)
    if others and in_fp8 < _LITTLE_FP8 * total:
        yield IGNORED.finding(
            f"fp8 was asked for, but only {in_fp8 / total:.0%} of the layers' work ran in it, "
            f"and {count(len(others), 'layer')} did not",
            why="the run has the error of fp8, and little of its speed",
            fix=how_to_convert(others, run, has_some=True),
            about=[layer.module for layer in others],
            evidence=[*left_out(others, total), *([f"it may be more, since {fact.doubt}"] if fact.doubt else [])],
            severity="warning",
        )


@IGNORED.check
def lost_in_replicas(fact: Replicas, run: Run) -> Findings:
    wanted = fact.autocast or run.precision.compute_dtype
    if is_16_bit(wanted) and fact.work and wanted not in fact.work:
        why = f"nothing is computed in {dtypes([wanted])}"
        if torch.float16 in fact.work:
            why = "it starts autocast anew on each card with float16, and no loss scaler protects the gradients"
        yield IGNORED.finding(
            f"{dtypes([wanted])} was asked for, but nn.DataParallel's replicas computed in {dtypes(fact.work)}",
            why=why,
            fix="start one process for each card, with torchrun or accelerate launch; or show the script one card, "
            f'with CUDA_VISIBLE_DEVICES=0; or put `with torch.autocast("cuda", {wanted}):` inside the model\'s forward',
            severity="warning",
        )


@IGNORED.check
def not_kept(model: Model, run: Run) -> Findings:
    if model.engine is None or not model.engine.traits.owns_weights:
        return
    kept = [t for t in model.tensors if t.is_float and not t.is_buffer and run.keeps(t)]
    matchers = {"keep_fp32": run.options.keep_fp32.match_within, "fp32_modules": run.options.fp32_modules.match_owner}
    used = [name for name, match in matchers.items() if any(match(t.names, t.classes) for t in kept)]
    option = " and ".join(name_of(name, run) for name in used)
    narrow, engine = [tensor for tensor in kept if is_16_bit(tensor.dtype)], model.engine.name
    affected = narrow or [tensor for tensor in kept if is_16_bit(tensor.gathered_as)]
    if not affected:
        return
    if model.engine.traits.has_json_config:
        why, fix = "it gives all parameters one dtype", f"{use_torch_autocast(run)}; or take them out of {option}"
    else:
        owners = sorted({tensor.name.rpartition(".")[0] for tensor in affected})
        patterns = [*map(as_text, run.options.fp32_modules)] if used == ["fp32_modules"] else owners
        why = "their dtype is fixed once they are sharded"
        fix = either(shard_first(patterns), "make the guard before you shard")
        if needs_newer_torch(model.engine.traits):
            fix = 'use torch 2.13; or make their modules FSDP units of their own, with fsdp_policy("32-true")'
    yield IGNORED.finding(
        f"{option} cannot be honoured for {count(len(affected), 'parameter')}: {engine} "
        + (f"stores them in {dtypes(t.dtype for t in narrow)}" if narrow else "casts them down for each pass"),
        why=why,
        fix=fix,
        about=affected,
        severity=None if narrow else "warning",
    )


@UNUSED.check
def unused(fact: PatternUse, run: Run) -> Findings:
    if not fact.unused:
        return
    listed = ", ".join(fact.unused[:12]) + (f", and {len(fact.unused) - 12:,} more" if len(fact.unused) > 12 else "")
    if fact.option.endswith("_ops"):
        problem, fix = "never ran", "remove it, or list the function that your code calls, such as cross_entropy"
    else:
        names = [name for name, _ in zip(run.all_names(), range(2), strict=False)]
        problem = "matched no tensor"
        if fact.option == "fp32_modules":
            problem, names = "matched no module", sorted({name.rpartition(".")[0] for name in names} - {""})
        fix = f"correct or remove it; names here look like {', '.join(names) or 'none'}"
    yield UNUSED.finding(f"in {name_of(fact.option, run)}, {listed} {problem}", why="it has no effect", fix=fix)
